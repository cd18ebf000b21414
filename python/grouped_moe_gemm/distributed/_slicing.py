"""Cuts a rank's part out of weights in any format. Bytes are copied, and never requantised."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._formats import nvfp4
from .._formats.operand import FP8_BLOCK, MX_BLOCK
from .._moe import check_interleavable
from .._runtime.library import require_tensor
from .._weights import Fp8Weight, Nvfp4Weight, QuantizedWeight, Weight, operand_of
from ._group import ProcessGroup
from ._placement import rank_and_size, share

_Sliced = TypeVar("_Sliced", bound=Weight)
_ROW_BYTES = 16  # the kernels for many tokens take rows that are multiples of this


class TensorShard(NamedTuple):
    """One rank's part of every expert, for `tensor_parallel`."""

    w13: Weight
    w2: Weight
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    """Whole on rank 0 and None on the others, so that it is added once."""
    columns: range
    """Which of the I intermediate values these are."""


def _taken(tensor: Tensor, axis: int, *runs: range) -> Tensor:
    """A copy of those runs of an axis. A transposed view stays one."""
    if tensor.dim() == 3 and tensor.element_size() > 1 and tensor.stride(1) == 1 < tensor.stride(2):
        return _joined(tensor.mT, (0, 2, 1)[axis], runs).mT
    if tensor.element_size() == 1:  # torch cannot copy strided views of some one-byte floats
        return _joined(tensor.view(torch.uint8), axis, runs).view(tensor.dtype)
    return _joined(tensor, axis, runs)


def _joined(tensor: Tensor, axis: int, runs: Sequence[range]) -> Tensor:
    return torch.cat([tensor.narrow(axis, run.start, len(run)) for run in runs], axis).contiguous()


def _blocks(run: range, size: int) -> range:
    """The blocks that cover `run`, which starts on an edge unless it is empty."""
    return range(run.start // size, -(-run.stop // size)) if run else range(0)


def _has_fp8_blocks(weight: Weight) -> bool:
    return isinstance(weight, Fp8Weight) and weight.granularity == "block"


def slice_experts(weight: _Sliced, experts: Sequence[int]) -> _Sliced:
    """A copy of those experts, in that order, from a weight or a bias [E, ...] in any format.

    `experts` is usually `local_experts(E)`.
    """
    data, *scales = operand_of("weight", weight)
    if data.dim() == 0:
        raise ValueError("weight: shape must be [E, ...]; got []")
    if not isinstance(experts, Sequence):
        raise ValueError(f"experts: must be a range or a list; got {type(experts).__name__}")
    runs = [range(0)]
    for expert in experts:
        if isinstance(expert, bool) or not isinstance(expert, int) or not 0 <= expert < len(data):
            raise ValueError(f"experts: must be integers in [0, {len(data)}); got {expert!r}")
        first = runs.pop().start if runs[-1].stop == expert else expert
        runs.append(range(first, expert + 1))
    parts: Any = tuple(None if t is None else _taken(t, 0, *runs) for t in (data, *scales))
    return weight._part(parts) if isinstance(weight, QuantizedWeight) else parts[0]


def _step(w13: Weight, w2: Weight, interleaved: bool) -> int:
    """Cuts lie at multiples of this. All candidates are powers of two, so the largest suits all."""
    for_w13 = FP8_BLOCK // (2 if interleaved else 1) if _has_fp8_blocks(w13) else 1
    if isinstance(w2, Tensor):
        return max(for_w13, _ROW_BYTES // 2)
    if isinstance(w2, Fp8Weight):
        return max(for_w13, FP8_BLOCK if _has_fp8_blocks(w2) else _ROW_BYTES)
    return max(for_w13, 2 * _ROW_BYTES, MX_BLOCK)


def _with_rows(w13: Weight, rows: list[range]) -> Weight:
    if isinstance(w13, Tensor):
        return _taken(w13, 1, *rows)
    data, scale, row_scale = w13.raw_arguments
    if scale is not None and _has_fp8_blocks(w13):
        # After concat_gate_up each half has a grid of its own, and gate's rows index both.
        grids = rows[:1] if w13._concatenated else rows
        scale = _taken(scale, 2, *[_blocks(run, FP8_BLOCK) for run in grids])
    elif scale is not None:
        scale = _taken(scale, 1, *rows)
    if row_scale is not None:
        by_row = row_scale.shape[1] == data.shape[1]
        row_scale = _taken(row_scale, 1, *rows) if by_row else row_scale.clone()
    return w13._part((_taken(data, 1, *rows), scale, row_scale))


def _with_columns(w2: Weight, columns: range) -> Weight:
    if isinstance(w2, Tensor):
        return _taken(w2, 2, columns)
    data, scale, row_scale = w2.raw_arguments
    if isinstance(w2, Fp8Weight):
        per_byte, per_scale = 1, FP8_BLOCK
    else:
        per_byte, per_scale = 2, nvfp4.BLOCK if isinstance(w2, Nvfp4Weight) else MX_BLOCK
    data = _taken(data, 2, _blocks(columns, per_byte))
    scale = None if scale is None else _taken(scale, scale.dim() - 1, _blocks(columns, per_scale))
    return w2._part((data, scale, None if row_scale is None else row_scale.clone()))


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
        if not _has_fp8_blocks(w13) or getattr(w13, "_concatenated", False) or size % step == 0:
            rows.append(range(size + first, size + stop))
        elif world_size == 1:
            rows = [range(2 * size)]
        else:
            raise ValueError(
                f"w13: where gate and up share one grid of FP8 blocks, I must be a multiple of "
                f"{FP8_BLOCK}, or no cut suits both (quantise them apart, and join them with "
                f"concat_gate_up); got I = {size}"
            )
    return TensorShard(
        _with_rows(w13, rows),
        _with_columns(w2, range(first, stop)),
        None if w13_bias is None else _taken(w13_bias, 1, *rows),
        None if w2_bias is None or rank > 0 else w2_bias.clone(),
        range(first, stop),
    )
