"""A model of Qwen3-30B-A3B's shape whose weights are seeded, so that nothing is downloaded."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

import torch

HIDDEN, INTERMEDIATE, LAYERS = 2048, 768, 48
INT4_GROUP = 128
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": INT4_GROUP}
FORMATS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
    },
}
OPTIONS = ["--load-format=seeded", "--skip-tokenizer-init"]


def write_config(folder: Path, format: str, layers: int, shared: int = 0) -> Path:
    """`shared` is the width of a gated shared expert, which the real model does not have."""
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "vocab_size": 151936,
        "hidden_size": HIDDEN,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "moe_intermediate_size": INTERMEDIATE,
        "shared_expert_intermediate_size": shared,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    }
    if scheme := FORMATS[format]:
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(layers)]
        in_bf16 = {
            "fp8": {"ignored_layers": routers},
            "nvfp4": {"ignore": ["lm_head", "*self_attn*", "*shared_expert*", *routers]},
            "int4": {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_expert.*", *routers]},
        }
        config["quantization_config"] = scheme | in_bf16[format]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def fill(name: str, tensor: torch.Tensor) -> None:
    """Gives a parameter values that depend on its name alone and keep activations near 1.

    vLLM's dummy weights lie within 0.001 of zero, where nearly all FP8 values round to zero, so
    with them no check could tell right experts from wrong ones.
    """
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    gain = 2.0 if ".gate." in name else 0.5 if re.search("w2_|o_proj|down_proj", name) else 1.0
    if "norm" in name or name.endswith("input_scale"):
        tensor.fill_(1)
    elif name.endswith("weight_packed"):
        # From -7 to 7, stored plus 8. With -8 their mean would add up over the layers.
        shape = *tensor.shape[:-1], 4 * tensor.shape[-1]
        low, high = (tensor.new_empty(shape, dtype=torch.uint8) for _ in range(2))
        high.random_(1, 16, generator=generator).mul_(16)
        tensor.copy_(low.random_(1, 16, generator=generator).add_(high).view(torch.int32))
    elif name.endswith("weight_scale") and tensor.dtype == torch.bfloat16:
        # Those codes have an RMS of 4.3.
        scale = tensor.new_empty(tensor.shape).uniform_(0.5, 1.5, generator=generator)
        tensor.copy_(scale * (gain / 4.3 / (INT4_GROUP * tensor.shape[-1]) ** 0.5))
    elif name.endswith("weight_scale_inv"):
        tensor.uniform_(0.5, 1.5, generator=generator)
        tensor.mul_(gain / 64 / (128 * tensor.shape[-1]) ** 0.5)
    elif name.endswith("weight_scale"):
        wide = torch.empty_like(tensor, dtype=torch.bfloat16)
        tensor.copy_(wide.uniform_(64, 192, generator=generator))
    elif name.endswith("weight_scale_2"):
        # Random codes times those block scales have an RMS of 390.
        tensor.fill_(gain / 390 / (HIDDEN if "w13_" in name else INTERMEDIATE) ** 0.5)
    elif tensor.dtype == torch.uint8:
        tensor.random_(0, 256, generator=generator)
    elif tensor.dtype == torch.float8_e4m3fn:
        wide = torch.empty_like(tensor, dtype=torch.bfloat16)
        tensor.copy_(wide.normal_(0, 64, generator=generator).clamp_(-448, 448))
    elif name.endswith("weight"):
        fan_in = 1 if "embed_tokens" in name else tensor.shape[-1]
        tensor.normal_(0, gain / fan_in**0.5, generator=generator)
