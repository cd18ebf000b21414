"""The expert that every token visits."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ._lora import LoRA
from ._routing import check_batch_invariant
from ._runtime.arguments import NO_LORA, SHARED_GATE, SHARED_W2, SHARED_W13
from ._runtime.limits import require_size, require_weight
from ._weights import Weight, operand_of

_ABSENT = (None,) * (SHARED_GATE + 1)


@dataclass(frozen=True, eq=False)
class SharedExpert:
    """Adds w2 @ act(w13 @ x) to each token's result, times sigmoid(x . gate) if there is a gate.

    Args:
        w13: [1, 2S, H], or [1, S, H] for an activation without a gate. A tensor or a quantised
            weight, of any width and format. It has the layer's activation and order of rows.
        w2: [1, H, S], likewise.
        gate: [H], FP32 or of the layer's type.
    """

    w13: Weight
    w2: Weight
    gate: Tensor | None = None

    def __post_init__(self) -> None:
        for name, weight in (("w13", self.w13), ("w2", self.w2)):
            operand_of(name, weight)
            if len(weight.shape) != 3 or weight.shape[0] != 1:
                form = "[1, 2S, H]" if name == "w13" else "[1, H, S]"
                raise ValueError(f"{name}: shape must be {form}; got {list(weight.shape)}")
        if not isinstance(self.gate, Tensor | None):
            raise ValueError(f"gate: must be a tensor [H] or None; got {type(self.gate).__name__}")

    @property
    def raw_arguments(self) -> tuple[Any, ...]:
        """The seven arguments, from `shared_w13` to `shared_gate`, as the raw ops take them."""
        return *operand_of("w13", self.w13), *operand_of("w2", self.w2), self.gate


def check_interleavable(w13: Weight) -> None:
    if getattr(w13, "_concatenated", False):
        raise ValueError("interleaved: a result of concat_gate_up has gate's rows first; got True")


def block_of(
    shared: SharedExpert | None,
    batch_invariant: bool,
    interleaved: bool = False,
    lora: LoRA | None = None,
) -> tuple[Any, ...]:
    """The fields of a `Block`."""
    check_batch_invariant(batch_invariant)
    if lora is not None and not isinstance(lora, LoRA):
        raise ValueError(f"lora: must be a LoRA or None; got {type(lora).__name__}")
    adapters = NO_LORA if lora is None else lora.raw_arguments
    if shared is None:
        return *_ABSENT, batch_invariant, *adapters
    if not isinstance(shared, SharedExpert):
        raise ValueError(f"shared: must be a SharedExpert or None; got {type(shared).__name__}")
    if interleaved:
        check_interleavable(shared.w13)
    return *shared.raw_arguments, batch_invariant, *adapters


def shared_width(block: tuple[Any, ...]) -> int | None:
    """At least S, for sizing a workspace. None without a shared expert."""
    w13 = block[SHARED_W13] if block else None
    return None if w13 is None else sum(w13.shape[1:2])


def require_shared_limits(hidden: Tensor, block: tuple[Any, ...], top_k: int) -> None:
    """What `require_layer` leaves out. A shared expert takes one more slot of each token."""
    if block and block[SHARED_W13] is not None:
        require_weight("shared_w13", block[SHARED_W13])
        require_weight("shared_w2", block[SHARED_W2])
        require_size("hidden", "tokens times top_k", math.prod(hidden.shape[:-1]) * (top_k + 1))
