"""Routing rules, activations and factors in SGLang's blocks, eager and compiled."""

from contextlib import ExitStack

import pytest
import torch
from expert_cases import SCHEMES, E, H
from routing_cases import exact_selection
from sglang_models import (  # noqa: F401
    CAPTURED,
    DETERMINISTIC,
    DEVICE,
    OLD,
    WHOLE,
    WITH_SHARED,
    Checkpoint,
    K,
    server_fixture,
    tokens,
    with_arguments,
)

from grouped_moe_gemm import Routing, SiTU, SwiGLU, SwiGLUStep
from grouped_moe_gemm.integrations.sglang import _experts, _routers

# isort: split
from sglang.srt.compilation.torch_compile_decoration import _to_torch
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_executor.runner_backend_utils import tc_piecewise_cuda_graph as piecewise

SELECTION = "top-k and experts"
EXPERT_PARALLEL = {"moe_ep_size": 2}
only_new = pytest.mark.skipif(OLD, reason="0.5.17 holds this weight in 16 bits")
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
    assert served.outcome == WITH_SHARED
    checkpoint.assert_result(served(hidden), hidden, Routing(K, "softmax", False, 2.5, 4, 2))


def test_deepseek_v3_follows_its_bias(server):
    served, hidden = server.build("deepseek_v3"), tokens(24)
    assert served.outcome == WITH_SHARED
    for _ in range(2):
        checkpoint, routing = Checkpoint.deepseek()
        checkpoint.assert_result(served.load(checkpoint.tensors)(hidden), hidden, routing)
    assert served(hidden[:0]).shape == (0, H)


def test_other_blocks_keep_their_gate(server):
    checkpoint, hidden = Checkpoint.random(), tokens(24)
    served = server.build("olmoe").load(checkpoint.tensors)
    assert served.outcome == SELECTION
    logits, _ = served.block.gate(hidden)
    checkpoint.assert_result(served(hidden), hidden, Routing(K, renormalize=False), logits.cpu())


@pytest.mark.parametrize("family", ["minimax_m2", pytest.param("glm4_moe", marks=only_new)])
def test_an_fp32_router_is_not_rounded(server, family):
    """Its rows share a part so large that BF16 would lose their differences."""
    checkpoint, routing = Checkpoint.deepseek()
    if family == "minimax_m2":
        checkpoint, bias = Checkpoint.random(names=MIXTRAL), routing.selection_bias
        checkpoint.tensors["e_score_correction_bias"] = bias
        routing = Routing(K, "sigmoid", selection_bias=bias)
    hidden, common = tokens(24), torch.tensor([16.0, -16.0]).repeat(H // 2)
    hidden[:, 1::2] = hidden[:, ::2]
    checkpoint.router = checkpoint.tensors["gate.weight"] = torch.randn(E, H) / 16 + common
    served = server.build(family).load(checkpoint.tensors)
    assert served.block.gate.weight.dtype == torch.float32
    assert served.outcome.startswith("router")
    checkpoint.assert_result(served(hidden), hidden, routing)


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
        ({"activation": "gelu"}, {"activation": "gelu"}),
        ({"gemm1_clamp_limit": 0.5}, {"activation": SwiGLUStep(0.5)}),
        ({"activation": "situ"}, {"activation": SiTU(4)}),
        (
            {"activation": "situ", "gemm1_alpha": 0.7, "gemm1_clamp_limit": 1.5},
            {"activation": SiTU(0.7, 1.5)},
        ),
        ({"is_gated": False}, {"activation": "silu_no_mul"}),
        ({"activation": "gelu", "is_gated": False}, {"activation": "gelu_no_mul"}),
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


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("settings", "ranks", "calls"),
    [
        ({}, {}, ["fused_moe"]),
        ({}, EXPERT_PARALLEL, ["route", "fused_experts"]),
        (CAPTURED, {}, ["fused_experts"]),
    ],
)
def test_deterministic_inference_is_batch_invariance(
    server, monkeypatch, settings, ranks, calls, deterministic
):
    seen = []
    for module, name in ((_routers, "fused_moe"), (_routers, "route"), (_experts, "fused_experts")):

        def spy(*args, name=name, stock=getattr(module, name), **options):  # noqa: B008
            seen.append((name, options["batch_invariant"]))
            return stock(*args, **options)

        monkeypatch.setattr(module, name, spy)
    served = server.build(settings=settings | (DETERMINISTIC if deterministic else {}), ranks=ranks)
    served.load(Checkpoint.random().tensors).given_logits(tokens(4), torch.zeros(4, E))
    assert seen == [(name, deterministic) for name in calls]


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
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("olmoe", {}),
        ("qwen3_moe", {"settings": CAPTURED}),
        ("qwen3_moe", {"settings": {"expert_distribution_recorder_mode": "stat"}}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 128}),
    ],
)
@pytest.mark.parametrize("pieces", [False, True])
def test_compiled_blocks_give_the_eager_result_after_an_update(server, family, options, pieces):
    """As --enable-torch-compile traces a block, and as piecewise graphs do."""

    def tensors():
        checkpoint = Checkpoint.random()
        if family == "qwen2_moe":
            checkpoint.with_shared(width=128, gated=True)
        return checkpoint.tensors

    served = server.build(family, **options).load(tensors())
    if pieces and "forward" not in vars(served.layer) and DEVICE == "cpu":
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
            served.update(tensors())
