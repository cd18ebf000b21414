"""Cuts a rank's part out of weights in any format. Bytes are copied, and never requantised."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from .._runtime.library import require_tensor
from .._shared import SharedExpert, check_interleavable
from .._weights import Weight, operand_of
from .._weights.slicing import take
from ._group import ProcessGroup
from ._placement import rank_and_size, share

_Sliced = TypeVar("_Sliced", bound=Weight)
_ROW_BYTES = 16  # the prefill kernels take rows that are multiples of this


class TensorShard(NamedTuple):
    """One rank's part of every expert, for `tensor_parallel`."""

    w13: Weight
    w2: Weight
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    """Whole on rank 0 and None on the others, so that it is added once."""
    columns: range
    """Which of the I intermediate values these are."""


def slice_experts(weight: _Sliced, experts: Sequence[int]) -> _Sliced:
    """A copy of those experts, in that order, from a weight or a bias [E, ...] in any format.

    `experts` is usually `local_experts(E)`.
    """
    data = operand_of("weight", weight)[0]
    if data.dim() == 0:
        raise ValueError("weight: shape must be [E, ...]; got []")
    if not isinstance(experts, Sequence):
        raise ValueError(f"experts: must be a range or a list; got {type(experts).__name__}")
    ranges = [range(0)]
    for expert in experts:
        if isinstance(expert, bool) or not isinstance(expert, int) or not 0 <= expert < len(data):
            raise ValueError(f"experts: must be integers in [0, {len(data)}); got {expert!r}")
        first = ranges.pop().start if ranges[-1].stop == expert else expert
        ranges.append(range(first, expert + 1))
    sliced: Any = (
        take(weight, 0, *ranges) if isinstance(weight, Tensor) else weight._take_experts(ranges)
    )
    return sliced


def _block_rows(weight: Weight) -> int:
    return 1 if isinstance(weight, Tensor) else weight._block_rows


def _step(w13: Weight, w2: Weight, interleaved: bool) -> int:
    """Cuts lie at multiples of this. All candidates are powers of two, so the largest suits all."""
    for_w13 = _block_rows(w13) // (2 if interleaved else 1)
    if isinstance(w2, Tensor):
        return max(for_w13, _ROW_BYTES // 2)
    return max(for_w13, _ROW_BYTES * w2._values_per_byte, w2._block_k)


def _check_layer(
    w13: Weight, w2: Weight, w13_bias: Tensor | None, w2_bias: Tensor | None, interleaved: bool
) -> None:
    for name, weight in (("w13", w13), ("w2", w2)):
        if operand_of(name, weight)[0].dim() != 3:
            raise ValueError(f"{name}: must have three axes; got shape {list(weight.shape)}")
    (experts, rows, width), intermediate = w13.shape, w2.shape[2]
    if w2.shape[:2] != (experts, width) or rows not in (intermediate, 2 * intermediate):
        raise ValueError(
            f"w2: shape must be [E, H, I], where w13 is [E, 2I, H] or [E, I, H] = "
            f"{list(w13.shape)}; got {list(w2.shape)}"
        )
    if rows != 2 * intermediate and (interleaved or getattr(w13, "_concatenated", False)):
        raise ValueError(
            f"w13: must have 2I = {2 * intermediate} rows if it is interleaved or a result of "
            f"concat_gate_up; got {rows}"
        )
    if interleaved:
        check_interleavable(w13)
    for name, bias, size in (("w13_bias", w13_bias, rows), ("w2_bias", w2_bias, width)):
        if bias is not None:
            require_tensor(name, bias)
            if bias.shape != (experts, size):
                raise ValueError(f"{name}: shape must be {[experts, size]}; got {list(bias.shape)}")


def slice_intermediate(
    w13: Weight,
    w2: Weight,
    *,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    group: ProcessGroup = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> TensorShard:
    """A copy of one rank's part of every expert: rows of gate and of up, and columns of down.

    Cuts lie on the edges of the scales' blocks, so parts may be uneven, or empty. Weights and
    biases are as `fused_experts` takes them. The rank is this process's in `group`, unless `rank`
    and `world_size` are given.
    """
    _check_layer(w13, w2, w13_bias, w2_bias, interleaved)
    rank, world_size = rank_and_size(group, rank, world_size)
    size, step = w2.shape[2], _step(w13, w2, interleaved)
    steps = share(-(-size // step), rank, world_size)
    first, stop = min(steps.start * step, size), min(steps.stop * step, size)

    rows = [range(2 * first, 2 * stop) if interleaved else range(first, stop)]
    if w13.shape[1] != size and not interleaved:
        if _block_rows(w13) == 1 or getattr(w13, "_concatenated", False) or size % step == 0:
            rows.append(range(size + first, size + stop))
        elif world_size == 1:
            rows = [range(2 * size)]
        else:
            raise ValueError(
                f"w13: where gate and up share one grid of FP8 blocks, I must be a multiple of "
                f"{_block_rows(w13)}, or no cut suits both (quantise them apart, and join them "
                f"with concat_gate_up); got I = {size}"
            )
    columns = range(first, stop)
    return TensorShard(
        take(w13, 1, *rows) if isinstance(w13, Tensor) else w13._take_rows(rows),
        take(w2, 2, columns) if isinstance(w2, Tensor) else w2._take_columns(columns),
        None if w13_bias is None else take(w13_bias, 1, *rows),
        None if w2_bias is None or rank > 0 else w2_bias.clone(),
        columns,
    )


def slice_shared_expert(
    shared: SharedExpert,
    *,
    interleaved: bool = False,
    group: ProcessGroup = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> SharedExpert:
    """A copy of one rank's part of a shared expert, for `tensor_parallel`.

    Its width is cut as `slice_intermediate` cuts an expert's. Every rank gets the whole gate.
    """
    if not isinstance(shared, SharedExpert):
        raise ValueError(f"shared: must be a SharedExpert; got {type(shared).__name__}")
    shard = slice_intermediate(
        shared.w13,
        shared.w2,
        interleaved=interleaved,
        group=group,
        rank=rank,
        world_size=world_size,
    )
    return SharedExpert(shard.w13, shard.w2, None if shared.gate is None else shared.gate.clone())
