"""Overrides methods of one module, and leaves the other instances of its class alone.

A function stored on the module would make a reference cycle, which keeps a deleted model's memory.
"""

from functools import cache
from typing import Any

from torch import nn


class Extension(nn.Module):
    """The base of a class whose methods `extend` puts before a module's own."""

    _made_of: tuple[type, ...]  # its extensions, and then the original class

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_extended, self._made_of, self.__getstate__()


@cache
def _extended(extension: Any, base: Any) -> type:
    # transformers finds a class's source, and names a checkpoint's architecture, by these.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    made_of = extension, *vars(base).get("_made_of", (base,))
    return type(base.__name__, (extension, base), names | {"_made_of": made_of})


def new_extended(*made_of: Any) -> Any:
    """Pickles name this function, and the extensions."""
    *extensions, kind = made_of
    for extension in reversed(extensions):
        kind = _extended(extension, kind)
    return object.__new__(kind)


def original_class(module: nn.Module) -> type:
    return getattr(type(module), "_made_of", (type(module),))[-1]


def extend(module: nn.Module, extension: type[Extension]) -> None:
    if not isinstance(module, extension):
        module.__class__ = type(new_extended(extension, type(module)))
