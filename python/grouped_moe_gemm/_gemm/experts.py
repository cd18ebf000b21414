"""Grouped GEMM over rows that are sorted by expert."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import ops
from .._autograd.no_gradient import without_gradient
from .._quantize import quantized_fp8
from .._runtime.library import _operator, any_layout, check_but_layouts, require_tensor
from .._runtime.limits import is_large, require_rows, require_weight
from .._runtime.support import has_hopper_kernels
from .._weights import (
    Fp8Weight,
    RawWeight,
    Weight,
    activation_block,
    operand_of,
    takes_fp8_activations,
)
from .._weights.fp8 import FP8_BLOCK

_group_gemm = any_layout(ops.moe_group_gemm_out)
_group_gemm_fp8 = any_layout(ops._moe_group_gemm_fp8_out)
_check_group_gemm = _operator("_plan_moe_group_gemm_out")
_round = any_layout(ops._round_through_fp8_out)

# With fewer rows an expert, reading the weights sets the pace, whatever the tensor cores multiply.
_MANY_ROWS = 128


def new_result(input: Tensor, data: Tensor) -> Tensor:
    require_tensor("input", input)
    shape = input.shape[:-1] + data.shape[1:2]
    if is_large(math.prod(shape)):
        require_rows("input", input, "K")
        require_weight("weight", data)
    return input.new_empty(shape)


def multiplies_in_fp8(weight: RawWeight) -> bool:
    """The FP8 kernels need each block of scales to start at a multiple of 128 rows."""
    data, scale, _ = weight
    if data.dtype != torch.float8_e4m3fn:
        return False
    return scale is None or scale.shape[1] == 1 or data.shape[1] % (2 * FP8_BLOCK) == 0


def fp8_is_faster(input: Tensor, weight: Fp8Weight) -> bool:
    """An input [E, rows, K] may be nearly all padding, so it never counts as many rows."""
    experts, _, k = weight._shape
    try:
        many = input.numel() >= _MANY_ROWS * experts * k > 0
    except AttributeError:  # not a tensor, which the operator will report
        return False
    return (
        many
        and input.dim() == 2
        and multiplies_in_fp8(weight._arguments)
        and has_hopper_kernels(input.device)
    )


def checked_block(input: Tensor, weight: Weight, out: Tensor) -> int | None:
    """`block` for quantising `input`. Checks what the operator cannot see once that is done."""
    if not takes_fp8_activations(weight):
        raise ValueError(
            "quantize_activations: True needs FP8, MXFP4 or INT4 weights; "
            "others always multiply 16-bit activations"
        )
    require_tensor("input", input)
    require_tensor("out", out)
    if input.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"input: dtype must be bfloat16 or float16; got {input.dtype}")
    if input.dim() not in (2, 3):
        raise ValueError(f"input: shape must be [M, K] or [E, rows, K]; got {list(input.shape)}")
    if out.dtype != input.dtype:
        raise ValueError(f"out: dtype must be the input's, {input.dtype}; got {out.dtype}")
    return activation_block(operand_of("weight", weight))


def _quantized_gemm(
    given: bool, input: Tensor, weight: Weight, counts: Tensor | None, out: Tensor
) -> None:
    block, raw = checked_block(input, weight, out), operand_of("weight", weight)
    if not is_dynamo_compiling():  # the operator's own checks would come after a launch
        check_but_layouts(_check_group_gemm, input, *raw, counts, out)
    if multiplies_in_fp8(raw):
        _group_gemm_fp8(given, *quantized_fp8(input, block, saturate=False), *raw, counts, out)
    else:
        rounded = input.new_empty(input.shape)
        _round(False, input, block or max(input.shape[-1], 1), rounded)
        _group_gemm(given, rounded, *raw, counts, out)


def moe_group_gemm(
    input: Tensor,
    weight: Weight,
    expert_counts: Tensor | None,
    *,
    quantize_activations: bool | None = False,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies each expert's rows by `weight[e].T`. Rows that belong to no expert give zeros.

    Args:
        input: BF16 or FP16. Either [M, K], sorted by expert, or [E, rows, K], of which each
            expert's first `expert_counts[e]` rows count.
        weight: [E, N, K]; a tensor of the input's type, or a quantised weight.
        expert_counts: [E], not cumulative, of any integer dtype. Counts are clamped to the rows
            that there are. With input [E, rows, K], None means that all rows count.
        quantize_activations: for FP8, MXFP4 and INT4 weights, True quantises the input to FP8
            first, and False keeps its 16 bits. With FP8 weights on Hopper, None quantises an input
            [M, K] from 128 rows an expert on average.
        out: [M, N] or [E, rows, N] to write into.
    """
    data, scale, row_scale = operand_of("weight", weight)
    if quantize_activations is None and isinstance(weight, Fp8Weight):
        quantize_activations = fp8_is_faster(input, weight)
    result = new_result(input, data) if out is None else out
    if quantize_activations:
        _quantized_gemm(out is not None, input, weight, expert_counts, result)
    else:
        _group_gemm(out is not None, input, data, scale, row_scale, expert_counts, result)
    return without_gradient(result, input, weight) if out is None else out
