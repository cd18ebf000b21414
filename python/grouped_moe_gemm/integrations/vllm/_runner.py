"""Runs the router together with the experts, and logs what was taken of each layer.

`MoERunner._forward_impl` is the inside of an opaque operator, so torch.compile never sees this.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from ..._moe import fused_moe
from ..._routing import Routing, route, select_experts
from .._serving.eligibility import Unsupported, require
from .._serving.summary import summary
from . import logger
from ._method import Method
from ._routers import is_plain_gate, routing_of

_BYPASSED = ("_forward_impl", "_apply_quant_method", "_maybe_dispatch", "_maybe_combine")

declined: WeakKeyDictionary[RoutedExperts, str] = WeakKeyDictionary()  # with the reason
_logged: WeakKeyDictionary[MoERunner, str] = WeakKeyDictionary()


class _Share(NamedTuple):
    """What is ours of a layer. It is found anew for each call, as vLLM changes routers later."""

    outcome: str
    routing: Routing | None = None
    gate_weight: Tensor | None = None


def _share_of(runner: MoERunner) -> _Share:
    layer, gate = runner.routed_experts, runner.gate
    if not isinstance(layer.quant_method, Method):
        return _Share(f"nothing, since {declined.get(layer, 'the model supplies its own method')}")
    try:
        for name in _BYPASSED:
            inherited = getattr(type(runner), name) is getattr(MoERunner, name)
            require(inherited, f"{type(runner).__name__} overrides {name}")
        require(not runner._fse_fuse_gate, "the router also gates a shared expert")
        if is_plain_gate(gate, layer.params_dtype):
            return _Share("router and experts", routing_of(runner.router, gate.bias), gate.weight)
        return _Share("top-k and experts, on vLLM's logits", routing_of(runner.router))
    except Unsupported as reason:
        return _Share(f"experts alone, since {reason}")


def attach(runner: MoERunner) -> None:
    """A layer that stays vLLM's runs none of our code."""
    _logged[runner] = ""
    if isinstance(runner.routed_experts.quant_method, Method):
        runner._forward_impl = MethodType(_forward, runner)


def log_changes() -> None:
    outcomes = {}
    for runner, before in list(_logged.items()):
        outcome = _logged[runner] = _share_of(runner).outcome
        if outcome != before and runner.moe_config.tp_rank == runner.moe_config.ep_rank == 0:
            outcomes[runner.layer_name] = outcome
    if outcomes:
        logger.info("%s", summary(outcomes))


def _forward(runner: MoERunner, *args: Any, **kwargs: Any) -> Any:
    share = _share_of(runner)
    if share.outcome != _logged.get(runner, share.outcome):
        log_changes()
    if share.routing is None:
        return type(runner)._forward_impl(runner, *args, **kwargs)
    return _routed_and_shared(runner, share.routing, share.gate_weight, *args, **kwargs)


def _routed_and_shared(
    runner: MoERunner,
    routing: Routing,
    gate_weight: Tensor | None,
    hidden_states: Tensor,
    router_logits: Tensor,
    shared_experts_input: Tensor | None,
    input_ids: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    shared = runner.shared_experts
    if shared is None:
        return _routed(runner, routing, gate_weight, hidden_states, router_logits)
    with _beside(shared, shared_experts_input):
        routed = _routed(runner, routing, gate_weight, hidden_states, router_logits)
    return shared.output, routed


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


def _routed(
    runner: MoERunner, routing: Routing, gate_weight: Tensor | None, hidden: Tensor, logits: Tensor
) -> Tensor:
    layer = runner.routed_experts
    method, padding = layer.quant_method, _padding(len(hidden))
    if gate_weight is None:
        logits = logits if runner.gate is None else runner.gate(hidden)[0]
        weights, ids = select_experts(logits, routing)
    elif padding is None:
        w13, w2 = method.weights(layer)
        return fused_moe(hidden, gate_weight.data, w13, w2, routing, **method.options(layer))
    else:
        weights, ids = route(hidden, gate_weight.data, routing)
    if padding is not None:
        ids.masked_fill_(padding[:, None], -1)
    return method.apply(layer, hidden, weights, ids)


def _padding(tokens: int) -> Tensor | None:
    """The rows that only fill up a graph, where vLLM marks them. They need read no expert.

    Up to two tokens vLLM has a graph of each size, and the mask would only cost launches.
    """
    if tokens <= 2 or not envs.VLLM_MOE_SKIP_PADDING or not is_forward_context_available():
        return None
    padding = get_forward_context().is_padding
    return None if padding is None or len(padding) < tokens else padding[:tokens]
