"""Matches a checkpoint's tensors to a model's, and checks them before any is read.

transformers' own tables rename the keys, and convert whatever is not an expert's weight.
"""

import copy
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints._stacks import (
    PER_EXPERT,
    ROLES,
    Projection,
    members,
    require_one_format,
    sibling,
)
from ..checkpoints._stored import Catalogue, Stored

# Scales for activations and the KV cache, which stay in 16 bits, and buffers that are recomputed.
_NEVER_NEEDED = (
    r"[._](input|output|activation|k|v|q|kv|prob)(_global)?_(scale|scale_ub|zero_point)$",
    r"weight_zero_point$",
    r"rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
)


def is_experts(module: nn.Module) -> bool:
    """Whether it uses transformers' experts interface."""
    return hasattr(module, "is_concatenated") and hasattr(module, "has_gate")


@dataclass
class Step:
    """How to make the model's tensor `target`.

    An expert weight that can be read as it lies has `projections`. Anything else has `sources`,
    each with the pattern of `converter` that it matched.
    """

    target: str
    converter: Any = None
    names: dict[str, str | None] = field(default_factory=dict)
    sources: list[tuple[Stored, str | None]] = field(default_factory=list)
    projections: list[Projection] = field(default_factory=list)

    @property
    def stored(self) -> list[Stored]:
        return members(self.projections) + [stored for stored, _ in self.sources]

    @property
    def targets(self) -> list[str]:
        """A converter may split its sources into several."""
        patterns = self.converter.target_patterns if self.converter else [self.target]
        return [self.target.replace(patterns[0], pattern) for pattern in patterns]


