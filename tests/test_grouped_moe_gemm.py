"""The NVFP4 tile GEMM's results.

Parity scripts import `make_sf` from here, so this module must not import the package.
"""

import random

import _source_loader  # noqa: F401 (puts support/ on a script's path)
import pytest
import torch
from checking import assert_rows_close, assert_same_bits, dirty_allocator, poisoned, relative_error
from nvfp4_cases import TileCase, random_bytes, swizzled, values


def make_sf(rows, k, device):
    """Random scales: (flat swizzled uint8, linear uint8 [rows, k/16])."""
    linear = random_bytes(rows, k // 16, device=device, low=32, high=80)
    return swizzled(linear, padding=0), linear


@pytest.mark.parametrize(
    "shape",
    [
        (16, 8, 64, 3, 4),
        (16, 72, 128, 3, 4),
        (16, 1024, 2048, 2, 3),
        (64, 16, 64, 2, 3),
        (64, 80, 256, 2, 3),
        (64, 64, 64, 2, 3),
        (64, 128, 256, 2, 3),
        (64, 1024, 2048, 2, 4),
        (64, 2048, 512, 2, 4),
    ],
    ids=str,
)
def test_result_matches_the_reference(gmg, device, shape):
    case = TileCase.random(*shape, device)
    out, assert_guards_intact = poisoned(case.out_shape, torch.bfloat16, device)
    assert gmg.grouped_nvfp4_gemm_bf16(**case.arguments(), out=out) is out
    assert relative_error(out, case.exact().bfloat16()) <= 0.0025
    assert_rows_close(out, case.exact())
    assert_guards_intact()


def test_random_shapes_and_ids_match_the_reference(gmg, device):
    rng = random.Random(0)
    for _ in range(30):
        tiles, experts = rng.choice([1, 2, 5, 9, 40]), rng.randint(1, 5)
        n, k = 8 * rng.randint(1, 70), 64 * rng.randint(1, 20)
        case = TileCase.random(rng.choice([16, 64]), n, k, tiles, experts, device)
        case = case.with_experts([rng.randint(-1, experts) for _ in range(tiles)])
        assert_rows_close(gmg.grouped_nvfp4_gemm_bf16(**case.arguments()), case.exact())


@pytest.mark.parametrize("tile_rows", [16, 64])
@pytest.mark.parametrize("side", ["input", "weight"])
def test_every_code_times_every_scale_decodes_exactly(gmg, device, tile_rows, side):
    # Row (scale, shift) holds the code (shift + k) % 16, so each code meets each place in a word.
    codes = ((torch.arange(16)[:, None] + torch.arange(64)) % 16).repeat(128, 1).to(torch.uint8)
    table = (codes[:, 0::2] | codes[:, 1::2] << 4).to(device)
    scales = torch.arange(128).clamp_max(0x7E).repeat_interleave(16)[:, None].repeat(1, 4)
    scales = scales.to(device, torch.uint8)
    ones = 2 * torch.eye(64, dtype=torch.uint8, device=device)
    identity, unit = ones[:, 0::2] | ones[:, 1::2] << 4, torch.full_like(scales[:64], 0x38)
    want = values(table, scales)
    if side == "input":
        x, w, x_scale, w_scale = table, identity, scales, unit
    else:
        x, w, x_scale, w_scale, want = identity, table, unit, scales, want.T
    ids = torch.zeros(len(x) // tile_rows, dtype=torch.int32, device=device)
    case = TileCase(
        tile_rows, x, w[None], x_scale, w_scale[None], torch.ones(1, device=device), ids
    )
    got = gmg.grouped_nvfp4_gemm_bf16(**case.arguments())
    torch.testing.assert_close(got.double(), want, rtol=0, atol=0)


@pytest.mark.parametrize(("scale", "alpha"), [(0x01, 1.0), (0x01, 2.0**120), (0x7E, 2.0**-120)])
def test_extreme_scales_neither_vanish_nor_overflow(gmg, device, scale, alpha):
    case = TileCase.random(16, 64, 512, 1, 1, device)
    case.input_linear.fill_(scale), case.weight_linear.fill_(scale), case.alpha.fill_(alpha)
    assert_rows_close(gmg.grouped_nvfp4_gemm_bf16(**case.arguments()), case.exact())


def test_a_nan_scale_spoils_only_what_it_feeds(gmg, device):
    case = TileCase.random(16, 72, 320, 2, 2, device).with_experts([0, 1])
    clean = gmg.grouped_nvfp4_gemm_bf16(**case.arguments())
    case.input_linear[3, 19], case.weight_linear[1, 70, 0] = 0x7F, 0xFF
    spoiled = torch.zeros_like(clean, dtype=torch.bool)
    spoiled[3], spoiled[16:, 70] = True, True
    assert_same_bits(gmg.grouped_nvfp4_gemm_bf16(**case.arguments())[~spoiled], clean[~spoiled])


def test_skipped_tiles_stay_in_a_given_out_and_are_zero_in_ours(gmg, device):
    case = TileCase.random(16, 72, 128, 5, 3, device).with_experts([-1, 2, 3, 2**31 - 1, -(2**31)])
    dirty_allocator(device)
    assert_rows_close(gmg.grouped_nvfp4_gemm_bf16(**case.arguments()), case.exact())
    out, _ = poisoned(case.out_shape, torch.bfloat16, device)
    gmg.grouped_nvfp4_gemm_bf16(**case.arguments(), out=out)
    assert out[:16].isnan().all() and out[32:].isnan().all()
    assert_rows_close(out[16:32], case.exact()[16:32])


@pytest.mark.parametrize("empty", ["n", "k", "tiles", "experts"])
def test_empty_work_gives_zeros(gmg, device, empty):
    sizes = {"n": 16, "k": 128, "tiles": 2, "experts": 2, empty: 0}
    case = TileCase.random(16, device=device, **sizes)
    dirty_allocator(device)
    out = gmg.grouped_nvfp4_gemm_bf16(**case.arguments())
    assert out.shape == case.out_shape and not out.any()


def test_make_sf_serves_as_scales(gmg, device):
    case = TileCase.random(16, 8, 128, 3, 1, device)
    flat, case.input_linear = make_sf(48, 128, device)
    assert flat.shape == (1024,) and flat.dtype == case.input_linear.dtype == torch.uint8
    assert case.input_linear.min() >= 32 and case.input_linear.max() <= 79
    out = gmg.grouped_nvfp4_gemm_bf16(**case.arguments() | {"input_scale": flat})
    assert_rows_close(out, case.exact())


def test_the_checker_sees_zeros_swapped_experts_and_nan():
    case = TileCase.random(16, 8, 64, 2, 2, "cpu").with_experts([0, 1])
    right = case.exact()
    for wrong in (torch.zeros_like(right), case.with_experts([1, 0]).exact(), right * torch.nan):
        with pytest.raises(AssertionError):
            assert_rows_close(wrong, right)
