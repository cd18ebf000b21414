"""The shared expert, where it joins the routed ones and where it runs apart."""

import io

import pytest
import torch
from block_cases import Block
from checking import assert_same_bits, captured, misaligned, poisoned_bytes, strided
from exact_layer import assert_near, exact_experts, exact_weights
from training_cases import GRADIENT_LIMIT, OPTIONS, every_option, with_strays
from weight_cases import FORMATS, both_dtypes, every_format

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel


def sizes(device):
    """Each takes its own kernels on the GPU."""
    return (0, 1, 2, 8, 9, 17, 40, 700) if device == "cuda" else (0, 1, 40)


def joins(block, tokens):
    layer = block.layer
    given = layer.hidden(tokens), layer.router(), *layer.weights, gmg.Routing(2)
    plan = gmg.explain(gmg.fused_moe, *given, shared=block.shared, **layer.options)
    return "joins" in plan.problem


@every_format
@both_dtypes
def test_one_like_the_routed_experts(format, dtype, device):
    for h, i, gate in ((512, 256, dtype), (288, 160, torch.float32), (256, 128, None)):
        block = Block.random(format, h, i, 32, device, dtype, gate=gate)
        for tokens in sizes(device):
            block.check_moe(block.layer.hidden(tokens), block.layer.router(), gmg.Routing(8))


@every_format
@pytest.mark.parametrize("shared_format", FORMATS)
def test_one_of_another_width_and_any_format(format, shared_format, device):
    block = Block.random(format, 160, 64, 12, device, shared_format=shared_format, width=224)
    for tokens in sizes(device):
        block.check_experts(*with_strays(block.layer, tokens, 3))


@every_option
@pytest.mark.parametrize("format", ["dense", "fp8", "nvfp4"])
def test_options_reach_it_only_as_the_activation(option, format, device):
    options = OPTIONS[option]
    for kept in (options, {name: options[name] for name in options.keys() - {"bias"}}):
        block = Block.random(format, 256, 128, 7, device, **kept)
        for tokens in sizes(device):
            block.check_experts(*with_strays(block.layer, tokens, 3))


@pytest.mark.parametrize("quantize", [True, None])
@pytest.mark.parametrize("format", ["fp8", "fp8_channel", "fp8_tensor"])
@pytest.mark.parametrize("shared_format", [None, "dense"])
def test_fp8_activations(format, shared_format, quantize, device):
    block = Block.random(
        format, 384, 256, 5, device, shared_format=shared_format, quantize_activations=quantize
    )
    for tokens in sizes(device):
        block.check_experts(*with_strays(block.layer, tokens, 2))


@pytest.mark.parametrize(("h", "i", "width"), [(77, 20, 13), (64, 32, 0), (64, 0, 32), (8, 8, 8)])
def test_odd_and_empty_sizes(h, i, width, device):
    block = Block.random("dense", h, i, 3, device, width=width)
    for tokens in sizes(device):
        block.check_experts(*with_strays(block.layer, tokens, 2))


@pytest.mark.parametrize("top_k", [1, 31, 32])
@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_any_number_of_routed_slots(top_k, format, device):
    block = Block.random(format, 64, 32, 40, device)
    for tokens in sizes(device):
        block.check_moe(
            block.layer.hidden(tokens), block.layer.router(), gmg.Routing(top_k, scale=2.5)
        )


def test_a_token_with_no_routed_slot_still_visits_it(device):
    block = Block.random("fp8", 256, 128, 4, device)
    for tokens in sizes(device):
        hidden, weights, ids = block.layer.inputs(tokens, 2)
        block.check_experts(hidden, weights, torch.full_like(ids, -1))


@pytest.mark.parametrize("kernel", _C.skinny_kernels() + _C.single_kernels(), ids=lambda k: k.name)
@pytest.mark.gpu
def test_each_decode_kernel(kernel):
    format = next(f for f in FORMATS if f"_{f}_" in kernel.name)
    dtype = torch.bfloat16 if "bfloat16" in kernel.name else torch.float16
    for h, i in ((512, 256), (352, 96)):
        block = Block.random(format, h, i, 24, "cuda", dtype)
        for tokens in (1, 3, 8) if "single" in kernel.name else (1, 3, 8, 12, 70):
            with forced_kernel(kernel.name):
                block.check_experts(*with_strays(block.layer, tokens, 8))


