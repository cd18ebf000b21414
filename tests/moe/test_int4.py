"""INT4's group sizes, types of scale and zero points, in every kernel that takes the format."""

from itertools import product

import pytest
import torch
from block_cases import Block
from checking import assert_same_bits
from layer_cases import Layer
from training_cases import check_gradients, check_result, with_strays
from weight_cases import both_dtypes, check_group_gemm, dequantized, random_int4

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel

SCALE_DTYPES = torch.bfloat16, torch.float16, torch.float32
VARIANTS = list(product((32, 64, 128, None), SCALE_DTYPES, (False, True)))
GEMMS = [k for k in _C.gemm_kernels() if not k.serves_backward_only]
KERNELS = [k for k in _C.single_kernels() + _C.skinny_kernels() + GEMMS if "int4" in k.name]


def layer_with(variant, h, i, experts, device, dtype=torch.bfloat16, **options):
    w13, w2 = (random_int4(experts, n, k, device, *variant) for n, k in ((2 * i, h), (h, i)))
    return Layer(w13, w2, {"quantize_activations": False} | options, dtype, device)


def dtype_of(kernel):
    return torch.float16 if "_float16" in kernel.name else torch.bfloat16


def fits_narrow_tiles(variant):
    """Those have 16 bytes for the groups of 256 values."""
    group, dtype, zero_points = variant
    return 256 // (group or 256) * dtype.itemsize * (1 + zero_points) <= 16


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel", [k for k in KERNELS if "convert" not in k.name], ids=lambda kernel: kernel.name
)
def test_a_layer_of_every_variant(kernel):
    """Rows have an even number of groups and an odd one, with and without multiples of 16 bytes."""
    in_fp8, narrow = "float8" in kernel.name, "gather" in kernel.name and kernel.tokens <= 64
    for variant, (h, i) in product(VARIANTS, [(1024, 128), (640, 384)]):
        if (narrow and not fits_narrow_tiles(variant)) or (in_fp8 and variant[0] in (32, 64)):
            continue
        layer = layer_with(variant, h, i, 3, "cuda", dtype_of(kernel), quantize_activations=in_fp8)
        with forced_kernel(kernel.name):
            for tokens in (1 + 7 * in_fp8, 3 if "single" in kernel.name else kernel.tokens + 9):
                check_result(layer, *with_strays(layer, tokens, 2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel",
    [k for k in KERNELS if "portable" in k.name or "convert" in k.name],
    ids=lambda kernel: kernel.name,
)
def test_a_group_gemm_of_every_variant(kernel):
    for variant, (n, k) in product(VARIANTS, [(73, 384), (136, 1152)]):
        with forced_kernel(kernel.name):
            weight = random_int4(3, n, k, "cuda", *variant)
            check_group_gemm(weight, [kernel.tokens + 1, 0, 5], "cuda", dtype_of(kernel))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "variant", [(32, torch.bfloat16, False), (32, torch.float16, True)], ids=str
)
def test_rows_of_scales_that_tma_cannot_load(variant, device):
    layer = layer_with(variant, 12320, 32, 2, device)
    with forced_kernel("skinny_tma_int4_bfloat16_32x128"):
        check_result(layer, *with_strays(layer, 20, 2))


@both_dtypes
@pytest.mark.parametrize(("h", "i"), [(72, 40), (176, 208), (272, 56)])
def test_whole_rows_may_have_any_multiple_of_eight(h, i, dtype, device):
    for quantize, tokens in product((False, True), (1, 9, 300)):
        layer = layer_with(
            (None, dtype, True), h, i, 4, device, dtype, quantize_activations=quantize
        )
        check_result(layer, *with_strays(layer, tokens, 2))


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_ragged_rows_beside_every_variant(variant, device):
    """One weight has whole rows of an odd multiple of 8 bytes, and the other has the variant."""
    whole = None, *variant[1:]
    for h, i, first, second in [(528, 128, whole, variant), (512, 144, variant, whole)]:
        w13, w2 = random_int4(5, 2 * i, h, device, *first), random_int4(5, h, i, device, *second)
        layer = Layer(w13, w2, {"quantize_activations": False}, torch.bfloat16, device)
        for tokens in (1, 25):
            check_result(layer, *with_strays(layer, tokens, 2))


@pytest.mark.parametrize("variant", VARIANTS[1::5], ids=str)
def test_gradients_pass_through(variant, device):
    layer = layer_with(variant, 256, 128, 3, device)
    for tokens in (5, 200):
        check_gradients(layer, *with_strays(layer, tokens, 2))


@pytest.mark.parametrize("variant", VARIANTS[1::5], ids=str)
def test_a_shared_expert_may_be_of_another_variant(variant, device):
    block = Block.random("int4", 256, 128, 5, device)
    block.alone = layer_with(variant, 256, 128, 1, device)
    for tokens in (1, 20, 300):
        block.check_experts(*with_strays(block.layer, tokens, 2))


@both_dtypes
@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES, ids=str)
def test_scales_with_all_of_their_bits(scale_dtype, dtype, device):
    def weight(n, k):
        values = (torch.randn(3, n, k) / k**0.5).to(scale_dtype)
        return dequantized(gmg.Int4Weight.quantize(values, 64), device)

    layer = Layer(
        weight(512, 384), weight(384, 256), {"quantize_activations": False}, dtype, device
    )
    for tokens in (1, 12, 300):
        layer.check_experts(*layer.inputs(tokens, 2))


@pytest.mark.hopper
def test_a_large_scale_changes_no_other_rows_bits(device):
    """Hopper's skinny GEMM has a shorter way to dequantise, for scales below 2."""
    layer = layer_with((32, torch.bfloat16, False), 256, 128, 2, device)
    inputs = layer.inputs(12, 2)
    data, scale, _ = layer.w2.given.raw_arguments
    scale = scale.clone()
    scale[:, ::32] *= 2.0**12
    assert scale[:, ::32].abs().min() >= 2 > scale[:, 1::32].abs().max()
    with forced_kernel("skinny_tma_int4_bfloat16_32x128"):
        want = layer.experts(*inputs)
        layer.w2 = dequantized(gmg.Int4Weight.from_checkpoint(data, scale, in_place=True), device)
        got = layer.experts(*inputs)
    want[:, ::32] *= 2.0**12
    assert_same_bits(got, want)


@pytest.mark.parametrize("rows", [8, 400])
@pytest.mark.parametrize("exponent", [-24, -18, 11, 18])
def test_fp16_need_not_hold_the_scales(exponent, rows, device):
    """x makes up for them, as far as it can."""
    plain = random_int4(1, 64, 128, "cpu")
    data, scale, _ = plain.given.raw_arguments
    weight = gmg.Int4Weight.from_checkpoint(data, scale * 2.0**exponent).to(device)
    x = (torch.randn(1, rows, 128) * 2.0 ** max(min(-exponent, 13), -10)).half()
    want = plain.times(x[0], 0) * 2.0**exponent
    got = gmg.moe_group_gemm(x.to(device), weight, None)[0].cpu()
    assert (got - want).norm() < 0.001 * want.norm()
