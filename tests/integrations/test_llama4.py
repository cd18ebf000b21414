"""Llama 4, whose experts have no interface in transformers, on our layer."""

import copy
import pickle

import pytest
import torch
from checkpoint_cases import EXPERT, SCHEMES, encoded, saved, small_model, write
from exact_layer import assert_near
from model_cases import OURS, Operators
from packed_cases import IDS, assert_same_model, load, logits, packed_in, packed_model
from transformers import AutoModelForCausalLM

from grouped_moe_gemm.integrations.transformers import register


@pytest.fixture(autouse=True)
def registered():
    register()


def runs_ours(model):
    with Operators() as operators:
        logits(model)
    return any("fused_experts" in name for name in operators.names)


@pytest.mark.parametrize("top_k", [1, 2])
def test_a_block_gives_transformers_results_and_gradients(top_k, device):
    theirs = small_model("llama4_text", num_experts_per_tok=top_k).to(device)
    ours = copy.deepcopy(theirs)
    ours.set_experts_implementation(OURS)
    x, found = torch.randn(2, 9, 64).to(device, torch.bfloat16).requires_grad_(), []
    for model in (ours, theirs):
        block = model.model.layers[0].feed_forward
        y, router_logits = block(x)
        gradients = torch.autograd.grad(y.float().square().sum(), [x, *block.parameters()])
        found.append([y, router_logits, *gradients])
    for one, other in zip(*found, strict=True):
        assert_near(one, other, 0.02)


@pytest.mark.parametrize("family", ["llama4_text", "llama4"])
def test_every_route_selects_our_layer_and_one_can_go_back(family, tmp_path):
    model = small_model(family, num_hidden_layers=1)  # so that rounding changes no routing
    model.save_pretrained(tmp_path)
    want, kind = logits(model), type(model)
    assert not runs_ours(model)
    model.set_experts_implementation(OURS)
    for one in (
        model,
        pickle.loads(pickle.dumps(model)),
        kind.from_pretrained(tmp_path, experts_implementation=OURS),
        load(tmp_path),
    ):
        assert runs_ours(one)
        assert_near(logits(one), want, 0.02)
        one.set_experts_implementation("eager")
        assert not runs_ours(one) and torch.equal(logits(one), want)


def test_it_compiles_as_one_graph():
    config = small_model("llama4_text").config
    model = AutoModelForCausalLM.from_config(config, experts_implementation=OURS)
    block, x = model.model.layers[0].feed_forward, torch.randn(1, 5, 64).bfloat16()
    assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x)[0], block(x)[0])


def test_mavericks_fp8_layout_of_a_matrix_for_each_expert_stays_packed(tmp_path, device):
    config, tensors = saved(small_model("llama4_text", num_hidden_layers=1), tmp_path / "plain")
    for key in [key for key in tensors if ".experts." in key]:
        layer, _, name = key.rpartition(".")
        names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
        for expert, matrix in enumerate(tensors.pop(key).mT):
            for one, rows in zip(names, matrix.chunk(len(names)), strict=True):
                tensors[f"{layer}.{expert}.{one}.weight"] = rows
    scheme, encode, *_ = SCHEMES["compressed-channel"]
    held, values = encoded(tensors, {EXPERT: encode})
    model = load(write(tmp_path / "fp8", held, config, scheme), device=device)
    assert len(packed_in(model)) == 2
    want = load(write(tmp_path / "values", values, config), device=device)
    assert_near(logits(model), logits(want), 0.02)
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(load(tmp_path / "saved", device=device), model)


def test_adapters_on_packed_experts_get_gradients(tmp_path):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_parameters=targets, target_modules=[], init_lora_weights=False
    )
    model = peft.get_peft_model(packed_model(tmp_path, "nvfp4", "llama4_text"), config)
    assert runs_ours(model)
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert [bool(p.grad.any()) for p in model.parameters() if p.requires_grad] == 8 * [True]
