"""The formats of a case's weights, with INT4's variants, and where they meet FP8 activations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import weight_cases
from torch import Tensor
from weight_cases import DTYPES, WeightCase, k_step, random_int4, random_weight

import grouped_moe_gemm as gmg

from .trial import Trial

FORMATS = [*weight_cases.FORMATS, "int4", "int4"]  # which has 24 variants


@dataclass(frozen=True)
class Format:
    name: str
    # For INT4. None stands for whole rows, and for the activations' type.
    group: int | None = None
    scale_dtype: torch.dtype | None = None
    zero_points: bool = False

    @classmethod
    def draw(cls, t: Trial, names: Sequence[str], whose: str = "") -> "Format":
        if (name := t.pick(f"{whose}format", names)) != "int4":
            return cls(name)
        group = t.pick(f"{whose}group", [32, 64, 128, None])
        scale_dtype = t.pick(f"{whose}scale dtype", [None, *DTYPES, torch.float32, torch.float32])
        return cls(name, group, scale_dtype, t.chance(f"{whose}zero points", 0.4))

    @property
    def k_step(self) -> int:
        return self.group or 8 if self.name == "int4" else k_step(self.name)

    @property
    def granularity(self) -> str:
        """That of the FP8 weights whose activations are rounded in the same way."""
        return "block" if self.name == "fp8" else "channel"

    @property
    def is_fp8(self) -> bool:
        return self.name.startswith("fp8")

    @property
    def takes_fp8(self) -> bool:
        return self.is_fp8 or self.name in ("mxfp4", "int4")

    def weight(self, experts: int, n: int, k: int, dtype: torch.dtype) -> WeightCase:
        """On the CPU. INT4's scales use all of their bits, so the kernels have to round."""
        if self.name != "int4":
            return random_weight(self.name, experts, n, k, "cpu", dtype)
        plain = random_int4(experts, n, k, "cpu", self.group, torch.float32, self.zero_points)
        data, short, _ = plain.given.raw_arguments
        short, zeros = (short[..., 0], short[..., 1].char()) if self.zero_points else (short, None)
        # Zero points widen the codes' range.
        factors = (torch.rand(short.shape) / 2 + 0.75) * (0.6 if self.zero_points else 1)
        scale = (short * factors).to(self.scale_dtype or dtype)
        ratio = (scale.double() / short).repeat_interleave(self.group or k, -1)
        weight = gmg.Int4Weight.from_checkpoint(data, scale, zeros)
        return WeightCase(weight, lambda e, rows: plain.rows(e, rows) * ratio[e, rows], "cpu")


def rounds_for_4_bits(function: Callable[..., Tensor], given: dict[str, Any]) -> bool:
    """Whether a layer's call multiplies MXFP4 or INT4 weights by FP8 activations.

    The CPU does whenever it may. On a GPU that depends on the plan, so ask where the call runs.
    """
    parts = [given["w13"], given["w2"]]
    if shared := given.get("shared"):
        parts += [shared.w13, shared.w2]
    if not given["quantize_activations"] or not any(
        isinstance(weight, gmg.Mxfp4Weight | gmg.Int4Weight) for weight in parts
    ):
        return False
    return given["hidden"].is_cpu or any(
        "4_float8" in launch.kernel for launch in gmg.explain(function, **given).launches
    )
