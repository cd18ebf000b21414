"""The routing and expert functions among PyTorch's compiler, autograd and autocast."""

import pytest
import torch
from call_cases import (
    arguments,
    assert_same_results,
    call,
    each,
    every_call,
    name_of,
    parts,
    raw_arguments,
    raw_op,
)
from checking import assert_same_bits, misaligned
from layer_cases import Layer

import grouped_moe_gemm as gmg


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@every_call
def test_one_compiled_graph_gives_eagers_bits_at_any_size(function, device):
    def both(given, out):
        call(function, given, out=out)
        return call(function, given)

    graph = compiled(both)
    for tokens, stance in [(5, "default"), (21, "fail_on_recompile")]:
        given = arguments(function, device, tokens, "nvfp4")
        want = call(function, given)
        out = each(torch.zeros_like, want)
        with torch.compiler.set_stance(stance):
            assert_same_results(graph(given, out), want)
        assert_same_results(out, want)


@pytest.mark.parametrize(
    ("format", "backend"),
    [("transposed", "inductor"), ("fp8", "aot_eager"), ("mxfp4", "aot_eager")],
)
def test_rules_may_be_made_inside_or_outside_a_compiled_function(format, backend, device):
    layer = Layer.random(format, 96, 64, 6, device, quantize_activations=format == "fp8")
    router, bias = layer.router(), torch.randn(6, device=device)

    def rules():
        routing = gmg.Routing(
            2, "sigmoid", scale=2.5, num_groups=3, top_groups=2, selection_bias=bias
        )
        return routing, gmg.SwiGLU(7.0, 1.702, 1)

    def both(hidden, outside):
        return [layer.moe(hidden, router, r, activation=a) for r, a in (outside, rules())]

    graph = compiled(both, backend)
    for tokens in (5, 19):
        hidden = layer.hidden(tokens)
        for got, want in zip(graph(hidden, rules()), both(hidden, rules()), strict=True):
            assert_same_bits(got, want)


def test_a_compiled_function_follows_a_changed_rule_and_a_misaligned_input(device):
    given, graph = arguments("fused_moe", device, format="fp8_channel"), compiled(gmg.fused_moe)
    for scale, limit in [(1.5, 0.5), (2.5, 1.25)]:
        given |= {"routing": gmg.Routing(2, scale=scale), "activation": gmg.SwiGLU(limit)}
        assert_same_bits(graph(**given), gmg.fused_moe(**given))
        given["hidden"] = misaligned(given["hidden"])


@every_call
def test_the_schema_and_fake_kernel_are_true(function, device):
    given = arguments(function, device)
    args = raw_arguments(function, given, call(function, given))
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    tests += ["test_schema"] * ("fp8" not in function)  # which cannot compare FP8 tensors
    results = torch.library.opcheck(raw_op(function), args, test_utils=tests)
    assert set(results.values()) == {"SUCCESS"}


@every_call
def test_meta_tensors_give_the_results_shapes(function):
    want = call(function, arguments(function, "cpu", format="nvfp4"))
    got = call(function, arguments(function, "meta", format="nvfp4"))
    assert each(lambda t: (t.shape, t.dtype), got) == each(lambda t: (t.shape, t.dtype), want)


@pytest.mark.parametrize("name", ["input", "weight"])
def test_the_group_gemms_backward_raises_instead_of_dropping_a_gradient(name, device):
    given = arguments("moe_group_gemm", device)
    want = gmg.moe_group_gemm(**given)
    given[name] = torch.nn.Parameter(given[name])
    for function in (gmg.moe_group_gemm, compiled(gmg.moe_group_gemm)):
        got = function(**given)
        assert_same_bits(got, want)
        with pytest.raises(NotImplementedError, match="no gradients"):
            got.sum().backward()


@every_call
def test_autograd_notices_a_write_to_a_tensor_that_it_saved(function, device):
    given = arguments(function, device)
    out = call(function, given)
    product = torch.ones_like(parts(out)[0], requires_grad=True) * parts(out)[0]
    call(function, given, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@every_call
def test_inference_mode_autocast_and_default_dtypes_change_nothing(function, device):
    given = arguments(function, device, format="nvfp4")
    want = call(function, given)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast(device, torch.float16):
            assert_same_results(call(function, given), want)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("function", ["fused_experts+fp8", "masked_experts+fp8"])
def test_autocast_casts_the_weights_beside_fp8_input(function, device):
    given = arguments(function, device)
    want, wide = call(function, given), given | {n: given[n].float() for n in ("w13", "w2")}
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(call(function, wide), want)
        assert len(gmg.explain(getattr(gmg, name_of(function)), **wide).steps) == 2


@pytest.mark.parametrize("function", ["select_experts", "route"])
def test_compiled_routing_follows_a_changed_scale(function, device):
    given, call = arguments(function, device), getattr(gmg, function)
    graph = compiled(call)
    for scale in (1.5, 2.5):
        given["routing"] = gmg.Routing(2, scale=scale)
        for got, want in zip(graph(**given), call(**given), strict=True):
            assert_same_bits(got, want)
