"""Decides whether we compute a layer's experts exactly, and with which layout and activation."""

import traceback
from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ..._activations import ActivationLike
from ..._weights.fp8 import E4M3, FP8_BLOCK
from ..._weights.mxfp4 import MX_BLOCK
from .._serving import eligibility, int4
from .._serving.eligibility import Unsupported, require, require_inherited
from .._serving.layouts import Fp8Layout, Layout, Mxfp4Layout, Nvfp4Layout
from .._serving.precision import quantize_activations
from ._activations import activation_of_experts
from ._dispatch import is_dispatched

_REPLACED = ("_get_quant_method", "forward_modular", "forward_monolithic", "expert_map")
# These files hold weights as vLLM's own kernels have repacked them.
_REPACKED_FILES = (
    "sharded_state", "runai_streamer_sharded", "tensorizer", "ipc_cache", "model_share",
    "modelexpress",
)  # fmt: skip
# The other packages under vllm.models reach into the stock kernels and their weights.
_CHECKED_MODELS = (
    "common", "deepseek_v32", "deepseek_v4", "dots3_note", "minicpm5_moe", "nemotron_h", "qwen3_5",
)  # fmt: skip
_GPT_OSS = "GptOssMxfp4MoEMethod"


@dataclass(frozen=True)
class ExpertPlan:
    layout: Layout
    activation: ActivationLike
    interleaved: bool
    intermediate_size: int  # this rank's, with any padding
    batch_invariant: bool
    dispatched: bool  # whether DeepEP brings the rows
    quantize_activations: bool | None


def expert_plan(layer: RoutedExperts, method: Any) -> ExpertPlan:
    """For a layer that has no weights yet. It changes nothing, and may raise `Unsupported`."""
    moe, name = layer.moe_config, type(method).__name__
    eligibility.require_hopper(torch.device(moe.device))
    _require_plain_deployment(layer)
    dispatched = is_dispatched(moe)
    _require_checked_model()
    require_inherited(layer, RoutedExperts, _REPLACED)
    require(type(moe) is FusedMoEConfig, f"the configuration is a {type(moe).__name__}")
    require(layer.params_dtype == moe.in_dtype, f"the weights are {layer.params_dtype}")
    eligibility.require_within_limits(moe.in_dtype, moe.num_experts, moe.experts_per_token)
    require(moe.num_local_experts > 0, "this rank has no experts")

    layout = _layout(method)
    activation, interleaved = activation_of_experts(layer)
    # Only gpt-oss's own loaders are known to leave gate's and up's rows interleaved.
    loads_interleaved = name == _GPT_OSS or (interleaved and type(layout) is Layout)
    always_gated = name == "Fp8MoEMethod" or isinstance(layout, Mxfp4Layout)
    require(
        interleaved == loads_interleaved and (moe.is_act_and_mul or not always_gated),
        f"{name} has the activation {layer.activation.value}",
    )
    width = moe.intermediate_size_per_partition
    if name == _GPT_OSS:  # its loader deals whole blocks to the ranks
        width += -width % MX_BLOCK
    layout.require_fast(moe.hidden_dim, width)
    if isinstance(layout, Fp8Layout) and layout.granularity == "block":
        require(width % FP8_BLOCK == 0, f"an expert's width, {width}, splits FP8's blocks")
    quantizes = quantize_activations(layout, layer.quant_config, _chosen_fp8())
    invariant = envs.VLLM_BATCH_INVARIANT
    return ExpertPlan(layout, activation, interleaved, width, invariant, dispatched, quantizes)


def _chosen_fp8() -> bool | None:
    """What --quantization-config.moe.activation says. From 0.36 on, its null means 16 bits."""
    options = get_current_vllm_config().model_config.quantization_config
    spec = getattr(options, "moe", None)
    if (key := getattr(spec, "activation", None)) is not None:
        return key.dtype == E4M3
    return False if "activation" in getattr(spec, "fields_set", ()) else None


