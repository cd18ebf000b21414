"""Where the down projection starts on an expert before gate and up have ended for the others."""

from contextlib import nullcontext

import pytest
import torch
from checking import assert_rows_close
from layer_cases import LIMIT, Layer, check_replays
from routing_cases import BIASED, random_routing
from training_cases import check_result, layer_of, with_counts, with_strays

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel

pytestmark = pytest.mark.gpu
FORMATS = ["dense", "fp8", "nvfp4", "mxfp4"]
every_format = pytest.mark.parametrize("format", FORMATS)


def pair_kernel(format):
    """Forces Hopper's skinny GEMM, which takes both projections, where there is one."""
    if not _C.runs_hopper_kernels(True, torch.cuda.current_device()):
        return nullcontext()
    names = [k.name for k in _C.skinny_kernels() if k.weight_rows == 128]
    return forced_kernel(next(n for n in names if n.startswith(f"skinny_tma_{format}_bfloat16")))


@every_format
@pytest.mark.parametrize(("tokens", "top_k"), [(2, 1), (2, 32), (3, 11), (8, 8), (8, 9), (9, 7)])
def test_blocks_that_route_for_themselves_agree_on_the_groups(format, tokens, top_k):
    shared = torch.arange(40, device="cuda") % 6 - 1  # so an expert may have more rows than tokens
    for experts, options in ((40, {}), (5, {"expert_map": shared})):
        options |= {"apply_router_weight_on_input": experts == 5}
        layer = Layer.random(format, 288, 160, experts, "cuda", **options)
        hidden, weights, ids = layer.inputs(tokens, top_k)
        with pair_kernel(format):
            for given in (ids, torch.ones_like(ids), ids.masked_fill(ids % 3 == 0, -1)):
                layer.check_experts(hidden, weights, given)
            assert (layer.experts(hidden, weights, torch.full_like(ids, -1)) == 0).all()
            layer.check_moe(hidden, layer.router(40), random_routing(40, top_k, "cuda", **BIASED))


@pytest.mark.parametrize("experts", [384, 1024, 4096])
def test_blocks_select_among_more_experts_than_registers_hold(experts):
    layer = Layer.random("dense", 64, 32, experts, "cuda")
    for tokens in (1, 2, 8):
        layer.check_moe(layer.hidden(tokens), layer.router(), gmg.Routing(4))


@pytest.mark.parametrize("router", [kernel.name for kernel in _C.router_kernels()])
@pytest.mark.parametrize("tokens", [1, 5, 20])
def test_no_call_sees_the_counters_of_the_last(router, tokens):
    layer = Layer.random("dense", 1024, 256, 16, "cuda")
    workspace = torch.zeros(layer.workspace_bytes(tokens, 4, 16), dtype=torch.uint8, device="cuda")
    for _ in range(3):
        weight = layer.router().float() if "fp32" in router else layer.router()
        given = layer.hidden(tokens), weight, gmg.Routing(4)
        with forced_kernel(router):
            got, slots = layer.moe(*given, workspace=workspace), gmg.route(*given)
        assert_rows_close(got, layer.exact(given[0], *slots), LIMIT)


def wide_layer(format):
    """With enough tiles in the down projection for every SM to take several."""
    return layer_of(format, 2048, 288, 160, "cuda")


@every_format
def test_many_tokens_with_idle_and_crowded_experts(format):
    layer = wide_layer(format)
    with forced_kernel("prefill"):
        check_result(layer, *with_strays(layer, 500, 6))
        check_result(layer, *with_counts(layer, [0] * 70 + [1500, 1, 0, 333] + [3] * 85 + [0]))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])
@pytest.mark.parametrize("tokens", [8, 40])
def test_the_last_ranges_of_4_bit_tiles_go_out_in_parts(format, tokens):
    """The last range of each expert is shorter, so some of its parts do not exist."""
    layer = layer_of(format, 4480, 256, 160, "cuda")
    with pair_kernel(format):
        check_result(layer, *with_strays(layer, tokens, 8))


@pytest.mark.parametrize("tokens", [1, 8, 40, 600])
@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_replays_on_few_free_sms_give_the_same_bits(format, tokens):
    layer = wide_layer(format)
    inputs = [layer.inputs(tokens, 8) for _ in range(2)]

    def call(*given):
        with pair_kernel(format) if tokens <= 40 else forced_kernel("prefill"):
            return layer.experts(*given)

    check_replays(call, inputs, [call(*each) for each in inputs])


@pytest.mark.hopper
@pytest.mark.parametrize("format", ["mxfp4", "int4"])
def test_rows_are_quantised_as_soon_as_their_expert_has_stored_them(format):
    layer = layer_of(format, 256, 2048, 40, "cuda", quantize_activations=True)
    inputs = [with_strays(layer, 900, 4) for _ in range(2)]
    check_replays(layer.experts, inputs, [check_result(layer, *each) for each in inputs])
