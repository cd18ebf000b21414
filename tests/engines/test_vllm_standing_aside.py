"""What we would not compute exactly stays vLLM's, untouched, and the log says why."""

import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from expert_cases import SCHEMES, H
from vllm_layers import (
    Block,
    Checkpoint,
    Served,
    configs,
    engine_config,
    fused_moe,
    logged,
    make_layer,
    plugin,
    real_require_hopper,
    served_block,
)

from grouped_moe_gemm.integrations._serving import eligibility


def assert_stock(served, reason):
    (line,) = served.log
    assert "nothing, since" in line and reason in line
    runner = served.runner
    assert type(runner.routed_experts.quant_method).__module__.startswith("vllm.")
    assert "_forward_impl" not in vars(runner)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "gelu", "swiglu_limit": 5.0}, "the activation is gelu with"),
        ({"activation": "swiglustep", "swiglu_alpha": 2.0}, "the activation is swiglustep with"),
        ({"swiglu_alpha": 1.5}, "the activation is silu with"),
        ({"activation": "swigluoai", "swiglu_limit": 5.0}, "the activation is swigluoai with"),
        ({"num_experts": 64, "top_k": 33, "intermediate_size": 8}, "visits 33 experts"),
        ({"intermediate_size": 100}, "not multiples of 8"),
        ({"params_dtype": torch.float16}, "the weights are torch.float16"),
    ],
    ids=str,
)
def test_layers_that_we_do_not_compute(options, reason):
    assert_stock(served_block(engine_config(), **options), reason)


def test_fp32():
    assert_stock(served_block(engine_config(dtype=torch.float32)), "activations are torch.float32")


def test_interleaved_rows_under_scales_for_each_half():
    config = engine_config(SCHEMES["fp8-tensor"][0])
    assert_stock(served_block(config, activation="swigluoai"), "has the activation swigluoai")


def test_other_fp8_blocks():
    config = engine_config(SCHEMES["fp8-block"][0] | {"weight_block_size": [64, 64]})
    assert_stock(served_block(config), "FP8 has blocks of [64, 64]")


def test_an_unknown_method():
    int8 = {"type": "int", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel"},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    scheme = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    served = served_block(engine_config(scheme | {"config_groups": {"group_0": group}}))
    assert_stock(served, "CompressedTensorsW8A8Int8MoEMethod is unknown")


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("lora_config", configs.LoRAConfig(), "LoRA is enabled"),
        ("kernel_config.moe_backend", "triton", "the MoE backend triton was chosen"),
        ("offload_config.uva.cpu_offload_gb", 1, "weights are offloaded"),
        ("offload_config.prefetch.offload_group_size", 4, "weights are offloaded"),
        ("load_config.load_format", "sharded_state", "the load format is sharded_state"),
        ("parallel_config.enable_elastic_ep", True, "expert parallelism is elastic"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings(setting, value, reason):
    owner = config = engine_config()
    *path, name = setting.split(".")
    for part in path:
        owner = getattr(owner, part)
    setattr(owner, name, value)
    assert_stock(served_block(config), reason)


def test_data_parallelism():
    assert_stock(served_block(engine_config(), dp_size=2), "a dispatcher")


def test_other_devices(monkeypatch):
    from grouped_moe_gemm._runtime.forcing import portable_kernels

    config = engine_config()
    monkeypatch.setattr(eligibility, "require_hopper", real_require_hopper)
    with portable_kernels():
        assert_stock(served_block(config), "Hopper")


def test_a_subclass_that_overrides_what_we_replace():
    class Doubled(fused_moe.RoutedExperts):
        def forward_modular(self, *args, **kwargs):
            return 2 * super().forward_modular(*args, **kwargs)

    class Renamed(fused_moe.RoutedExperts): ...

    served = served_block(engine_config(), routed_experts_cls=Doubled)
    assert_stock(served, "Doubled overrides forward_modular")
    assert "router and experts" in served_block(engine_config(), routed_experts_cls=Renamed).log[0]


def test_a_runner_of_the_models_own_keeps_its_say():
    class Halving(fused_moe.MoERunner):
        def _forward_impl(self, *args, **kwargs):
            return super()._forward_impl(*args, **kwargs) / 2

    def first_two(hidden_states, gating_output, topk, renormalize):
        ids = torch.arange(2, device=hidden_states.device).repeat(len(hidden_states), 1)
        return torch.ones_like(ids), ids

    checkpoint = Checkpoint()
    served = checkpoint.serve(runner_cls=Halving, custom_routing_function=first_two)
    assert "experts alone, since Halving overrides _forward_impl" in served.log[0]
    hidden, logits = checkpoint.hidden(5), torch.tensor([1, 1, 0, 0, 0, 0, 0, 0]).repeat(5, 1)
    checkpoint.check(served(hidden), hidden, logits=logits)


def test_a_model_with_moe_code_of_its_own():
    scope = {"__name__": "vllm.models.kimi_k3.nvidia.model", "Block": Block}
    build = eval("lambda config: Block(config)", scope)
    assert_stock(Served(engine_config(), build), "the model kimi_k3 has MoE code of its own")


def test_a_check_that_fails_does_not_fail_the_start():
    config = engine_config()
    with patch.object(eligibility, "require_within_limits", side_effect=AttributeError("moved")):
        assert_stock(served_block(config), "our checks failed with AttributeError('moved')")


def test_one_line_covers_a_mixed_model():
    def build(config):
        return torch.nn.ModuleList(
            make_layer(8, 2, H, 32, prefix=f"layers.{i}.mlp", swiglu_alpha=2.0 if i == 3 else None)
            for i in range(6)
        )

    assert Served(engine_config(), build).log == [
        "grouped_moe_gemm takes, in layers.{0-2,4-5}.mlp: top-k and experts, on vLLM's logits; "
        "in layers.3.mlp: nothing, since the activation is silu with the limit, alpha and beta "
        "(None, 2.0, None)"
    ]


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (patch.dict("os.environ", GMG_SERVE="0"), None),
        (patch.object(plugin, "version", lambda _: "0.99.0"), "vLLM 0.99.0 is not a release"),
        (patch.dict(sys.modules, {f"{plugin.__name__}._hooks": None}), "could not be installed"),
    ],
    ids=["switched-off", "unchecked-release", "moved-hook"],
)
def test_register_may_leave_vllm_alone(change, line):
    before = fused_moe.RoutedExperts._get_quant_method
    with change, logged() as lines:
        plugin.register.__wrapped__()
    assert fused_moe.RoutedExperts._get_quant_method is before
    assert [line in found for found in lines] == [True] * (line is not None)


def test_register_hooks_once_and_changes_the_compile_caches_key():
    from vllm import envs

    engine_config()
    before = fused_moe.RoutedExperts._get_quant_method
    plugin.register()
    assert fused_moe.RoutedExperts._get_quant_method is before
    assert "GMG_SERVE" in envs.compile_factors()


@pytest.mark.gpu
def test_register_leaves_cuda_uninitialised_so_that_vllm_can_fork(launch, tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch\n"
        "from vllm import envs\n"
        "from grouped_moe_gemm.integrations.vllm import register\n"
        "register()\n"
        "assert 'GMG_SERVE' in envs.environment_variables and not torch.cuda.is_initialized()\n"
    )
    subprocess.run([sys.executable, *launch, tmp_path / "script.py"], check=True)
