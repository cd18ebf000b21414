"""The raw operators.

Each checks every argument, writes into tensors that the caller gives and returns nothing. On the
GPU it allocates nothing. A layout that the kernels cannot read is refused, where the public
functions would copy. The operators also appear under `torch.ops.grouped_moe_gemm`.
"""

from typing import Any as _Any

from torch import sym_max as _sym_max
from torch import sym_min as _sym_min
from torch.compiler import is_dynamo_compiling as _is_dynamo_compiling

from . import _cpu
from ._diagnostics import check_mode as _check_mode
from ._runtime.library import raw_op as _raw_op

grouped_nvfp4_gemm_bf16_out = _raw_op("grouped_nvfp4_gemm_bf16_out", _cpu.grouped_nvfp4_gemm_bf16)
quantize_nvfp4_out = _raw_op("quantize_nvfp4_out", _cpu.quantize_nvfp4)
dsv3_router_gemm_out = _raw_op("dsv3_router_gemm_out", _cpu.router_gemm)
select_experts_out = _raw_op("select_experts_out", _cpu.select_experts)
route_out = _raw_op("route_out", _cpu.route)
moe_group_gemm_out = _raw_op("moe_group_gemm_out", _cpu.moe_group_gemm)
fused_experts_out = _raw_op("fused_experts_out", _cpu.fused_experts)
fused_moe_out = _raw_op("fused_moe_out", _cpu.fused_moe)
masked_experts_out = _raw_op("masked_experts_out", _cpu.masked_experts)
grouped_mm_out = _raw_op("grouped_mm_out", _cpu.grouped_mm)
scaled_grouped_mm_out = _raw_op("scaled_grouped_mm_out", _cpu.scaled_grouped_mm)
quantize_fp8_out = _raw_op("quantize_fp8_out", _cpu.quantize_fp8)
_moe_group_gemm_fp8_out = _raw_op("_moe_group_gemm_fp8_out", _cpu.moe_group_gemm_fp8)
_matmul_out = _raw_op("_matmul_out", _cpu.matmul)
_round_through_fp8_out = _raw_op("_round_through_fp8_out", _cpu.round_through_fp8)
_quantize_blocks_out = _raw_op("_quantize_blocks_out", _cpu.quantize_blocks)
_fused_experts_saving_out = _raw_op("_fused_experts_saving_out", _cpu.fused_experts_saving)
_fused_experts_backward_out = _raw_op("_fused_experts_backward_out", _cpu.fused_experts_backward)
_select_experts_backward_out = _raw_op("_select_experts_backward_out", _cpu.select_experts_backward)
_check_mode.follow_environment()


def moe_workspace_bytes(
    tokens: int,
    top_k: int,
    hidden_size: int,
    intermediate_size: int,
    num_experts: int,
    shared_intermediate_size: int | None = None,
    lora_rank: int = 0,
) -> int:
    """Enough scratch memory for `fused_experts_out` and `fused_moe_out`, with any options.

    `num_experts` is the number of the router's rows. The result also serves fewer tokens, and stops
    growing at 32,768 tokens, since more go in chunks. `lora_rank` is the larger of the two ranks,
    rounded up to a multiple of 8.
    """
    h, i = hidden_size, intermediate_size
    token = 2 * h + 4 * num_experts
    if shared_intermediate_size is not None:
        top_k, token = top_k + 1, token + 4 * shared_intermediate_size + 8
    few, many = (
        top_k * (4 * h + 2 * i + 44) + token,
        top_k * (2 * h + 3 * i + i // 32 + 192) + token,
    )
    if lora_rank:
        many += top_k * (4 * i + 4 * lora_rank + 32)
    # For the down projection's K in parts, which also take the room of activations in FP8.
    parts, most_parts = top_k * i, 24 << 20
    # Comparing a symbolic size would put a guard on it, and calls are slow for a decoding step.
    if type(tokens + few) is int and not _is_dynamo_compiling():
        few = (tokens if tokens < 1024 else 1024) * few + h // 8 + 2048
        chunk = tokens if tokens < 32768 else 32768
        parts *= chunk
        many = chunk * (many + 256) + 65536 + (parts if parts < most_parts else most_parts)
        return few if few > many else many
    # Dynamo makes the built-ins symbolic, and cannot trace torch's own functions on constants.
    least: _Any = min if _is_dynamo_compiling() else _sym_min
    most: _Any = max if _is_dynamo_compiling() else _sym_max
    chunk = least(tokens, 32768)
    many = chunk * (many + 256) + 65536 + least(chunk * parts, most_parts)
    return most(least(tokens, 1024) * few + h // 8 + 2048, many)


def masked_workspace_bytes(
    num_experts: int, rows: int, hidden_size: int, intermediate_size: int
) -> int:
    """Enough scratch memory for `masked_experts_out`, with any options. Each expert has `rows`."""
    h, i = hidden_size, intermediate_size
    return num_experts * rows * (2 * h + 3 * i + i // 32 + 136) + h // 8 + 4 * num_experts + 2048


__all__ = [
    "dsv3_router_gemm_out",
    "fused_experts_out",
    "fused_moe_out",
    "grouped_mm_out",
    "grouped_nvfp4_gemm_bf16_out",
    "masked_experts_out",
    "masked_workspace_bytes",
    "moe_group_gemm_out",
    "moe_workspace_bytes",
    "quantize_fp8_out",
    "quantize_nvfp4_out",
    "route_out",
    "scaled_grouped_mm_out",
    "select_experts_out",
]
