"""An infinity or NaN in a token or in a weight stays visible, and spoils no other row."""

import pytest
import torch
from checking import assert_same_bits
from training_cases import layer_of
from weight_cases import both_dtypes, random_weight

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel

fp8_formats = pytest.mark.parametrize("format", ["fp8", "fp8_channel", "fp8_tensor"])
hostile_values = pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])


@fp8_formats
@both_dtypes
@hostile_values
def test_a_token_stays_visible_through_a_layers_fp8_activations(value, dtype, format, device):
    layer = layer_of(format, 256, 128, 4, device, dtype, quantize_activations=True)
    for tokens in (3, 300):
        hidden, *slots = layer.inputs(tokens, 2)
        want = layer.experts(hidden, *slots)
        hidden[0, 200] = value
        got = layer.experts(hidden, *slots)
        assert not got[0].isfinite().any()
        assert_same_bits(got[1:], want[1:])


@fp8_formats
@hostile_values
def test_a_row_stays_visible_through_a_group_gemms_fp8_activations(value, format, device):
    weight = random_weight(format, 2, 128, 256, device).given
    x, counts = (
        torch.randn(300, 256).to(device, torch.bfloat16),
        torch.tensor([100, 200]).to(device),
    )
    want = gmg.moe_group_gemm(x, weight, counts, quantize_activations=True)
    x[0, 200] = value
    got = gmg.moe_group_gemm(x, weight, counts, quantize_activations=True)
    assert not got[0].isfinite().any()
    assert_same_bits(got[1:], want[1:])


@fp8_formats
@pytest.mark.parametrize("tokens", [3, 300])
def test_a_token_of_zeros_gives_zeros_through_fp8_activations(tokens, format, device):
    layer = layer_of(format, 256, 128, 4, device, quantize_activations=True)
    hidden, *slots = layer.inputs(tokens, 2)
    hidden[0], hidden[1, :128] = 0, 0
    got = layer.experts(hidden, *slots)
    assert not got[0].any() and got[1].any() and got.isfinite().all()


def spoil(weight):
    """Gives each even row one NaN byte, each in another place, as a reload in place might."""
    data, scale, _ = weight.raw_arguments
    fp8 = isinstance(weight, gmg.Fp8Weight)
    target = (data if fp8 else scale).view(torch.uint8)
    rows = torch.arange(0, target.shape[1], 2, device=weight.device)
    target[:, rows, rows // 2 % target.shape[2]] = (0x7F + fp8 * 0x80 * (rows % 3 == 0)).byte()


def largest_everywhere(weight):
    """448 is the nearest that a finite byte comes to NaN's."""
    if isinstance(weight, gmg.Fp8Weight):
        data = weight.raw_arguments[0].view(torch.uint8)
        data[..., 1::8], data[..., 4::8] = 0x7E, 0xFE


def assert_even_columns_alone_are_spoilt(got):
    assert not got[:, 0::2].isfinite().any() and got[:, 1::2].isfinite().all()


def with_nan(*families):
    """One compiled skinny GEMM serves several heights of tile."""
    cases = []
    for name in (kernel.name for family in families for kernel in family):
        for format in {"fp8", "nvfp4"} & set(name.split("_")):
            if not name.endswith(("x32", "x64")) and "float8" not in name:
                cases.append(pytest.param(name, format, "cuda", marks=pytest.mark.gpu, id=name))
    on_cpu = {case.values[1]: case.values[0] for case in cases}
    cases += [pytest.param(name, f, "cpu", id=f"cpu_{f}") for f, name in on_cpu.items()]
    return pytest.mark.parametrize(("kernel", "format", "device"), cases)


def dtype_of(kernel):
    return torch.float16 if "_float16" in kernel else torch.bfloat16


@with_nan(
    [k for k in _C.gemm_kernels() if not (k.fuses and k.needs_hopper)],
    [k for k in _C.skinny_kernels() if not k.needs_hopper],
)
def test_a_nan_byte_spoils_its_column_of_a_group_gemm(kernel, format, device):
    unscaled = kernel.startswith("gemm_convert_fp8") and "promoting" not in kernel
    weight = random_weight("fp8_channel" if unscaled else format, 2, 512, 256, device).given
    largest_everywhere(weight), spoil(weight)
    x, counts = torch.randn(40, 256).to(device, dtype_of(kernel)), torch.tensor([3, 37]).to(device)
    with forced_kernel(kernel):
        assert_even_columns_alone_are_spoilt(gmg.moe_group_gemm(x, weight, counts))


@with_nan(
    _C.single_kernels(),
    _C.skinny_kernels(),
    [k for k in _C.gemm_kernels() if k.fuses and not k.serves_backward_only],
)
def test_a_nan_byte_spoils_its_column_of_a_layer(kernel, format, device):
    layer = layer_of(format, 512, 256, 2, device, dtype_of(kernel))
    largest_everywhere(layer.w2.given), spoil(layer.w2.given)
    inputs = layer.inputs(200 if kernel.startswith("gemm") else 2, 2)
    with forced_kernel(kernel):
        assert_even_columns_alone_are_spoilt(layer.experts(*inputs))
        layer.w13.given.raw_arguments[format == "nvfp4"].view(torch.uint8)[:, 300, 9] = 0x7F
        assert not layer.experts(*inputs).isfinite().any()
