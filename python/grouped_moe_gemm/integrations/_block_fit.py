"""Tells whether a MoE block computes what `fused_moe` does, by running its code on the CPU.

Names only suggest which tensor is which. The block's code then runs on a twin in FP32, with random
tensors and cheap functions for experts, and must give the results and gradients of a `Routing`.
"""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._activations import ActivationLike, RawActivation, activation_arguments
from .._routing import _SCORINGS, Routing, select_experts
from ._activation_fit import fit_gated, fit_ungated
from ._outline import Outline, Path, member

_BATCH, _LENGTH = 2, 64
_FIRST = ("gate_proj", "up_proj"), ("gate_up_proj",), ("up_proj",)  # of a shared expert


class Parts(NamedTuple):
    """Where a block keeps its tensors. The path of one that it lacks is empty."""

    weight: Path
    logit_bias: Path
    selection_bias: Path
    shared_w13: tuple[Path, ...]  # gate's and up's, or one matrix
    shared_w2: Path
    shared_gate: Path


class Recipe(NamedTuple):
    """How to run the blocks that have `outline`."""

    outline: Outline
    parts: Parts
    routing: Routing  # without its biases
    shared_activation: RawActivation | None
    may_train: bool  # it computes the same in training mode
    logits_place: int  # among the router's results
    returns_pair: bool  # the routing weights follow the result
    unused: tuple[str, ...]  # the arguments after the input


class _Differs(Exception):
    """The block is not one that `fused_moe` computes."""


def _require(holds: object) -> None:
    if not holds:
        raise _Differs


def _parts(outline: Outline) -> Parts:
    """Each tensor outside the experts must have a role."""
    roles: dict[str, Path] = {}
    shared: dict[str, Path] = {}
    for path, _ in outline.shapes():
        if path[0] == "experts":
            continue
        if path[0].startswith("shared") and path[2:] == ("weight",):
            shared[path[1]] = path
            continue
        if path == ("shared_expert_gate", "weight"):
            role = "shared_gate"
        else:
            role = {"weight": "weight", "bias": "logit_bias"}.get(path[-1], "selection_bias")
        _require(roles.setdefault(role, path) == path)
    down = shared.pop("down_proj", ())
    first = [names for names in _FIRST if set(names) == shared.keys()]
    _require(first if down else not shared and "shared_gate" not in roles)
    w13 = tuple(shared[name] for name in first[0]) if down else ()
    _require(all(path[0] == down[0] for path in w13))
    absent = dict.fromkeys(("logit_bias", "selection_bias", "shared_gate"), ())
    return Parts(**absent | roles, shared_w13=w13, shared_w2=down)


def _twin(outline: Outline, training: bool, stand_ins: dict[str, Any]) -> Any:
    """It has only what the outline holds, so code that reads more, such as a config, fails."""
    twin: Any = object.__new__(outline.kind)
    nn.Module.__init__(twin)
    vars(twin).update(outline.constants, training=training)
    vars(twin).update(
        {n: torch.zeros(shape or (), dtype=torch.float32) for n, shape in outline.tensors}
    )
    for name, child in outline.children:
        vars(twin)[name] = stand_ins.get(name) or _twin(child, training, {})
    return twin


def _shared_activation(outline: Outline, parts: Parts, training: bool) -> RawActivation:
    """The twin's projections only move columns and change signs, which leaves the activation."""
    mlp = dict(outline.children)[parts.shared_w2[0]]
    names = [path[1] for path in parts.shared_w13]
    for name in (*names, "down_proj"):
        linear = dict(mlp.children)[name]
        _require(linear.kind is nn.Linear and all(0 not in (s or ()) for _, s in linear.shapes()))

    def columns(place: int, x: Tensor) -> Tensor:
        return -x.flip(-1).chunk(len(names), -1)[place]

    stand_ins = {name: partial(columns, place) for place, name in enumerate(names)}
    twin = _twin(mlp, training, stand_ins | {"down_proj": lambda x: -x.flip(-1)})

    def function(x: Tensor) -> Tensor:
        return -twin(-x.flip(-1)).flip(-1)

    found: ActivationLike | None
    found = fit_ungated(function) if names == ["up_proj"] else fit_gated(function, False)
    if found is None:
        raise _Differs
    return activation_arguments(found)


def _agreeing(got: Tensor, want: Tensor) -> Tensor:
    """For each row."""
    _require(got.shape == want.shape)
    return (got - want).norm(dim=-1) <= 1e-4 * want.norm(dim=-1) + 1e-7


def _shared_stand_in(x: Tensor) -> Tensor:
    return x.roll(1, -1).tanh()


