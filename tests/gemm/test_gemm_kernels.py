"""Every registered kernel for many rows, forced by name."""

from itertools import cycle

import pytest
import torch
from grouped_cases import FORMS, ORDERS, Case
from weight_cases import DTYPES, E4M3, check_group_gemm, random_weight

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel

WIDTH_STEP, STAGE_BYTES, MAX_STAGES, BAND, SCAN = 16, 128, 8, 16, 32


def on(kernels):
    """On the CPU forcing only plans, so one kernel of each kind stands for the others."""
    one_each = {
        (k.name.split("_")[1], k.format, k.dtype == "float8_e4m3fn", k.promotes): k for k in kernels
    }
    cases = [pytest.param(k, "cuda", marks=pytest.mark.gpu, id=k.name) for k in kernels]
    cases += [pytest.param(k, "cpu", id=f"cpu_{k.name}") for k in one_each.values()]
    return pytest.mark.parametrize(("kernel", "device"), cases)


# Hopper's fused kernels serve layers alone, as do those that hold MXFP4's values in FP16.
GEMMS = [
    k
    for k in _C.gemm_kernels()
    if not (k.fuses and k.needs_hopper)
    and not (k.serves_backward_only or k.splits_k)
    and (k.format, k.dtype) != ("mxfp4", "float16")
]
plain_kernels = on([k for k in GEMMS if not k.dequantizes and not k.unswapped])
unswapped_kernels = on([k for k in GEMMS if k.unswapped])
dequantizing_kernels = on([k for k in GEMMS if k.dequantizes])


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


def every_width(kernel):
    return around(*range(WIDTH_STEP, kernel.tokens + 1, WIDTH_STEP))


def stage_k(kernel):
    return STAGE_BYTES // getattr(torch, kernel.dtype).itemsize


def orders_of(kernel):
    return ["rc"] if kernel.dtype == "float8_e4m3fn" else ORDERS


def variants(kernel, form):
    """An endless round of the options that the kernel serves in this form."""
    dtype = getattr(torch, kernel.dtype)
    narrow, other = DTYPES if dtype == E4M3 else (dtype, dtype)
    kinds = [{}]
    lines = ["aligned"] if kernel.name.startswith("gemm_tma") else ["odd"]
    if not kernel.needs_hopper:
        lines = ["aligned", "aligned", "odd", "aligned", "odd"]
    if dtype == E4M3:
        kinds = [{"use_fast_accum": not kernel.promotes}]
        kinds += [{"blocks": True}] if kernel.promotes and form == "m" else []
    results = [
        {"out_dtype": narrow},
        {"out_dtype": torch.float32, "bias": narrow},
        {"out_dtype": other, "bias": torch.float32},
    ]
    if dtype == torch.float32:
        results = [{}, {"bias": dtype}]
    for kind, result, line in zip(cycle(kinds), cycle(results), cycle(lines)):
        yield {"dtype": dtype, "lines": line} | kind | result


def check(kernel, case):
    with forced_kernel(kernel.name):
        assert kernel.name in [candidate.kernel for candidate in case.explain().candidates], case
        case.check()


@plain_kernels
@pytest.mark.parametrize("form", FORMS)
def test_edges_of_tiles_and_stages_in_every_order(kernel, form, device):
    m, n, k, options = kernel.tokens, kernel.weight_rows, stage_k(kernel), variants(kernel, form)
    sizes = {
        "m": [*around(m), 0, 1, 2 * m + 1],
        "n": [*around(n), 0, 1, *around(m), 2 * n + 1],
        "k": [*around(k), 0, 1, 15, 17, (MAX_STAGES + 1) * k + 1],
        "batch": [0] * 3,
    }[form]
    shapes = [
        (m - 1, n + 1, k - 1), (m + 1, n - 1, k + 1), (m, n, k), (1, 1, 2),
        (2 * m + 1, 2 * n + 8, (MAX_STAGES + 1) * k + 8),
    ]  # fmt: skip
    for orders in orders_of(kernel):
        for shape, spoiled in zip(shapes, [None, 1, None, None, None], strict=True):
            given = next(options) | {"orders": orders, "spoiled": spoiled}
            check(kernel, Case.of_groups(form, sizes, *shape, device, **given))


