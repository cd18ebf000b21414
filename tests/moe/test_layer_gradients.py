"""`fused_experts`'s gradients, against a per-expert loop in float64."""

import random
from contextlib import nullcontext
from itertools import product

import pytest
import torch
from checking import assert_same_bits, misaligned, strided
from exact_layer import assert_near, exact_experts
from layer_cases import through_fp8
from training_cases import (
    DIFFERENTIABLE,
    GRADIENT_LIMIT,
    OPTIONS,
    check_gradients,
    every_option,
    gradients_of,
    guarded_step,
    in_float64,
    layer_of,
    named,
    trained,
    with_counts,
    with_strays,
)
from weight_cases import (
    DTYPES,
    FORMATS,
    WeightCase,
    both_dtypes,
    every_format,
    k_step,
    random_weight,
)

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel


@pytest.fixture(
    params=[
        "cpu",
        *(pytest.param(k, marks=pytest.mark.gpu) for k in ("gathered_rows", "copied_rows")),
    ]
)
def each_way(request):
    """The device, and on the GPU each way in which backward reads x and dy."""
    with nullcontext() if request.param == "cpu" else forced_kernel(request.param):
        yield "cpu" if request.param == "cpu" else "cuda"


@pytest.mark.parametrize("format", ["dense", "transposed"])
@both_dtypes
@every_option
def test_tensor_weights_with_every_option(format, dtype, option, each_way):
    layer = layer_of(format, 288, 160, 5, each_way, dtype, **OPTIONS[option])
    for tokens in (30, 500) if each_way == "cuda" else (30,):
        check_gradients(layer, *with_strays(layer, tokens, 3))


@pytest.mark.parametrize("format", FORMATS[2:])
@both_dtypes
@every_option
def test_gradients_pass_through_frozen_quantised_weights(format, dtype, option, device):
    layer = layer_of(format, 288, 160, 5, device, dtype, **OPTIONS[option])
    for tokens in (30, 300) if device == "cuda" else (30,):
        check_gradients(layer, *with_strays(layer, tokens, 3))


@pytest.mark.parametrize(
    "formats",
    [("dense", "nvfp4"), ("mxfp4", "transposed"), ("fp8", "dense"), ("transposed", "dense")],
    ids="_then_".join,
)
def test_a_tensor_weight_trains_beside_one_of_another_format(formats, each_way):
    layer = layer_of(formats, 160, 96, 4, each_way, bias=torch.float32)
    check_gradients(layer, *with_strays(layer, 200, 2))


@pytest.mark.parametrize("format", ["fp8", "fp8_channel", "fp8_tensor", ("fp8", "dense")], ids=str)
@pytest.mark.parametrize("quantize", [True, None])
def test_gradients_pass_straight_through_fp8_activations(format, quantize, device):
    for option in ("plain", "on_input"):
        layer = layer_of(
            format, 272, 128, 3, device, quantize_activations=quantize, **OPTIONS[option]
        )
        for tokens in (20, 400):
            check_gradients(layer, *with_strays(layer, tokens, 2))


@pytest.mark.parametrize("format", ["fp8", "fp8_channel"])
@pytest.mark.parametrize("tokens", [5, 400])
def test_the_saved_preactivation_is_that_of_the_rounded_input(format, tokens, device):
    layer = layer_of(format, 256, 128, 3, device, quantize_activations=True)
    given = named(layer, *layer.inputs(tokens, 2))
    _, saved, _ = guarded_step(given, layer.hidden(tokens), ["hidden"])
    rounded = through_fp8(given["hidden"].cpu(), layer.w13.given).to(device)
    _, products = exact_experts(**in_float64(layer, given) | {"hidden": rounded})
    assert_near(saved, products, 0.012)  # rounding x moves it by about 0.027


@pytest.mark.parametrize(
    ("h", "i", "experts", "tokens"),
    [(37, 24, 20, 70), (16, 144, 4096, 320)],
    ids=["padded rows", "many counters"],
)
def test_the_forward_workspace_holds_what_fp8_activations_take(h, i, experts, tokens, device):
    layer = layer_of("fp8_channel", h, i, experts, device, quantize_activations=True)
    given = named(layer, *layer.inputs(tokens, 8))
    out, _, _ = guarded_step(given, layer.hidden(tokens), ["hidden"])
    assert_same_bits(out, gmg.fused_experts(**given))


@pytest.mark.parametrize("format", ["fp8", "fp8_tensor", "nvfp4"])
def test_concatenated_halves_keep_their_own_scales(format, device):
    gate, up = (random_weight(format, 3, 160, 288, device) for _ in range(2))

    def rows(expert, part):
        return torch.cat([half.rows(expert, slice(None)) for half in (gate, up)])[part]

    layer = layer_of(format, 288, 160, 3, device)
    layer.w13 = WeightCase(gmg.concat_gate_up(gate.given, up.given), rows, gate.home)
    check_gradients(layer, *layer.inputs(150, 2))


