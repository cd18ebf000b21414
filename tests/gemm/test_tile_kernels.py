"""Every registered tile kernel, forced by name, and the planner's choice among them."""

import pytest
import torch
from checking import assert_rows_close, assert_same_bits, poisoned
from nvfp4_cases import TileCase

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._explain import plan_of
from grouped_moe_gemm._runtime.forcing import forced_kernel
from grouped_moe_gemm._weights.swizzle import swizzled_bytes

every_kernel = pytest.mark.parametrize("kernel", _C.tile_kernels(), ids=lambda kernel: kernel.name)


def check(kernel, case):
    exact = case.exact()
    ids = case.tile_expert.repeat_interleave(case.tile_rows)
    live = (ids >= 0) & (ids < len(case.weight))
    out, assert_guards_intact = poisoned(case.out_shape, torch.bfloat16, "cuda")
    with forced_kernel(kernel.name):
        gmg.grouped_nvfp4_gemm_bf16(**case.arguments(), out=out)
        assert_rows_close(gmg.grouped_nvfp4_gemm_bf16(**case.arguments()), exact)
    assert_rows_close(out[live], exact[live])
    assert out[~live].isnan().all()
    assert_guards_intact()


@pytest.mark.gpu
@every_kernel
def test_edges_of_n_and_k_fill_their_outputs_and_no_others(kernel):
    rows = kernel.weight_rows
    for n, k in [(8, 64), (rows - 8, 192), (rows, 256), (rows + 8, 320), (2 * rows + 72, 2368)]:
        check(kernel, TileCase.random(kernel.tokens, n, k, 11, 3, "cuda"))


@pytest.mark.gpu
@every_kernel
def test_many_items_a_block_with_skipped_tiles_among_them(kernel):
    tiles = 2400 if kernel.splits == 1 else 100  # over 32 items for each persistent block
    case = TileCase.random(kernel.tokens, kernel.weight_rows + 8, 320, tiles, 3, "cuda")
    check(kernel, case.with_experts(torch.randint(-1, 4, (tiles,)).tolist()))


@pytest.mark.gpu
@every_kernel
def test_repeated_calls_give_the_same_bits(kernel):
    """Blocks take several items, so that stores hold up the loads of the next item's stages."""
    arguments = TileCase.random(kernel.tokens, 520, 768, 150, 8, "cuda").arguments()
    with forced_kernel(kernel.name):
        first = gmg.grouped_nvfp4_gemm_bf16(**arguments)
        differing = sum(
            (gmg.grouped_nvfp4_gemm_bf16(**arguments) != first).sum() for _ in range(250)
        )
    assert differing == 0


@pytest.mark.gpu
def test_offsets_past_32_bits():
    case = TileCase.random(64, 4096, 2048, 2, 2, "cuda").with_experts([0, 1])
    arguments = case.arguments()
    want = gmg.grouped_nvfp4_gemm_bf16(**arguments)
    apart = 2**32 + 2**20
    for name in ("weight", "weight_scale"):
        near = arguments[name]
        far = near.new_empty(apart + near[0].numel())
        arguments[name] = far.as_strided(near.shape, (apart, *near.stride()[1:])).copy_(near)
    assert_same_bits(gmg.grouped_nvfp4_gemm_bf16(**arguments), want)

    tiles = 2**32 // (64 * 4096) + 2
    case = TileCase.random(64, 4096, 64, tiles, 1, "cuda").with_experts([-1] * (tiles - 1) + [0])
    last = TileCase(
        64, case.input[-64:], case.weight, case.input_linear[-64:], case.weight_linear, case.alpha,
        case.tile_expert[-1:],
    )  # fmt: skip
    assert_rows_close(gmg.grouped_nvfp4_gemm_bf16(**case.arguments())[-64:], last.exact())


def planned(tiles, tile_rows, n, k, experts):
    def meta(*shape, dtype=torch.uint8):
        return torch.empty(shape, dtype=dtype, device="meta")

    rows = tiles * tile_rows
    plan = plan_of(
        "grouped_nvfp4_gemm_bf16_out",
        [
            meta(rows, k // 2), meta(experts, n, k // 2), meta(swizzled_bytes(rows, k)),
            meta(experts, swizzled_bytes(n, k)), meta(experts, dtype=torch.float32),
            meta(tiles, dtype=torch.int32), tile_rows, 0, None, None,
            meta(rows, n, dtype=torch.bfloat16),
        ],
    )  # fmt: skip
    return next(kernel for kernel in _C.tile_kernels() if kernel.name == plan.launches[-1].kernel)


@pytest.mark.hopper
@pytest.mark.parametrize("tile_rows", [16, 64])
def test_the_planner_spreads_little_work_and_widens_for_much(tile_rows):
    one, many = (planned(tiles, tile_rows, 1024, 2048, 256) for tiles in (1, 4096))
    assert one.tokens == many.tokens == tile_rows
    assert one.splits > 1 and many.splits == 1
    assert one.weight_rows < many.weight_rows


def test_every_kernel_is_chosen_for_some_problem():
    chosen = {
        planned(tiles, tile_rows, n, k, 8).name
        for tile_rows in (16, 64)
        for tiles in (1, 4, 16, 1024)
        for n in (512, 1024, 2048)
        for k in (512, 2048, 7168)
    }
    assert chosen == {
        kernel.name for kernel in _C.tile_kernels() if kernel.needs_hopper != _C.portable_forced()
    }