class _Trial:
    """One call of a block's twin. `shift` moves the selection bias, which changes no choice."""

    def __init__(
        self, outline: Outline, parts: Parts, training: bool, shift: float, extras: dict[str, Any]
    ) -> None:
        generator = torch.Generator().manual_seed(training + bool(shift))
        normal = partial(torch.randn, generator=generator, dtype=torch.float32)
        stand_ins: dict[str, Callable[..., Tensor]] = {"experts": self._experts}
        stand_ins |= dict.fromkeys(parts.shared_w2[:1], _shared_stand_in)
        self.parts, self.block = parts, _twin(outline, training, stand_ins)
        self.weight, self.gate = (member(self.block, p) for p in (parts.weight, parts.shared_gate))
        self.logit_bias = member(self.block, parts.logit_bias)
        self.selection_bias = member(self.block, parts.selection_bias)
        self.table = normal(self.weight.shape)
        width = self.weight.shape[1]
        sizes = torch.linspace(0.2, 2, _BATCH * _LENGTH, dtype=torch.float32)[:, None]
        self.x = (normal(len(sizes), width) * sizes).requires_grad_()
        self.direction, self.inputs = normal(self.x.shape), [self.x]
        for tensor, size in (
            (self.weight, width**-0.5),
            (self.gate, width**-0.5),
            (self.logit_bias, 0.5),
        ):
            if tensor is not None:
                self.inputs.append(tensor.copy_(size * normal(tensor.shape)).requires_grad_())
        if self.selection_bias is not None:
            self.selection_bias.copy_(0.1 * normal(self.selection_bias.shape) + shift)

        self.router, routed = getattr(self.block, parts.weight[0]), []
        self.router.register_forward_hook(lambda _, __, results: routed.append(results))
        # Large inputs would meet a cap on the logits. Their scores tie, so only logits count.
        for x in (64 * self.x, self.x.clone()):
            result = self.block(x.view(_BATCH, _LENGTH, width), **extras)
            (results,) = routed
            self.logits_place = 0 if results[0].is_floating_point() else 2
            logits, weights, ids = results[::-1] if self.logits_place else results
            _require(_agreeing(logits, self._logits(x)).all())
            routed.clear()
        self.top_k, self.returns_pair = ids.shape[-1], isinstance(result, tuple)
        if self.returns_pair:
            result, second = result
            _require(second is weights)
        _require(result.shape == (_BATCH, _LENGTH, width))
        self.result = result.flatten(0, 1)

    def _logits(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.logit_bias)

    def _experts(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        dense = hidden_states.new_zeros(len(hidden_states), len(self.table))
        dense = dense.scatter_add(1, top_k_index.long(), top_k_weights)
        return dense @ self.table * hidden_states.tanh()

    def _choice(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        if self.selection_bias is not None:
            routing = replace(routing, selection_bias=self.selection_bias.flatten())
        return select_experts(logits, routing)

    def _are_near_ties(self, tokens: Tensor, routing: Routing) -> bool:
        """Whether a nudge to its logits changes the experts of each."""
        logits, nudge = self._logits(self.x[tokens]).detach(), 1e-3 * self.table[:, 0]
        one, other = (self._choice(logits + way, routing)[1].sort()[0] for way in (nudge, -nudge))
        return bool((one != other).any(1).all())

    def _terms(self, routing: Routing) -> tuple[Tensor, Tensor]:
        """What the routed experts add, and what the shared one does."""
        weights, ids = self._choice(self._logits(self.x), routing)
        shared = _shared_stand_in(self.x) * bool(self.parts.shared_w2)
        if self.gate is not None:
            shared = shared * F.linear(self.x, self.gate).sigmoid()
        return self._experts(self.x, ids, weights), shared

    def follows(self, routing: Routing) -> bool:
        routed, shared = self._terms(routing)
        agree = _agreeing(self.result - shared, routed)
        if not (agree.all() or (agree.any() and self._are_near_ties(~agree, routing))):
            return False
        direction = self.direction * agree[:, None]
        got, want = (
            torch.autograd.grad(one, self.inputs, direction, retain_graph=True)
            for one in (self.result, routed + shared)
        )
        # A gradient may be zero but for rounding, as a router's is if one expert takes all.
        floor = 1e-5 * direction.norm()
        return all(
            (a - b).norm() <= 1e-3 * b.norm() + floor for a, b in zip(got, want, strict=True)
        )

    def routing(self) -> Routing:
        router = self.router
        count = getattr(router, "num_group", getattr(router, "n_group", None))
        kept = getattr(router, "topk_group", None)
        groups = [(count, kept), (1, 1)] if count and kept and kept < count else [(1, 1)]
        for grouping, scoring, renormalize in product(groups, _SCORINGS, (True, False)):
            routing = Routing(self.top_k, scoring, renormalize, 1.0, *grouping)
            with torch.no_grad():
                routed, shared = self._terms(routing)
                scales = ((self.result - shared) * routed).sum(1) / routed.square().sum(1)
            routing = replace(routing, scale=float(f"{scales.median():.6g}"))
            if self.follows(routing):
                return routing
        raise _Differs


def _fit(outline: Outline) -> Recipe:
    parts = _parts(outline)
    _, _, *unused = inspect.signature(dict(outline.methods)["forward"]).parameters
    first = _Trial(outline, parts, False, 0, {})
    routing = first.routing()
    activation = _shared_activation(outline, parts, False) if parts.shared_w2 else None

    def holds(training: bool) -> bool:
        """Negative choice values show up a router that marks the losing groups with zero."""
        trial = _Trial(outline, parts, training, -2, dict.fromkeys(unused, object()))
        return (
            trial.returns_pair == first.returns_pair
            and trial.follows(routing)
            and (activation is None or activation == _shared_activation(outline, parts, training))
        )

    _require(holds(False))
    with torch.random.fork_rng(devices=[]):  # noise in training would advance the user's generator
        may_train = bool(_attempt(holds, True))
    return Recipe(
        outline,
        parts,
        routing,
        activation,
        may_train,
        first.logits_place,
        first.returns_pair,
        tuple(unused),
    )


def _attempt(function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except Exception:  # it differs, or needs more than a twin offers
        return None


@lru_cache(maxsize=256)
def recipe_for(outline: Outline) -> Recipe | None:
    """None unless the block computes what `fused_moe` does."""
    # A new thread has none of the caller's autocast, grad mode, default device or dispatch modes.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_attempt, _fit, outline).result()
