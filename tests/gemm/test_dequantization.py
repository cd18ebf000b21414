"""Every code times every scale, read back through `moe_group_gemm` with an identity input."""

import math

import nvfp4_cases
import pytest
import torch
from weight_cases import E4M3, both_dtypes, every_code_in_every_place, fp8_values, mxfp4_values

import grouped_moe_gemm as gmg

pytestmark = pytest.mark.parametrize("rows_at_once", [8, 32])


def assert_decodes(weight, exact, dtype, rows_at_once, x=1.0):
    """`weight` has one expert, whose values are `exact` [N, K]."""
    rows = (torch.eye(weight.shape[2], dtype=float) * x).to(weight.device, dtype)
    got = [gmg.moe_group_gemm(part[None], weight, None)[0] for part in rows.split(rows_at_once)]
    assert torch.equal(torch.cat(got).T.cpu().double(), exact * x)


@both_dtypes
def test_nvfp4_is_exact_for_every_scale(dtype, rows_at_once, device):
    data, scale = every_code_in_every_place(range(0x7F), 16)
    weight = gmg.Nvfp4Weight.from_checkpoint(data, scale, torch.ones(1)).to(device)
    assert_decodes(weight, nvfp4_cases.values(data[0], scale[0]), dtype, rows_at_once)


@both_dtypes
@pytest.mark.parametrize("scale_shape", [(1,), (1, 254), (1, 2, 1)], ids=str)
def test_fp8_is_exact_for_every_finite_byte(scale_shape, dtype, rows_at_once, device):
    finite = torch.tensor([b for b in range(256) if b % 128 != 0x7F], dtype=torch.uint8)
    data = finite[(torch.arange(254)[:, None] + 5 * torch.arange(64)) % 254].view(E4M3)
    weight = gmg.Fp8Weight.from_checkpoint(data[None], torch.full(scale_shape, 0.5)).to(device)
    assert_decodes(weight, fp8_values(data) / 2, dtype, rows_at_once)


@pytest.mark.parametrize(
    ("dtype", "scales", "x"),
    [
        (torch.bfloat16, [0, *range(2, 253)], 1),
        (torch.float16, [0, *range(104, 141)], 1),
        # Weights far outside FP16's range, whose products are inside it.
        (torch.float16, range(141, 155), math.ldexp(1, -14)),
        (torch.float16, range(89, 104), math.ldexp(1, 15)),
    ],
    ids=["bf16", "fp16", "fp16_large", "fp16_small"],
)
def test_mxfp4_is_exact_over_the_results_range(dtype, scales, x, rows_at_once, device):
    data, scale = every_code_in_every_place(scales, 32)
    weight = gmg.Mxfp4Weight.from_checkpoint(data, scale).to(device)
    assert_decodes(weight, mxfp4_values(data[0], scale[0]), dtype, rows_at_once, x)
