"""The grouped GEMMs on the CPU."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._weights.fp8 import FP8_BLOCK


def _fp32(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()  # so that both orders are summed alike


def _spans(offs: Tensor | None, size: int) -> Iterator[slice]:
    """An end counts as the largest so far, clamped to `size`."""
    assert offs is not None
    first = 0
    for end in offs.tolist():
        end = min(max(end, first), size)
        yield slice(first, end)
        first = end


def _groups(a: Tensor, b: Tensor, offs: Tensor | None) -> list[tuple[Any, Any, Any]]:
    """For each group, the indices of its parts of a, b and the result."""
    if a.dim() == 3 and b.dim() == 3:
        return [(g, g, g) for g in range(len(a))]
    if b.dim() == 3:
        return [(s, g, s) for g, s in enumerate(_spans(offs, len(a)))]
    if a.dim() == 3:
        return [(g, (..., s), (..., s)) for g, s in enumerate(_spans(offs, b.shape[1]))]
    return [((..., s), s, g) for g, s in enumerate(_spans(offs, len(b)))]


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    accumulate: bool = False,
) -> None:
    if not accumulate:
        out.zero_()
    for group, (in_a, in_b, in_out) in enumerate(_groups(a, b, offs)):
        if out[in_out].numel():
            y = _fp32(a[in_a]) @ _fp32(b[in_b])
            y = y if bias is None else y + bias[group]
            out[in_out] = y + out[in_out] if accumulate else y


def _spread(scale: Tensor, axis: int, size: int) -> Tensor:
    return scale.repeat_interleave(FP8_BLOCK, axis).narrow(axis, 0, size)


def scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None,
    bias: Tensor | None,
    use_fast_accum: bool,
    out: Tensor,
) -> None:
    out.zero_()
    for group, (in_a, in_b, in_out) in enumerate(_groups(a, b, offs)):
        if not out[in_out].numel():
            continue
        x, w = _fp32(a[in_a]), _fp32(b[in_b])
        k, n = w.shape
        if scale_b.dim() == 3:
            x = x * _spread(scale_a[in_a], 1, k)
            y = _fp32(x) @ _fp32(w * _spread(_spread(scale_b[group], 0, k), 1, n))
        elif a.dim() == 2 and b.dim() == 2:
            rows, columns = (scale.view(len(out), -1)[group] for scale in (scale_a, scale_b))
            y = x @ w * rows[:, None] * columns if k else x @ w
        else:
            y = x @ w * scale_a[in_a][:, None] * scale_b[in_b]
        out[in_out] = y if bias is None else y + bias[group]
