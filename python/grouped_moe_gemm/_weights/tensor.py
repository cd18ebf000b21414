"""A quantised weight as a module's frozen parameter."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.library import packed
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

    def __new__(cls, quantized: QuantizedWeight, dtype: torch.dtype, transposed: bool) -> Any:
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

        def described(parts: dict[str, Tensor]) -> list[str]:
            return [f"{name} {part.dtype} {list(part.shape)}" for name, part in parts.items()]

        own, given = described(self.parts), described(parts)
        if not set(given) <= set(own):
            raise ValueError(
                f"{name}: must be packed like the model's {type(self.quantized).__name__}, with "
                f"{', '.join(own)}; got {', '.join(given)}"
            )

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

        # DistributedDataParallel flattens every parameter by `view`, for its first broadcast.
        for index, argument in enumerate(op._schema.arguments):
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            among = given if isinstance(given, list | tuple) else [given]
            aliased = argument.alias_info and op is not aten.view.default
            if aliased and any(isinstance(one, cls) for one in among):
                raise RuntimeError(
                    f"{op}: packed experts cannot be written to or viewed, and run only with "
                    f'experts_implementation="grouped_moe_gemm". Their dequantize() gives a copy'
                )
        return op(*_unpacked(args), **{name: _unpacked(one) for name, one in kwargs.items()})

    def _kept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of an operator that leaves the weight packed, and None for any other."""
        if op in (aten.detach.default, aten.alias.default):
            return PackedParameter(self.quantized, self.dtype, self.transposed)
        if op is aten.clone.default:
            return self._mapped(Tensor.clone)
        dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
        if op is aten._to_copy.default and dtype.is_floating_point:
            return PackedParameter(self.quantized.to(device), dtype, self.transposed)
        if op is aten.empty_like.default and dtype == self.dtype:
            return self._mapped(lambda part: torch.empty_like(part, device=device))
        if op is aten.copy_.default and isinstance(args[0], PackedParameter):
            self.check_parts("src", args[0].parts)
            for name, part in args[0].parts.items():
                self.parts[name].copy_(part)
            return self
        # Writes that change nothing: a parametrization's, and that broadcast's.
        if op is aten.set_.source_Tensor and args[0] is self:
            return self
        if op is aten.copy_.default and torch.equal(self.dequantize(), args[0]):
            return self
        return None


def _unpacked(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_unpacked, value))
    return value.dequantize() if isinstance(value, PackedParameter) else value


def register_packed(module: nn.Module, name: str, parameter: PackedParameter) -> None:
    """Makes it `module`'s parameter `name`. A state dict then holds its parts, as plain tensors."""
    module.register_parameter(name, parameter)
    if _save_parts not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_save_parts)
        module.register_load_state_dict_pre_hook(_load_parts)


def _packed_in(module: nn.Module, prefix: str) -> dict[str, PackedParameter]:
    named = module.named_parameters(recurse=False, remove_duplicate=False)
    return {prefix + name: one for name, one in named if isinstance(one, PackedParameter)}


def pop_parts(state: dict[str, Any], key: str) -> dict[str, Tensor]:
    """Takes the parts of the parameter `key` out of a state dict."""
    return {name: state.pop(f"{key}.{name}") for name in PARTS if f"{key}.{name}" in state}


def _save_parts(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key, parameter in _packed_in(module, prefix).items():
        del state[key]
        state.update({f"{key}.{name}": part.detach() for name, part in parameter.parts.items()})


def _load_parts(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Joins the parts for torch to copy or assign. A shard may hold only some of them."""
    for key, parameter in _packed_in(module, prefix).items():
        parts = pop_parts(state, key)
        if (whole := state.get(key)) is not None:
            # torch.distributed.checkpoint adds the model's own parameter beside the parts.
            held = whole.parts if isinstance(whole, PackedParameter) else {"values": whole}
            parts = held | parts
        state[key] = parameter
        try:
            parameter.check_parts(key, parts)
        except ValueError as error:
            errors.append(str(error))
            continue
        missing += [f"{key}.{name}" for name in parameter.parts if name not in parts]
        if metadata.get("assign_to_params_buffers"):
            parts = {name: packed(part) for name, part in parts.items()}
        state[key] = parameter.with_parts(parts)
