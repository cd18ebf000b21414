"""The quantisation method that runs our experts. vLLM's own still makes and loads the weights."""

from functools import cache
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ..._moe import fused_experts
from ..._weights import Weight, operand_of
from .._serving.int4 import Int4Layout
from .._serving.layouts import PROJECTIONS
from ._dispatch import modular_kernel
from ._experts import ExpertPlan


class Method(FusedMoEMethodBase):
    """Comes before the stock method among the bases of a class of the same name."""

    plan: ExpertPlan
    moe_kernel: Any  # vLLM's name for a dispatcher together with experts
    is_monolithic = False
    skip_forward_padding = False
    has_unpadded_output = False

    @property
    def supports_eplb(self) -> bool:
        """vLLM's own INT4 kernels mostly do not."""
        return isinstance(self.plan.layout, Int4Layout) or super().supports_eplb

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        if isinstance(self.plan.layout, Int4Layout):
            moe, width = layer.moe_config, self.plan.intermediate_size
            self.plan.layout.adapt_experts(layer, moe.num_local_experts, width, moe.is_act_and_mul)

    def maybe_roundup_sizes(self, hidden_size: int, *_: Any, **__: Any) -> tuple[int, int]:
        return hidden_size, self.plan.intermediate_size

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        for projection in PROJECTIONS:
            self.plan.layout.prepare(layer, projection)
        if self.plan.dispatched and self.moe_kernel is None:
            self.moe_kernel = modular_kernel(layer, self.plan.layout)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        return None

    def weights(self, layer: RoutedExperts) -> tuple[Weight, Weight]:
        return self.plan.layout.read(layer, "w13"), self.plan.layout.read(layer, "w2")

    def options(self, layer: RoutedExperts) -> dict[str, Any]:
        """Scratch memory is left to torch's allocator, which vLLM profiles and its graphs own."""
        return {
            "activation": self.plan.activation,
            "interleaved": self.plan.interleaved,
            "w13_bias": self._bias(layer, "w13_bias"),
            "w2_bias": self._bias(layer, "w2_bias"),
            "apply_router_weight_on_input": layer.apply_router_weight_on_input,
            "expert_map": layer.expert_map,
            "batch_invariant": self.plan.batch_invariant,
            "quantize_activations": self.plan.quantize_activations,
        }

    def _bias(self, layer: RoutedExperts, name: str) -> Tensor | None:
        """In 0.36 GPTQ always makes biases, which count only if the checkpoint has them."""
        is_gptq = type(self).__name__ == "AutoGPTQMoEMethod"
        if is_gptq and name not in getattr(layer, "_loaded_expert_biases", ()):
            return None
        return getattr(layer, name, None)

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """The runner computes vLLM's shared experts, unless a dispatcher overlaps them."""
        weights = self.weights(layer)
        if not self.plan.dispatched:
            return fused_experts(x, *weights, topk_weights, topk_ids, **self.options(layer))
        return self.moe_kernel.apply(
            x,
            *(operand_of("weight", weight)[0] for weight in weights),  # for their shapes
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts if self.mk_can_overlap_shared_experts else None,
            shared_experts_input=shared_experts_input,
        )


@cache
def _subclass(stock: type) -> type:
    return type(stock.__name__, (Method, stock), {})  # weight loaders test the class's name


def take_over(method: Any, plan: ExpertPlan) -> None:
    method.__class__ = _subclass(method.__class__)
    method.plan = plan
