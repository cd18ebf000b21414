"""NVFP4 activations by NVFP4 expert weights, in tiles."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _nvfp4, ops
from ._cpu.tiles import expert_rows
from ._library import any_layout, call_packed, direct, mark_changed, refuses_layout


def _call_packed(
    op: Any, input: Tensor, weight: Tensor, input_scale: Tensor, weight_scale: Tensor, *rest: Any
) -> None:
    """Packing moves the experts, so their strides are applied first."""
    *middle, weight_stride, weight_scale_stride = rest[:6]
    experts, n, row_bytes = weight.shape
    codes = expert_rows(weight, experts, n * row_bytes, weight_stride).view(weight.shape)
    scale_bytes = _nvfp4.swizzled_bytes(n, 2 * row_bytes)
    scales = expert_rows(weight_scale, experts, scale_bytes, weight_scale_stride)
    call_packed(op, input, codes, input_scale, scales, *middle, None, None, *rest[6:])


_direct = direct(ops.grouped_nvfp4_gemm_bf16_out)
_any_layout = any_layout(ops.grouped_nvfp4_gemm_bf16_out, _call_packed)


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
        # Slices, so that a wrong rank reaches the operator's check.
        out = input.new_empty(input.shape[:1] + weight.shape[1:2], dtype=torch.bfloat16)
    args = (
        input, weight, input_scale, weight_scale, alpha, tile_expert, tile_rows,
        input_scale_stride, weight_stride, weight_scale_stride, out, fresh,
    )  # fmt: skip
    if is_dynamo_compiling():
        _any_layout(*args)
        return out
    # What _any_layout does, spelled out: each Python call costs a third of the time allowance.
    try:
        _direct(*args)
    except ValueError as error:
        if not refuses_layout(error):
            raise
        _any_layout(*args)
    mark_changed((out,))
    return out
