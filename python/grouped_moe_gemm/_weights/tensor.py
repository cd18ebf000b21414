"""A quantised weight as a module's frozen parameter."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .base import QuantizedWeight

aten = torch.ops.aten
_DATA: Any = Tensor.data
PARTS = ("codes", "scale", "row_scale")


class PackedParameter(nn.Parameter):
    """Stands for the values of `quantized`: [E, N, K], or [E, K, N] if `transposed`.

    Only the packed tensors take memory. A cast changes `dtype` alone, which is the type of the
    values that torch's operators see. Writing to them is refused, but `+=`, by which PEFT merges
    an adapter, turns this into an ordinary parameter.
    """

    quantized: QuantizedWeight
    transposed: bool
    # FSDP pads a shard with `new_zeros` and keeps a slice of that. This is the padded length.
    _padded: int | None = None

    def __new__(
        cls,
        quantized: Any,
        dtype: Any = None,
        transposed: bool = False,
        requires_grad: bool = False,
    ) -> Any:
        if isinstance(quantized, PackedParameter):  # as accelerate rebuilds a parameter
            return quantized.detach()
        experts, n, k = quantized.shape
        shape = (experts, k, n) if transposed else (experts, n, k)
        with torch.inference_mode(False):  # or `detach` would fail in that mode
            self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=quantized.device)
        self.quantized, self.transposed = quantized, transposed
        for part in quantized.raw_arguments:
            if part is not None:
                # Or torch.compile's CUDA graphs would copy it, as an input, before each replay.
                torch._dynamo.mark_static_address(part, guard=False)
        return self

    # torch.distributed.checkpoint follows each key of a state dict as a path of attributes.
    codes = property(lambda self: self.quantized._plain[0])
    scale = property(lambda self: self.quantized._plain[1])
    row_scale = property(lambda self: self.quantized._plain[2])

    @property
    def parts(self) -> dict[str, Tensor]:
        """The packed tensors, by their names in a state dict. They are not copies."""
        named = zip(PARTS, self.quantized._plain, strict=True)
        return {name: part for name, part in named if part is not None}

    def with_parts(self, parts: dict[str, Tensor]) -> "PackedParameter":
        """One like this, with `parts` in place of those of their names."""
        weight = self.quantized._from_plain(*map((self.parts | parts).get, PARTS))
        return PackedParameter(weight, self.dtype, self.transposed)

    def check_parts(self, name: str, parts: dict[str, Tensor]) -> None:
        """Refuses tensors that are not all of this format and size."""
        require_parts(name, self, self.parts, parts)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "PackedParameter":
        return self.with_parts({name: change(part) for name, part in self.parts.items()})

    def dequantize(self) -> Tensor:
        """The values, as an ordinary tensor."""
        values = self.quantized.dequantize(self.dtype)
        return values.mT.contiguous() if self.transposed else values

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, _: bool) -> None:
        """It stays frozen when a whole model is thawed."""

    def requires_grad_(self, mode: bool = True) -> "PackedParameter":
        return self

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, PackedParameter):
            _DATA.__set__(self, value)
            self.quantized, self.transposed = value.quantized, value.transposed
        else:
            torch.utils.swap_tensors(self, nn.Parameter(value, requires_grad=False))

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        self.data = self.dequantize().add_(other)
        return self

    def share_memory_(self) -> "PackedParameter":
        for part in self.parts.values():
            part.share_memory_()
        return self

    def data_ptr(self) -> int:
        """accelerate takes parameters with one address to be tied."""
        return self.codes.data_ptr()

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], "PackedParameter"]:
        parts = list(self.parts.values())
        if lacking := (self._padded or len(self)) - len(self):
            parts = [torch.cat([part, part.new_zeros(lacking, *part.shape[1:])]) for part in parts]
        # On one rank FSDP copies only the first tensor, so the scales are used where they are.
        return parts if mesh.size() > 1 else parts[:1], self

    def fsdp_post_all_gather(
        self, parts: Sequence[Tensor], shard: "PackedParameter", dtype: torch.dtype, out: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        """`out` is the first call's result, whose memory FSDP has filled again."""
        if out is not None and len(parts) == len(shard.parts):
            return None
        whole = shard.with_parts(dict(zip(shard.parts, parts, strict=False))).to(dtype)
        if out is None:
            return whole, ()
        local_of(out).data = whole
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedParameter":
        return PackedParameter(copy.deepcopy(self.quantized, memo), self.dtype, self.transposed)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return PackedParameter, (self.quantized, self.dtype, self.transposed)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedParameter({self.quantized!r}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, operators such as `to` have not yet been reduced to those below.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(args[0], cls) and (result := args[0]._kept(op, args[1:], kwargs)) is not None:
            return result

        for index, argument in enumerate(op._schema.arguments):
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            among = given if isinstance(given, list | tuple) else [given]
            if argument.alias_info and any(isinstance(one, cls) for one in among):
                raise RuntimeError(
                    f"{op}: packed experts cannot be written to or viewed, and run only with "
                    f'experts_implementation="grouped_moe_gemm". Their dequantize() gives a copy'
                )
        return _on_values(op, args, kwargs)

    def _kept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operator that leaves the weight packed, and None for any other."""
        if op in (aten.detach.default, aten.alias.default):
            return self._in_place_of(PackedParameter(self.quantized, self.dtype, self.transposed))
        if op is aten.view.default:
            return self.detach() if tuple(args[0]) == self.shape else _Values(self, args[0])
        if op is aten.clone.default:
            return self._mapped(Tensor.clone)
        if op is aten.is_pinned.default:
            return self.codes.is_pinned()
        if op is aten._pin_memory.default:
            return self._in_place_of(self._mapped(Tensor.pin_memory))
        if (experts := self._by_expert(op, *args)) is not None:
            return experts
        dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
        if op is aten._to_copy.default and dtype.is_floating_point:
            moved = PackedParameter(self.quantized.to(device), dtype, self.transposed)
            return self._in_place_of(moved)
        alike = (dtype, device) == (self.dtype, self.device)
        if op is aten.new_zeros.default and alike and tuple(args[0][1:]) == self.shape[1:]:
            zeros = self._mapped(lambda part: part.new_zeros(args[0][0], *part.shape[1:]))
            zeros._padded = len(zeros)
            return zeros
        if op._opname.startswith("new_"):  # it needs no values
            return op(torch.empty(0, dtype=self.dtype, device=self.device), *args, **kwargs)
        if op is aten.empty_like.default and dtype == self.dtype:
            return self._mapped(lambda part: torch.empty_like(part, device=device))
        if op is aten.copy_.default and isinstance(args[0], PackedParameter):
            self.check_parts("src", args[0].parts)
            for name, part in args[0].parts.items():
                self.parts[name].copy_(part)
            return self
        # Writes that change nothing: a parametrization's, and DistributedDataParallel's broadcast.
        if op is aten.set_.source_Tensor and args[0] is self:
            return self
        if op is aten.copy_.default and torch.equal(self.dequantize(), args[0]):
            return self
        return None

    def _by_expert(self, op: Any, *args: Any) -> Any:
        """The views of ranges of experts that FSDP takes, and None for any other operator."""
        if op is aten.split.Tensor and args[1:] in ((), (0,), (-3,)):
            return [self[first : first + args[0]] for first in range(0, len(self) or 1, args[0])]
        if op is aten.slice.Tensor and args[:1] in ((), (0,), (-3,)) and args[3:] in ((), (1,)):
            return self._in_place_of(self._mapped(lambda part: op(part, 0, *args[1:3])))
        if op is aten.as_strided.default:
            (count, *shape), stride, *offset = args
            fits = count <= len(self) and tuple(shape) == self.shape[1:]
            if fits and tuple(stride) == self.stride() and not any(offset):
                return self[:count]
        return None

    def _in_place_of(self, other: "PackedParameter") -> "PackedParameter":
        other._padded = self._padded
        return other


class _Values(Tensor):
    """A packed parameter's values in another shape, which take no memory until they are used.

    FSDP keeps a flat view of each shard and never reads it. DistributedDataParallel broadcasts one.
    """

    _source: PackedParameter

    def __new__(cls, source: PackedParameter, shape: Sequence[int]) -> Any:
        size = torch.empty(source.shape, device="meta").view(shape).shape
        self = Tensor._make_wrapper_subclass(cls, size, dtype=source.dtype, device=source.device)
        self._source = source
        return self

    @cached_property
    def _expanded(self) -> Tensor:
        return self._source.dequantize().view(self.shape)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _on_values(op, args, kwargs or {})


def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def values(one: Any) -> Tensor:
        return one._expanded if isinstance(one, _Values) else one.dequantize()

    args, kwargs = tree_map_only((PackedParameter, _Values), values, (args, kwargs))
    return op(*args, **kwargs)


def local_of(weight: Any) -> Any:
    """This rank's shard of a DTensor, and anything else as it is."""
    return getattr(weight, "_local_tensor", weight)


def is_packed(weight: object) -> bool:
    """Also where it is sharded."""
    return isinstance(local_of(weight), PackedParameter)


def require_parts(
    name: str, weight: PackedParameter, own: dict[str, Tensor], given: dict[str, Tensor]
) -> None:
    """Refuses tensors that do not all have the names, types and shapes of some of `own`."""
    expected, found = (
        [f"{name} {part.dtype} {list(part.shape)}" for name, part in parts.items()]
        for parts in (own, given)
    )
    if not set(found) <= set(expected):
        raise ValueError(
            f"{name}: must be packed like the model's {type(weight.quantized).__name__}, with "
            f"{', '.join(expected)}; got {', '.join(found)}"
        )
