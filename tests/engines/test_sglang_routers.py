"""Routing rules, activations and factors in SGLang's blocks, eager and compiled."""

from contextlib import ExitStack

import pytest
import torch
from exact_layer import assert_near, exact_experts
from expert_cases import LIMIT, SCHEMES, E, Experts, H, I
from routing_cases import exact_selection
from sglang_models import (  # noqa: F401
    CAPTURED,
    DEVICE,
    OLD,
    Checkpoint,
    K,
    server_fixture,
    tokens,
    with_arguments,
)

from grouped_moe_gemm import Routing, SwiGLU

# isort: split
from sglang.srt.compilation.torch_compile_decoration import _to_torch
from sglang.srt.layers.moe import utils as moe
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_executor.runner_backend_utils import tc_piecewise_cuda_graph as piecewise

WHOLE, SELECTION = "router and experts", "top-k and experts"
MIXTRAL = ("w1", "w3", "w2")
BIAS = torch.linspace(-0.2, 0.2, E)


@pytest.mark.parametrize(
    ("family", "fields", "routing"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, Routing(K, renormalize=False)),
        ("qwen2_moe", {}, Routing(K)),
        ("mixtral", {}, Routing(K)),
    ],
)
def test_a_block_with_its_router(server, family, fields, routing):
    checkpoint, hidden = (
        Checkpoint.random(names=MIXTRAL if family == "mixtral" else None),
        tokens(24),
    )
    served = server.build(family, **fields).load(checkpoint.tensors)
    assert served.outcome == WHOLE
    checkpoint.assert_result(served(hidden), hidden, routing)


def test_the_rule_of_deepseek_v2(server):
    rule = {
        "topk_method": "group_limited_greedy",
        "scoring_func": "softmax",
        "norm_topk_prob": False,
    }
    (checkpoint, _), hidden = Checkpoint.deepseek(), tokens(24)
    del checkpoint.tensors["gate.e_score_correction_bias"]
    served = server.build("deepseek_v3", **rule).load(checkpoint.tensors)
    assert served.outcome == WHOLE
    checkpoint.assert_result(served(hidden), hidden, Routing(K, "softmax", False, 2.5, 4, 2))


def test_deepseek_v3_follows_its_bias(server):
    served, hidden = server.build("deepseek_v3"), tokens(24)
    assert served.outcome == WHOLE
    for _ in range(2):
        checkpoint, routing = Checkpoint.deepseek()
        checkpoint.assert_result(served.load(checkpoint.tensors)(hidden), hidden, routing)
    assert served(hidden[:0]).shape == (0, H)


@pytest.mark.parametrize("fused", [False, True])
def test_deepseeks_shared_expert_counts_once_and_without_the_factor(server, monkeypatch, fused):
    (checkpoint, routing), hidden = Checkpoint.deepseek(), tokens(24)
    shared = Experts.random(lambda name, weight: ({name: weight}, weight), sizes=(1, I, H))
    settings = {"enforce_shared_experts_fusion": fused, "disable_shared_experts_fusion": not fused}
    if fused and not OLD:  # there the scheduler decides, before it builds the model
        layout = moe.SharedExpertsConfig(num_fused_shared_experts=1)
        monkeypatch.setattr(moe, "default_shared_experts_config", lambda _: layout)
    served = server.build("deepseek_v3", settings=settings)
    assert served.layer.num_local_experts == E + fused
    assert served.outcome == ("experts alone, since shared experts take slots" if fused else WHOLE)
    served.load(
        checkpoint.tensors | {f"shared_experts{k[1:]}": v for k, v in shared.tensors.items()}
    )

    logits, x = checkpoint.logits(hidden), hidden.cpu().double()
    weights, ids, clear = exact_selection(logits, routing)
    routed, _ = exact_experts(x, checkpoint.experts.w13, checkpoint.experts.w2, weights, ids)
    extra, _ = exact_experts(x, shared.w13, shared.w2, torch.ones(24, 1), torch.zeros(24, 1))
    got = served.given_logits(hidden, logits) if fused else served(hidden)
    assert_near(got.cpu()[clear], (routed + extra)[clear], 2 * LIMIT)


@pytest.mark.parametrize("family", ["olmoe", "glm4_moe"])
def test_other_blocks_keep_their_gate(server, family):
    """GLM's is FP32."""
    checkpoint, routing = Checkpoint.deepseek()
    if family == "olmoe":
        checkpoint, routing = Checkpoint.random(), Routing(K, renormalize=False)
    served, hidden = server.build(family).load(checkpoint.tensors), tokens(24)
    assert served.outcome == SELECTION
    logits = served.block.gate(hidden)
    logits = logits[0] if family == "olmoe" else logits
    checkpoint.assert_result(served(hidden), hidden, routing, logits.cpu())


