"""The MoE layer's results, for every format and option."""

import random

import pytest
import torch
from checking import assert_same_bits, relative_error
from layer_cases import Layer
from routing_cases import BIASED, MODELS, random_routing
from weight_cases import DTYPES, FORMATS, both_dtypes, every_format, k_step

import grouped_moe_gemm as gmg

ACTIVATIONS = ["silu", "gelu_tanh", "relu2", gmg.SwiGLU(0.5), gmg.SwiGLU(1.5, 1.702, 1)]
# One token, the most that one block groups, and more: each takes its own path on the GPU.
PATHS = (1, 5, 40)


@every_format
@both_dtypes
def test_no_number_of_tokens_is_a_cliff(format, dtype, device):
    layer = Layer.random(format, 160, 96, 6, device, dtype, quantize_activations=False)
    for tokens in (0, 1, 2, 8, 9, 16, 17, 64, 300):
        layer.check_experts(*layer.inputs(tokens, 3))


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(4099, 5, 2), (2500, 300, 8), (70000, 2, 1)]
)
def test_thousands_of_tokens(tokens, experts, top_k, device):
    layer = Layer.random("nvfp4", 32, 32, experts, device, bias=torch.float32)
    layer.check_moe(layer.hidden(tokens), layer.router(), gmg.Routing(top_k))


@pytest.mark.parametrize("tokens", [1, 3, 17])
def test_4096_experts_and_top_32(tokens, device):
    layer = Layer.random("dense", 16, 4, 4096, device)
    layer.check_moe(layer.hidden(tokens), layer.router(), gmg.Routing(32))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("bias", [None, torch.bfloat16, torch.float32], ids=str)
def test_each_activation_with_and_without_biases(activation, bias, device):
    for interleaved in (False,) if activation == "relu2" else (False, True):
        options = {"bias": bias, "activation": activation, "interleaved": interleaved}
        layer = Layer.random("dense", 72, 44, 4, device, **options)
        for tokens in PATHS:
            layer.check_experts(*layer.inputs(tokens, 2))


@every_format
def test_interleaved_rows_keep_their_scales(format, device):
    layer = Layer.random(format, 160, 160, 3, device, bias=torch.float32, interleaved=True)
    for tokens in PATHS:
        layer.check_experts(*layer.inputs(tokens, 2))


@pytest.mark.parametrize("tokens", PATHS)
def test_the_weight_on_the_input_scales_neither_bias(tokens, device):
    options = {"bias": torch.float32, "apply_router_weight_on_input": True}
    layer = Layer.random("nvfp4", 64, 48, 4, device, **options)
    layer.check_experts(*layer.inputs(tokens, 2))


@both_dtypes
@pytest.mark.parametrize(("h", "i"), [(256, 128), (200, 77), (1024, 320)])
def test_transposed_weights_give_the_bits_of_their_contiguous_copies(h, i, dtype, device):
    layer = Layer.random("transposed", h, i, 4, device, dtype)
    copies = [weight.contiguous() for weight in layer.weights]
    for tokens in PATHS:
        hidden, *choice = layer.inputs(tokens, 2)
        assert_same_bits(
            layer.experts(hidden, *choice), gmg.fused_experts(hidden, *copies, *choice)
        )


@pytest.mark.parametrize("tokens", PATHS)
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
def test_repeated_ids_count_each_time_and_stray_ones_not_at_all(tokens, id_dtype, device):
    layer, limits = (
        Layer.random("dense", 64, 48, 4, device, bias=torch.float32),
        torch.iinfo(id_dtype),
    )
    stray = [-1, 4, limits.min, limits.max, *([2**32 + 1] if id_dtype == torch.int64 else [])]
    for pool in ([2], stray, [0, 3, 3, *stray]):
        ids = torch.tensor(pool, dtype=id_dtype)[torch.randint(len(pool), (tokens, 12))]
        weights = (torch.rand(tokens, 12) + 0.1).masked_fill((ids < 0) | (ids > 3), torch.nan)
        layer.check_experts(layer.hidden(tokens), weights.to(device), ids.to(device))


@pytest.mark.parametrize("tokens", PATHS)
@pytest.mark.parametrize("map_dtype", [torch.int32, torch.int64], ids=str)
def test_an_expert_map_drops_ids_that_stray_before_or_after_it(tokens, map_dtype, device):
    expert_map = torch.tensor([-1, 2, 3, 0, 2, 2**30, 1, -7], dtype=map_dtype, device=device)
    layer = Layer.random("fp8", 64, 48, 3, device, bias=torch.bfloat16, expert_map=expert_map)
    hidden, weights, _ = layer.inputs(tokens, 8)
    layer.check_experts(hidden, weights.bfloat16(), torch.randint(-2, 10, (tokens, 8)).to(device))
    layer.check_moe(hidden, layer.router(8), gmg.Routing(5))


