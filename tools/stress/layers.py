"""Cases of the MoE layer. The reference takes the call's own routing, so ties do no harm."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from exact_layer import exact_experts, local_ids
from layer_cases import activated
from torch import Tensor
from training_cases import GRADIENT_LIMIT, TRAINABLE

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime.arguments import WEIGHTS
from grouped_moe_gemm._runtime.forcing import forced_kernel

from .compare import assert_zero
from .experts import NARROW
from .formats import FORMATS
from .layer_call import SHARED, Arguments, Call, exact_shared
from .trial import Trial

# In FP8, this many times the tolerance goes to what is a single sum of rounded terms.
FP8_SUM_FACTOR = 3


def _local(exact: Arguments) -> Tensor:
    return local_ids(exact["topk_ids"], len(exact["w13"]), exact.get("expert_map"))


def _check_result(t: Trial, routed: bool) -> None:
    call = Call.draw(t, routed, FORMATS, trains=False)
    (tokens, h), workspace = call.values.shape, None
    if t.chance("own workspace", 0.7):
        i = call.layer.weights[1].shape[2]
        s = call.shared.weights[1].shape[2] if call.shared else None
        rank = max(t.choices.get("ranks", [0]))
        size = gmg.ops.moe_workspace_bytes(tokens, call.top_k, h, i, call.named * routed, s, rank)
        workspace = t.workspace(size)
    out = t.maybe_out((tokens, h), call.layer.dtype)
    got, *companions = t.run(lambda: [call(out=out, workspace=workspace), *call.companions()])
    assert got.dtype == call.layer.dtype, f"result: dtype {got.dtype}"
    exact, shared = call.exact_arguments(companions)

    def result_of(x: Tensor) -> Tensor:
        routed_sum: Tensor = exact_experts(**exact | {"hidden": x})[0]
        return routed_sum + (exact_shared(x, **shared)[0] if shared else 0)

    tolerance, want = call.tolerance, result_of(call.values)
    terms = tolerance.terms_of_rounding(result_of, call.values, want) if call.rounded else None
    tolerance.assert_near("result", got, want, tolerance.limit, call.spoilt, terms=terms)
    assert_zero("result", got, (_local(exact) < 0).all(-1) & (not shared))
    call.assert_invariant(got, companions)


def _activation_inputs(exact: Arguments, saved: Tensor) -> Tensor:
    ids, slots = _local(exact).flatten().sort(stable=True)
    ids, slots = ids[ids >= 0], slots[ids >= 0]
    values = saved[: len(ids)].double()
    if exact.get("apply_router_weight_on_input"):
        values = values * exact["topk_weights"].flatten()[slots, None]
    return values + exact["w13_bias"][ids] if "w13_bias" in exact else values


def _touches_limit(activation: Any, inputs: Tensor) -> bool:
    """Whether a value is so near the clamp that FP32 may put it on the other side."""
    if isinstance(activation, gmg.SwiGLUStep):
        inputs = torch.cat([inputs, F.silu(inputs)])
    return bool(((inputs.abs() - activation.limit).abs() < 1e-6).any())


def _terms_by_token(weighted: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
    """A routing weight's gradient sums a term for each preactivation, and those may cancel.

    Each term carries 16-bit roundings, so the sum errs by a share of their norm, not of its own.
    These terms are halved, since the activation is about quadratic in the preactivations.
    """
    norms = weights.new_zeros(weights.numel()).index_copy(0, slots, weighted.norm(dim=-1))
    return (norms.view(weights.shape) / (2 * weights)).nan_to_num(0).norm(dim=-1).detach()


def _terms_of_w13(exact: Arguments, saved: Tensor, dy: Tensor) -> Tensor:
    """[E, rows]: the norms of the rows of w13's gradient, if no element of dy @ w2 cancelled.

    Rounded operands make that product err by a share of its typical element. A steep activation
    carries the error into a row that may itself be small.
    """
    inputs = _activation_inputs(exact, saved).detach().requires_grad_()
    active = activated(inputs, exact["activation"], exact["interleaved"])
    (slopes,) = torch.autograd.grad(active.sum(), inputs)
    with torch.no_grad():
        ids, slots = _local(exact).flatten().sort(stable=True)
        ids, slots = ids[ids >= 0], slots[ids >= 0]
        token = slots // exact["topk_ids"].shape[-1]
        sizes = (
            exact["topk_weights"].flatten()[slots] * exact["w2"].square().mean((1, 2)).sqrt()[ids]
        )
        sizes = sizes * (dy.double().norm(dim=-1) * exact["hidden"].norm(dim=-1))[token]
        # A token that visits an expert twice makes the same error twice.
        visits, visit = (ids * len(dy) + token).unique(return_inverse=True)
        terms = slopes.new_zeros(len(visits), slopes.shape[1])
        terms.index_add_(0, visit, slopes * sizes[:, None])
        squares = terms.new_zeros(exact["w13"].shape[:2])
        return squares.index_add_(0, visits // max(len(dy), 1), terms.square()).sqrt()


@torch.no_grad()
def _terms_of_adapter(exact: Arguments, suffix: str, rows: Tensor) -> dict[str, Tensor]:
    """Its gradients are projections of its weight's, whose rows have the norms `rows`."""
    a, b = (exact.get(f"lora_{matrix}{suffix}") for matrix in "ab")
    if a is None or b is None:
        return {}
    rows = rows * abs(exact["lora_scale"])
    return {
        f"lora_a{suffix}": (b * rows[..., None]).norm(dim=1),
        f"lora_b{suffix}": rows * a.square().mean(2).sum(1, keepdim=True).sqrt(),
    }


