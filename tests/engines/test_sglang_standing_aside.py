"""What SGLang keeps stays as it was, and the log says why."""

import sys
from collections import defaultdict
from functools import cache

import checkpoint_cases as files
import pytest
import torch
from expert_cases import SCHEMES, E
from sglang_models import (  # noqa: F401
    OLD,
    FusedMoE,
    HookRegistry,
    build_scheme,
    eligibility,
    loader,
    plugin,
    server_fixture,
    with_arguments,
)

from grouped_moe_gemm.integrations.sglang import _model

# isort: split
from sglang.srt.models import qwen3_moe

REQUIRE_HOPPER = eligibility.require_hopper
only_new = pytest.mark.skipif(OLD, reason="0.5.17 lacks it")


def replaced(served):
    """The methods that instances in the block have of their own."""
    owners = [*served.block.modules(), served.layer.quant_method]
    names = ("forward", "apply", "process_weights_after_loading")
    return {name for owner in owners for name in names if name in vars(owner)}


def assert_stock(served, reason):
    assert served.outcome.startswith("nothing, since ")
    assert reason in served.outcome
    assert not replaced(served)


def assert_stock_router(served, reason):
    assert served.outcome == f"experts alone, since {reason}"
    assert replaced(served) == {"apply", "process_weights_after_loading"}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"enable_lora": True}, "LoRA"),
        ({"rl_on_policy_target": "fsdp"}, "a trainer's bits"),
        ({"cpu_offload_gb": 1}, "offloaded"),
        ({"offload_group_size": 2}, "offloaded"),
        ({"enable_two_batch_overlap": True}, "batches overlap"),
        ({"enable_prefill_cp": True}, "context-parallel"),
        ({"dwdp_size": 2}, "fetched from other ranks"),
        ({"weight_cache_mode": "client"}, "cache"),
        ({"remote_instance_weight_loader_start_seed_via_transfer_engine": True}, "other servers"),
        ({"load_format": "sharded_state"}, "load format is sharded_state"),
        ({"speculative_draft_load_format": "remote"}, "load format is remote"),
        ({"moe_runner_backend": "triton"}, "backend triton was chosen"),
        ({"moe_a2a_backend": "megamoe"}, "dispatcher megamoe"),
        pytest.param({"enable_nvidia_megakernel": True}, "megakernel", marks=only_new),
    ],
)
def test_settings_that_keep_the_experts(server, settings, reason):
    assert_stock(server.build("mixtral", settings=settings), reason)


def test_only_backends_that_keep_the_rows_order_are_replaced(server):
    assert server.build(default_backend="triton").outcome == "router and experts"
    assert_stock(server.build(default_backend="cutlass"), "backend cutlass")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"ep_dispatch_algorithm": "fake"}, "the routing is simulated"),
        ({"enable_waterfill": True}, "a balancer places the shared expert"),
        ({"enable_return_routed_experts": True}, "ids are captured"),
        ({"debug_tensor_dump_output_folder": "dump"}, "its tensors are dumped"),
        ({"forward_hooks": [{}]}, "forward hooks may read it"),
    ],
)
def test_settings_that_keep_the_router(server, settings, reason):
    assert_stock_router(server.build(settings=settings), reason)


def test_simulated_routing_stays(server, monkeypatch):
    monkeypatch.setenv("SGLANG_SIMULATE_UNIFORM_EXPERTS", "1")
    assert_stock_router(server.build(), "the routing is simulated")


GROUPS = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
BIAS = {"correction_bias": torch.zeros(E)}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"custom_routing_function": print}, "the rule is a function of the model's"),
        ({"scoring_func": "tanh"}, "the scoring is tanh"),
        (BIAS, "softmax has a selection bias"),
        (GROUPS | BIAS | {"renormalize": False}, "scaled or biased weights are not renormalised"),
        (GROUPS | {"num_expert_group": 3}, "8 experts do not fill 3 groups"),
        (GROUPS | {"num_expert_group": 8}, "8 experts do not fill 8 groups"),
    ],
)
def test_rules_that_stay(server, monkeypatch, arguments, reason):
    with_arguments(monkeypatch, "topk", **arguments)
    assert_stock_router(server.build(), reason)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"activation": "silu_rounded"}, "the activation is silu_rounded"),
        ({"activation": "situ", "is_gated": False}, "situ without a gate"),
        ({"activation": "gelu", "gemm1_clamp_limit": 7.0}, "(None, None, 7.0, None)"),
        ({"gemm1_alpha": 4.0}, "(4.0, None, None, None)"),
        ({"no_combine": True, "inplace": False}, "not summed"),
        ({"apply_router_weight_on_input": True, "routed_scaling_factor": 2.0}, "beside a factor"),
        ({"params_dtype": torch.float32}, "torch.float32"),
        ({"intermediate_size": 100}, "not multiples of 8"),
        ({"top_k": 33}, "33 experts"),
    ],
)
def test_layers_that_stay(server, monkeypatch, arguments, reason):
    with_arguments(monkeypatch, "experts", **arguments)
    assert_stock(server.build(), reason)