@pytest.mark.parametrize(
    "format", ["fp8", "fp8_channel", "fp8_tensor", ("fp8", "dense"), ("nvfp4", "fp8")], ids=str
)
def test_few_tokens_are_rounded_through_fp8_only_on_request(format, device):
    layer = Layer.random(format, 320, 200, 4, device, quantize_activations=True)
    for tokens in PATHS:
        inputs = layer.inputs(tokens, 3)
        rounded = layer.check_experts(*inputs, limit=0.04)
        kept = layer.experts(*inputs, quantize_activations=False)
        assert 0.01 < relative_error(rounded, kept) < 0.06
        assert_same_bits(layer.experts(*inputs, quantize_activations=None), kept)
        layer.check_moe(inputs[0], layer.router(), gmg.Routing(3), limit=0.04)


@pytest.mark.parametrize("leading", [(), (1, 1), (2, 3), (2, 0, 3)], ids=str)
def test_leading_dimensions_are_kept(leading, device):
    layer = Layer.random("dense", 64, 32, 4, device)
    hidden, router, routing = layer.hidden(*leading), layer.router(), gmg.Routing(2)
    whole = layer.check_moe(hidden, router, routing)
    assert_same_bits(layer.experts(hidden, *gmg.route(hidden, router, routing)), whole)


@pytest.mark.parametrize("tokens", PATHS)
@pytest.mark.parametrize(("i", "experts"), [(0, 3), (16, 0)])
def test_an_empty_shard_leaves_at_most_the_down_bias(tokens, i, experts, device):
    layer = Layer.random("dense", 32, i, experts, device, bias=torch.float32)
    ids = torch.randint(3, (tokens, 2)).to(device)
    layer.check_experts(layer.hidden(tokens), torch.rand(tokens, 2).to(device), ids)


@pytest.mark.parametrize("name", MODELS)
def test_fused_moe_gives_the_bits_of_route_and_fused_experts(name, device):
    model = MODELS[name]
    layer = Layer.random("nvfp4", 64, 32, model.experts, device, **model.options)
    router, routing = layer.router(), model.routing(device)
    for tokens in (1, 2, 16, 17, 130):
        hidden = layer.hidden(tokens)
        apart = layer.experts(hidden, *gmg.route(hidden, router, routing))
        assert_same_bits(layer.moe(hidden, router, routing), apart)


@every_format
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_nan_token_spoils_only_its_own_row(format, tokens, device):
    layer = Layer.random(format, 96, 96, 4, device, activation=gmg.SwiGLU(7))
    hidden, router, routing = layer.hidden(tokens), layer.router(), gmg.Routing(2)
    want = layer.moe(hidden, router, routing)
    hidden[1] = want[1] = torch.nan
    torch.testing.assert_close(
        layer.moe(hidden, router, routing), want, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("tokens", PATHS)
def test_an_idle_experts_nan_reaches_no_result(tokens, device):
    layer = Layer.random("dense", 72, 44, 3, device, bias=torch.float32)
    for tensor in (*layer.weights, layer.options["w13_bias"], layer.options["w2_bias"]):
        tensor[::2] = torch.nan
    ids = torch.tensor([[-1, 1]] * tokens, device=device)
    layer.check_experts(layer.hidden(tokens), torch.ones(tokens, 2, device=device), ids)


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_and_options(seed, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    formats, dtype = (draw.choice(FORMATS), draw.choice(FORMATS)), draw.choice(DTYPES)
    h, i = (draw.randrange(32, 300, k_step(format)) for format in formats)
    local, tokens = draw.choice([1, 2, 5, 12]), draw.choice([1, 1, 2, 7, 15, 23, 70])
    options = {
        "activation": draw.choice(ACTIVATIONS),
        "bias": draw.choice([None, dtype, torch.float32]),
        "apply_router_weight_on_input": draw.random() < 0.3,
        "quantize_activations": False,
    }
    options["interleaved"] = options["activation"] != "relu2" and draw.random() < 0.4
    experts = local
    if draw.random() < 0.4:
        experts = draw.randint(1, 70)
        options["expert_map"] = torch.randint(-1, local + 1, (experts,)).to(device)
    layer = Layer.random(formats, h, i, local, device, dtype, **options)
    top_k = draw.randint(1, min(experts, 10))
    layer.check_experts(*layer.inputs(tokens, top_k))
    routing = random_routing(experts, top_k, device, **draw.choice([{}, BIASED, {"scale": ...}]))
    layer.check_moe(layer.hidden(tokens), layer.router(experts), routing)
