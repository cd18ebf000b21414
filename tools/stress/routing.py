"""Cases of the router's GEMM, selection and `route`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from exact_layer import exact_weights
from routing_cases import exact_selection, random_routing
from torch import Tensor
from weight_cases import DTYPES

import grouped_moe_gemm as gmg

from .compare import assert_bits, assert_elements, assert_rows
from .gemms import FP32_SUMS
from .trial import Trial

VECTORS = "scale", "logit_bias", "selection_bias"
WEIGHT_LIMIT, GRADIENT_LIMIT, FP32_GRADIENT_LIMIT = 2e-5, 0.01, 1e-3


def draw_routing(t: Trial, experts: int, most_top_k: int = 32) -> gmg.Routing:
    groups = t.pick("groups", [1, 1, *(g for g in (2, 3, 4, 8, 33) if experts % g == 0)])
    top_groups = t.note("top_groups", t.random.randint(1, groups))
    most = min(experts // groups * top_groups, most_top_k)
    top_k = t.note("top_k", t.random.randint(1, min(most, t.random.choice([2, 8, 32]))))
    rule: dict[str, Any] = {
        "scoring": t.pick("scoring", ["softmax", "sigmoid", "sqrt_softplus"]),
        "renormalize": t.chance("renormalize", 0.6),
        "scale": t.pick("scale", [1.0, 2.5]),
    }
    rule |= {name: ... for name in VECTORS if t.chance(f"{name} vector", 0.35)}
    dtype = t.pick("vectors", [torch.float32, torch.float32, *DTYPES])
    return random_routing(
        experts, top_k, "cpu", dtype, num_groups=groups, top_groups=top_groups, **rule
    )


def placed_routing(t: Trial, routing: gmg.Routing) -> gmg.Routing:
    return replace(routing, **{name: t.put(name, getattr(routing, name)) for name in VECTORS})


def assert_valid_ids(ids: Tensor, experts: int) -> None:
    ordered = ids.sort().values
    valid = (ordered.diff() > 0).all(-1) & (ordered[:, 0] >= 0) & (ordered[:, -1] < experts)
    assert valid.all(), f"ids: repeated or out of range, such as {ids[~valid][0].tolist()}"


def _assert_choice(
    weights: Tensor, ids: Tensor, logits: Tensor, routing: gmg.Routing, spoilt: Tensor
) -> None:
    """Rows with a near tie, which FP32 may break either way, need only valid ids."""
    assert_valid_ids(ids, logits.shape[-1])
    want_weights, want_ids, clear = exact_selection(logits, routing)
    clear &= ~spoilt
    assert_bits("ids", ids[clear], want_ids[clear].int())
    want = want_weights[clear]
    assert_elements("weights", weights[clear], want, WEIGHT_LIMIT * want.abs() + 1e-30)


def _sizes(t: Trial) -> tuple[int, int]:
    experts = t.size("experts", t.random.choice([16, 64, 300, 300, 1100]))
    if t.chance("most experts", 0.02):
        experts = t.note("experts", 4096)
    return t.note("tokens", t.draw(min(t.random.choice([4, 20, 600]), 60000 // experts))), experts


def draw_router(t: Trial, experts: int, h: int, dtype: torch.dtype) -> Tensor:
    weight = torch.randn(experts, h) / h**0.5
    return weight if t.chance("FP32 router", 0.3) else weight.to(dtype)


def _operands(t: Trial, least_h: int = 1) -> tuple[Tensor, Tensor]:
    (tokens, experts), dtype = _sizes(t), t.pick("dtype", DTYPES)
    h = t.size("h", min(2100, 200000 // max(experts, tokens)), least_h)
    return torch.randn(tokens, h).to(dtype), draw_router(t, experts, h, dtype)


def _assert_product(name: str, got: Tensor, left: Tensor, right: Tensor) -> None:
    left, right = left.double(), right.double()
    assert_elements(name, got, left @ right, FP32_SUMS * (left.abs() @ right.abs()))


def _nan_tokens(t: Trial, x: Tensor) -> Tensor:
    spoilt = torch.rand(len(x)) < (0.2 if t.chance("hostile", 0.3) else 0)
    x[spoilt] = torch.nan
    return spoilt


def _choice_out(t: Trial, tokens: int, top_k: int) -> tuple[Tensor, Tensor] | None:
    if not t.chance("out", 0.7):
        return None
    shape = tokens, top_k
    return t.out("weights", shape, torch.float32), t.out("ids", shape, torch.int32)


def draw_some(t: Trial, spoilt: Tensor) -> Tensor:
    """Tokens that must have the same bits in a batch of their own, in any order."""
    sound = (~spoilt).nonzero()[:, 0]
    return sound[torch.randperm(len(sound))[: t.note("some tokens", max(t.draw(len(sound)), 1))]]


def router_gemm(t: Trial) -> None:
    x, w = _operands(t)
    spoilt, invariant = _nan_tokens(t, x), t.chance("invariant", 0.3)
    out_dtype = t.pick("out_dtype", [x.dtype, torch.float32])
    placed, out = (t.put("hidden", x), t.put("weight", w)), t.maybe_out((len(x), len(w)), out_dtype)
    run = partial(gmg.dsv3_router_gemm, out_dtype=out_dtype, batch_invariant=invariant)
    (got,) = t.run(lambda: [run(*placed, out=out)])
    _assert_product("logits", got, x, w.T)
    if invariant:
        few = t.put("hidden again", x[some := draw_some(t, spoilt)])
        assert_bits("some tokens alone", t.run(lambda: [run(few, placed[1])])[0], got[some])


def router_gemm_gradients(t: Trial) -> None:
    x, w = _operands(t)
    out_dtype = t.pick("out_dtype", [x.dtype, torch.float32])
    dy = torch.randn(len(x), len(w)).to(x.dtype).to(out_dtype)
    leaves = t.put("hidden", x).requires_grad_(), t.put("weight", w).requires_grad_()
    placed_dy = t.put("dy", dy)
    for_x, for_w = t.run(
        lambda: torch.autograd.grad(gmg.dsv3_router_gemm(*leaves, out_dtype), leaves, placed_dy)
    )
    _assert_product("hidden's gradient", for_x, dy, w)
    _assert_product("weight's gradient", for_w, dy.T, x)


def select_experts(t: Trial) -> None:
    tokens, experts = _sizes(t)
    routing, dtype = draw_routing(t, experts), t.pick("dtype", [torch.float32, *DTYPES])
    logits = torch.randn(tokens, experts)
    # Groups whose biases have equal sums would tie in float64 alone.
    if (routing.num_groups == 1 or routing.selection_bias is None) and t.chance("ties", 0.25):
        logits = torch.randn(5)[torch.randint(5, logits.shape)]
    spoilt = torch.rand(tokens) < (0.3 if t.chance("hostile", 0.4) else 0)
    hostile = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e4])
    hit = spoilt[:, None] & (torch.rand(logits.shape) < 1.3 * torch.rand(tokens, 1))
    logits = torch.where(hit, hostile[torch.randint(7, (tokens, 1))], logits).to(dtype)
    placed = t.put("logits", logits), placed_routing(t, routing)
    out = _choice_out(t, tokens, routing.top_k)
    weights, ids = t.run(lambda: gmg.select_experts(*placed, out=out))
    _assert_choice(weights, ids, logits, routing, spoilt)


def route(t: Trial) -> None:
    x, w = _operands(t, least_h=16)
    routing, spoilt = draw_routing(t, len(w)), _nan_tokens(t, x)
    placed = t.put("hidden", x), t.put("weight", w), placed_routing(t, routing)
    out = _choice_out(t, len(x), routing.top_k)
    kept = t.out("logits_out", (len(x), len(w)), torch.float32)
    run = partial(gmg.route, batch_invariant=(invariant := t.chance("invariant", 0.3)))
    weights, ids, logits = t.run(lambda: [*run(*placed, out=out, logits_out=kept), kept])
    _assert_product("logits", logits, x, w.T)
    _assert_choice(weights, ids, logits, routing, spoilt)
    if invariant:
        few = t.put("hidden again", x[some := draw_some(t, spoilt)])
        for got, want in zip(t.run(lambda: run(few, *placed[1:])), (weights, ids), strict=True):
            assert_bits("some tokens alone", got, want[some])


def _check_gradients(t: Trial, function: Any, sources: dict[str, Tensor], experts: int) -> None:
    """The reference takes the call's own winners."""
    routing, tokens = draw_routing(t, experts), t.choices["tokens"]
    rule, dy = placed_routing(t, routing), torch.randn(tokens, routing.top_k)
    vectors = [name for name in VECTORS[:2] if torch.is_tensor(getattr(routing, name))]
    placed, placed_dy = [t.put(name, value) for name, value in sources.items()], t.put("dy", dy)
    leaves = [leaf.requires_grad_() for leaf in (*placed, *(getattr(rule, v) for v in vectors))]

    def call() -> list[Tensor]:
        weights, ids = function(*placed, rule)
        return [ids, *torch.autograd.grad(weights, leaves, placed_dy)]

    ids, *got = t.run(call)
    assert_valid_ids(ids, experts)
    values = sources | {name: getattr(routing, name) for name in vectors}
    exact = {name: value.double().requires_grad_() for name, value in values.items()}
    logits = exact["logits"] if "logits" in exact else exact["hidden"] @ exact["weight"].T
    weights = exact_weights(logits, ids, routing, **{name: exact[name] for name in vectors})
    want = torch.autograd.grad(weights, list(exact.values()), dy.double())
    for name, one, wanted in zip(exact, got, want, strict=True):
        limit = FP32_GRADIENT_LIMIT if one.dtype == torch.float32 else GRADIENT_LIMIT
        floor = 0.05 * (1 if name in ("logits", "hidden") else tokens**0.5)
        assert_rows(f"{name}'s gradient", one, wanted, limit, floor)


def select_experts_gradients(t: Trial) -> None:
    logits = torch.randn(_sizes(t)).to(t.pick("dtype", [torch.float32, *DTYPES]))
    _check_gradients(t, gmg.select_experts, {"logits": logits}, logits.shape[1])


def route_gradients(t: Trial) -> None:
    x, w = _operands(t, least_h=16)
    _check_gradients(t, gmg.route, {"hidden": x, "weight": w}, len(w))
