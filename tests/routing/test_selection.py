"""The choice of experts: every model's rule, ties, NaN and extreme sizes."""

import pytest
import torch
from checking import assert_rows_close, assert_same_bits, poisoned
from routing_cases import (
    BIASED,
    MODELS,
    assert_distinct_and_in_range,
    assert_selected,
    random_routing,
)

import grouped_moe_gemm as gmg

every_scoring = pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])


def check(experts, routing, device, tokens=37, dtype=torch.float32):
    logits = torch.randn(tokens, experts).to(device, dtype)
    shape = tokens, routing.top_k
    (weights, weight_guards), (ids, id_guards) = (
        poisoned(shape, torch.float32, device) for _ in "wi"
    )
    got = gmg.select_experts(logits, routing, out=(weights, ids.view(torch.int32)))
    assert_selected(got, logits, routing)
    weight_guards(), id_guards()


def ids_of(logits, routing, device):
    return gmg.select_experts(torch.tensor([logits], device=device).float(), routing)[1][0].tolist()


@pytest.mark.parametrize("name", MODELS)
def test_each_models_rule_is_followed(name, device):
    for tokens in (0, 1, 130):
        check(MODELS[name].experts, MODELS[name].routing(device), device, tokens)


@every_scoring
def test_edges_of_the_numbers_of_experts_and_winners(scoring, device):
    for experts in (1, 2, 31, 32, 33, 255, 257, 400, 512, 513, 1000, 4096):
        for top_k in sorted({1, min(experts, 32)}):
            routing = random_routing(experts, top_k, device, scoring=scoring, logit_bias=...)
            check(experts, routing, device)


@pytest.mark.parametrize("bias", [None, ...], ids=["largest", "sum_of_two"])
@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "top_k"),
    [
        (6, 2, 1, 3), (15, 5, 2, 4), (160, 8, 3, 6), (90, 9, 4, 8), (256, 16, 16, 8),
        (231, 33, 5, 32), (40, 40, 7, 7), (4096, 128, 3, 32), (4096, 2, 1, 32), (300, 300, 40, 9),
        (384, 12, 3, 8), (512, 32, 4, 22), (320, 40, 4, 8),
    ],
)  # fmt: skip
def test_edges_of_groups_bar_all_but_the_best(experts, groups, top_groups, top_k, bias, device):
    rule = {"num_groups": groups, "top_groups": top_groups, "selection_bias": bias}
    check(experts, random_routing(experts, top_k, device, scoring="sigmoid", **rule), device)


