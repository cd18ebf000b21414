"""FP16 layers whose inner values pass 65,504 on the way to results and gradients that do not."""

from typing import NamedTuple

import pytest
import torch
from checking import assert_same_bits, captured
from exact_layer import assert_near, exact_experts, exact_weights
from layer_cases import activated
from training_cases import (
    GRADIENT_LIMIT,
    OPTIONS,
    check_result,
    check_routed_result,
    gradients_of,
    guarded_step,
    in_float64,
    layer_of,
    named,
    trained,
    with_strays,
)
from weight_cases import WeightCase, every_format

import grouped_moe_gemm as gmg
from grouped_moe_gemm.integrations._unfused import unfused_experts

FP16 = torch.float16


class Gains(NamedTuple):
    """Exponents of two, on inputs that would otherwise give inner values near 1."""

    x: int = 0
    w13: int = 0
    w2: int = 0
    routing: int = 0
    dy: int = 0


# By the value that overflows.
ACTIVATION, SLOT = Gains(x=8, w2=-9, dy=-8), Gains(x=4, w2=11, routing=-12)
DH, PREACTIVATION = Gains(w2=6, routing=-10, dy=11), Gains(x=10, w13=7, routing=-17, dy=10)


def times(weight, exponent):
    if torch.is_tensor(weight.given):
        given = weight.given * 2.0**exponent
        return WeightCase(given, lambda e, r: given[e, r].double().cpu(), "cpu")
    data, scale, rows = weight.given.raw_arguments
    rows = torch.ones(len(data), 1, device=data.device) if rows is None else rows
    given = weight.given._part((data, scale, rows * 2.0**exponent))
    return WeightCase(given, lambda e, r: weight.rows(e, r) * 2.0**exponent, weight.home)


def loud(gains, format, tokens, device, h=160, i=96, **options):
    layer = layer_of(format, h, i, 5, device, FP16, **options)
    layer.w13, layer.w2 = times(layer.w13, gains.w13), times(layer.w2, gains.w2)
    hidden, weights, ids = with_strays(layer, tokens, 2)
    return layer, (hidden * 2.0**gains.x, weights * 2.0**gains.routing, ids)


def check_gradients(layer, inputs, gains, names):
    given, dy = named(layer, *inputs), layer.hidden(len(inputs[0])).clamp(-3, 3) * 2.0**gains.dy
    names = list(trained(given, names))
    _, _, got = guarded_step(given, dy, names)
    leaves = trained(exact := in_float64(layer, given), names)
    result, _ = exact_experts(**exact | leaves)
    wanted = torch.autograd.grad(result, list(leaves.values()), dy.double())
    for name, want in zip(names, wanted, strict=True):
        assert want.abs().max() < torch.finfo(got[name].dtype).max, f"{name} must fit"
        assert_near(got[name], want, GRADIENT_LIMIT, name)
    for name, gradient in gradients_of(given, dy, names)[1].items():
        assert_same_bits(gradient, got[name])


@pytest.mark.parametrize("tokens", [1, 4, 512, 5000])
def test_a_slots_result_may_overflow_before_its_routing_weight(tokens, device):
    """Each expert gives 131,072."""
    w13 = torch.full((4, 256, 128), 1 / 8, dtype=FP16, device=device)
    weights = torch.tensor([0.25, 0.125], device=device).repeat(tokens, 1)
    ids = torch.arange(2 * tokens, device=device).view(tokens, 2) % 4
    given = w13.new_ones(tokens, 128), w13, w13.new_full((4, 128, 128), 4), weights, ids
    assert (gmg.fused_experts(*given) == 49152).all()


@every_format
@pytest.mark.parametrize("gains", [ACTIVATION, SLOT], ids=["activation", "slot"])
def test_results_in_every_format_and_batch(gains, format, device):
    for tokens in (1, 7, 30, 400):
        layer, inputs = loud(gains, format, tokens, device)
        check_result(layer, *inputs)


@pytest.mark.parametrize("option", ["gelu_mapped", "relu2", "on_input"])
@pytest.mark.parametrize("format", ["dense", "transposed", "fp8"])
def test_results_with_options_and_odd_sizes(format, option, device):
    for tokens, h, i in ((3, 77, 51), (200, 136, 72)):
        layer, inputs = loud(ACTIVATION, format, tokens, device, h, i, **OPTIONS[option])
        check_result(layer, *inputs)


@pytest.mark.parametrize("format", ["fp8", "fp8_channel"])
def test_results_with_fp8_activations(format, device):
    for tokens in (2, 400):
        layer, inputs = loud(
            ACTIVATION, format, tokens, device, 256, 128, quantize_activations=True
        )
        check_result(layer, *inputs)


@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_results_behind_the_router(format, device):
    for tokens in (1, 6, 20, 400):
        layer, (hidden, _, _) = loud(ACTIVATION, format, tokens, device)
        check_routed_result(layer, hidden, layer.router() / 256, gmg.Routing(2))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("h", "i"), [(8232, 32), (64, 2088)])
def test_sizes_beyond_what_shared_memory_holds(h, i, interleaved, device):
    for format in ("dense", "transposed"):
        layer, inputs = loud(ACTIVATION, format, 3, device, h, i, interleaved=interleaved)
        check_result(layer, *inputs)
        check_gradients(layer, inputs, ACTIVATION._replace(dy=-6), ("w13", "w2", "topk_weights"))
        layer, inputs = loud(DH, format, 3, device, h, i, interleaved=interleaved)
        check_gradients(layer, inputs, DH._replace(dy=12), ("hidden",))


