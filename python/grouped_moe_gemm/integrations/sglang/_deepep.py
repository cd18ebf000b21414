"""A layer's experts between DeepEP's dispatch and its combine, both of which stay SGLang's."""

import torch
from sglang.srt.batch_overlap.two_batch_overlap import MaybeTboDeepEPDispatcher
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.token_dispatcher.deepep import (
    DeepEPLLCombineInput,
    DeepEPLLDispatchOutput,
    DeepEPNormalCombineInput,
    DeepEPNormalDispatchOutput,
)
from sglang.srt.layers.moe.topk import TopK

from ..._activations import SwiGLU
from ..._masked import masked_experts
from ..._moe import fused_experts
from .._serving.eligibility import require
from .._serving.layouts import Fp8Layout
from ._experts import Experts
from ._settings import require_plain_deepep


class DeepEpExperts(Experts):
    """With DeepEP, the block or its top-k applies routed_scaling_factor, and the experts do not."""

    _stock_layer, _stock_dispatcher = DeepEPMoE, MaybeTboDeepEPDispatcher

    def __init__(self, layer: DeepEPMoE, topk: TopK) -> None:
        require_plain_deepep()
        super().__init__(layer, topk)
        config = layer.moe_runner_config
        require(config.params_dtype == torch.bfloat16, "DeepEP combines only BF16")
        require(
            self.activation == SwiGLU(config.swiglu_limit)
            and not (layer.with_bias or config.apply_router_weight_on_input),
            "DeepEP's experts are not plain SwiGLU",
        )

    def take_over(self) -> None:
        super().take_over()
        self.layer.deprecate_flag = True  # which sends the rows to the method's `apply`
        if not isinstance(self.layout, Fp8Layout):  # DeepEP's default is FP8
            self.layer.dispatcher.set_quant_config({"dispatcher_output_dtype": "bf16"})

    @torch.compiler.disable
    def _apply(
        self, layer: DeepEPMoE, dispatch_output: DeepEPNormalDispatchOutput | DeepEPLLDispatchOutput
    ) -> DeepEPNormalCombineInput | DeepEPLLCombineInput:
        rows, scale, ids, weights = dispatch_output[:4]
        options = self.options() | {"hidden_scale": scale}
        if isinstance(dispatch_output, DeepEPNormalDispatchOutput):
            # The ids are local, and -1 for other ranks' experts. The combine only adds.
            result = fused_experts(rows, *self.weights(), weights, ids, **options)
            return DeepEPNormalCombineInput(result, ids, weights)
        # This combine applies the weights, and reads no row beyond an expert's count.
        out = rows.new_empty(rows.shape, dtype=torch.bfloat16)
        masked_experts(rows, *self.weights(), dispatch_output.masked_m, out=out, **options)
        return DeepEPLLCombineInput(out, ids, weights)