class Plan:
    """`steps` are in the order of the files. `absent` are tensors that the model can do without."""

    def __init__(self, model: Any, catalogue: Catalogue, quantize: str | None) -> None:
        from transformers import conversion_mapping, core_model_loading

        self._model, self._catalogue, self._quantize = model, catalogue, quantize
        self._loading = core_model_loading
        self.state: dict[str, Tensor] = model.state_dict()
        self.experts: dict[str, Any] = {
            f"{path}.{name}": module
            for path, module in model.named_modules()
            if is_experts(module)
            for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        }
        transforms = conversion_mapping.get_model_conversion_mapping(model)
        self._converters = [t for t in transforms if isinstance(t, self._loading.WeightConverter)]
        self._renamings = [t for t in transforms if isinstance(t, self._loading.WeightRenaming)]

        steps, unused = self._match()
        self.transforms = [transform for transform in transforms if transform.was_used()]
        for step in steps:
            self._resolve(step)
        self.absent = self._absent({target for step in steps for target in step.targets})
        self.steps = sorted(steps, key=lambda step: min(s.data[:2] for s in step.stored))
        ignored = "|".join([*_NEVER_NEEDED, *(model._keys_to_ignore_on_load_unexpected or ())])
        if unused := [name for name in unused if not re.search(ignored, name)]:
            warnings.warn(
                f"{catalogue.files.listing}: {type(model).__name__} has no place for "
                f"{len(unused)} tensors, such as {unused[0]}",
                stacklevel=3,
            )

    def _renamed(self, name: str) -> tuple[str, str | None]:
        rename, prefix = self._loading.rename_source_key, self._model.base_model_prefix
        target, pattern = rename(name, self._renamings, self._converters, prefix, self.state)
        if target in self.state:
            return target, pattern
        if name in self.state:
            return name, None
        if match := PER_EXPERT.fullmatch(name):
            # Quantisers also split the experts of families whose own checkpoints stack them.
            ends = ["down_proj"] if ROLES[match["projection"]] == "down" else ["gate_up_proj"]
            for end in (*ends, "up_proj"):
                stack, _ = rename(
                    f"{match['layer']}.{end}", self._renamings, [], prefix, self.state
                )
                if stack in self.experts and self.experts[stack].is_concatenated:
                    return stack, None
        return target, None

    def _match(self) -> tuple[list[Step], list[str]]:
        converters = {p: one for one in self._converters for p in one.source_patterns}
        steps: dict[str, Step] = {}
        unused = []
        for name in sorted(self._catalogue.names, key=self._loading.dot_natural_key):
            target, pattern = self._renamed(name)
            if target not in self.state:
                unused.append(target)
                continue
            if target not in steps:
                steps[target] = Step(target, copy.deepcopy(converters.get(pattern)))
            steps[target].names[name] = pattern
        return list(steps.values()), unused

    def _resolve(self, step: Step) -> None:
        if step.target in self.experts:
            step.projections = self._projections(step)
        if step.projections:
            require_one_format(step.projections)
        else:
            if step.converter is None and len(step.names) > 1:
                first, second, *_ = step.names
                raise self._catalogue.entry(second).error(f"{first} already gives {step.target}")
            like = self.state[step.target]
            for name, pattern in step.names.items():
                if like.is_floating_point():
                    stored = self._catalogue.weight(name)
                else:
                    stored = Stored(self._catalogue.entry(name))
                shape = stored.shape if step.converter else tuple(like.shape)
                step.sources.append((stored.checked(shape), pattern))
        packed = next((stored for stored in step.stored if stored.quantized), None)
        if packed and step.target in self.experts:
            if self._quantize:
                raise ValueError(
                    f"quantize: must be None where the experts are quantised already, as "
                    f"{packed.data.key} of {packed.data.file} is; got {self._quantize!r}"
                )
            if not step.projections:
                warnings.warn(
                    f"{self._catalogue.files.listing}: the experts are expanded to 16 bits, "
                    f"since {type(self._model).__name__} rearranges them as it loads",
                    stacklevel=4,
                )

    def _projections(self, step: Step) -> list[Projection]:
        """Empty where transformers' converter must do the work."""
        module = self.experts[step.target]
        count, n, k = self.state[step.target].shape
        n, k = (k, n) if module.is_transposed else (n, k)
        operations = step.converter.operations if step.converter else []
        kinds = [type(operation).__name__ for operation in operations]
        name = next(iter(step.names))

        match = PER_EXPERT.fullmatch(name)
        if match and set(kinds) <= {"MergeModulelist", "Concatenate"}:
            roles = step.target.rpartition(".")[2].split("_")[:-1]
            names = [
                [sibling(match["layer"], match["projection"], e, role) for e in range(count)]
                for role in roles
            ]
            if extra := sorted(step.names.keys() - {one for part in names for one in part}):
                raise self._catalogue.entry(extra[0]).error(
                    f"is none of the {count} experts that config.json gives the layer"
                )
            each = (n // len(roles), k)
            return [[self._catalogue.weight(one).checked(each) for one in part] for part in names]

        stacks = [self._catalogue.weight(one) for one in step.names]
        if not self._quantize and not any(one.quantized for one in stacks):
            return []
        if kinds == ["Concatenate"] and len(stacks) == 2 and not module.is_transposed:
            places = [step.converter.source_patterns.index(p) for p in step.names.values()]
            return [stacks[places.index(half)].checked((count, n // 2, k)) for half in range(2)]
        if kinds not in ([], ["Transpose"]) or len(stacks) > 1:
            return []
        stored, shape = stacks[0], (count, n, k)
        if stored.format in ("nvfp4", "mxfp4") or (kinds and operations[0].check_dims):
            # The shape tells. FP4's always does, since only K is halved.
            transposed = stored.shape != shape and stored.flipped().shape == shape
        else:
            transposed = module.is_transposed != bool(kinds)
        return [stored.checked(shape, transposed)]

    def _absent(self, found: set[str]) -> set[str]:
        tied = self._model.all_tied_weights_keys
        present = {tied.get(name, name) for name in found}
        optional = self._model._keys_to_ignore_on_load_missing or ()
        absent = self.state.keys() - found
        missing = [
            name
            for name in self.state
            if name in absent
            and tied.get(name, name) not in present
            and not any(re.search(pattern, name) for pattern in optional)
        ]
        if missing:
            more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
            raise self._catalogue.files.missing(f"{missing[0]}{more}")
        return absent

    def dtype_of(self, target: str, dtype: torch.dtype) -> torch.dtype:
        """The type that transformers gives it, in a model of `dtype`."""
        for pattern, kept in self._model._get_dtype_plan(dtype).items():
            if re.search(pattern.replace("*", ".*"), target):
                return kept
        return self.state[target].dtype
