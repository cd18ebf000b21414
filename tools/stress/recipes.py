"""What a layer's case may add for training: adapters, FP8 products, and weights in FP32."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from layer_cases import Layer
from torch import Tensor
from weight_cases import E4M3

from grouped_moe_gemm._runtime.arguments import ADAPTERS, WEIGHTS
from grouped_moe_gemm._runtime.support import has_hopper_kernels

from .trial import Trial

RANKS = [1, 4, 8, 8, 13, 16, 16, 16, 24, 32, 40, 64, 136, 256]
BLOCK = 128


@dataclass(frozen=True)
class Recipe:
    lora: bool = False
    fp8: bool = False
    autocast: bool = False

    @classmethod
    def draw(cls, t: Trial, trains: bool) -> "Recipe":
        lora = t.chance_apart("lora", 0.25 if trains else 0.15)
        served = not t.on_gpu or has_hopper_kernels(torch.device(t.memory.device))
        fp8 = served and not lora and t.chance_apart("FP8 training", 0.2 if trains else 0.05)
        if fp8:
            t.portable = t.note("portable", False)
        return cls(lora, fp8, trains and t.chance_apart("autocast", 0.2))

    def paths(self, trains: bool) -> list[str]:
        """Those worth forcing, where "" leaves the choice to the planner."""
        backward = ["gathered_rows", "copied_rows", "expanded"] * (trains and not self.fp8)
        if self.lora:
            return ["", "", "", "unfused", "unfused", *backward]
        forward = ["", "", "prefill", "prefill", "striped", "split_k", "decode"]
        return [*forward, *backward, *["unfused"] * self.fp8 * trains]

    def arguments(self, t: Trial, layer: Layer, given: dict[str, Any]) -> dict[str, Any]:
        """Those to add to `given` or to replace there. FP32 tensors hold 16-bit values."""
        found = _draw_adapters(t, layer) if self.lora else {}
        wide = list(ADAPTERS) if self.lora and t.chance("FP32 adapters", 0.4) else []
        if self.autocast or (self.fp8 and t.chance("FP32 weights", 0.4)):
            wide += [name for name in WEIGHTS if name not in ADAPTERS]
        both = given | found
        found |= {name: both[name].float() for name in wide if torch.is_tensor(both.get(name))}
        return found | ({"precision": "fp8"} if self.fp8 else {})


PLAIN = Recipe()


def _draw_adapters(t: Trial, layer: Layer) -> dict[str, Any]:
    """Their terms are half as large as the weights' own, whatever the scale."""
    scale = t.pick("lora scale", [1.0, 1.0, 0.3, -0.5, 2.0, 16.0])
    first, second = t.random.choices(RANKS, k=2)
    ranks = t.pick("ranks", [(first, first)] * 3 + [(first, second), (first, 0), (0, second)])
    found: dict[str, Any] = {"lora_scale": scale}
    for suffix, weight, rank in zip(("13", "2"), layer.weights, ranks, strict=True):
        experts, n, k = weight.shape
        if rank:
            a, b = torch.randn(experts, rank, k) / k**0.5, torch.randn(experts, n, rank) / rank**0.5
            found[f"lora_a{suffix}"] = a.to(layer.dtype)
            found[f"lora_b{suffix}"] = (b / 2 / scale).to(layer.dtype)
    return found


def in_fp8_blocks(weight: Tensor) -> Tensor:
    """The values that both passes of FP8 training multiply by."""
    experts, n, k = weight.shape
    padded = F.pad(weight, (0, -k % BLOCK, 0, -n % BLOCK)).float()
    blocks = padded.reshape(experts, -1, BLOCK, padded.shape[2] // BLOCK, BLOCK)
    scale = blocks.abs().amax((2, 4), keepdim=True).clamp_min(1e-30) / 448
    values = (blocks / scale).clamp(-448, 448).to(E4M3).double() * scale
    return values.reshape(padded.shape)[:, :n, :k]
