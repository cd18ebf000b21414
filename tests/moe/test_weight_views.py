"""16-bit weights that the layer can read in place give the bits of their contiguous copies."""

import pytest
import torch
from block_cases import Block
from checking import assert_same_bits, misaligned, poisoned_bytes
from exact_layer import assert_near
from training_cases import LIMIT, gradients_of, layer_of, named, raw_layer, with_adapters
from weight_cases import both_dtypes

import grouped_moe_gemm as gmg

UNALIGNED = {
    "misaligned": misaligned,
    "padded": lambda w: torch.cat([w, w[..., :1]], -1)[..., :-1],
    "transposed and misaligned": lambda w: misaligned(w.mT.contiguous()).mT,
    "one row": lambda w: w[:, :1].expand(w.shape),
}
VIEWS = UNALIGNED | {
    "transposed": lambda w: w.mT.contiguous().mT,
    "padded and aligned": lambda w: torch.cat([w, w[..., :64]], -1)[..., :-64],
    "one expert": lambda w: w[:1].expand(w.shape),
}
every_view = pytest.mark.parametrize("view", VIEWS)


def batches(device):
    return (1, 2, 8, 9, 33, 100, 700) if device == "cuda" else (3,)


def both_forms(given, view, names=("w13", "w2")):
    """`given` with views of the named weights, and with the copies of those."""
    views = {name: VIEWS[view](given[name]) for name in names}
    copies = {name: w.clone(memory_format=torch.contiguous_format) for name, w in views.items()}
    return given | views, given | copies


@every_view
@both_dtypes
@pytest.mark.parametrize("sizes", [(1024, 384, 16), (328, 1000, 8)], ids=str)
def test_the_result(view, dtype, sizes, device):
    layer = layer_of("dense", *sizes, device, dtype)
    for tokens in batches(device):
        for names in (("w13",), ("w2",), ("w13", "w2")):
            views, copies = both_forms(named(layer, *layer.inputs(tokens, 4)), view, names)
            assert_same_bits(gmg.fused_experts(**views), gmg.fused_experts(**copies))


@every_view
@pytest.mark.parametrize(
    ("formats", "name"), [(("dense", "nvfp4"), "w13"), (("fp8", "dense"), "w2")]
)
def test_beside_a_quantised_weight(view, formats, name, device):
    layer = layer_of(formats, 512, 256, 8, device)
    for tokens in batches(device):
        views, copies = both_forms(named(layer, *layer.inputs(tokens, 4)), view, [name])
        assert_same_bits(gmg.fused_experts(**views), gmg.fused_experts(**copies))


@every_view
@both_dtypes
@pytest.mark.parametrize("kind", ["plain", "bias", "lora"])
def test_the_gradients(view, dtype, kind, device):
    layer = layer_of("dense", 512, 712, 8, device, dtype, bias=dtype if kind == "bias" else None)
    for tokens in batches(device)[::3]:
        given, dy = named(layer, *layer.inputs(tokens, 4)), layer.hidden(tokens)
        views, copies = both_forms(with_adapters(layer, given) if kind == "lora" else given, view)
        (out, found), (want, wanted) = gradients_of(views, dy), gradients_of(copies, dy)
        assert_same_bits(out, want)
        for name in wanted:
            assert_same_bits(found[name], wanted[name])


@pytest.mark.parametrize("view", UNALIGNED)
def test_a_shared_expert_of_another_width(view, device):
    block = Block.random("dense", 512, 128, 32, device, width=384)
    views, copies = both_forms(dict(zip(("w13", "w2"), block.alone.weights, strict=True)), view)
    for tokens in batches(device):
        given = block.layer.inputs(tokens, 2)
        got, want = (
            block.layer.experts(*given, shared=gmg.SharedExpert(**weights))
            for weights in (views, copies)
        )
        assert_same_bits(got, want)


@pytest.mark.parametrize("view", ["transposed", "padded and aligned"])
def test_routed_weights_with_strides_that_the_shared_expert_lacks(view, device):
    block = Block.random("dense", 512, 256, 16, device)
    alike = gmg.SharedExpert(*map(VIEWS[view], block.alone.weights), block.gate)
    for tokens in batches(device):
        views, copies = both_forms(named(block.layer, *block.layer.inputs(tokens, 4)), view)
        want = gmg.fused_experts(**copies, shared=block.shared)
        assert_same_bits(gmg.fused_experts(**views, shared=alike), want)
        apart = gmg.fused_experts(**views, shared=block.shared)
        assert_near(apart, want.double(), 2**-8)
        if tokens == 700:  # by the prefill path
            assert_same_bits(apart, want)


@pytest.mark.parametrize("view", VIEWS)
def test_only_an_unaligned_weight_is_copied_and_only_for_prefill(view):
    layer = layer_of("dense", 256, 128, 8, "cpu")
    for tokens, path in ((4, "decode"), (400, "prefill")):
        views, _ = both_forms(named(layer, *layer.inputs(tokens, 2)), view, ["w2"])
        plan = gmg.explain(gmg.fused_experts, **views)
        assert path in plan.problem
        assert len(plan.steps) == (path == "prefill" and view in UNALIGNED)


@pytest.mark.parametrize("view", UNALIGNED)
def test_the_raw_op_takes_an_unaligned_weight_after_the_wrapper_has_copied_it(view, device):
    layer = layer_of("dense", 256, 128, 8, device)
    views, _ = both_forms(named(layer, *layer.inputs(400, 2)), view)
    workspace, _ = poisoned_bytes(layer.workspace_bytes(400, 2), device)
    out = torch.empty_like(views["hidden"])
    want = gmg.fused_experts(**views, out=out, workspace=workspace).clone()
    gmg.ops.fused_experts_out(*raw_layer(views), workspace, out.zero_())
    assert_near(out, want.double(), LIMIT)
    assert_same_bits(gmg.fused_experts(**views, out=out, workspace=workspace), want)
