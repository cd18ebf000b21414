"""Where the down projection cuts K into parts, which the combine adds up."""

import pytest
import torch
from block_cases import Block
from checking import assert_same_bits
from layer_cases import check_replays
from training_cases import check_result, layer_of, with_counts, with_strays
from weight_cases import FORMATS, both_dtypes

from grouped_moe_gemm._runtime.forcing import forced_kernel

pytestmark = pytest.mark.hopper


def check(layer, *inputs):
    with forced_kernel("split_k"):
        return check_result(layer, *inputs)


@pytest.mark.parametrize("format", [f for f in FORMATS if f not in ("dense", "transposed")])
@both_dtypes
@pytest.mark.parametrize("width", [288, 800, 1888], ids=["two parts", "four", "four longer ones"])
def test_every_quantised_format_with_a_short_last_part(format, dtype, width, device):
    layer = layer_of(format, 224, width, 5, device, dtype)
    for tokens in (9, 301) if device == "cuda" else (9,):
        check(layer, *with_strays(layer, tokens, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_idle_and_crowded_experts_and_a_narrow_last_tile(format):
    layer = layer_of(format, 288, 1024, 40, "cuda", apply_router_weight_on_input=True)
    hidden, weights, ids = with_counts(layer, [0] * 30 + [700, 1, 0, 333] + [3] * 5 + [0])
    check(layer, hidden, weights, ids)
    check(layer, hidden, weights, torch.full_like(ids, -1))


@pytest.mark.gpu
@pytest.mark.parametrize("top_k", [8, 9, 16])
def test_as_many_terms_as_the_combine_takes(top_k):
    layer = layer_of("nvfp4", 64, 1024, 20, "cuda")
    check(layer, *with_strays(layer, 70, top_k))


@pytest.mark.gpu
def test_a_rank_with_few_of_the_slots():
    local = torch.arange(32, device="cuda").where(torch.arange(32, device="cuda") < 4, -1)
    layer = layer_of("nvfp4", 256, 1024, 4, "cuda", expert_map=local)
    check(layer, *layer.inputs(600, 8))


@pytest.mark.parametrize(
    ("format", "width", "top_k", "options"),
    [
        ("fp8", 256, 2, {}),
        ("fp8", 1024, 17, {}),
        ("fp8", 1024, 2, {"bias": torch.float32}),
        ("dense", 1024, 2, {}),
    ],
    ids=["a short K", "too many terms", "a bias", "16-bit weights"],
)
def test_what_it_cannot_run(format, width, top_k, options, device):
    layer = layer_of(format, 64, width, 20, device, **options)
    with pytest.raises(ValueError, match="split_k cannot run"), forced_kernel("split_k"):
        layer.experts(*layer.inputs(30, top_k))


@pytest.mark.parametrize("width", [2048, 2304], ids=["joined", "apart"])
def test_a_wide_shared_expert_keeps_k_whole(width, device):
    block = Block.random("nvfp4", 64, 2048, 2, device, width=width)
    inputs = with_strays(block.layer, 100, 2)
    with pytest.raises(ValueError, match="split_k cannot run"), forced_kernel("split_k"):
        block.check_experts(*inputs)
    block.check_experts(*inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1500, 9000], ids=["in parts", "whole"])
def test_chunks_of_a_batch_keep_its_bits(tokens):
    layer = layer_of("nvfp4", 2048, 4096, 4, "cuda")
    inputs = layer.inputs(tokens, 2)
    small = torch.empty(layer.workspace_bytes(256, 2, 4), dtype=torch.uint8, device="cuda")
    assert_same_bits(layer.experts(*inputs, workspace=small), layer.experts(*inputs))


@pytest.mark.gpu
def test_replays_on_few_free_sms_give_the_same_bits():
    layer = layer_of("int4", 1024, 4096, 8, "cuda")
    inputs = [layer.inputs(400, 2) for _ in range(2)]
    with forced_kernel("split_k"):
        check_replays(layer.experts, inputs, [layer.experts(*each) for each in inputs])
