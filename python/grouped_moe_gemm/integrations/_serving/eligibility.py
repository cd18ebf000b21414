"""Checks that decide whether a layer is ours or stays the engine's."""

import os
from collections.abc import Iterable, Sequence

import torch

from ... import _C
from ..._runtime.limits import MAX_EXPERTS, MAX_TOP_K
from ..._runtime.support import refusal

SWITCH = "GMG_SERVE"
YES, NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class Unsupported(Exception):
    """Says, as a clause for the log, why the engine keeps something."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def switched_on() -> bool:
    return os.environ.get(SWITCH, "1").strip().lower() not in NO


def require_release(engine: str, version: str, checked: Sequence[str]) -> None:
    """A local label, as in "0.26.0+cu129", names another build of the same source."""
    require(
        version.partition("+")[0] in checked,
        f"{engine} {version} is not a release that we have checked ({', '.join(checked)})",
    )


def require_hopper(device: torch.device) -> None:
    """On other devices we have no evidence of beating the engine's own kernels."""
    require(device.type == "cuda", f"the device is {device.type}, not a Hopper GPU")
    index = torch.cuda.current_device() if device.index is None else device.index
    reason = refusal(torch.device("cuda", index))
    require(not reason, reason)
    require(
        _C.runs_hopper_kernels(True, index),
        f"{torch.cuda.get_device_name(index)} would not run our Hopper kernels",
    )


def require_within_limits(dtype: torch.dtype, experts: int, top_k: int) -> None:
    require(dtype in (torch.bfloat16, torch.float16), f"the activations are {dtype}")
    require(0 < experts <= MAX_EXPERTS, f"there are {experts} experts")
    require(0 < top_k <= MAX_TOP_K, f"a token visits {top_k} experts")


def require_inherited(instance: object, base: type, names: Iterable[str]) -> None:
    """For methods of `base` that we replace or bypass: an override would be lost."""
    subclass = type(instance)
    require(isinstance(instance, base), f"{subclass.__name__} is no {base.__name__}")
    for name in names:
        require(
            name not in vars(instance)
            and getattr(subclass, name, None) is getattr(base, name, None),
            f"{subclass.__name__} overrides {name}",
        )
