"""Every entry point as a function from a few floating-point tensors to one."""

from dataclasses import replace
from functools import partial

import torch
from call_cases import CALLS, arguments, call, each, has_gradients, parts, raw_arguments, raw_op
from nvfp4_cases import TileCase
from test_linear_experts import block_on

import grouped_moe_gemm as gmg
from grouped_moe_gemm import compat
from grouped_moe_gemm.integrations._unfused import unfused_experts


def randn(device, *shape):
    return (torch.randn(shape) / 4).to(device, torch.bfloat16)


def strided(x):
    return torch.stack([x, x], -1)[..., 0]


def by_name(function, device, format="dense", buffers=lambda given: {}, write=None):
    """`write(function, given, out)` stands in for the plain call."""
    given = arguments(function, device, format=format)
    names = [n for n, x in given.items() if torch.is_tensor(x) and x.is_floating_point()]
    names = [name for name in names if given[name].itemsize > 1]  # FP8 has no arithmetic
    inputs, more, like = [given[name] for name in names], buffers(given), call(function, given)
    if "routing" in given:
        inputs += given["routing"].scale, given["routing"].logit_bias

    def result(*tensors):
        changed = given | dict(zip(names, tensors, strict=False))
        if "routing" in given:
            changed["routing"] = replace(
                given["routing"], scale=tensors[-2], logit_bias=tensors[-1]
            )
        if write is None:
            return parts(call(function, changed, **more))[0]
        new = torch.zeros_like if function.startswith("masked") else torch.empty_like
        write(function, changed, out := each(new, like))
        return parts(out)[0]

    return result, inputs


def with_out(function, given, out):
    call(function, given, out=out)


def raw(function, given, out):
    raw_op(function)(*raw_arguments(function, given, out))


def workspace(given):
    return {"workspace": given["hidden"].new_empty(1 << 20, dtype=torch.uint8)}


def logits_out(given):
    return {"logits_out": given["hidden"].new_empty(5, 4, dtype=torch.float32)}


def grouped_mm(device, view=lambda x: x):
    offs = torch.tensor([2, 5], device=device)
    inputs = randn(device, 5, 32), randn(device, 2, 32, 16), randn(device, 2, 16)
    return lambda a, b, bias: gmg.grouped_mm(view(a), b, offs, bias=bias), inputs


def module(device, dtype=torch.bfloat16, shared=0, **options):
    block = {"shared_intermediate_size": shared, "shared_gate": shared > 0}
    layer = gmg.MoE(32, 16, 4, gmg.Routing(2), bias=True, device=device, dtype=dtype, **block)
    names, parameters = zip(*layer.named_parameters(), strict=True)

    def result(hidden, *tensors):
        named = dict(zip(names, tensors, strict=True))
        return parts(torch.func.functional_call(layer, named, hidden, options))[0]

    return result, [
        randn(device, 5, 32).to(dtype),
        *(parameter.detach() for parameter in parameters),
    ]


def linear_experts(device):
    block = block_on(device)
    return lambda hidden: block(hidden)[0], [randn(device, 5, 64)]


def decode(device):
    inputs = [randn(device, *shape) for shape in [(1, 32), (2, 32, 32), (2, 32, 16), (2,)]]
    return compat.moe_decode_fused, inputs


def unfused(device, weight=lambda x: x):
    w13, w2 = weight(randn(device, 3, 32, 32)), weight(randn(device, 3, 32, 32))
    options = {"norm": None, "w13_bias": None, "w2_bias": None, "quantize_activations": False}
    weights, ids = randn(device, 5, 2), torch.randint(3, (5, 2), device=device)

    def result(hidden):
        return unfused_experts(hidden, w13, w2, weights, ids, activation=torch.tanh, **options)

    return result, [randn(device, 5, 32)]


def scaled_grouped_mm(device):
    b, scale_b = gmg.quantize_fp8(randn(device, 2, 16, 32))
    offs = torch.tensor([2, 5], device=device)

    def result(x):
        a, scale_a = gmg.quantize_fp8(x)
        return gmg.scaled_grouped_mm(a, b.mT, scale_a, scale_b, offs)

    return result, [randn(device, 5, 32)]


def tiles(device):
    given = TileCase.random(16, 16, 64, 1, 2, device).arguments()

    def result(x):
        data, scales, global_scale = gmg.quantize_nvfp4(x)
        changed = {"input": data, "input_scale": scales, "alpha": given["alpha"] * global_scale}
        return gmg.grouped_nvfp4_gemm_bf16(**given | changed)

    return result, [randn(device, 16, 64)]


def fp8_group_gemm(device):
    weight, counts = gmg.Fp8Weight.quantize(randn(device, 2, 16, 128)), torch.tensor([2, 3])
    run = partial(gmg.moe_group_gemm, quantize_activations=True)
    return lambda x: run(x, weight, counts.to(device)), [randn(device, 5, 128)]


def quantize_fp8(device, part):
    return lambda x: gmg.quantize_fp8(strided(x))[part].float(), [randn(device, 4, 16)]


def given_global_scale(device):
    x = randn(device, 4, 16)
    return lambda scale: gmg.quantize_nvfp4(x, scale)[2], [torch.tensor(0.5, device=device)]


WITH_GRADIENTS = {f: partial(by_name, f) for f in CALLS if has_gradients(f)} | {
    "quantised_layer": partial(by_name, "fused_moe", format="nvfp4"),
    "workspace": partial(by_name, "fused_moe", buffers=workspace),
    "logits_out": partial(by_name, "route", buffers=logits_out),
    "grouped_mm": grouped_mm,
    "grouped_mm_of_a_view": partial(grouped_mm, view=strided),
    "MoE": module,
    "MoE_with_logits": partial(module, return_router_logits=True),
    "MoE_in_fp16": partial(module, dtype=torch.float16),
    "MoE_with_logits_in_fp16": partial(module, dtype=torch.float16, return_router_logits=True),
    "MoE_with_shared_in_fp16": partial(module, dtype=torch.float16, shared=24),
    "moe_ffn_forward_grouped": linear_experts,
    "moe_decode_fused": decode,
    "unfused": unfused,
    "unfused_quantised": partial(unfused, weight=gmg.Mxfp4Weight.quantize),
}
WITHOUT_GRADIENTS = {f: partial(by_name, f) for f in CALLS if not has_gradients(f)} | {
    "fp8_group_gemm": fp8_group_gemm,
    "scaled_grouped_mm": scaled_grouped_mm,
    "tiles": tiles,
    "fp8_data": partial(quantize_fp8, part=0),
    "fp8_scales": partial(quantize_fp8, part=1),
    "given_global_scale": given_global_scale,
    "hgemm": lambda device: (compat.hgemm, [randn(device, 5, 32), randn(device, 32, 16)]),
}
WITH_OUT = {f"{f}-out": partial(by_name, f, write=with_out) for f in CALLS}
RAW = {f"{f}-raw": partial(by_name, f, write=raw) for f in CALLS}
ALL = WITH_GRADIENTS | WITHOUT_GRADIENTS | WITH_OUT | RAW
