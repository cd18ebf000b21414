"""`GMG_CHECK=1`: puts a kernel that checks values in front of the raw ops' own.

Its dispatch key, BackendSelect, is the last above the devices', so every real call passes it and
no traced one does. While the mode is off nothing is registered there, and the dispatcher skips it.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._runtime.library import NAMESPACE, _operator, checks_of, watchers
from .value_checks import CHECKS

_registered: list[torch.library.Library] = []


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _checking_kernel(name: str) -> Callable[..., None]:
    op, validate = _operator(name), checks_of(name)
    names = [argument.name for argument in op._schema.arguments]

    def kernel(keys: torch.DispatchKeySet, *args: Any) -> None:
        devices = [arg.device for arg in args if isinstance(arg, Tensor)]
        if devices and all(device.type in ("cpu", "cuda") for device in devices):
            validate(*args)
            if _is_capturing(devices[0]):
                warnings.warn(
                    "GMG_CHECK cannot synchronise in a CUDA graph, so captured calls go unchecked",
                    RuntimeWarning,
                    stacklevel=1,
                )
            else:
                with torch.no_grad():
                    CHECKS[name](dict(zip(names, args, strict=False)))
        op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)

    return kernel


def is_on() -> bool:
    return bool(_registered)


def _switch(on: bool) -> None:
    if on and not _registered:
        _registered.append(library := torch.library.Library(NAMESPACE, "IMPL"))
        for name in CHECKS:
            library.impl(name, _checking_kernel(name), "BackendSelect", with_keyset=True)
        watchers.append(is_on)
    elif _registered and not on:
        _registered.pop()._destroy()
        watchers.remove(is_on)


def follow_environment() -> None:
    _switch(os.environ.get("GMG_CHECK", "") not in ("", "0"))


@contextmanager
def checked_values(on: bool = True) -> Iterator[None]:
    """For tests and timings: the mode is on, or off, in every thread."""
    before = is_on()
    _switch(on)
    try:
        yield
    finally:
        _switch(before)
