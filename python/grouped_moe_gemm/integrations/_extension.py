"""Overrides methods of one module, and leaves the other instances of its class alone.

A function stored on the module would make a reference cycle, which keeps a deleted model's memory.
"""

from functools import cache
from typing import Any

from torch import nn


class Extension(nn.Module):
    """The base of a class whose methods `extend` puts before a module's own."""

    _made_of: tuple[type, type]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_extended, self._made_of, self.__getstate__()


@cache
def _extended(extension: Any, base: Any) -> type:
    # transformers finds a class's source, and names a checkpoint's architecture, by these.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (extension, base), names | {"_made_of": (extension, base)})


def new_extended(extension: Any, base: Any) -> Any:
    """Pickles name this function, and the extension."""
    return object.__new__(_extended(extension, base))


def extend(module: nn.Module, extension: type[Extension]) -> None:
    if not isinstance(module, extension):
        module.__class__ = type(new_extended(extension, type(module)))
