"""quantize_nvfp4 and swizzle_scales."""

import pytest
import torch
from checking import assert_same_bits, dirty_allocator, misaligned, relative_error, strided
from nvfp4_cases import CODES, code_values, e4m3, random_bytes, scale_offsets, swizzled, values

import grouped_moe_gemm as gmg


def linear(scales, rows, k):
    return scales[..., scale_offsets(rows, k)[0].to(scales.device)]


def dequantized(packed, scales, global_scale):
    rows, k = packed.shape[-2], 2 * packed.shape[-1]
    return values(packed, linear(scales, rows, k)) * global_scale.double()[..., None, None]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "k"), [(1, 16), (33, 80), (130, 512)])
def test_scales_and_codes_are_the_nearest(device, dtype, rows, k):
    x = (torch.randn(rows, k) * torch.randn(rows, 1).exp()).to(device, dtype)
    dirty_allocator(device)
    packed, scales, global_scale = gmg.quantize_nvfp4(x)
    assert global_scale.shape == () and global_scale.cpu() == x.abs().max().float().cpu() / 2688
    assert_same_bits(scales, swizzled(linear(scales, rows, k), padding=0))

    def assert_nearest(chosen, wanted, grid):
        least = (wanted[..., None] - grid.to(device)).abs().amin(-1)
        assert ((chosen - wanted).abs() <= least + 1e-6 * wanted.abs()).all()

    scale = e4m3(linear(scales, rows, k))
    largest = x.double().view(rows, -1, 16).abs().amax(-1)
    assert_nearest(scale, largest / (6 * global_scale.double()), e4m3(torch.arange(127)))
    unit = scale.repeat_interleave(16, -1) * global_scale.double()
    assert_nearest(code_values(packed), x.double() / unit, CODES)
    assert relative_error(dequantized(packed, scales, global_scale), x) < 0.15


def test_ties_go_to_even_codes_and_large_values_saturate(device):
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]
    even = [0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, 6.0]
    x = torch.tensor([ties + [-t for t in ties], [1e9, -torch.inf] * 8], device=device)
    got = dequantized(*gmg.quantize_nvfp4(x, 1.0))
    assert got.tolist() == [even + [-e for e in even], [2688, -2688] * 8]


def test_zeros_give_zeros_with_finite_scales(device):
    packed, scales, global_scale = gmg.quantize_nvfp4(torch.zeros(3, 32, device=device))
    assert not packed.any() and not scales.any()
    assert 0 < global_scale < torch.inf and (1 / global_scale).isfinite()


def test_a_nan_or_infinity_spoils_only_its_own_block(device):
    x = torch.randn(4, 64, device=device)
    x[0, 0] = 9
    want = gmg.quantize_nvfp4(x)
    x[1, 20], x[2, 3] = torch.nan, torch.inf
    got = gmg.quantize_nvfp4(x)
    assert linear(got[1], 4, 64)[1, 1] == 0x7F
    same = dequantized(*got) == dequantized(*want)
    same[1, 16:32] = same[2, :16] = True
    assert same.all()


def test_a_stack_is_quantised_matrix_by_matrix(device):
    x = (
        torch.randn(3, 40, 96, device=device)
        * torch.tensor([1, 100, 0.01], device=device)[:, None, None]
    )
    for given in (None, torch.tensor([0.1, 0.2, 0.3], device=device)):
        stacked = gmg.quantize_nvfp4(x, given)
        for e in range(3):
            alone = gmg.quantize_nvfp4(x[e], None if given is None else given[e])
            for got, want in zip(stacked, alone, strict=True):
                assert_same_bits(got[e], want)


@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 4, 32)], ids=str)
def test_empty_input(device, shape):
    packed, scales, global_scale = gmg.quantize_nvfp4(torch.zeros(shape, device=device))
    assert packed.numel() == scales.numel() == 0 and global_scale.isfinite().all()


@pytest.mark.parametrize("view", [misaligned, strided])
def test_any_view_gives_the_result_of_its_contiguous_copy(device, view):
    x = torch.randn(5, 48, dtype=torch.bfloat16, device=device)
    for got, want in zip(gmg.quantize_nvfp4(view(x)), gmg.quantize_nvfp4(x), strict=True):
        assert_same_bits(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("global_scale", [None, 0.37, 1e-6, 1e4])
def test_the_kernel_gives_the_cpu_paths_bits(global_scale):
    x = (torch.randn(2, 700, 1040) * (3 * torch.randn(2, 700, 1)).exp()).bfloat16()
    x[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
    x[1, 5, 40] = -torch.inf
    on_gpu = gmg.quantize_nvfp4(x.cuda(), global_scale)
    for got, want in zip(on_gpu, gmg.quantize_nvfp4(x, global_scale), strict=True):
        assert_same_bits(got, want)


def test_bad_arguments_are_named(device):
    x = torch.ones(2, 32, device=device)
    for bad in (x[:, :24], x.double(), x[0], x[None, None]):
        with pytest.raises(ValueError, match=r"^x: "):
            gmg.quantize_nvfp4(bad)
    for bad in (0.0, -1.0, torch.nan, torch.inf, x[0], x[0, 0].double(), x[0, 0].to("meta")):
        with pytest.raises(ValueError, match=r"^global_scale: "):
            gmg.quantize_nvfp4(x, bad)
    for bad in (x, x[0].to(torch.uint8)):
        with pytest.raises(ValueError, match=r"^linear: "):
            gmg.swizzle_scales(bad)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (129, 5), (2, 3, 300, 9), (0, 4)], ids=str)
def test_swizzle_follows_the_documented_formula(device, shape):
    scales = random_bytes(*shape, device=device)
    assert_same_bits(gmg.swizzle_scales(scales), swizzled(scales, padding=0))
    assert gmg.swizzle_scales(scales.view(torch.float8_e4m3fn)).dtype == torch.float8_e4m3fn