def _require_plain_deployment(layer: RoutedExperts) -> None:
    config, moe = get_current_vllm_config(), layer.moe_config
    parallel, offload = moe.moe_parallel_config, config.offload_config
    require(moe.moe_backend == "auto", f"the MoE backend {moe.moe_backend} was chosen")
    require(config.lora_config is None, "LoRA is enabled")
    require(not config.parallel_config.enable_elastic_ep, "expert parallelism is elastic")
    require(
        not (parallel.use_ep and layer.expert_map_manager.num_fused_shared_experts),
        "shared experts are fused into an expert-parallel layer",
    )
    require(
        offload.uva.cpu_offload_gb == offload.prefetch.offload_group_size == 0,
        "weights are offloaded",
    )
    load_format = config.load_config.load_format
    require(load_format not in _REPACKED_FILES, f"the load format is {load_format}")


def _require_checked_model() -> None:
    """The stack tells whose layer this is, also in a draft model or inside another model."""
    for frame, _ in traceback.walk_stack(None):
        match frame.f_globals.get("__name__", "").split("."):
            case ["vllm", "models", model, *_] if model not in _CHECKED_MODELS:
                raise Unsupported(f"the model {model} has MoE code of its own")


def _layout(method: Any) -> Layout:
    stock = type(method)
    is_stock = stock.__module__.startswith("vllm.model_executor.layers.")
    match stock.__name__ if is_stock else None:
        case "UnquantizedFusedMoEMethod":
            return Layout()
        case "Fp8MoEMethod":
            return Fp8Layout(scale=method.weight_scale_name, granularity=_blocks(method, "tensor"))
        case "ModelOptFp8MoEMethod":
            return Fp8Layout()
        case "CompressedTensorsW8A8Fp8MoEMethod":
            by_channel = method.weight_quant.strategy == "channel"
            return Fp8Layout(granularity=_blocks(method, "channel" if by_channel else "tensor"))
        case "ModelOptNvFp4FusedMoE":
            group = method.quant_config.group_size
            require(group == 16, f"NVFP4 has groups of {group}")
            require(not getattr(method, "csf_scales", False), "NVFP4's scales stay compressed")
            return Nvfp4Layout()
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            return Nvfp4Layout("weight_packed", divisor="weight_global_scale")
        case "Mxfp4MoEMethod" | "GptOssMxfp4MoEMethod":
            return Mxfp4Layout()
        case (
            "CompressedTensorsW4A4Mxfp4MoEMethod" | "CompressedTensorsW4A8Mxfp4MoEMethod"
            | "PackedMxfp4MoEMethod"
        ):  # fmt: skip
            return Mxfp4Layout("weight_packed")
        case (
            "CompressedTensorsWNA16MoEMethod" | "CompressedTensorsWNA16MarlinMoEMethod"
            | "CompressedTensorsW4A8Fp8MoEMethod"
        ) if method.weight_quant.type == "int":  # fmt: skip
            given = method.weight_quant
            actorder = getattr(given, "actorder", None)
            return int4.compressed_layout(
                given.num_bits, given.group_size, given.symmetric, actorder
            )
        case "AutoGPTQMoEMethod":
            return int4.gptq_layout(method.quant_config)
        case "AutoAWQMoEMethod":
            return int4.awq_layout(method.quant_config)
        case "MoeWNA16Method":
            return int4.wna16_layout(method.quant_config)
    raise Unsupported(f"the method {stock.__module__}.{stock.__name__} is unknown")


def _blocks(method: Any, otherwise: str) -> str:
    """An FP8 method's granularity."""
    if method.weight_block_size is None:
        return otherwise
    block = list(getattr(method, "moe_block_shape", method.weight_block_size))
    require(block == [FP8_BLOCK, FP8_BLOCK], f"FP8 has blocks of {block}")
    return "block"
