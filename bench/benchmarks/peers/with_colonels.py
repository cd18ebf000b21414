"""FlashInfer's Colonels, which runs both GEMMs in one kernel, with its tuner's choice of tactic."""

from typing import Any

import torch
from torch import Tensor

from ..cases.base import Call
from ..cases.layers import Forward
from . import provider
from .glue import Operands, Run, as_layer

# FlashInfer's key for the weights, and what it needs H and I to be multiples of.
_SERVED = {"bf16": ("colonels_bf16", 128, 8), "fp8": ("colonels_fp8_block", 256, 128)}


def _up_first(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return torch.cat([up, gate], 1)


def _experts(o: Operands) -> Run | None:
    if o.format not in _SERVED or not provider("vllm"):
        return None
    (experts, hidden, intermediate), fp8 = o.w2.shape, o.format == "fp8"
    key, hidden_multiple, intermediate_multiple = _SERVED[o.format]
    if hidden % hidden_multiple or intermediate % intermediate_multiple:
        return None
    from flashinfer import fused_moe as moe
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    backend = moe.ColonelsFp8BlockConfig() if fp8 else moe.ColonelsBf16Config()
    format = moe.QuantFormat.DeepSeekFp8 if fp8 else moe.QuantFormat.BF16

    def repack() -> Any:
        scales = {"w1_scale": _up_first(o.w13.scale), "w2_scale": o.w2.scale} if fp8 else {}
        view = backend.prepare_weights(
            _up_first(o.w13.data), o.w2.data, num_local_experts=experts, hidden_size=hidden,
            intermediate_size=intermediate, **scales,
        )  # fmt: skip
        return moe.MoEWeightPack({key: view})

    config = moe.MoEConfig(
        routing=moe.RoutingConfig(experts, o.top_k),
        quant=moe.QuantConfig(weight=format, activation=format),
        experts=moe.ExpertConfig(intermediate),
        backend=moe.BackendOptions((backend,)),
        execution=moe.ExecutionConfig(tune_max_num_tokens=len(o.x)),
    )
    weights, module = o.cached("colonels", repack), moe.MoELayer(config)

    def run(share: Tensor, ids: Tensor) -> Tensor:
        x, scale = per_token_group_quant_fp8(o.x, 128, use_ue8m0=False) if fp8 else (o.x, None)
        # FlashInfer takes the scales transposed, and its kernel reads them as they lie here.
        rows = moe.MoEActivationPack(x, None if scale is None else scale.T, ids, share)
        return module(rows, weights)

    return run


def layer(c: Forward) -> Call | None:
    from flashinfer import autotune

    if (call := as_layer(_experts, c)) is not None:
        with autotune():
            call()
    return call
