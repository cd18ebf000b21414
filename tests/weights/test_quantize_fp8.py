"""`quantize_fp8`."""

import pytest
import torch
from checking import assert_same_bits, captured, misaligned, poisoned, poisoned_bytes, strided
from weight_cases import E4M3, fp8_values

import grouped_moe_gemm as gmg

TINY = torch.finfo(torch.float32).tiny
GRID = fp8_values(torch.arange(127, dtype=torch.uint8))
both_kinds = pytest.mark.parametrize("block", [None, 128])


def assert_same_results(got, want):
    for part, wanted in zip(got, want, strict=True):
        assert_same_bits(part, wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("block", [None, 1, 24, 128, 2**40])
def test_scales_follow_the_largest_value_and_codes_are_the_nearest(dtype, block, device):
    for shape in [(1,), (3, 127), (2, 3, 129), (37, 256), (3, 1000), (2, 7168), (1, 20008)]:
        x, k = (torch.randn(shape) * torch.randn(*shape[:-1], 1).exp()).to(dtype), shape[-1]
        run = min(block or k, k)
        padded = torch.nn.functional.pad(x.float().abs(), (0, -k % run))
        want = (padded.unflatten(-1, (-1, run)).amax(-1) / 448).clamp_min(TINY)
        data, data_intact = poisoned_bytes(x.numel(), device)
        scales, scales_intact = poisoned(want.shape if block else shape[:-1], torch.float32, device)
        out = gmg.quantize_fp8(x.to(device), block, out=(data.view(shape).view(E4M3), scales))
        data_intact(), scales_intact()
        assert torch.equal(scales.cpu().view(want.shape), want)
        wanted = (x.float() / want.repeat_interleave(run, -1)[..., :k]).double()
        above = torch.bucketize(wanted.abs(), GRID).clamp(1, 126)
        least = torch.minimum(*((GRID[i] - wanted.abs()).abs() for i in (above - 1, above)))
        assert torch.equal((fp8_values(out[0].cpu()) - wanted).abs(), least)
        assert_same_results(out, gmg.quantize_fp8(x, block))


@both_kinds
def test_ties_go_to_even_infinities_saturate_and_nan_stays(block, device):
    x = torch.tensor([448, 17, 19, -21, 2**-10, 3 * 2**-10, torch.inf, -torch.inf, -torch.nan])
    data, scale = gmg.quantize_fp8(x.to(device), block)
    values = data.cpu().float()
    assert scale.item() == 1 and values[-1].isnan()
    assert values[:-1].tolist() == [448, 16, 20, -20, 0, 2**-8, 448, -448]
    assert_same_results((data, scale), gmg.quantize_fp8(x, block))


@both_kinds
def test_zeros_and_the_ends_of_the_range_have_finite_scales(block, device):
    x = torch.tensor([0, -0.0, 1e-44, 1e-38, 3e38, torch.inf, torch.nan])[:, None].repeat(1, 136)
    data, scales = gmg.quantize_fp8(x.to(device), block)
    assert (scales[[0, 1, 2, 3, 5, 6]] == TINY).all() and scales.isfinite().all()
    assert not data[:2].float().any()
    assert_same_results((data, scales), gmg.quantize_fp8(x, block))


@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (0,)], ids=str)
def test_empty_inputs(shape, device):
    x = torch.ones(shape, device=device)
    data, scales = gmg.quantize_fp8(x)
    assert (data.shape, scales.shape) == (shape, shape[:-1]) and (scales == TINY).all()
    assert gmg.quantize_fp8(x, 128)[1].shape == (*shape[:-1], shape[-1] // 128)


@both_kinds
def test_any_view_of_the_input_or_the_outputs_gives_the_same_bits(block, device):
    x = torch.randn(5, 264, device=device).bfloat16().requires_grad_()
    want = gmg.quantize_fp8(x, block)
    for view in (misaligned, strided):
        out = tuple(view(torch.zeros_like(part)) for part in want)
        assert_same_results(gmg.quantize_fp8(view(x), block, out=out), want)


def test_a_bad_argument_is_named(device):
    x = torch.ones(4, 256, device=device)
    data, scales = gmg.quantize_fp8(x)
    for name, args, out in [
        ("x", (x.double(),), None),
        ("x", (x[0, 0],), None),
        ("x", (None,), None),
        ("block", (x, 0), None),
        ("block", (x, 1.5), None),
        ("block", (x, -1), (data, scales)),
        ("out", (x,), data),
        ("data", (x,), (data[1:], scales)),
        ("data", (x,), (x.half(), scales)),
        ("data", (x,), (x.view(E4M3).view(-1)[:1024].view(4, 256), scales)),
        ("scales", (x, 128), (data, scales)),
        ("scales", (x,), (data, scales.half())),
        ("scales", (x,), (data, x[0, :4])),
    ]:
        with pytest.raises(ValueError, match=rf"^{name}: "):
            gmg.quantize_fp8(*args, out=out)


@pytest.mark.gpu
@both_kinds
def test_a_graph_replay_over_many_rows_gives_the_cpus_bits(block):
    x = torch.zeros(70001, 136, dtype=torch.bfloat16, device="cuda")
    graph, result = captured(lambda: gmg.quantize_fp8(x, block))
    x.normal_()
    graph.replay()
    assert_same_results(result, gmg.quantize_fp8(x.cpu(), block))
