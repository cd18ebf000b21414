"""Finds the MoE layers of a checkpoint by their tensors' names, and reads them."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .._weights import Weight
from ._stacks import PER_EXPERT, ROLES, Projection, read_stack, require_one_format, sibling
from ._stored import Catalogue

# The names of w13's parts, then of w2, where a tensor holds all the experts.
_STACKED = (
    ("gate_up_proj", "down_proj"),
    ("input_linear.weight", "output_linear.weight"),
    ("gate_proj.weight", "up_proj.weight", "down_proj.weight"),
)
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Experts:
    """One layer's experts. Each field is the argument of `fused_experts` that has its name."""

    w13: Weight
    w2: Weight
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    interleaved: bool = False


def _natural(name: str) -> list[str | int]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


class Checkpoint:
    """A folder with config.json and safetensors files. Opening it reads only their headers."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not Path(folder).is_dir():
            raise FileNotFoundError(f"folder: must be a checkpoint's folder; got {str(folder)!r}")
        self._catalogue = Catalogue(Path(folder))
        self._separate: dict[str, list[re.Match[str]]] = {}
        self._stacked: dict[str, tuple[str, ...]] = {}
        for name in self._catalogue.names:
            if match := PER_EXPERT.fullmatch(name):
                self._separate.setdefault(match["layer"], []).append(match)
            elif len(self._catalogue.entry(name).shape) >= 3:
                for ends in _STACKED:
                    for end in ends:
                        if name.endswith(f".{end}"):
                            self._stacked[name.removesuffix(f".{end}")] = ends

    @property
    def layers(self) -> list[str]:
        """The MoE layers in order, each named by what its experts' tensors start with."""
        return sorted({*self._separate, *self._stacked}, key=_natural)

    def num_experts(self, layer: str | int) -> int:
        """How many experts `layer` has. It is one of `layers`, or an index into them."""
        layer = self._named(layer)
        if layer not in self._separate:
            return self._catalogue.entry(f"{layer}.{self._stacked[layer][0]}").shape[0]
        # The config shows whether the last experts are missing.
        config = self._catalogue.config
        config = config.get("vision_config" if "vis" in layer else "text_config") or config
        declared = [count for key in _COUNTS if isinstance(count := config.get(key), int)]
        return max(*declared[:1], 0, *(int(m["expert"]) + 1 for m in self._separate[layer]))

    def read_experts(
        self,
        layer: str | int,
        experts: range | None = None,
        *,
        device: torch.device | str | int = "cpu",
        dtype: torch.dtype = torch.bfloat16,
    ) -> Experts:
        """Reads `experts` of `layer`, or all of them. Other experts' weights are not read.

        Quantised weights stay packed. Other weights, and biases, become `dtype`.
        """
        layer, device = self._named(layer), torch.device(device)
        count = self.num_experts(layer)
        experts = range(count) if experts is None else experts
        if not isinstance(experts, range) or not experts or min(experts) < 0:
            raise ValueError(f"experts: must be a range of one or more experts; got {experts!r}")
        if max(experts) >= count:
            raise ValueError(f"experts: must lie within range({count}); got {experts!r}")
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(f"dtype: must be torch.bfloat16, float16 or float32; got {dtype!r}")

        separate = layer in self._separate
        *first, second = self._matrices(layer, count) if separate else self._stacks(layer, count)
        require_one_format(first)
        require_one_format([second])
        w13, w2 = (read_stack(parts, experts, device, dtype) for parts in (first, [second]))
        biases = [f"{layer}.gate_up_proj_bias", f"{layer}.down_proj_bias"]
        if not any(name in self._catalogue for name in biases):
            return Experts(w13, w2, interleaved=self._interleaved(first))
        w13_bias, w2_bias = (
            self._catalogue.weight(name)
            .checked((count, weight.shape[1]))
            .expanded(device, dtype)[list(experts)]
            for name, weight in zip(biases, (w13, w2), strict=True)
        )
        return Experts(w13, w2, w13_bias, w2_bias, self._interleaved(first))

    def _interleaved(self, first: list[Projection]) -> bool:
        return len(first) == 1 and self._catalogue.config.get("model_type") == "gpt_oss"

    def _named(self, layer: str | int) -> str:
        layers = self.layers
        if isinstance(layer, int) and -len(layers) <= layer < len(layers):
            return layers[layer]
        if isinstance(layer, str) and layer in layers:
            return layer
        example = f", such as {layers[0]!r}," if layers else ""
        raise ValueError(
            f"layer: must be one of the {len(layers)} MoE layers of {self._catalogue.files.listing}"
            f"{example} or its index; got {layer!r}"
        )

    def _matrices(self, layer: str, count: int) -> list[Projection]:
        spellings = [match["projection"] for match in self._separate[layer]]
        roles = ["gate", "up", "down"] if "gate" in map(ROLES.get, spellings) else ["up", "down"]
        names = {
            role: [sibling(layer, spellings[0], e, role) for e in range(count)] for role in roles
        }
        for name in (name for group in names.values() for name in group):
            if (bias := f"{name.removesuffix('weight')}bias") in self._catalogue:
                raise self._catalogue.entry(bias).error("only stacked experts may have biases")
        found = {role: list(map(self._catalogue.weight, names[role])) for role in roles}
        order = {role: -1 if role == "down" else 1 for role in roles}
        # The shape that most agree on, so that an error blames the odd one.
        votes = Counter(one.shape[:: order[role]] for role in roles for one in found[role])
        shape = votes.most_common(1)[0][0]
        if len(shape) != 2:
            raise found["up"][0].data.error(f"shape must be [I, H]; got {list(shape)}")
        return [[one.checked(shape[:: order[role]]) for one in found[role]] for role in roles]

    def _stacks(self, layer: str, count: int) -> list[Projection]:
        *first, second = (self._catalogue.weight(f"{layer}.{end}") for end in self._stacked[layer])
        if len(second.shape) != 3:
            raise second.data.error(f"shape must be [E, H, I]; got {list(second.shape)}")
        rows = 2 // len(first)
        # Joined gate and up fit only one way round: [E, 2I, H] and [E, H, I], or both transposed.
        transposed = False
        if rows == 2 and len(first[0].data.shape) == len(second.data.shape) == 3:
            (_, n, k), (_, h, i) = (one.flipped().shape for one in (first[0], second))
            transposed = (n, k) == (2 * i, h)
        _, h, i = (second.flipped() if transposed else second).shape
        try:
            parts = [one.checked((count, rows * i, h), transposed) for one in first]
        except ValueError as error:
            raise ValueError(f"{error} (beside {second.data.key}, {list(second.shape)})") from None
        return [*parts, second.checked((count, h, i), transposed)]
