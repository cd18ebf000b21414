"""Grouped GEMM over rows that are sorted by expert."""

import torch
from torch import Tensor

from . import ops
from ._library import any_layout, require_tensor
from ._no_gradient import without_gradient
from ._operand import FP8_BLOCK
from ._weights import Fp8Weight, Weight, operand_of

_group_gemm = any_layout(ops.moe_group_gemm_out)
_round = any_layout(ops._round_through_fp8_out)


def _quantized(input: Tensor, weight: Weight) -> Tensor:
    if not isinstance(weight, Fp8Weight):
        raise ValueError(
            "quantize_activations: True needs FP8 weights; "
            "others always multiply 16-bit activations"
        )
    require_tensor("input", input)
    rounded = torch.empty_like(input, memory_format=torch.contiguous_format)
    _round(input, FP8_BLOCK if weight.granularity == "block" else max(weight.shape[2], 1), rounded)
    return rounded


def moe_group_gemm(
    input: Tensor,
    weight: Weight,
    expert_counts: Tensor | None,
    *,
    quantize_activations: bool | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies each expert's rows by `weight[e].T`. Rows that belong to no expert give zeros.

    Args:
        input: BF16 or FP16. Either [M, K], sorted by expert, or [E, rows, K], of which each
            expert's first `expert_counts[e]` rows count.
        weight: [E, N, K]; a tensor of the input's type, or a quantised weight.
        expert_counts: [E], not cumulative, of any integer dtype. Counts are clamped to the rows
            that there are. With input [E, rows, K], None means that all rows count.
        quantize_activations: for FP8 weights, True rounds the input to FP8 first.
        out: [M, N] or [E, rows, N] to write into.
    """
    data, scale, row_scale = operand_of("weight", weight)
    x = _quantized(input, weight) if quantize_activations else input
    if out is not None:
        _group_gemm(x, data, scale, row_scale, expert_counts, out)
        return out
    require_tensor("input", input)
    out = input.new_empty(input.shape[:-1] + data.shape[1:2])
    _group_gemm(x, data, scale, row_scale, expert_counts, out)
    return without_gradient(out, input, weight)
