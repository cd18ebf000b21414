"""Hopper's GEMMs keep FP8 weights' sums in units of a block's scale, whatever the scales are."""

import pytest
import torch
from checking import assert_same_bits
from training_cases import check_result, layer_of, with_strays
from weight_cases import WeightCase, both_dtypes, fp8_values

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime.forcing import forced_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]
# Factors of a row's six scales.
SPREADS = {
    "zeros": [0, 0, 1, 0, 1, 0],
    "signs": [-1, 1, -1, -1, 1, -1],
    "falling": [1, 2**-20, 2**-40, 2**-60, 2**-80, 2**-100],
    "rising": [2**-100, 2**-80, 2**-60, 2**-40, 2**-20, 1],
    "alternating": [1, 2**-100, 1, 2**-47, 2**-49, 1],
    "nothing": [0] * 6,
}


def spread(weight, factors):
    data, scale, _ = weight.given.raw_arguments
    scale = scale.flatten(1, 2) * torch.tensor(factors, device=scale.device)
    each = scale.double().repeat_interleave(128, 1).repeat_interleave(128, 2)
    values = (fp8_values(data) * each).cpu()
    given = gmg.Fp8Weight.from_checkpoint(data, scale, in_place=True)
    return WeightCase(given, lambda e, r: values[e, r], "cpu")


@both_dtypes
@pytest.mark.parametrize("name", SPREADS)
def test_scales_may_be_far_apart_negative_or_zero(name, dtype):
    layer = layer_of("fp8", 768, 768, 3, "cuda", dtype)
    layer.w13, layer.w2 = spread(layer.w13, SPREADS[name]), spread(layer.w2, SPREADS[name])
    type_name = str(dtype).removeprefix("torch.")
    for tokens in (2, 170):
        inputs, results = with_strays(layer, tokens, 2), []
        for kernel in ("gather_fp8_{}_64x256", "gather_fp8_{}_144x256", "strips_fp8_{}"):
            with forced_kernel("gemm_" + kernel.format(type_name)):
                results.append(check_result(layer, *inputs))
            assert_same_bits(results[-1], results[0])
        assert results[0].any() == any(SPREADS[name])
