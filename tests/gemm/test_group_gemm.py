"""`moe_group_gemm` on the kernels that the planner picks."""

import pytest
import torch
from checking import assert_rows_close, assert_same_bits, poisoned, relative_error
from layer_cases import through_fp8
from weight_cases import (
    WeightCase,
    both_dtypes,
    check_group_gemm,
    every_format,
    exact_group_gemm,
    random_weight,
)

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C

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
def test_few_rows_are_quantised_only_on_request(format, dtype, device):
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


@every_format
@both_dtypes
@both_layouts
def test_many_rows_an_expert(format, dtype, padded, device):
    weight, counts = random_weight(format, 4, 392, 544, device, dtype), [700, 0, 129, 300]
    check_group_gemm(weight, counts, device, dtype, padded)


def assert_quantised_product(weight, counts, x, device, limit=0.006):
    out, assert_guards_intact = poisoned((*x.shape[:-1], weight.given.shape[1]), x.dtype, device)
    given = x.to(device), weight.given, torch.tensor(counts, device=device)
    gmg.moe_group_gemm(*given, quantize_activations=True, out=out)
    assert_rows_close(out, exact_group_gemm(through_fp8(x, weight.given), weight, counts), limit)
    assert_guards_intact()


@pytest.mark.parametrize("format", ["fp8", "fp8_channel", "fp8_tensor"])
@both_dtypes
@both_layouts
def test_many_rows_in_fp8(format, dtype, padded, device):
    counts = [300, 0, 129, 17]
    for n, k in [(392, 544), (131, 203)]:
        x = torch.randn((4, 310, k) if padded else (460, k)).to(dtype)
        x[(1,) if padded else slice(sum(counts), None)] = torch.nan
        assert_quantised_product(random_weight(format, 4, n, k, device), counts, x, device)


@pytest.mark.parametrize("format", ["fp8", "fp8_channel", "fp8_tensor"])
@pytest.mark.parametrize("i", [80, 256])
def test_gate_and_up_keep_their_own_scales_with_many_rows(format, i, device):
    gate, up = (random_weight(format, 2, i, 272, device) for _ in range(2))
    both = WeightCase(
        gmg.concat_gate_up(gate.given, up.given),
        lambda e, r: torch.cat([half.rows(e, slice(None)) for half in (gate, up)])[r],
        gate.home,
    )
    x = torch.randn(640, 272).bfloat16()
    assert_quantised_product(both, [500, 140], x, device, 0.008)
    check_group_gemm(both, [500, 140], device)
    given = x.to(device), both.given, torch.tensor([500, 140], device=device)
    in_fp8 = (format, i) != ("fp8", 80) and not _C.portable_forced()
    want = gmg.moe_group_gemm(*given, quantize_activations=in_fp8)
    assert_same_bits(gmg.moe_group_gemm(*given, quantize_activations=None), want)


@both_layouts
def test_none_quantises_from_128_rows_an_expert_unless_they_may_be_padding(padded, device):
    weight = random_weight("fp8", 2, 40, 64, device).given
    counts = torch.tensor([100, 9], device=device)
    for rows in (127, 128):
        x = torch.randn((2, rows, 64) if padded else (2 * rows, 64), device=device).bfloat16()
        in_fp8 = rows == 128 and not padded and not _C.portable_forced()
        want = gmg.moe_group_gemm(x, weight, counts, quantize_activations=in_fp8)
        assert_same_bits(gmg.moe_group_gemm(x, weight, counts, quantize_activations=None), want)
        want = gmg.moe_group_gemm(x, weight, counts, quantize_activations=False)
        assert_same_bits(gmg.moe_group_gemm(x, weight, counts), want)


def test_a_bad_argument_is_named_when_activations_are_quantised(device):
    x = torch.ones(4, 64, dtype=torch.bfloat16, device=device)
    given = {"input": x, "expert_counts": torch.tensor([1, 3], device=device)}
    weight = random_weight("fp8", 2, 40, 64, device).given
    for name, value in [
        ("input", x.float()), ("input", x[0]), ("input", x[:, :32]), ("input", None),
        ("expert_counts", None), ("out", x.new_ones(4, 40).half()), ("out", x.new_ones(4, 41)),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match=rf"^{name}: "):
            gmg.moe_group_gemm(**given | {name: value}, weight=weight, quantize_activations=True)