GROUPS = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
RULES = {
    "sigmoid": ({"scoring_func": "sigmoid"}, Routing(K, "sigmoid")),
    "biased-sigmoid": (
        {"scoring_func": "sigmoid", "correction_bias": BIAS},
        Routing(K, "sigmoid", selection_bias=BIAS),
    ),
    "sqrt-softplus": (
        {"scoring_func": "sqrtsoftplus", "correction_bias": BIAS},
        Routing(K, "sqrt_softplus", selection_bias=BIAS),
    ),
    "grouped-sigmoid": (
        GROUPS | {"scoring_func": "sigmoid"},
        Routing(K, "sigmoid", num_groups=2),
    ),
    "groups-and-bias-mean-sigmoid": (
        GROUPS | {"correction_bias": BIAS},
        Routing(K, "sigmoid", num_groups=2, selection_bias=BIAS),
    ),
    "groups-that-are-off": (GROUPS | {"use_grouped_topk": False}, Routing(K)),
    "factor-that-is-off": ({"routed_scaling_factor": 3.0}, Routing(K)),
    "factor-in-the-weights": (
        GROUPS | {"routed_scaling_factor": 3.0, "apply_routed_scaling_factor_on_output": True},
        Routing(K, scale=3.0, num_groups=2),
    ),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("ours", [True, False])
def test_a_rule_is_what_sglang_means_by_it(server, monkeypatch, rule, ours):
    """Our selection and SGLang's own both give the reference."""
    if OLD and not ours and (rule, DEVICE) == ("sigmoid", "cuda"):
        pytest.skip("the kernel of 0.5.17 needs a bias")
    arguments, routing = RULES[rule]
    if "correction_bias" in arguments:
        arguments = arguments | {"correction_bias": BIAS.to(DEVICE)}
    with_arguments(monkeypatch, "topk", **arguments)
    checkpoint, hidden = Checkpoint.random(), tokens(24)
    served = server.build(settings={} if ours else CAPTURED).load(checkpoint.tensors)
    assert served.outcome == (WHOLE if ours else "experts alone, since ids are captured")
    got = served.given_logits(hidden, checkpoint.logits(hidden))
    checkpoint.assert_result(got, hidden, routing)


@pytest.mark.parametrize("settings", [{}, CAPTURED])
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"routed_scaling_factor": 2.5}, {}),
        ({"swiglu_limit": 1.5}, {"activation": SwiGLU(1.5)}),
        (
            {"gemm1_alpha": 1.3, "gemm1_clamp_limit": 2.0, "gate_up_interleaved": False},
            {"activation": SwiGLU(2, 1.3, 1)},
        ),
        ({"activation": "gelu_tanh"}, {"activation": "gelu_tanh"}),
        ({"activation": "relu2", "is_gated": False}, {"activation": "relu2"}),
        ({"apply_router_weight_on_input": True}, {"apply_router_weight_on_input": True}),
    ],
)
def test_the_options_of_a_layer(server, monkeypatch, arguments, options, settings):
    with_arguments(monkeypatch, "experts", **arguments)
    names = ("up_proj", "down_proj") if "is_gated" in arguments else None
    checkpoint, hidden = Checkpoint.random(names=names), tokens(24)
    served = server.build(settings=settings).load(checkpoint.tensors)
    routing = Routing(K, scale=arguments.get("routed_scaling_factor", 1))
    got = served.given_logits(hidden, checkpoint.logits(hidden))
    checkpoint.assert_result(got, hidden, routing, **options)


@pytest.mark.skipif(OLD, reason="0.5.17 always leaves the factor to the runner on Hopper")
def test_a_factor_that_the_top_k_has_taken_is_not_applied_again(server):
    (checkpoint, routing), hidden = Checkpoint.deepseek("compressed-mxfp4"), tokens(24)
    quantization = SCHEMES["compressed-mxfp4"][0]
    served = server.build("deepseek_v3", quantization, default_backend="marlin")
    assert served.block.topk.topk_config.apply_routed_scaling_factor_on_output
    served.load({name.removesuffix("_packed"): t for name, t in checkpoint.tensors.items()})
    checkpoint.assert_result(served(hidden), hidden, routing)


def test_padded_rows_have_no_experts_and_spoil_nothing(server):
    checkpoint, hidden = Checkpoint.random(), tokens(12)
    served = server.build(settings=CAPTURED).load(checkpoint.tensors)
    weights, ids, _ = exact_selection(checkpoint.logits(hidden), Routing(K))
    hidden[9:], weights[9:], ids[9:] = torch.nan, torch.nan, -1
    got = served.layer(
        hidden, StandardTopKOutput(weights.float().to(DEVICE), ids.int().to(DEVICE), None)
    )
    checkpoint.assert_result(got[:9], hidden[:9])
    assert not got[9:].any()


def test_a_call_with_a_mask_goes_to_sglangs_selection(server):
    served, hidden = server.build("olmoe"), tokens(12)
    calls = []
    served.block.topk._forward_method = lambda *args, **more: calls.append(more)
    served.block.topk(hidden, hidden[:, :E], num_token_non_padded=9)
    assert calls == [{"num_token_non_padded": 9}]


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3_moe", {}), ("olmoe", {}), ("qwen3_moe", CAPTURED)]
)
@pytest.mark.parametrize("pieces", [False, True])
def test_compiled_blocks_give_the_eager_result_after_an_update(server, family, settings, pieces):
    """As --enable-torch-compile traces a block, and as piecewise graphs do."""
    served = server.build(family, settings=settings).load(Checkpoint.random().tensors)
    if pieces and served.outcome != WHOLE and DEVICE == "cpu":
        pytest.skip("SGLang's operator for pieces takes CUDA tensors only")
    served(tokens(1))  # the warm-up
    torch.compiler.reset()
    compiled = torch.compile(served.block, fullgraph=True, dynamic=True, backend="aot_eager")
    _to_torch(served.block, reverse=False, num_tokens=1)
    with ExitStack() as stack:
        if pieces:
            stack.enter_context(piecewise.enable_tc_piecewise_cuda_graph())
            stack.enter_context(
                piecewise.set_tc_piecewise_forward_context(None, [], None, [served.layer], [])
            )
        for count in (5, 40):
            hidden = tokens(count)
            assert torch.equal(compiled(hidden), served(hidden))
            served.update(Checkpoint.random().tensors)
