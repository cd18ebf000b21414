"""Captured graphs, and agreement with SGLang's own kernels."""

import pytest
import torch
from exact_layer import assert_near
from expert_cases import FP8_ACTIVATIONS_LIMIT, LIMIT, SCHEMES
from routing_cases import exact_selection
from sglang_models import CAPTURED, Checkpoint, K, build_scheme, server_fixture, tokens  # noqa: F401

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
