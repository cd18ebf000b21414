"""Whole transformers models: families that cannot run our experts, and PyTorch's modes."""

import pytest
import torch
import transformers
from call_cases import assert_same_results
from model_cases import OURS, VOCABULARY, experts_in, small_model
from test_modes import no_forward_mode, selective
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from grouped_moe_gemm.integrations.transformers import from_pretrained, register

SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16,
}  # fmt: skip
OTHER_FAMILIES = {
    "jetmoe": {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32,
               "num_hidden_layers": 1, "num_key_value_heads": 2, "kv_channels": 16},
    "dbrx": {"vocab_size": VOCABULARY, "d_model": 32, "n_layers": 1, "n_heads": 2,
             "attn_config": {"rope_theta": 1e4}, "ffn_config": {"ffn_hidden_size": 32}},
    "llama": SIZES,
}  # fmt: skip


@pytest.fixture(autouse=True)
def registered():
    register()


def refused():
    return pytest.raises(ValueError, match=f'experts_implementation: "{OURS}" needs a model whose')


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_a_family_outside_the_interface_is_refused_by_every_route(family, tmp_path):
    def config(**options):
        return AutoConfig.for_model(family, **OTHER_FAMILIES[family], **options)

    model = AutoModelForCausalLM.from_config(config())
    model.save_pretrained(tmp_path)
    before = model.get_experts_implementation()
    for name in (OURS, {"": OURS}):
        with refused():
            model.set_experts_implementation(name)
    assert model.get_experts_implementation() == before
    with refused():
        AutoModelForCausalLM.from_config(config(), experts_implementation=OURS)
    with refused():
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=OURS)
    with refused():
        type(model)(config(experts_implementation=OURS))
    with pytest.raises(ValueError, match="experts"):
        from_pretrained(tmp_path, device="cpu", progress=False)


def test_a_tower_without_experts_may_stand_beside_one_with_them():
    def build(name):
        config = transformers.Qwen3VLMoeConfig(
            text_config=SIZES | {"num_experts": 4, "num_experts_per_tok": 2},
            vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2},
        )
        return AutoModel.from_config(config, experts_implementation=name)

    switched = build("eager")
    switched.set_experts_implementation(OURS)
    for model in (build(OURS), build({"text_config": OURS}), switched):
        assert [m.config._experts_implementation for m in experts_in(model)] == [OURS]
    with refused():
        build({"vision_config": OURS})


@pytest.mark.parametrize("family", ["qwen3_moe", "phimoe"])  # fused, and not
def test_a_models_gradients_are_alike_in_every_mode(family):
    model, ids = small_model(family), torch.arange(3, 12)[None]
    trained = {name: p for name, p in model.named_parameters() if "experts" in name}

    def loss(parameters):
        options = {"labels": ids, "use_cache": False}
        return torch.func.functional_call(model, parameters, ids, options).loss

    by_func = tuple(torch.func.grad(loss)(trained).values())
    for one in (loss, selective(lambda _: model(ids, labels=ids, use_cache=False).loss, "ours")):
        assert_same_results(torch.autograd.grad(one(trained), list(trained.values())), by_func)
    with no_forward_mode():
        torch.func.jvp(loss, (trained,), (trained,))


@pytest.mark.parametrize("family", ["qwen3_moe", "phimoe"])
def test_grad_passes_through_packed_experts(family, tmp_path):
    small_model(family, implementation="eager").save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, "nvfp4", device="cpu", progress=False)
    ids, named = torch.arange(3, 12)[None], dict(model.named_parameters())
    weight = named.pop(name := "model.embed_tokens.weight").requires_grad_()

    def loss(weight):
        return torch.func.functional_call(model, named | {name: weight}, ids, {"labels": ids}).loss

    assert_same_results(torch.func.grad(loss)(weight), torch.autograd.grad(loss(weight), weight))
