"""Each of vLLM's routing rules gives the float64 result, and on a GPU what vLLM's router gives."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from exact_layer import assert_near
from expert_cases import E, H
from vllm_layers import (
    DEVICE,
    IS_OLD,
    Checkpoint,
    ReplicatedLinear,
    Served,
    engine_config,
    fused_moe,
    logged,
    stock,
)

import grouped_moe_gemm as gmg

BIAS = torch.linspace(-0.2, 0.2, 32)[torch.randperm(32, generator=torch.Generator().manual_seed(0))]
BIASED = {"e_score_correction_bias": BIAS, "routed_scaling_factor": 2.5}
OURS = {"selection_bias": BIAS, "scale": 2.5}


def grouped(groups, top):
    return {"use_grouped_topk": True, "num_expert_group": groups, "topk_group": top}


# The arguments of vLLM's layer, and of `Routing`.
RULES = {
    "softmax": ({}, {}),
    "unnormalised": ({"renormalize": False}, {"renormalize": False}),
    "sigmoid": ({"scoring_func": "sigmoid"}, {"scoring": "sigmoid"}),
    "biased-softmax": (BIASED, OURS),
    "biased-sigmoid": (BIASED | {"scoring_func": "sigmoid"}, OURS | {"scoring": "sigmoid"}),
    "deepseek-v2": (
        grouped(4, 2) | {"renormalize": False, "routed_scaling_factor": 16.0},
        {"num_groups": 4, "top_groups": 2, "renormalize": False, "scale": 16},
    ),
    "deepseek-v3": (
        grouped(4, 2) | BIASED | {"scoring_func": "sigmoid"},
        OURS | {"scoring": "sigmoid", "num_groups": 4, "top_groups": 2},
    ),
    "deepseek-v4": (BIASED | {"scoring_func": "sqrtsoftplus"}, OURS | {"scoring": "sqrt_softplus"}),
    "kimi-k2": (
        grouped(1, 1) | BIASED | {"scoring_func": "sigmoid"},
        OURS | {"scoring": "sigmoid"},
    ),
}


class Fp32Gate(ReplicatedLinear):
    """Its logits are not rounded, so they have no ties."""

    def forward(self, hidden):
        return hidden.float() @ self.weight.float().T, None


def serve_rule(checkpoint, rule, **more):
    options = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in RULES[rule][0].items()}
    return checkpoint.serve(num_experts=32, top_k=4, intermediate_size=32, **options, **more)


def fp32_gate():
    return Fp32Gate(H, 32, bias=False)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("gate", "taken"),
    [
        ({}, "router and experts"),
        ({"gate": fp32_gate}, "top-k and experts"),
        ({"gate": fp32_gate, "inner_gate": False}, "top-k and experts"),
    ],
    ids=["plain-gate", "other-gate", "given-logits"],
)
def test_each_rule(rule, gate, taken):
    checkpoint = Checkpoint(sizes=(32, 32, H))
    served = serve_rule(checkpoint, rule, **gate)
    assert taken in served.log[0]
    for tokens in (1, 40):
        hidden = checkpoint.hidden(tokens)
        checkpoint.check(served(hidden), hidden, gmg.Routing(4, **RULES[rule][1]))


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_recorded_choices_are_vllms_and_give_the_same(rule):
    checkpoint, recorded = Checkpoint(sizes=(32, 32, H)), []
    served, hidden = serve_rule(checkpoint, rule, gate=fp32_gate), checkpoint.hidden(40)
    ours = served(hidden)
    served.runner.router.set_capture_fn(recorded.append)
    with logged() as lines:
        assert_near(served(hidden), ours, 0.004)
    assert recorded[0].shape == (40, 4)
    assert len(lines) == 1 and "experts alone, since the choice of experts is recorded" in lines[0]


def test_a_bias_of_the_gate():
    checkpoint, bias = Checkpoint(), torch.randn(E).bfloat16()
    checkpoint.tensors["gate.bias"] = bias
    served, hidden = checkpoint.serve(gate=lambda: ReplicatedLinear(H, E)), checkpoint.hidden(9)
    assert "router and experts" in served.log[0]
    checkpoint.check(served(hidden), hidden, gmg.Routing(2, logit_bias=bias))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_gate_linear_is_never_rounded(dtype):
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    checkpoint = Checkpoint()
    weight = checkpoint.tensors["gate.weight"] = (torch.randn(E, H) / 16).to(dtype)
    checkpoint.tensors["gate.bias"] = torch.zeros(E)  # vLLM's special kernels take none
    served = checkpoint.serve(gate=lambda: GateLinear(H, E, True, torch.float32, dtype))
    assert "router and experts" in served.log[0]
    hidden = checkpoint.hidden(9)
    checkpoint.check(served(hidden), hidden, logits=hidden.double() @ weight.double().T)


def test_a_hook_on_the_gate_still_runs():
    checkpoint = Checkpoint()
    served, hidden, logits = checkpoint.serve(), checkpoint.hidden(9), torch.randn(9, E)
    served.model.gate.register_forward_hook(lambda *_: (logits.to(DEVICE), None))
    checkpoint.check(served(hidden), hidden, logits=logits)


def test_llama_4():
    from vllm.model_executor.models.llama4 import Llama4MoE

    checkpoint, on_input = Checkpoint(), {"apply_router_weight_on_input": True}
    rule = {
        "top_k": 1,
        "renormalize": False,
        "custom_routing_function": Llama4MoE.custom_routing_function,
    }
    served, hidden = checkpoint.serve(**rule, **on_input), checkpoint.hidden(9)
    assert "router and experts" in served.log[0]
    checkpoint.check(served(hidden), hidden, gmg.Routing(1, "sigmoid", False), **on_input)


def test_gemma_4():
    from vllm.model_executor.models import gemma4

    checkpoint, scale = Checkpoint(), torch.rand(E).bfloat16() + 0.5
    sizes = SimpleNamespace(
        hidden_size=H, num_experts=E, top_k_experts=2, moe_intermediate_size=256, rms_norm_eps=1e-6
    )
    with stock():
        make = gemma4.Gemma4MoE if IS_OLD else gemma4.Gemma4Router
        owner = Served(engine_config(), lambda _: make(sizes, prefix="model.layers.0.moe")).model
    owner.per_expert_scale.data.copy_(scale)
    function = owner.experts.router.custom_routing_function if IS_OLD else owner.routing_function
    served, hidden = checkpoint.serve(custom_routing_function=function), checkpoint.hidden(9)
    assert "router and experts" in served.log[0]
    checkpoint.check(served(hidden), hidden, gmg.Routing(2, scale=scale))


def test_a_rule_that_we_do_not_know_stays_the_models():
    def worst(hidden_states, gating_output, topk, renormalize):
        values, ids = (-gating_output).topk(topk)
        return values.softmax(-1), ids

    checkpoint = Checkpoint(sizes=(32, 256, H))
    served = checkpoint.serve(num_experts=32, gate=fp32_gate, custom_routing_function=worst)
    assert "experts alone, since the model routes by" in served.log[0]
    hidden = checkpoint.hidden(9)
    checkpoint.check(served(hidden), hidden, logits=-hidden.double() @ checkpoint.gate.double().T)


@pytest.fixture
def second_stream(monkeypatch):
    """On the CPU, a stream that does nothing, so that vLLM takes the same branches."""
    if DEVICE.type == "cpu":
        for name in ("aux_stream", "current_stream"):
            monkeypatch.setattr(fused_moe.runner.shared_experts, name, MagicMock())
        for owner, name in (
            (torch.cuda, "stream"),
            (torch.cuda, "Event"),
            (torch.Tensor, "record_stream"),
        ):
            monkeypatch.setattr(owner, name, MagicMock())


@pytest.mark.parametrize("tokens", [4, 300])  # the second stream serves up to 256
def test_an_unknown_shared_expert_stays_vllms_and_the_scale_applies_once(tokens, second_stream):
    if IS_OLD:
        on_output = {"apply_routed_scale_to_output": True}
    else:
        on_output = {"routed_scale_mode": fused_moe.layer.RoutedScaleMode.OUTPUT_FP16_GUARD}
    checkpoint, shared = Checkpoint(), torch.nn.Tanh()
    served = checkpoint.serve(shared_experts=shared, routed_scaling_factor=4.0, **on_output)
    assert "router and experts (without the shared expert, since it is a Tanh)" in served.log[0]
    for hidden in (checkpoint.hidden(tokens), checkpoint.hidden(tokens)):
        routed = served(hidden).cpu().float() - shared(hidden).float()
        checkpoint.check(routed, hidden, gmg.Routing(2, scale=4))
