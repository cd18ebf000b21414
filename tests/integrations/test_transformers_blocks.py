"""Blocks that our loader runs as one call, against transformers' code for them."""

import copy
import pickle

import pytest
import torch
from checking import assert_same_bits, captured, relative_error
from model_cases import (
    HIDDEN,
    VOCABULARY,
    Operators,
    blocks_in,
    is_fused,
    loaded_model,
    own_forward,
    with_gradients,
)
from transformers import Trainer, TrainingArguments

from grouped_moe_gemm.integrations import _block
from grouped_moe_gemm.integrations.transformers import from_pretrained

FULL = {"layer_types": ["full_attention"] * 2}
FUSED = {
    "mixtral": {},
    "qwen2_moe": {"shared_expert_intermediate_size": 80},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": FULL,
    "qwen3_5_moe_text": FULL,
    "olmoe": {},
    "granitemoe": {},
    "glm4_moe": {"n_shared_experts": 2},
    "deepseek_v3": {"routed_scaling_factor": 2.827},
    "deepseek_v4": {"swiglu_limit": 10.0},
    "gpt_oss": {},
    "minimax_m2": {},
    "ernie4_5_moe": {"moe_layer_start_index": 0, "moe_num_experts": 8, "moe_k": 2},
    "lfm2_moe": {},
    "nemotron_h": {"moe_latent_size": None},
}
IDS = torch.arange(3, 35).view(2, 16)


def hidden_for(device, tokens=12):
    return torch.randn(2, tokens, HIDDEN).to(device, torch.float16).requires_grad_()


def first(result):
    return result[0] if isinstance(result, tuple) else result


def in_fp32(module):
    """With eager experts, all of it is transformers' code."""
    twin = copy.deepcopy(module).cpu().float()
    for block in blocks_in(twin):
        block.experts.config._experts_implementation = "eager"
        assert not is_fused(block)
    return twin


def run(block, hidden):
    trained = [p for name, p in block.named_parameters() if "correction" not in name]
    return with_gradients(first(block(hidden)), [hidden, *trained])


@pytest.mark.parametrize("family", FUSED)
def test_a_block_is_one_call_with_transformers_results(family, device, tmp_path):
    model = loaded_model(tmp_path, family, device, **FUSED[family])
    assert [is_fused(block) for block in blocks_in(model)] == [True, True]
    block, hidden = blocks_in(model)[-1], hidden_for(device)
    want = run(in_fp32(block), hidden.detach().cpu().float().requires_grad_())
    errors = [float(relative_error(*pair)) for pair in zip(run(block, hidden), want, strict=True)]
    assert max(errors) < 0.01, errors
    with torch.no_grad():
        assert relative_error(first(block(hidden)), want[0]) < 0.003
        with Operators() as seen:
            model(IDS.to(device), use_cache=False)
    assert seen.names.count("fused_moe_out") == 2 and "topk" not in seen.names


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phimoe", {"hidden_act": "silu"}),  # another routing rule
        ("nemotron_h", {}),  # projections around the experts
        ("gemma4_text", {}),  # a norm in the router
        ("deepseek_v4", {"mlp_layer_types": ["hash_moe"] * 2}),
        ("deepseek_v4", {"mlp_bias": True}),  # in the shared expert
        ("qwen3_moe", {"hidden_act": "mish"}),
    ],
)
def test_other_blocks_keep_their_code_around_our_experts(family, changes, tmp_path):
    model = loaded_model(tmp_path, family, **changes)
    with torch.no_grad(), Operators() as seen:
        assert model(IDS, use_cache=False).logits.isfinite().all()
    assert not any(map(is_fused, blocks_in(model))) and "fused_moe_out" not in seen.names
    assert {"fused_experts_out", "grouped_mm_out"} & set(seen.names)


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "granitemoe"])
def test_router_logits_and_the_balancing_loss_come_out(family, device, tmp_path):
    if family == "granitemoe":
        pytest.importorskip("transformers", "5.19")  # 5.17 records no logits for it
    model = loaded_model(tmp_path, family, device)
    results = []
    for one, ids in ((model, IDS.to(device)), (in_fp32(model), IDS)):
        out = one(ids, labels=ids, output_router_logits=True)
        routers = [p for n, p in one.named_parameters() if ".gate." in n or ".router." in n]
        assert [logits.shape for logits in out.router_logits] == [(32, 8)] * 2
        gradients = torch.autograd.grad(out.aux_loss, routers)
        results.append([out.loss, out.aux_loss, out.router_logits[0], *gradients])
    errors = [float(relative_error(*pair)) for pair in zip(*results, strict=True)]
    assert max(errors[:3]) < 0.01 and max(errors) < 0.15, errors  # a near tie may change a count

    # transformers' hooks stay on the routers, and cost nothing while they are idle.
    with torch.no_grad():
        again = model(IDS.to(device), output_router_logits=True).router_logits
        with Operators() as seen:
            model(IDS.to(device))
    assert len(again) == 2 and relative_error(again[0], results[0][2]) < 0.002
    assert seen.names.count("fused_moe_out") == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_leaves_the_gradients_alone(reentrant, device, tmp_path):
    model, ids = loaded_model(tmp_path, "qwen2_moe", device).train(), IDS.to(device)

    def gradients():
        model.zero_grad()
        out = model(ids, labels=ids, use_cache=False, output_router_logits=not reentrant)
        out.loss.backward()
        return [p.grad for p in model.parameters() if p.dim() > 1]

    want = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert all(relative_error(*pair) < 0.01 for pair in zip(gradients(), want, strict=True))
    assert all(map(is_fused, blocks_in(model)))


