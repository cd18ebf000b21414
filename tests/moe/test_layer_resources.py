"""What the layer may use: scratch memory, allocations and launches."""

import random

import pytest
import torch
from checking import assert_same_bits
from layer_cases import Layer
from routing_cases import MODELS
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.profiler import DeviceType, ProfilerActivity, profile
from weight_cases import E4M3, every_format

import grouped_moe_gemm as gmg


def test_the_promised_workspace_passes_the_check_at_any_size():
    draw = random.Random(0)
    for _ in range(400):
        tokens, h, i = (draw.choice([0, 1, 2, 3, 33, draw.randint(1, 700)]) for _ in range(3))
        experts = draw.choice([1, 3, 33, 4096])
        top_k = draw.randint(1, min(experts, 32))
        hidden = torch.empty(draw.choice([tokens, tokens // 2]), h, dtype=torch.bfloat16)
        w13, w2 = (
            (torch.empty(1, *shape, dtype=E4M3), None, torch.ones(1, 1))
            for shape in [(2 * i, h), (h, i)]
        )
        size = gmg.ops.moe_workspace_bytes(tokens, top_k, h, i, experts)
        checked = torch.ops.grouped_moe_gemm._check_fused_moe_out(
            hidden, hidden.new_empty(experts, h), *w13, *w2, *gmg.Routing(top_k).raw_arguments,
            0, torch.inf, 1.0, 0.0, None, None, False, False,
            torch.empty(experts, dtype=torch.int32), True,
            torch.empty(size, dtype=torch.uint8), torch.empty_like(hidden),
        )  # fmt: skip
        assert checked is None


@pytest.mark.parametrize("tokens", [1, 200, 256])
@pytest.mark.parametrize(("h", "i"), [(2048, 2048), (2048, 6144), (1024, 14336), (16384, 65536)])
def test_the_promised_workspace_holds_the_parts_of_wide_experts(tokens, h, i):
    layer = Layer.random("nvfp4", h, i, 2, "meta")
    hidden = torch.empty(tokens, h, dtype=torch.bfloat16, device="meta")
    weights, ids = hidden.new_empty(tokens, 2), hidden.new_empty(tokens, 2, dtype=torch.int32)
    workspace = hidden.new_empty(layer.workspace_bytes(tokens, 2), dtype=torch.uint8)
    given = gmg.fused_experts, hidden, *layer.weights, weights, ids
    assert gmg.explain(*given, workspace=workspace).launches == gmg.explain(*given).launches


@pytest.mark.parametrize(("tokens", "top_k"), [(63, 6), (1024, 32)])
def test_the_promised_workspace_holds_the_most_padding_and_rounded_rows(tokens, top_k, device):
    options = {"quantize_activations": True, "interleaved": True}
    layer = Layer.random("fp8_tensor", 245, 63, 32, device, **options)
    given = layer.inputs(tokens, top_k)
    workspace = given[0].new_empty(layer.workspace_bytes(tokens, top_k), dtype=torch.uint8)
    assert_same_bits(layer.experts(*given, workspace=workspace), layer.experts(*given))


@pytest.mark.parametrize("name", MODELS)
def test_scratch_memory_is_a_small_multiple_of_the_slots_activations(name):
    m = MODELS[name]
    for tokens in (1, 64, 10**6):
        size = gmg.ops.moe_workspace_bytes(tokens, m.top_k, m.hidden, m.intermediate, m.experts)
        assert size <= 6 * min(tokens, 32768) * m.top_k * (m.intermediate + m.hidden) + 65536


@pytest.mark.parametrize("name", MODELS)
def test_scratch_memory_grows_with_the_tokens_up_to_a_cap(name):
    m = MODELS[name]
    sizes = [
        gmg.ops.moe_workspace_bytes(tokens, m.top_k, m.hidden, m.intermediate, m.experts)
        for tokens in (0, 1, 1024, 1025, 8192, 16384, 32768, 81920, 10**6)
    ]
    assert sizes == sorted(sizes) and sizes[-3] == sizes[-1]
    assert sizes[6] - sizes[5] == 2 * (sizes[5] - sizes[4])


def test_symbolic_sizes_give_the_same_bytes_without_a_guard():
    shapes = ShapeEnv()
    for tokens in (3, 1100, 50000):
        sizes = tokens, 8, 2048, 512, 256
        symbols = [shapes.create_unbacked_symint() for _ in sizes]
        formula = gmg.ops.moe_workspace_bytes(*symbols).node.expr
        values = {symbol.node.expr: size for symbol, size in zip(symbols, sizes, strict=True)}
        assert formula.subs(values) == gmg.ops.moe_workspace_bytes(*sizes)


def test_one_workspace_serves_calls_of_any_smaller_size_in_turn(device):
    layer = Layer.random("nvfp4", 96, 48, 6, device)
    router, routing = layer.router(), gmg.Routing(3)
    workspace = torch.empty(layer.workspace_bytes(40, 3, 6), dtype=torch.uint8, device=device)
    for tokens in (1, 40, 1, 1, 9, 17, 1):
        given = layer.hidden(tokens), router, routing
        assert_same_bits(layer.moe(*given, workspace=workspace), layer.moe(*given))


@every_format
def test_the_raw_ops_take_the_weights_as_they_are(format, device):
    """They refuse any layout that they cannot read, so the wrappers copy no weights."""
    layer = Layer.random(format, 96, 64, 4, device)
    hidden, weights, ids = layer.inputs(3, 2)
    w13, w2 = ((w, None, None) if torch.is_tensor(w) else w.raw_arguments for w in layer.weights)
    out, workspace = torch.empty_like(hidden), hidden.new_empty(1 << 16, dtype=torch.uint8)
    options = 0, torch.inf, 1.0, 0.0, None, None, False, False, None, False, workspace, out
    assert gmg.ops.fused_experts_out(hidden, *w13, *w2, weights, ids, *options) is None
    assert_same_bits(out, layer.experts(hidden, weights, ids))


@pytest.mark.gpu
@every_format
def test_with_its_buffers_given_a_call_allocates_nothing(format):
    layer = Layer.random(format, 96, 64, 4, "cuda")
    router, routing, counts = layer.router(), gmg.Routing(2), torch.ones(4, device="cuda").int()
    for tokens in (1, 20):
        hidden, weights, ids = layer.inputs(tokens, 2)
        workspace = hidden.new_empty(layer.workspace_bytes(tokens, 2, 4), dtype=torch.uint8)
        out, wide, logits = (hidden.new_empty(tokens, n) for n in (96, 128, 4))
        logits = logits.float()
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        gmg.route(hidden, router, routing, out=(weights, ids), logits_out=logits)
        gmg.moe_group_gemm(hidden, layer.w13.given, counts, out=wide)
        layer.experts(hidden, weights, ids, out=out, workspace=workspace)
        layer.moe(hidden, router, routing, out=out, workspace=workspace)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def launches(call):
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type == DeviceType.CUDA]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_one_token_takes_at_most_three_launches():
    for format, name in [
        ("nvfp4", "qwen3.5"), ("fp8", "deepseek-v3"), ("mxfp4", "gpt-oss"), ("dense", "llama-4"),
        ("transposed", "nemotron-3"),
    ]:  # fmt: skip
        model = MODELS[name]
        layer = Layer.random(format, 512, 128, model.experts, "cuda", **model.options)
        given = layer.hidden(1), layer.router(), model.routing("cuda")
        names = launches(lambda layer=layer, given=given: layer.moe(*given))
        assert 1 <= len(names) <= 3, names
