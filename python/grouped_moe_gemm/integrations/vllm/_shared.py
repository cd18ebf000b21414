"""Moves a layer's shared expert from vLLM's linear layers into our call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers import linear as linears
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ..._shared import SharedExpert
from .._serving.eligibility import require
from .._serving.layouts import LINEAR, Layout
from ._activations import activation_of_module
from ._linears import keep_layout, layout_of
from ._modules import forward_of, is_hooked
from ._routers import is_plain_gate

# These compute down_proj(act_fn(gate_up_proj(x))), or the same with up_proj.
_MLPS = (
    "afmoe.AfmoeMLP", "bailing_moe.BailingMLP", "bailing_moe_v3.BailingMoeV3MLP",
    "cohere2_moe.Cohere2MoeMLP", "deepseek_v2.DeepseekV2MLP", "ernie45_moe.Ernie4_5_MoeMLP",
    "glm4_moe.Glm4MoeMLP", "hunyuan_v1.HunYuanMLP", "hy_v3.HYV3FeedForward", "kimi_linear.KimiMLP",
    "llama.LlamaMLP", "nemotron_h.NemotronHMLP", "openpangu.OpenPanguMLP",
    "param2moe.Param2MoEMLP", "sarvam.SarvamMLAMLP", "step3p5.Step3p5MLP",
    "vllm.models.deepseek_v4.nvidia.model.DeepseekV4MLP",
    "vllm.models.nemotron_h.common.model.NemotronHMLP",
)  # fmt: skip
# These also multiply by sigmoid(expert_gate(x)), if they have that gate.
_GATED_MLPS = ("k2_horizon.K2HorizonMLP", "qwen2_moe.Qwen2MoeMLP", "qwen3_moe.Qwen3MoeMLP")


@dataclass(frozen=True)
class Shared:
    projections: tuple[tuple[nn.Module, Layout], ...]  # w13's and w2's
    gate: Any
    routed_scale: float  # which vLLM would apply to the routed experts' sum

    def read(self) -> SharedExpert:
        w13, w2 = (layout.read(linear, LINEAR) for linear, layout in self.projections)
        return SharedExpert(w13, w2, None if self.gate is None else self.gate.weight.data[0])


def shared_of(block: nn.Module, runner: MoERunner) -> Shared:
    """For a block that has no weights yet. It changes nothing, and may raise `Unsupported`."""
    mlp, moe = runner.shared_experts._layer, runner.moe_config
    plan = runner.routed_experts.quant_method.plan
    _require_plain_sum(runner)
    require(not plan.dispatched, "vLLM overlaps it with the dispatcher")
    require(forward_of(mlp) in _MLPS + _GATED_MLPS, f"it is a {type(mlp).__name__}")
    require(mlp in block.children(), "the layer's block does not hold it")
    require(not any(map(is_hooked, mlp.modules())), "it has hooks")
    require(
        activation_of_module(mlp.act_fn) == plan.activation and not plan.interleaved,
        "its activation is not the routed experts'",
    )

    up, down = mlp.gate_up_proj if hasattr(mlp, "gate_up_proj") else mlp.up_proj, mlp.down_proj
    require(
        type(up) in (linears.MergedColumnParallelLinear, linears.ColumnParallelLinear)
        and type(down) is linears.RowParallelLinear,
        f"it has a {type(up).__name__} and a {type(down).__name__}",
    )
    require(up.bias is None and down.bias is None, "it has biases")
    require(up.input_size == down.output_size == moe.hidden_dim, "it has another hidden size")
    require(up.params_dtype == down.params_dtype == moe.in_dtype, f"it is {up.params_dtype}")
    # A rank's part is then added to that of its routed experts, and vLLM reduces the sum.
    require(
        down.tp_size == 1
        or (down.input_is_parallel and not down.reduce_results and not up.gather_output),
        "it communicates by itself",
    )
    gate = mlp.expert_gate if forward_of(mlp) in _GATED_MLPS else None
    require(
        gate is None
        or (is_plain_gate(gate, moe.in_dtype) and len(gate.weight) == 1 and gate.bias is None),
        "its gate is not a plain vector",
    )
    projections = tuple((linear, layout_of(linear)) for linear in (up, down))
    for _, layout in projections:
        layout.require_fast(moe.hidden_dim, down.input_size_per_partition)
    return Shared(projections, gate, runner.routed_scaling_factor)


def _require_plain_sum(runner: MoERunner) -> None:
    """That `MoERunner.forward` returns shared + routed_scaling_factor * routed."""
    require(type(runner) is MoERunner, f"the runner is a {type(runner).__name__}")
    require(not runner._fse_fuse_gate, "the router also gates a shared expert")
    require(
        runner.routed_input_transform is None and runner.routed_output_transform is None,
        "the routed experts work in a latent space",
    )
    require(
        runner.routed_scaling_factor == 1 or not runner.routed_experts.apply_router_weight_on_input,
        "the routing weights apply to the input, and their scale to the output",
    )
    mode = getattr(runner, "routed_scale_mode", None)  # 0.26 always guards
    require(
        runner.routed_scaling_factor == 1
        or runner.moe_config.in_dtype != torch.float16
        or (mode is not None and mode.value != "output_fp16_guard"),
        "vLLM scales it down in FP16",
    )


def take_shared(runner: MoERunner, shared: Shared) -> None:
    """To vLLM the layer then has no shared expert, so its operator has one result and no add."""
    for linear, layout in shared.projections:
        keep_layout(linear, layout)
    del runner._shared_experts
    runner._shared_experts, runner.routed_scaling_factor = None, 1.0
    runner._forward_entry = runner._select_forward()
