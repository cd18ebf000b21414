"""The server's settings: those that we follow, and those under which SGLang keeps a part."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.moe import utils as moe
from sglang.srt.runtime_context import get_context, get_parallel, get_server_args

from .._serving.eligibility import require

# The other formats hold weights as SGLang's kernels have repacked them, or convert them.
_LOAD_FORMATS = (
    "auto", "pt", "safetensors", "fastsafetensors", "instanttensor", "npcache", "mistral",
    "runai_streamer", "dummy",
)  # fmt: skip
# What SGLang picks by itself on Hopper. These leave gate's and up's rows in the checkpoint's order.
_DEFAULT_BACKENDS = ("triton", "triton_kernel", "marlin")
_KEEP_EXPERTS = {
    "enable_lora": "LoRA is enabled",
    "lora_paths": "LoRA is enabled",
    "rl_on_policy_target": "results must have a trainer's bits",
    "cpu_offload_gb": "weights are offloaded",
    "enable_two_batch_overlap": "batches overlap",
    "enable_single_batch_overlap": "batches overlap",
    "enable_prefill_cp": "prefill is context-parallel",
    "enable_nvidia_megakernel": "a megakernel reads the weights",
    "remote_instance_weight_loader_start_seed_via_transfer_engine": "other servers copy weights",
}
_KEEP_ROUTERS = {
    "enable_waterfill": "a balancer places the shared expert",
    "enable_return_routed_experts": "ids are captured",
    "debug_tensor_dump_output_folder": "its tensors are dumped",
    "forward_hooks": "forward hooks may read it",
}
_BALANCING = (
    "enable_eplb", "ep_dispatch_algorithm", "ep_num_redundant_experts",
    "expert_distribution_recorder_mode",
)  # fmt: skip


def require_plain_experts() -> None:
    settings = _require_unset(_KEEP_EXPERTS)
    require(settings["offload_group_size"] <= 0, "weights are offloaded")
    require(settings["dwdp_size"] <= 1, "weights are fetched from other ranks")
    require(settings["weight_cache_mode"] == "off", "weights are shared through a cache")
    for name in ("load_format", "speculative_draft_load_format"):
        load_format = settings[name] or "auto"
        require(load_format in _LOAD_FORMATS, f"the load format is {load_format}")
    dispatcher = moe.get_moe_a2a_backend()
    require(
        dispatcher.is_none() or uses_deepep(),
        f"the dispatcher {dispatcher.value} moves tokens between ranks",
    )
    backend = moe.get_moe_runner_backend()
    require(
        backend.is_auto() or (backend.value in _DEFAULT_BACKENDS and not _is_users_choice(backend)),
        f"the MoE runner backend {backend.value} was chosen",
    )


def require_plain_deepep() -> None:
    settings = _require_unset({"elastic_ep_backend": "ranks may join and leave"})
    rows = settings["deepep_dispatcher_output_dtype"]
    require(rows in ("auto", "bf16", "fp8"), f"DeepEP sends {rows} rows")
    require(
        not envs.SGLANG_BLACKWELL_OVERLAP_SHARED_EXPERTS_OUTSIDE_SBO.get(),
        "DeepEP's combine overlaps the experts",
    )


def require_plain_routers() -> None:
    settings = _require_unset(_KEEP_ROUTERS)
    simulations = envs.SGLANG_SIMULATE_UNIFORM_EXPERTS, envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS
    require(
        settings["ep_dispatch_algorithm"] != "fake" and not any(v.get() for v in simulations),
        "the routing is simulated",
    )


def uses_deepep() -> bool:
    return moe.get_moe_a2a_backend().is_deepep()


def handles_ids() -> bool:
    """Whether SGLang maps, counts, masks or sends the ids between the top-k and the experts."""
    parallel, settings = get_parallel(), server_settings()
    spread = parallel.moe_ep_size > 1 or parallel.attn_dp_size > 1 or uses_deepep()
    return spread or any(settings[name] for name in _BALANCING)


def server_settings() -> dict[str, Any]:
    return get_context().resolved_server_args_dict()


def _require_unset(reasons: Mapping[str, str]) -> dict[str, Any]:
    """Returns all the settings. A release may lack some."""
    settings = server_settings()
    for name, reason in reasons.items():
        require(not settings.get(name), reason)
    return settings


def _is_users_choice(backend: moe.MoeRunnerBackend) -> bool:
    """SGLang itself replaces "auto" for some models, such as gpt-oss."""
    if hasattr(moe, "is_moe_runner_backend_explicit"):
        return moe.is_moe_runner_backend_explicit(backend)
    replaced = getattr(get_server_args(), "_resolved_overrides", ())  # 0.5.17
    return all(fields.get("moe_runner_backend") != backend.value for _, fields in replaced)
