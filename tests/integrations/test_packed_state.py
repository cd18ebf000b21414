"""Packed experts are a model's state: counted, copied, loaded, cast, shared out and adapted."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from checkpoint_cases import experts_of, safetensors
from packed_cases import IDS, assert_same_model, load, logits, packed_in, packed_model
from torch.nn.modules.module import register_module_forward_hook

EXPERTS = "model.layers.0.mlp.experts"
FORMATS = ["nvfp4", "fp8", "compressed-channel", "compressed-tensor", "block-with-fp4-experts"]
FORMATS += ["int4", "awq"]


def through_torch_save(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


def test_packed_experts_count_in_the_models_size(tmp_path):
    model, plain = packed_model(tmp_path), load(tmp_path / "plain")
    assert model.num_parameters() == plain.num_parameters()
    held = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert model.get_memory_footprint(return_buffers=False) == held
    assert held < plain.get_memory_footprint(return_buffers=False)
    sizes = pytest.importorskip("accelerate.utils").compute_module_sizes
    assert sizes(model)[EXPERTS] == sizes(plain)[EXPERTS]


@pytest.mark.parametrize("how", FORMATS)
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_brings_the_experts(how, assign, tmp_path, device):
    first, second = (packed_model(tmp_path, how, device=device) for _ in range(2))
    address = packed_in(second)[f"{EXPERTS}.down_proj"].raw_arguments[0].data_ptr()
    with torch.inference_mode():
        state = first.state_dict()
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    second.load_state_dict(through_torch_save(pickle.loads(pickle.dumps(state))), assign=assign)
    assert_same_model(second, first)
    assert (second.state_dict()[f"{EXPERTS}.down_proj.codes"].data_ptr() != address) == assign


def test_a_model_can_come_back_from_the_meta_device(tmp_path, device):
    model = packed_model(tmp_path, device=device)
    for assign in (False, True):
        other = copy.deepcopy(model)
        experts = other.get_submodule(EXPERTS).to("meta")
        if not assign:
            experts.to_empty(device=device)
        experts.load_state_dict(model.get_submodule(EXPERTS).state_dict(), assign=assign)
        assert_same_model(other, model)


@pytest.mark.parametrize("left_out", ["experts", "down_proj.row_scale"])
def test_a_strict_load_without_the_experts_fails(left_out, tmp_path):
    model = packed_model(tmp_path)
    state = {name: tensor for name, tensor in model.state_dict().items() if left_out not in name}
    with pytest.raises(RuntimeError, match=rf"Missing key.*{EXPERTS}\.down_proj\.row_scale"):
        model.load_state_dict(state)


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ("nvfp4", None),
        ("nvfp4", "fp8"),
        ("int4", "mxfp4"),
        ("compressed-int4", "gptq-v2"),
        ("nvfp4", "block-with-fp4-experts"),
        ("block-with-fp4-experts", "nvfp4"),
        ("compressed-channel", "fp8"),
        ("compressed-channel", "compressed-tensor"),
    ],
)
def test_another_format_is_refused_and_changes_no_expert(own, other, tmp_path):
    model, source = packed_model(tmp_path, own), packed_model(tmp_path, other)
    experts = model.get_submodule(EXPERTS)
    before = copy.deepcopy(experts.state_dict())
    for assign in (False, True):
        with pytest.raises(RuntimeError, match="down_proj: must be packed like the model's"):
            model.load_state_dict(source.state_dict(), strict=False, assign=assign)
    torch.testing.assert_close(experts.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["nvfp4", "fp8"])
def test_copies_are_whole_and_independent(how, tmp_path, device):
    model = packed_model(tmp_path, how, "deepseek_v3", device)
    want = logits(model)
    for other in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        through_torch_save(model, weights_only=False),
    ):
        assert type(other) is type(model)
        other.save_pretrained(tmp_path / "saved")
        assert_same_model(load(tmp_path / "saved", device=device), model)
        other.load_state_dict({name: 0 * one for name, one in model.state_dict().items()})
        assert not any(weight.dequantize().any() for weight in packed_in(other).values())
        assert torch.equal(logits(model), want)


@pytest.mark.parametrize("saver", ["safetensors", "parameters", "shards", "state"])
def test_savers_keep_the_experts(saver, tmp_path):
    model, other = (packed_model(tmp_path, "fp8", "granitemoe") for _ in range(2))
    if saver == "safetensors":
        safetensors.save_model(model, tmp_path / "file")
        safetensors.load_model(other, tmp_path / "file")
    elif saver == "parameters":
        parameters = dict(model.named_parameters(remove_duplicate=False))
        other.load_state_dict(through_torch_save(parameters))
    else:
        accelerate = pytest.importorskip("accelerate")
        accelerator = accelerate.Accelerator()
        if saver == "shards":
            accelerator.save_model(model, tmp_path / "saved", max_shard_size="5KB")
            accelerate.load_checkpoint_in_model(other, tmp_path / "saved")
        else:
            accelerator.prepare(model)
            accelerator.save_state(tmp_path / "saved")
            want, other = copy.deepcopy(model), other.state_dict()
            model.load_state_dict(other)
            accelerator.load_state(tmp_path / "saved")
            model, other = want, model
    assert_same_model(other, model)


def test_casts_moves_and_thawing_leave_the_experts_as_they_are(tmp_path, device):
    model = packed_model(tmp_path, "fp8")
    before = copy.deepcopy(model.get_submodule(EXPERTS).state_dict())
    with torch.inference_mode():
        copy.deepcopy(model).to(device, torch.float16)
    model.share_memory().float().to(device).half().requires_grad_()
    experts = model.get_submodule(EXPERTS)
    assert {(p.dtype, p.device.type, p.requires_grad) for p in experts.parameters()} == {
        (torch.float16, device, False)
    }
    assert {part.device.type for part in experts.state_dict().values()} == {device}
    torch.testing.assert_close(experts.state_dict(), before, rtol=0, atol=0, check_device=False)
    assert logits(model).isfinite().all()


def test_a_write_to_packed_experts_is_never_lost(tmp_path):
    weight = packed_model(tmp_path).get_submodule(EXPERTS).down_proj
    assert torch.equal(weight * 1, weight.quantized.dequantize())
    for write in (
        weight.zero_,
        lambda: weight.data.mul_(2),
        lambda: weight[0].zero_(),
        lambda: weight.copy_(torch.ones(weight.shape)),
        lambda: torch.neg(weight, out=weight),
    ):
        with pytest.raises(RuntimeError, match="packed experts cannot be written to"):
            write()


@pytest.mark.parametrize("quantize", [None, "nvfp4"])
def test_casting_a_model_does_not_round_its_routings_bias(quantize, tmp_path, device):
    model = packed_model(tmp_path, quantize, "deepseek_v3")
    bias = 7 + torch.arange(4) / 1000
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(bias)
    for cast in (torch.nn.Module.half, lambda one: one.to(device, torch.bfloat16)):
        other = cast(pickle.loads(pickle.dumps(model)))
        gate = other.model.layers[1].mlp.gate
        assert gate.weight.dtype == other.dtype and logits(other).isfinite().all()
        assert torch.equal(gate.e_score_correction_bias, bias.to(other.device))


def test_the_compiler_knows_that_packed_tensors_stay_in_place(tmp_path):
    """Its CUDA graphs copy every other input before each replay."""
    experts, inputs = packed_model(tmp_path).half().get_submodule(EXPERTS), []

    def backend(graph, example):
        inputs.extend(one for one in example if torch.is_tensor(one) and one.dim() == 3)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, backend=backend)
    arguments = torch.randn(2, 64).half(), IDS[:, :2] % 4, torch.rand(2, 2)
    assert torch.equal(compiled(*arguments), experts(*arguments))
    assert [one._dynamo_static_input_type for one in inputs] == 4 * ["unguarded"]


def test_a_slice_of_the_experts_is_a_packed_view(tmp_path):
    weight = packed_model(tmp_path).get_submodule(EXPERTS).down_proj
    part = weight[1:3]
    assert torch.equal(part.quantized.dequantize(), weight.dequantize()[1:3])
    assert part.codes.data_ptr() == weight.codes[1].data_ptr()
    assert torch.equal(weight.view(-1), weight.dequantize().flatten())
    with pytest.raises(RuntimeError, match="packed experts cannot be written to or viewed"):
        weight[:, 1:3]


def test_ddp_starts_and_broadcasts_no_experts_in_a_step(tmp_path, monkeypatch):
    model = packed_model(tmp_path)
    want = copy.deepcopy(model)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallel, sent = torch.nn.parallel.DistributedDataParallel(model), []
        monkeypatch.setattr(dist, "_broadcast_coalesced", lambda _, some, *rest: sent.extend(some))
        for _ in range(2):
            parallel(IDS, labels=IDS).loss.backward()
    finally:
        dist.destroy_process_group()
    assert sent and all(tensor.dim() == 1 for tensor in sent)
    assert_same_model(model, want)


def test_fsdp_trains_around_the_experts_that_it_is_told_to_ignore(tmp_path):
    from torch.distributed.fsdp import fully_shard

    model = packed_model(tmp_path)
    want = copy.deepcopy(model)(IDS, labels=IDS).loss
    experts = {p for p in model.parameters() if hasattr(p, "quantized")}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)), ignored_params=experts)
        (loss := model(IDS, labels=IDS).loss).backward()
    finally:
        dist.destroy_process_group()
    assert torch.equal(loss, want)
    assert model.get_input_embeddings().weight.grad.to_local().any()


def with_adapters(model):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    torch.manual_seed(1)
    lora = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )
    return peft.get_peft_model(model, lora)


@pytest.mark.parametrize(("how", "family"), [("nvfp4", "qwen3_moe"), ("fp8", "gpt_oss")])
def test_adapters_act_as_on_the_experts_values(how, family, tmp_path, device):
    model = packed_model(tmp_path, how, family, device)
    fresh, plain = copy.deepcopy(model), load(tmp_path / "plain", device=device)
    for name in packed_in(model):
        plain.get_parameter(name).data = model.get_parameter(name).dequantize()
    model, plain, ids = with_adapters(model), with_adapters(plain), IDS.to(device)
    gradients = []
    for one in (model, plain):
        one(input_ids=ids, labels=ids).loss.backward()
        gradients.append({n: p.grad for n, p in one.named_parameters() if p.requires_grad})
    for name, want in gradients[1].items():  # `plain` has the values rounded to BF16
        assert (gradients[0][name] - want).norm() < 0.05 * want.norm(), name
    assert sum("experts" in name and bool(g.any()) for name, g in gradients[0].items()) == 8
    assert len(packed_in(model)) == 4

    model.save_pretrained(tmp_path / "adapter")
    # Wrapped experts leave the routing to transformers. A hook makes `fresh` do the same.
    with model.disable_adapter(), register_module_forward_hook(lambda *_: None):
        assert torch.equal(logits(model), logits(fresh))
    again = type(model).from_pretrained(fresh, tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model))

    for safe, one in ((False, model), (True, again)):
        merged = one.merge_and_unload(safe_merge=safe)
        want = copy.deepcopy(plain).merge_and_unload(safe_merge=safe)
        assert_same_model(merged, want)
        assert {type(e.down_proj) for e in experts_of(merged).values()} == {torch.nn.Parameter}
    merged.save_pretrained(tmp_path / "merged")
    assert_same_model(load(tmp_path / "merged", device=device), want)
