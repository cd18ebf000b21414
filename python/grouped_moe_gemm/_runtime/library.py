"""Gives the extension's operators their CPU and fake kernels, and holds what wrappers share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import SAC_IGNORED_OPS

from .. import _C  # after torch, whose libraries it links to
from .._autograd.function import refuse_tangents, transforms_active
from .._autograd.no_gradient import mark_written
from .errors import TYPE_IS_LOST, refusing

NAMESPACE = "grouped_moe_gemm"
_ALIGNMENT = 16
_library = torch.library.Library(NAMESPACE, "FRAGMENT")

# Takes a tuple of tensors and raises their versions, so that autograd notices a write to one that
# it has saved. Operators do not do that by themselves.
mark_changed = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)
# How many are active in this thread. Selective checkpointing is one.
dispatch_modes = torch._C._len_torch_dispatch_stack
_function_mode = torch._C._is_torch_function_mode_enabled
_PRE_DISPATCH = torch.DispatchKey.PreDispatch
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
# Each returns true while something has to see our operators pass through the dispatcher.
watchers: list[Callable[[], object]] = [
    dispatch_modes,
    transforms_active,
    torch._C._is_tracing,
    torch._C._autograd._profiler_enabled,
    # Tracing before the dispatcher always has a function mode, which is quicker to ask about.
    lambda: forward_ad._current_level >= 0 or (_function_mode() and _is_included(_PRE_DISPATCH)),
]


@cache
def _operator(name: str) -> Any:
    packet = getattr(getattr(torch.ops, NAMESPACE), name)
    if TYPE_IS_LOST:  # in place, so that they stay operators to torch.compile
        for op in (packet, packet.default):
            op._op = refusing(op._op)
    if packet.default._schema.is_mutable:
        # Selective checkpointing replays only what a saved operator returned, so these must run.
        SAC_IGNORED_OPS.add(packet.default)
    return packet.default


def declarations(op: Any, names: Sequence[str]) -> str:
    """The part of `op`'s schema that declares these arguments, for use in another schema."""
    listed = str(op._schema).partition("(")[2].rpartition(") ->")[0].split(", ")
    by_name = dict(zip((argument.name for argument in op._schema.arguments), listed, strict=True))
    return ", ".join(by_name[name] for name in names)


def checks_of(name: str) -> Callable[..., None]:
    """The raw op's checks alone. They are registered for the CPU, but suit any device's tensors."""
    cpu = torch.DispatchKeySet(torch.DispatchKey.CPU)
    return refusing(partial(_operator(f"_check_{name}").redispatch, cpu))


def _register_fake(name: str, results: Callable[..., Any] = lambda *args: None) -> None:
    """`results` allocates what the operator returns, which for a raw op is nothing.

    One meta tensor among real ones also leads here, and must not pass for a finished call.
    """
    names = [argument.name for argument in _operator(name)._schema.arguments]

    def fake(*args: Any) -> Any:
        tensors = [pair for pair in zip(names, args, strict=False) if isinstance(pair[1], Tensor)]
        first_name, first = tensors[0]
        for argument, tensor in tensors:
            if tensor.device != first.device:
                raise ValueError(
                    f"{argument}: must be on the device of {first_name}, {first.device}; "
                    f"got {tensor.device}"
                )
        return results(*args)

    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)


def opaque_op(
    schema: str, kernel: Callable[..., Any], results: Callable[..., Any] = lambda *args: None
) -> Any:
    """`kernel` as one operator, inside which sizes and addresses are real under torch.compile.

    `results` takes the same arguments, and only allocates what `kernel` returns.
    """
    name = schema[: schema.index("(")]
    _library.define(schema)
    for key in ("CPU", "CUDA"):
        _library.impl(name, kernel, key)
    _register_fake(name, results)
    return _operator(name)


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


def require_tensor(name: str, value: object) -> None:
    """For an argument that a wrapper reads to allocate, before the operator can check it."""
    if not isinstance(value, Tensor):
        raise ValueError(f"{name}: must be a tensor; got {type(value).__name__}")


