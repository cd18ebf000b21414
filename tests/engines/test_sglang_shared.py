"""The shared expert as part of our call, in both forms in which SGLang holds it."""

from functools import partial
from unittest import mock

import pytest
from expert_cases import FP8_ACTIVATIONS_LIMIT, LIMIT, SCHEMES, E, H, I
from sglang_models import (  # noqa: F401
    CAPTURED,
    OLD,
    WITH_SHARED,
    Checkpoint,
    build_scheme,
    fuse_shared_slot,
    loader,
    server_fixture,
    tokens,
)

from grouped_moe_gemm import SwiGLU

# isort: split
from sglang.srt.layers import linear
from sglang.srt.models import deepseek_v2, glm4_moe, qwen2_moe

QWEN = {"shared_expert_intermediate_size": I}
READABLE = [scheme for scheme in SCHEMES if scheme != "compressed-mxfp4"]


def load(served, tensors):
    """With the step that SGLang's loader runs on every module."""
    served.update(tensors)
    for module in served.block.modules():
        if method := getattr(module, "quant_method", None):
            method.process_weights_after_loading(module)
    return served


def deepseek(scheme="16-bit", shared="16-bit", width=I):
    checkpoint, routing = Checkpoint.deepseek(scheme)
    return checkpoint.with_shared(shared, width), routing


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "glm4_moe_lite"])
@pytest.mark.parametrize("count", [1, 2])
def test_it_counts_once_and_without_the_factor(server, family, count):
    (checkpoint, routing), hidden = deepseek(width=count * I), tokens(24)
    served = load(server.build(family, n_shared_experts=count), checkpoint.tensors)
    assert served.outcome == WITH_SHARED
    served.block.shared_experts.forward = None
    checkpoint.assert_result(served(hidden), hidden, routing)
    assert served(hidden[:0]).shape == (0, H)


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_next"])
def test_qwens_has_a_gate(server, family):
    checkpoint, hidden = Checkpoint.random().with_shared(width=384, gated=True), tokens(24)
    served = load(server.build(family, shared_expert_intermediate_size=384), checkpoint.tensors)
    assert served.outcome == WITH_SHARED
    served.block.shared_expert.forward = None
    checkpoint.assert_result(served(hidden), hidden)


@pytest.mark.parametrize("scheme", READABLE)
def test_each_format_is_read_in_place(server, scheme):
    served = build_scheme(server, scheme, "qwen2_moe", **QWEN)
    assert served.outcome == WITH_SHARED
    addresses = [parameter.data_ptr() for parameter in served.block.shared_expert.parameters()]
    for renew, count in ((partial(load, served), 24), (served.update, 1), (served.update, 600)):
        checkpoint, hidden = (
            Checkpoint.random(scheme).with_shared(scheme, gated=True),
            tokens(count),
        )
        renew(checkpoint.tensors)
        limit = FP8_ACTIVATIONS_LIMIT if "fp8" in scheme and count > 24 else LIMIT
        checkpoint.assert_result(served(hidden), hidden, limit=limit)
    assert [p.data_ptr() for p in served.block.shared_expert.parameters()] == addresses


@pytest.mark.parametrize("scheme", ["fp8-tensor", "modelopt-nvfp4"])
def test_dummy_weights_load(server, scheme):
    served = build_scheme(server, scheme, "qwen2_moe", **QWEN)
    loader.initialize_dummy_weights(served.model)
    assert load(served, {})(tokens(8)).isfinite().all()


def test_a_16_bit_one_beside_fp8_experts_with_their_limit(server):
    (checkpoint, routing), hidden = deepseek("fp8-block"), tokens(24)
    served = server.build("deepseek_v3", SCHEMES["fp8-block"][0], swiglu_limit=0.5)
    assert served.outcome == WITH_SHARED
    got = load(served, checkpoint.tensors)(hidden)
    checkpoint.assert_result(got, hidden, routing, activation=SwiGLU(0.5))


@pytest.mark.parametrize(
    ("family", "module"), [("deepseek_v3", deepseek_v2), ("glm4_moe", glm4_moe)]
)
def test_a_capture_does_not_take_the_path_with_two_streams(server, monkeypatch, family, module):
    """GLM's adds the shared expert's result without a test."""
    name = "DeepseekV2MoE" if module is deepseek_v2 else "Glm4MoeSparseMoeBlock"
    stock = getattr(module, name).__init__
    monkeypatch.setattr(
        getattr(module, name), "__init__", lambda *a, **k: stock(*a, **k | {"alt_stream": object()})
    )
    monkeypatch.setattr(module, "get_is_capture_mode", lambda: True)
    (checkpoint, routing), hidden = deepseek(), tokens(24)
    checkpoint.assert_result(
        load(server.build(family), checkpoint.tensors)(hidden), hidden, routing
    )


