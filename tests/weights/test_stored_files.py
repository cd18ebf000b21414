"""Files that version 0.1.0 saved open whole. `expected.pt` has the results that it computed."""

from pathlib import Path

import pytest
import torch

import grouped_moe_gemm as gmg

FOLDER = Path(__file__).parents[1] / "data" / "0.1.0"
EXPECTED = torch.load(FOLDER / "expected.pt")
HIDDEN = EXPECTED["hidden"]


def assert_result(got, want):
    """Within a step of BF16, as another processor may sum in another order."""
    torch.testing.assert_close(got, want, rtol=2**-7, atol=1e-5)


def test_the_module_and_its_state_dict():
    whole, state = torch.load(FOLDER / "moe.pt"), torch.load(FOLDER / "moe_state.pt")
    vectors = {name: torch.zeros(4) for name in ("scale", "selection_bias", "logit_bias")}
    routing = gmg.Routing(2, "sigmoid", num_groups=2, top_groups=2, **vectors)
    layer = gmg.MoE(32, 8, 4, routing, activation=gmg.SwiGLU(7, 1.702, 1), bias=True).bfloat16()
    layer.load_state_dict(state)
    for one in (whole, layer):
        torch.testing.assert_close(one.bfloat16().state_dict(), state, rtol=0, atol=0)
        assert_result(one(HIDDEN), EXPECTED["moe"])


def test_routing():
    routing, state = torch.load(FOLDER / "routing.pt"), torch.load(FOLDER / "moe_state.pt")
    assert torch.equal(routing.selection_bias, state["selection_bias"])
    chosen = gmg.select_experts(HIDDEN[:, :4].float(), routing)
    torch.testing.assert_close(chosen, EXPECTED["routing"])


@pytest.mark.parametrize("joined", ["", "_joined"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_tensor", "fp8_channel", "fp8_block"])
def test_weights(format, joined):
    weight = torch.load(FOLDER / "weights.pt")[format + joined]
    values, product = EXPECTED[format + joined]
    kind, _, granularity = format.partition("_")
    assert type(weight).__name__ == f"{kind.capitalize()}Weight"
    assert getattr(weight, "granularity", "") == granularity
    assert torch.equal(weight.dequantize(torch.float32), values)
    assert_result(gmg.moe_group_gemm(HIDDEN, weight, torch.tensor([2, 3])), product)
    if joined:
        with pytest.raises(ValueError, match=r"^gate: must be one projection"):
            gmg.concat_gate_up(weight, weight)


def test_a_whole_model_with_packed_experts(tmp_path):
    """transformers 5.17 built it, and only that version is bound to save it again."""
    transformers = pytest.importorskip("transformers")
    models = [torch.load(FOLDER / "model.pt", weights_only=False)]
    if transformers.__version__.startswith("5.17."):
        models[0].save_pretrained(tmp_path)
        models.append(gmg.integrations.transformers.from_pretrained(tmp_path, progress=False))
    for model in models:
        experts = model.model.layers[0].mlp.experts
        assert len(experts.state_dict()) == 6
        values = [weight.quantized.dequantize(torch.float32) for weight in experts.parameters()]
        torch.testing.assert_close(values, EXPECTED["model"], rtol=0, atol=0)
