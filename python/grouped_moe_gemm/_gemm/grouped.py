"""Grouped GEMM of 16-bit or FP32 operands, in four forms, with gradients."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .. import ops
from .._autograd.common import any_autocast
from .._autograd.function import apply, transforms_active
from .._runtime.library import any_layout, dispatch_modes, opaque_op, require_tensor
from .._runtime.limits import is_large, require_experts, require_size

_multiply = any_layout(ops.grouped_mm_out)
_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


def _require_limits(a: Tensor, b: Tensor, counter: str, groups: int) -> None:
    require_experts(counter, groups, "groups")
    require_size("a", "M", a.shape[-2])
    require_size("b", "N", b.shape[-1])
    require_size("a", "K", a.shape[-1])
    if a.dim() >= b.dim():
        require_size("a", "G times M", groups * a.shape[-2])


def new_result(a: Tensor, b: Tensor, offs: Tensor | None, dtype: torch.dtype) -> Tensor:
    """An empty result for operands whose ranks tell the form."""
    require_tensor("a", a)
    require_tensor("b", b)
    left, right = a.shape, b.shape
    for name, shape, matrix in (("a", left, "M, K"), ("b", right, "K, N")):
        if len(shape) not in (2, 3):
            raise ValueError(
                f"{name}: shape must be [{matrix}] or [G, {matrix}]; got {list(shape)}"
            )
    m, n, stacked = left[-2], right[-1], len(left) == len(right)
    if stacked and len(left) == 3:
        counter, groups = "a", left[0]
    else:
        require_tensor("offs", offs)
        assert offs is not None
        counter, groups = "offs", offs.numel()
    if is_large(groups * m * n if stacked else m * n):
        _require_limits(a, b, counter, groups)
    return a.new_empty((groups, m, n) if stacked else (m, n), dtype=dtype)


def require_out_dtype(out: Tensor, out_dtype: torch.dtype) -> None:
    require_tensor("out", out)
    if out.dtype != out_dtype:
        raise ValueError(f"out: dtype must be out_dtype, {out_dtype}; got {out.dtype}")


def check_accumulate(accumulate: object, out: Tensor | None) -> None:
    if not isinstance(accumulate, bool):
        raise ValueError(f"accumulate: must be True or False; got {accumulate!r}")
    if accumulate and out is None:
        raise ValueError("out: must be a tensor where accumulate is True; got None")


def result_dtype(a: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype not in (None, a.dtype, torch.float32):
        raise ValueError(f"out_dtype: must be a's, {a.dtype}, or torch.float32; got {out_dtype}")
    return out_dtype or a.dtype


def autocast(a: Tensor, b: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The arguments in autocast's dtype, if it is on. An FP32 bias needs no cast."""
    require_tensor("a", a)
    if not any_autocast():
        return a, b, bias
    device = a.device.type
    if device not in ("cuda", "cpu") or not torch.is_autocast_enabled(device):
        return a, b, bias
    dtype = torch.get_autocast_dtype(device)

    def cast(tensor: Any, dtypes: tuple[torch.dtype, ...]) -> Any:
        return tensor.to(dtype) if isinstance(tensor, Tensor) and tensor.dtype in dtypes else tensor

    return cast(a, _AUTOCAST), cast(b, _AUTOCAST), cast(bias, _AUTOCAST[1:])


def _wants_gradient(a: Any, b: Any, bias: Any, out: Any = None) -> bool:
    try:
        return bool(
            a.requires_grad
            or b.requires_grad
            or (bias is not None and bias.requires_grad)
            or (out is not None and out.requires_grad)
        )
    except AttributeError:  # not a tensor, which the operator will report
        return False


