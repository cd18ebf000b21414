"""`grouped_mm` and `scaled_grouped_mm` on the kernels that the planner picks."""

import random

import pytest
import torch
from checking import assert_rows_close, assert_same_bits
from grouped_cases import ORDERS, Case, both_functions, every_form, every_order
from weight_cases import DTYPES, E4M3

import grouped_moe_gemm as gmg


def random_problem(draw, form):
    """The ends of the groups, M, N and K. A third of the offsets fall, or leave the range."""
    sizes = {
        name: draw.choice([draw.randint(1, 20), draw.randint(1, 300), 8 * draw.randint(1, 50)])
        for name in "mnk"
    }
    if form != "batch":
        sizes[form] *= draw.choice([1, 1, 4])
    size, groups = sizes.get(form, 0), draw.choice([1, 2, 3, 5, 8, 35])
    ends = sorted(draw.randint(0, size) for _ in range(groups))
    if draw.random() < 1 / 3:
        ends = [draw.choice([end, end, end, end // 2, -5, -(2**31)]) for end in ends]
        ends[draw.randrange(groups // 2, groups)] = draw.choice([size + 1, 9999, 2**31 - 1])
    return ends, *sizes.values()


def random_options(draw, ends):
    return {
        "lines": draw.choice(["aligned", "aligned", "packed", "odd"]),
        "offs_dtype": draw.choice([torch.int32, torch.int64]),
        "spoiled": draw.choice([None, draw.randrange(len(ends))]) if len(ends) > 1 else None,
    }


@every_form
@every_order
def test_fp32_operands_and_their_gradients_keep_fp32s_precision(form, orders, device):
    draw = random.Random(orders + form)
    for _ in range(6):
        problem = random_problem(draw, form)
        options = random_options(draw, problem[0]) | {"bias": draw.choice([None, torch.float32])}
        Case.random(form, *problem, device, torch.float32, orders=orders, **options).check()
    case = Case.small(form, device, torch.float32, orders=orders, bias=torch.float32)
    leaves = [t.requires_grad_() for t in (case.a, case.b, *case.options.values())]
    got, dy = case.run(), torch.randn(case.shape, device=device)
    found, wanted = (torch.autograd.grad(y, leaves, dy.to(y)) for y in (got, case.exact()[0]))
    for pair in zip(found, wanted, strict=True):
        assert_rows_close(*pair, 2e-6)


@every_form
@every_order
def test_random_problems_agree_with_float64(form, orders, device):
    draw = random.Random(form + orders)
    for _ in range(16):
        problem, dtype = random_problem(draw, form), draw.choice(DTYPES)
        Case.random(
            form, *problem, device, dtype, orders=orders, **random_options(draw, problem[0]),
            bias=draw.choice([None, dtype, torch.float32]),
            out_dtype=draw.choice([None, torch.float32]),
        ).check()  # fmt: skip


@pytest.mark.parametrize(
    ("form", "blocks"), [("m", False), ("n", False), ("k", False), ("batch", False), ("m", True)]
)
def test_random_scaled_problems_agree_with_float64(form, blocks, device):
    draw = random.Random(f"{form} {blocks}")
    for _ in range(30):
        problem = random_problem(draw, form)
        case = Case.random(
            form, *problem, device, E4M3, **random_options(draw, problem[0]), blocks=blocks,
            orders=draw.choice(["rc", draw.choice(ORDERS)]),
            bias=draw.choice([None, *DTYPES, torch.float32]),
            out_dtype=draw.choice([*DTYPES, torch.float32]),
            use_fast_accum=draw.random() < 0.5,
        )  # fmt: skip
        if blocks:
            case.scales = [draw.choice([s, s.mT.contiguous().mT]) for s in case.scales]
        case.check()


@both_functions
@every_form
def test_an_empty_dimension_gives_zeros_or_the_bias(dtype, form, device):
    for ends, *shape in [
        ([], 8, 16, 32), ([3, 8], 0, 16, 32), ([3, 8], 8, 0, 32), ([3, 6], 8, 16, 0),
        ([0, 0], 8, 16, 32), ([200, 300], 310, 320, 0), ([0, 0], 310, 320, 336),
    ]:  # fmt: skip
        for bias in (None, torch.float32):
            Case.random(form, ends, *shape, device, dtype, bias=bias).check()


@pytest.mark.parametrize("form", ["m", "n", "k"])
@pytest.mark.parametrize("size", [24, 600])
def test_int64_offsets_are_clamped_and_never_wrap(form, size, device):
    ends = [-(2**63), 5, 7 - 2**32, 9, 2**32 + 11, 2**63 - 1, 13]
    Case.random(form, ends, size, size, size, device, offs_dtype=torch.int64).check()


@both_functions
@pytest.mark.parametrize("form", ["m", "n", "k"])
def test_nan_in_one_group_reaches_neither_neighbour(dtype, form, device):
    for lines in ("aligned", "odd"):
        sizes = [131, 5, 70, 1, 200]
        for spoiled in (1, 2):
            Case.of_groups(
                form, sizes, 150, 140, 130, device, dtype, lines=lines, spoiled=spoiled
            ).check()


def test_one_matrix_may_be_expanded_to_every_group(device):
    case = Case.of_groups("m", [200, 3, 150], 0, 136, 72, device)
    case.b = case.b[:1].expand(case.b.shape)
    case.check()


@every_form
@every_order
def test_torch_agrees_where_it_defines_a_result(form, orders, device):
    """It wants BF16, aligned groups and no rows past the last."""
    case = Case.of_groups(form, [64, 16, 176], 96, 144, 208, device, orders=orders, spare=0)
    assert_rows_close(case.run(), torch._grouped_mm(*case.args), 0.006)


@pytest.mark.gpu
@every_form
@pytest.mark.parametrize("fast", [False, True])
def test_torch_agrees_on_row_wise_scales(form, fast):
    options = {"use_fast_accum": fast, "out_dtype": torch.bfloat16}
    case = Case.of_groups(form, [64, 16, 176], 96, 144, 208, "cuda", E4M3, spare=0, **options)
    assert_rows_close(case.run(), torch._scaled_grouped_mm(*case.args, **options), 0.008)


def test_fast_accumulation_has_no_effect_with_block_scales(device):
    case = Case.of_groups("m", [140, 30], 0, 200, 1040, device, E4M3, blocks=True)
    assert_same_bits(case.run(use_fast_accum=True), case.run())


def test_quantised_operands_give_about_the_16_bit_product(device):
    case = Case.small("m", device)
    (a, scale_a), (w, scale_b) = gmg.quantize_fp8(case.a), gmg.quantize_fp8(case.b.mT)
    assert_rows_close(gmg.scaled_grouped_mm(a, w.mT, scale_a, scale_b, case.offs), case.run(), 0.07)


def test_the_checker_notices_zeros_swapped_groups_and_a_written_tail():
    case = Case.small("m", "cpu")
    good = case.run()
    swapped = gmg.grouped_mm(case.a, case.b.flip(0), case.offs)
    last = torch.tensor(len(good) - 1)
    for wrong in (good * 0, swapped, *(good.index_fill(0, last, x) for x in (1e-6, torch.nan))):
        with pytest.raises(AssertionError):
            case.assert_right(wrong)
