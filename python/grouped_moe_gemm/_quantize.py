"""Quantisation of real values, and the scale layout that the tile GEMM reads."""

import math

import torch
from torch import Tensor

from . import ops
from ._autograd.function import refuse_tangents
from ._autograd.no_gradient import without_gradient
from ._runtime.library import any_layout, require_tensor
from ._runtime.limits import is_large, require_rows, require_size
from ._weights.swizzle import swizzle, swizzled_bytes

_quantize_fp8 = any_layout(ops.quantize_fp8_out)
_quantize_nvfp4 = any_layout(ops.quantize_nvfp4_out)


def new_fp8(x: Tensor, block: int | None) -> tuple[Tensor, Tensor]:
    """Empty results for `quantize_fp8`."""
    require_tensor("x", x)
    if x.dim() == 0:
        raise ValueError("x: shape must be [..., K]; got []")
    if block is not None and (not isinstance(block, int) or block < 1):
        raise ValueError(f"block: must be a positive integer or None; got {block!r}")
    if is_large(x.numel()):
        require_rows("x", x, "K")
    groups = () if block is None else ((x.shape[-1] + block - 1) // block,)
    data = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    return data, x.new_empty((*x.shape[:-1], *groups), dtype=torch.float32)


def quantized_fp8(x: Tensor, block: int | None, saturate: bool) -> tuple[Tensor, Tensor]:
    """`quantize_fp8` outside autograd. Unless it is to `saturate`, an infinity spoils its group."""
    data, scales = new_fp8(x, block)
    _quantize_fp8(False, x, block, data, scales, saturate)
    return data, scales


def quantize_fp8(
    x: Tensor, block: int | None = None, *, out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Quantises `x` [..., K] to E4M3: (data, FP32 scales). A value is data * scale.

    There is a scale for each row, [...], or for each `block` values, [..., ceil(K/block)]. It is
    the largest finite magnitude / 448, and at least FP32's least normal number. `x` may be BF16,
    FP16 or FP32. Infinities saturate, and NaN stays NaN.
    """
    if out is None:
        data, scales = quantized_fp8(x, block, True)
        if x.requires_grad:
            return without_gradient(data, x), without_gradient(scales, x)
        return data, scales
    if type(out) not in (tuple, list) or len(out) != 2:
        raise ValueError(f"out: must be the pair (data, scales); got {type(out).__name__}")
    data, scales = out
    _quantize_fp8(True, x, block, data, scales, True)
    return data, scales


def quantize_nvfp4(
    x: Tensor, global_scale: Tensor | float | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantises `x` [rows, K] to NVFP4: (packed codes, swizzled scales, global scale).

    A value is code * scale * global scale. The global scale defaults to amax / (6 * 448), and a
    block's scale is its amax / (6 * global scale). `x` may be BF16, FP16 or FP32, and K any
    multiple of 16.

    Returns uint8 [rows, K/2], uint8 [bytes] and an FP32 scalar. For a stack `x` [E, rows, K] each
    matrix is quantised alone, and each result gains a leading axis E.
    """
    if x.dim() < 2:
        raise ValueError(f"x: shape must be [rows, K] or [E, rows, K]; got {list(x.shape)}")
    *stack, rows, k = x.shape
    if is_large(x.numel()):
        for what, size in (("E", math.prod(stack)), ("the number of rows", rows), ("K", k)):
            require_size("x", what, size)
    if global_scale is None:
        scale = x.new_empty(stack, dtype=torch.float32)
    elif isinstance(global_scale, Tensor):
        refuse_tangents(global_scale)
        # A copy, since the raw op's schema lets it write there.
        one_for_all = global_scale.numel() == 1
        scale = (global_scale.reshape(()).expand(stack) if one_for_all else global_scale).clone()
    elif 0 < global_scale < math.inf:
        scale = x.new_full(stack, global_scale, dtype=torch.float32)
    else:
        raise ValueError(f"global_scale: must be positive and finite; got {global_scale}")
    packed = x.new_empty((*stack, rows, k // 2), dtype=torch.uint8)
    scales = x.new_empty((*stack, swizzled_bytes(rows, k)), dtype=torch.uint8)
    scale = scale.detach()
    _quantize_nvfp4(False, x, packed, scales, scale, global_scale is None)
    return packed, scales, without_gradient(scale, x, global_scale)


def swizzle_scales(linear: Tensor) -> Tensor:
    """Rearranges row-major scales [..., rows, K/16] into swizzled ones [..., bytes].

    Takes uint8 or float8_e4m3fn, and keeps the dtype. Padding bytes are zero.
    """
    if linear.dtype not in (torch.uint8, torch.float8_e4m3fn):
        raise ValueError(f"linear: dtype must be uint8 or float8_e4m3fn; got {linear.dtype}")
    if linear.dim() < 2:
        raise ValueError(f"linear: shape must be [..., rows, K/16]; got {list(linear.shape)}")
    return swizzle(linear.view(torch.uint8)).view(linear.dtype)
