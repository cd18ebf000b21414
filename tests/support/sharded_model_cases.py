"""What each rank checks of a model under FSDP2, or on a `device_mesh`. See ranks.py."""

import copy
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoint_cases import EXPERT, GPTQ, encoded, int4, saved, small_model, write
from dtensor_cases import mesh_of
from exact_layer import assert_near
from packed_cases import IDS, assert_same_model, load, logits, packed_model
from ranks import common_folder, run_rank
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from grouped_moe_gemm._weights.base import QuantizedWeight
from grouped_moe_gemm.checkpoints._files import Entry

FULL = StateDictOptions(full_state_dict=True)
# transformers saves only on rank 0, and here each rank makes its own files.
alone = mock.patch.object(dist, "is_initialized", lambda: False)
new_model = alone(packed_model)


def own_folder():
    return Path(tempfile.mkdtemp(dir=common_folder()))


def sharded(model, device, **options):
    options = {"mesh": mesh_of(device)} | options
    for layer in [m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")]:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def own_ids(device, rank=None):
    return (IDS + 7 * (dist.get_rank() if rank is None else rank)).to(device)


def step(model, ids):
    (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
    return loss


def reference_step(model, device):
    """Every rank's loss. The gradients are their sum's."""
    return [step(model, own_ids(device, rank)) for rank in range(dist.get_world_size())]


def gradients(model):
    found = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    return {n: g.full_tensor() if isinstance(g, DTensor) else g for n, g in found.items()}


def with_adapters(model):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_parameters=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def fsdp_trains(device, how, family="qwen3_moe", wrap=lambda model: model, options=None, **sizes):
    whole = wrap(new_model(own_folder(), how, family, device, **sizes))
    whole.to(torch.bfloat16)
    with mock.patch.object(QuantizedWeight, "dequantize", side_effect=AssertionError):
        model = sharded(copy.deepcopy(whole), device, **options or {})
    losses = [step(model, own_ids(device)) for _ in range(2)]
    found, want = gradients(model), reference_step(whole, device)[dist.get_rank()]
    assert losses == [want, want]
    assert found.keys() == gradients(whole).keys() and found
    for name, gradient in gradients(whole).items():
        assert_near(found[name] * dist.get_world_size() / 2, gradient, 0.03, name)


def fsdp_keeps_a_share(device):
    whole = new_model(own_folder(), device=device)
    state = sharded(copy.deepcopy(whole), device).state_dict()
    for name, part in whole.state_dict().items():
        assert state[name].shape == part.shape and state[name].dtype == part.dtype
        if "experts" in name:
            share = part.chunk(dist.get_world_size())[dist.get_rank()]
            assert torch.equal(state[name].to_local(), share)
            assert state[name].to_local().untyped_storage().nbytes() == share.nbytes


def through_files(source, target):
    folder = common_folder() / "checkpoint"
    dcp.save(get_model_state_dict(source), checkpoint_id=folder)
    dcp.load(state := get_model_state_dict(target), checkpoint_id=folder)
    set_model_state_dict(target, state)
    dist.barrier()


def directly(source, target, **options):
    target.load_state_dict(source.state_dict(), **options)


def from_full(source, target):
    set_model_state_dict(target, get_model_state_dict(source, options=FULL), options=FULL)


def from_rank_0(source, target, strict):
    state = get_model_state_dict(source, options=FULL)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=strict)
    set_model_state_dict(target, state if dist.get_rank() == 0 else {}, options=options)


def fsdp_checkpoints(device, move, how="nvfp4", **options):
    """Five experts do not divide among the ranks."""
    whole, other = (new_model(own_folder(), how, device=device, num_experts=5) for _ in "ab")
    source, target = sharded(copy.deepcopy(whole), device), sharded(other, device, **options)
    before = logits(target)
    target.reshard()
    move(source, target)
    after, state = logits(target), get_model_state_dict(target, options=FULL)
    torch.testing.assert_close(state, whole.state_dict(), rtol=0, atol=0, check_device=False)
    assert torch.equal(after, logits(whole)) and not torch.equal(before, after)


def fsdp_fills_a_model_that_was_sharded_without_memory(device):
    whole = new_model(own_folder(), device=device, num_experts=5)
    model = sharded(copy.deepcopy(whole).to("meta"), device).to_empty(device=device)
    model.model.rotary_emb = whole.model.rotary_emb  # no state dict holds its buffers
    from_rank_0(whole, model, strict=True)
    assert torch.equal(logits(model), logits(whole))


def ddp_notices_other_experts(device):
    """The packed weight is alone in its bucket, so the broadcast writes to its flat view."""
    torch.manual_seed(dist.get_rank())
    module = torch.nn.Linear(2, 2, device=device)
    module.packed = new_model(own_folder(), device=device).model.layers[0].mlp.experts.down_proj
    refused = pytest.raises(RuntimeError, match="packed experts cannot be written to")
    with refused if dist.get_rank() else nullcontext():
        torch.nn.parallel.DistributedDataParallel(module)


def fsdp_refuses(device):
    model = sharded(new_model(own_folder(), device=device), device)
    other = new_model(own_folder(), "fp8", device=device)
    experts = {name: part for name, part in other.state_dict().items() if "experts" in name}
    with pytest.raises(RuntimeError, match="packed like the model's"):
        model.load_state_dict(experts if dist.get_rank() == 0 else {}, strict=False)
    with pytest.raises(RuntimeError, match="must be packed like the model's Nvfp4Weight"):
        model.load_state_dict(sharded(other, device).state_dict())
    with pytest.raises(ValueError, match="state_dict: must be given for a sharded model"):
        model.save_pretrained(own_folder())


def saves_whole(device, shard):
    folder = own_folder()
    whole = new_model(folder, device=device)
    model = shard(folder, device)
    state, saved_in = get_model_state_dict(model, options=FULL), common_folder() / shard.__name__
    model.save_pretrained(saved_in, state_dict=state)
    dist.barrier()
    assert_same_model(load(saved_in, device=device), whole)


def by_fsdp(folder, device):
    return sharded(load(folder / "plain", "nvfp4", device), device)


def by_mesh(folder, device, quantize="nvfp4"):
    return load(folder / "plain", quantize, None, device_mesh=mesh_of(device))


def with_bytes_read(*arguments, **options):
    """The model, and how many bytes of experts' weights were read for it."""
    sizes = []

    def counted(entry, rows=None, read=Entry.read):
        tensor = read(entry, rows)
        sizes.append(tensor.nbytes * (".experts." in entry.key and "bias" not in entry.key))
        return tensor

    with mock.patch.object(Entry, "read", counted):
        return load(*arguments, dtype=torch.float16, **options), sum(sizes)


def mesh_matches(device, how, family="qwen3_moe"):
    """One MoE layer, since in a second one rounding could turn a near tie between experts."""
    layers = 2 if family == "deepseek_v3" else 1
    new_model(folder := own_folder(), how, family, num_hidden_layers=layers)
    stored = (folder / "source").exists()
    mesh_matches_on(device, folder / ("source" if stored else "plain"), None if stored else how)


def mesh_matches_on(device, folder, quantize=None):
    whole, all_bytes = with_bytes_read(folder, quantize, device)
    model, own_bytes = with_bytes_read(folder, quantize, None, device_mesh=mesh_of(device))
    for block in [m for m in whole.modules() if hasattr(m, "experts")]:
        next(block.children()).register_forward_hook(lambda *_: None)  # the same router as ours
    loss, state = step(model, own_ids(device)), get_model_state_dict(model, options=FULL)
    found, want = gradients(model), reference_step(whole, device)[dist.get_rank()]
    for name, parameter in model.named_parameters():
        if name in found and not isinstance(parameter, DTensor):
            dist.all_reduce(found[name])
    assert 0 < own_bytes == all_bytes / dist.get_world_size()
    torch.testing.assert_close(state, whole.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loss, want, rtol=1e-3, atol=0)
    assert found.keys() == gradients(whole).keys()
    for name, gradient in gradients(whole).items():
        assert_near(found[name], gradient, 0.02, name)


def mesh_with_zero_points_on_one_rank(device):
    config, tensors = alone(saved)(small_model("qwen3_moe", num_hidden_layers=1), own_folder())
    held, _ = encoded(tensors, {r"3\.up_proj": int4("gptq"), EXPERT: int4("gptq", symmetric=True)})
    mesh_matches_on(device, write(own_folder(), held, config, GPTQ))


def fsdp_over_a_mesh_of_experts(device):
    """Each rank's experts are sharded again, over the other axis."""
    mesh, whole = mesh_of(device, 2), new_model(own_folder(), device=device, num_hidden_layers=1)
    new_model(folder := own_folder(), num_hidden_layers=1)
    model = load(folder / "plain", "nvfp4", None, device_mesh=mesh["expert"])
    fully_shard(model.model.layers[0].mlp.experts, mesh=mesh["data"])
    from_rank_0(whole, model, strict=True)
    whole.model.layers[0].mlp.gate.register_forward_hook(lambda *_: None)
    loss, state = step(model, own_ids(device)), get_model_state_dict(model, options=FULL)
    torch.testing.assert_close(state, whole.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loss, step(whole, own_ids(device)), rtol=1e-3, atol=0)


def mesh_refuses(device):
    new_model(odd := own_folder(), None, num_experts=5)
    new_model(unfused := own_folder(), None, hidden_act="mish")
    with pytest.raises(ValueError, match="device_mesh: needs experts that fused_experts computes"):
        by_mesh(unfused, device)
    with pytest.raises(ValueError, match="device_map: must be None where device or device_mesh"):
        load(odd / "plain", device=None, device_map="auto", device_mesh=mesh_of(device))
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match="device_mesh: its size must divide the 5 experts"):
            by_mesh(odd, device)


