"""`moe_group_gemm` on the kernels that the planner picks."""

import pytest
import torch
from checking import assert_rows_close, assert_same_bits, relative_error
from layer_cases import through_fp8
from weight_cases import (
    both_dtypes,
    check_group_gemm,
    every_format,
    exact_group_gemm,
    random_weight,
)

import grouped_moe_gemm as gmg

both_layouts = pytest.mark.parametrize("padded", [False, True], ids=["sorted", "padded"])


@every_format
@both_dtypes
@both_layouts
def test_ragged_groups_fill_their_rows_and_spare_rows_are_zero(format, dtype, padded, device):
    weight = random_weight(format, 5, 136, 288, device, dtype)
    for counts in ([0, 0, 1, 0, 0], [3, 0, 8, 1, 2], [150, 0, 33, 7, 0], [0] * 5):
        check_group_gemm(weight, counts, device, dtype, padded)


@both_layouts
@pytest.mark.parametrize("experts", [31, 257, 1500])
def test_many_experts_find_their_rows(experts, padded, device):
    counts = (torch.randint(12, (experts,)) * (torch.rand(experts) < 0.2)).tolist()
    check_group_gemm(random_weight("dense", experts, 16, 16, device), counts, device, padded=padded)


@every_format
@pytest.mark.parametrize(
    "sizes", [(0, 2, 8, 32), (4, 0, 8, 32), (4, 2, 0, 32), (4, 2, 8, 0)], ids=str
)
def test_an_empty_dimension_gives_zeros(format, sizes, device):
    rows, experts, n, k = sizes
    weight = random_weight(format, experts, n, k, device).given
    x = torch.ones(rows, k, dtype=torch.bfloat16, device=device)
    out = x.new_full((rows, n), torch.nan)
    gmg.moe_group_gemm(x, weight, torch.full((experts,), 2, device=device), out=out)
    assert (out == 0).all()


@pytest.mark.parametrize("name", [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)])
def test_counts_of_any_integer_type_are_clamped_and_never_wrap(name, device):
    limits = torch.iinfo(dtype := getattr(torch, name))
    counts = [2, limits.min, 3, limits.max, limits.max, 1]
    weight = random_weight("dense", 6, 24, 32, device)
    for shape in [(20, 32), (6, 9, 32)]:
        x = torch.randn(shape).bfloat16()
        got = gmg.moe_group_gemm(
            x.to(device), weight.given, torch.tensor(counts, dtype=dtype).to(device)
        )
        assert_rows_close(got, exact_group_gemm(x, weight, [min(c, 99) for c in counts]))


def test_without_counts_all_padded_rows_count(device):
    weight, x = random_weight("nvfp4", 3, 40, 64, device), torch.randn(3, 11, 64).bfloat16()
    got = gmg.moe_group_gemm(x.to(device), weight.given, None)
    assert_rows_close(got, exact_group_gemm(x, weight, [11] * 3))


@pytest.mark.parametrize("format", ["fp8", "fp8_channel", "fp8_tensor"])
@both_dtypes
def test_activations_are_rounded_through_fp8_only_on_request(format, dtype, device):
    weight, counts = random_weight(format, 3, 136, 328, device), [4, 0, 9]
    x = (torch.randn(13, 328) * torch.logspace(-1, 1, 328)).to(dtype)
    x[2] = 0
    given = x.to(device), weight.given, torch.tensor(counts, device=device)
    rounded, default, kept = (
        gmg.moe_group_gemm(*given, quantize_activations=choice) for choice in (True, None, False)
    )
    assert_rows_close(
        rounded, exact_group_gemm(through_fp8(x, weight.given), weight, counts), 0.012
    )
    assert 0.01 < relative_error(rounded, kept) < 0.06
    assert_same_bits(default, kept)
