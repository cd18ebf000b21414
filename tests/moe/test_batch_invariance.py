"""With `batch_invariant`, a token's bits depend on that token alone."""

import pytest
import torch
from block_cases import Block, fp8_rows
from checking import assert_same_bits
from routing_cases import BIASED, random_routing
from training_cases import OPTIONS, check_result, every_option, layer_of, with_strays
from weight_cases import FORMATS, both_dtypes, k_step

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime.forcing import forced_kernel

KINDS = [(format, False) for format in FORMATS]
KINDS += [(format, quantize) for format in ("fp8", "fp8_channel") for quantize in (True, None)]
KINDS += [("mxfp4", True), ("int4_long", True)]
every_kind = pytest.mark.parametrize(("format", "quantize"), KINDS)


def assert_invariant(call, *inputs):
    """Runs of the tokens have the bits that they have among all."""
    whole, total = call(*inputs), len(inputs[0])
    for count in (1, 2, 3, 8, 9, 17, 64, 130, 700, 3000):
        for first in (0, 5, total - count) if count + 5 < total else ():
            part = slice(first, first + count)
            assert_same_bits(call(*(each[part] for each in inputs)), whole[part])
    return whole


def many(device):
    return 32768 if device == "cuda" else 40


@every_kind
@both_dtypes
def test_alone_and_among_32768(format, quantize, dtype, device):
    h, i = (1280, 1024) if device == "cuda" else (160, 96)
    layer = layer_of(format, h, i, 12, device, dtype, quantize_activations=quantize)
    router, routing = layer.router(), random_routing(12, 3, device, **BIASED)
    assert_invariant(
        lambda x: layer.moe(x, router, routing, batch_invariant=True), layer.hidden(many(device))
    )


@every_option
@pytest.mark.parametrize("format", ["dense", "fp8", "nvfp4", "mxfp4"])
def test_with_every_option(option, format, device):
    h, i = (1152, 1024) if device == "cuda" else (64, 32)
    layer = layer_of(format, h, i, 5, device, **OPTIONS[option])
    inputs = with_strays(layer, min(many(device), 800), 3)
    whole = assert_invariant(lambda *given: layer.experts(*given, batch_invariant=True), *inputs)
    assert (whole - check_result(layer, *inputs)).norm() < 0.01 * whole.norm()


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_width_that_is_no_multiple_of_32(format, device):
    """Strips cannot K-permute such activations, so gate and up take another order of x."""
    layer = layer_of(format, 416, 48, 3, device)
    inputs = layer.inputs(min(many(device), 200), 2)
    whole = assert_invariant(lambda *given: layer.experts(*given, batch_invariant=True), *inputs)
    assert (whole - check_result(layer, *inputs)).norm() < 0.01 * whole.norm()


@every_kind
def test_sizes_that_prefill_cannot_take(format, quantize, device):
    h, i = (size + -size % k_step(format) for size in (1101, 172))
    layer = layer_of(format, h, i, 6, device, quantize_activations=quantize)
    router, hidden = layer.router(), layer.hidden(min(many(device), 1500))
    assert_invariant(lambda x: layer.moe(x, router, gmg.Routing(2), batch_invariant=True), hidden)


@pytest.mark.hopper
@both_dtypes
@pytest.mark.parametrize("format", ["dense", "fp8", "fp8_channel", "nvfp4", "mxfp4", "int4"])
@pytest.mark.parametrize("activation", ["silu", "gelu", gmg.SiTU(2, 3), "gelu_no_mul"], ids=str)
def test_strips_have_the_bits_of_the_wide_tiles(format, activation, dtype, device):
    layer = layer_of(format, 1408, 384, 4, device, dtype, activation=activation, bias=torch.float32)
    inputs = with_strays(layer, 50, 2)
    with forced_kernel("prefill"):
        want = check_result(layer, *inputs)
    with forced_kernel(f"gemm_strips_{format.partition('_')[0]}_{str(dtype)[6:]}"):
        assert_same_bits(layer.experts(*inputs), want)


@pytest.mark.parametrize("width", [256, 384])
@pytest.mark.parametrize(
    ("format", "quantize"), [("dense", False), ("nvfp4", False), ("fp8", True)]
)
def test_a_whole_block_has_the_same_bits_in_training(format, quantize, width, device):
    h = 1024 if device == "cuda" else 128
    block = Block.random(format, h, 256, 8, device, width=width, quantize_activations=quantize)
    hidden, router = block.layer.hidden(min(many(device), 4000)), block.layer.router().float()

    def call(x):
        return block.layer.moe(x, router, gmg.Routing(2), shared=block.shared, batch_invariant=True)

    whole = assert_invariant(call, hidden)
    for count in (1, len(hidden)):
        assert_same_bits(call(hidden[:count].clone().requires_grad_()), whole[:count])


@pytest.mark.parametrize(
    ("format", "quantize"), [("dense", False), ("nvfp4", False), ("fp8", None)]
)
def test_fp8_input_and_the_masked_layout(format, quantize, device):
    layer = layer_of(format, 1024, 128, 2, device, quantize_activations=quantize)
    layer.options["batch_invariant"] = True
    hidden, weights, ids = layer.inputs(min(many(device), 800), 1)
    data, scale, _ = fp8_rows(hidden)
    assert_invariant(
        lambda x, s, *choice: layer.experts(x, *choice, hidden_scale=s), data, scale, weights, ids
    )

    def masked(x, s):
        x, s, counts = x.expand(2, -1, -1), s.expand(2, -1, -1), ids.new_tensor([1, len(x)])
        return gmg.masked_experts(x, *layer.weights, counts, hidden_scale=s, **layer.options)[1]

    assert_invariant(masked, data, scale)


@both_dtypes
@pytest.mark.parametrize("fp32", [False, True])
@pytest.mark.parametrize(("h", "experts"), [(7168, 256), (2880, 129), (520, 8), (101, 20)])
def test_the_router(h, experts, fp32, dtype, device):
    hidden = torch.randn(many(device), h, device=device).to(dtype)
    weight = (torch.randn(experts, h, device=device) / h**0.5).to(torch.float32 if fp32 else dtype)
    routing = gmg.Routing(4, "sigmoid")
    logits = assert_invariant(
        lambda x: gmg.dsv3_router_gemm(x, weight, torch.float32, batch_invariant=True), hidden
    )
    weights = assert_invariant(
        lambda x: gmg.route(x, weight, routing, batch_invariant=True)[0], hidden
    )
    assert_same_bits(weights, gmg.select_experts(logits, routing)[0])


def test_the_module_takes_the_option(device):
    module = gmg.MoE(1024, 64, 8, gmg.Routing(2), batch_invariant=True, device=device).bfloat16()
    hidden = torch.randn(min(many(device), 800), 1024, device=device).bfloat16()
    whole = assert_invariant(module, hidden)
    assert_same_bits(
        assert_invariant(lambda x: module(x, return_router_logits=True)[0], hidden), whole
    )


def test_only_a_bool_is_taken():
    layer = layer_of("dense", 64, 32, 4, "cpu")
    with pytest.raises(ValueError, match=r"^batch_invariant: "):
        layer.experts(*layer.inputs(2, 2), batch_invariant="no")
    with pytest.raises(ValueError, match=r"^batch_invariant: "):
        gmg.MoE(64, 32, 4, gmg.Routing(2), batch_invariant="no")
