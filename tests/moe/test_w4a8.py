"""4-bit weights by FP8 activations."""

from functools import partial
from itertools import product

import pytest
import torch
from checking import assert_rows_close, assert_same_bits
from layer_cases import Layer
from nvfp4_cases import random_bytes
from training_cases import (
    OPTIONS,
    check_gradients,
    check_result,
    every_option,
    layer_of,
    with_counts,
    with_strays,
)
from weight_cases import (
    WeightCase,
    both_dtypes,
    dequantized,
    mxfp4_values,
    random_int4,
    random_weight,
)

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel
from grouped_moe_gemm._weights.int4_layouts import pack_nibbles

both_formats = pytest.mark.parametrize("format", ["mxfp4", "int4_long"])
every_kernel = pytest.mark.parametrize(
    "kernel",
    [k for k in _C.gemm_kernels() if k.dtype == "float8_e4m3fn" and k.dequantizes],
    ids=lambda kernel: kernel.name,
)


def kernels_of(layer, tokens, **more):
    hidden, *choice = layer.inputs(tokens, 2)
    plan = gmg.explain(gmg.fused_experts, hidden, *layer.weights, *choice, **layer.options | more)
    return " ".join(launch.kernel for launch in plan.launches)


@both_formats
@both_dtypes
@every_option
def test_with_every_option(format, dtype, option, device):
    layer = layer_of(
        format, 544, 160, 5, device, dtype, quantize_activations=True, **OPTIONS[option]
    )
    for tokens in (1, 45, 700) if device == "cuda" else (40,):
        check_result(layer, *with_strays(layer, tokens, 3))


@pytest.mark.hopper
@both_formats
def test_only_true_takes_fp8_and_only_for_many_rows(format):
    layer = layer_of(format, 256, 128, 4, "cpu")
    for quantize, tokens in product((False, None, True), (1, 8, 100, 500)):
        chosen = kernels_of(layer, tokens, quantize_activations=quantize)
        assert ("float8" in chosen) == (quantize is True and tokens == 500), chosen
        if tokens < 500:
            assert chosen == kernels_of(layer, tokens)


@pytest.mark.hopper
@both_formats
@pytest.mark.parametrize("width", [1920, 2048])
def test_only_wide_experts_take_fp8_in_the_down_projection(format, width):
    chosen = kernels_of(layer_of(format, 128, width, 2, "cpu", quantize_activations=True), 500)
    assert chosen.count("float8") == 1 + (width == 2048), chosen


@both_formats
@every_option
def test_wide_experts(format, option, device):
    layer = layer_of(format, 128, 2048, 3, device, quantize_activations=True, **OPTIONS[option])
    check_result(layer, *with_strays(layer, 350 if device == "cuda" else 9, 2))


@pytest.mark.gpu
@both_formats
@every_option
def test_gradients_pass_through(format, option):
    layer = layer_of(format, 544, 160, 5, "cuda", quantize_activations=True, **OPTIONS[option])
    check_gradients(layer, *with_strays(layer, 400, 3))


@pytest.mark.hopper
def test_short_groups_of_int4_keep_16_bits():
    assert "float8" not in kernels_of(
        layer_of("int4", 256, 128, 4, "cpu", quantize_activations=True), 500
    )


@pytest.mark.gpu
@every_kernel
def test_every_width_of_tile(kernel):
    counts = list(range(7, kernel.tokens + 16, 16))
    format = {"int4": "int4_long"}.get(kernel.format, kernel.format)
    layer = layer_of(format, 800, 384, len(counts), "cuda", quantize_activations=True)
    with forced_kernel(kernel.name):
        check_result(layer, *with_counts(layer, counts))


