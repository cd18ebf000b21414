"""A block's router: whether its rule is a `Routing`, and the two ways in which we take it."""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK, TopKConfig, TopKOutputFormat
from torch import Tensor

from ..._moe import fused_moe
from ..._routing import Routing, select_experts
from .._serving.eligibility import require, require_inherited
from ._experts import Experts

_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
# An operator takes no objects, so a compiled graph names them by their ids.
_by_id: "WeakValueDictionary[int, FusedRouter]" = WeakValueDictionary()


def _routing(config: TopKConfig, factor: float = 1.0, logit_bias: Tensor | None = None) -> Routing:
    """Made for each call, since a model may replace its bias."""
    bias, grouped = config.correction_bias, config.use_grouped_topk
    if config.apply_routed_scaling_factor_on_output and config.routed_scaling_factor is not None:
        factor *= config.routed_scaling_factor
    return Routing(
        config.top_k,
        # SGLang's kernels for groups with a bias know one scoring, whatever the config says.
        "sigmoid" if grouped and bias is not None else _SCORINGS[config.scoring_func],
        config.renormalize,
        factor,
        config.num_expert_group if grouped else 1,
        config.topk_group if grouped else 1,
        bias,
        logit_bias,
    )


class Selection:
    """Chooses experts from the model's logits. Making one may raise `Unsupported`."""

    def __init__(self, experts: Experts) -> None:
        self.topk, config, layer = experts.topk, experts.topk.topk_config, experts.layer
        require(type(self.topk) is TopK, f"the top-k is a {type(self.topk).__name__}")
        require_inherited(self.topk, TopK, ("forward",))
        require(config.custom_routing_function is None, "the rule is a function of the model's")
        require(
            layer.num_fused_shared_experts == 0 and layer.top_k in (None, config.top_k),
            "shared experts take slots",
        )
        require(config.scoring_func in _SCORINGS, f"the scoring is {config.scoring_func}")
        rule = _routing(config)
        biased = rule.selection_bias is not None
        size, rest = divmod(layer.num_experts, rule.num_groups)
        require(
            rest == 0 and size >= (2 if biased else 1) and size * rule.top_groups >= rule.top_k,
            f"{layer.num_experts} experts do not fill {rule.num_groups} groups",
        )
        # In these cases SGLang's own kernels differ from each other.
        require(not (biased and rule.scoring == "softmax"), "softmax has a selection bias")
        require(
            rule.renormalize or (rule.scale == 1 and not (biased and config.use_grouped_topk)),
            "scaled or biased weights are not renormalised",
        )

    def take_over(self) -> None:
        self.topk.forward = self._select

    def _select(self, hidden_states: Tensor, router_logits: Tensor, **more: Any) -> Any:
        if any(value is not None for value in more.values()):  # such as a mask, or a bias by token
            return TopK.forward(self.topk, hidden_states, router_logits, **more)
        weights, ids = select_experts(router_logits, _routing(self.topk.topk_config))
        return StandardTopKOutput(weights, ids, router_logits)


class _Deferred(NamedTuple):
    """Stands for a top-k that the experts' call will make."""

    format: TopKOutputFormat = TopKOutputFormat.STANDARD


class FusedRouter:
    """Moves the router's GEMM and the selection into the experts' call.

    It is for blocks whose rule suits a `Selection`, and which hand their logits to the top-k alone
    and its result to the experts alone. The first two of those calls then do nothing. Making one
    may raise `Unsupported`.
    """

    def __init__(self, gate: Any, experts: Experts) -> None:
        self.gate, self.topk, self.experts, self.id = gate, experts.topk, experts, id(self)
        layer, weight = experts.layer, gate.weight
        require_inherited(gate, type(gate), ("forward",))
        require(
            weight.dtype == layer.params_dtype
            and weight.shape == (layer.num_experts, layer.hidden_size),
            f"the router's weight is {weight.dtype} {list(weight.shape)}",
        )
        require(not layer.reduce_results, "the layer sums over ranks")
        # SGLang's linear layers return a pair, and DeepSeek's gate a tensor.
        self._no_logits = (None, None) if hasattr(gate, "quant_method") else None

    def take_over(self) -> None:
        self.gate.forward, self.topk.forward = self._skip_gate, self._defer
        self.experts.layer.forward = self._forward
        _by_id[self.id] = self

    def compute(self, hidden: Tensor) -> Tensor:
        experts, bias = self.experts, getattr(self.gate, "bias", None)
        routing = _routing(self.topk.topk_config, experts.factor, bias)
        return fused_moe(hidden, self.gate.weight, *experts.weights(), routing, **experts.options())

    def _skip_gate(self, *args: Any, **kwargs: Any) -> Any:
        return self._no_logits

    def _defer(self, *args: Any, **kwargs: Any) -> _Deferred:
        return _Deferred()

    def _forward(self, hidden_states: Tensor, topk_output: Any, **more: Any) -> Tensor:
        if not isinstance(topk_output, _Deferred):  # as for a batch without tokens
            return FusedMoE.forward(self.experts.layer, hidden_states, topk_output, **more)
        if torch.compiler.is_compiling():
            return _compute(hidden_states, self.id)
        return self.compute(hidden_states)


@torch.library.custom_op("grouped_moe_gemm_sglang::block", mutates_args=())
def _compute(hidden: Tensor, router: int) -> Tensor:
    return _by_id[router].compute(hidden)


_compute.register_fake(lambda hidden, _: hidden.new_empty(hidden.shape))
