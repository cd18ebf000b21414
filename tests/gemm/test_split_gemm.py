"""The GEMM of one group with few tiles, in which the blocks of a cluster split K."""

from itertools import cycle

import pytest
import torch
from checking import assert_same_bits
from grouped_cases import ORDERS, Case, every_order, laid_out

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel

pytestmark = pytest.mark.hopper

KERNELS = [kernel for kernel in _C.gemm_kernels() if kernel.splits_k]
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


def product(m, n, k, device, dtype=torch.bfloat16, groups=1, lines="aligned", **options):
    return Case.of_groups("batch", [0] * groups, m, n, k, device, dtype, lines=lines, **options)


@every_kernel
@every_order
def test_edges_of_tiles_and_stages_for_every_number_of_splits(kernel, orders, device):
    side, dtype = kernel.tokens, getattr(torch, kernel.dtype)
    sizes = cycle(
        [(1, 1), (side - 1, side + 1), (side + 1, 7), (2 * side, side), (9, 2 * side - 4)]
    )
    results, splits = cycle([dtype, torch.float32, dtype]), set()
    with forced_kernel(kernel.name):
        for k in (1, 63, 64, 500, 512, 769, 1080, 1280, 1599, 1800, 2048, 3333):
            case = product(*next(sizes), k, device, dtype, orders=orders, out_dtype=next(results))
            splits.add(case.explain().launches[0].cluster)
            case.check()
    assert splits == set(range(1, 9))


@pytest.mark.gpu
@every_kernel
def test_the_operands_orders_do_not_change_the_bits(kernel):
    a, b = (torch.randn(1, *shape, device="cuda") for shape in [(72, 2000), (2000, 200)])
    a, b = (operand.to(getattr(torch, kernel.dtype)) for operand in (a, b))
    with forced_kernel(kernel.name):
        first, *others = (
            gmg.grouped_mm(laid_out(a, of_a, "aligned"), laid_out(b, of_b, "aligned"))
            for of_a, of_b in ORDERS
        )
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize(
    "options",
    [{"groups": 2}, {"bias": torch.float32}, {"lines": "odd"}, {"n": 20_000}],
    ids=["two groups", "a bias", "unaligned rows", "too many tiles"],
)
def test_what_it_cannot_run(options, device):
    case = product(**{"m": 8, "n": 64, "k": 64, "device": device} | options)
    with pytest.raises(ValueError, match="cannot run"), forced_kernel(KERNELS[0].name):
        case.run()


@pytest.mark.parametrize(("rows", "n", "splits"), [(32, 4096, 2), (256, 2048, 3), (8192, 4096, 0)])
def test_it_is_chosen_where_tiles_are_few(rows, n, splits):
    a, b = (
        torch.empty(shape, dtype=torch.half, device="meta") for shape in [(rows, 4096), (4096, n)]
    )
    for plan in (
        gmg.explain(gmg.grouped_mm, a[None], b[None]),
        gmg.explain(gmg.moe_group_gemm, a[None], b.T[None], None),
    ):
        assert ("gemm_split" in plan.kernel) * plan.launches[0].cluster == splits, plan
