"""Hopper's GEMM for few rows by 4-bit weights gives the bits of the one for many."""

import pytest
from checking import assert_same_bits
from training_cases import (
    OPTIONS,
    check_gradients,
    check_result,
    every_option,
    layer_of,
    with_strays,
)
from weight_cases import both_dtypes

from grouped_moe_gemm._runtime.forcing import forced_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]
# TMA loads the first scales of each format, and every other row of the last two shapes.
SHAPES = [
    ("nvfp4", 768, 256),
    ("mxfp4", 512, 512),
    ("mxfp4", 544, 160),
    ("mxfp4", 960, 96),
    ("nvfp4", 576, 160),
    ("int4_long", 640, 384),
    ("nvfp4", 1040, 176),
    ("int4_long", 1040, 176),
]
every_shape = pytest.mark.parametrize(("format", "h", "i"), SHAPES)


def tiles_of(format, dtype, tile):
    name = format.removesuffix("_long"), str(dtype).removeprefix("torch.")
    return forced_kernel("gemm_gather_{}_{}_{}".format(*name, tile))


@every_shape
@both_dtypes
@every_option
def test_both_widths_of_tile_give_the_same_bits(format, h, i, dtype, option):
    layer = layer_of(format, h, i, 5, "cuda", dtype, **OPTIONS[option])
    for tokens in (30, 230):
        inputs = with_strays(layer, tokens, 2)
        with tiles_of(format, dtype, "64x256" + "_ragged" * (format == "nvfp4" and h % 256 > 0)):
            narrow = check_result(layer, *inputs)
        with tiles_of(format, dtype, "144x256"):
            assert_same_bits(narrow, layer.experts(*inputs))


@every_shape
@every_option
def test_they_save_the_preactivation(format, h, i, option):
    layer = layer_of(format, h, i, 5, "cuda", **OPTIONS[option])
    check_gradients(layer, *with_strays(layer, 70, 2))
