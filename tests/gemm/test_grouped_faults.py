"""Faults that users met in other grouped GEMMs, each with a result that was worked out on paper."""

import pytest
import torch
from checking import dirty_allocator, misaligned, poisoned
from test_known_faults import assert_rows_are, ones, stairs
from weight_cases import E4M3

import grouped_moe_gemm as gmg


def offsets(ends, device):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def scaled(a, b, offs, **options):
    scales = (x.new_ones(s, dtype=torch.float32) for x, s in [(a, len(a)), (b, b.shape[::2])])
    return gmg.scaled_grouped_mm(a.to(E4M3), b.to(E4M3), *scales, offs, **options)


@pytest.mark.parametrize("times", [1, 16])
@pytest.mark.parametrize(
    ("m", "ends", "sizes"),
    [
        (32, [16, 16, 32], [16, 0, 16]),
        (16, [0, 16, 16], [0, 16, 0]),
        (48, [16, 32], [16, 16]),
        (48, [32, 16, 9999], [32, 0, 16]),
        (48, [-5, 16], [0, 16]),
    ],
    ids=["empty_group", "empty_ends", "rows_past_the_end", "wild", "negative"],
)
def test_empty_groups_spare_rows_and_wild_offsets_on_dirty_memory(m, ends, sizes, times, device):
    m, sizes, offs = m * times, [size * times for size in sizes], offsets(ends, device) * times
    rows = [64 * (e + 1) for e, size in enumerate(sizes) for _ in range(size)]
    rows += [0] * (m - len(rows))
    a, b = ones(m, 64, device=device), stairs(len(ends), device)
    for function in (gmg.grouped_mm, scaled):
        out, assert_guards_intact = poisoned((m, 64), torch.bfloat16, device)
        assert_rows_are(function(a, b, offs, out=out), rows)
        assert_guards_intact()
    dirty_allocator(device)
    result = gmg.grouped_mm(a.requires_grad_(), b.requires_grad_(), offs)
    dirty_allocator(device)
    result.sum().backward()
    assert_rows_are(result, rows)
    assert_rows_are(a.grad, rows)
    assert_rows_are(b.grad.flatten(1), sizes)


def test_zero_rows_eager_and_compiled_give_zero_gradients(device):
    compiled = torch.compile(gmg.grouped_mm, fullgraph=True, backend="aot_eager")
    for function in (gmg.grouped_mm, compiled):
        a, b, bias = ones(0, 64, device=device), stairs(2, device), ones(2, 64, device=device)
        a, b, bias = (x.requires_grad_() for x in (a, b, bias))
        result = function(a, b, offsets([0, 0], device), bias=bias)
        dirty_allocator(device)
        result.sum().backward()
        assert result.shape == a.grad.shape == (0, 64)
        assert (b.grad == 0).all() and (bias.grad == 0).all()
    torch.compiler.reset()


@pytest.mark.parametrize("fast", [False, True])
def test_fp8_groups_need_no_alignment(fast, device):
    given = ones(21, 64, device=device), stairs(3, device), offsets([1, 8, 21], device)
    assert_rows_are(scaled(*given, use_fast_accum=fast), [64] + [128] * 7 + [192] * 13)


@pytest.mark.parametrize("groups", [33, 1024, 4096])
def test_many_groups_of_one_row(groups, device):
    a, b = ones(groups, 64, device=device), stairs(groups, device).requires_grad_()
    offs = offsets(range(1, groups + 1), device)
    result = gmg.grouped_mm(a, b, offs)
    assert_rows_are(result, [64 * (e + 1) for e in range(groups)])
    result.backward(b.detach()[:, 0])
    assert torch.equal(b.grad, b)
    small = b.detach() % 15
    assert torch.equal(scaled(a, small, offs), 64 * small[:, 0])


@pytest.mark.gpu
def test_operands_and_results_past_31_bits_of_elements():
    a, b = ones(525312, 4096, device="cuda"), ones(2, 4096, 8, device="cuda")
    a[-2] = 2
    offs = offsets([525300, 525312], "cuda")
    narrow = gmg.grouped_mm(a, b, offs)
    assert_rows_are(narrow[-2:], [8192, 4096])
    assert (gmg.grouped_mm(a.T, narrow, offs)[1] == 15 * 4096).all()
    data, scales = gmg.quantize_fp8(a)
    got = gmg.scaled_grouped_mm(data, b.to(E4M3), scales, scales.new_ones(2, 8), offs)
    assert_rows_are(got[-2:], [8192, 4096])
    assert_rows_are(gmg.grouped_mm(narrow, b.mT, offs, out=a)[-2:], [65536, 32768])
    del a, data
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_weights_and_their_gradient_past_32_bits_of_elements():
    weight = torch.zeros(513, 4096, 2048, dtype=torch.bfloat16, device="cuda")
    weight[256::256] = 1
    for rows in (1, 300):
        offs, a = (
            offsets([0] * 256 + [rows] * 256 + [2 * rows], "cuda"),
            ones(600, 2048, device="cuda"),
        )
        assert_rows_are(gmg.grouped_mm(a[: 2 * rows], weight.mT, offs), [2048] * 2 * rows)
    gmg.grouped_mm(ones(4096, 600, device="cuda"), a, offs, out=weight.fill_(1))
    assert (weight[256::256] == 300).all() and not weight[511].any()
    del weight
    torch.cuda.empty_cache()


def test_an_input_one_element_off_alignment(device):
    a, offs = misaligned(ones(5, 64, device=device)), offsets([2, 5], device)
    assert_rows_are(gmg.grouped_mm(a, stairs(2, device), offs), [64] * 2 + [128] * 3)


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("blocks", [False, True])
def test_small_fp8_products_survive_beside_large_ones(blocks, rows, device):
    row = torch.tensor([16.0] * 128 + [1.0] * 4096, device=device)
    a, b = row.repeat(rows, 1).to(E4M3), row.repeat(1, 8, 1).to(E4M3).mT
    scales = map(row.new_ones, [(rows, 33), (1, 33, 1)] if blocks else [(rows,), (1, 8)])
    got = gmg.scaled_grouped_mm(a, b, *scales, offsets([rows], device), out_dtype=torch.float32)
    assert_rows_are(got, [36864] * rows)


def test_an_fp32_input_under_autocast_gives_a_bf16_result(device):
    with torch.autocast(device, torch.bfloat16):
        got = gmg.grouped_mm(
            torch.ones(3, 64, device=device), stairs(2, device), offsets([1, 3], device)
        )
    assert got.dtype == torch.bfloat16
    assert_rows_are(got, [64, 128, 128])
