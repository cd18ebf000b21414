"""Runs the router together with the experts, and logs what was taken of each layer.

`MoERunner._forward_impl` is the inside of an opaque operator, so torch.compile never sees this.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from ..._moe import fused_experts, fused_moe
from ..._routing import Routing, route, select_experts
from .._serving.eligibility import Unsupported, require
from .._serving.precision import noted
from .._serving.summary import summary
from . import logger
from ._method import Method
from ._routers import is_plain_gate, routing_of
from ._shared import Shared

_BYPASSED = ("_forward_impl", "_apply_quant_method", "_maybe_dispatch", "_maybe_combine")


@dataclass
class Adopted:
    """What a layer has taken over from its block. vLLM no longer calls these."""

    gate: Any = None
    shared: Shared | None = None
    note: str = ""  # on the shared expert, for the log


adopted: WeakKeyDictionary[MoERunner, Adopted] = WeakKeyDictionary()  # for each layer of ours
declined: WeakKeyDictionary[RoutedExperts, str] = WeakKeyDictionary()  # with the reason
_logged: WeakKeyDictionary[MoERunner, str] = WeakKeyDictionary()


class _Share(NamedTuple):
    """What is ours of a layer. It is found anew for each call, as vLLM changes routers later."""

    outcome: str
    routing: Routing | None = None
    gate_weight: Tensor | None = None


def _share_of(runner: MoERunner) -> _Share:
    layer, parts = runner.routed_experts, adopted.get(runner)
    if parts is None or not isinstance(layer.quant_method, Method):
        return _Share(f"nothing, since {declined.get(layer, 'the model supplies its own method')}")
    gate = runner.gate if parts.gate is None else parts.gate
    router, experts = runner.router, runner.moe_config.num_logical_experts
    try:
        for name in _BYPASSED:
            inherited = getattr(type(runner), name) is getattr(MoERunner, name)
            require(inherited, f"{type(runner).__name__} overrides {name}")
        require(not runner._fse_fuse_gate, "the router also gates a shared expert")
        if is_plain_gate(gate, layer.params_dtype):
            routing = routing_of(router, experts, None if gate.bias is None else gate.bias.data)
            return _Share(f"router and experts{parts.note}", routing, gate.weight.data)
        outcome = f"top-k and experts{parts.note}, on vLLM's logits"
        return _Share(outcome, routing_of(router, experts))
    except Unsupported as reason:
        return _Share(f"experts alone{parts.note}, since {reason}")


def attach(runner: MoERunner) -> None:
    """A layer that stays vLLM's runs none of our code."""
    _logged[runner] = ""
    if isinstance(runner.routed_experts.quant_method, Method):
        adopted[runner] = Adopted()
        if type(runner)._forward_impl is MoERunner._forward_impl:
            runner._forward_impl = MethodType(_forward, runner)


def log_changes() -> None:
    outcomes = {}
    for runner, before in list(_logged.items()):
        outcome = _logged[runner] = _share_of(runner).outcome
        if outcome != before and runner.moe_config.tp_rank == runner.moe_config.ep_rank == 0:
            method = runner.routed_experts.quant_method
            quantizes = isinstance(method, Method) and method.plan.quantize_activations
            outcomes[runner.layer_name] = noted(outcome, quantizes)
    if outcomes:
        logger.info("%s", summary(outcomes))


def _forward(
    runner: MoERunner,
    hidden_states: Tensor,
    router_logits: Tensor,
    shared_experts_input: Tensor | None,
    input_ids: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    share, parts = _share_of(runner), adopted[runner]
    if share.outcome != _logged.get(runner, share.outcome):
        log_changes()
    if parts.gate is not None and share.gate_weight is None:
        logits = parts.gate(hidden_states.to(parts.gate.weight.dtype))
        router_logits = logits[0] if isinstance(logits, tuple) else logits
    arguments = hidden_states, router_logits, shared_experts_input, input_ids
    if share.routing is None and parts.shared is None:
        return type(runner)._forward_impl(runner, *arguments)
    if runner.shared_experts is None:
        return _layer(runner, share, parts.shared, *arguments)
    with _beside(runner.shared_experts, shared_experts_input):
        routed = _layer(runner, share, None, *arguments)
    return runner.shared_experts.output, routed


@contextmanager
def _beside(shared: Any, hidden: Tensor | None) -> Iterator[None]:
    """Runs vLLM's shared experts as vLLM does: for few tokens, on its second stream."""
    shared(hidden, SharedExpertsOrder.NO_OVERLAP)
    if hasattr(shared, "maybe_forward_async"):  # 0.36
        overlapping = shared.maybe_forward_async(hidden)
        yield
        if overlapping:
            shared.wait()
    else:
        shared.maybe_sync_shared_experts_stream(hidden)
        yield
        shared(hidden, SharedExpertsOrder.MULTI_STREAM_OVERLAPPED)


def _layer(
    runner: MoERunner,
    share: _Share,
    shared: Shared | None,
    hidden: Tensor,
    logits: Tensor,
    shared_experts_input: Tensor | None,
    input_ids: Tensor | None,
) -> Tensor:
    """The routed experts, and `shared`. It is one call, unless the ids must be changed between."""
    layer, router = runner.routed_experts, runner.router
    method, padding = layer.quant_method, _padding(len(hidden))
    plan, routing, gate_weight = method.plan, share.routing, share.gate_weight
    w13, w2 = method.weights(layer)
    options = method.options(layer) | {"shared": None if shared is None else shared.read()}
    scale = 1.0 if shared is None else shared.routed_scale
    if gate_weight is None and runner.gate is not None:
        logits = runner.gate(hidden)[0]

    if routing is None:
        weights, ids = router.select_experts(hidden, logits, input_ids=input_ids)
        weights = weights.float() if scale == 1 else scale * weights.float()
    else:
        routing = routing if scale == 1 else replace(routing, scale=scale * routing.scale)
        if gate_weight is None:
            weights, ids = select_experts(logits, routing)
        elif padding is None and router.eplb_state is None and not plan.dispatched:
            return fused_moe(hidden, gate_weight, w13, w2, routing, **options)
        else:
            weights, ids = route(hidden, gate_weight, routing, batch_invariant=plan.batch_invariant)
        if padding is not None:
            ids.masked_fill_(padding[:, None], -1)
        router._validate_eplb_state()
        ids = router._apply_eplb_mapping(ids)  # which also counts the load

    if not plan.dispatched:
        return fused_experts(hidden, w13, w2, weights, ids, **options)
    ids = router._convert_indices_dtype(ids, method.topk_indices_dtype)
    with runner._sequence_parallel_context():
        return method.apply(
            layer, hidden, weights, ids, runner.shared_experts, shared_experts_input
        )


def _padding(tokens: int) -> Tensor | None:
    """The rows that only fill up a graph, where vLLM marks them. They need read no expert.

    Up to two tokens vLLM has a graph of each size, and the mask would only cost launches.
    """
    if tokens <= 2 or not envs.VLLM_MOE_SKIP_PADDING or not is_forward_context_available():
        return None
    padding = get_forward_context().is_padding
    return None if padding is None or len(padding) < tokens else padding[:tokens]