@pytest.mark.parametrize("format", ["dense", "transposed", "fp8", "nvfp4"])
@pytest.mark.parametrize(
    ("h", "i"),
    [(8, 8), (72, 96), (160, 352), (256, 128), (264, 136), (2880, 72), (96, 2880), (100, 36),
     (77, 51)],
)  # fmt: skip
def test_edges_of_h_and_i(format, h, i, device):
    """The kernels gather only rows of whole 16 bytes."""
    h, i = (size + -size % k_step(format) for size in (h, i))
    ways = ["copied_rows"] + ["gathered_rows"] * (device == "cuda" and (h | i) % 8 == 0)
    # Without a bias, Hopper differentiates in a GEMM's epilogue.
    for way, bias in product(ways, (torch.float32, None)):
        layer = layer_of(format, h, i, 3, device, bias=bias)
        with forced_kernel(way):
            check_gradients(layer, *with_strays(layer, 180 if device == "cuda" else 24, 2))


@pytest.mark.parametrize("format", ["dense", "transposed"])
def test_edges_of_an_experts_rows(format, each_way):
    around = [edge + step for edge in (16, 64, 128, 160, 320) for step in (-1, 0, 1)]
    for counts in ([0, *around, 0, 7, 0], [*around, *[0, 5, 9] * 12], [0, 0, 4200], [9, 0, 33]):
        layer = layer_of(format, 136, 72, len(counts), each_way)
        check_gradients(layer, *with_counts(layer, counts))


@every_format
@pytest.mark.parametrize("tokens", [0, 1, 2, 17, 65])
def test_no_number_of_tokens_is_a_cliff(format, tokens, device):
    layer = layer_of(format, 96, 64, 6, device, bias=torch.float32)
    check_gradients(layer, *layer.inputs(tokens, 5))


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("expert", [2, -1])
def test_one_expert_or_none_may_take_every_slot(tokens, expert, each_way):
    layer = layer_of("dense", 64, 48, 4, each_way, bias="16-bit")
    hidden, weights, ids = layer.inputs(tokens, 4)
    check_gradients(layer, hidden, weights.bfloat16(), torch.full_like(ids, expert).long())


@pytest.mark.parametrize(("i", "experts"), [(0, 3), (16, 0)])
def test_an_empty_shard_has_gradients_only_through_the_down_bias(i, experts, device):
    layer = layer_of("dense", 32, i, experts, device, bias=torch.float32)
    weights, ids = torch.rand(70, 2).to(device), torch.randint(3, (70, 2)).to(device)
    dy = layer.hidden(70)
    _, got = gradients_of(named(layer, layer.hidden(70), weights, ids), dy)
    bias = layer.options["w2_bias"]
    want = (bias[ids] * dy[:, None]).sum(-1) if experts else torch.zeros_like(weights)
    torch.testing.assert_close(got["topk_weights"], want, rtol=1e-3, atol=1e-3)
    assert (got["hidden"] == 0).all()


def test_4096_experts_and_top_32(device):
    layer = layer_of("dense", 32, 32, 4096, device)
    hidden, weights, _ = layer.inputs(300 if device == "cuda" else 20, 32)
    busy = torch.cat([torch.arange(0, 4096, 64 if device == "cpu" else 8), torch.tensor([4095])])
    check_gradients(
        layer, hidden, weights, busy[torch.randint(len(busy), weights.shape)].to(device)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["gathered_rows", "copied_rows", "decode"])
def test_a_block_that_takes_many_tiles_gets_each_right(kernel):
    layer = layer_of("dense", 1056, 640, 24, "cuda")
    with forced_kernel(kernel):
        check_gradients(layer, *with_strays(layer, 2100, 4))


@pytest.mark.parametrize(
    "kernel", [k for k in _C.gemm_kernels() if "gather_k" in k.name], ids=lambda kernel: kernel.name
)
def test_each_kernel_for_weight_gradients(kernel, device):
    layer = layer_of("dense", 264, 136, 4, device, getattr(torch, kernel.dtype))
    given = named(layer, *with_counts(layer, [63, 0, 1, 130]))
    dy, exact = layer.hidden(194), in_float64(layer, given)
    leaves, exact_leaves = trained(given, ["w13", "w2"]), trained(exact, ["w13", "w2"])
    out = gmg.fused_experts(**given | leaves)
    with forced_kernel(kernel.name), torch.autograd.set_multithreading_enabled(False):
        out.backward(dy)
    exact_experts(**exact | exact_leaves)[0].backward(dy.double())
    for name, leaf in leaves.items():
        assert_near(leaf.grad, exact_leaves[name].grad, GRADIENT_LIMIT, name)


