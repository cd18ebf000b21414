"""NVFP4 activations by NVFP4 expert weights, in tiles."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._autograd.no_gradient import without_gradient
from .._runtime.library import any_layout, packed
from .._runtime.limits import is_large, require_rows, require_size
from .._weights.swizzle import expert_rows, swizzled_bytes

_WEIGHT, _WEIGHT_SCALE = 1, 3
_STRIDE_OF = {_WEIGHT: 8, _WEIGHT_SCALE: 9}  # places among the raw op's arguments


def _repack(args: list[Any], index: int) -> None:
    """Packing moves the experts, so their stride is applied first."""
    if index in _STRIDE_OF:
        experts, n, row_bytes = shape = args[_WEIGHT].shape
        size = n * row_bytes if index == _WEIGHT else swizzled_bytes(n, 2 * row_bytes)
        rows = expert_rows(args[index], experts, size, args[_STRIDE_OF[index]])
        args[index], args[_STRIDE_OF[index]] = rows.view(shape) if index == _WEIGHT else rows, None
    args[index] = packed(args[index])


_tile_gemm = any_layout(ops.grouped_nvfp4_gemm_bf16_out, _repack)


def grouped_nvfp4_gemm_bf16(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    tile_expert: Tensor,
    *,
    tile_rows: int,
    input_scale_stride: int = 0,
    weight_stride: int | None = None,
    weight_scale_stride: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies each tile of NVFP4 rows by its expert's NVFP4 weights, giving BF16 [rows, N].

    With `e = tile_expert[r // tile_rows]`, row r is `alpha[e] * input[r] @ weight[e].T`, summed in
    FP32. A tile whose expert is outside [0, E) is skipped: its rows stay as they are in a given
    `out`, and are zero otherwise.

    Args:
        input: packed codes [tiles * tile_rows, K/2]; K is a multiple of 64.
        weight: packed codes [E, N, K/2]; N is a multiple of 8.
        input_scale: one buffer of swizzled E4M3 scales for all rows.
        weight_scale: one such buffer for each expert, as [E, bytes] or flat.
        alpha: FP32 [E]; the input's global scale times the expert's.
        tile_expert: int32 [tiles], in any order.
        tile_rows: 16 or 64.
        input_scale_stride: must not be negative, and has no effect.
        weight_stride: bytes between experts; None means the tensor's own.
        weight_scale_stride: likewise; a flat buffer's own is tightly packed.
        out: BF16 [rows, N] to write into.
    """
    fresh = out is None
    if out is None:
        shape = *input.shape[:1], *weight.shape[1:2]  # a wrong rank reaches the operator's check
        if is_large(math.prod(shape)):
            require_rows("input", input, "K/2")
            require_size("weight", "E", sum(weight.shape[:1]))
            require_size("weight", "N", sum(weight.shape[1:2]))
        out = input.new_empty(shape, dtype=torch.bfloat16)
    _tile_gemm(
        not fresh, input, weight, input_scale, weight_scale, alpha, tile_expert, tile_rows,
        input_scale_stride, weight_stride, weight_scale_stride, out, fresh,
    )  # fmt: skip
    return without_gradient(out, input_scale, weight_scale, alpha) if fresh else out