def _plain_product(
    a: Tensor, b: Tensor, offs: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out = new_result(a, b, offs, dtype)
    _multiply(False, a, b, offs, bias, out, False)
    return out


# Slower to call, but it returns its result, so selective checkpointing can save that.
_savable_product = opaque_op(
    "_grouped_mm(Tensor a, Tensor b, Tensor? offs, Tensor? bias, ScalarType dtype) -> Tensor",
    _plain_product,
    lambda a, b, offs, bias, dtype: new_result(a, b, offs, dtype),
)


def _product(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    *given: Tensor,
) -> Tensor:
    """`given` is empty, or `a` and `b` as they were before autocast."""
    if is_grad_enabled() and (_wants_gradient(a, b, bias) or transforms_active()):
        masters = [
            old if old is not new and old.dtype is torch.float32 else None
            for old, new in zip(given or (a, b), (a, b), strict=True)
        ]
        return apply(_GroupedMm, a, b, offs, bias, dtype, *masters)
    return _plain_product(a, b, offs, bias, dtype)


def _is_column_major(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def _in_order(
    left: Tensor, right: Tensor, offs: Tensor | None, column_major: bool, in_fp32: bool
) -> Tensor:
    """left x right. The operator writes rows, so columns come from the transposed product."""
    dtype = torch.float32 if in_fp32 else left.dtype
    if column_major:
        return _product(right.mT, left.mT, offs, None, dtype).mT
    return _product(left, right, offs, None, dtype)


class _GroupedMm(torch.autograd.Function):
    """In every form the gradients are gradient x b^T and a^T x gradient, with the same offsets.

    An operand that autocast rounded has a master in FP32, which takes its gradient from the sums.
    """

    any_order = True

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        offs: Tensor | None,
        bias: Tensor | None,
        dtype: torch.dtype,
        a_master: Tensor | None,
        b_master: Tensor | None,
    ) -> Tensor:
        savable = torch.compiler.is_compiling() or dispatch_modes()
        out = (_savable_product if savable else _plain_product)(a, b, offs, bias, dtype)
        wants_a, wants_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None, offs)
        ctx.a_by_columns, ctx.b_by_columns = _is_column_major(a), _is_column_major(b)
        ctx.dtype, ctx.a_in_fp32, ctx.b_in_fp32 = (
            a.dtype,
            a_master is not None,
            b_master is not None,
        )
        ctx.bias_dtype = None if bias is None else bias.dtype
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b, offs = ctx.saved_tensors
        gradient = gradient.to(ctx.dtype)
        for_a = for_b = for_bias = None
        if ctx.needs_input_grad[0]:
            for_a = _in_order(gradient, b.mT, offs, ctx.a_by_columns, ctx.a_in_fp32)
        if ctx.needs_input_grad[1]:
            for_b = _in_order(a.mT, gradient, offs, ctx.b_by_columns, ctx.b_in_fp32)
        if ctx.needs_input_grad[3]:
            ones = gradient.new_ones((*gradient.shape[:-2], 1, gradient.shape[-2]))
            for_bias = _product(ones, gradient, offs, None, ctx.bias_dtype).squeeze(1)
        for_a, for_a_master = (None, for_a) if ctx.a_in_fp32 else (for_a, None)
        for_b, for_b_master = (None, for_b) if ctx.b_in_fp32 else (for_b, None)
        return for_a, for_b, None, for_bias, None, for_a_master, for_b_master


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """A matrix product for each group, as `torch._grouped_mm`. The operands' ranks tell the form.

        a           b           offs splits     result
        [M, K]      [G, K, N]   rows of a       [M, N]
        [G, M, K]   [K, N]      columns of b    [M, N]
        [M, K]      [K, N]      K               [G, M, N]
        [G, M, K]   [G, K, N]   (None)          [G, M, N]

    Args:
        a, b: BF16, FP16 or FP32, each row- or column-major. `b` may be a DTensor that is sharded
            by group.
        offs: [G], int32 or int64: each group's end. An end counts as the largest so far, clamped
            to the split dimension. Rows or columns of the result past the last end are zero.
        bias: [G, N], of a's dtype or FP32, for the first and last forms.
        out_dtype: a's dtype, which is the default, or FP32.
        out: to write into. As in torch, that rules out gradients, and autocast does not apply.
        accumulate: adds the FP32 sums to what `out` holds, and then rounds once.
    """
    if accumulate is not False:
        check_accumulate(accumulate, out)
    if hasattr(b, "placements"):
        from ..distributed._dtensor import sharded_grouped_mm

        return sharded_grouped_mm(
            a, b, offs, bias, out_dtype=out_dtype, out=out, accumulate=accumulate
        )
    if out is None:
        left, right, bias = autocast(a, b, bias)
        return _product(left, right, offs, bias, result_dtype(left, out_dtype), a, b)
    if is_grad_enabled() and _wants_gradient(a, b, bias, out):
        raise RuntimeError(
            "out: a call with out= has no gradient, but one of its arguments requires one"
        )
    if out_dtype is not None:
        require_out_dtype(out, out_dtype)
    _multiply(True, a, b, offs, bias, out, accumulate)
    return out
