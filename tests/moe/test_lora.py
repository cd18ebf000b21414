"""Adapters in the layer, against merged weights in float64."""

from contextlib import nullcontext

import pytest
import torch
from block_cases import Block
from checking import assert_same_bits, captured, misaligned, poisoned_bytes, strided
from exact_layer import assert_near, exact_experts
from training_cases import (
    ADAPTERS,
    GRADIENT_LIMIT,
    LIMIT,
    OPTIONS,
    check_gradients,
    every_option,
    gradients_of,
    in_float64,
    layer_of,
    named,
    public_call,
    trained,
    with_adapters,
    with_counts,
    with_strays,
)
from weight_cases import both_dtypes, every_format

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime.forcing import forced_kernel


@pytest.fixture(
    params=["cpu", *(pytest.param(k, marks=pytest.mark.gpu) for k in ("cuda", "unfused"))]
)
def each_way(request):
    """The device, and on the GPU both ways of adding the adapters' terms."""
    with forced_kernel("unfused") if request.param == "unfused" else nullcontext():
        yield "cpu" if request.param == "cpu" else "cuda"


def lora_of(given):
    return gmg.LoRA(*(given.get(name) for name in ADAPTERS), given["lora_scale"])


def small(device, format="dense", tokens=40, ranks=(16, 16), **options):
    layer = layer_of(format, 160, 96, 4, device, **options)
    return layer, with_adapters(layer, named(layer, *with_strays(layer, tokens, 2)), ranks)


def assert_matches_float64(layer, given, dy, names=("hidden", *ADAPTERS)):
    out, found = gradients_of(given, dy, names)
    leaves = trained(exact := in_float64(layer, given), names)
    want, _ = exact_experts(**exact | leaves)
    assert_near(out, want, LIMIT)
    wanted = torch.autograd.grad(want, list(leaves.values()), dy.double())
    for name, gradient in zip(leaves, wanted, strict=True):
        assert found[name].dtype == given[name].dtype
        assert_near(found[name], gradient, GRADIENT_LIMIT, name)
    return found


@every_format
@both_dtypes
def test_every_base(format, dtype, each_way):
    layer = layer_of(format, 288, 160, 5, each_way, dtype)
    for tokens in (1, 30, 700) if each_way == "cuda" else (30,):
        check_gradients(layer, *with_strays(layer, tokens, 3), ranks=(16, 16))


@pytest.mark.parametrize("format", ["dense", "nvfp4"])
@every_option
def test_every_option(format, option, each_way):
    layer = layer_of(format, 288, 160, 5, each_way, **OPTIONS[option])
    check_gradients(layer, *with_strays(layer, 300 if each_way == "cuda" else 30, 3), ranks=(8, 24))


@pytest.mark.parametrize("format", ["transposed", "int4"])
@pytest.mark.parametrize("ranks", [(8, 0), (0, 8), (40, 64), (256, 256)], ids=str)
def test_ranks_may_differ_and_a_pair_may_be_absent(format, ranks, each_way):
    layer = layer_of(format, 256, 128, 4, each_way)
    check_gradients(layer, *with_counts(layer, [0, 1, 65, 200]), ranks=ranks)


@pytest.mark.parametrize(
    ("format", "h", "i"),
    [
        ("dense", 16, 1),
        ("dense", 67, 35),
        ("transposed", 72, 20),
        ("fp8", 50, 24),
        ("nvfp4", 80, 48),
    ],
)
def test_any_shape(format, h, i, device):
    layer = layer_of(format, h, i, 3, device, bias=torch.float32)
    given = with_adapters(layer, named(layer, *with_strays(layer, 150, 2)), (8, 24))
    assert_matches_float64(layer, given, layer.hidden(150))


@pytest.mark.parametrize("rank", [1, 4, 13])
def test_any_rank(rank, device):
    layer, given = small(device, ranks=(rank, rank))
    assert_matches_float64(layer, given, layer.hidden(40))


@pytest.mark.parametrize("name", ADAPTERS)
def test_one_matrix_may_train_alone(name, device):
    layer, given = small(device)
    dy = layer.hidden(40)
    assert_same_bits(gradients_of(given, dy, [name])[1][name], gradients_of(given, dy)[1][name])


def test_fp32_adapters_get_the_unrounded_sums(device):
    layer, given = small(device)
    dy, wide = layer.hidden(40), given | {name: given[name].float() for name in ADAPTERS}
    found, narrow = assert_matches_float64(layer, wide, dy), gradients_of(given, dy)[1]
    for name in ADAPTERS:
        assert_same_bits(found[name].bfloat16(), narrow[name])
        assert (found[name] != narrow[name]).any()


@pytest.mark.parametrize(("tokens", "experts"), [(0, 4), (5, 0)])
def test_empty_work(tokens, experts, device):
    layer = layer_of("dense", 64, 32, experts, device)
    ids = torch.zeros(tokens, 2, dtype=torch.int32, device=device)
    given = with_adapters(layer, named(layer, layer.hidden(tokens), ids.float(), ids))
    out, found = gradients_of(given, layer.hidden(tokens))
    assert not out.any() and not any(gradient.any() for gradient in found.values())


def test_any_view_gives_the_bits_of_its_copy(device):
    layer, given = small(device)
    dy = layer.hidden(40)
    want, wanted = gradients_of(given, dy)
    for view in (misaligned, strided, lambda t: t.mT.contiguous().mT):
        out, found = gradients_of(given | {name: view(given[name]) for name in ADAPTERS}, dy)
        assert_same_bits(out, want)
        for name in ADAPTERS:
            assert_same_bits(found[name], wanted[name])


