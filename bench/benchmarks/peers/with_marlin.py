"""vLLM's Marlin kernels for NVFP4 experts."""

from types import SimpleNamespace

from ..cases.base import Call
from ..cases.layers import Forward
from ..weights import BF16
from .with_vllm import softmax_route


def layer(c: Forward) -> Call | None:
    if not c.model.plain or c.format != "nvfp4":
        return None
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4
    from vllm.scalar_type import scalar_types

    if "marlin" not in c.layer.prepared:
        spec = SimpleNamespace(
            num_experts=c.model.experts, hidden_size=c.model.hidden, params_dtype=BF16,
            intermediate_size_per_partition=c.model.intermediate,
        )  # fmt: skip
        tensors = [t for w in (c.w13, c.w2) for t in (w.data, w.scale, w.global_scale)]
        repacked = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(spec, *tensors, True)
        c.layer.prepared["marlin"] = (*repacked, spec.workspace)
    (w13, s13, g13, w2, s2, g2, workspace), routed = c.layer.prepared["marlin"], softmax_route(c)
    return lambda: fused_marlin_moe(
        c.x, w13, w2, None, None, s13, s2, *routed(), scalar_types.float4_e2m1f.id,
        global_scale1=g13, global_scale2=g2, workspace=workspace,
    )  # fmt: skip
