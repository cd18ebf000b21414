"""A sample of the layer on the portable kernels. GMG_PORTABLE=1 runs the whole suite on them."""

import pytest
from layer_cases import Layer
from torch.profiler import DeviceType, ProfilerActivity, profile
from training_cases import OPTIONS, check_result, check_routed_result, layer_of, with_strays
from weight_cases import both_dtypes, every_format

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime.forcing import portable_kernels

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def portable():
    with portable_kernels():
        yield


@every_format
@both_dtypes
@pytest.mark.parametrize("option", ["plain", "gpt_oss", "relu2"])
def test_edges_of_the_portable_layer(format, dtype, option):
    layer = layer_of(format, 288, 160, 5, "cuda", dtype, **OPTIONS[option])
    for tokens in (1, 9, 90, 700):
        check_result(layer, *with_strays(layer, tokens, 3))
    check_routed_result(layer, layer.hidden(300), layer.router(), gmg.Routing(2))


@pytest.mark.parametrize("format", ["dense", "fp8", "nvfp4"])
def test_no_kernel_of_hoppers_runs(format):
    layer = Layer.random(format, 512, 256, 8, "cuda")
    router, batches = layer.router(), [layer.hidden(tokens) for tokens in (1, 8, 2000)]
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for hidden in batches:
            layer.moe(hidden.requires_grad_(), router, gmg.Routing(2)).sum().backward()
            assert hidden.grad.any()
    names = [event.name for event in profiler.events() if event.device_type == DeviceType.CUDA]
    assert any("portable::grouped_gemm" in name for name in names), names
    assert not any("sm90" in name for name in names), names
