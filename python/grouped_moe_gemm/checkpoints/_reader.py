"""Finds the MoE layers of a checkpoint by their tensors' names, and reads them."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._runtime.limits import MAX_EXPERTS
from .._weights import Weight
from ._catalogue import Catalogue
from ._config import declared_experts
from ._layout import Stack, oriented
from ._stacks import (
    PER_EXPERT,
    ROLES,
    Projection,
    members,
    natural,
    read_stack,
    require_one_format,
    siblings,
    stays_packed_if_interleaved,
)
from ._stored import Stored

# The names of w13's parts, then of w2, where a tensor holds all the experts.
_STACKED = (
    ("gate_up_proj", "down_proj"),
    ("input_linear.weight", "output_linear.weight"),
    ("gate_proj.weight", "up_proj.weight", "down_proj.weight"),
)


@dataclass(frozen=True)
class Experts:
    """One layer's experts. Each field is the argument of `fused_experts` that has its name."""

    w13: Weight
    w2: Weight
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    interleaved: bool = False


class Checkpoint:
    """A folder with config.json and safetensors files. Opening it reads only their headers."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not Path(folder).is_dir():
            raise FileNotFoundError(f"folder: must be a checkpoint's folder; got {str(folder)!r}")
        self._catalogue = Catalogue(Path(folder))
        # gpt-oss has transposed stacks, and gate's and up's rows alternate.
        self._gpt_oss = self._catalogue.config.get("model_type") == "gpt_oss"
        self._separate: dict[str, list[re.Match[str]]] = {}
        self._stacked: dict[str, tuple[str, ...]] = {}
        for name in self._catalogue.names:
            if match := PER_EXPERT.fullmatch(name):
                if match["kind"] == "weight":
                    self._separate.setdefault(match["layer"], []).append(match)
            elif len(self._catalogue.entry(name).shape) >= 3:
                for ends in _STACKED:
                    for end in ends:
                        if name.endswith(f".{end}"):
                            self._stacked[name.removesuffix(f".{end}")] = ends

    @property
    def layers(self) -> list[str]:
        """The MoE layers in order, each named by what its experts' tensors start with."""
        return sorted({*self._separate, *self._stacked}, key=natural)

    def num_experts(self, layer: str | int) -> int:
        """How many experts `layer` has. It is one of `layers`, or an index into them."""
        layer = self._named(layer)
        # The config shows whether the last experts are missing.
        declared = declared_experts(self._catalogue.config, layer)
        if layer in self._separate:
            last = max(self._separate[layer], key=lambda match: int(match["expert"]))
            entry = self._catalogue.entry(last.string)
            count = max(declared, int(last["expert"]) + 1)
        else:
            entry = self._catalogue.entry(f"{layer}.{self._stacked[layer][0]}")
            count = sum(entry.shape[:1])
        if not 1 <= count <= MAX_EXPERTS:
            raise entry.error(f"a layer must have from 1 to {MAX_EXPERTS} experts; got {count}")
        if count < declared:
            raise entry.error(
                f"must hold the {declared} experts of {self._catalogue.config_file}; got {count}"
            )
        return count

    def read_experts(
        self,
        layer: str | int,
        experts: range | None = None,
        *,
        device: torch.device | str | int = "cpu",
        dtype: torch.dtype = torch.bfloat16,
    ) -> Experts:
        """Reads `experts` of `layer`, or all of them. Other experts' weights are not read.

        Quantised weights stay packed. Other weights, and biases, become `dtype`, which must hold
        the values of all.
        """
        layer, device = self._named(layer), torch.device(device)
        count = self.num_experts(layer)
        experts = range(count) if experts is None else experts
        if not isinstance(experts, range) or not experts or min(experts[0], experts[-1]) < 0:
            raise ValueError(f"experts: must be a range of one or more experts; got {experts!r}")
        if max(experts[0], experts[-1]) >= count:
            raise ValueError(f"experts: must lie within range({count}); got {experts!r}")
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(f"dtype: must be torch.bfloat16, float16 or float32; got {dtype!r}")

        separate = layer in self._separate
        *first, second = self._matrices(layer, count) if separate else self._stacks(layer, count)
        require_one_format(first)
        require_one_format([second])
        biases = self._biases(layer, count, [*first, second])
        read = partial(read_stack, experts=experts, device=device, dtype=dtype)
        interleaved = self._gpt_oss and stays_packed_if_interleaved(first)
        w13, w2 = read(first, interleaved=interleaved), read([second])
        if not biases:
            return Experts(w13, w2, interleaved=interleaved)
        w13_bias: Any = read(biases[:-1], interleaved=self._gpt_oss)
        w2_bias: Any = read(biases[-1:])
        if self._gpt_oss and not interleaved:
            w13_bias = torch.cat([w13_bias[:, 0::2], w13_bias[:, 1::2]], 1)
        return Experts(w13, w2, w13_bias[..., 0], w2_bias[..., 0], interleaved)

    def _named(self, layer: str | int) -> str:
        if not (layers := self.layers):
            raise self._catalogue.files.missing("an MoE layer")
        if isinstance(layer, int) and -len(layers) <= layer < len(layers):
            return layers[layer]
        if isinstance(layer, str) and layer in layers:
            return layer
        raise ValueError(
            f"layer: must be one of the {len(layers)} MoE layers of {self._catalogue.files.listing}"
            f", such as {layers[0]!r}, or its index; got {layer!r}"
        )

    def _matrices(self, layer: str, count: int) -> list[Projection]:
        matches = self._separate[layer]
        held = {ROLES[match["projection"]] for match in matches}
        gated = ["gate", "up"] if "gate" in held else ["gate_up" if "gate_up" in held else "up"]
        found = {
            role: list(map(self._catalogue.weight, siblings(matches[0], role, count, "weight")))
            for role in (*gated, "down")
        }
        for one in (one for part in found.values() for one in part):
            if len(one.shape) != 2 or not one.nbytes:
                raise one.data.error(f"shape must be a matrix's; got {list(one.shape)}")

        def sizes(role: str, one: Stored) -> tuple[int, int]:
            n, k = one.shape
            return {"down": (k, n), "gate_up": (n // 2, k)}.get(role, (n, k))

        # The sizes that most agree on, so that an error blames the odd one.
        i, h = Counter(sizes(role, one) for role in found for one in found[role]).most_common()[0][
            0
        ]
        shapes = {"down": (h, i), "gate_up": (2 * i, h)}
        return [[one.checked(shapes.get(role, (i, h))) for one in found[role]] for role in found]

    def _stacks(self, layer: str, count: int) -> list[Projection]:
        *first, second = (self._catalogue.weight(f"{layer}.{end}") for end in self._stacked[layer])
        if len(second.shape) != 3 or not second.nbytes:
            raise second.data.error(f"shape must be [E, H, I]; got {list(second.shape)}")
        rows = 2 // len(first)
        # Joined gate and up fit only one way round: [E, 2I, H] and [E, H, I], or both transposed.
        for transposed in (False, True) if rows == 2 else ():
            _, h, i = second.turned(transposed).shape
            if first[0].turned(transposed).shape == (count, 2 * i, h):
                w13, w2 = Stack(first[0], (count, 2 * i, h)), Stack(second, (count, h, i))
                usual = self._gpt_oss or None
                return [oriented(w13, w2, usual), oriented(w2, w13, usual)]
        _, h, i = second.shape
        try:
            parts = [one.checked((count, rows * i, h)) for one in first]
        except ValueError as error:
            raise ValueError(f"{error} (beside {second.data.key}, {list(second.shape)})") from None
        return [*parts, second.checked((count, h, i))]

    def _biases(self, layer: str, count: int, weights: list[Projection]) -> list[Projection]:
        """One for each of `weights`, or two stacks whatever those are, or none."""

        def name(weight: Stored) -> str:
            return re.sub(r"q?weight(_packed)?$", "bias", weight.data.key)

        def own(weight: Stored) -> Stored:
            return self._catalogue.bias(name(weight), weight.shape[:-1])

        if any(
            name(one).endswith("bias") and name(one) in self._catalogue for one in members(weights)
        ):
            return [
                list(map(own, part)) if isinstance(part, list) else own(part) for part in weights
            ]
        names = [f"{layer}.gate_up_proj_bias", f"{layer}.down_proj_bias"]
        if not any(name in self._catalogue for name in names):
            return []
        *first, second = (members([part])[0].shape[-2] for part in weights)
        return list(map(self._catalogue.bias, names, [(count, sum(first)), (count, second)]))
