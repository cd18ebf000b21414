"""Every registered skinny GEMM, forced by name."""

from functools import partial

import pytest
import torch
from layer_cases import Layer
from routing_cases import BIASED, random_routing
from weight_cases import E4M3, check_group_gemm, random_weight

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel

# For each format: the least K, one whose rows are not 16-byte aligned, and an aligned one with a
# tail. The last also leaves a part of a stage unused in every kernel.
SHORT_KS = {
    "dense": (1, 7, 264),
    "transposed": (2, 7, 264),
    "fp8": (1, 232, 272),
    "nvfp4": (16, 80, 288),
    "mxfp4": (32, 96, 288),
    "int4": (32, 96, 288),
}
WRAPS_THE_PIPELINE = {"nvfp4": 8288, "mxfp4": 8288, "int4": 8288}


def format_of(kernel):
    return kernel.name.split("_")[2]


def dtype_of(kernel):
    return getattr(torch, kernel.name.split("_")[3])


def on(kernels):
    """On the CPU forcing only plans, so one kernel of each format stands for the others."""
    one_each = {format_of(kernel): kernel for kernel in kernels}
    cases = [pytest.param(k, "cuda", marks=pytest.mark.gpu, id=k.name) for k in kernels]
    cases += [pytest.param(k, "cpu", id=f"cpu_{format}") for format, k in one_each.items()]
    return pytest.mark.parametrize(("kernel", "device"), cases)


# The persistent kernels serve layers alone, and only where the weights' rows are aligned.
every_kernel = on(_C.skinny_kernels())
portable_kernels = on([kernel for kernel in _C.skinny_kernels() if not kernel.needs_hopper])
persistent_kernels = on([kernel for kernel in _C.skinny_kernels() if kernel.needs_hopper])


@portable_kernels
def test_edges_of_groups_n_and_k_fill_their_outputs_and_no_others(kernel, device):
    format, dtype, rows, most = (
        format_of(kernel),
        dtype_of(kernel),
        kernel.weight_rows,
        kernel.tokens,
    )
    least, unaligned, aligned = SHORT_KS[format]
    ragged = [most - 1, 0, 1, most + 1, most]
    cases = [
        (format, 9, least, ragged, False),
        (format, rows - 1, unaligned, ragged, True),
        ("fp8_channel" if format == "fp8" else format, rows + 1, aligned, ragged, False),
        ("fp8_tensor" if format == "fp8" else format, rows, aligned, [2 * most + 3, 0], True),
        (format, 2 * rows + 8, unaligned, [0, 3], False),
        (format, rows + 8, WRAPS_THE_PIPELINE.get(format, 4144), [most + 2], False),
    ]
    with forced_kernel(kernel.name):
        for kind, n, k, counts, padded in cases:
            weight = random_weight(kind, len(counts), n, k, device, dtype)
            check_group_gemm(weight, counts, device, dtype, padded)


@every_kernel
def test_edges_of_the_layer_at_one_token_and_at_several(kernel, device):
    format, dtype = format_of(kernel), dtype_of(kernel)
    h, i = {"nvfp4": (272, 144), "mxfp4": (288, 160), "int4": (288, 160)}.get(format, (264, 135))
    if kernel.needs_hopper:
        h, i = 288, 160
    plain = Layer.random(format, h, i, 3, device, dtype)
    options = {"activation": gmg.SwiGLU(1.5, 1.702, 1), "interleaved": True, "bias": dtype}
    biased = Layer.random(format, i, h, 3, device, dtype, **options)
    forced = partial(forced_kernel, kernel.name)
    for tokens in (1, 2 * kernel.tokens + 1):
        hidden, weights, ids = plain.inputs(tokens, 3)
        ids[::2, 1] = -1
        with forced():
            plain.check_experts(hidden, weights, ids)
        routing = random_routing(3, 2, device, **BIASED)
        biased.check_moe(biased.hidden(tokens), biased.router(), routing, within=forced)


@persistent_kernels
def test_edges_of_pipelines_scales_and_groups_in_the_persistent_kernels(kernel, device):
    """FP4's scales come in boxes, in whole tiles, and by copies that are aligned and are not."""
    format, dtype, most = format_of(kernel), dtype_of(kernel), kernel.tokens
    kinds = ["fp8", "fp8_channel", "fp8_tensor"] * 2 if format == "fp8" else [format] * 6
    sizes = [(8704, 512), (384, 128), (2912, 96), (96, 1056), (24704, 32), (24608, 32)]
    for kind, (h, i) in zip(kinds, sizes, strict=True):
        layer = Layer.random(kind, h, i, 3, device, dtype, bias=torch.float32)
        hidden, weights, ids = layer.inputs(3 * most, 1)
        ids[: most - 1], ids[most - 1 : 2 * most], ids[2 * most :] = 0, 1, 2
        with forced_kernel(kernel.name):
            layer.check_experts(hidden, weights, ids)
            layer.check_experts(hidden[:1], weights[:1], ids[:1])


@persistent_kernels
def test_a_block_that_takes_many_work_tiles_gets_each_right(kernel, device):
    layer = Layer.random(format_of(kernel), 1056, 160, 40, device, dtype_of(kernel))
    with forced_kernel(kernel.name):
        layer.check_experts(*layer.inputs(400 if device == "cuda" else 4, 6))


@portable_kernels
def test_a_block_that_takes_several_tiles_gets_each_right(kernel, device):
    """Short rows and many of them, so that the planner gives a block a range of tiles."""
    format, dtype = format_of(kernel), dtype_of(kernel)
    n = (400 if device == "cuda" else 3) * kernel.weight_rows + 8
    weight = random_weight(format, 2, n, 96, device, dtype)
    with forced_kernel(kernel.name):
        check_group_gemm(weight, [1, 2], device, dtype, spare=0)


def ones(format, n, k, dtype, device):
    if format in ("dense", "transposed"):
        data = torch.ones(1, n, k, dtype=dtype, device=device)
        return data if format == "dense" else data.mT.contiguous().mT
    if format == "fp8":
        return gmg.Fp8Weight.from_checkpoint(torch.ones(1, n, k).to(E4M3), torch.ones(1)).to(device)
    if format == "int4":
        codes = torch.full((1, n, k // 2), 0x99, dtype=torch.uint8).view(torch.int32)
        return gmg.Int4Weight.from_checkpoint(codes, torch.ones(1, n, 1)).to(device)
    codes = torch.full((1, n, k // 2), 0x22, dtype=torch.uint8)
    if format == "mxfp4":
        return gmg.Mxfp4Weight.from_checkpoint(codes, codes.new_full((1, n, k // 32), 127)).to(
            device
        )
    scale = codes.new_full((1, n, k // 16), 0x38)
    return gmg.Nvfp4Weight.from_checkpoint(codes, scale, torch.ones(1)).to(device)


@every_kernel
def test_gate_and_up_of_20_with_a_limit_of_10_give_100(kernel, device):
    dtype = dtype_of(kernel)
    w13, w2 = (ones(format_of(kernel), n, 32, dtype, device) for n in (64, 32))
    for tokens in (1, 3):
        hidden = torch.full((tokens, 32), 20 / 32, dtype=dtype, device=device)
        weights = torch.full((tokens, 1), 1 / 32, device=device)
        ids = torch.zeros(tokens, 1, dtype=torch.int32, device=device)
        with forced_kernel(kernel.name):
            got = gmg.fused_experts(hidden, w13, w2, weights, ids, activation=gmg.SwiGLU(10))
        assert (got.cpu() == 100).all()
