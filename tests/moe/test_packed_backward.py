"""The backward pass's GEMMs on quantised weights as they are stored."""

import pytest
import torch
from checking import relative_error
from training_cases import check_gradients, gradients_of, layer_of, named, trained, with_counts
from weight_cases import DTYPES, WeightCase, random_int4

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]
KERNELS = [kernel for kernel in _C.gemm_kernels() if kernel.serves_backward_only and kernel.fuses]
EVERY_WIDTH = [0, 1, *range(16, 177, 16), 333]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("bias", [None, torch.float32], ids=["through_silu", "linear"])
def test_each_kernel_at_every_width_of_tile(kernel, bias):
    dtype = torch.bfloat16 if "bfloat16" in kernel.name else torch.float16
    layer = layer_of(kernel.format, 544, 288, len(EVERY_WIDTH), "cuda", dtype, bias=bias)
    inputs = with_counts(layer, EVERY_WIDTH)
    for ranks in (None, (16, 8)):
        check_gradients(layer, *inputs, ranks=ranks)
    leaves = trained(given := named(layer, *inputs))
    out = gmg.fused_experts(**given | leaves)
    with forced_kernel(kernel.name), torch.autograd.set_multithreading_enabled(False):
        out.sum().backward()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("group", [32, 64, 128, None])
@pytest.mark.parametrize("zero_points", [False, True])
def test_every_kind_of_int4_group(dtype, group, zero_points):
    layer = layer_of("int4", 384, 256, 3, "cuda", dtype)
    layer.w13 = random_int4(3, 512, 384, "cuda", group, torch.float32, zero_points)
    layer.w2 = random_int4(3, 384, 256, "cuda", group, dtype, zero_points)
    check_gradients(layer, *with_counts(layer, [5, 0, 200]))


@pytest.mark.parametrize("format", ["fp8", "fp8_channel", "nvfp4", "mxfp4", "int4"])
@pytest.mark.parametrize(("dtype", "exponent"), [(torch.float16, -7), (torch.bfloat16, 40)])
def test_it_agrees_with_expanded_weights_of_any_size(format, dtype, exponent):
    layer = layer_of(format, 256, 128, 3, "cuda", dtype)
    data, scale, rows = layer.w2.given.raw_arguments
    rows = torch.rand(3, 256, device="cuda").add(0.5) * (1 if rows is None else rows)
    layer.w2 = WeightCase(layer.w2.given._part((data, scale, rows * 2.0**exponent)), None, "cuda")
    given = named(layer, *with_counts(layer, [5, 0, 200]))
    dy = layer.hidden(205) * 2.0**-exponent
    packed = gradients_of(given, dy)[1]
    with forced_kernel("expanded"):
        for name, want in gradients_of(given, dy)[1].items():
            assert relative_error(packed[name], want) < 0.008, name
