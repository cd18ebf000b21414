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

from ..checkpoints._catalogue import Catalogue
from ..checkpoints._layout import Stack, oriented
from ..checkpoints._stacks import (
    PER_EXPERT,
    ROLES,
    Projection,
    members,
    natural,
    require_one_format,
    siblings,
    stays_packed_if_interleaved,
)
from ..checkpoints._stored import Stored

# Scales for activations and the KV cache, which stay in 16 bits, and buffers that are recomputed.
_NEVER_NEEDED = (
    r"[._](input|output|activation|k|v|q|kv|prob)(_global)?_(scale|scale_ub|zero_point)$",
    r"weight_zero_point$",
    r"rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
)
# Of tensors that only the config sizes. Larger checkpoints may have as many bytes as they store.
_MAX_UNSTORED_BYTES = 64 << 20


def is_experts(module: nn.Module) -> bool:
    """Whether it uses transformers' experts interface."""
    return hasattr(module, "is_concatenated") and hasattr(module, "has_gate")


@dataclass
class Step:
    """How to make the model's tensor `target`.

    An expert weight or bias that we stack has `projections`. Anything else has `sources`,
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
    def operations(self) -> list[str]:
        return [type(one).__name__ for one in (self.converter.operations if self.converter else ())]

    @property
    def targets(self) -> list[str]:
        """A converter may split its sources into several."""
        patterns = self.converter.target_patterns if self.converter else [self.target]
        return [self.target.replace(patterns[0], pattern) for pattern in patterns]


class Plan:
    """`steps` are in the order of the files. `absent` are tensors that the model can do without.

    `tied` gives, for those that the model ties to a tensor which is stored, that tensor's name.
    With `by_expert`, stacks are read one expert at a time. With `resize`, a tensor that is stored
    in another shape counts as absent.
    """

    def __init__(
        self, model: Any, catalogue: Catalogue, quantize: str | None, by_expert: bool, resize: bool
    ) -> None:
        from transformers import conversion_mapping, core_model_loading

        self._model, self._catalogue, self._quantize = model, catalogue, quantize
        self._loading, self._by_expert = core_model_loading, by_expert or bool(quantize)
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
        try:
            self._new = self._new_head() | (self._resized(steps) if resize else set())
            for step in steps.values():
                self._resolve(step, steps)
            self.absent, self.tied = self._absent({t for s in steps.values() for t in s.targets})
        except ValueError as error:  # either file may be the wrong one
            raise ValueError(f"{error} (for the model of {catalogue.config_file})") from None
        self._check_unstored()
        self.steps = sorted(steps.values(), key=lambda step: min(s.data[:2] for s in step.stored))
        ignored = "|".join([*_NEVER_NEEDED, *(model._keys_to_ignore_on_load_unexpected or ())])
        if unused := [name for name in unused if not re.search(ignored, name)]:
            warnings.warn(
                f"{catalogue.files.listing}: {type(model).__name__} has no place for "
                f"{len(unused)} tensors, such as {unused[0]}",
                stacklevel=3,
            )
        if new := sorted(self._new & self.absent - self.tied.keys()):
            warnings.warn(
                f"{catalogue.files.listing}: has no values for {', '.join(new)}, which are "
                f"initialised at random and need training",
                stacklevel=3,
            )

    def _new_head(self) -> set[str]:
        """What lies outside the base model, if the checkpoint is of a model for another task."""
        model = self._model
        named = self._catalogue.config.get("architectures")
        if model.can_generate() or not named or type(model).__name__ in named:
            return set()
        inside = f"{model.base_model_prefix}." if model.base_model is not model else ""
        return {name for name in self.state if not name.startswith(inside)}

    def _resized(self, steps: dict[str, Step]) -> set[str]:
        """Drops the steps whose one tensor has another shape. Experts are not made anew."""
        resized = {
            target
            for target, step in steps.items()
            if step.converter is None
            and len(step.names) == 1
            and target.removesuffix("_bias") not in self.experts
            and (like := self.state[target]).is_floating_point()
            and self._catalogue.weight(*step.names).shape != like.shape
        }
        for target in resized:
            del steps[target]
        return resized

    def _renamed(self, name: str) -> tuple[str, str | None]:
        rename, prefix = self._loading.rename_source_key, self._model.base_model_prefix
        target, pattern = rename(name, self._renamings, self._converters, prefix, self.state)
        if target in self.state:
            return target, pattern
        if name in self.state:
            return name, None
        if match := PER_EXPERT.fullmatch(name):
            # Quantisers also split the experts of families whose own checkpoints stack them.
            ends = ["down"] if ROLES[match["projection"]] == "down" else ["gate_up", "up"]
            layer = match["layer"].replace("experts.experts", "experts")
            for end in ends:
                stack, _ = rename(f"{layer}.{end}_proj", self._renamings, [], prefix, self.state)
                if stack in self.experts:
                    return stack if match["kind"] == "weight" else f"{stack}_bias", None
        return target, None

    def _match(self) -> tuple[dict[str, Step], list[str]]:
        converters = {p: one for one in self._converters for p in one.source_patterns}
        steps: dict[str, Step] = {}
        unused = []
        for name in sorted(self._catalogue.names, key=natural):
            target, pattern = self._renamed(name)
            if target not in self.state:
                unused.append(target)
                continue
            if target not in steps:
                steps[target] = Step(target, copy.deepcopy(converters.get(pattern)))
            steps[target].names[name] = pattern

        def places(target: str) -> set[Any]:
            return {self._catalogue.entry(name)[:2] for name in steps[target].names}

        # What the model ties and the saver stored once is read once.
        for target, source in self._model.all_tied_weights_keys.items():
            if target in steps and source in steps and places(target) == places(source):
                del steps[target]
        return steps, unused

    def is_interleaved(self, target: str) -> bool:
        return target.endswith("gate_up_proj") and not self.experts[target].is_concatenated

    def _resolve(self, step: Step, steps: dict[str, Step]) -> None:
        if step.target.removesuffix("_bias") in self.experts:
            step.projections = self._separate(step)
        if step.target in self.experts and not step.projections:
            step.projections = self._stacks(step, steps)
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
            if not step.projections or (
                self.is_interleaved(step.target)
                and not stays_packed_if_interleaved(step.projections)
            ):
                warnings.warn(
                    f"{self._catalogue.files.listing}: the experts are expanded to 16 bits, "
                    f"since {type(self._model).__name__} rearranges them as it loads",
                    stacklevel=4,
                )

    def shape_of(self, target: str) -> tuple[int, int, int]:
        """[E, N, K]."""
        count, n, k = self.state[target].shape
        return (count, k, n) if self.experts[target].is_transposed else (count, n, k)

    def _separate(self, step: Step) -> list[Projection]:
        """A matrix or a bias for each expert. Empty if the checkpoint has something else."""
        match = PER_EXPERT.fullmatch(next(iter(step.names)))
        if not match or not set(step.operations) <= {"MergeModulelist", "Concatenate"}:
            return []
        weight = step.target.removesuffix("_bias")
        count, n, k = self.shape_of(weight)
        role = weight.rpartition(".")[2].removesuffix("_proj")
        roles = [role] if match["projection"] == "gate_up_proj" else role.split("_")
        names = [siblings(match, role, count, match["kind"]) for role in roles]
        if extra := sorted(step.names.keys() - {one for part in names for one in part}):
            raise self._catalogue.entry(extra[0]).error(
                f"is none of the {count} experts that config.json gives the layer"
            )

        def stored(name: str) -> Stored:
            if match["kind"] == "bias":
                return self._catalogue.bias(name, (n // len(roles),))
            return self._catalogue.weight(name).checked((n // len(roles), k))

        return [list(map(stored, part)) for part in names]

    def _lone_stack(self, step: Step | None) -> Stack | None:
        if step is None or len(step.names) > 1 or step.operations not in ([], ["Transpose"]):
            return None
        return Stack(self._catalogue.weight(*step.names), self.shape_of(step.target))

    def _stacks(self, step: Step, steps: dict[str, Step]) -> list[Projection]:
        """Empty where transformers' converter must do the work, or there is none to do."""
        module, (count, n, k) = self.experts[step.target], self.shape_of(step.target)
        stacks = [self._catalogue.weight(one) for one in step.names]
        other = next(t for t in self.experts if self.experts[t] is module and t != step.target)
        partner = self._lone_stack(steps.get(other))
        packed = any(one.quantized for one in stacks) or (partner and partner.stored.quantized)
        # Such a converter goes by the shape alone, and so leaves a square stack as it lies.
        either_way = step.operations == ["Transpose"] and step.converter.operations[0].check_dims
        if not (self._by_expert or either_way or packed):
            return []
        if step.operations == ["Concatenate"] and len(stacks) == 2 and not module.is_transposed:
            places = [step.converter.source_patterns.index(p) for p in step.names.values()]
            return [stacks[places.index(half)].checked((count, n // 2, k)) for half in range(2)]
        if (stack := self._lone_stack(step)) is None:
            return []
        usual = None if either_way else module.is_transposed != bool(step.operations)
        return [oriented(stack, partner, usual)]

    def _absent(self, found: set[str]) -> tuple[set[str], dict[str, str]]:
        tied = self._model.all_tied_weights_keys
        present = {tied.get(name, name): name for name in sorted(found)}
        optional = self._model._keys_to_ignore_on_load_missing or ()
        absent = self.state.keys() - found
        missing = [
            name
            for name in self.state
            if name in absent
            and tied.get(name, name) not in present
            and not {name, tied.get(name)} & self._new
            and not any(re.search(pattern, name) for pattern in optional)
        ]
        if missing:
            more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
            raise self._catalogue.files.missing(f"{missing[0]}{more}")
        return absent, {n: present[tied.get(n, n)] for n in absent if tied.get(n, n) in present}

    def _check_unstored(self) -> None:
        made = dict(self._model.named_non_persistent_buffers(True, False))
        made |= {name: self.state[name] for name in self.absent - self.tied.keys()}
        stored = sum(entry.nbytes for entry in self._catalogue.files.entries.values())
        if sum(one.nbytes for one in made.values()) > (limit := max(stored, _MAX_UNSTORED_BYTES)):
            name = max(made, key=lambda name: made[name].nbytes)
            raise ValueError(
                f"{self._catalogue.config_file}: tensors that no file holds must take at most "
                f"{limit} bytes; it gives {name} the shape {list(made[name].shape)}"
            )

    def dtype_of(self, target: str, dtype: torch.dtype) -> torch.dtype:
        """The type that transformers gives it, in a model of `dtype`."""
        for pattern, kept in self._model._get_dtype_plan(dtype).items():
            if re.search(pattern.replace("*", ".*"), target):
                return kept
        return self.state[target].dtype
