"""Maps vLLM's routers to `Routing`, where the two agree exactly."""

import inspect
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from ..._routing import Routing
from .._serving.eligibility import Unsupported, require, require_inherited
from ._modules import is_hooked

_ROUTERS = (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter, CustomRoutingRouter)
_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_MODELS = "vllm.model_executor.models."


def is_plain_gate(gate: Any, dtype: torch.dtype) -> bool:
    """Whether `gate` only multiplies by a weight of this type or of FP32, and adds its bias."""
    is_linear = type(gate) is torch.nn.Linear or (
        type(gate) in (ReplicatedLinear, GateLinear)
        and type(gate.quant_method) is UnquantizedLinearMethod
        and not gate.skip_bias_add
    )
    return is_linear and gate.weight.dtype in (dtype, torch.float32) and not is_hooked(gate)


def routing_of(router: Any, experts: int, logit_bias: Tensor | None = None) -> Routing:
    """It holds the router's own tensors. `experts` counts no replicas. Raises `Unsupported`."""
    kind = type(router)
    require(kind in _ROUTERS, f"the router is a {kind.__name__}")
    require_inherited(router, kind, ("select_experts", "_select_experts", "_compute_routing"))
    require(
        router.capture_fn is None and router._routing_replay_out is None,
        "the choice of experts is recorded",
    )
    if kind is CustomRoutingRouter:
        return _custom_routing(router, logit_bias)

    require(getattr(router, "_hash_indices_table", None) is None, "a table routes by token id")
    require(getattr(router, "bias_vl", None) is None, "image tokens have a bias of their own")
    require(not getattr(router, "num_fused_shared_experts", 0), "the router adds shared experts")
    require(router.scoring_func in _SCORINGS, f"the scores are {router.scoring_func}")
    groups = top_groups = 1
    if kind is GroupedTopKRouter:
        groups, top_groups = router.num_expert_group, router.topk_group
        require(
            0 < top_groups <= groups < experts
            and experts % groups == 0
            and router.top_k <= experts // groups * top_groups,
            f"the router picks {top_groups} of {groups} groups among {experts} experts",
        )
    return Routing(
        router.top_k,
        _SCORINGS[router.scoring_func],
        router.renormalize,
        getattr(router, "routed_scaling_factor", 1.0),
        groups,
        top_groups,
        getattr(router, "e_score_correction_bias", None),
        logit_bias,
    )


def _custom_routing(router: Any, logit_bias: Tensor | None) -> Routing:
    function = router.custom_routing_function
    name = getattr(function, "__qualname__", type(function).__name__)
    match f"{function.__module__}.{name}".removeprefix(_MODELS):
        case "llama4.Llama4MoE.custom_routing_function":
            return Routing(router.top_k, "sigmoid", renormalize=False, logit_bias=logit_bias)
        case "gemma4.Gemma4Router.routing_function":
            owner = function.__self__
        case "gemma4.Gemma4MoE.__init__.<locals>.routing_function":
            owner = inspect.getclosurevars(function).nonlocals["self"]
        case _:
            raise Unsupported(f"the model routes by {name}")
    return Routing(router.top_k, scale=owner.per_expert_scale.data, logit_bias=logit_bias)