def spread_mxfp4(n, k, octaves):
    draw = partial(random_bytes, 1, n, device="cpu")
    data = draw(k // 2)
    scale = draw(k // 32, low=120 - octaves, high=121) + draw(1, high=9)
    values = mxfp4_values(data, scale)
    return WeightCase(
        gmg.Mxfp4Weight.from_checkpoint(data, scale), lambda e, r: values[e, r], "cpu"
    )


def read_back(weight, kernel):
    """One expert's values [N, K] as w2, from activations that are the rows of an identity."""
    _, n, k = weight.given.shape
    identity = torch.eye(k, n)[None]
    w13 = gmg.Mxfp4Weight.quantize(identity).to("cuda")
    if kernel.format == "int4":
        codes = pack_nibbles(identity + 8)
        w13 = gmg.Int4Weight.from_checkpoint(codes, torch.ones(1, k, 1)).to("cuda")
    ids = torch.zeros(k, 1, dtype=torch.int32, device="cuda")
    with forced_kernel(kernel.name):
        return gmg.fused_experts(
            identity[0].to("cuda", torch.bfloat16), w13, weight.given.to("cuda"), ids + 1.0, ids,
            activation="relu2", quantize_activations=True,
        ).T.cpu().double()  # fmt: skip


@pytest.mark.gpu
@every_kernel
def test_the_weights_keep_their_values(kernel):
    """MXFP4's over 14 octaves of scales in a row; INT4's with and without zero points."""
    if kernel.format == "mxfp4":
        weights = [spread_mxfp4(544, 480, 14), spread_mxfp4(544, 352, 14)]
    else:
        variants = (128, False), (128, True), (None, True)
        weights = [random_int4(1, 544, 384, "cpu", g, torch.float16, z) for g, z in variants]
    for weight in weights:
        assert torch.equal(read_back(weight, kernel), weight.exact()[0])


@pytest.mark.gpu
@every_kernel
def test_groups_of_zeros_and_far_smaller_scales_do_no_harm(kernel):
    if kernel.format == "mxfp4":
        weight = spread_mxfp4(512, 512, 60)
    else:
        data, scale, _ = random_int4(1, 512, 512, "cpu", 128).given.raw_arguments
        scale = scale * 2.0 ** -(torch.randint(8, scale.shape) * 15).bfloat16()
        scale[:, :, 1::3], scale[:, 5] = 0, 0
        weight = dequantized(gmg.Int4Weight.from_checkpoint(data, scale), "cpu")
    want = weight.exact()[0]
    error = (read_back(weight, kernel) - want).abs().amax(1)
    assert (error <= 2.0**-14 * want.abs().amax(1)).all()


@both_formats
def test_long_sums_of_one_sign_stay_close(format, device):
    """The tensor cores truncate FP8 sums, which shows most where no terms cancel."""
    make = {"mxfp4": gmg.Mxfp4Weight, "int4_long": gmg.Int4Weight}[format].quantize
    cases = [
        dequantized(make(torch.rand(1, n, k) / k), device) for n, k in ((256, 7168), (7168, 128))
    ]
    layer = Layer(*cases, {"quantize_activations": True}, torch.bfloat16, device)
    hidden, weights, ids = layer.inputs(64, 1)
    hidden = hidden.abs()
    assert_rows_close(layer.experts(hidden, weights, ids), layer.exact(hidden, weights, ids), 0.04)


@both_formats
def test_a_token_that_is_not_finite_spoils_only_itself(format, device):
    layer = layer_of(format, 256, 128, 4, device, quantize_activations=True)
    hidden, weights, ids = layer.inputs(300, 2)
    clean = layer.experts(hidden, weights, ids)
    hidden[7, 3], hidden[100, 200] = torch.nan, torch.inf
    got, others = layer.experts(hidden, weights, ids), hidden.isfinite().all(1)
    assert not got[~others].isfinite().all(1).any()
    assert_same_bits(got[others], clean[others])


@both_formats
def test_the_group_gemm_rounds_each_row(format, device):
    weight, x = random_weight(format, 1, 96, 256, device), torch.randn(40, 256).bfloat16()
    scale = x.float().abs().amax(1, keepdim=True) / 448
    rounded = ((x / scale).to(torch.float8_e4m3fn).float() * scale).bfloat16()
    got = gmg.moe_group_gemm(x[None].to(device), weight.given, None, quantize_activations=True)
    assert_rows_close(got[0], weight.times(rounded, 0))


@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_other_formats_refuse_true(format, device):
    layer = layer_of(format, 64, 32, 2, device, quantize_activations=True)
    with pytest.raises(ValueError, match="quantize_activations: True needs FP8, MXFP4 or INT4"):
        layer.experts(*layer.inputs(3, 1))
