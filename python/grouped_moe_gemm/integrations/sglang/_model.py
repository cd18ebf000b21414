"""Goes through a new model's MoE layers: first it decides about all, and then it takes some."""

from dataclasses import dataclass, field

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from torch import nn

from .._serving.eligibility import Unsupported, require
from .._serving.precision import noted
from .._serving.summary import summary
from . import logger
from ._deepep import DeepEpExperts
from ._experts import Experts
from ._routers import FusedRouter, Router, Rule, Selection
from ._settings import require_plain_experts, require_plain_routers, uses_deepep
from ._shared import SharedMlp, SharedSlot, shared_mlp_of

_MODELS = "sglang.srt.models."
# The modules whose MoE blocks reach the experts through SGLang's weight loaders and `forward`
# alone. Some others call kernels on the weights themselves, or repack them.
_CHECKED_BLOCKS = (
    "bailing_moe", "cohere2_moe", "deepseek_v2", "ernie4", "exaone_moe", "gemma4_causal",
    "glm4_moe", "glm4_moe_lite", "gpt_oss", "granitemoe", "grok", "hunyuan", "hunyuan_v3",
    "kimi_linear", "laguna", "lfm2_moe", "llama4", "minimax_m2", "mixtral", "nemotron_h", "olmoe",
    "phimoe", "qwen2_moe", "qwen3_moe", "sarvam_moe", "sdar_moe", "step3_vl", "step3p5",
)  # fmt: skip
# Those of them whose path for DeepEP does so too.
_DEEPEP_BLOCKS = (
    "deepseek_v2", "glm4_moe", "glm4_moe_lite", "minimax_m2", "qwen2_moe", "qwen3_moe",
)  # fmt: skip
# Blocks that suit a `Router`: their gate's name, and the modules whose decoder layers do
# nothing with such a block but call it.
_FUSED_BLOCKS = {
    "DeepseekV2MoE": ("gate", ("deepseek_v2",)),
    "Glm4MoeLiteSparseMoeBlock": ("gate", ("glm4_moe_lite",)),
    "Glm4MoeSparseMoeBlock": ("gate", ("glm4_moe",)),
    "GptOssSparseMoeBlock": ("router", ("gpt_oss",)),
    "MiniMaxM2MoE": ("gate", ("minimax_m2",)),
    "MixtralMoE": ("gate", ("mixtral",)),
    "Qwen2MoeSparseMoeBlock": ("gate", ("qwen2_moe", "qwen3_next", "qwen3_5")),
    "Qwen3MoeSparseMoeBlock": ("gate", ("qwen3_moe",)),
}
_WITH_SHARED = "router and experts (with the shared expert)"


@dataclass
class Plan:
    layer: FusedMoE
    outcome: str  # for the log
    parts: list[Experts | Selection | Router | SharedMlp | SharedSlot] = field(default_factory=list)


def plan_model(model: nn.Module) -> dict[str, Plan]:
    """By the layers' names. It changes nothing."""
    plans = {}
    for name, layer in model.named_modules():
        if isinstance(layer, FusedMoE):
            path = name.split(".")
            owner, block = (model.get_submodule(".".join(path[:end])) for end in (-2, -1))
            plans[name] = _plan(model, owner, block, layer)
    return plans


def take_over(plans: dict[str, Plan]) -> None:
    for plan in plans.values():
        for part in plan.parts:
            part.take_over()
    if any(plan.layer.moe_tp_rank == plan.layer.moe_ep_rank == 0 for plan in plans.values()):
        logger.info(summary({name: plan.outcome for name, plan in plans.items()}))


def _plan(model: nn.Module, owner: nn.Module, block: nn.Module, layer: FusedMoE) -> Plan:
    try:
        require_plain_experts()
        require(_source(model), f"the model {type(model).__name__} is not SGLang's own")
        kind, checked = (
            (DeepEpExperts, _DEEPEP_BLOCKS) if uses_deepep() else (Experts, _CHECKED_BLOCKS)
        )
        require(
            _source(block) in checked,
            f"the block {type(block).__name__} is not one that we have checked",
        )
        experts = kind(layer, getattr(block, "topk", None))
    except Unsupported as reason:
        return Plan(layer, f"nothing, since {reason}")
    try:
        require_plain_routers()
        plan = _plan_router(owner, block, experts)
    except Unsupported as reason:
        plan = Plan(layer, f"experts alone, since {reason}", [experts])
    plan.outcome = noted(plan.outcome, experts.quantizes)
    return plan


def _plan_router(owner: nn.Module, block: nn.Module, experts: Experts) -> Plan:
    layer, rule = experts.layer, Rule(experts)
    try:
        gate, owners = _FUSED_BLOCKS.get(type(block).__name__, ("", ()))
        require(_source(owner) in owners, "the model computes the logits")
        router = (Router if rule.shows_ids else FusedRouter)(getattr(block, gate), rule)
    except Unsupported:
        return Plan(layer, "top-k and experts", [experts, Selection(rule)])
    if layer.num_fused_shared_experts:
        return Plan(layer, _WITH_SHARED, [experts, router, SharedSlot(block, rule)])
    plan = Plan(layer, "router and experts", [experts, router])
    if shared_mlp_of(block) is not None:
        try:
            plan.parts.append(SharedMlp(block, experts))
            plan.outcome = _WITH_SHARED
        except Unsupported as reason:
            plan.outcome += f" (without the shared expert, since {reason})"
    return plan


def _source(module: nn.Module) -> str | None:
    """The name of its class's module among SGLang's models."""
    name = type(module).__module__
    return name.removeprefix(_MODELS) if name.startswith(_MODELS) else None
