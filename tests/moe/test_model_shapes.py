"""Real models' layers at their true sizes, with their own routing and activation."""

import pytest
import torch
from checking import assert_rows_close
from layer_cases import Layer
from routing_cases import MODELS, assert_selected
from weight_cases import k_step

import grouped_moe_gemm as gmg

CASES = [
    *(
        pytest.param(name, format, "cuda", marks=pytest.mark.gpu)
        for name in MODELS
        for format in ("dense", "fp8", "mxfp4" if name in ("gpt-oss", "deepseek-v4") else "nvfp4")
    ),
    pytest.param("gpt-oss", "transposed", "cuda", marks=pytest.mark.gpu),
    ("granite", "nvfp4", "cpu"),
    ("nemotron-3", "dense", "cpu"),
]


@pytest.fixture(autouse=True)
def memory_given_back():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("name", "format", "device"), CASES)
def test_a_models_layer_gives_the_references_result(name, format, device):
    """Large models map their experts onto three, to keep the weights small."""
    model = MODELS[name]
    local, options = model.experts, model.options
    if (
        device == "cpu"
        or model.experts * model.hidden * model.intermediate > 1 << 28
        or format == "dense"
    ):
        local, options = 3, options | {"expert_map": torch.arange(local, device=device) % 3}
    layer = Layer.random(format, model.hidden, model.intermediate, local, device, **options)
    router, routing = layer.router(model.experts), model.routing(device)
    for tokens in (1, 6 if local > 3 else 19):
        hidden, logits = layer.hidden(tokens), torch.empty(tokens, model.experts, device=device)
        assert_selected(gmg.route(hidden, router, routing, logits_out=logits), logits, routing)
        assert_rows_close(logits, hidden.double() @ router.double().T, 1e-4)
        layer.check_moe(hidden, router, routing)


@pytest.mark.parametrize(
    ("format", "i"),
    [
        (format, i)
        for format in ("dense", "transposed", "fp8", "nvfp4", "mxfp4")
        for i in (64, 96, 176, 192, 232, 360)
        if i % k_step(format) == 0
    ],
)
def test_tensor_parallel_shards_of_i(format, i, device):
    layer = Layer.random(format, 2880 if device == "cuda" else 96, i, 3, device)
    for tokens in (1, 11):
        layer.check_experts(*layer.inputs(tokens, 2))