def _assert_unrounded(name: str, got: Tensor, dtype: torch.dtype) -> None:
    assert not got.any() or (got != got.to(dtype)).any(), f"{name}: was rounded to {dtype}"


def _check_gradients(t: Trial, routed: bool) -> None:
    """The router's share of `fused_moe`'s gradients is `route`'s, which has its own cases."""
    call = Call.draw(t, routed, FORMATS[:2] if routed else [*FORMATS, *FORMATS[:2] * 2], True)
    names = [*TRAINABLE[int(routed) :], *SHARED]
    names = [name for name in names if torch.is_tensor(call.given.get(name))]
    if t.chance("some", 0.3):
        names = t.note("trained", t.random.sample(names, t.random.randint(1, len(names))))
    tokens, h = call.values.shape
    dy = call.layer.hidden(tokens)
    dy = torch.where(call.loud, dy.sign() * 2**15, dy)
    leaves, placed_dy = [call.placed[name].requires_grad_() for name in names], t.put("dy", dy)

    def step() -> list[Tensor]:
        out = call()
        node: Any = out.grad_fn
        saved = [node.saved_tensors[0], node.saved_tensors[int(call.shared is not None)]]
        kernel = t.pinned.get("backward kernel")
        with forced_kernel(kernel) if kernel else nullcontext():
            gradients = torch.autograd.grad(out, leaves, placed_dy)
        return [out, *saved, *gradients, *call.companions()]

    out, saved, shared_saved, *rest = t.run(step)
    call.assert_invariant(out, rest[len(names) :])
    exact, shared = call.exact_arguments(rest[len(names) :])
    local, experts = _local(exact), torch.arange(len(exact["w13"]))
    ids, slots = local.flatten().sort(stable=True)
    spoilt_rows = call.spoilt[slots[ids >= 0] // call.top_k]
    saved = saved[: len(spoilt_rows)].masked_fill(spoilt_rows[:, None], 0)

    # Where rounding may cross a clamp, or FP8 has moved the values, the reference starts from the
    # saved ones, which have their own check.
    activation, tolerance, limit = exact["activation"], call.tolerance, call.tolerance.limit
    clamps = getattr(activation, "limit", None) is not None
    follows = clamps or tolerance.quantizes
    by_name = exact | {f"shared_{name}": value for name, value in shared.items()}
    exact_leaves = [by_name[name].requires_grad_() for name in names]
    bases = [exact[name].requires_grad_() for name in ("w13", "w2")]
    want, products = exact_experts(**exact, preactivation=saved if follows else None)
    tolerance.assert_near("preactivation", saved, products, limit, spoilt_rows)
    ambiguous = clamps and _touches_limit(activation, _activation_inputs(exact, saved))
    terms = {"w13": _terms_of_w13(exact, saved, dy)}
    if shared:
        saved = shared_saved.double().masked_fill(call.spoilt[:, None], 0)
        term, inputs = exact_shared(call.values, **shared, preactivation=saved if follows else None)
        tolerance.assert_near("shared preactivation", saved, inputs, limit, call.spoilt)
        ones = torch.ones(tokens, 1)
        alone = {"hidden": call.values, "topk_weights": ones, "topk_ids": (ones - 1).long()}
        terms["shared_w13"] = _terms_of_w13(shared | alone, saved, dy)
        want, ambiguous = want + term, ambiguous or (clamps and _touches_limit(activation, saved))
    tolerance.assert_near("result", out, want, max(limit, GRADIENT_LIMIT * follows), call.spoilt)
    t.note("at the clamp", ambiguous)

    *wanted, for_w13, for_w2, for_products = torch.autograd.grad(
        want, [*exact_leaves, *bases, products], dy.double()
    )
    terms["topk_weights"] = _terms_by_token(
        products * for_products, exact["topk_weights"], slots[ids >= 0]
    )
    terms |= _terms_of_adapter(exact, "13", for_w13.norm(dim=-1).maximum(terms["w13"]))
    terms |= _terms_of_adapter(exact, "2", for_w2.norm(dim=-1))
    limit, factor = (limit, FP8_SUM_FACTOR) if call.recipe.fp8 else (GRADIENT_LIMIT, 1)
    # A sum of few or special terms may fit in 16 bits by itself.
    many_terms = min(tokens, len(spoilt_rows)) >= 8 and tolerance.narrowest >= NARROW
    many_terms = many_terms and not call.loud.any()
    # What must be zero, what may hold anything, and the size of an element.
    by_expert = ~torch.isin(experts, local), torch.isin(experts, local[call.spoilt]), 0.3
    idle, spoilt = torch.tensor(tokens == 0), call.spoilt.any()
    rules = {
        "hidden": ((local < 0).all(-1) & (not shared), call.spoilt, 0.3),
        "topk_weights": (local < 0, call.spoilt, factor * h**0.5),
        "shared_w13": (idle, spoilt, 0.3),
        "shared_w2": (idle, spoilt, 0.3),
        "shared_gate": (idle, spoilt, factor * 0.2 * (h * tokens) ** 0.5),
    }
    for name, got, one in zip(names, rest, wanted, strict=False):
        zero, spoilt, size = rules.get(name, by_expert)
        assert_zero(f"{name}'s gradient", got, zero)
        own = factor * terms[name] if name in terms else None
        if name.startswith(("lora", "topk")) and one.numel():  # so few sums that all may cancel
            size = max(size, float(terms[name].square().mean() / one.shape[-1]) ** 0.5)
        if not ambiguous:
            tolerance.assert_near(f"{name}'s gradient", got, one, limit, spoilt, size, own)
        if many_terms and name in WEIGHTS and got.dtype == torch.float32:
            _assert_unrounded(f"{name}'s gradient", got, call.layer.dtype)


def fused_experts(t: Trial) -> None:
    _check_result(t, routed=False)


def fused_moe(t: Trial) -> None:
    _check_result(t, routed=True)


def fused_experts_gradients(t: Trial) -> None:
    _check_gradients(t, routed=False)


def fused_moe_gradients(t: Trial) -> None:
    _check_gradients(t, routed=True)
