"""For tests and benchmarks: overrules the planner."""

from collections.abc import Iterator
from contextlib import contextmanager

from .. import _C


def registered_kernels() -> list[_C.Kernel]:
    """Every kernel that has a rival, less Hopper's while the portable ones are forced."""
    return [
        *_C.gemm_kernels(),
        *_C.skinny_kernels(),
        *_C.single_kernels(),
        *_C.router_kernels(),
        *_C.tile_kernels(),
    ]


@contextmanager
def forced_kernel(name: str) -> Iterator[None]:
    """This thread's plans take the named kernel, or the named path of `_C.PATHS`.

    A call that it cannot serve raises ValueError. So does leaving the block if no call took it.
    """
    if name not in _C.PATHS and all(kernel.name != name for kernel in registered_kernels()):
        raise ValueError(f"forced kernel: must be a registered kernel or a path; got {name!r}")
    _C.force_kernel(name)
    try:
        yield
    finally:
        taken = _C.force_kernel("")
    if not taken:
        raise ValueError(f"forced kernel: no call took {name}")


@contextmanager
def portable_kernels(forced: bool = True) -> Iterator[None]:
    """Every thread plans for Hopper as for any other GPU."""
    before = _C.force_portable(forced)
    try:
        yield
    finally:
        _C.force_portable(before)