@pytest.mark.parametrize(
    ("quantization", "fields", "reason"),
    [
        (SCHEMES["fp8-block"][0] | {"weight_block_size": [64, 64]}, {}, "blocks of [64, 64]"),
        ({"quant_method": "w8a8_fp8"}, {}, "the method W8A8FP8MoEMethod is unknown"),
    ],
)
def test_formats_that_stay(server, quantization, fields, reason):
    assert_stock(server.build("qwen3_moe", quantization, **fields), reason)


def test_a_clamp_on_which_sglangs_kernels_differ_stays(server, monkeypatch):
    with_arguments(monkeypatch, "experts", gemm1_clamp_limit=7.0)
    served = server.build("qwen3_moe", SCHEMES["modelopt-nvfp4"][0], default_backend="marlin")
    assert_stock(served, "clamp before SiLU")


def test_interleaved_fp8_stays(server):
    assert_stock(server.build("gpt_oss", SCHEMES["fp8-tensor"][0]), "interleaved")


def test_a_declined_layer_keeps_its_padding(server):
    options = {"settings": {"enable_lora": True}, "intermediate_size": 160}
    ours, stock = (server.build("gpt_oss", files.MXFP4, stock=s, **options) for s in (False, True))
    assert ours.layer.w13_weight.shape == stock.layer.w13_weight.shape != (E, 320, 128)


def test_a_subclass_of_the_layer_stays(server, monkeypatch):
    monkeypatch.setattr(qwen3_moe, "get_moe_impl_class", lambda *_: type("Own", (FusedMoE,), {}))
    assert_stock(server.build(), "the layer is a Own")


def test_a_block_that_we_have_not_read_stays(server, monkeypatch):
    block = type("Own", (qwen3_moe.Qwen3MoeSparseMoeBlock,), {})
    monkeypatch.setattr(block, "__module__", "sglang.srt.models.own")
    monkeypatch.setattr(qwen3_moe, "Qwen3MoeSparseMoeBlock", block)
    assert_stock(server.build(), "the block Own is not one that we have checked")


def test_another_packages_model_stays(server, monkeypatch):
    monkeypatch.setattr(qwen3_moe.Qwen3MoeForCausalLM, "__module__", "elsewhere")
    assert_stock(server.build(), "is not SGLang's own")


def test_another_models_decoder_layer_keeps_the_gate(server, monkeypatch):
    monkeypatch.setattr(qwen3_moe.Qwen3MoeDecoderLayer, "__module__", "sglang.srt.models.own")
    served = server.build()
    assert served.outcome == "top-k and experts"
    assert "forward" not in vars(served.block.gate)


def test_another_device_stays(server, monkeypatch):
    monkeypatch.setattr(
        eligibility, "require_hopper", lambda _: REQUIRE_HOPPER(torch.device("cpu"))
    )
    assert_stock(server.build(), "not a Hopper GPU")


def test_one_line_names_the_layers_of_each_outcome(server):
    served = server.build(num_hidden_layers=3)
    assert served.log.endswith("model.layers.{0-2}.mlp.experts: router and experts")


def test_a_check_that_fails_changes_nothing(server, monkeypatch):
    """Not even in the layers that were checked before."""
    stock = _model.Experts
    monkeypatch.setattr(
        _model, "Experts", lambda layer, topk: 1 / 0 if layer.layer_id else stock(layer, topk)
    )
    served = server.build(num_hidden_layers=2)
    assert served.log == "grouped_moe_gemm takes nothing: its checks failed"
    assert not replaced(served)


@pytest.mark.parametrize("scheme", ["16-bit", "fp8-block", "fp8-tensor", "modelopt-nvfp4"])
def test_no_sharded_file_is_saved_that_sglang_could_not_load(server, scheme, tmp_path):
    model, folder = build_scheme(server, scheme).model, tmp_path / "saved"
    folder.mkdir()
    if scheme in ("16-bit", "fp8-block"):
        loader.ShardedStateLoader.save_model(model, folder)
        assert any(folder.iterdir())
    else:
        with pytest.raises(RuntimeError, match="To save, start with GMG_SERVE=0"):
            loader.ShardedStateLoader.save_model(model, folder)
        assert not any(folder.iterdir())


@pytest.fixture
def hooks(monkeypatch):
    """SGLang's table of hooks, empty, in a process where `register` has not run."""
    monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
    monkeypatch.setattr(plugin, "register", cache(plugin.register.__wrapped__))
    return HookRegistry._hooks


def test_registering_twice_hooks_once(hooks):
    plugin.register()
    plugin.register()
    assert [len(found) for found in hooks.values()] == [1, 1, 1]


def test_the_switch(hooks, monkeypatch):
    monkeypatch.setenv("GMG_SERVE", "0")
    plugin.register()
    assert not hooks


def test_an_unchecked_release(hooks, monkeypatch, caplog):
    monkeypatch.setattr(plugin, "version", lambda _: "1.0.2")
    plugin.register()
    assert not hooks
    assert "SGLang 1.0.2 is not a release that we have checked" in caplog.text


def test_a_process_without_models_does_not_import_the_loader(hooks, monkeypatch):
    monkeypatch.delitem(sys.modules, loader.__name__)
    plugin.register()
    assert not hooks
    assert loader.__name__ not in sys.modules
