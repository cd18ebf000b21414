"""Small checkpoints in each published layout, with the values that they stand for.

The encoders share no code with the package. They draw codes and scales at random, at about the
size of the weight that they replace, and decode them as each format defines.
"""

import json
import math
import re

import pytest
import torch
from int4_cases import awq_tensors, gptq_tensors, random_codes, values_of, words

safetensors = pytest.importorskip("safetensors.torch")

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
INDEX = "model.safetensors.index.json"


def _codes(weight):
    codes = torch.randint(16, weight.shape)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), E2M1[codes]


def _size(weight):
    """Differs by up to four times between matrices, so gate's scales are never up's."""
    return weight.float().std() * 2 ** (2 * torch.rand(()) - 1)


def _nvfp4(weight):
    packed, values = _codes(weight)
    scale = (64 + 128 * torch.rand(len(weight), weight.shape[1] // 16)).to(E4M3)
    factor = _size(weight) / 400
    return packed, scale, factor, values * scale.float().repeat_interleave(16, 1) * factor


def modelopt_nvfp4(name, weight):
    packed, scale, factor, values = _nvfp4(weight)
    unreached = {name.removesuffix(".weight") + ".input_scale": torch.zeros(())}
    return {name: packed, f"{name}_scale": scale, f"{name}_scale_2": factor, **unreached}, values


def compressed_nvfp4(name, weight):
    packed, scale, factor, values = _nvfp4(weight)
    divisor = {f"{name}_global_scale": 1 / factor[None]}
    return {f"{name}_packed": packed, f"{name}_scale": scale, **divisor}, values


def _mxfp4(weight):
    packed, values = _codes(weight)
    shape = (*weight.shape[:-1], weight.shape[-1] // 32)
    exponent = torch.randint(-1, 2, shape) + round(math.log2(_size(weight) / 4))
    scale = (exponent + 127).to(torch.uint8)
    return packed, scale, values * (2.0**exponent).repeat_interleave(32, -1)


def gpt_oss_mxfp4(name, weight):
    """`weight` and the values are [E, K, N], as the model has them."""
    packed, scale, values = _mxfp4(weight.mT)
    return {f"{name}_blocks": packed.unflatten(-1, (-1, 16)), f"{name}_scales": scale}, values.mT


def deepseek_mxfp4(name, weight):
    packed, scale, values = _mxfp4(weight)
    key = name.replace(".weight", ".scale")
    return {name: packed.view(torch.int8), key: scale.view(torch.float8_e8m0fnu)}, values


def fp8(granularity, suffix="_scale", dtype=torch.float32):
    def encode(name, weight):
        *stack, n, k = weight.shape
        down, across = {"tensor": (n, k), "channel": (1, k), "block": (128, 128)}[granularity]
        data = (64 * torch.randn(weight.shape)).clamp(-448, 448).to(E4M3)
        scale = (0.5 + torch.rand(*stack, -(-n // down), -(-k // across))) * _size(weight) / 64
        scale = scale.to(dtype)
        spread = scale.float().repeat_interleave(down, -2).repeat_interleave(across, -1)
        scale = scale.reshape(stack) if granularity == "tensor" else scale
        return {name: data, name + suffix: scale}, data.float() * spread[..., :n, :k]

    return encode


def int4(writer, group=32, symmetric=False, dtype=torch.bfloat16, scattered=False):
    """`group` is None for whole rows. `scattered` puts each group's columns anywhere in the row."""

    def encode(name, weight):
        n, k = weight.shape[-2:]
        parts = random_codes(weight.shape, group or k, dtype, symmetric, _size(weight) / 6)
        places = torch.randperm(k) if scattered else torch.arange(k)
        codes, scale, zeros = parts[0][..., places], *parts[1:]
        g_idx = (places // (group or k)).int()
        if writer == "awq":
            held = dict(zip(("qweight", "scales", "qzeros"), awq_tensors(*parts), strict=True))
        elif writer.startswith("gptq"):
            tensors = *gptq_tensors(codes, scale, zeros, writer == "gptq_v2")[:3], g_idx
            held = dict(zip(("qweight", "scales", "qzeros", "g_idx"), tensors, strict=True))
        else:
            held = {"weight_packed": words(codes), "weight_scale": scale}
            held["weight_shape"] = torch.tensor(weight.shape, dtype=torch.int32)
            padded = torch.nn.functional.pad(zeros.mT, (0, -n % 8))
            held |= {} if symmetric else {"weight_zero_point": words(padded).mT}
            held |= {"weight_g_idx": g_idx} if scattered else {}
        module = name.removesuffix("weight")
        return {module + end: one for end, one in held.items()}, values_of(*parts)[..., places]

    return encode


def compressed_int4(**weights):
    return _compressed("pack-quantized", **{"type": "int", "num_bits": 4} | weights)


def _compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", **weights}}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"experts": {"quant_algo": "W4A16_NVFP4"}, "attn": {"quant_algo": "FP8"}},
}
BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = GPTQ | {"quant_method": "awq", "version": "GEMM", "zero_point": True}
# The config, the experts' encoder, the dense layers' if it differs, and the class of the result.
SCHEMES = {
    "modelopt": (MODELOPT, modelopt_nvfp4, None, "Nvfp4Weight"),
    "modelopt-mixed": (MIXED, modelopt_nvfp4, fp8("tensor"), "Nvfp4Weight"),
    "compressed-nvfp4": (
        _compressed("nvfp4-pack-quantized", num_bits=4, group_size=16),
        compressed_nvfp4,
        None,
        "Nvfp4Weight",
    ),
    **{
        f"compressed-{strategy}": (
            _compressed("float-quantized", num_bits=8, strategy=strategy),
            fp8(strategy, dtype=torch.bfloat16),
            None,
            "Fp8Weight",
        )
        for strategy in ("tensor", "channel", "block")
    },
    "block-fp32": (BLOCK, fp8("block", "_scale_inv"), None, "Fp8Weight"),
    "block-bf16": (BLOCK, fp8("block", "_scale_inv", torch.bfloat16), None, "Fp8Weight"),
    "block-e8m0": (BLOCK, fp8("block", "_scale_inv", torch.float8_e8m0fnu), None, "Fp8Weight"),
    "block-with-fp4-experts": (BLOCK, deepseek_mxfp4, fp8("block", "_scale_inv"), "Mxfp4Weight"),
    **{
        name: (config, encode, None, "Int4Weight")
        for name, config, encode in [
            ("compressed-int4", compressed_int4(group_size=32), int4("compressed", symmetric=True)),
            ("compressed-zeros", compressed_int4(symmetric=False), int4("compressed", None)),
            ("gptq", GPTQ, int4("gptq", dtype=torch.float16)),
            ("gptq-v2", GPTQ | {"checkpoint_format": "gptq_v2"}, int4("gptq_v2")),
            ("awq", AWQ, int4("awq", dtype=torch.float16)),
        ]
    },
}
EXPERT = r"experts\.\d+\.\w+\.weight$"
DENSE = r"(attn\.\w+_proj|shared_experts?\.\w+_proj|lm_head)\.weight$"


def encoded(tensors, encoders):
    """(what the file holds, the FP32 values). `encoders` maps patterns of names to encoders."""
    held, values = {}, dict(tensors)
    for name, tensor in tensors.items():
        encode = next((e for pattern, e in encoders.items() if re.search(pattern, name)), None)
        if encode is None:
            held[name] = tensor
        else:
            parts, values[name] = encode(name, tensor)
            held |= parts
    return held, values


def in_scheme(tensors, scheme):
    config, experts, dense, _ = SCHEMES[scheme]
    return config, *encoded(tensors, {EXPERT: experts, DENSE: dense or experts})


def write(folder, tensors, config=None, scheme=None, shards=1):
    """Tensors are dealt out in turn, so a weight and its scales lie in different shards."""
    folder.mkdir(parents=True, exist_ok=True)
    config = (config or {}) | ({"quantization_config": scheme} if scheme else {})
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{shard}.safetensors" for shard in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    places = {name: files[place % shards] for place, name in enumerate(sorted(tensors))}
    for file in files:
        held = {
            name: tensors[name].contiguous().clone() for name in tensors if places[name] == file
        }
        safetensors.save_file(held, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def separate_layer(prefix, names=("gate_proj", "up_proj", "down_proj"), sizes=(4, 160, 288)):
    experts, inner, hidden = sizes
    return {
        f"{prefix}.{expert}.{name}.weight": (
            torch.randn((hidden, inner) if name == names[-1] else (inner, hidden)) / 16
        ).bfloat16()
        for expert in range(experts)
        for name in names
    }


def joined(values, prefix, names=("gate_proj", "up_proj", "down_proj")):
    """`w13` and `w2`, from a matrix for each expert."""
    count = sum(bool(re.fullmatch(rf"{prefix}\.\d+\.{names[0]}\.weight", key)) for key in values)
    *first, second = (
        torch.stack([values[f"{prefix}.{e}.{name}.weight"] for e in range(count)]) for name in names
    )
    return torch.cat(first, 1), second


def assert_values(weight, expected, rtol=1e-6):
    found = weight if isinstance(weight, torch.Tensor) else weight.dequantize(torch.float32)
    torch.testing.assert_close(found.float().cpu(), expected.float(), rtol=rtol, atol=0)


_COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN = {"num_experts": 4, "moe_intermediate_size": 32}
_QWEN35 = _QWEN | {
    "head_dim": 32,
    "shared_expert_intermediate_size": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_GROUPED = {"n_routed_experts": 4, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
FAMILIES = {
    "qwen3_moe": _QWEN,
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32, "intermediate_size": 64},
    "deepseek_v3": _GROUPED
    | {
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "nemotron_h": _GROUPED
    | {
        "layers_block_type": ["attention", "moe"],
        "head_dim": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "qwen3_5_moe": _QWEN35,
}
_LLAMA4 = {
    "num_local_experts": 4,
    "head_dim": 32,
    "intermediate_size_mlp": 32,
    "num_experts_per_tok": 1,
    "attention_chunk_size": 16,
}
# Those that only some tests build.
OTHER_FAMILIES = {
    "llama4_text": _LLAMA4,
    "llama4": _LLAMA4,
    "qwen3_vl_moe": _QWEN | {"head_dim": 32},
    "diffusion_gemma": _QWEN | {"top_k_experts": 2, "head_dim": 32, "global_head_dim": 32},
}


def small_model(family, **changes):
    transformers = pytest.importorskip("transformers")
    sizes = _COMMON | (FAMILIES | OTHER_FAMILIES)[family] | changes
    auto = transformers.AutoModelForCausalLM
    if family in ("qwen3_5_moe", *OTHER_FAMILIES) and family != "llama4_text":
        vision = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 2}
        if family == "diffusion_gemma":
            vision |= {"num_hidden_layers": 1, "position_embedding_size": 16}
        elif family == "llama4":
            vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
            vision |= dict.fromkeys(["vision_output_dim", "projector_input_dim"], 32)
            vision |= {"projector_output_dim": 32}
        else:
            vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
            vision |= {"num_position_embeddings": 16}
        sizes = {"text_config": sizes, "vision_config": vision}
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(transformers.AutoConfig.for_model(family, **sizes), dtype="bfloat16")
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") or "experts" in name:
            tensor.normal_(std=0.1)
    return model


def saved(model, folder):
    """(config, tensors), as transformers writes them."""
    model.save_pretrained(folder)
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    return json.loads((folder / "config.json").read_text()), dict(sorted(tensors.items()))


def experts_of(model):
    return {name: part for name, part in model.named_modules() if hasattr(part, "is_concatenated")}
