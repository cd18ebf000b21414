"""Where the combine runs beside the down projection, a stripe of columns behind it."""

import pytest
import torch
from block_cases import Block
from checking import assert_same_bits
from layer_cases import check_replays
from training_cases import OPTIONS, check_result, every_option, layer_of, with_counts, with_strays
from weight_cases import both_dtypes, every_format, random_weight

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime.forcing import forced_kernel

pytestmark = pytest.mark.hopper


def check(layer, *inputs):
    with forced_kernel("striped"):
        got = check_result(layer, *inputs)
    with forced_kernel("prefill"):
        assert_same_bits(got, layer.experts(*inputs))


@every_format
@both_dtypes
@every_option
def test_every_format_with_every_option(format, dtype, option, device):
    layer = layer_of(format, 1312, 96, 5, device, dtype, **OPTIONS[option])
    check(layer, *with_strays(layer, 301 if device == "cuda" else 9, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [8, 264, 3072, 3336, 33_032])
def test_any_number_of_stripes_and_a_narrow_last_one(hidden):
    layer = layer_of("dense", hidden, 16, 33, "cuda")
    for tokens, top_k in ((1, 1), (6, 32), (203, 2)):
        check(layer, *with_strays(layer, tokens, top_k))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "fp8", "nvfp4"])
@pytest.mark.parametrize(
    "counts",
    [[0] * 70 + [700, 1, 0, 333] + [3] * 85 + [0], [0] * 1023 + [5], [1, 2, 0, 7] * 256],
    ids=["crowded", "only the last", "the most experts"],
)
def test_idle_and_crowded_experts(format, counts):
    layer = layer_of(format, 2304, 32, len(counts), "cuda")
    hidden, weights, ids = with_counts(layer, counts)
    check(layer, hidden, weights, ids)
    check(layer, hidden, weights, torch.full_like(ids, -1))


def test_more_experts_than_the_scheduler_indexes_take_no_stripes(device):
    layer = layer_of("dense", 512, 8, 1025, device)
    inputs = with_strays(layer, 300, 8)
    with pytest.raises(ValueError, match="striped cannot run"), forced_kernel("striped"):
        layer.experts(*inputs)
    with forced_kernel("prefill"):
        check_result(layer, *inputs)


@pytest.mark.parametrize("format", ["dense", "nvfp4"])
@pytest.mark.parametrize("width", [64, 96], ids=["joined", "apart"])
def test_a_shared_expert(format, width, device):
    block = Block.random(format, 1312, 64, 32, device, width=width, gate=torch.float32)
    with forced_kernel("striped"):
        block.check_experts(*with_strays(block.layer, 301 if device == "cuda" else 9, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_replays_on_few_free_sms_give_the_same_bits(format):
    layer = layer_of(format, 4096, 64, 160, "cuda")
    inputs = [layer.inputs(600, 8) for _ in range(2)]
    with forced_kernel("prefill"):
        wanted = [layer.experts(*each) for each in inputs]
    with forced_kernel("striped"):
        check_replays(layer.experts, inputs, wanted)


@pytest.mark.parametrize(("tokens", "striped"), [(64, False), (640, True), (8192, False)])
def test_an_h100_takes_them_where_l2_holds_a_few_but_not_all(tokens, striped):
    sizes = (384, 6144), (6144, 192)
    w13, w2 = (random_weight("dense", 256, *size, "meta").given for size in sizes)
    hidden, router = (
        torch.empty(rows, 6144, dtype=torch.bfloat16, device="meta") for rows in (tokens, 256)
    )
    launches = gmg.explain(gmg.fused_moe, hidden, router, w13, w2, gmg.Routing(8)).launches
    assert (launches[-1].kernel == "combine_stripes") == striped