@pytest.mark.parametrize("tokens", [1, 300])
def test_the_whole_layer_in_a_callers_buffers(tokens, each_way):
    layer, given = small(each_way, "nvfp4", tokens, bias=torch.float32)
    hidden, router, routing, lora = given["hidden"], layer.router(), gmg.Routing(2), lora_of(given)
    size = gmg.ops.moe_workspace_bytes(tokens, 2, 160, 96, 4, lora_rank=16)
    workspace, assert_guards_intact = poisoned_bytes(size, each_way)
    out = torch.empty_like(hidden)
    layer.moe(hidden, router, routing, lora=lora, out=out, workspace=workspace)
    assert_guards_intact()
    assert_same_bits(out, layer.experts(hidden, *gmg.route(hidden, router, routing), lora=lora))


def test_a_shared_expert_is_added_without_adapters(device):
    block = Block.random("dense", 160, 96, 4, device)
    layer = block.layer
    inputs = layer.inputs(40, 2)
    lora = lora_of(with_adapters(layer, {}))
    alone = layer.experts(inputs[0], 0 * inputs[1], inputs[2], shared=block.shared)
    want = layer.experts(*inputs, lora=lora).double() + alone
    assert_near(layer.experts(*inputs, lora=lora, shared=block.shared), want, LIMIT)


def test_fp16_does_not_overflow_on_the_way(each_way):
    """Each of the four projections passes 65,504 for some tokens."""
    for up, down in (("a", "b"), ("b", "a")):
        layer, given = small(each_way, dtype=torch.float16)
        given["hidden"][::3] *= 8
        for suffix in ("13", "2"):
            given[f"lora_{up}{suffix}"] = given[f"lora_{up}{suffix}"].float() * 2.0**13
            given[f"lora_{down}{suffix}"] = given[f"lora_{down}{suffix}"].float() * 2.0**-13
        dy = layer.hidden(40)
        dy[1::3] *= 16
        given |= {name: given[name].half().float() for name in ADAPTERS}
        assert_matches_float64(layer, given, dy)


def test_compiled_code_gives_the_same_bits(device):
    layer, given = small(device, "nvfp4", ranks=(4, 16))
    given |= {name: given[name].float() for name in ADAPTERS}
    dy, names = layer.hidden(40), ("hidden", *ADAPTERS)
    want, wanted = gradients_of(given, dy, names)
    leaves = trained(given, names)
    torch.compiler.reset()
    compiled = torch.compile(public_call, backend="aot_eager", fullgraph=True)
    out = compiled(given | leaves)
    assert_same_bits(out, want)
    for name, found in zip(names, torch.autograd.grad(out, list(leaves.values()), dy), strict=True):
        assert_same_bits(found, wanted[name])
    with torch.no_grad():
        assert_same_bits(compiled(given), want)


def test_torch_func_gives_the_same_bits(device):
    layer, given = small(device)
    dy, b = layer.hidden(40), given["lora_b13"].float()
    found = torch.func.vjp(lambda b: public_call(given | {"lora_b13": b}), b)[1](dy)[0]
    assert_same_bits(found, gradients_of(given | {"lora_b13": b}, dy)[1]["lora_b13"])


@pytest.mark.gpu
def test_a_graph_replays_with_other_routing():
    _, given = small("cuda", "nvfp4", 300)
    graph, out = captured(lambda: public_call(given))
    given["topk_ids"].copy_(given["topk_ids"].flip(0) % 4)
    given["topk_weights"].nan_to_num_(0.5)
    graph.replay()
    assert_same_bits(out, public_call(given))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_a_step_allocates_nothing_of_the_weights_size(format):
    layer = layer_of(format, 1024, 512, 64, "cuda")
    given, dy = with_adapters(layer, named(layer, *layer.inputs(64, 2))), layer.hidden(64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients_of(given, dy, ("hidden", *ADAPTERS))
    assert torch.cuda.max_memory_allocated() - before < 2 * 64 * 1024 * 512 / 2


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("b13: must be a tensor", {"lora_b13": None}),
        ("a2: shape must be", {"lora_a2": zeros(16, 96)}),
        ("a13: r must be from 1 to 256; got 257", {"lora_a13": zeros(4, 257, 160)}),
        (r"b2: shape must be .*\[4, rows, 16\]", {"lora_b2": zeros(4, 160, 8)}),
        ("lora_a13: shape must be", {"lora_a13": zeros(4, 16, 96)}),
        ("lora_b13: shape must be", {"lora_b13": zeros(4, 96, 16)}),
        ("lora_a2: dtype must be", {"lora_a2": zeros(4, 16, 96, dtype=torch.float16)}),
        ("scale: must be a finite number", {"lora_scale": float("nan")}),
        ("scale: must be a finite number", {"lora_scale": torch.ones(())}),
        ("batch_invariant: must be False with lora", {"batch_invariant": True}),
        ("quantize_activations: must not be True with lora", {"quantize_activations": True}),
        ("precision: must be None with lora", {"precision": "fp8", "w13": zeros(4, 192, 160)}),
    ],
)
def test_bad_arguments_are_named(message, change):
    _, given = small("cpu", ("fp8", "dense"))
    with pytest.raises(ValueError, match=message):
        public_call(given | change)


def test_explain_lists_the_projections():
    _, given = small("cpu")
    lora, rest = lora_of(given), {n: v for n, v in given.items() if "lora" not in n}
    found = gmg.explain(gmg.fused_experts, **rest, lora=lora)
    assert "adapters of rank 16" in found.problem
    assert str(found).count("project_rows") == 2
