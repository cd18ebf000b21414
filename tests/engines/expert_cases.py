"""One layer's experts as a checkpoint holds them, and their results in float64, for any engine."""

from dataclasses import dataclass

import checkpoint_cases as files
import int4_schemes as int4
import torch
from exact_layer import assert_near, exact_experts
from routing_cases import exact_selection

E, H, I = 8, 256, 256  # noqa: E741
NAMES = ("gate_proj", "up_proj", "down_proj")
LIMIT, FP8_ACTIVATIONS_LIMIT = 0.008, 0.07


def _with_input_scale(encode, suffix="input_scale", shape=()):
    def both(name, weight):
        held, values = encode(name, weight)
        return held | {name.removesuffix("weight") + suffix: torch.full(shape, 0.02)}, values

    return both


def _compressed_mxfp4(name, weight):
    held, values = files.deepseek_mxfp4(name, weight)
    codes, scale = (tensor.view(torch.uint8) for tensor in held.values())
    return {f"{name}_packed": codes, f"{name}_scale": scale}, values


def _compressed(format, weights, activations=None):
    def described(values):
        return values and {"type": "float", "symmetric": True, "dynamic": False} | values

    group = {"weights": described(weights), "input_activations": described(activations)}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": {"targets": ["Linear"]} | group},
        "ignore": ["lm_head"],
    }


def _fp8(strategy, **more):
    return {"num_bits": 8, "strategy": strategy, **more}


_NVFP4 = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_STATIC_FP8 = _with_input_scale(files.fp8("tensor"))
# A checkpoint's quantization_config, and the encoder of its experts.
SCHEMES = {
    "16-bit": (None, lambda name, weight: ({name: weight}, weight)),
    "fp8-tensor": ({"quant_method": "fp8", "activation_scheme": "dynamic"}, files.fp8("tensor")),
    "fp8-static": ({"quant_method": "fp8", "activation_scheme": "static"}, _STATIC_FP8),
    "fp8-block": (files.BLOCK | {"activation_scheme": "dynamic"}, files.fp8("block", "_scale_inv")),
    "modelopt-fp8": ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": []}, _STATIC_FP8),
    "modelopt-nvfp4": (files.MODELOPT | {"ignore": []}, _with_input_scale(files.modelopt_nvfp4)),
    "compressed-fp8-tensor": (
        _compressed("float-quantized", _fp8("tensor"), _fp8("tensor")),
        _with_input_scale(files.fp8("tensor", dtype=torch.bfloat16)),
    ),
    "compressed-fp8-channel": (
        _compressed("float-quantized", _fp8("channel"), _fp8("token", dynamic=True)),
        files.fp8("channel", dtype=torch.bfloat16),
    ),
    "compressed-fp8-block": (
        _compressed(
            "float-quantized",
            _fp8("block", block_structure=[128, 128]),
            _fp8("group", group_size=128, dynamic=True),
        ),
        files.fp8("block", dtype=torch.bfloat16),
    ),
    "compressed-nvfp4": (
        _compressed("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
        _with_input_scale(files.compressed_nvfp4, "input_global_scale", (1,)),
    ),
    "compressed-nvfp4-a16": (_compressed("nvfp4-pack-quantized", _NVFP4), files.compressed_nvfp4),
    "compressed-mxfp4": (
        _compressed("mxfp4-pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
        _compressed_mxfp4,
    ),
    "int4-compressed": int4.compressed(),
    "int4-gptq": int4.gptq(),
    "int4-awq": int4.awq(),
}


@dataclass
class Experts:
    tensors: dict  # named as in "3.up_proj.weight_scale"
    w13: torch.Tensor
    w2: torch.Tensor

    @classmethod
    def random(cls, encode, dtype=torch.bfloat16, sizes=(E, I, H), names=NAMES):
        """Without "gate_proj" in `names`, `w13` is up's rows alone."""
        plain = {k: v.to(dtype) for k, v in files.separate_layer("experts", names, sizes).items()}
        held, values = files.encoded(plain, {files.EXPERT: encode})
        tensors = {name.removeprefix("experts."): tensor for name, tensor in held.items()}
        return cls(tensors, *(w.double() for w in files.joined(values, "experts", names)))

    def assert_result(self, got, hidden, logits, routing, limit=LIMIT, plus=0, **options):
        """`got` is the layer's for these logits, and `plus`. `options` are `fused_experts`'s."""
        weights, ids, clear = exact_selection(logits, routing)
        want, _ = exact_experts(hidden.cpu().double(), self.w13, self.w2, weights, ids, **options)
        assert (~clear).sum() <= len(clear) // 8
        assert_near(got.cpu()[clear], (want + plus)[clear], limit)
