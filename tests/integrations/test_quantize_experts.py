"""Quantising a model that is in memory gives what loading it with `quantize` does."""

import copy

import pytest
import torch
import transformers
from checkpoint_cases import small_model
from packed_cases import assert_same_model, load, logits, packed_in, packed_model

from grouped_moe_gemm.integrations.transformers import quantize_experts

EXPERTS = "model.layers.1.mlp.experts"


@pytest.mark.parametrize(
    ("quantize", "family"),
    [
        ("nvfp4", "qwen3_moe"), ("fp8", "mixtral"), ("mxfp4", "gpt_oss"), ("int4", "deepseek_v3"),
        ("nvfp4", "nemotron_h"), ("int4", "llama4_text"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("loader", ["ours", "transformers"])
def test_it_is_as_if_loaded_quantised(quantize, family, loader, device, tmp_path):
    want = packed_model(tmp_path, quantize, family, device)
    if loader == "ours":
        model = load(tmp_path / "plain", device=device)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain").to(device)
    assert quantize_experts(model, quantize) is model
    assert_same_model(model, want)
    assert len(model._load_state_dict_pre_hooks) == len(want._load_state_dict_pre_hooks)
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(load(tmp_path / "saved", device=device), want)


def test_tied_experts_stay_tied_and_packed_ones_stay_as_they_are(tmp_path):
    model, plain = packed_model(tmp_path, "fp8"), load(tmp_path / "plain")
    first, second = (layer.mlp.experts for layer in model.model.layers)
    first.down_proj = second.down_proj = plain.get_submodule(EXPERTS).down_proj
    kept = first.gate_up_proj
    quantize_experts(model, "int4", quantize_activations=True)
    assert first.gate_up_proj is kept and first.down_proj is second.down_proj
    assert type(first.down_proj.quantized).__name__ == "Int4Weight"
    assert first.quantize_activations is True and logits(model).isfinite().all()


def test_an_error_in_the_last_layer_leaves_the_model_as_it_was():
    model = small_model("qwen3_moe")
    model.get_submodule(EXPERTS).down_proj.data[3, 0, 0] = torch.inf
    before, implementation = copy.deepcopy(model), model.get_experts_implementation()
    with pytest.raises(ValueError, match=f"model: {EXPERTS}.down_proj: cannot be quantised"):
        quantize_experts(model, "nvfp4")
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert not packed_in(model) and model.get_experts_implementation() == implementation


def test_bad_arguments_are_refused(tmp_path):
    model = small_model("qwen3_moe")
    for arguments, options, message in [
        ((model, None), {}, "quantize: must be one of"),
        ((model.model.layers[0], "fp8"), {}, "model: must be a transformers model"),
        ((model, "nvfp4"), {"quantize_activations": True}, "quantize_activations: True needs"),
        ((packed_model(tmp_path), "fp8"), {}, "model: must have unquantised experts"),
        ((copy.deepcopy(model).to("meta"), "fp8"), {}, "must be an ordinary parameter in memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            quantize_experts(*arguments, **options)