@plain_kernels
def test_edges_of_every_tile_width(kernel, device):
    n, k, widths = kernel.weight_rows + 8, stage_k(kernel) + 16, every_width(kernel)
    options, all_orders = variants(kernel, "m"), orders_of(kernel)
    for orders in all_orders * (4 // len(all_orders)):
        check(kernel, Case.of_groups("m", widths, 0, n, k, device, orders=orders, **next(options)))
    # In the other forms all groups have the same width.
    options = variants(kernel, "batch")
    for turn, m in enumerate(widths):
        form, orders = FORMS[1 + (turn + turn // 3) % 3], all_orders[turn % len(all_orders)]
        given = next(options) | {"orders": orders}
        check(kernel, Case.of_groups(form, [k, 24], m, n, k, device, **given))


def crowd(kernel, device):
    """Groups with more than a band of tiles and a scan of groups, and an odd number of N tiles."""
    sizes = [(BAND + 1) * kernel.tokens + 1, 0, *range(1, SCAN + 4), 0, kernel.tokens + 1]
    return sizes, (7 if device == "cuda" else 1) * kernel.weight_rows - 8


@plain_kernels
@pytest.mark.parametrize("form", FORMS)
def test_edges_of_bands_and_scans_with_more_tiles_than_sms(kernel, form, device):
    (sizes, n), options = crowd(kernel, device), variants(kernel, form)
    m = (4 if device == "cuda" else 1) * kernel.tokens + 1
    for orders in (orders_of(kernel)[0], orders_of(kernel)[-1]):
        given = next(options) | {"orders": orders, "spare": 2 * kernel.tokens + 5}
        check(kernel, Case.of_groups(form, sizes, m, n, 3 * stage_k(kernel) + 16, device, **given))


@unswapped_kernels
def test_edges_of_the_kernel_for_block_scales(kernel, device):
    m, n, k = kernel.tokens, kernel.weight_rows, stage_k(kernel)
    cases = [
        (every_width(kernel), n + 8, k + 1),
        ([*around(m), 0, 1, 2 * m + 1], n - 8, k - 1),
        ([3, m + 64], n // 2 + 8, 5 * k),
        ([m], 8, 2),
        ([m + 1, 5], 4 * n, (MAX_STAGES + 1) * k + 8),
        (*crowd(kernel, device), 3 * k + 16),
    ]
    for (sizes, *shape), out_dtype in zip(cases, cycle(DTYPES)):
        given = {"dtype": E4M3, "lines": "aligned", "orders": "rc", "out_dtype": out_dtype}
        check(kernel, Case.of_groups("m", sizes, 0, *shape, device, blocks=True, **given))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("kernel", [k for k in GEMMS if k.unswapped], ids=lambda k: k.name)
@pytest.mark.parametrize("stages", [*range(1, 11), *around(16)])
def test_block_scales_and_results_stay_with_their_tiles(kernel, stages):
    """A result leaves some stages into the next tile, of which a warpgroup may have no rows."""
    sizes, k = [7 * i * i % 401 for i in range(40)], stages * STAGE_BYTES
    given = {"dtype": E4M3, "lines": "aligned", "orders": "rc", "out_dtype": DTYPES[stages % 2]}
    check(kernel, Case.of_groups("m", sizes, 0, 1272, k, "cuda", blocks=True, spare=600, **given))


@pytest.mark.gpu
def test_block_scales_whose_rows_are_4_gib_apart():
    torch.manual_seed(0)
    a, b = (torch.randn(*shape, device="cuda").to(E4M3) for shape in [(2, 256), (1, 128, 256)])
    scale_a, scale_b = torch.rand(2, 2, device="cuda"), torch.rand(1, 2, 1, device="cuda")
    far = torch.empty_strided((2, 2), (1 << 30, 1), device="cuda").copy_(scale_a)
    offs = torch.tensor([2], dtype=torch.int32, device="cuda")
    results = [gmg.scaled_grouped_mm(a, b.mT, scale, scale_b, offs) for scale in (far, scale_a)]
    assert torch.equal(*results)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("n_tiles", [12, 14, 16], ids=["6 clusters", "1 cluster", "2 clusters"])
@pytest.mark.parametrize("blocks", [False, True])
def test_long_tiles_of_the_greedy_scheduler_cover_every_row(n_tiles, blocks):
    sizes = [3400, 0, *range(1, 1400, 42), 0, 257]
    given = {"dtype": E4M3, "blocks": True} if blocks else {}
    n, k = 128 * n_tiles - 8, 40 * STAGE_BYTES // (1 if blocks else 2)
    Case.of_groups("m", sizes, 0, n, k, "cuda", lines="aligned", spare=700, **given).check()


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("rows", "k", "n", "cluster"),
    [(384, 2048, 768, 1), (384, 2048, 4096, 2), (512, 1024, 1024, 1), (2048, 1024, 1024, 2)],
)
def test_blocks_share_x_only_where_a_group_has_many_tiles(rows, k, n, cluster):
    a, b = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((8 * rows, k), (8, n, k)))
    offs = rows * torch.arange(1, 9, dtype=torch.int32)
    (launch,) = gmg.explain(gmg.grouped_mm, a, b.mT, offs).launches
    assert launch.cluster == cluster


@pytest.mark.gpu
@pytest.mark.parametrize("k", [64, 1000])
@pytest.mark.parametrize("given", [{}, {"dtype": E4M3}, {"dtype": E4M3, "blocks": True}], ids=str)
def test_short_tiles_in_long_groups_cover_every_row(k, given):
    sizes = [9000, 0, 1, 257, 2999, 63, 4100, 1025]
    Case.of_groups("m", sizes, 0, 1016, k, "cuda", lines="aligned", spare=700, **given).check()


def formats_of(kernel):
    if kernel.format != "fp8":
        return [kernel.format]
    if not kernel.needs_hopper:
        return ["fp8", "fp8_channel", "fp8", "fp8_tensor"]
    return ["fp8"] if kernel.promotes else ["fp8_channel", "fp8_tensor"]


def check_dequantizing(kernel, format, counts, n, k, device, padded):
    dtype = getattr(torch, kernel.dtype)
    weight = random_weight(format, len(counts), n, k, device, dtype)
    x = torch.empty(sum(counts), k, dtype=dtype, device=device)
    given = x, weight.given, torch.tensor(counts, device=device)
    with forced_kernel(kernel.name):
        plan = gmg.explain(gmg.moe_group_gemm, *given, quantize_activations=False)
        assert kernel.name in [candidate.kernel for candidate in plan.candidates], plan
        check_group_gemm(weight, counts, device, dtype, padded)


@dequantizing_kernels
def test_edges_of_tiles_widths_and_stages_with_quantised_weights(kernel, device):
    m, n, step = kernel.tokens, kernel.weight_rows, 16 if kernel.format == "fp8" else 32
    ragged = [*around(m), 0, 1, 2 * m + 1]
    cases = [
        (ragged, n - 1, 128 - step, False),
        (ragged, n + 1, 128 + step, True),
        (ragged, n, 256, True),
        ([3, m], 24, step, False),
        ([m + 1, 5], 2 * n + 8, (MAX_STAGES + 1) * 256 + step, False),
        (every_width(kernel), n + 8, 256 + step, False),
    ]
    for format, (counts, *shape, padded) in zip(cycle(formats_of(kernel)), cases):
        check_dequantizing(kernel, format, counts, *shape, device, padded)


@dequantizing_kernels
def test_edges_of_bands_and_scans_with_quantised_weights(kernel, device):
    check_dequantizing(kernel, formats_of(kernel)[0], *crowd(kernel, device), 160, device, False)
