"""Runs each family of kernels on a few SMs, and compares with the whole GPU.

python tests/support/launch.py source|installed tests/support/green_context.py SMS
"""

import ctypes
import sys
from functools import partial

import torch
from checking import assert_same_bits
from layer_cases import Layer
from torch.cuda.green_contexts import GreenContext
from training_cases import gradients_of, named

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel


def current_context():
    handle = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(handle)) == 0
    return handle.value


def forced(kernel, call):
    with forced_kernel(kernel.name):
        return call()


def calls():
    for format in ("dense", "fp8", "nvfp4"):
        layer = Layer.random(format, 2048, 256, 64, "cuda")
        for tokens in (1, 8, 40, 600, 4096):
            yield partial(layer.moe, layer.hidden(tokens), layer.router(), gmg.Routing(8))
    given, dy = named(layer, *layer.inputs(600, 8)), layer.hidden(600)
    yield lambda: gradients_of(given, dy)[1]["hidden"]

    x, w = torch.randn(2, 16, 7168, device="cuda").bfloat16()
    for kernel in _C.router_kernels():
        weight = w.float() if kernel.fp32_weight else w
        yield partial(forced, kernel, partial(gmg.dsv3_router_gemm, x, weight))
    codes, scales, alpha = gmg.quantize_nvfp4(torch.randn(2, 64, 2048, device="cuda"))
    for kernel in _C.tile_kernels():
        experts = torch.ones(64 // kernel.tokens, dtype=torch.int32, device="cuda")
        tiles = codes[0], codes, scales[0], scales, alpha, experts
        call = partial(gmg.grouped_nvfp4_gemm_bf16, *tiles, tile_rows=kernel.tokens)
        yield partial(forced, kernel, call)


if __name__ == "__main__":
    every_call = list(calls())
    torch.cuda.synchronize()
    primary, green = current_context(), GreenContext.create(num_sms=int(sys.argv[1]), device_id=0)
    green.set_context()
    inside, results = current_context(), []
    assert inside != primary
    for call in every_call:
        results.append(call().cpu())
        assert current_context() == inside
    green.pop_context()
    for call, result in zip(every_call, results, strict=True):
        assert_same_bits(call(), result)
