"""`precision="fp8"`, against float64 and against the CPU path, which rounds alike."""

import pickle
from contextlib import nullcontext

import pytest
import torch
from checking import assert_same_bits, captured, misaligned, relative_error, strided
from exact_layer import assert_near, exact_experts
from training_cases import (
    OPTIONS,
    every_option,
    gradients_of,
    guarded_step,
    in_float64,
    layer_of,
    named,
    trained,
    with_counts,
    with_strays,
)
from weight_cases import both_dtypes

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._precision import _in_blocks
from grouped_moe_gemm._runtime.forcing import forced_kernel

pytestmark = pytest.mark.hopper
FP8 = {"precision": "fp8"}


def on_cpu(given):
    return {name: one.cpu() if torch.is_tensor(one) else one for name, one in given.items()}


def check_step(layer, inputs):
    given, dy = named(layer, *inputs), layer.hidden(len(inputs[0]))
    out, found = gradients_of(given | FP8, dy)
    assert_same_bits(out, gmg.fused_experts(**given | FP8))
    leaves = trained(exact := in_float64(layer, given))
    want, _ = exact_experts(**exact | leaves)
    wanted = torch.autograd.grad(want, list(leaves.values()), dy.double())
    assert 0.01 < relative_error(out, want) < 0.08
    # A clamp's gradient jumps where FP8 moves a value across the limit.
    limit = 0.3 if getattr(given.get("activation"), "limit", None) else 0.12
    for name, gradient in zip(leaves, wanted, strict=True):
        assert relative_error(found[name], gradient) < limit, name
    if layer.device == "cuda":
        check_backward_against_the_cpu(given, dy, list(leaves))


def check_backward_against_the_cpu(given, dy, names):
    """They differ only where a last bit before a quantiser decides a code."""
    _, _, found = guarded_step(given, dy, names, fp8=True)
    _, _, wanted = guarded_step(on_cpu(given), dy.cpu(), names, fp8=True)
    for name in names:
        assert relative_error(found[name], wanted[name]) < 0.035, name
        assert_near(found[name].cpu(), wanted[name], 0.08, name)


@pytest.mark.parametrize("format", ["dense", "transposed"])
@both_dtypes
@every_option
def test_every_option(format, dtype, option, device):
    layer = layer_of(format, 384, 256, 5, device, dtype, **OPTIONS[option])
    check_step(layer, with_strays(layer, 400, 3))


@pytest.mark.parametrize("path", [None, "unfused"])
def test_experts_of_any_size_around_a_run(path, device):
    layer = layer_of("dense", 256, 128, 7, device)
    with forced_kernel(path) if path else nullcontext():
        check_step(layer, with_counts(layer, [0, 1, 127, 128, 129, 0, 700]))


@pytest.mark.gpu
@both_dtypes
def test_with_many_rows_w13_is_quantised_beside_its_gradient(dtype):
    layer = layer_of("dense", 1152, 640, 6, "cuda", dtype)
    check_step(layer, layer.inputs(900, 2))


@pytest.mark.parametrize("format", ["dense", "transposed"])
@pytest.mark.parametrize(("h", "i"), [(67, 35), (200, 72), (136, 320)])
@pytest.mark.parametrize("tokens", [3, 300])
def test_any_shape(format, h, i, tokens, device):
    layer = layer_of(format, h, i, 3, device)
    check_step(layer, layer.inputs(tokens, 2))


def test_each_operand_is_scaled_along_its_own_sum(device):
    """A loud token or a loud column must not flush the others to zero."""
    layer = layer_of("dense", 256, 128, 1, device)
    given = named(layer, *with_counts(layer, [128]))
    for name, loud, quiet in (
        ("hidden", (0, ...), (slice(1, None), ...)),
        ("w2", (..., 0), (0, slice(1, None))),
    ):
        dy = layer.hidden(128)
        dy[loud] *= 2.0**24
        found, want = (gradients_of(given | more, dy)[1][name] for more in (FP8, {}))
        assert relative_error(found[quiet], want[quiet]) < 0.12, name


@pytest.mark.parametrize("name", ["hidden", "w13", "w2", "topk_weights"])
def test_one_gradient_may_be_asked_for_alone(name, device):
    layer = layer_of("dense", 256, 128, 3, device)
    given, dy = named(layer, *layer.inputs(200, 2)) | FP8, layer.hidden(200)
    assert_same_bits(gradients_of(given, dy, [name])[1][name], gradients_of(given, dy)[1][name])


@pytest.mark.parametrize(("tokens", "experts"), [(0, 4), (5, 0), (5, 4)])
def test_empty_work(tokens, experts, device):
    layer = layer_of("dense", 128, 128, experts, device)
    ids = torch.full((tokens, 2), -1, device=device)
    given = named(layer, layer.hidden(tokens), ids.float(), ids) | FP8
    out, found = gradients_of(given, layer.hidden(tokens))
    assert not out.any() and not any(gradient.any() for gradient in found.values())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_token_spoils_its_own_row(value, device):
    layer = layer_of("dense", 256, 128, 3, device)
    given, dy = named(layer, *layer.inputs(200, 2)) | FP8, layer.hidden(200)
    want = gradients_of(given, dy)[1]["hidden"]
    dy[7, 3] = value
    found = gradients_of(given, dy)[1]["hidden"]
    assert not found[7].isfinite().all()
    assert_same_bits(found[8:], want[8:])


