"""Keeps the extension's refusals ValueErrors.

They are std::invalid_argument in C++. torch 2.14 passes that on as ValueError, but torch 2.16 turns
every C++ exception into RuntimeError. There the type is restored from the message.
"""

import re
from collections.abc import Callable
from typing import Any

import torch

from .. import _C  # noqa: F401 (it registers the operators)

# A refusal starts with its argument's name, and no other error of the extension does.
_REFUSAL = re.compile(r"(\w+|forced kernel): ")


def _torch_loses_the_type() -> bool:
    wrong = torch.empty(0, dtype=torch.uint8, device="cpu")
    try:
        torch.ops.grouped_moe_gemm._check_dsv3_router_gemm_out.default(wrong, wrong, wrong)
    except (ValueError, RuntimeError) as error:
        return not isinstance(error, ValueError)
    return False


TYPE_IS_LOST = _torch_loses_the_type()


def refusing(call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, which reaches the extension, with its refusals as ValueError."""
    if not TYPE_IS_LOST:
        return call

    def restored(*args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except RuntimeError as error:
            if type(error) is RuntimeError and _REFUSAL.match(str(error)):
                raise ValueError(str(error)) from None
            raise

    return restored
