"""Each activation's values and gradients, on both paths."""

import pytest
import torch
from exact_layer import assert_near
from layer_cases import UNGATED, activated
from training_cases import check_gradients, check_result, layer_of, with_strays
from weight_cases import both_dtypes

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime.forcing import forced_kernel

ACTIVATIONS = [
    "gelu", "situ", gmg.SiTU(0.8, 0.6), "swiglustep", gmg.SwiGLUStep(0.7), "silu_no_mul",
    "gelu_no_mul", "gelu_tanh_no_mul",
]  # fmt: skip
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)


@every_activation
@pytest.mark.parametrize(
    ("format", "quantize"), [("dense", False), ("nvfp4", False), ("fp8", False), ("fp8", True)]
)
def test_every_path_applies_it(activation, format, quantize, device):
    for interleaved in {False, activation not in UNGATED}:
        layer = layer_of(
            format, 256, 128, 4, device, activation=activation, interleaved=interleaved,
            quantize_activations=quantize,
        )  # fmt: skip
        for tokens in (1, 5, 20, 300):
            check_result(layer, *with_strays(layer, tokens, 2))


@every_activation
@both_dtypes
def test_gradients(activation, dtype, device):
    layer = layer_of("dense", 96, 72, 3, device, dtype, activation=activation)
    for tokens in (7, 150):
        check_gradients(layer, *with_strays(layer, tokens, 2))


@every_activation
@pytest.mark.parametrize("path", ["decode", "prefill"])
def test_each_value_is_right_to_fp16s_precision(activation, path, device):
    """The inputs are biases, and w2 is the identity. That tells GELU from its tanh form."""
    width, parts = 256, 1 if activation in UNGATED else 2
    inputs = torch.stack([torch.linspace(-3.5, 12, width), torch.linspace(9, -9, width)])
    inputs = inputs[:parts].view(1, -1).to(device)
    hidden, one = torch.zeros(1, width, device=device).half(), torch.ones(1, 1, device=device)
    w13, w2 = hidden.new_zeros(1, parts * width, width), torch.eye(width).to(hidden)[None]
    with forced_kernel(path):
        got = gmg.fused_experts(
            hidden, w13, w2, one, 0 * one.int(), activation=activation, w13_bias=inputs
        )
    want = activated(inputs.double(), activation, False)
    torch.testing.assert_close(got.double(), want, rtol=1.5e-3, atol=2e-5)


@pytest.mark.parametrize("tokens", [3, 200])
def test_softening_does_not_hide_an_infinite_token(tokens, device):
    layer = layer_of("dense", 64, 64, 4, device, activation=gmg.SiTU(4, 25))
    hidden, weights, ids = layer.inputs(tokens, 2)
    want = layer.experts(hidden, weights, ids)
    hidden[1, 5] = torch.inf
    got = layer.experts(hidden, weights, ids)
    assert not got[1].isfinite().any()
    assert_near(got[::2], want[::2], 0)


@pytest.mark.parametrize(
    "activation", [gmg.SiTU(1e60), gmg.SiTU(1, 1e-40), gmg.SwiGLU(alpha=1e60)], ids=str
)
def test_parameters_that_fp32_cannot_work_with_are_refused(activation, device):
    layer = layer_of("dense", 64, 64, 4, device, activation=activation)
    with pytest.raises(ValueError, match=r"^(alpha|limit): "):
        layer.experts(*layer.inputs(2, 2))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: gmg.SiTU(0), "beta"),
        (lambda: gmg.SiTU(torch.inf), "beta"),
        (lambda: gmg.SiTU(1, -2), "linear_beta"),
        (lambda: gmg.SwiGLUStep(None), "limit"),
        (lambda: gmg.SwiGLUStep(torch.nan), "limit"),
    ],
)
def test_bad_parameters_are_refused(make, name):
    with pytest.raises(ValueError, match=f"^{name}: "):
        make()
