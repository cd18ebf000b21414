"""The GEMM of one group with few tiles, in which the blocks of a cluster split K."""

import random
from itertools import cycle

import pytest
import torch
from checking import assert_same_bits, misaligned, strided
from grouped_cases import ORDERS, Case, every_order, laid_out

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C, compat
from grouped_moe_gemm._explain import plan_of
from grouped_moe_gemm._runtime.forcing import forced_kernel

pytestmark = pytest.mark.hopper

KERNELS = [kernel for kernel in _C.gemm_kernels() if kernel.splits_k]
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


def product(m, n, k, device, dtype=torch.bfloat16, groups=1, lines="aligned", **options):
    return Case.of_groups("batch", [0] * groups, m, n, k, device, dtype, lines=lines, **options)


@every_kernel
@every_order
@pytest.mark.parametrize("lines", ["aligned", "odd"])
def test_edges_of_tiles_and_stages_for_every_number_of_splits(kernel, orders, lines, device):
    side, dtype = kernel.tokens, getattr(torch, kernel.dtype)
    sizes = cycle(
        [(1, 1), (side - 1, side + 1), (side + 1, 7), (2 * side, side), (9, 2 * side - 4)]
    )
    results, splits = cycle([dtype, torch.float32, dtype]), set()
    with forced_kernel(kernel.name):
        for k in (1, 63, 64, 500, 512, 769, 1080, 1280, 1599, 1800, 2048, 3333):
            options = {"orders": orders, "lines": lines, "out_dtype": next(results)}
            case = product(*next(sizes), k, device, dtype, **options)
            splits.add(case.explain().launches[0].cluster)
            case.check()
    assert splits == set(range(1, 9))


@pytest.mark.gpu
@every_kernel
def test_the_operands_layouts_do_not_change_the_bits(kernel):
    a, b = (torch.randn(1, *shape, device="cuda") for shape in [(72, 2000), (2000, 200)])
    a, b = (operand.to(getattr(torch, kernel.dtype)) for operand in (a, b))
    with forced_kernel(kernel.name):
        first, *others = (
            gmg.grouped_mm(laid_out(a, of_a, lines), laid_out(b, of_b, lines))
            for of_a, of_b in ORDERS
            for lines in ("aligned", "odd")
        )
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize(
    "options",
    [{"groups": 2}, {"bias": torch.float32}, {"n": 20_000}],
    ids=["two groups", "a bias", "too many tiles"],
)
def test_what_it_cannot_run(options, device):
    case = product(**{"m": 8, "n": 64, "k": 64, "device": device} | options)
    with pytest.raises(ValueError, match="cannot run"), forced_kernel(KERNELS[0].name):
        case.run()


def empty(*shape):
    return torch.empty(shape, dtype=torch.half, device="meta")


def splits_of(op, *args):
    """The blocks that split K, after the copies that the wrapper makes. 0 for another kernel."""
    (launch,) = plan_of(op, args).launches
    return launch.cluster if "gemm_split" in launch.kernel else 0


def views_of(matrix):
    yield from (
        laid_out(matrix, order, lines) for order in "rc" for lines in ("aligned", "packed", "odd")
    )
    yield from (misaligned(matrix), strided(matrix), matrix[:1].expand_as(matrix))


@pytest.mark.parametrize(
    ("rows", "n", "k", "splits"),
    [(32, 4096, 4096, 2), (256, 2048, 4096, 3), (32, 4100, 4096, 2), (8192, 4096, 4096, 0)],
)
def test_it_is_chosen_where_tiles_are_few(rows, n, k, splits):
    a, out = empty(rows, k), empty(rows, n)
    assert splits_of("_matmul_out", a, empty(k, n), False, out) == splits
    assert splits_of("_matmul_out", a, empty(n, k), True, out) == splits
    assert splits_of("grouped_mm_out", a[None], empty(1, k, n), None, None, out[None]) == splits


def test_a_routers_weight_gradient_splits_k():
    gradient, hidden, out = empty(1, 8192, 256).mT, empty(1, 8192, 2048), empty(1, 256, 2048)
    assert splits_of("grouped_mm_out", gradient, hidden, None, None, out) > 1


@pytest.mark.parametrize("seed", range(40))
def test_no_view_changes_how_k_is_split(seed):
    draw = random.Random(seed)
    m = int(2 ** draw.uniform(0, 10))
    n, k = (draw.choice([1, 8, 8, 64]) * draw.randint(1, 200) for _ in "nk")
    a, b, out = empty(m, k), empty(k, n), empty(m, n)
    for op, arguments in {
        "_matmul_out": lambda a, b: (a, b, False, out),
        "grouped_mm_out": lambda a, b: (a[None], b[None], None, None, out[None]),
        "moe_group_gemm_out": lambda a, b: (a[None], b.T[None], None, None, None, out[None]),
    }.items():
        pairs = [*((view, b) for view in views_of(a)), *((a, view) for view in views_of(b))]
        assert len({splits_of(op, *arguments(*pair)) for pair in pairs}) == 1, (op, m, n, k)


@pytest.mark.parametrize(("m", "n", "k"), [(32, 520, 2048), (200, 516, 1024), (72, 256, 1028)])
def test_any_view_of_one_group_gives_the_bits_of_its_contiguous_copy(m, n, k, device):
    a, b = (torch.randn(shape).to(device, torch.half) for shape in [(m, k), (k, n)])
    for multiply in (
        compat.hgemm,
        lambda a, b: compat.linear(a, b.T),
        lambda a, b: gmg.grouped_mm(a[None], b[None]),
        lambda a, b: gmg.moe_group_gemm(a[None], b.T[None], None),
    ):
        for views in zip(views_of(a), views_of(b), strict=True):
            copies = (view.clone(memory_format=torch.contiguous_format) for view in views)
            assert_same_bits(multiply(*views), multiply(*copies))
