"""Carries our autograd functions through `torch.func`, and refuses forward mode.

torch transforms only a function whose `forward` has no `ctx`, and binds the signature of such a one
at every call, which is slow. So ours are written with a `ctx`, and go through `_Forward` only under
a transform. Both their passes then see plain tensors, as kernels and collectives need.

torch.compile sees neither tangents nor, under a transform, `backward`, so it is kept out of both.
As a decorator, `disable` would slow the import.
"""

import copy
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

transforms_active = torch._C._are_functorch_transforms_active


def _refuse_forward_mode() -> NoReturn:
    raise NotImplementedError(
        "grouped_moe_gemm has no forward-mode derivatives, so no argument may carry a tangent; "
        "use reverse mode, or detach it"
    )


def _refuse_duals(values: tuple[object, ...]) -> None:
    for x in values:
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            _refuse_forward_mode()


def refuse_tangents(*values: object) -> None:
    """An operator would drop them."""
    if forward_ad._current_level >= 0:
        torch.compiler.disable(_refuse_duals)(values)


def apply(function: Any, *inputs: Any) -> Any:
    """`function.apply(*inputs)` in any mode.

    Its `ctx` offers `save_for_backward`, `saved_tensors`, `needs_input_grad` and fields of its own.
    Only its first result may have a gradient. It sets `any_order` if its `backward` is made of
    differentiable calls.
    """
    if transforms_active():
        return torch.compiler.disable(_transformed)(function, inputs)
    refuse_tangents(*inputs)
    return function.apply(*inputs)


def _transformed(function: Any, inputs: tuple[Any, ...]) -> Any:
    call = _Call(function, len(inputs))
    outputs = _Forward.apply(call, *inputs)
    return outputs[0] if call.results == 1 else outputs[: call.results]


class _Call:
    """Stands for `ctx` in a transformed call."""

    results: int
    saved_tensors: tuple[Tensor | None, ...]
    places: list[int]  # of the saved tensors, among `_Forward`'s inputs and outputs

    def __init__(self, function: Any, inputs: int) -> None:
        self.function = function
        self.needs_input_grad = (True,) * inputs  # until backward, since levels differ in that

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors


def sample(inputs: tuple[Any, ...], axes: tuple[Any, ...], index: int) -> list[Any]:
    """One of the calls that `vmap` stands for."""
    pairs = zip(inputs, axes, strict=True)
    return [x.select(axis, index) if isinstance(axis, int) else x for x, axis in pairs]


class _Transformable(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_forward_mode()

    @classmethod
    def vmap(cls, info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
        """A call for each sample."""
        samples = [cls.apply(*sample(inputs, axes, i)) for i in range(info.batch_size)]
        if not samples:
            raise ValueError("vmap: the mapped axis must not be empty; got size 0")
        outputs = zip(*samples, strict=True)
        return tuple(None if each[0] is None else torch.stack(each) for each in outputs), 0


def detached(*values: Any) -> list[Any]:
    return [x.detach() if isinstance(x, Tensor) else x for x in values]


class _Forward(_Transformable):
    @staticmethod
    def forward(call: _Call, *inputs: Any) -> tuple[Tensor | None, ...]:
        """The results, and then what else was saved: a transform keeps only inputs and outputs."""
        known = detached(*inputs)  # so that a tensor that is given twice has two places
        results = call.function.forward(call, *known)
        known += results if isinstance(results, tuple) else [results]
        call.results = len(known) - len(inputs)
        places = {id(x): place for place, x in enumerate(known)}
        for x in call.saved_tensors:
            if id(x) not in places:
                places[id(x)] = len(known)
                known += detached(x)
        call.places = [places[id(x)] for x in call.saved_tensors]
        del call.saved_tensors
        return tuple(known[len(inputs) :])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        ctx.call, *known = *inputs, *outputs
        ctx.save_for_backward(*[known[place] for place in ctx.call.places])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradients[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        call = copy.copy(ctx.call)
        call.needs_input_grad = ctx.needs_input_grad[1:]
        run = _Backward.forward if getattr(call.function, "any_order", False) else _Backward.apply
        tensors = *gradients[: call.results], *ctx.saved_tensors
        return None, *torch.compiler.disable(run)(call, *tensors)


class _Backward(_Transformable):
    """`torch.func` always records a backward pass, so only differentiating it may raise."""

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[Tensor | None, ...]:
        call = copy.copy(call)
        call.saved_tensors = tensors[call.results :]
        return call.function.backward(call, *tensors[: call.results])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> NoReturn:
        raise NotImplementedError("the router and the MoE layer have no double backward")