@pytest.mark.hopper
def test_it_joins_the_routed_experts_where_it_is_like_them():
    for tokens in (1, 8, 64, 4096):
        assert joins(Block.random("nvfp4", 256, 128, 16, "cpu"), tokens)
        assert not joins(Block.random("nvfp4", 256, 128, 16, "cpu", width=256), tokens)
        assert not joins(Block.random("nvfp4", 256, 128, 16, "cpu", shared_format="dense"), tokens)


@pytest.mark.hopper
@pytest.mark.parametrize("format", ["mxfp4", "int4_long"])
@pytest.mark.parametrize(("tokens", "in_fp8"), [(96, 0), (600, 2)])
def test_one_that_runs_apart_takes_fp8_only_with_the_routed_experts(format, tokens, in_fp8):
    block = Block.random(format, 256, 128, 16, "cpu", bias=torch.float32, quantize_activations=True)
    layer = block.layer
    given = layer.hidden(tokens), layer.router(), *layer.weights, gmg.Routing(2)
    plan = gmg.explain(gmg.fused_moe, *given, shared=block.shared, **layer.options)
    assert sum("4_float8" in launch.kernel for launch in plan.launches) == in_fp8


@pytest.mark.parametrize("width", [128, 64])
def test_chunks_have_the_bits_of_one_call(width, device):
    block = Block.random("nvfp4", 160, 128, 6, device, width=width)
    given = block.layer.hidden(3001), block.layer.router(), gmg.Routing(3)
    size = gmg.ops.moe_workspace_bytes(400, 3, 160, 128, 6, width)
    workspace, assert_guards_intact = poisoned_bytes(size, device)
    got = block.layer.moe(*given, shared=block.shared, workspace=workspace)
    assert_same_bits(got, block.check_moe(*given))
    assert_guards_intact()


@pytest.mark.parametrize("width", [64, 32])
def test_a_nan_token_spoils_only_its_own_row(width, device):
    block = Block.random("fp8", 128, 64, 8, device, width=width)
    for tokens in (3, 30, 300):
        hidden, weights, ids = block.layer.inputs(tokens, 2)
        want = block.layer.experts(hidden, weights, ids, shared=block.shared)
        hidden[1] = want[1] = torch.nan
        got = block.layer.experts(hidden, weights, ids, shared=block.shared)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [64, 32])
@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_fp16_terms_may_overflow_where_their_sum_does_not(tokens, width, device):
    """The shared expert is a routed one's negative, a little smaller."""
    block = Block.random("dense", 64, 64, 2, device, torch.float16, width=width, gate=None)
    layer, alone = block.layer, block.alone
    layer.w2.given[0, :, width:] = 0
    alone.w13.given[0] = layer.w13.given[0].view(2, 64, 64)[:, :width].flatten(0, 1)
    alone.w2.given[0] = -0.9375 * layer.w2.given[0, :, :width]
    hidden, weights = 8 * layer.hidden(tokens), torch.ones(tokens, 1, device=device)
    ids = torch.zeros_like(weights).int()
    factor = 2 ** int((40000 / block.exact(hidden, weights, ids).abs().max()).log2())
    layer.w2.given.mul_(factor), alone.w2.given.mul_(factor)
    want = block.exact(hidden, weights, ids)
    assert block.exact_shared(hidden.double()).abs().max() > 65504 > want.abs().max()
    assert_near(layer.experts(hidden, weights, ids, shared=block.shared), want, 0.03)


