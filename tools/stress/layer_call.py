"""A random call of `fused_experts` or `fused_moe`, and its result in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from exact_layer import exact_experts
from layer_cases import Layer
from torch import Tensor

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime.arguments import ADAPTERS

from .compare import assert_bits
from .experts import (
    LOUD,
    QUIETING,
    ROWS_IN_FP8,
    Tolerance,
    draw_layer,
    exact_layer,
    in_fp8,
    may_quantize,
    quieten,
    scattered,
)
from .formats import FORMATS, rounds_for_4_bits
from .recipes import Recipe, in_fp8_blocks
from .routing import assert_valid_ids, draw_router, draw_routing, draw_some, placed_routing
from .trial import Trial, extremes

Arguments = dict[str, Any]
SHARED = "shared_w13", "shared_w2", "shared_gate"
_LORA = *ADAPTERS, "lora_scale"
_BY_TOKEN = "hidden", "hidden_scale", "topk_weights", "topk_ids"


def _draw_map(t: Trial, layer: Layer) -> int:
    """Returns the number of experts that the ids name."""
    experts = layer.weights[1].shape[0]
    if not t.chance("mapped", 0.2):
        return experts
    named = t.pick("named", [*range(experts, experts + 6), 8 * experts, 8 * experts])
    local, dtype = torch.randint(experts, (named,)), t.pick("map", [torch.int32, torch.long])
    local[torch.randperm(named)[experts + 5 :]] = -1  # as on one rank of many
    entries = t.spoil(local.tolist(), dtype, experts)
    layer.options["expert_map"] = torch.tensor(t.note("expert_map", entries), dtype=dtype)
    return named


def _draw_tokens(t: Trial, layer: Layer, top_k: int) -> int:
    _, h, i = layer.weights[1].shape
    slots = min(t.random.choice([16, 100, 400, 1200]), 20_000_000 // (h * i))
    if h * i <= 2048 and t.choices["shared"] != "other" and t.chance("crowded", 0.1):
        return t.note("tokens", t.random.randint(2500, 9000) // top_k)
    return t.note("tokens", 1 if t.random.random() < 0.15 else t.draw(slots // top_k + 1))


def _draw_slots(t: Trial, layer: Layer, named: int) -> tuple[Tensor, Tensor]:
    top_k = t.pick("top_k", [1, 1, 2, 2, 2, 3, 4, 6, 8, 11, 31, 32])
    shape, dtype = (_draw_tokens(t, layer, top_k), top_k), t.pick("ids", [torch.int32, torch.long])
    ids = (torch.rand(shape) ** t.pick("skew", [1, 1, 4]) * named).to(dtype)
    hostile = torch.tensor(extremes(dtype, named), dtype=dtype)
    strays = torch.rand(shape) < t.pick("strays", [0, 0, 0, 0.1, 0.1, 0.5, 0.95])
    ids = torch.where(strays, hostile[torch.randint(len(hostile), shape)], ids)
    weights = (torch.rand(shape) * 0.75 + 0.25).masked_fill(strays, torch.nan)
    return weights.to(t.pick("weights", [torch.float32, layer.dtype])), ids


def _may_be_loud(layer: Layer, given: Arguments) -> bool:
    """The routing weights must come after the experts, and their gradients need FP32's range."""
    weights = given.get("topk_weights")
    return (
        layer.dtype == torch.float16
        and weights is not None
        and weights.dtype == torch.float32
        and not given["apply_router_weight_on_input"]
    )


def _shared_arguments(t: Trial, shared: Layer, is_loud: bool) -> Arguments:
    """Its term and its gate's logit keep their usual sizes for a loud token."""
    if is_loud:
        quieten(shared)
    given = dict(zip(SHARED, shared.weights, strict=False))
    if dtype := t.pick("gate", [None, shared.dtype, torch.float32]):
        h = shared.weights[1].shape[1]
        given["shared_gate"] = (torch.randn(h) / h**0.5 / 2 ** (LOUD * is_loud)).to(dtype)
    return given


def _bound(placed: Arguments) -> tuple[Callable[..., Tensor], Arguments]:
    rest = {name: value for name, value in placed.items() if name not in SHARED + _LORA}
    if parts := [placed[name] for name in SHARED if name in placed]:
        rest["shared"] = gmg.SharedExpert(*parts)
    if "lora_scale" in placed:
        lora: list[Any] = [placed.get(name) for name in _LORA]
        rest["lora"] = gmg.LoRA(*lora)
    return gmg.fused_moe if "routing" in rest else gmg.fused_experts, rest


def _call(placed: Arguments) -> Tensor:
    function, arguments = _bound(placed)
    return function(**arguments)


