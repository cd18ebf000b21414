"""Tells which activation an experts module applies, by running its code on known numbers.

Configurations do not say: gpt-oss's names "silu" and computes something else.

The code runs on a stand-in for the module, which asks for each attribute that the code reads. So
the answer is a pure function of a few constants. It is cached by them, follows any change to the
module, and is settled while torch.compile traces, with guards on just those attributes.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._activations import ActivationLike
from ._activation_fit import fit_gated, fit_ungated

# What an attribute turned out to be: a kind, and a constant that goes with it.
_Fact = tuple[str, Any]
# The attribute to look at next: its owner's place among the values found so far, and its name.
_Question = tuple[int, str]
_CONSTANTS = (bool, str, type, FunctionType, BuiltinFunctionType, partial)


class _Absent:
    """Stands for the value of an attribute that is not there."""


class _Unanswered(BaseException):
    """Carries a question out through the module's code, past any `except Exception` in it."""


def _fact(owner: object, name: str, value: Any) -> _Fact:
    if value is _Absent:
        return "absent", None
    if isinstance(value, MethodType):
        return ("method", value.__func__) if value.__self__ is owner else ("opaque", None)
    if isinstance(value, nn.Module) or name == "config":
        return "object", None
    if value is None or isinstance(value, _CONSTANTS):
        return "constant", value
    if isinstance(value, (int, float)):
        if is_dynamo_compiling():  # which may have made it a symbol
            value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
        return "constant", value
    return "opaque", None


def _stand_in(answers: dict[_Question, tuple[int, _Fact]], place: int) -> Any:
    class StandIn:
        def __getattribute__(self, name: str) -> Any:
            if (place, name) not in answers:
                raise _Unanswered(place, name)
            found, (kind, constant) = answers[place, name]
            if kind == "absent":
                raise AttributeError(name)
            if kind == "opaque":  # such as a parameter, which no fixed activation can stand for
                raise _Unanswered
            if kind == "object":
                return _stand_in(answers, found)
            return partial(constant, self) if kind == "method" else constant

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self.forward(*args, **kwargs)

    return StandIn()


def _run(facts: tuple[Any, ...], gated: bool, interleaved: bool) -> Any:
    answers = {question: (i + 1, fact) for i, (question, fact) in enumerate(facts)}
    module = _stand_in(answers, 0)
    try:
        return fit_gated(module._apply_gate, interleaved) if gated else fit_ungated(module.act_fn)
    except _Unanswered as stop:
        return stop.args or None
    except Exception:  # it needs more than a stand-in offers; a real fault shows in the real call
        return None


@lru_cache(maxsize=4096)
def _cached(facts: tuple[Any, ...], gated: bool, interleaved: bool) -> Any:
    # A new thread has none of the caller's autocast, default device, dispatch modes or hooks.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_run, facts, gated, interleaved).result()


def _probe(facts: tuple[Any, ...], gated: bool, interleaved: bool) -> Any:
    """The activation, None if it is unknown, or the question that comes first."""
    return _cached(facts, gated, interleaved)


def prepare_for_compile() -> None:
    """Not done on import, since it imports torch's compiler, which takes seconds."""
    torch.compiler.assume_constant_result(_probe)  # marks the function itself


def activation_of(module: nn.Module, gated: bool, interleaved: bool) -> ActivationLike | None:
    """`fused_experts`' activation for this module, or None if it has no such one."""
    values: list[Any] = [module]
    facts: tuple[Any, ...] = ()
    answer: Any = (0, "_apply_gate" if gated else "act_fn")
    while isinstance(answer, tuple):
        owner, name = values[answer[0]], answer[1]
        value = getattr(owner, name, _Absent)
        values.append(value)
        facts += ((answer, _fact(owner, name, value)),)
        answer = _probe(facts, gated, interleaved)
    return answer


class _Gate(nn.Module):
    """A function that uses `act_fn`, as a module for `functional_call`."""

    def __init__(self, function: Callable[[Tensor], Tensor], act_fn: nn.Module) -> None:
        super().__init__()
        self.function, self.act_fn = partial(function), act_fn

    def forward(self, rows: Tensor) -> Tensor:
        return self.function(rows)


def own_activation(module: Any, gated: bool) -> Callable[[Tensor], Tensor]:
    """The module's own code. An FP16 layer gives it FP32, which PReLU's parameter must match."""
    function = module._apply_gate if gated else module.act_fn
    act_fn = getattr(module, "act_fn", None)
    if not isinstance(act_fn, nn.Module):
        return function
    wide = {f"act_fn.{n}": p.float() for n, p in act_fn.named_parameters() if p.dtype == torch.half}
    return partial(torch.func.functional_call, _Gate(function, act_fn), wide) if wide else function