@pytest.mark.parametrize("h", [256, 67])
def test_fp32_weights_get_the_unrounded_sums(h, device):
    layer = layer_of("dense", h, 128, 3, device)
    given, dy = named(layer, *layer.inputs(200, 2)) | FP8, layer.hidden(200)
    narrow = gradients_of(given, dy)[1]
    found = gradients_of(given | {name: given[name].float() for name in ("w13", "w2")}, dy)[1]
    for name in ("w13", "w2"):
        assert_same_bits(found[name].bfloat16(), narrow[name])
        assert (found[name] != narrow[name]).any()


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("shape", [(2, 256, 384), (3, 130, 67), (1, 1, 1)], ids=str)
def test_weights_have_the_cpus_codes_in_any_view(shape, dtype):
    weight = torch.randn(shape).to(dtype)
    want = _in_blocks(weight)[:2]
    for view in (torch.clone, misaligned, strided, lambda t: t.mT.contiguous().mT):
        for got, part in zip(_in_blocks(view(weight.cuda())), want, strict=False):
            assert_same_bits(got, part)


def test_the_module_trains_its_shared_expert_in_fp8_too(device):
    options = {"shared_intermediate_size": 128, "shared_gate": True, "device": device}
    plain, fp8 = (gmg.MoE(256, 128, 4, gmg.Routing(2), **options, **more) for more in ({}, FP8))
    fp8 = pickle.loads(pickle.dumps(fp8))
    fp8.load_state_dict(plain.state_dict())
    hidden = torch.randn(300, 256, device=device)
    for module in (plain, fp8):
        with torch.autocast(device, torch.bfloat16):
            (module(hidden).float() * hidden).sum().backward()
    for name in ("w13", "w2", "shared_w13", "shared_w2", "shared_gate", "router_weight"):
        assert 0.01 < relative_error(getattr(fp8, name).grad, getattr(plain, name).grad) < 0.12, (
            name
        )
    assert "precision='fp8'" in repr(fp8)
    with torch.autocast(device, torch.bfloat16):
        trains = fp8(hidden)
        with torch.no_grad():
            assert_same_bits(fp8(hidden), trains)


def test_compiled_code_gives_the_same_bits(device):
    layer = layer_of("dense", 256, 128, 3, device)
    given, dy = named(layer, *layer.inputs(200, 2)) | FP8, layer.hidden(200)
    want, wanted = gradients_of(given, dy)
    leaves = trained(given)
    torch.compiler.reset()
    compiled = torch.compile(gmg.fused_experts, backend="aot_eager", fullgraph=True)
    out = compiled(**given | leaves)
    assert_same_bits(out, want)
    for name, found in zip(
        leaves, torch.autograd.grad(out, list(leaves.values()), dy), strict=True
    ):
        assert_same_bits(found, wanted[name])
    with torch.no_grad():
        assert_same_bits(compiled(**given), want)


@pytest.mark.gpu
def test_a_graph_of_a_step_replays_with_other_routing():
    layer = layer_of("dense", 256, 128, 3, "cuda")
    given, dy = named(layer, *layer.inputs(300, 2)) | FP8, layer.hidden(300)
    graph, (_, found) = captured(lambda: gradients_of(given, dy))
    given["topk_ids"][50:] = 1
    graph.replay()
    for name, want in gradients_of(given, dy)[1].items():
        assert_same_bits(found[name], want)


@pytest.mark.gpu
def test_the_portable_kernels_refuse_it():
    layer = layer_of("dense", 128, 128, 3, "cuda")
    _C.force_portable(True)
    try:
        with pytest.raises(ValueError, match=r"precision: .* run on Hopper"):
            layer.experts(*layer.inputs(5, 2), **FP8)
    finally:
        _C.force_portable(False)


@pytest.mark.parametrize("planned_on", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("message", "format", "options"),
    [
        ("precision: must be None or", "dense", {"precision": "fp4"}),
        ("w2: must be a tensor to train", ("dense", "fp8"), FP8),
        ("quantize_activations: True needs", "dense", FP8 | {"quantize_activations": True}),
        (
            "precision: must be None with a hidden_scale",
            "dense",
            FP8 | {"hidden_scale": torch.ones(5, 1)},
        ),
    ],
)
def test_bad_arguments_are_named_by_the_call_and_by_explain(message, format, options, planned_on):
    layer = layer_of(format, 128, 128, 3, "cpu")
    given = named(layer, *layer.inputs(5, 2)) | options
    with pytest.raises(ValueError, match=message):
        gmg.fused_experts(**given)
    given = {key: x.to(planned_on) if hasattr(x, "to") else x for key, x in given.items()}
    with pytest.raises(ValueError, match=message):
        gmg.explain(gmg.fused_experts, **given)
