"""Calls that skip the dispatcher, and the plans that they keep."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from block_cases import fp8_rows
from call_cases import BLOCK_CALLS, arguments, call, raw_arguments, raw_op
from checking import assert_same_bits, captured
from layer_cases import Layer
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import grouped_moe_gemm as gmg
from grouped_moe_gemm._diagnostics.check_mode import checked_values
from grouped_moe_gemm._runtime.library import direct_call

pytestmark = pytest.mark.gpu


def direct(x, w, out):
    return direct_call(gmg.ops.dsv3_router_gemm_out)(x, w, out, False)


@pytest.fixture
def operands():
    x, w = torch.randn(2, 16, 64, device="cuda").bfloat16()
    return x, w, x.new_zeros(16, 16)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


class Subclass(torch.Tensor):
    pass


def test_plain_tensors_go_directly_and_get_the_operators_bits(operands):
    x, w, out = operands
    want = torch.empty_like(out)
    gmg.ops.dsv3_router_gemm_out(x, w, want)
    assert direct(x, torch.nn.Parameter(w), out) is out
    assert_same_bits(out, want)


@pytest.mark.parametrize("function", BLOCK_CALLS)
def test_a_block_goes_directly_and_its_kept_plan_follows_each_tensor(function):
    given = arguments(function, "cuda")
    with Passing():
        want = call(function, given)
    out = torch.zeros_like(want)
    assert direct_call(raw_op(function))(*raw_arguments(function, given, out)) is out
    assert_same_bits(out, want)
    assert_same_bits(call(function, given), want)
    others = arguments(function, "cuda")
    for name in filter(lambda name: torch.is_tensor(given[name]), given):
        with Passing():
            want = call(function, given, **{name: others[name]})
        assert_same_bits(call(function, given, **{name: others[name]}, out=out.zero_()), want)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_the_result_of_fp8_input_has_the_type_that_was_asked_for(dtype):
    layer = Layer.random("nvfp4", 256, 128, 8, "cuda")
    hidden, *choice = layer.inputs(3, 2)
    data, scale, _ = fp8_rows(hidden)
    with Passing():
        want = layer.experts(data, *choice, hidden_scale=scale, out_dtype=dtype)
    assert want.dtype == (dtype or torch.bfloat16)
    assert_same_bits(layer.experts(data, *choice, hidden_scale=scale, out_dtype=dtype), want)


@pytest.mark.parametrize(
    "watcher",
    [Passing, checked_values, torch.profiler.profile, torch.autograd.forward_ad.dual_level],
)
def test_a_watcher_sends_the_call_to_the_dispatcher(operands, watcher):
    with watcher():
        assert direct(*operands) is None
    assert not operands[2].any() and direct(*operands) is not None


@pytest.mark.parametrize(
    "changed",
    [
        lambda x: x.as_subclass(Subclass),
        torch._neg_view,
        torch.Tensor.cpu,
        torch.Tensor.float,
        torch.Tensor.to_sparse,
        lambda x: x.to("meta"),
        lambda x: x[:, 1:],
        lambda x: None,
        lambda x: (x,),
        lambda x: 1.0,
    ],
)
def test_any_other_argument_is_left_to_the_dispatcher(operands, changed):
    x, w, out = operands
    assert direct(changed(x), w, out) is None and not out.any()


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_tracing_real_tensors_records_the_operator(operands, pre_dispatch):
    x, w, _ = operands
    graph = make_fx(lambda x, w: gmg.dsv3_router_gemm(x, w), pre_dispatch=pre_dispatch)(x, w)
    assert_same_bits(graph(-x, w), gmg.dsv3_router_gemm(-x, w))


def test_a_kept_plan_serves_only_its_own_shapes_strides_and_types(operands):
    x, w, out = operands
    as_halves = [tensor.view(torch.float16) for tensor in operands]
    for given in [operands, (x[:8], w, out[:8]), (x, w[:, :], out), as_halves, operands]:
        out.zero_()
        gmg.dsv3_router_gemm(*given[:2], out=given[2])
        assert_same_bits(given[2], gmg.dsv3_router_gemm(given[0].clone(), given[1].clone()))
        assert not out[len(given[2]) :].any()


@pytest.mark.parametrize("tokens", [1, 24, 700])
def test_a_kept_plan_follows_new_values_options_streams_and_threads(tokens):
    layer = Layer.random("dense", 256, 128, 8, "cuda")
    given, out = layer.inputs(tokens, 2), layer.hidden(tokens)

    def check(**options):
        want = layer.experts(*(tensor.clone() for tensor in given), **options)
        assert_same_bits(layer.experts(*given, out=out, **options), want)
        torch.cuda.synchronize()

    for options in ({}, {}, {"activation": gmg.SwiGLU(0.5)}, {"activation": gmg.SwiGLU(0.25)}):
        for tensor, new in zip(given, layer.inputs(tokens, 2), strict=True):
            tensor.copy_(new)
        check(**options)
    with torch.cuda.stream(torch.cuda.Stream()):
        check()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check).result()


@pytest.mark.parametrize("shape", [(256,), (1, 256), (2, 1, 3, 256), (0, 256)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_layers_own_result_is_an_ordinary_tensor(shape, dtype):
    layer = Layer.random("dense", 256, 128, 8, "cuda", dtype)
    given = torch.randn(shape, device="cuda").to(dtype), layer.router(), gmg.Routing(2)
    with Passing():
        want = layer.moe(*given)
    got = layer.moe(*given)
    assert_same_bits(got, want)
    assert got.stride() == want.stride() and got.untyped_storage().resizable()
    with torch.inference_mode():
        assert layer.moe(*given).is_inference() and not got.is_inference()


@pytest.mark.parametrize("tokens", [1, 700])
def test_the_workspace_is_freed_and_a_graph_keeps_its_own(tokens):
    layer = Layer.random("dense", 256, 128, 8, "cuda")
    given = layer.inputs(tokens, 2)
    want, before = layer.experts(*given), torch.cuda.memory_allocated()
    layer.experts(*given)
    assert torch.cuda.memory_allocated() == before
    graph, result = captured(lambda: layer.experts(*given))
    torch.cuda.empty_cache()
    others = [torch.ones(1 << n, dtype=torch.uint8, device="cuda") for n in range(9, 24)]
    graph.replay()
    assert_same_bits(result, want)
    assert all(other.all() and other.max() == 1 for other in others)
