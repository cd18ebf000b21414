"""Sizes and routings that take code of their own, so as to be no slower than their neighbours."""

import pytest
import torch
from block_cases import Block
from training_cases import OPTIONS, check_result, layer_of, with_strays
from weight_cases import both_dtypes, every_format

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel

RAGGED = [(176, 64), (256, 176), (1040, 400), (48, 16), (4112, 48)]  # odd multiples of 16
ragged_formats = pytest.mark.parametrize("format", ["nvfp4", "int4_long"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel",
    [k for k in _C.skinny_kernels() + _C.single_kernels() if "nvfp4" in k.name or "int4" in k.name],
    ids=lambda kernel: kernel.name,
)
@pytest.mark.parametrize("option", ["plain", "gpt_oss", "relu2"])
def test_rows_of_an_odd_multiple_of_eight_bytes(kernel, option):
    dtype = torch.bfloat16 if "bfloat16" in kernel.name else torch.float16
    format = "nvfp4" if "nvfp4" in kernel.name else "int4_long"
    for h, i in RAGGED:
        layer = layer_of(format, h, i, 5, "cuda", dtype, **OPTIONS[option])
        for tokens in (1, 3) if "single" in kernel.name else (1, 3, 40):
            with forced_kernel(kernel.name):
                check_result(layer, *with_strays(layer, tokens, 3))


@ragged_formats
@both_dtypes
@pytest.mark.parametrize(("h", "i"), RAGGED[:3])
def test_a_shared_expert_joins_such_rows(format, h, i, dtype, device):
    block = Block.random(format, h, i, 9, device, dtype)
    for tokens in (1, 8, 30, 300):
        block.check_experts(*with_strays(block.layer, tokens, 3))


@every_format
@pytest.mark.parametrize("width", [None, 128, 64])
def test_most_slots_may_be_remote(format, width, device):
    """`width` is the shared expert's."""
    expert_map = torch.arange(32, device=device) - 8
    block = Block.random(format, 256, 128, 6, device, width=width, expert_map=expert_map)
    layer = block.layer
    for tokens in (1, 1, 1, 2, 8, 40, 700) if device == "cuda" else (1, 40):
        if width:
            block.check_moe(layer.hidden(tokens), layer.router(32), gmg.Routing(8))
        else:
            check_result(layer, *layer.inputs(tokens, 8))


@pytest.mark.hopper
@pytest.mark.parametrize(("tokens", "family"), [(1, "single"), (40, "skinny_tma"), (999, "gather")])
@ragged_formats
def test_such_rows_take_the_kernels_of_their_neighbours(format, tokens, family):
    for width in (176, 192):
        layer = layer_of(format, 512, width, 32, "cpu")
        hidden, *choice = layer.inputs(tokens, 4)
        plan = gmg.explain(gmg.fused_experts, hidden, *layer.weights, *choice)
        kernels = " ".join(launch.kernel for launch in plan.launches)
        assert family in kernels and "portable" not in kernels, plan