@dataclass
class Call:
    """Its arguments are on the CPU and on the device, with a shared expert's among them."""

    layer: Layer
    shared: Layer | None
    given: Arguments
    placed: Arguments
    values: Tensor  # what `hidden` stands for, in float64 and with no NaN
    spoilt: Tensor  # the NaN tokens
    loud: Tensor  # the tokens that FP16 cannot hold on the way, as a column
    top_k: int
    named: int
    some: Tensor  # with batch invariance, the tokens of a second call
    placed_some: Arguments
    recipe: Recipe
    rounded: bool = False  # whether the call multiplied 4-bit weights by FP8 activations

    @classmethod
    def draw(cls, t: Trial, routed: bool, formats: list[str], trains: bool) -> "Call":
        """In training it is a loud token's gradient that is large, and not the token."""
        recipe, placed = Recipe.draw(t, trains), {}
        layer, shared = draw_layer(t, FORMATS[:2] if recipe.fp8 else formats, True, recipe)
        layer.options["apply_router_weight_on_input"] = t.chance("on input", 0.2)
        named, h = _draw_map(t, layer), layer.weights[1].shape[1]
        given = dict(zip(("w13", "w2"), layer.weights, strict=True)) | layer.options
        given["batch_invariant"] = not recipe.lora and t.chance("invariant", 0.2)
        t.kernel = t.pick("kernel", recipe.paths(trains))
        if routed:
            routing = draw_routing(t, named)
            top_k, tokens = routing.top_k, _draw_tokens(t, layer, routing.top_k)
            placed["routing"] = placed_routing(t, routing)
            given["router_weight"] = draw_router(t, named, h, layer.dtype)
        else:
            given["topk_weights"], given["topk_ids"] = _draw_slots(t, layer, named)
            tokens, top_k = given["topk_ids"].shape

        spoilt, loud = torch.zeros(tokens, dtype=torch.bool), torch.zeros(tokens, 1).bool()
        if tokens and t.chance("hostile", 0.2):
            spoilt[t.note("NaN token", t.random.randrange(tokens))] = True
        # No routing weight makes up for a large gradient in a shared expert's, nor in FP8, where
        # it sets the scale of its neighbours.
        stays_quiet = trains and (shared or recipe.fp8)
        if _may_be_loud(layer, given) and not stays_quiet and t.chance_apart("loud", 0.3):
            loud[::7] = True
            given["topk_weights"] = given["topk_weights"] * torch.where(loud, 2**-QUIETING, 1)
        if shared:
            given |= _shared_arguments(t, shared, bool(loud.any()))
        given |= recipe.arguments(t, layer, given)
        gain = torch.where(loud & (not trains), 2**LOUD, 1)
        values = given["hidden"] = layer.hidden(tokens) * gain
        if not (routed or trains or recipe.lora or recipe.fp8) and t.chance("FP8 input", 0.25):
            given["hidden"], scale, values = in_fp8(t, values, gain)
            given |= {"hidden_scale": scattered(t, scale), "out_dtype": layer.dtype}
        values = values.double()
        given["hidden"].view(torch.uint8)[spoilt] = 0xFF
        placed |= {name: t.put(name, value) for name, value in given.items()}

        some, placed_some = torch.zeros(0, dtype=torch.long), {}
        if given["batch_invariant"]:
            some = draw_some(t, spoilt)
            placed_some = {n: t.put(f"{n} again", given[n][some]) for n in _BY_TOKEN if n in given}
        return cls(
            layer, shared, given, placed, values, spoilt, loud, top_k, named, some, placed_some,
            recipe,
        )  # fmt: skip

    def _autocast(self) -> torch.autocast:
        device = self.placed["hidden"].device.type
        return torch.autocast(device, self.layer.dtype, enabled=self.recipe.autocast)

    def __call__(self, **buffers: Any) -> Tensor:
        with self._autocast():
            result = _call(self.placed | buffers)
            self.rounded = rounds_for_4_bits(*_bound(self.placed | buffers))
        return result

    @torch.no_grad()
    def companions(self) -> list[Tensor]:
        """The weights and ids if the call routes, and then the result for `some` tokens."""
        found: list[Tensor] = []
        if "routing" in self.placed:
            operands = (self.placed[name] for name in ("hidden", "router_weight", "routing"))
            found += gmg.route(*operands, batch_invariant=self.given["batch_invariant"])
        with self._autocast():
            return found + ([_call(self.placed | self.placed_some)] if self.placed_some else [])

    def assert_invariant(self, got: Tensor, companions: list[Tensor]) -> None:
        if self.placed_some:
            assert_bits("some tokens alone", companions[-1], got[self.some])

    def exact_arguments(self, companions: list[Tensor]) -> tuple[Arguments, Arguments]:
        """For the routed experts, with the call's own routing, and for the shared one."""
        weights, ids = self.given.get("topk_weights"), self.given.get("topk_ids")
        if weights is None:
            weights, ids, *_ = companions
            assert_valid_ids(ids, self.named)
        weights = weights.double().masked_fill(self.spoilt[:, None], 0)
        slots = {"hidden": self.values, "topk_weights": weights, "topk_ids": ids}
        routed, shared = exact_layer(self.layer), exact_layer(self.shared) if self.shared else {}
        routed |= {name: self.given[name].double() for name in ADAPTERS if name in self.given}
        if self.recipe.lora:
            routed["lora_scale"] = self.given["lora_scale"]
        if self.recipe.fp8:
            for part in filter(None, (routed, shared)):
                part |= {name: in_fp8_blocks(part[name]) for name in ("w13", "w2")}
        if "shared_gate" in self.given:
            shared["gate"] = self.given["shared_gate"].double()
        return routed | slots, shared

    @property
    def tolerance(self) -> Tolerance:
        """Once the call has run."""
        tokens = len(self.values)
        rows = [(self.layer, tokens * self.top_k / self.named)]
        if self.shared:  # which may join the others, or run apart
            rows.append((self.shared, max(tokens, rows[0][1])))
        regardless = self.given["batch_invariant"] or "hidden_scale" in self.given
        fp8 = any(may_quantize(layer, regardless or count >= ROWS_IN_FP8) for layer, count in rows)
        fp8 = (fp8 and not self.recipe.lora) or self.rounded or self.recipe.fp8
        return Tolerance([layer for layer, _ in rows], fp8, self.recipe.lora)


def exact_shared(hidden: Tensor, gate: Tensor | None = None, **layer: Any) -> tuple[Tensor, Tensor]:
    """The shared expert's term, and its w13 @ x."""
    weights = (
        hidden.new_ones(len(hidden), 1) if gate is None else (hidden @ gate[:, None]).sigmoid()
    )
    ids = torch.zeros(weights.shape, dtype=torch.long)
    return exact_experts(hidden, topk_weights=weights, topk_ids=ids, **layer)
