"""Graphs, streams, threads and repeats: no call keeps state, races or starts too early."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from call_cases import arguments, assert_same_results, call, each, every_function
from checking import assert_same_bits, captured
from layer_cases import Layer
from routing_cases import MODELS
from weight_cases import every_format

import grouped_moe_gemm as gmg

every_path = pytest.mark.parametrize("tokens", [1, 4, 40])


@every_function
def test_a_new_thread_may_make_the_first_call(function, device):
    given = arguments(function, device)
    with ThreadPoolExecutor(1) as pool:
        got = pool.submit(call, function, given).result()
    assert_same_results(got, call(function, given))


@pytest.mark.gpu
@every_path
@pytest.mark.parametrize("function", ["route", "moe_group_gemm", "fused_experts", "fused_moe"])
def test_graph_replays_follow_new_inputs_and_routing(function, tokens):
    given = arguments(function, "cuda", tokens, "nvfp4")
    graph, result = captured(lambda: call(function, given))
    got, want = [], []
    for _ in range(100):
        given["input" if "input" in given else "hidden"].normal_()
        for name in given.keys() & {"topk_ids", "expert_counts", "expert_map"}:
            given[name].random_(-1, 5)
        graph.replay()
        got.append(each(torch.clone, result)), want.append(call(function, given))
    if function == "route":
        got, want = ([torch.cat([w, ids.float()]) for w, ids in both] for both in (got, want))
    assert_same_bits(torch.stack(got), torch.stack(want))


@pytest.mark.gpu
@every_path
def test_two_streams_at_once_give_the_serial_bits(tokens):
    layer = Layer.random("nvfp4", 1024, 512, 16, "cuda")
    router, routing = layer.router(), gmg.Routing(4)
    streams = [(torch.cuda.Stream(), layer.hidden(tokens), []) for _ in range(2)]
    torch.cuda.synchronize()
    for turn in range(20):
        for stream, hidden, results in streams:
            with torch.cuda.stream(stream):
                if turn == 0:  # the queues fill meanwhile, so that the calls overlap
                    torch.cuda._sleep(5_000_000)
                results.append(layer.moe(hidden, router, routing))
    torch.cuda.synchronize()
    for _, hidden, results in streams:
        assert_same_bits(
            torch.stack(results), layer.moe(hidden, router, routing).expand(20, -1, -1)
        )


@pytest.mark.gpu
@every_function
@every_path
def test_values_written_just_before_the_call_are_used(function, tokens):
    given = arguments(function, "cuda", tokens)
    want, results = call(function, given), []
    for name in [name for name, value in given.items() if torch.is_tensor(value)]:
        late = torch.zeros_like(given[name])
        torch.cuda._sleep(1_000_000)
        torch.mul(given[name], 1, out=late)
        results.append(call(function, given, **{name: late}))
    for got in results:
        assert_same_results(got, want)


@pytest.mark.gpu
@every_path
def test_layers_in_a_chain_may_share_a_workspace(tokens):
    """In a graph the kernels follow each other closely, and each layer reads the last's result."""
    layer = Layer.random("dense", 512, 256, 8, "cuda", activation=gmg.SwiGLU(1), bias=torch.float32)
    first, router, routing = layer.hidden(tokens), layer.router(), gmg.Routing(3)
    workspace = first.new_empty(layer.workspace_bytes(tokens, 3, 8), dtype=torch.uint8)

    def chain(between, **buffers):
        hidden = first
        for _ in range(8):
            hidden = layer.moe(hidden, router, routing, **buffers)
            between()
        return hidden

    want = chain(torch.cuda.synchronize)
    graph, result = captured(lambda: chain(lambda: None, workspace=workspace))
    for _ in range(5):
        graph.replay()
        assert_same_bits(result, want)


@pytest.mark.gpu
def test_a_decode_call_finishes_while_another_stream_holds_the_sms():
    layer = Layer.random("nvfp4", 2048, 512, 16, "cuda")
    given = layer.hidden(1), layer.router(), gmg.Routing(8)
    want, large = layer.moe(*given), torch.ones(8192, 8192, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(6):
            large @ large
    results = [layer.moe(*given) for _ in range(20)]
    torch.cuda.synchronize()
    assert_same_bits(torch.stack(results), want.expand(20, -1, -1))


def test_ragged_groups_of_small_integers_are_exact_every_time(device):
    counts = torch.randint(12, (256,)).to(device)
    owner = torch.arange(256, device=device).repeat_interleave(counts)
    x = torch.randint(-2, 3, (len(owner), 128), device=device).half()
    weight = torch.randint(-2, 3, (256, 72, 128), device=device).half()
    exact = (weight[owner].float() * x[:, None]).sum(-1).half()
    runs = range(1000 if device == "cuda" else 2)
    assert sum((gmg.moe_group_gemm(x, weight, counts) != exact).sum() for _ in runs) == 0


@pytest.mark.gpu
@every_format
@every_path
def test_repeated_calls_give_the_same_bits(format, tokens):
    layer = Layer.random(format, 1024, 256, 32, "cuda")
    given = layer.hidden(tokens), layer.router(), MODELS["granite"].routing("cuda")
    results = torch.stack([layer.moe(*given) for _ in range(250)])
    assert (results == results[0]).all()
