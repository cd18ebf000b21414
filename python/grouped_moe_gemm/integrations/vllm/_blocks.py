"""Once a model is built, moves what its MoE blocks hold beside the layer into the layer."""

from types import MethodType
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from .._serving.eligibility import Unsupported
from . import logger
from ._modules import forward_of
from ._routers import is_plain_gate
from ._runner import Adopted, adopted
from ._shared import shared_of, take_shared

# These compute experts(x, gate(x)), with x in the type of the gate's weight.
_BLOCKS_THAT_CALL_THE_GATE = (
    "ernie45_moe.Ernie4_5_MoeMoE", "glm4_moe.Glm4MoE", "kimi_linear.KimiMoE",
    "minimax_m2.MiniMaxM2MoE", "qwen2_moe.Qwen2MoeSparseMoeBlock",
)  # fmt: skip


def adopt_blocks(model: nn.Module) -> None:
    """It runs again for a model that is part of another."""
    for block in list(model.modules()):
        for runner in block.children():
            if (parts := adopted.get(runner)) is not None:
                _adopt_gate(block, runner, parts)
                _adopt_shared(block, runner, parts)


def _adopt_gate(block: nn.Module, runner: MoERunner, parts: Adopted) -> None:
    if (
        forward_of(block) in _BLOCKS_THAT_CALL_THE_GATE
        and "forward" not in vars(block)
        and type(runner) is MoERunner
        and runner.gate is None
        and is_plain_gate(block.gate, runner.moe_config.in_dtype)
    ):
        parts.gate, block.forward = block.gate, MethodType(_forward_without_gate, block)


def _forward_without_gate(block: Any, hidden_states: Tensor) -> Tensor:
    """As vLLM's blocks call a layer that holds its gate, which ignores the logits."""
    rows = hidden_states.view(-1, hidden_states.shape[-1])
    return block.experts(hidden_states=rows, router_logits=rows).view(hidden_states.shape)


def _adopt_shared(block: nn.Module, runner: MoERunner, parts: Adopted) -> None:
    if runner.shared_experts is None:
        return
    try:
        parts.shared = shared_of(block, runner)
    except Unsupported as reason:
        parts.note = f" (without the shared expert, since {reason})"
    except Exception as error:
        logger.debug("The checks of %s failed", runner.layer_name, exc_info=True)
        parts.note = f" (without the shared expert, since our checks failed with {error!r})"
    else:
        take_shared(runner, parts.shared)
        parts.note = " (with the shared expert)"
