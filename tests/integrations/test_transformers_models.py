"""Whole transformers models with our experts, against the same models with eager experts."""

import copy

import pytest
import torch
from checking import assert_same_bits, relative_error
from model_cases import FAMILIES, OURS, VOCABULARY, experts_in, small_model
from transformers import AutoModelForCausalLM, StaticCache

from grouped_moe_gemm.integrations.transformers import register

LOGITS_LIMIT, GRADIENT_LIMIT = 0.01, 0.02


@pytest.fixture(autouse=True)
def registered():
    register()


def tokens(device, length=16):
    return torch.randint(3, VOCABULARY, (2, length)).to(device)


def eager_twin(model):
    twin = copy.deepcopy(model)
    twin.set_experts_implementation("eager")
    return twin


def share_choices(leader, follower, monkeypatch):
    """Makes `follower`'s routers choose the experts that `leader`'s last chose.

    In 16 bits a near tie can fall either way, and one such token would hide any fault.
    """
    chosen, state = [], {}
    leader.register_forward_pre_hook(lambda *_: state.update(replay=None) or chosen.clear())
    follower.register_forward_pre_hook(lambda *_: state.update(replay=iter(chosen)))

    def shared(choose):
        def call(scores, *args, **kwargs):
            found = choose(scores, *args, **kwargs)
            if not isinstance(found, tuple):
                return found
            if state["replay"] is None:
                chosen.append(found.indices)
                return found
            ids = next(state["replay"])
            return type(found)((scores.gather(-1, ids.view(*scores.shape[:-1], -1)), ids))

        return call

    for owner in (torch, torch.Tensor):
        monkeypatch.setattr(owner, "topk", shared(owner.topk))


def logits_and_gradients(model, ids):
    """By name, for the parameters that the logits depend on."""
    model.zero_grad()
    logits = model(input_ids=ids, use_cache=False).logits
    direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    (logits.float() * direction.to(ids.device)).sum().backward()
    return logits, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def errors(model, reference, ids):
    """That of the logits, and the largest among the gradients of matrices."""
    want, wanted = logits_and_gradients(reference, ids)
    got, found = logits_and_gradients(model, ids)
    assert found.keys() == wanted.keys() and found
    worst = torch.stack([relative_error(found[n], g) for n, g in wanted.items() if g.dim() > 1])
    return float(relative_error(got, want)), float(worst.max())


def assert_agree(model, reference, ids, limit=GRADIENT_LIMIT):
    logits, gradients = errors(model, reference, ids)
    assert logits < LOGITS_LIMIT and gradients < limit, (logits, gradients)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_eagers(family, device, monkeypatch):
    model = small_model(family, device, dtype=torch.float16)
    reference = eager_twin(model)
    assert [e.config._experts_implementation for e in experts_in(model)] == [OURS] * 2
    assert [e.config._experts_implementation for e in experts_in(reference)] == ["eager"] * 2
    share_choices(reference, model, monkeypatch)
    ids = tokens(device)
    # Rounding moves a few values across DeepSeek-V4's low clamp, where the gradient jumps.
    assert_agree(model, reference, ids, 0.2 if family == "deepseek_v4" else GRADIENT_LIMIT)

    # The comparison must be able to fail: on swapped experts, and on swapped gate and up.
    experts = experts_in(model)[-1]
    first = (experts.gate_up_proj if experts.has_gate else experts.up_proj).data
    rows = first.mT if experts.is_transposed else first
    original = rows.clone()
    faults = [original.roll(1, 0)]
    if experts.has_gate:
        faults.append(original.roll(rows.shape[1] // 2 if experts.is_concatenated else 1, 1))
    for fault in faults:
        rows.copy_(fault)
        logits, gradients = errors(model, reference, ids)
        assert logits > 3 * LOGITS_LIMIT and gradients > 0.4


def test_an_fp32_model_trains_under_autocast_and_is_refused_without(device, monkeypatch):
    model = small_model("qwen3_moe", device, dtype=torch.float32)
    reference, ids = eager_twin(model), tokens(device)
    with pytest.raises(ValueError, match=r"dtype=torch\.bfloat16"):
        model(ids)
    share_choices(reference, model, monkeypatch)
    for each in (model, reference):
        each.forward = torch.autocast(device, torch.float16)(each.forward)
    assert_agree(model, reference, ids)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("act", ["silu", "mish"])
def test_checkpointing_leaves_the_gradients_alone(act, reentrant, device):
    model, ids = small_model("qwen3_moe", device, hidden_act=act).train(), tokens(device)
    _, want = logits_and_gradients(model, ids)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    _, got = logits_and_gradients(model, ids)
    assert all(relative_error(got[name], want[name]) < 0.02 for name in want)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_on_the_experts_gets_eagers_gradients_at_every_step(family, device, monkeypatch):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4,
        target_modules=["q_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = peft.get_peft_model(small_model(family, device, dtype=torch.float16), config)
    reference, ids = eager_twin(model), tokens(device)
    share_choices(reference, model, monkeypatch)
    for _ in range(2):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.2)
        reference.load_state_dict(model.state_dict())
        assert_agree(model, reference, ids)
    trained = [n for n, p in model.named_parameters() if p.grad is not None and p.grad.any()]
    assert sum("experts" in name for name in trained) == 8


def test_a_saved_model_loads_with_our_experts_and_generates(device, tmp_path):
    reference = small_model("qwen3_moe", device, "eager", torch.float16)
    reference.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=OURS).to(device)
    made = model.generate(
        tokens(device, 5), do_sample=False, min_new_tokens=8, max_new_tokens=8,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    assert experts_in(model)[0].config._experts_implementation == OURS
    want = reference(made.sequences).logits[:, 4:-1]
    assert relative_error(torch.stack(made.logits, 1), want, -1).median() < LOGITS_LIMIT


def test_the_implementation_can_be_set_later(device):
    model, ids = small_model("mixtral", device), tokens(device)
    twin = eager_twin(model)
    register()
    twin.set_experts_implementation(OURS)
    assert_same_bits(twin(ids).logits, model(ids).logits)


@torch.no_grad()
def test_decoding_compiles_whole_with_a_static_cache(device):
    torch.compiler.reset()
    model, ids = small_model("qwen3_moe", device, dtype=torch.float16), tokens(device, 8)
    compiled = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    cache = StaticCache(config=model.config, max_cache_len=8)
    model(ids[:, :4], past_key_values=cache)
    steps = [compiled(ids[:, i : i + 1].clone(), past_key_values=cache).logits for i in range(4, 8)]
    want = eager_twin(model)(ids).logits[:, 4:]
    assert relative_error(torch.cat(steps, 1), want, -1).median() < LOGITS_LIMIT