@pytest.mark.parametrize("tokens", [5, 3000])
def test_other_tokens_keep_their_bits_and_a_true_overflow_stays_infinite(tokens, device):
    layer, (hidden, weights, ids) = loud(Gains(w2=-4), "dense", tokens, device)
    want = layer.experts(hidden, weights, ids)
    hidden[0] *= 2**8
    hidden[1] *= 2**12
    hidden[4, 7] = torch.nan
    got = layer.experts(hidden, weights, ids)
    assert got[0].isfinite().all() and got[1].isinf().any() and got[4].isnan().all()
    assert_same_bits(got[5:], want[5:]), assert_same_bits(got[2:4], want[2:4])


@pytest.mark.gpu
def test_a_graph_mends_the_tokens_of_each_replay():
    layer, (hidden, *slots) = loud(ACTIVATION, "dense", 9, "cuda")
    given = hidden / 256
    graph, result = captured(lambda: layer.experts(given, *slots))
    given.copy_(hidden)
    graph.replay()
    assert_same_bits(result, check_result(layer, hidden, *slots))


@every_format
@pytest.mark.parametrize(
    ("gains", "names"),
    [
        (ACTIVATION, ("hidden", "w13", "w2", "topk_weights")),
        (DH, ("hidden", "w13", "w2", "topk_weights")),
        (Gains(x=5, w13=-5, routing=3, dy=13), ("hidden",)),
        (Gains(x=-6, w13=6, w2=6, dy=10), ("w13", "topk_weights")),
    ],
    ids=["activation", "dh", "dz_for_hidden", "dz_for_w13"],
)
def test_gradients_in_every_format_and_batch(gains, names, format, device):
    for tokens in (2, 150):
        layer, inputs = loud(gains, format, tokens, device)
        check_gradients(layer, inputs, gains, names)


@pytest.mark.parametrize("option", ["gelu_mapped", "relu2", "on_input"])
def test_gradients_with_options_and_odd_sizes(option, device):
    names = "hidden", "w13", "topk_weights", "w13_bias"
    for tokens, h, i in ((3, 77, 51), (200, 136, 72)):
        layer, inputs = loud(DH, "dense", tokens, device, h, i, **OPTIONS[option])
        check_gradients(layer, inputs, DH, names)


def test_a_saved_value_that_overflows_does_not_pass_for_a_clamped_one(device):
    options = {"activation": gmg.SwiGLU(1e4), "apply_router_weight_on_input": True}
    layer, inputs = loud(PREACTIVATION, "dense", 40, device, **options)
    check_gradients(layer, inputs, PREACTIVATION, ("hidden", "w13", "topk_weights"))


@pytest.mark.parametrize("tokens", [3, 200])
def test_an_overflowing_gradient_follows_the_fp8_activations_of_its_forward_pass(tokens, device):
    """A power of two on dy only scales it. With exact activations, the clamp would cut others."""
    options = {"activation": gmg.SwiGLU(0.7), "quantize_activations": True}
    layer, inputs = loud(DH._replace(w2=9, routing=-13), "fp8", tokens, device, 256, 128, **options)
    given, dy = named(layer, *inputs), layer.hidden(tokens).clamp(-3, 3)
    quiet, got = (gradients_of(given, dy * gain, ["hidden"])[1]["hidden"] for gain in (1, 2**11))
    assert_near(got, quiet.double() * 2**11, GRADIENT_LIMIT)


def test_one_loud_token_among_many_reaches_its_experts_gradients(device):
    layer, (hidden, weights, ids) = loud(Gains(w2=-9), "dense", 3000, device)
    hidden[1500] *= 2**9
    check_gradients(layer, (hidden, weights, ids), Gains(dy=-6), ("w13", "w2"))


@pytest.mark.parametrize("format", ["dense", "nvfp4"])
@pytest.mark.parametrize("gains", [ACTIVATION, SLOT, DH], ids=["activation", "slot", "dh"])
def test_experts_around_a_models_own_activation(gains, format, device):
    layer, inputs = loud(gains, format, 40, device)
    given, dy = named(layer, *inputs), layer.hidden(40) * 2.0**gains.dy
    given |= (leaves := trained(given))
    got = unfused_experts(
        *(given[name] for name in ("hidden", "w13", "w2", "topk_weights", "topk_ids")),
        activation=lambda z: activated(z, "silu", False),
        norm=None, w13_bias=None, w2_bias=None, quantize_activations=False,
    )  # fmt: skip
    exact_leaves = trained(exact := in_float64(layer, given), list(leaves))
    want, _ = exact_experts(**exact | exact_leaves)
    assert_near(got, want, 0.004)
    found = torch.autograd.grad(got, list(leaves.values()), dy)
    wanted = torch.autograd.grad(want, list(exact_leaves.values()), dy.double())
    for name, gradient, one in zip(leaves, found, wanted, strict=True):
        assert_near(gradient, one, GRADIENT_LIMIT, name)


@pytest.mark.parametrize("whole", [True, False], ids=["route", "in_two_steps"])
def test_the_logits_gradient_may_overflow(whole, device):
    hidden, router = ((torch.randn(n, 64) / 256).to(device, FP16) for n in (12, 8))
    leaves, routing = [t.requires_grad_() for t in (hidden, router)], gmg.Routing(2)
    weights, ids = (
        gmg.route(*leaves, routing)
        if whole
        else gmg.select_experts(gmg.dsv3_router_gemm(*leaves, torch.float32), routing)
    )
    dy = torch.randn_like(weights) * 2**20
    dy[6:] /= 2**20
    exact = [t.detach().double().requires_grad_() for t in leaves]
    wanted = torch.autograd.grad(exact_weights(exact[0] @ exact[1].T, ids, routing), exact, dy)
    got = torch.autograd.grad(weights, leaves, dy)
    assert_near(got[0][:6], wanted[0][:6], 0.002), assert_near(got[0][6:], wanted[0][6:], 0.002)
    assert_near(got[1], wanted[1], 0.002)
