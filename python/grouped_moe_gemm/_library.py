"""Gives the extension's operators their CPU and fake kernels, and holds what wrappers share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import _C  # after torch, whose libraries it links to

NAMESPACE = "grouped_moe_gemm"
_ALIGNMENT = 16
_library = torch.library.Library(NAMESPACE, "FRAGMENT")

# Takes a tuple of tensors and raises their versions, so that autograd notices a write to one that
# it has saved. Operators do not do that by themselves.
mark_changed = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)


def _operator(name: str) -> Any:
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _register_fake(name: str) -> None:
    """The operators return nothing, so there is nothing to infer.

    One meta tensor among real ones also leads here, and must not pass for a finished call.
    """
    names = [argument.name for argument in _operator(name)._schema.arguments]

    def fake(*args: Any) -> None:
        tensors = [pair for pair in zip(names, args, strict=False) if isinstance(pair[1], Tensor)]
        first_name, first = tensors[0]
        for argument, tensor in tensors:
            if tensor.device != first.device:
                raise ValueError(
                    f"{argument}: must be on the device of {first_name}, {first.device}; "
                    f"got {tensor.device}"
                )

    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)


def raw_op(name: str, cpu_kernel: Callable[..., None]) -> Any:
    """The extension's operator `name`, which on the CPU runs its C++ checks and `cpu_kernel`."""
    check = _operator(f"_check_{name}")

    def checked(*args: Any) -> None:
        check(*args)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            cpu_kernel(*args)

    _library.impl(name, checked, "CPU")
    _register_fake(name)
    return _operator(name)


def direct(op: Any) -> Callable[..., None]:
    """`op` without its Python frame, which would cost a wrapper most of its time allowance."""
    return getattr(op, "_op", op)


def refuses_layout(error: Exception) -> bool:
    """Whether the arguments were right but for their strides or alignment."""
    return _C.LAYOUT_REFUSAL in str(error)


def packed(tensor: Tensor) -> Tensor:
    """`tensor` if it is contiguous and aligned, else such a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    # torch cannot copy strided views of some one-byte floats.
    plain = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return plain.detach().clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def call_packed(op: Any, *args: Any) -> None:
    """Calls `op` on packed tensors, and copies results back to the outputs that were not."""
    copies = [packed(arg) if isinstance(arg, Tensor) else arg for arg in args]
    results = []
    for argument, given, copy in zip(op._schema.arguments, args, copies, strict=False):
        if copy is not given and argument.alias_info:
            steps = given.stride()
            if any(size > 1 and step == 0 for size, step in zip(given.shape, steps, strict=True)):
                raise ValueError(
                    f"{argument.name}: elements must not share memory; got strides {list(steps)}"
                )
            results.append((given, copy))
    op(*copies)
    for given, copy in results:
        given.detach().copy_(copy)


def any_layout(op: Any, retry: Callable[..., None] = call_packed) -> Callable[..., None]:
    """`op` for any views, eager or compiled: where it refuses a layout, `retry(op, *args)` runs.

    Under `torch.compile` it is one operator, because addresses are only known at run time.
    """
    call = direct(op)

    def eager(*args: Any) -> None:
        try:
            return call(*args)
        except ValueError as error:
            if not refuses_layout(error):
                raise
        return retry(op, *args)

    schema = str(op._schema)
    name = "_any_layout_" + schema[len(f"{NAMESPACE}::") : schema.index("(")]
    _library.define(name + schema[schema.index("(") :])
    for key in ("CPU", "CUDA"):
        _library.impl(name, eager, key)
    _register_fake(name)
    whole = _operator(name)

    def run(*args: Any) -> None:
        (whole if torch.compiler.is_compiling() else eager)(*args)

    return run


@contextmanager
def forced_kernel(name: str) -> Iterator[None]:
    """For tests and benchmarks: this thread runs the named kernel in place of the planner's."""
    _C.force_kernel(name)
    try:
        yield
    finally:
        _C.force_kernel("")