@both_dtypes
@pytest.mark.parametrize("tokens", [0, 6, 200])
@pytest.mark.parametrize(("format", "width"), [("dense", 64), ("transposed", 40), ("nvfp4", 96)])
@pytest.mark.parametrize("gate", [None, "16-bit", torch.float32], ids=str)
def test_gradients_reach_its_weights_its_gate_and_the_rest(
    dtype, tokens, format, width, gate, device
):
    gate = dtype if gate == "16-bit" else gate
    block = Block.random(
        "dense", 96, 64, 5, device, dtype, shared_format=format, width=width, gate=gate
    )
    layer, routing = block.layer, gmg.Routing(2)
    given = {"hidden": layer.hidden(tokens), "router": layer.router(), "gate": block.gate}
    given |= dict(
        zip(("w13", "w2", "s13", "s2"), (*layer.weights, *block.alone.weights), strict=True)
    )
    ours = {n: t.detach().requires_grad_() for n, t in given.items() if torch.is_tensor(t)}
    exact = {n: t.detach().double().requires_grad_() for n, t in ours.items()}
    g, dy = given | ours, layer.hidden(tokens)
    shared = gmg.SharedExpert(g["s13"], g["s2"], g["gate"])
    out = gmg.fused_moe(g["hidden"], g["router"], g["w13"], g["w2"], routing, shared=shared)

    x, ids = exact["hidden"], gmg.route(given["hidden"], given["router"], routing)[1]
    weights = exact_weights(x @ exact["router"].T, ids, routing)
    want = exact_experts(x, exact["w13"], exact["w2"], weights, ids)[0]
    want = want + block.exact_shared(x, *map(exact.get, ("s13", "s2", "gate")))
    assert_near(out, want, block.limit)
    found = torch.autograd.grad(out, list(ours.values()), dy)
    wanted = torch.autograd.grad(want, list(exact.values()), dy.double())
    for name, got, right in zip(ours, found, wanted, strict=True):
        assert got.dtype == ours[name].dtype
        assert_near(got, right, GRADIENT_LIMIT, name)


@pytest.mark.parametrize(
    ("format", "quantize"),
    [("dense", False), ("fp8", False), ("fp8", None), ("nvfp4", False), ("mxfp4", True),
     ("int4_long", True)],
)  # fmt: skip
@pytest.mark.parametrize("width", [128, 64])
def test_training_gives_the_bits_of_inference(format, quantize, width, device):
    block = Block.random(format, 256, 128, 16, device, width=width, quantize_activations=quantize)
    for tokens in (*sizes(device), 80):  # the last is prefill, with too few rows for FP8
        hidden, *choice = block.layer.inputs(tokens, 4)
        want = block.layer.experts(hidden, *choice, shared=block.shared)
        assert_same_bits(
            block.layer.experts(hidden.requires_grad_(), *choice, shared=block.shared), want
        )


def test_only_its_gate_may_be_trained(device):
    block = Block.random("nvfp4", 64, 32, 4, device)
    given, dy = block.layer.inputs(9, 2), block.layer.hidden(9)
    gate = block.gate.double().requires_grad_()
    block.exact_shared(given[0].double(), gate=gate).backward(dy.double())
    block.gate.requires_grad_()
    block.layer.experts(*given, shared=block.shared).backward(dy)
    assert_near(block.gate.grad, gate.grad, GRADIENT_LIMIT)


def test_any_view_gives_the_result_of_its_copy(device):
    block = Block.random("dense", 64, 32, 4, device)
    given = block.layer.inputs(40, 2)
    for view in (strided, misaligned):
        shared = gmg.SharedExpert(*map(view, (*block.alone.weights, block.gate)))
        want = block.layer.experts(*given, shared=block.shared)
        assert_same_bits(block.layer.experts(*given, shared=shared), want)


def test_autocast_casts_its_weights_and_not_its_gate(device):
    block = Block.random("dense", 64, 32, 4, device)
    given = block.layer.inputs(9, 2)
    shared = gmg.SharedExpert(*(w.float() for w in block.alone.weights), block.gate)
    with torch.autocast(device, torch.bfloat16):
        got = block.layer.experts(*given, shared=shared)
    assert_same_bits(got, block.layer.experts(*given, shared=block.shared))


