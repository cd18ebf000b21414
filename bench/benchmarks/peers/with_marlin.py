"""vLLM's Marlin experts, which multiply quantised weights by 16-bit activations."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..cases.base import Call
from ..cases.layers import Forward
from ..cases.serving import Block
from ..shapes import INT4_GROUPS
from ..weights import BF16, Weights
from .glue import Operands, Run, as_padded_layer

_TYPES = {
    "nvfp4": "float4_e2m1f",
    "mxfp4": "float4_e2m1f",
    "int4": "uint4b8",
    "int4-g32": "uint4b8",
    "fp8-a16": "float8_e4m3fn",
}


def _repacked_int4(w: Weights) -> tuple[Tensor, Tensor]:
    from vllm._custom_ops import gptq_marlin_moe_repack
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_moe_permute_scales

    experts, n, k = w.shape
    no_order = torch.empty(experts, 0, dtype=torch.int32)
    data = gptq_marlin_moe_repack(w.data.mT.contiguous(), no_order, k, n, 4)
    return data, marlin_moe_permute_scales(w.scale.mT.contiguous(), k, n, INT4_GROUPS[w.format])


def _repacked(o: Operands) -> dict[str, Any]:
    """`fused_marlin_moe`'s arguments that hold the weights."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4, marlin_utils_fp8

    experts, hidden, intermediate = o.w2.shape
    spec = SimpleNamespace(
        num_experts=experts, hidden_size=hidden, intermediate_size_per_partition=intermediate,
        params_dtype=BF16, orig_dtype=BF16, weight_block_size=[128, 128], w13_weight=o.w13.data,
    )  # fmt: skip
    tensors, g13, g2 = (o.w13.data, o.w2.data, o.w13.scale, o.w2.scale), None, None
    if o.format == "nvfp4":
        prepare = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin
        w13, s13, g13, w2, s2, g2 = prepare(spec, *o.w13.tensors, *o.w2.tensors, True)
    elif o.format == "mxfp4":
        prepare = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin
        w13, w2, s13, s2, _, _ = prepare(spec, *tensors, None, None)
    elif o.format == "fp8-a16":
        w13, w2, s13, s2 = marlin_utils_fp8.prepare_fp8_moe_layer_for_marlin(spec, *tensors)
    else:
        (w13, s13), (w2, s2) = _repacked_int4(o.w13), _repacked_int4(o.w2)
    return dict(w1=w13, w2=w2, w1_scale=s13, w2_scale=s2, global_scale1=g13, global_scale2=g2)


def _experts(o: Operands) -> Run | None:
    if o.format not in _TYPES:
        return None
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new
    from vllm.scalar_type import scalar_types

    weights = o.cached("marlin", lambda: _repacked(o))
    type_id = getattr(scalar_types, _TYPES[o.format]).id
    workspace = marlin_make_workspace_new(o.x.device, 4)
    return lambda share, ids: fused_marlin_moe(
        o.x, bias1=None, bias2=None, topk_weights=share, topk_ids=ids, quant_type_id=type_id,
        workspace=workspace, **weights,
    )  # fmt: skip


def layer(c: Forward) -> Call | None:
    return as_padded_layer(_experts, c, 256, 128) if c.format in _TYPES else None


def block(c: Block) -> Call | None:
    from .shared_expert import joined

    return joined(_experts, c)
