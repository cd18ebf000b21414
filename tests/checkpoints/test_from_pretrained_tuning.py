"""What `from_pretrained` takes for fine-tuning: other settings, and a new head."""

import pytest
import torch
import transformers
from checkpoint_cases import saved, small_model, write
from packed_cases import IDS, assert_same_model, load, packed_in, packed_model
from transformers import AutoConfig, AutoModelForSequenceClassification

CLASSIFIER = {"model_class": AutoModelForSequenceClassification}


@pytest.fixture
def folder(tmp_path):
    saved(small_model("qwen3_moe"), tmp_path)
    return tmp_path


def test_overrides_give_the_model_that_transformers_loads_with_them(folder):
    changes = {"num_experts_per_tok": 3, "output_router_logits": True, "use_cache": False}
    changes |= {"router_aux_loss_coef": 0.5, "pad_token_id": 4, "torch_dtype": torch.float16}
    ours = load(folder, **changes)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, **changes)
    assert ours.dtype == torch.float16 and ours.generation_config.pad_token_id == 4
    assert ours.config.to_dict() == theirs.config.to_dict()
    found, want = (model(input_ids=IDS, labels=IDS) for model in (ours, theirs))
    torch.testing.assert_close(found.aux_loss.float(), want.aux_loss.float(), rtol=0.01, atol=0)
    torch.testing.assert_close(found.logits, want.logits, rtol=0, atol=2e-3)


def test_an_override_reaches_the_language_model_beside_a_tower(tmp_path):
    saved(small_model("qwen3_5_moe"), tmp_path)
    for options in ({}, {"model_class": transformers.AutoModelForCausalLM}):
        model = load(tmp_path, num_experts_per_tok=1, **options)
        assert {m.top_k for m in model.modules() if hasattr(m, "top_k")} == {1}


def test_a_config_may_be_given_and_is_left_as_it_is(tmp_path):
    want = packed_model(tmp_path, "block-fp32")
    config = AutoConfig.from_pretrained(tmp_path / "source", attn_implementation="eager")
    config.attention_dropout, before = 0.25, config.to_dict() | {"attention_dropout": 0.25}
    model = load(tmp_path / "source", config=config, use_cache=False)
    assert (model.config.attention_dropout, model.config.use_cache) == (0.25, False)
    assert model.config._attn_implementation == "eager" and config.to_dict() == before
    torch.testing.assert_close(model.state_dict(), want.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantise": "fp8"}, TypeError, "quantise: is neither an option .* of Qwen3MoeConfig"),
        ({"quantization_config": {}}, TypeError, "quantization_config: is neither an option"),
        ({"num_labels": 10**9}, ValueError, "overrides: num_labels must be a whole number"),
        (
            {"num_experts_per_tok": 5},
            ValueError,
            "json with num_experts_per_tok: a token's experts",
        ),
        ({"torch_dtype": torch.float32}, ValueError, "dtype: must be torch.bfloat16"),
        ({"experts_implementation": "eager"}, ValueError, "experts_implementation: must be"),
        ({"config": "config.json"}, ValueError, "config: must be a transformers config"),
        ({"vocab_size": 100}, ValueError, r"shape must be \[100, 64\]; got \[96, 64\]"),
        ({"moe_intermediate_size": 64, "ignore_mismatched_sizes": True}, ValueError, "shape must"),
    ],
)
def test_bad_settings_are_refused(options, error, message, folder):
    with pytest.raises(error, match=message):
        load(folder, **options)


@pytest.mark.filterwarnings("ignore:.*has no place")
def test_a_new_head_is_trained_saved_and_replaced(folder, tmp_path_factory, device):
    base, tuned = load(folder, "nvfp4", device), tmp_path_factory.mktemp("tuned")
    with pytest.warns(UserWarning, match="no values for score.weight, which are initialised"):
        model = load(folder, "nvfp4", device, num_labels=3, **CLASSIFIER)
    assert_same_model(model.model, base.model)
    assert 0.5 < model.score.weight.float().std() / model.config.initializer_range < 1.5
    model(input_ids=IDS.to(device), labels=torch.tensor([0, 2], device=device)).loss.backward()
    assert model.score.weight.grad.shape == (3, 64) and model.score.weight.grad.any()

    model.save_pretrained(tuned)
    assert_same_model(load(tuned, device=device), model)
    with pytest.raises(ValueError, match=r"score.weight: shape must be \[5, 64\]"):
        load(tuned, num_labels=5)
    with pytest.warns(UserWarning, match="no values for score.weight"):
        other = load(tuned, device=device, num_labels=5, ignore_mismatched_sizes=True)
    assert other.score.weight.shape == (5, 64) and len(packed_in(other)) == 4
    assert_same_model(other.model, base.model)


@pytest.mark.filterwarnings("ignore:.*has no (place|values)")
def test_only_a_head_for_another_task_may_be_missing(folder, tmp_path_factory):
    config, tensors = saved(small_model("qwen3_moe"), folder)
    named = config | {"architectures": ["Qwen3MoeForSequenceClassification"]}
    for lacking, settings, options in [
        ("model.norm.weight", config, CLASSIFIER),
        ("score.weight", named, CLASSIFIER),
        ("lm_head.weight", named, {"model_class": transformers.AutoModelForCausalLM}),
    ]:
        rest = {name: tensor for name, tensor in tensors.items() if name != lacking}
        with pytest.raises(ValueError, match=lacking):
            load(write(tmp_path_factory.mktemp("lacking"), rest, settings), **options)