@pytest.mark.parametrize("scheme", ["16-bit", "fp8-block"])
@pytest.mark.parametrize("kind", ["tp", "ep"])
def test_two_ranks_add_up_to_the_block(server, monkeypatch, scheme, kind):
    """In both cases each rank has half of the shared expert."""
    # With 24 tokens, a shared expert that runs apart would take FP8 activations on Hopper.
    checkpoint, hidden = Checkpoint.random(scheme).with_shared(scheme, gated=True), tokens(23)
    total = 0
    for rank in range(2):
        monkeypatch.setattr(qwen2_moe, "Qwen2MoeMLP", half_of_mlp(rank))
        ranks = {f"moe_{kind}_size": 2, f"moe_{kind}_rank": rank}
        served = load(
            build_scheme(server, scheme, "qwen2_moe", ranks=ranks, **QWEN), checkpoint.tensors
        )
        assert served.block.shared_expert.down_proj.weight.shape == (H, I // 2)
        total += served.given_logits(hidden, checkpoint.logits(hidden)).float()
    checkpoint.assert_result(total, hidden)


def half_of_mlp(rank, stock=qwen2_moe.Qwen2MoeMLP):
    if OLD:
        return partial(stock, tp_rank=rank, tp_size=2)

    def build(**arguments):
        with mock.patch.object(
            linear, "_resolve_linear_group", lambda _: linear._LogicalGroup(rank, 2)
        ):
            return stock(**arguments)

    return build


def test_one_that_is_added_after_the_sum_over_ranks_stays(server, monkeypatch):
    monkeypatch.setenv("SGLANG_SHARED_EXPERT_TP1", "1")
    (checkpoint, routing), hidden = deepseek(), tokens(24)
    served = load(server.build("deepseek_v3"), checkpoint.tensors)
    assert served.outcome.endswith("(without the shared expert, since each rank has all of it)")
    checkpoint.assert_result(served(hidden), hidden, routing, limit=2 * LIMIT)


def test_a_width_that_our_fast_kernels_refuse_stays(server):
    served = server.build("qwen2_moe", shared_expert_intermediate_size=100)
    assert served.outcome.startswith("router and experts (without the shared expert, since ")
    assert "not multiples of 8" in served.outcome
    assert "_forward_shared_experts" not in vars(served.block)


def test_a_transposed_one_is_not_saved(server, tmp_path):
    """SGLang would look for these weights as [K, N]."""
    served = build_scheme(server, "compressed-fp8-channel", "qwen2_moe", **QWEN)
    with pytest.raises(RuntimeError, match=r"shared_expert\.gate_up_proj: .* GMG_SERVE=0"):
        loader.ShardedStateLoader.save_model(served.model, tmp_path)


@pytest.mark.parametrize(
    "scheme", ["16-bit", "fp8-block", "fp8-tensor", "modelopt-nvfp4", "int4-compressed"]
)
def test_deepseeks_last_expert(server, monkeypatch, scheme):
    options = {"settings": fuse_shared_slot(monkeypatch)}
    if scheme == "modelopt-nvfp4":
        options["default_backend"] = "marlin"
    served, hidden = server.build("deepseek_v3", SCHEMES[scheme][0], **options), tokens(24)
    assert (served.layer.num_local_experts, served.outcome) == (E + 1, WITH_SHARED)
    for renew in (served.load, served.update):
        checkpoint, routing = deepseek(scheme, scheme)
        renew(checkpoint.tensors)
        checkpoint.assert_result(served(hidden), hidden, routing)
    assert served(hidden[:0]).shape == (0, H)


def test_qwens_last_expert(server, monkeypatch):
    settings = fuse_shared_slot(monkeypatch, appended_by_layer=True)
    if OLD:  # as Qwen3.5 asks
        asks = {"support_shared_expert_fusion": True, "enable_cuda_shared_expert_fusion": True}
        block = partial(qwen2_moe.Qwen2MoeSparseMoeBlock, **asks)
        monkeypatch.setattr(qwen2_moe, "Qwen2MoeSparseMoeBlock", block)
        monkeypatch.setattr(qwen2_moe, "_is_cuda", True)
        monkeypatch.setattr(qwen2_moe, "get_stream", lambda _: None)
    served = server.build("qwen2_moe", settings=settings, **QWEN)
    assert (served.layer.num_local_experts, served.outcome) == (E + 1, WITH_SHARED)
    checkpoint, hidden = Checkpoint.random().with_shared(gated=True), tokens(24)
    served.load({k: v for k, v in checkpoint.tensors.items() if "shared_expert." not in k})
    served.layer.w13_weight[E:], served.layer.w2_weight[E:] = (
        checkpoint.shared.w13,
        checkpoint.shared.w2,
    )
    checkpoint.assert_result(served(hidden), hidden)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (CAPTURED, "ids are captured"),
        ({"expert_distribution_recorder_mode": "stat"}, "shared experts take slots"),
    ],
)
def test_the_last_expert_stays_a_slot_where_sglang_sees_the_ids(
    server, monkeypatch, settings, reason
):
    (checkpoint, routing), hidden = deepseek(), tokens(24)
    served = server.build("deepseek_v3", settings=fuse_shared_slot(monkeypatch) | settings)
    assert served.outcome == f"experts alone, since {reason}"
    got = served.load(checkpoint.tensors).given_logits(hidden, checkpoint.logits(hidden))
    checkpoint.assert_result(got, hidden, routing)
