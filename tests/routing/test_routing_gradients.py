"""The gradients of the router's GEMM, of selection and of `route`, against float64."""

from dataclasses import replace

import pytest
import torch
from call_cases import assert_same_results
from checking import assert_same_bits, dirty_allocator, misaligned, poisoned, strided
from exact_layer import assert_near, exact_weights
from routing_cases import MODELS, random_routing
from weight_cases import both_dtypes

import grouped_moe_gemm as gmg

SCORINGS = ["softmax", "sigmoid", "sqrt_softplus"]


def normal(*shape, like):
    return torch.randn(shape).to(*like).requires_grad_()


def doubles(leaves):
    return {name: leaf.detach().double().requires_grad_() for name, leaf in leaves.items()}


def trained_vectors(routing):
    vectors = {name: getattr(routing, name) for name in ("scale", "logit_bias")}
    return {name: v.requires_grad_() for name, v in vectors.items() if torch.is_tensor(v)}


def assert_gradients(result, leaves, exact_result, exact_leaves, limit):
    gradient = torch.randn(result.shape).to(result)
    dirty_allocator(result.device)
    got = torch.autograd.grad(result, list(leaves.values()), gradient)
    want = torch.autograd.grad(exact_result, list(exact_leaves.values()), gradient.double())
    for name, found, wanted in zip(leaves, got, want, strict=True):
        assert_near(found, wanted, limit, name)


def check_selection(logits, routing, limit):
    leaves = {"logits": logits} | trained_vectors(routing)
    weights, ids = gmg.select_experts(logits, routing)
    with torch.no_grad():
        assert_same_results((weights, ids), gmg.select_experts(logits, routing))
    exact = doubles(leaves)
    assert_gradients(
        weights, leaves, exact_weights(ids=ids, routing=routing, **exact), exact, limit
    )


def check_route(hidden, weight, routing):
    vectors = trained_vectors(routing)
    leaves = {"hidden": hidden, "weight": weight} | vectors
    weights, ids = gmg.route(hidden, weight, routing)
    with torch.no_grad():
        assert_same_results((weights, ids), gmg.route(hidden, weight, routing))
    exact = doubles(leaves)
    logits = exact["hidden"] @ exact["weight"].T
    want = exact_weights(logits, ids, routing, **{name: exact[name] for name in vectors})
    assert_gradients(weights, leaves, want, exact, 0.01)


@both_dtypes
@pytest.mark.parametrize("wide", [False, True], ids=["16_bit_logits", "fp32_logits"])
@pytest.mark.parametrize("leading", [(), (0,), (1,), (17,), (3, 111), (2100,)], ids=str)
def test_the_router_gemm(leading, wide, dtype, device):
    for h, experts in [(64, 8), (264, 13), (100, 256), (16, 1)]:
        like = device, dtype
        leaves = {"x": normal(*leading, h, like=like), "w": normal(experts, h, like=like)}
        exact = doubles(leaves)
        logits = gmg.dsv3_router_gemm(*leaves.values(), torch.float32 if wide else None)
        assert_gradients(logits, leaves, exact["x"] @ exact["w"].T, exact, 0.01)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_selection_with_every_rule(scoring, renormalize, dtype, device):
    vectors = {"scale": ..., "logit_bias": ..., "selection_bias": ...}
    for tokens, experts, top_k, rule in [
        (50, 8, 2, {}),
        (0, 8, 2, vectors),
        (1, 33, 32, vectors),
        (700, 60, 5, vectors | {"num_groups": 6, "top_groups": 2}),
        (9, 4096, 32, {"scale": 2.5, "logit_bias": ...}),
    ]:
        routing = random_routing(
            experts, top_k, device, dtype, scoring=scoring, renormalize=renormalize, **rule
        )
        logits = normal(tokens, experts, like=(device, dtype))
        check_selection(logits, routing, 1e-3 if dtype == torch.float32 else 0.01)


