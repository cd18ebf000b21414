"""Grouped GEMM of FP8 operands with FP32 scales."""

from typing import Any

import torch
from torch import Tensor, bfloat16

from .. import ops
from .._autograd.no_gradient import without_gradient
from .._runtime.library import any_layout, packed
from .grouped import new_result, require_out_dtype

_B = 1  # its place among the raw op's arguments


def repack(args: list[Any], index: int) -> None:
    """The kernels need K contiguous, and K is not b's last axis."""
    args[index] = packed(args[index].mT).mT if index == _B else packed(args[index])


_multiply = any_layout(ops.scaled_grouped_mm_out, repack)


def result_dtype(out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype not in (None, bfloat16, torch.float16, torch.float32):
        raise ValueError(f"out_dtype: must be BF16, FP16 or FP32; got {out_dtype}")
    return out_dtype or bfloat16


def scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = bfloat16,
    use_fast_accum: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`grouped_mm` of E4M3 operands times their scales, as `torch._scaled_grouped_mm`.

        a           b           row-wise scale_a, scale_b
        [M, K]      [G, K, N]   [M], [G, N]
        [G, M, K]   [K, N]      [G, M], [N]
        [M, K]      [K, N]      [G * M], [G * N]
        [G, M, K]   [G, K, N]   [G, M], [G, N]

    Args:
        a, b: E4M3. An operand whose K is not contiguous is copied.
        scale_a, scale_b: FP32. The first form also takes block scales, [M, ceil(K/128)] and
            [G, ceil(K/128), ceil(N/128)].
        offs: as in `grouped_mm`.
        bias: [G, N] in BF16, FP16 or FP32, for the first and last forms.
        out_dtype: BF16, FP16 or FP32.
        use_fast_accum: with row-wise scales, keeps sums in the tensor cores' accumulator of about
            14 bits. Otherwise they move to FP32 after every 128 of K.
        out: to write into. Its dtype overrides the default `out_dtype`.
    """
    if out is None:
        out = new_result(a, b, offs, result_dtype(out_dtype))
        _multiply(False, a, b, scale_a, scale_b, offs, bias, use_fast_accum, out)
        return without_gradient(out, a, b, scale_a, scale_b, bias)
    if out_dtype is not bfloat16 and out_dtype is not None:
        require_out_dtype(out, out_dtype)
    _multiply(True, a, b, scale_a, scale_b, offs, bias, use_fast_accum, out)
    return out
