"""A block's router: whether its rule is a `Routing`, and the three ways in which we take it."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK, TopKOutputFormat
from torch import Tensor

from ..._moe import fused_moe
from ..._routing import Routing, route, select_experts
from .._serving.eligibility import require, require_inherited
from ._experts import Experts
from ._settings import handles_ids, server_settings

_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_ABOUT_IDS = ("num_token_non_padded", "expert_location_dispatch_info")  # arguments of a top-k
# An operator takes no objects, so a compiled graph names them by their ids.
_by_id: "WeakValueDictionary[int, FusedRouter]" = WeakValueDictionary()


class Rule:
    """How a block chooses its routed experts. Making one may raise `Unsupported`."""

    def __init__(self, experts: Experts) -> None:
        topk, layer = experts.topk, experts.layer
        require(type(topk) is TopK, f"the top-k is a {type(topk).__name__}")
        require_inherited(topk, TopK, ("forward",))
        config, shared = topk.topk_config, layer.num_fused_shared_experts
        require(config.custom_routing_function is None, "the rule is a function of the model's")
        require(shared or layer.top_k in (None, config.top_k), "shared experts take slots")
        require(config.scoring_func in _SCORINGS, f"the scoring is {config.scoring_func}")
        self.experts, self.topk, self.shows_ids = experts, topk, handles_ids()
        self.top_k = layer.top_k - shared if shared else config.top_k
        self.count = layer.num_experts - shared - server_settings()["ep_num_redundant_experts"]

        rule = self.routing()
        biased = rule.selection_bias is not None
        size, rest = divmod(self.count, rule.num_groups)
        require(
            rest == 0 and size >= (2 if biased else 1) and size * rule.top_groups >= rule.top_k,
            f"{self.count} experts do not fill {rule.num_groups} groups",
        )
        # In these cases SGLang's own kernels differ from each other.
        require(not (biased and rule.scoring == "softmax"), "softmax has a selection bias")
        require(
            rule.renormalize or (rule.scale == 1 and not (biased and config.use_grouped_topk)),
            "scaled or biased weights are not renormalised",
        )

    def routing(self, factor: float = 1.0, logit_bias: Tensor | None = None) -> Routing:
        """Made for each call, since a model may replace its bias."""
        config = self.topk.topk_config
        bias, grouped = config.correction_bias, config.use_grouped_topk
        if (
            config.apply_routed_scaling_factor_on_output
            and config.routed_scaling_factor is not None
        ):
            factor *= config.routed_scaling_factor
        return Routing(
            self.top_k,
            # SGLang's kernels for groups with a bias know one scoring, whatever the config says.
            "sigmoid" if grouped and bias is not None else _SCORINGS[config.scoring_func],
            config.renormalize,
            factor,
            config.num_expert_group if grouped else 1,
            config.topk_group if grouped else 1,
            bias,
            logit_bias,
        )


def _top_k_around(topk: TopK, choose: Callable[..., tuple[Tensor, Tensor]]) -> TopK:
    """A copy that takes `choose` as a model's own rule, and so maps, counts and masks its ids."""
    twin = copy(topk)
    twin.topk_config = replace(
        topk.topk_config,
        custom_routing_function=choose,
        use_grouped_topk=False,
        correction_bias=None,
        apply_routed_scaling_factor_on_output=False,
        output_format=TopKOutputFormat.STANDARD,
    )
    return twin


class Selection:
    """Chooses experts from the model's logits. Making one may raise `Unsupported`."""

    def __init__(self, rule: Rule) -> None:
        require(rule.experts.layer.num_fused_shared_experts == 0, "shared experts take slots")
        self.rule, self._twin = rule, _top_k_around(rule.topk, self._choose)

    def take_over(self) -> None:
        self.rule.topk.forward = self._select

    def _choose(self, gating_output: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        return select_experts(gating_output, self.rule.routing())

    def _select(self, hidden_states: Tensor, router_logits: Tensor, **more: Any) -> Any:
        given = {name: value for name, value in more.items() if value is not None}
        if self.rule.shows_ids and all(name in _ABOUT_IDS for name in given):
            return TopK.forward_cuda(self._twin, hidden_states, router_logits, **given)
        if given:  # such as a mask, or a bias by token
            return TopK.forward(self.rule.topk, hidden_states, router_logits, **more)
        return StandardTopKOutput(*self._choose(router_logits), router_logits)


class Router:
    """Moves the router's GEMM into the top-k's call, after which SGLang handles the ids.

    It is for blocks that hand their logits to the top-k alone. The gate's call then does nothing.
    Making one may raise `Unsupported`.
    """

    def __init__(self, gate: Any, rule: Rule) -> None:
        self.gate, self.rule, self.experts = gate, rule, rule.experts
        layer, weight = self.experts.layer, gate.weight
        require_inherited(gate, type(gate), ("forward",))
        require(
            weight.dtype in (layer.params_dtype, torch.float32)
            and weight.shape == (rule.count, layer.hidden_size),
            f"the router's weight is {weight.dtype} {list(weight.shape)}",
        )
        require(not layer.reduce_results, "the layer sums over ranks")
        # SGLang's linear layers return a pair, and the gates of DeepSeek and GLM a tensor.
        self._no_logits = (None, None) if hasattr(gate, "quant_method") else None

    def take_over(self) -> None:
        self._twin = _top_k_around(self.rule.topk, self._choose)
        self.gate.forward, self.rule.topk.forward = self._skip_gate, self._select

    def _routing(self, factor: float = 1.0) -> Routing:
        return self.rule.routing(factor, getattr(self.gate, "bias", None))

    def _skip_gate(self, *args: Any, **kwargs: Any) -> Any:
        return self._no_logits

    def _choose(
        self, hidden_states: Tensor, gating_output: Tensor, **_: Any
    ) -> tuple[Tensor, Tensor]:
        return route(
            hidden_states,
            self.gate.weight,
            self._routing(),
            batch_invariant=self.experts.batch_invariant,
            logits_out=gating_output,
        )

    def _select(self, hidden_states: Tensor, router_logits: None, **more: Any) -> Any:
        shape = hidden_states.shape[0], self.rule.count
        logits = hidden_states.new_empty(shape, dtype=torch.float32)
        return TopK.forward_cuda(self._twin, hidden_states, logits, **more)


class _Deferred(NamedTuple):
    """Stands for a top-k that the experts' call will make."""

    format: TopKOutputFormat = TopKOutputFormat.STANDARD


class FusedRouter(Router):
    """Moves the top-k on into the experts' call, where nothing else looks at the ids."""

    def take_over(self) -> None:
        self.gate.forward, self.rule.topk.forward = self._skip_gate, self._defer
        self.experts.layer.forward, self.id = self._forward, id(self)
        _by_id[self.id] = self

    def compute(self, hidden: Tensor) -> Tensor:
        experts = self.experts
        routing = self._routing(experts.factor)
        return fused_moe(hidden, self.gate.weight, *experts.weights(), routing, **experts.options())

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