@pytest.mark.parametrize("trains", [False, True])
def test_it_compiles(trains, device):
    block = Block.random("dense", 64, 32, 4, device)
    layer, router = block.layer, block.layer.router()
    leaves = [t.requires_grad_(trains) for t in (layer.hidden(9), *block.alone.weights, block.gate)]

    def call(hidden, *shared):
        return layer.moe(hidden, router, gmg.Routing(2), shared=gmg.SharedExpert(*shared))

    got, want = torch.compile(call, fullgraph=True, backend="aot_eager")(*leaves), call(*leaves)
    assert_same_bits(got, want)
    if trains:
        for pair in zip(*(torch.autograd.grad(y.sum(), leaves) for y in (got, want)), strict=True):
            assert_same_bits(*pair)


def test_torch_func_gives_autograds_gradients(device):
    block = Block.random("dense", 64, 32, 4, device)
    given, leaves = block.layer.inputs(9, 2), (*block.alone.weights, block.gate)

    def loss(*shared):
        return block.layer.experts(*given, shared=gmg.SharedExpert(*shared)).float().sum()

    found = torch.func.grad(loss, (0, 1, 2))(*leaves)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    for pair in zip(found, torch.autograd.grad(loss(*leaves), leaves), strict=True):
        assert_same_bits(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 64, 1000])
@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_graph_replays_follow_new_input(tokens, format):
    block = Block.random(format, 256, 128, 32, "cuda")
    hidden, router = block.layer.hidden(tokens), block.layer.router()

    def twice():
        once = block.layer.moe(hidden, router, gmg.Routing(4), shared=block.shared)
        return block.layer.moe(once, router, gmg.Routing(4), shared=block.shared)

    graph, result = captured(twice)
    for _ in range(4):
        hidden.normal_(), block.gate.normal_(0, 0.1)
        graph.replay()
        assert_same_bits(result, twice())


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda w13, w2, gate: (w13[..., :-8], w2, gate), "shared_w13"),
        (lambda w13, w2, gate: (w13.half(), w2, gate), "shared_w13"),
        (lambda w13, w2, gate: (w13, w2[..., :-8], gate), "shared_w2"),
        (lambda w13, w2, gate: (w13, w2.to("meta"), gate), "shared_w2"),
        (lambda w13, w2, gate: (w13, w2, gate[None]), "shared_gate"),
        (lambda w13, w2, gate: (w13, w2, gate.double()), "shared_gate"),
        (lambda w13, w2, gate: (w13[0], w2, gate), "w13"),
        (lambda w13, w2, gate: (w13, w2.expand(2, -1, -1), gate), "w2"),
        (lambda w13, w2, gate: (w13, None, gate), "w2"),
        (lambda w13, w2, gate: (w13, w2, 1.0), "gate"),
    ],
)
def test_bad_arguments_are_named(change, name, trains, device):
    block = Block.random("dense", 64, 32, 4, device)
    hidden, *choice = block.layer.inputs(3, 2)
    with pytest.raises(ValueError, match=f"^{name}: "):
        shared = gmg.SharedExpert(*change(*block.alone.weights, block.gate))
        block.layer.experts(hidden.requires_grad_(trains), *choice, shared=shared)


def test_the_module_has_one_and_saves_it(device):
    routing, options = gmg.Routing(2), {"shared_intermediate_size": 48, "shared_gate": True}
    module = gmg.MoE(64, 32, 4, routing, device=device, dtype=torch.bfloat16, **options)
    hidden = torch.randn(5, 64, device=device).bfloat16()
    shared = gmg.SharedExpert(module.shared_w13, module.shared_w2, module.shared_gate)
    want = gmg.fused_moe(
        hidden, module.router_weight, module.w13, module.w2, routing, shared=shared
    )
    assert_same_bits(module(hidden), want)
    assert_same_bits(module(hidden, return_router_logits=True)[0], want)
    module(hidden).sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in module.parameters())
    assert [*module.state_dict()][3:] == ["shared_w13", "shared_w2", "shared_gate"]
    torch.save((module, shared), file := io.BytesIO())
    loaded, its_shared = torch.load(io.BytesIO(file.getvalue()))
    assert_same_bits(loaded(hidden), want)
    assert_same_bits(its_shared.gate, shared.gate)
    with pytest.raises(ValueError, match=r"^shared_gate: "):
        gmg.MoE(64, 32, 4, routing, shared_gate=True)
