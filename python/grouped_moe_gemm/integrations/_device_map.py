"""Spreads a model's modules over devices, host memory and disk, with accelerate's hooks."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._weights import Weight
from ._extension import Extension, extend

_STRATEGIES = "auto", "balanced", "balanced_low_0", "sequential"
_DISK, _CPU = "disk", torch.device("cpu")


def usable_device(name: str, device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"{name}: must be one usable device; got {device!r} ({error})") from None


def checked_map(device_map: Any) -> str | dict[str, Any]:
    """The name of a strategy, or a map whose values are as accelerate compares them."""
    if isinstance(device_map, str) and device_map in _STRATEGIES:
        return device_map
    if device_map == "cuda":  # as transformers takes it, so that each process has a GPU of its own
        device_map = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"

    def place(device: Any) -> Any:
        if device == _DISK:
            return device
        found = usable_device("device_map", device)
        return found.index if found.type == "cuda" else str(found)

    entries = device_map if isinstance(device_map, dict) else {"": device_map}
    return {name: place(device) for name, device in entries.items()}


class _PackedSizes:
    """What transformers asks of a quantiser when it makes a device map."""

    def __init__(self, packed_bytes: dict[str, int]) -> None:
        self._bytes = packed_bytes

    def param_element_size(self, model: nn.Module, name: str, tensor: Tensor) -> float:
        return self._bytes[name] / tensor.numel() if name in self._bytes else tensor.itemsize

    def adjust_max_memory(self, max_memory: Any) -> Any:
        return max_memory

    def validate_environment(self, device_map: Any) -> None:
        """Packed experts may lie anywhere."""


def inferred_map(
    model: Any, strategy: str, max_memory: Any, packed_bytes: dict[str, int]
) -> dict[str, Any]:
    from transformers.integrations.accelerate import _get_device_map

    limits = None if max_memory is None else dict(max_memory)  # which it changes
    return dict(_get_device_map(model, strategy, limits, _PackedSizes(packed_bytes)))


class DeviceMap:
    """Where each of a model's tensors is loaded, and where it stays."""

    def __init__(self, model: nn.Module, entries: dict[str, Any], folder: Any = None) -> None:
        self._entries, self._folder = entries, folder
        # Large tables that a model reads from host memory, if a map leaves them out.
        self._on_host = tuple(getattr(model, "_no_placement_params", None) or ())
        for name in _tensors_of(model):
            self._place(name)
        if _DISK in entries.values():
            if folder is None:
                first = next(name for name, place in entries.items() if place == _DISK)
                raise ValueError(
                    f"offload_folder: must be given, since device_map puts {first or 'the model'} "
                    f"on disk; got None"
                )
            os.makedirs(folder, exist_ok=True)

    @property
    def needs_hooks(self) -> bool:
        return len(places := set(self._entries.values())) > 1 or _DISK in places

    def _place(self, name: str) -> Any:
        key = name
        while key not in self._entries:
            if not key and name.endswith(self._on_host):
                return None
            if not key:
                raise ValueError(f"device_map: must place every tensor; got nothing for {name}")
            key = key.rpartition(".")[0]
        return self._entries[key]

    def device(self, name: str) -> torch.device:
        return _CPU if (place := self._place(name)) in (_DISK, None) else torch.device(place)

    def kept(self, name: str, value: Weight) -> Any:
        """`value` in its place. On disk that is a mapped file, which goes when the tensor does."""
        if self._place(name) != _DISK:
            return value.to(self.device(name))
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            parts = value.to(_CPU)
            torch.save([parts] if isinstance(parts, Tensor) else parts._plain, file.name)
            mapped = torch.load(file.name, mmap=True, weights_only=True)
        return mapped[0] if isinstance(value, Tensor) else value._from_plain(*mapped)

    def dispatch(self, model: Any) -> None:
        """`model` has all its tensors. Those that are offloaded leave it, frozen."""
        model.hf_device_map = self._entries
        if not self.needs_hooks:
            return
        from accelerate import dispatch_model
        from transformers.integrations import accelerate

        away = {_DISK, "cpu"} if set(self._entries.values()) - {_DISK, "cpu"} else {_DISK}
        offloaded = {
            name: parameter.requires_grad_(False)
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if self._place(name) in away
        }
        for path in {name.rpartition(".")[0] for name in offloaded}:
            extend(module := model.get_submodule(path), Offloaded)
            vars(module)["_offloaded"] = offloaded, f"{path}." if path else ""
        skipped = model._skip_keys_device_placement
        with accelerate.skip_device_map_check() if self._on_host else nullcontext():
            dispatch_model(
                model, self._entries, state_dict=offloaded, offload_index={}, skip_keys=skipped
            )


def _tensors_of(model: nn.Module) -> list[str]:
    named = *model.named_parameters(remove_duplicate=False), *model.named_buffers()
    return [name for name, _ in named]


class Offloaded(Extension):
    """A module whose parameters are meta tensors between calls. Its state is the real ones."""

    _offloaded: tuple[dict[str, Any], str]  # what accelerate's hooks read, and its prefix there

    @contextmanager
    def _restored(self) -> Iterator[None]:
        tensors, prefix = self._offloaded
        own = {n: one for n, one in self._parameters.items() if one is not None and one.is_meta}
        self._parameters.update({name: tensors[prefix + name] for name in own})
        try:
            yield
        finally:
            tensors.update({prefix + name: self._parameters[name] for name in own})
            self._parameters.update(own)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self._restored():
            return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        with self._restored():
            super()._load_from_state_dict(*args)
