"""Captured graphs, and agreement with SGLang's own kernels."""

import pytest
import torch
from exact_layer import assert_near
from expert_cases import FP8_ACTIVATIONS_LIMIT, LIMIT, SCHEMES, I
from routing_cases import exact_selection
from sglang_models import (  # noqa: F401
    CAPTURED,
    DETERMINISTIC,
    Checkpoint,
    K,
    build_scheme,
    server_fixture,
    tokens,
)

from grouped_moe_gemm import Routing

# isort: split
from sglang.srt.layers.moe.topk import StandardTopKOutput

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]
ROWS, REAL = 16, 11


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_graph_follows_reloads_and_ignores_its_padding(server, scheme):
    served, hidden = (
        build_scheme(server, scheme).load(Checkpoint.random(scheme).tensors),
        tokens(ROWS),
    )
    graph, result = captured(lambda: served(hidden))
    for renew in (served.load, served.update):
        checkpoint = Checkpoint.random(scheme)
        renew(checkpoint.tensors)
        hidden[:REAL], hidden[REAL:] = tokens(REAL), torch.nan
        graph.replay()
        checkpoint.assert_result(result[:REAL], hidden[:REAL])


@pytest.mark.parametrize("scheme", ["16-bit", "fp8-block", "modelopt-nvfp4"])
def test_a_graph_of_the_experts_alone_skips_masked_rows(server, scheme):
    served = build_scheme(server, scheme, settings=CAPTURED).load(Checkpoint.random(scheme).tensors)
    hidden, weights = tokens(ROWS), torch.zeros(ROWS, K, device="cuda")
    ids = torch.full((ROWS, K), -1, dtype=torch.int32, device="cuda")
    graph, result = captured(lambda: served.layer(hidden, StandardTopKOutput(weights, ids, None)))
    checkpoint = Checkpoint.random(scheme)
    served.load(checkpoint.tensors)
    weights[:REAL], ids[:REAL], _ = exact_selection(checkpoint.logits(hidden[:REAL]), Routing(K))
    graph.replay()
    checkpoint.assert_result(result[:REAL], hidden[:REAL])
    assert not result[REAL:].any()


@pytest.mark.parametrize("scheme", ["16-bit", "fp8-block"])
def test_a_graph_follows_the_shared_experts_updates(server, scheme):
    served = build_scheme(server, scheme, "qwen2_moe", shared_expert_intermediate_size=I)
    served.load(Checkpoint.random(scheme).with_shared(scheme, gated=True).tensors)
    hidden = tokens(ROWS)
    graph, result = captured(lambda: served(hidden))
    checkpoint = Checkpoint.random(scheme).with_shared(scheme, gated=True)
    served.update(checkpoint.tensors)
    graph.replay()
    checkpoint.assert_result(result, hidden)


@pytest.mark.parametrize("scheme", ["16-bit", "fp8-block"])
def test_deterministic_inference_gives_a_token_the_same_bits_in_any_batch(server, scheme):
    options = {"settings": DETERMINISTIC, "shared_expert_intermediate_size": I}
    served = build_scheme(server, scheme, "qwen2_moe", **options)
    served.load(Checkpoint.random(scheme).with_shared(scheme, gated=True).tensors)
    hidden = tokens(600)
    whole = served(hidden)
    for count in (1, 24):
        assert torch.equal(served(hidden[-count:]), whole[-count:])


def test_sglangs_own_shared_expert_agrees(server):
    checkpoint, hidden = Checkpoint.random().with_shared(gated=True), tokens(48)
    options = {"shared_expert_intermediate_size": I}
    ours = server.build("qwen2_moe", **options).load(checkpoint.tensors)(hidden)
    stock = server.build("qwen2_moe", stock=True, **options).load(checkpoint.tensors)
    routed = stock.given_logits(hidden, checkpoint.logits(hidden))
    assert_near(ours, routed + stock.block._forward_shared_experts(hidden), 2 * LIMIT)


@pytest.mark.parametrize(
    "case", ["16-bit", "fp8-block", "compressed-fp8-channel", "gpt_oss", "deepseek_v3"]
)
def test_sglangs_own_kernels_agree(server, case):
    """They round more often than we do, and always quantise an FP8 checkpoint's activations."""
    if case in SCHEMES:
        checkpoint, model = Checkpoint.random(case), ("qwen3_moe", SCHEMES[case][0])
    else:
        checkpoint = Checkpoint.gpt_oss(False) if case == "gpt_oss" else Checkpoint.deepseek()[0]
        model = (case,)
    hidden = tokens(48)
    ours = server.build(*model).load(checkpoint.tensors)(hidden)
    stock = server.build(*model, stock=True).load(checkpoint.tensors)
    theirs = stock.given_logits(hidden, checkpoint.logits(hidden))
    assert_near(ours, theirs, FP8_ACTIVATIONS_LIMIT if "fp8" in case else 2 * LIMIT)
