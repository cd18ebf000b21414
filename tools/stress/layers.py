"""Cases of the MoE layer. The reference takes the call's own routing, so ties do no harm."""

from dataclasses import dataclass
from typing import Any

import torch
from exact_layer import exact_experts, exact_values, local_ids
from layer_cases import Layer
from torch import Tensor
from training_cases import DIFFERENTIABLE, FP8_LIMIT, GRADIENT_LIMIT, LIMIT
from weight_cases import DTYPES, FORMATS, WeightCase, k_step, random_weight

import grouped_moe_gemm as gmg

from .compare import assert_rows, assert_zero
from .routing import assert_valid_ids, draw_routing, placed_routing
from .trial import Trial, extremes

ACTIVATIONS = ["silu", "silu", "gelu_tanh", "relu2", gmg.SwiGLU(0.7), gmg.SwiGLU(1.3, 1.702, 1)]
# Below this H or I, a few roundings make up a row's whole error.
NARROW, NARROW_FACTOR = 32, 3
NARROW_IN_FP8, NARROW_FP8_LIMIT = 128, 0.15
# Well under the rows an expert from which None quantises activations.
ROWS_IN_16_BITS = 48


def _join_halves(layer: Layer, format: str) -> None:
    experts, n, k = layer.weights[0].shape
    gate, up = (random_weight(format, experts, n // 2, k, "cpu", layer.dtype) for _ in "gu")
    layer.w13 = WeightCase(
        gmg.concat_gate_up(gate.given, up.given),
        lambda e, rows: torch.cat([half.rows(e, slice(None)) for half in (gate, up)])[rows],
        "cpu",
    )


def _draw_layer(t: Trial, formats: list[str]) -> tuple[Layer, int]:
    """A layer on the CPU, and the number of experts that its ids name."""
    first, dtype = t.pick("format", formats), t.pick("dtype", DTYPES)
    second = t.pick("w2 format", formats) if t.chance("mixed", 0.2) else first
    experts = t.pick("experts", [1, 2, 2, 3, 3, 4, 4, 5, 8, 12, 40])
    fp8 = "fp8" in first + second
    quantize = t.pick("quantize", [None, False, True] if fp8 else [None, False])
    least, area = NARROW if fp8 and quantize is not False else 1, 110000 // experts
    step = t.random.choice([1, 16, 32, 32])
    h = t.size("h", min(520, area // 32), least, max(step, k_step(first)))
    i = t.size("i", max(min(400, area // h), least), least, max(step, k_step(second)))
    activation = t.pick("activation", ACTIVATIONS)
    options = {
        "activation": activation,
        "interleaved": activation != "relu2" and t.chance("interleaved", 0.25),
        "apply_router_weight_on_input": t.chance("on input", 0.2),
        "quantize_activations": quantize,
    }
    bias, named = t.pick("bias", [None, None, dtype, torch.float32]), experts
    if t.chance("mapped", 0.2):
        named, map_dtype = (
            experts + t.random.randint(0, 5),
            t.pick("map", [torch.int32, torch.long]),
        )
        local = t.spoil(torch.randint(experts, (named,)).tolist(), map_dtype, experts)
        options["expert_map"] = torch.tensor(t.note("expert_map", local), dtype=map_dtype)
    layer = Layer.random((first, second), h, i, experts, "cpu", dtype, bias, **options)
    if activation != "relu2" and not options["interleaved"] and t.chance("halves", 0.15):
        _join_halves(layer, first)
    return layer, named


def _draw_tokens(t: Trial, layer: Layer, top_k: int) -> int:
    _, h, i = layer.weights[1].shape
    slots = min(t.random.choice([16, 100, 400, 1200]), 20_000_000 // (h * i))
    if h * i <= 2048 and t.chance("crowded", 0.1):
        return t.note("tokens", t.random.randint(2500, 9000) // top_k)
    return t.note("tokens", 1 if t.random.random() < 0.15 else t.draw(slots // top_k + 1))


def _draw_slots(t: Trial, layer: Layer, named: int) -> tuple[Tensor, Tensor]:
    top_k = t.pick("top_k", [1, 1, 2, 2, 2, 3, 4, 6, 8, 11, 32])
    shape, dtype = (_draw_tokens(t, layer, top_k), top_k), t.pick("ids", [torch.int32, torch.long])
    ids = (torch.rand(shape) ** t.pick("skew", [1, 1, 4]) * named).to(dtype)
    hostile = torch.tensor(extremes(dtype, named), dtype=dtype)
    strays = torch.rand(shape) < t.pick("strays", [0, 0, 0, 0.1, 0.1, 0.5, 0.95])
    ids = torch.where(strays, hostile[torch.randint(len(hostile), shape)], ids)
    weights = (torch.rand(shape) * 0.75 + 0.25).masked_fill(strays, torch.nan)
    return weights.to(t.pick("weights", [torch.float32, layer.dtype])), ids


def _may_be_loud(given: dict[str, Any]) -> bool:
    """The routing weights must come after the experts, and their gradients need FP32's range."""
    weights = given.get("topk_weights")
    return (
        weights is not None
        and weights.dtype == torch.float32
        and not given["apply_router_weight_on_input"]
    )


@dataclass
class _Call:
    """`fused_experts` or `fused_moe`, with its arguments on the CPU and on the device."""

    t: Trial
    layer: Layer
    given: dict[str, Any]
    placed: dict[str, Any]
    spoilt: Tensor  # the NaN tokens
    top_k: int
    named: int
    loud: Tensor  # the tokens that FP16 cannot hold on the way, as a column

    @classmethod
    def draw(
        cls, t: Trial, routed: bool, formats: list[str], paths: list[str], gain: int
    ) -> "_Call":
        """`gain` is on the loud tokens, whose routing weights make up for it."""
        (layer, named), placed = _draw_layer(t, formats), {}
        given = dict(zip(("w13", "w2"), layer.weights, strict=True)) | layer.options
        t.kernel = t.pick("kernel", ["", "", "prefill", "prefill", "decode", *paths])
        if routed:
            routing = draw_routing(t, named)
            top_k, tokens = routing.top_k, _draw_tokens(t, layer, routing.top_k)
            placed["routing"] = placed_routing(t, routing)
            placed["router_weight"] = t.put("router_weight", layer.router(named))
        else:
            given["topk_weights"], given["topk_ids"] = _draw_slots(t, layer, named)
            tokens, top_k = given["topk_ids"].shape
        hidden, spoilt = layer.hidden(tokens), torch.zeros(tokens, dtype=torch.bool)
        if tokens and t.chance("hostile", 0.2):
            spoilt[t.note("NaN token", t.random.randrange(tokens))] = True
        loud = torch.zeros(tokens, 1, dtype=torch.bool)
        if layer.dtype == torch.float16 and _may_be_loud(given) and t.chance_apart("loud", 0.3):
            loud[::7] = True
            hidden = torch.where(loud, hidden * gain, hidden)
            given["topk_weights"] = given["topk_weights"] * torch.where(loud, 2**-13, 1)
        placed |= {name: t.put(name, value) for name, value in given.items()}
        placed["hidden"] = t.put("hidden", hidden.masked_fill(spoilt[:, None], torch.nan))
        return cls(t, layer, given | {"hidden": hidden}, placed, spoilt, top_k, named, loud)

    def __call__(self, **buffers: Any) -> list[Tensor]:
        """The result, and then the weights and ids if the call routes."""
        if "routing" not in self.placed:
            return [gmg.fused_experts(**self.placed, **buffers)]
        choice = gmg.route(*(self.placed[n] for n in ("hidden", "router_weight", "routing")))
        return [gmg.fused_moe(**self.placed, **buffers), *choice]

    def exact_arguments(self, choice: list[Tensor]) -> dict[str, Any]:
        given = dict(self.given)
        if choice:
            assert_valid_ids(choice[1], self.named)
            given["topk_weights"], given["topk_ids"] = choice
        for name in ("hidden", "topk_weights", "w13_bias", "w2_bias"):
            if name in given:
                given[name] = given[name].double()
        given["topk_weights"][self.spoilt] = 0
        return given | {n: exact_values(getattr(self.layer, n), "cpu") for n in ("w13", "w2")}

    @property
    def limit(self) -> float:
        narrow = min(self.layer.weights[1].shape[1:]) < NARROW_IN_FP8
        return (NARROW_FP8_LIMIT if narrow else FP8_LIMIT) if self.quantizes else LIMIT

    @property
    def quantizes(self) -> bool:
        choice, slots = self.given["quantize_activations"], len(self.spoilt) * self.top_k
        fp8 = any(isinstance(weight, gmg.Fp8Weight) for weight in self.layer.weights)
        return fp8 and (slots >= ROWS_IN_16_BITS * self.named if choice is None else choice)

    def assert_near(
        self,
        name: str,
        got: Tensor,
        want: Tensor,
        limit: float,
        spoilt: Tensor,
        size: float = 0.3,
        terms: Tensor | None = None,
    ) -> None:
        """`size` is what an element amounts to where nothing cancels."""
        if min(self.layer.weights[1].shape[1:]) < NARROW:
            limit, size = NARROW_FACTOR * limit, NARROW_FACTOR * size
        assert_rows(name, got, want, limit, size * want.shape[-1] ** 0.5, spoilt, terms)


def _local(exact: dict[str, Any]) -> Tensor:
    return local_ids(exact["topk_ids"], len(exact["w13"]), exact.get("expert_map"))


def _check_result(t: Trial, routed: bool) -> None:
    call = _Call.draw(t, routed, FORMATS, [], 2**8)
    hidden, workspace = call.given["hidden"], None
    if t.chance("own workspace", 0.7):
        size = call.layer.workspace_bytes(len(hidden), call.top_k, call.named if routed else 0)
        workspace = t.workspace(size)
    out = t.maybe_out(hidden.shape, hidden.dtype)
    got, *choice = t.run(lambda: call(out=out, workspace=workspace))
    exact = call.exact_arguments(choice)
    call.assert_near("result", got, exact_experts(**exact)[0], call.limit, call.spoilt)
    assert_zero("result", got, (_local(exact) < 0).all(-1))


def _touches_limit(exact: dict[str, Any], saved: Tensor) -> bool:
    """Whether a value is so near the clamp that FP32 may put it on the other side."""
    ids, slots = _local(exact).flatten().sort(stable=True)
    ids, slots = ids[ids >= 0], slots[ids >= 0]
    values = saved[: len(ids)].double()
    if exact["apply_router_weight_on_input"]:
        values = values * exact["topk_weights"].flatten()[slots, None]
    if "w13_bias" in exact:
        values = values + exact["w13_bias"][ids]
    return bool(((values.abs() - exact["activation"].limit).abs() < 1e-6).any())


def _terms_by_token(weighted: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
    """A routing weight's gradient sums a term for each preactivation, and those may cancel.

    Each term carries 16-bit roundings, so the sum errs by a share of their norm, not of its own.
    These terms are halved, since the activation is about quadratic in the preactivations.
    """
    norms = weights.new_zeros(weights.numel()).index_copy(0, slots, weighted.norm(dim=-1))
    return (norms.view(weights.shape) / (2 * weights)).nan_to_num(0).norm(dim=-1).detach()


def _check_gradients(t: Trial, routed: bool) -> None:
    """The router's share of `fused_moe`'s gradients is `route`'s, which has its own cases."""
    formats = FORMATS[:2] if routed else [*FORMATS, *FORMATS[:2] * 2]
    call = _Call.draw(t, routed, formats, ["gathered_rows", "copied_rows"], 1)
    names = [n for n in DIFFERENTIABLE[int(routed) :] if torch.is_tensor(call.given.get(n))]
    if t.chance("some", 0.3):
        names = t.note("trained", t.random.sample(names, t.random.randint(1, len(names))))
    dy = call.layer.hidden(len(call.spoilt))
    dy = torch.where(call.loud, dy.sign() * 2**15, dy)
    leaves, placed_dy = [call.placed[name].requires_grad_() for name in names], t.put("dy", dy)

    def step() -> list[Tensor]:
        out, *choice = call()
        node: Any = out.grad_fn
        return [out, node.saved_tensors[0], *torch.autograd.grad(out, leaves, placed_dy), *choice]

    out, saved, *rest = t.run(step)
    exact = call.exact_arguments(rest[len(names) :])
    local, experts = _local(exact), torch.arange(len(exact["w13"]))
    ids, slots = local.flatten().sort(stable=True)
    spoilt_rows = call.spoilt[slots[ids >= 0] // call.top_k]
    saved = saved[: len(spoilt_rows)].masked_fill(spoilt_rows[:, None], 0)

    # Where rounding may cross a clamp, or FP8 has moved the values, the reference starts from the
    # saved ones, which have their own check.
    clamps = getattr(exact["activation"], "limit", None) is not None
    follows, limit = clamps or call.quantizes, call.limit
    exact_leaves = [exact[name].requires_grad_() for name in names]
    exact["hidden"].requires_grad_()  # so that the products have a gradient
    want, products = exact_experts(**exact, preactivation=saved if follows else None)
    call.assert_near("preactivation", saved, products, limit, spoilt_rows)
    call.assert_near("result", out, want, max(limit, GRADIENT_LIMIT * follows), call.spoilt)
    ambiguous = t.note("at the clamp", clamps and _touches_limit(exact, saved))

    *wanted, for_products = torch.autograd.grad(want, [*exact_leaves, products], dy.double())
    terms = _terms_by_token(products * for_products, exact["topk_weights"], slots[ids >= 0])
    idle, spoilt_experts = ~torch.isin(experts, local), torch.isin(experts, local[call.spoilt])
    for name, got, one in zip(names, rest, wanted, strict=False):
        zero = {"hidden": (local < 0).all(-1), "topk_weights": local < 0}.get(name, idle)
        spoilt = call.spoilt if name in ("hidden", "topk_weights") else spoilt_experts
        size = dy.shape[1] ** 0.5 if name == "topk_weights" else 0.3
        assert_zero(f"{name}'s gradient", got, zero)
        if not ambiguous:
            own = terms if name == "topk_weights" else None
            call.assert_near(f"{name}'s gradient", got, one, GRADIENT_LIMIT, spoilt, size, own)


def fused_experts(t: Trial) -> None:
    _check_result(t, routed=False)


def fused_moe(t: Trial) -> None:
    _check_result(t, routed=True)


def fused_experts_gradients(t: Trial) -> None:
    _check_gradients(t, routed=False)


def fused_moe_gradients(t: Trial) -> None:
    _check_gradients(t, routed=True)