def packed(tensor: Tensor) -> Tensor:
    """`tensor` if it is contiguous and aligned, else such a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    # torch cannot copy strided views of some one-byte floats.
    plain = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return plain.detach().clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def _straight_to_dispatcher(op: Any) -> Callable[..., None]:
    """`op` without its Python frame and its search for `__torch_function__`.

    Both names are private, so `op` is the fallback.
    """
    boxed, handle = getattr(torch._C, "_dispatch_call_boxed", None), getattr(op, "_handle", None)
    return op if boxed is None or handle is None else refusing(partial(boxed, handle))


def direct_call(op: Any) -> Callable[..., Any]:
    """Runs `op` on plain CUDA tensors without the dispatcher, and returns the last that it writes.

    It returns None, having done nothing, for any other call. torch.compile cannot trace it.
    """
    return _C.direct(op._opname, watchers)


def refused_layout(error: ValueError) -> str | None:
    """The argument that `error` is about, if its layout is all that is wrong with the call."""
    name, _, reason = str(error).partition(": ")
    return name if reason.startswith(_C.LAYOUT_REFUSAL) else None


def check_but_layouts(check: Callable[..., Any], *args: Any) -> None:
    """Runs an operator's checks. A refused layout passes, since the call itself will copy it."""
    try:
        check(*args)
    except ValueError as error:
        if refused_layout(error) is None:
            raise


def pack_one(args: list[Any], index: int) -> None:
    args[index] = packed(args[index])


Repack = Callable[[list[Any], int], None]


def _outputs(op: Any) -> list[int]:
    return [i for i, argument in enumerate(op._schema.arguments) if argument.alias_info]


def copying(op: Any, repack: Repack = pack_one) -> Callable[..., None]:
    """`op` for any views of real tensors.

    Where it refuses an argument's layout, `repack(args, index)` puts a copy in that place and the
    call is made again. Results are copied back to outputs that were replaced. The operator is told
    of this, so that it also refuses a view that it could only run in another way than the copy.
    """
    call, names = _straight_to_dispatcher(op), [argument.name for argument in op._schema.arguments]

    def run(*args: Any) -> None:
        try:
            _C.set_wrapped(True)
            call(*args)
        except ValueError as error:
            if (name := refused_layout(error)) is None:
                raise
            index, copies = names.index(name), list(args)
            repack(copies, index)
            run(*copies)
            if index in _outputs(op):
                args[index].detach().copy_(copies[index])
        finally:
            _C.set_wrapped(False)

    return run


def any_layout(op: Any, repack: Repack = pack_one) -> Callable[..., None]:
    """`copying(op, repack)` in all of PyTorch's modes.

    A call's first argument tells whether the user gave an output, which autograd may have seen.
    """
    direct, dispatched, outputs = direct_call(op), copying(op, repack), _outputs(op)
    # The layer's workspace holds nothing that autograd could have saved.
    results = [i for i in outputs if op._schema.arguments[i].name != "workspace"]
    changed = slice(results[0], results[-1] + 1)

    # Under torch.compile the retries are one operator, as addresses are only known at run time.
    schema = str(op._schema).removeprefix(f"{NAMESPACE}::")
    whole = opaque_op(f"_any_layout_{schema}", dispatched)

    def transformed(*args: Any) -> None:
        """`op` under `torch.func`, whose tensors have no addresses either."""
        whole(*args)
        mark_written(args[changed], [x for i, x in enumerate(args) if i not in outputs])

    # Calls pass this key only while a transform is active.
    _library.impl(op, transformed, "FuncTorchDynamicLayerFrontMode")

    def run(given: bool, *args: Any) -> None:
        if is_dynamo_compiling():
            refuse_tangents(*args)
            if transforms_active():
                torch.compiler.disable(run)(given, *args)
                return
            whole(
                *[
                    arg.detach() if isinstance(arg, Tensor) and i not in outputs else arg
                    for i, arg in enumerate(args)
                ]
            )
            return
        if direct(*args) is None:
            refuse_tangents(*args)
            dispatched(*args)
        if given:
            mark_changed(args[changed])

    return run


def unrecorded() -> AbstractContextManager[Any]:
    """Hides from selective checkpointing what it must neither skip nor expect a second time."""
    return _disable_current_modes() if dispatch_modes() else nullcontext()
