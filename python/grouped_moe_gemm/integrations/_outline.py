"""What decides the computation of a module, apart from its tensors' values.

A check that passed for an outline holds for any module that still has that outline.
"""

from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from .._weights.tensor import PackedParameter
from ._plan import is_experts

Path = tuple[str, ...]
PLAIN = nn.Parameter, Tensor  # not DTensor, nor another library's quantised tensor
_CONSTANTS = bool, int, float, str, type(None), FunctionType, BuiltinFunctionType
# No block's result follows from these, and they would make equal blocks differ.
_IGNORED = "training", "layer_idx"
_RECORDERS = "transformers.utils.output_capturing"


class Outline(NamedTuple):
    """Experts have only a `forward` and tensors with no shapes: each call reads the rest anew."""

    kind: type
    methods: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[str, Any], ...]
    tensors: tuple[tuple[str, tuple[int, ...] | None], ...]
    children: tuple[tuple[str, "Outline"], ...]

    def shapes(self) -> Iterator[tuple[Path, tuple[int, ...] | None]]:
        """Of all the tensors in the tree."""
        yield from (((name,), shape) for name, shape in self.tensors)
        for name, child in self.children:
            yield from (((name, *path), shape) for path, shape in child.shapes())


def outline_of(module: nn.Module, kind: Any = None) -> Outline:
    kind = kind or type(module)
    members = vars(module) | module._parameters | module._buffers | module._modules
    members = {n: one for n, one in members.items() if n[0] != "_" and n not in _IGNORED}
    tensors = {name: tuple(one.shape) for name, one in members.items() if isinstance(one, Tensor)}
    if is_experts(module):
        return Outline(
            kind, (("forward", kind.forward),), (), tuple(dict.fromkeys(tensors).items()), ()
        )
    own = (name for base in kind.__mro__ for name in vars(base) if not hasattr(nn.Module, name))
    methods = {name: getattr(kind, name) for name in ("forward", *own)}
    return Outline(
        kind,
        tuple((name, one) for name, one in methods.items() if isinstance(one, FunctionType)),
        tuple((name, one) for name, one in members.items() if type(one) in _CONSTANTS),
        tuple(tensors.items()),
        tuple((n, outline_of(one)) for n, one in members.items() if isinstance(one, nn.Module)),
    )


def member(module: Any, path: Path) -> Any:
    """None for an empty path."""
    for name in path:
        module = getattr(module, name)
    return module if path else None


def has_global_hooks() -> bool:
    return bool(
        torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
        or torch_modules._global_backward_hooks
        or torch_modules._global_backward_pre_hooks
    )


def _is_hooked(module: Any, records: bool) -> bool:
    """With `records`, the hooks by which transformers records outputs do not count."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    for hook in module._forward_hooks.values():
        if not records or getattr(hook, "__module__", None) != _RECORDERS:
            return True
    return False


def is_intact(module: Any, outline: Outline, may_train: bool, router: str | None = None) -> bool:
    """Whether it has `outline` and no hooks inside, but those that record the child `router`."""
    if module.training and not may_train:
        return False
    for name, method in outline.methods:
        if name in module.__dict__ or getattr(outline.kind, name) is not method:
            return False
    for name, constant in outline.constants:
        value = getattr(module, name, module)
        if type(value) is not type(constant) or value != constant:
            return False
    for name, shape in outline.tensors:
        tensor: Any = getattr(module, name, None)
        if shape is None:
            if type(tensor) is not PackedParameter and type(tensor) not in PLAIN:
                return False
        elif type(tensor) not in PLAIN or tensor.shape != shape:
            return False
    for name, inner in outline.children:
        child = module._modules.get(name)
        if type(child) is not inner.kind or _is_hooked(child, name == router):
            return False
        if not is_intact(child, inner, may_train):
            return False
    return True
