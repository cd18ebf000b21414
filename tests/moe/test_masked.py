"""The layer in a masked layout."""

import pytest
import torch
from block_cases import fp8_rows
from checking import (
    assert_same_bits,
    captured,
    dirty_allocator,
    misaligned,
    poisoned,
    poisoned_bytes,
    strided,
)
from exact_layer import assert_near, exact_experts
from training_cases import OPTIONS, in_float64, layer_of, limit_of, named
from weight_cases import both_dtypes, every_format, k_step

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime.forcing import forced_kernel

COUNTS = [3, 0, 170, 1, 200, 65]
every_input = pytest.mark.parametrize("input", ["16-bit", "blocks", "rows"])


def masked(layer, hidden, counts, **more):
    return gmg.masked_experts(hidden, *layer.weights, counts, **layer.options | more)


def check(layer, counts=COUNTS, rows=200, input="16-bit", size=1):
    """Other rows hold NaN, and scales lie as DeepEP leaves them."""
    experts, h, i = layer.w2.given.shape
    counts = torch.tensor(counts, device=layer.device)
    live = torch.arange(rows, device=layer.device) < counts[:, None]
    hidden = exact = (size * layer.hidden(experts, rows)).masked_fill(~live[..., None], torch.nan)
    more = {}
    if input != "16-bit":
        hidden, scale, exact = fp8_rows(hidden, input == "rows")
        scale = scale.masked_fill(~live[..., None], torch.nan).mT.contiguous().mT
        more = {"hidden_scale": scale, "out_dtype": layer.dtype}
    out, assert_out_guards = poisoned(hidden.shape, layer.dtype, layer.device)
    size = gmg.ops.masked_workspace_bytes(experts, rows, h, i)
    workspace, assert_workspace_guards = poisoned_bytes(size, layer.device)
    assert masked(layer, hidden, counts, out=out, workspace=workspace, **more) is out
    assert_out_guards(), assert_workspace_guards()
    assert out[~live].isnan().all()
    if live.any():
        ids = live.nonzero()[:, :1]
        given = named(layer, exact[live], torch.ones_like(ids).float(), ids)
        assert_near(out[live], exact_experts(**in_float64(layer, given))[0], limit_of(layer))
    dirty_allocator(layer.device)
    assert_same_bits(
        masked(layer, hidden, counts.int(), **more), out.masked_fill(~live[..., None], 0)
    )


@every_format
@both_dtypes
@every_input
def test_every_format(format, dtype, input, device):
    check(layer_of(format, 288, 160, 6, device, dtype), input=input)


@pytest.mark.parametrize("format", ["fp8", "fp8_channel", "fp8_tensor", ("fp8", "nvfp4")], ids=str)
@pytest.mark.parametrize("quantize", [True, None])
@every_input
def test_fp8_activations(format, quantize, input, device):
    for h, i in ((512, 256), (288, 160)):
        check(layer_of(format, h, i, 6, device, quantize_activations=quantize), input=input)


@pytest.mark.parametrize("option", ["gpt_oss", "clamped", "relu2"])
@pytest.mark.parametrize(
    ("format", "quantize"), [("dense", False), ("mxfp4", False), ("fp8", True)]
)
def test_options(option, format, quantize, device):
    check(layer_of(format, 256, 256, 6, device, quantize_activations=quantize, **OPTIONS[option]))


@every_format
@every_input
def test_sizes_that_prefill_cannot_take(format, input, device):
    h, i = (size + -size % k_step(format) for size in (77, 44))
    layer = layer_of(format, h, i, 6, device, quantize_activations="fp8" in format)
    check(layer, input=input)
    with forced_kernel("decode"):
        check(layer, input=input)


@pytest.mark.parametrize(
    ("format", "quantize"), [("dense", False), ("nvfp4", False), ("fp8", True)]
)
def test_any_counts_and_any_room(format, quantize, device):
    layer = layer_of(format, 256, 128, 3, device, quantize_activations=quantize)
    check(layer, [-5, 2**31 - 1, 4], 7)
    check(layer, [0, 0, 0], 40)
    check(layer, [1, 1, 0], 1)
    check(layer, [1, 1, 0], 0)
    check(layer, [24, 1500, 700], 2048)


@pytest.mark.parametrize(("experts", "h", "i"), [(0, 64, 32), (2, 0, 32), (2, 64, 0), (70, 64, 32)])
def test_empty_and_many_experts(experts, h, i, device):
    layer = layer_of("dense", h, i, experts, device)
    hidden, counts = layer.hidden(experts, 5), torch.arange(experts, device=device) % 7
    got = masked(layer, hidden, counts)
    assert got.shape == hidden.shape and (i > 0 or not got.any())
    if got.numel():
        check(layer, counts.tolist(), 5)


@every_input
def test_fp16_activations_may_overflow(input, device):
    layer = layer_of("dense", 64, 32, 6, device, torch.float16)
    layer.w2.given.div_(256)
    check(layer, [3, 0, 9, 1, 12, 5], 12, input, size=512)


def test_any_view_gives_the_result_of_its_copy_and_keeps_the_other_rows(device):
    layer = layer_of("dense", 64, 32, 3, device)
    hidden, counts = layer.hidden(3, 9), torch.tensor([2, 0, 9], device=device)
    want = masked(layer, hidden, counts, out=torch.full_like(hidden, 7))
    for view in (strided, misaligned):
        out = view(torch.full_like(hidden, 7))
        assert_same_bits(masked(layer, view(hidden), view(counts), out=out), want)


def test_it_compiles_and_has_no_gradient(device):
    layer = layer_of("dense", 64, 32, 3, device)
    hidden, counts = layer.hidden(3, 9), torch.tensor([2, 0, 9], device=device)
    compiled = torch.compile(
        lambda x: masked(layer, x, counts), fullgraph=True, backend="aot_eager"
    )
    assert_same_bits(compiled(hidden), masked(layer, hidden, counts))
    with pytest.raises(NotImplementedError, match="no gradients"):
        masked(layer, hidden.requires_grad_(), counts).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "quantize"), [("dense", False), ("nvfp4", False), ("fp8", True)]
)
def test_graph_replays_follow_new_counts(format, quantize):
    layer = layer_of(format, 256, 128, 8, "cuda", quantize_activations=quantize)
    hidden, counts = layer.hidden(8, 300), torch.zeros(8, dtype=torch.int32, device="cuda")

    def twice():
        return masked(layer, masked(layer, hidden, counts), counts)

    graph, result = captured(twice)
    for most in (5, 400, 1, 60):
        hidden.normal_(), counts.random_(most)
        graph.replay()
        assert_same_bits(result, twice())


def test_bad_arguments_are_named(device):
    layer = layer_of("dense", 64, 32, 3, device)
    hidden, counts = layer.hidden(3, 9), torch.tensor([2, 0, 9], device=device)
    for name, x, given, options in [
        ("hidden", hidden[0], counts, {}),
        ("hidden", hidden[:2], counts, {}),
        ("expert_counts", hidden, counts[:2], {}),
        ("expert_counts", hidden, counts.float(), {}),
        ("expert_counts", hidden, None, {}),
        ("hidden_scale", hidden.to(torch.float8_e4m3fn), counts, {}),
        ("quantize_activations", hidden, counts, {"quantize_activations": True}),
        ("out", hidden, counts, {"out": hidden}),
        ("workspace", hidden, counts, {"workspace": hidden.new_empty(16, dtype=torch.uint8)}),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: "):
            masked(layer, x, given, **options)