@every_scoring
@pytest.mark.parametrize("vectors", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_16_bit_logits_and_biases_are_widened_first(scoring, vectors, device):
    rule = {"scoring": scoring, "selection_bias": ..., "logit_bias": ..., "scale": ...}
    for dtype in (torch.bfloat16, torch.float16):
        check(67, random_routing(67, 6, device, vectors, **rule), device, dtype=dtype)


@every_scoring
def test_ties_go_to_the_lower_id(scoring, device):
    assert ids_of([0] * 600, gmg.Routing(32, scoring), device) == list(range(32))
    for experts in (45, 600):
        logits = torch.randn(9)[torch.randint(9, (50, experts))].to(device)
        ids = gmg.select_experts(logits, gmg.Routing(32, scoring))[1]
        assert torch.equal(ids.long(), logits.argsort(descending=True, stable=True)[:, :32])


@pytest.mark.parametrize("experts", [45, 256, 384])
def test_near_ties_go_to_the_larger_value(experts, device):
    steps = torch.rand(64, experts).argsort().to(device)
    # Steps that FP32 scores still tell apart, from well within a GPU key's to well beyond it.
    for size in (2**-20, 2**-18, 2**-16):
        ids = gmg.select_experts(steps * size, gmg.Routing(8))[1]
        assert torch.equal(ids.long(), steps.topk(8).indices)
    for row, size in zip(steps, (2**-24, 2**-22, 2**-20), strict=False):
        routing = gmg.Routing(8, "sigmoid", selection_bias=row * size)
        assert ids_of([0] * experts, routing, device) == row.topk(8).indices.tolist()


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("gap", [4.5, 4.6, 7.9, 9.1, 9.2, 11.0])
@pytest.mark.parametrize("experts", [64, 384])
def test_winners_far_below_the_first_keep_their_order_and_weights(
    experts, gap, renormalize, device
):
    logits = -gap * torch.rand(20, experts).argsort()
    weights, ids = gmg.select_experts(logits.to(device), gmg.Routing(8, renormalize=renormalize))
    want = logits.double().softmax(-1).topk(8)
    assert torch.equal(ids.long().cpu(), want.indices)
    torch.testing.assert_close(weights.double().cpu(), want.values, rtol=2e-5, atol=0)


def test_a_nan_logit_spoils_every_weight_of_its_softmax(device):
    logits = torch.randn(2, 64, device=device)
    logits[0, 9], logits[1, 63] = torch.nan, -torch.nan
    assert gmg.select_experts(logits, gmg.Routing(4))[0].isnan().all()


def test_ties_go_to_the_lower_group_and_then_the_lower_id(device):
    routing = gmg.Routing(4, "sigmoid", num_groups=4, top_groups=2)
    assert ids_of([0, 1, 1, 0, 1, 1, 0, 2], routing, device) == [7, 1, 0, 6]


def test_a_barred_expert_loses_even_to_negative_choice_values(device):
    bias = torch.tensor([-9.0, -9, -5, -6], device=device)
    routing = gmg.Routing(2, "sigmoid", num_groups=2, top_groups=1, selection_bias=bias)
    weights, ids = gmg.select_experts(torch.zeros(1, 4, device=device), routing)
    assert (ids.tolist(), weights.tolist()) == ([[2, 3]], [[0.5, 0.5]])


@every_scoring
@pytest.mark.parametrize("rule", [{}, {"num_groups": 8, "top_groups": 2, "selection_bias": ...}])
@pytest.mark.parametrize("experts", [256, 320])
def test_nan_and_infinity_leave_ids_distinct_and_other_rows_alone(scoring, rule, experts, device):
    routing = random_routing(experts, 32, device, scoring=scoring, **rule)
    logits = torch.randn(8, experts, device=device)
    want = gmg.select_experts(logits, routing)
    logits[1], logits[2], logits[3] = torch.nan, torch.inf, -torch.inf
    logits[4, ::2], logits[5, 7], logits[6, 3:] = -torch.nan, torch.inf, -torch.inf
    got = gmg.select_experts(logits, routing)
    assert_distinct_and_in_range(got[1], experts)
    for part, wanted in zip(got, want, strict=True):
        assert_same_bits(part[::7], wanted[::7])


@every_scoring
def test_extreme_logits_give_finite_weights(scoring, device):
    logits = torch.tensor([[1e4, 9e3, -1e4, 0], [-1e4, -1e4, -2e4, -3e4]], device=device)
    weights, ids = gmg.select_experts(logits, gmg.Routing(2, scoring))
    assert weights.isfinite().all() and ids.tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("tokens", [(), (1,), (2, 9), (0,), (200,)], ids=str)
def test_route_is_the_gemm_and_then_the_selection(tokens, device):
    x, w = torch.randn(*tokens, 136), torch.randn(48, 136) / 12
    x, w = x.to(device, torch.bfloat16), w.to(device, torch.bfloat16)
    routing = random_routing(48, 5, device, **BIASED, num_groups=4, top_groups=2)
    logits, assert_guards_intact = poisoned((*tokens, 48), torch.float32, device)
    got = gmg.route(x, w, routing, logits_out=logits)
    assert_guards_intact()
    assert_rows_close(logits, x.double() @ w.double().T, 1e-5)
    assert_selected(got, logits, routing)
    apart = gmg.select_experts(gmg.dsv3_router_gemm(x, w, torch.float32), routing)
    for part, wanted in zip(got, apart, strict=True):
        assert_same_bits(part, wanted)


def saturating(experts, scoring, side):
    """Distinct logits, in random order, whose FP32 scores are nearly all equal."""
    order = torch.rand(16, experts).argsort()
    logits = side * (20 + order * (200 / experts)) if scoring == "sigmoid" else -110 - order / 2
    return logits.masked_fill(order == 0, 0) if scoring == "softmax" else logits


@pytest.mark.parametrize("bias", [None, 0.0, 0.3])
@pytest.mark.parametrize("experts", [64, 320])
@pytest.mark.parametrize(
    ("scoring", "side"), [("sigmoid", 1), ("sigmoid", -1), ("softmax", -1), ("sqrt_softplus", -1)]
)
def test_saturated_scores_keep_the_order_of_their_logits(scoring, side, experts, bias, device):
    logits = saturating(experts, scoring, side).to(device)
    bias = None if bias is None else torch.full((experts,), bias, device=device)
    ids = gmg.select_experts(logits, gmg.Routing(6, scoring, selection_bias=bias))[1]
    assert torch.equal(ids.long(), logits.topk(6).indices)


@pytest.mark.parametrize("size", [8, 100])
@pytest.mark.parametrize(
    ("first", "second", "bias"),
    [
        ([30, 20], [31, 19], None),
        ([-300, -400], [-200, -500], None),
        ([90, 19], [20, 20], 0.0),
        ([500, 200], [300, 250], 0.5),
        ([-300, -310], [-200, -500], 0.0),
        # In FP32 both of the first group's scores round to 1, and only one of the second's.
        ([17.4, 17.4], [40, 16.9], 0.0),
    ],
)
def test_saturated_groups_keep_their_exact_order(first, second, bias, size, device):
    logits = [*first, *[-900] * (size - 2), *second, *[-900] * (size - 2)]
    bias = None if bias is None else torch.full((2 * size,), bias, device=device)
    routing = gmg.Routing(2, "sigmoid", num_groups=2, selection_bias=bias)
    assert ids_of(logits, routing, device) == [size, size + 1]


@pytest.mark.parametrize("experts", [64, 320])
def test_biases_that_fp32_would_lose_beside_a_saturated_score_count(experts, device):
    logits, bias = 17 + 8 * torch.rand(32, experts), torch.randn(experts) * 1e-8
    routing = gmg.Routing(6, "sigmoid", selection_bias=bias.to(device))
    ids = gmg.select_experts(logits.to(device), routing)[1]
    assert torch.equal(ids.cpu().long(), (logits.double().sigmoid() + bias).topk(6).indices)