def cases(ranks, device, backend):
    offload = {"offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda")}
    precision = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    found = {
        **{f"fsdp-{how}": partial(fsdp_trains, how=how) for how in ("nvfp4", "fp8", "gptq")},
        "fsdp-uneven": partial(fsdp_trains, how="int4", num_experts=5, options=precision),
        "fsdp-transposed": partial(fsdp_trains, how="mxfp4", family="gpt_oss"),
        "fsdp-adapters": partial(fsdp_trains, how="nvfp4", wrap=with_adapters),
        "fsdp-share": fsdp_keeps_a_share,
        "fsdp-files": partial(fsdp_checkpoints, move=through_files),
        "fsdp-directly": partial(fsdp_checkpoints, move=directly, how="awq"),
        "fsdp-offloaded": partial(fsdp_checkpoints, move=directly, **offload),
        "fsdp-full": partial(fsdp_checkpoints, move=from_full, how="fp8"),
        "fsdp-rank-0": partial(fsdp_checkpoints, move=partial(from_rank_0, strict=True)),
        "fsdp-rank-0-lax": partial(fsdp_checkpoints, move=partial(from_rank_0, strict=False)),
        "fsdp-meta": fsdp_fills_a_model_that_was_sharded_without_memory,
        "ddp": ddp_notices_other_experts,
        "fsdp-refuses": fsdp_refuses,
        "fsdp-saves": partial(saves_whole, shard=by_fsdp),
        "mesh-saves": partial(saves_whole, shard=by_mesh),
        "mesh-zero-points": mesh_with_zero_points_on_one_rank,
        "mesh-refuses": mesh_refuses,
    }
    for how, family in [
        (None, "mixtral"), (None, "gpt_oss"), ("mxfp4", "gpt_oss"), ("modelopt", "deepseek_v3"),
        ("fp8", "llama4_text"),
    ]:  # fmt: skip
        found[f"mesh-{how}-{family}"] = partial(mesh_matches, how=how, family=family)
    return found | ({"fsdp-mesh": fsdp_over_a_mesh_of_experts} if ranks == 4 else {})


if __name__ == "__main__":
    run_rank(cases)
