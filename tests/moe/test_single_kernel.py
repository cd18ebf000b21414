"""The kernels that run a whole layer of a few tokens, forced by name."""

import math

import nvfp4_cases
import pytest
import torch
from checking import assert_rows_close, assert_same_bits
from layer_cases import Layer, occupy_most_sms
from routing_cases import BIASED, random_routing
from weight_cases import every_code_in_every_place, mxfp4_values

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel

pytestmark = pytest.mark.gpu
KERNELS = [kernel.name for kernel in _C.single_kernels()]
every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def kind_of(kernel):
    _, format, dtype = kernel.split("_")
    return format, getattr(torch, dtype)


@every_kernel
@pytest.mark.parametrize("tokens", [1, 3])
def test_edges_of_register_tiles_and_slots_with_every_option(kernel, tokens):
    format, dtype = kind_of(kernel)
    kinds = ["fp8", "fp8_channel", "fp8_tensor"] * 2 if format == "fp8" else [format] * 6
    gpt_oss = {"activation": gmg.SwiGLU(1.5, 1.702, 1), "interleaved": True, "bias": dtype}
    mapped = {"expert_map": torch.arange(-2, 14, device="cuda"), "bias": torch.float32}
    cases = [
        (1056, 160, 40, 32, {}),
        (224, 288, 12, 10, gpt_oss),
        (4352, 64, 6, 3, {"activation": "relu2", "apply_router_weight_on_input": True}),
        (32, 32, 1, 1, {"activation": "gelu_tanh"}),
        (7200, 256, 12, 8, mapped),
        (256, 2080, 5, 5, {"interleaved": True}),
    ]
    for kind, (h, i, experts, top_k, options) in zip(kinds, cases, strict=True):
        layer = Layer.random(kind, h, i, experts, "cuda", dtype, **options)
        hidden, weights, ids = layer.inputs(tokens, top_k)
        ids[:, 1::3], ids[:, 2::5] = -1, ids[0, 0]
        every = len(options.get("expert_map", range(experts)))
        with forced_kernel(kernel):
            layer.check_experts(hidden, weights, ids)
            routing = random_routing(every, top_k, "cuda", **BIASED)
            layer.check_moe(hidden, layer.router(every), routing)


@every_kernel
@pytest.mark.parametrize("router", [*(kernel.name for kernel in _C.router_kernels()), None])
def test_no_call_sees_what_the_last_left_in_the_workspace(kernel, router):
    format, dtype = kind_of(kernel)
    layer = Layer.random(format, 2048, 512, 8, "cuda", dtype)
    size = layer.workspace_bytes(3, 8, 8)
    workspace = torch.zeros(size, dtype=torch.uint8, device="cuda")
    for tokens in (1, 1, 2, 3, 3):
        hidden, *slots = layer.inputs(tokens, 8)
        with forced_kernel(router or kernel):
            if router:
                weight = layer.router().float() if "fp32" in router else layer.router()
                given = hidden, weight, gmg.Routing(8)
                got, slots = layer.moe(*given, workspace=workspace), gmg.route(*given)
            else:
                got = layer.experts(hidden, *slots, workspace=workspace)
        assert_rows_close(got, layer.exact(hidden, *slots), 0.008)


@every_kernel
def test_nan_and_empty_slots_end_the_wait_for_activations(kernel):
    format, dtype = kind_of(kernel)
    layer = Layer.random(format, 256, 128, 4, "cuda", dtype)
    hidden, weights, ids = layer.inputs(1, 2)
    every_bit_set = torch.full_like(hidden, -1, dtype=torch.int16).view(dtype)
    with forced_kernel(kernel):
        assert layer.experts(every_bit_set, weights, ids).isnan().all()
        assert (layer.experts(every_bit_set, weights, torch.full_like(ids, -1)) == 0).all()


@every_kernel
@pytest.mark.parametrize("tokens", [1, 4])
def test_running_blocks_take_the_shares_of_those_that_cannot_start(kernel, tokens):
    format, dtype = kind_of(kernel)
    layer = Layer.random(format, 2048, 512, 8, "cuda", dtype)
    given = layer.inputs(tokens, 8)
    with forced_kernel(kernel):
        want = layer.experts(*given)
        occupy_most_sms()
        results = [layer.experts(*given) for _ in range(20)]
    torch.cuda.synchronize()
    assert_same_bits(torch.stack(results), want.expand(20, -1, -1))


@pytest.mark.parametrize(
    ("kernel", "scales", "x"),
    [
        ("single_nvfp4_bfloat16", range(0x7F), 1),
        ("single_nvfp4_bfloat16", range(0x7F), math.ldexp(1, 100)),
        ("single_nvfp4_bfloat16", range(0x7F), math.ldexp(1, -100)),
        ("single_nvfp4_float16", range(0x7F), 1),
        ("single_mxfp4_bfloat16", [0, *range(2, 253)], 1),
        ("single_mxfp4_float16", range(141, 155), math.ldexp(1, -14)),
    ],
    ids=str,
)
def test_fp4_is_exact_for_every_code_and_scale(kernel, scales, x):
    """w13 is zero, so its bias sets the activations: one is `x`, which picks a column of w2."""
    format, dtype = kind_of(kernel)
    data, scale = every_code_in_every_place(scales, 16 if format == "nvfp4" else 32)
    data, scale = (torch.cat([t, t], 1) for t in (data, scale))  # H is then a multiple of 32
    h, i = data.shape[1], 128
    if format == "nvfp4":
        w2 = gmg.Nvfp4Weight.from_checkpoint(data, scale, torch.ones(1))
        exact = nvfp4_cases.values(data[0], scale[0])
    else:
        w2, exact = gmg.Mxfp4Weight.from_checkpoint(data, scale), mxfp4_values(data[0], scale[0])
    w13, w2 = type(w2).quantize(torch.zeros(1, i, h)).to("cuda"), w2.to("cuda")
    hidden, one = torch.zeros(1, h, dtype=dtype, device="cuda"), torch.ones(1, 1, device="cuda")
    with forced_kernel(kernel):
        columns = [
            gmg.fused_experts(hidden, w13, w2, one, 0 * one.int(), activation="relu2", w13_bias=b)
            for b in (torch.eye(i, device="cuda") * math.sqrt(x)).split(1)
        ]
    assert torch.equal(torch.cat(columns).T.cpu().double(), exact * x)