@pytest.mark.parametrize("autocast", [False, True])
def test_an_fp32_router_is_not_rounded(autocast, device, tmp_path):
    """The experts' rows differ only in bits that BF16 lacks."""
    model = loaded_model(tmp_path, "deepseek_v3", device, dtype=torch.bfloat16)
    block, hidden = blocks_in(model)[0], hidden_for(device).detach().bfloat16()
    block.gate.e_score_correction_bias.zero_()
    block.gate.weight.data = (1 + torch.randn(8, HIDDEN, device=device) / 2**11) / 64
    want = in_fp32(block)(hidden.cpu().float())
    for mode in (torch.no_grad, torch.enable_grad):
        with mode(), torch.autocast(device, torch.bfloat16, autocast):
            errors = relative_error(block(hidden), want, -1)
        assert is_fused(block) and (errors > 0.02).sum() <= 2  # near ties


@pytest.mark.parametrize(
    ("family", "quantize"), [("qwen2_moe", None), ("deepseek_v3", "nvfp4"), ("gpt_oss", None)]
)
def test_both_passes_of_a_block_compile_whole(family, quantize, device, tmp_path):
    torch.compiler.reset()
    block = blocks_in(loaded_model(tmp_path, family, device, quantize))[0]
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    hidden, trained = hidden_for(device), [p for p in block.parameters() if p.requires_grad]
    got, want = (with_gradients(first(f(hidden)), [hidden, *trained]) for f in (compiled, block))
    assert all(relative_error(*pair) < 0.002 for pair in zip(got, want, strict=True))
    with torch.no_grad():
        for hidden in (hidden_for(device), hidden_for(device, 3)):
            assert_same_bits(first(compiled(hidden)), first(block(hidden)))


def test_a_model_compiles_whole_with_and_without_router_logits(tmp_path):
    torch.compiler.reset()
    model, graphs = loaded_model(tmp_path, "qwen2_moe"), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    want = model(IDS, use_cache=False, output_router_logits=True)
    got = compiled(IDS, use_cache=False, output_router_logits=True)
    assert_same_bits(got.aux_loss, want.aux_loss)
    with torch.no_grad():
        assert relative_error(compiled(IDS, use_cache=False).logits, want.logits) < 0.002
    assert graphs[1].count("grouped_moe_gemm._moe_with_halves") == 2


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_replays_a_block_with_other_tokens_and_weights(tmp_path):
    block, hidden = blocks_in(loaded_model(tmp_path, "qwen2_moe", "cuda"))[0], hidden_for("cuda", 1)
    block(hidden)
    graph, replayed = captured(lambda: block(hidden))
    hidden.normal_()
    block.shared_expert.up_proj.weight.neg_()
    graph.replay()
    assert_same_bits(replayed, block(hidden))


@torch.no_grad()
def test_the_shared_expert_is_read_in_place_after_moves_and_copies(device, tmp_path, monkeypatch):
    block, seen, moe = blocks_in(loaded_model(tmp_path, "deepseek_v3"))[0], [], _block.moe
    monkeypatch.setattr(_block, "moe", lambda *args: seen.append(args[-1][0]) or moe(*args))

    def in_place(block):
        gate, up = block.shared_experts.gate_proj.weight, block.shared_experts.up_proj.weight
        block(hidden_for(gate.device).to(gate.dtype))
        assert torch.equal(seen[-1][0], torch.cat([gate, up]))
        return seen.pop().data_ptr() == gate.data_ptr()

    assert in_place(block) and in_place(block.to(device, torch.bfloat16))
    block.load_state_dict({name: -one for name, one in block.state_dict().items()})
    assert in_place(block)
    block.shared_experts.up_proj.weight.data = block.shared_experts.up_proj.weight * 2
    assert not in_place(block) and in_place(copy.deepcopy(block))


def test_a_block_with_a_bias_of_its_own_survives_a_pickle(tmp_path):
    """It has two of our extensions."""
    block = blocks_in(loaded_model(tmp_path, "lfm2_moe"))[0]
    other, hidden = pickle.loads(pickle.dumps(block)), hidden_for("cpu")
    assert type(other) is type(block) and is_fused(other)
    assert_same_bits(other(hidden), block(hidden))
    assert other.half().expert_bias.dtype == torch.float32


def test_packed_experts_join_a_16_bit_shared_expert(device, tmp_path):
    block = blocks_in(loaded_model(tmp_path, "qwen2_moe", device, "fp8"))[0]
    hidden, errors = hidden_for(device), []
    with torch.no_grad():
        want = own_forward(block, hidden)
        for block.experts.quantize_activations in (False, True):
            errors.append(relative_error(block(hidden), want, -1).median())
    assert is_fused(block) and errors[0] < 0.003 and 0.005 < errors[1] < 0.1


def test_trainer_trains_every_part_and_saves_it(tmp_path):
    options = {"dtype": torch.bfloat16, "output_router_logits": True}
    model = loaded_model(tmp_path / "start", "qwen2_moe", **options)
    before = copy.deepcopy(blocks_in(model)[0].state_dict())
    arguments = TrainingArguments(
        tmp_path, max_steps=2, save_steps=2, learning_rate=0.02, use_cpu=True, report_to=[],
        gradient_checkpointing=True, disable_tqdm=True,
    )  # fmt: skip
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(VOCABULARY, (8, 8))]
    Trainer(model, arguments, train_dataset=rows).train()
    block = blocks_in(model)[0]
    assert is_fused(block)
    assert not any(torch.equal(one, before[name]) for name, one in block.state_dict().items())
    again = from_pretrained(tmp_path / "checkpoint-2", device="cpu", progress=False)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