@pytest.mark.parametrize("name", MODELS)
def test_each_models_route(name, device):
    model, like = MODELS[name], (device, torch.bfloat16)
    for leading in [(0,), (16,), (2, 150)]:
        weight = (torch.randn(model.experts, 72) / 8).to(*like).requires_grad_()
        check_route(normal(*leading, 72, like=like), weight, model.routing(device))


@both_dtypes
@pytest.mark.parametrize(("h", "experts"), [(64, 5), (77, 8), (520, 257)])
def test_route_at_sizes_that_need_padding(h, experts, dtype, device):
    weight = (torch.randn(experts, h) / h**0.5).to(device, dtype).requires_grad_()
    routing = random_routing(experts, 3, device, scale=..., logit_bias=...)
    check_route(normal(200, h, like=(device, dtype)), weight, routing)


@pytest.mark.parametrize("view", [misaligned, strided, lambda t: t.T.contiguous().T])
def test_route_takes_any_views(view, device):
    hidden, weight = (view((torch.randn(n, 64) / 3).to(device).bfloat16()) for n in (40, 8))
    routing = gmg.Routing(3, logit_bias=strided(torch.randn(8).to(device)).detach())
    check_route(hidden.detach().requires_grad_(), weight.detach().requires_grad_(), routing)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_extreme_logits_have_finite_gradients_and_nan_stays_in_its_row(scoring, device):
    logits = torch.randn(6, 16).to(device)
    logits[0], logits[1], logits[2, :9], logits[3] = -200, 200, -torch.inf, torch.nan
    weights, _ = gmg.select_experts(logits.requires_grad_(), gmg.Routing(4, scoring))
    (gradient,) = torch.autograd.grad(weights, logits, torch.randn_like(weights))
    assert gradient[[0, 1, 2, 4, 5]].isfinite().all()


def test_the_raw_backward_fills_padded_rows_and_nothing_else(device):
    routing = random_routing(13, 3, device, scale=..., logit_bias=...)
    logits, gradient = torch.randn(70, 13).to(device), torch.randn(70, 3).to(device)
    leaves = [logits.requires_grad_(), *trained_vectors(routing).values()]
    weights, ids = gmg.select_experts(logits, routing)
    want = torch.autograd.grad(weights, leaves, gradient)
    shapes = (70, 13), (70, 16), (13,), (13,)
    (workspace, padded, *vectors), guards = zip(
        *(poisoned(shape, torch.float32, device) for shape in shapes), strict=True
    )
    with torch.no_grad():
        gmg.ops._select_experts_backward_out(
            gradient, logits, *routing.raw_arguments, ids, workspace, padded[:, :13], *vectors
        )
    assert_same_results((padded[:, :13], *vectors), want)
    assert padded[:, 13:].isnan().all()
    for assert_guards_intact in guards:
        assert_guards_intact()


def test_the_selection_bias_has_no_gradient_and_may_change_before_backward(device):
    routing = random_routing(8, 2, device, scoring="sigmoid", selection_bias=...)
    bias, logits = routing.selection_bias.requires_grad_(), torch.randn(30, 8).to(device)
    assert not gmg.select_experts(logits, routing)[0].requires_grad
    logits.requires_grad_()
    gmg.select_experts(logits, replace(routing, selection_bias=bias.detach()))[0][
        :, 0
    ].sum().backward()
    want, logits.grad = logits.grad, None
    weights, _ = gmg.select_experts(logits, routing)
    bias.detach().normal_()
    weights[:, 0].sum().backward()
    assert bias.grad is None
    assert_same_bits(logits.grad, want)


def test_logits_out_is_filled_while_the_weights_keep_their_gradient(device):
    hidden, weight = (normal(n, 64, like=(device, torch.bfloat16)) for n in (20, 8))
    logits, routing = torch.empty(20, 8, device=device), gmg.Routing(2)
    got, want = (
        torch.autograd.grad(gmg.route(hidden, weight, routing, **more)[0][:, 0].sum(), weight)
        for more in ({"logits_out": logits}, {})
    )
    assert_same_results(got, want)
    assert_same_bits(logits, gmg.dsv3_router_gemm(hidden, weight, torch.float32))
    assert not logits.requires_grad