@pytest.mark.gpu
def test_quantised_experts_that_are_expanded_in_turns():
    """Their 16-bit values would take 640 MiB."""
    layer = layer_of("nvfp4", 4096, 2048, 20, "cuda")
    inputs = with_strays(layer, 300, 3)
    check_gradients(layer, *inputs)
    with forced_kernel("expanded"):
        check_gradients(layer, *inputs)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("option", ["gelu_mapped", "on_input"])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_each_gradient_may_be_the_only_one(name, option, each_way):
    layer = layer_of("dense", 72, 48, 4, each_way, **OPTIONS[option])
    assert list(check_gradients(layer, *with_strays(layer, 120, 3), names=[name])) == [name]


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0, 3)], ids=str)
def test_leading_dimensions_are_kept(leading, device):
    layer = layer_of("dense", 64, 32, 4, device)
    hidden, weights, ids = flat = layer.inputs(torch.Size(leading).numel(), 2)
    dy = torch.randn_like(hidden)
    *shaped, shaped_dy = (t.view(*leading, t.shape[-1]) for t in (hidden, weights, ids, dy))
    _, want = gradients_of(named(layer, *flat), dy)
    _, got = gradients_of(named(layer, *shaped), shaped_dy)
    assert got["hidden"].shape == shaped_dy.shape
    for name in want:
        assert_same_bits(got[name].view(want[name].shape), want[name])


@pytest.mark.parametrize("view", [misaligned, strided, lambda t: t[:1].expand(t.shape)])
def test_any_view_gives_the_gradients_of_its_contiguous_copy(view, device):
    layer = layer_of("dense", 64, 32, 4, device, bias=torch.float32)
    given = named(layer, *layer.inputs(20, 2))
    names = *DIFFERENTIABLE, "topk_ids"
    views, dy = {name: view(given[name]) for name in names}, view(layer.hidden(20))
    copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in views.items()}
    _, got = gradients_of(given | views, dy)
    _, want = gradients_of(given | copies, dy.clone(memory_format=torch.contiguous_format))
    for name in want:
        assert_same_bits(got[name], want[name])


@pytest.mark.parametrize("format", ["dense", "transposed"])
def test_a_weights_gradient_has_its_layout(format, device):
    layer = layer_of(format, 64, 48, 3, device)
    given = named(layer, *layer.inputs(10, 2))
    _, got = gradients_of(given, layer.hidden(10))
    assert all(got[name].stride() == given[name].stride() for name in ("w13", "w2"))


@pytest.mark.parametrize("spoilt", ["hidden", "dy"])
@pytest.mark.parametrize("tokens", [20, 300])
def test_a_nan_token_spoils_only_its_row_and_its_experts(spoilt, tokens, each_way):
    """Its experts lie between others, whose rows share tiles with its own."""
    layer = layer_of("dense", 136, 72, 5, each_way, bias=torch.float32)
    (hidden, weights, ids), dy = layer.inputs(tokens, 2), layer.hidden(tokens)
    ends = [0, tokens - 1]
    ids[ends] = torch.tensor([1, 3], dtype=ids.dtype, device=each_way)
    given = named(layer, hidden, weights, ids)
    _, want = gradients_of(given, dy)
    {"hidden": hidden, "dy": dy}[spoilt][ends] = torch.nan
    _, got = gradients_of(given, dy)
    for name in want:
        sound = slice(1, -1) if name in ("hidden", "topk_weights") else slice(0, None, 2)
        assert_same_bits(got[name][sound], want[name][sound])
    assert got["hidden"][ends].isnan().all() and got["w13"][1::2].isnan().all()


@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_repeated_steps_give_the_same_bits(format, each_way):
    tokens, steps = (1500, 30) if each_way == "cuda" else (40, 2)
    layer = layer_of(format, 512, 256, 8, each_way, bias=torch.float32)
    given, dy = named(layer, *layer.inputs(tokens, 4)), layer.hidden(tokens)
    _, first = gradients_of(given, dy)
    later = (gradients_of(given, dy)[1] for _ in range(steps))
    assert sum((step[name] != first[name]).sum() for step in later for name in first) == 0


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_and_options(seed, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    formats = tuple(draw.choice([*FORMATS, *FORMATS[:2] * 3]) for _ in range(2))
    h, i = (draw.randrange(32, 300, max(k_step(f), draw.choice([1, 8, 16]))) for f in formats)
    options, local = OPTIONS[draw.choice(list(OPTIONS))], draw.choice([2, 5, 12])
    layer = layer_of(formats, h, i, local, device, draw.choice(DTYPES), **options)
    inputs = with_strays(layer, draw.choice([15, 40, 70, 260]), draw.randint(2, min(local, 6)))
    names = ["hidden", *(name for name in DIFFERENTIABLE[1:] if draw.random() < 0.7)]
    check_gradients(layer, *inputs, names=names)
