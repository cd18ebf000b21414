"""INT4 weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import QuantizedWeight, RawWeight
from .checks import (
    FLOATS,
    check_block_size,
    check_tensor,
    check_values,
    checked_layout,
    finite_magnitudes,
)
from .int4_layouts import WORD, Converted, from_awq, from_gptq, pack_nibbles, unpack_nibbles
from .slicing import covering_blocks, take

GROUP_SIZES = 32, 64, 128
_MAX_ZERO_POINT = 8
# Kernels round scales to the activations' type. FP16 holds an expert's if the largest lies between
# these powers of two.
_LOWEST, _HIGHEST = -12, 8


def _centered(data: Tensor, scale: Tensor) -> Tensor:
    """One expert's codes less their zero points, as FP32 [N, groups, group size]."""
    groups = scale.shape[1]
    codes = unpack_nibbles(data).view(len(data), groups, WORD * data.shape[1] // max(groups, 1))
    return codes.float() - (8 + scale[..., 1:].float() if scale.dim() == 3 else 8)


def _scales(scale: Tensor, axes: int) -> Tensor:
    """Without the zero points, which would be one more axis than `axes`."""
    return scale[..., 0] if scale.dim() > axes else scale


def expert_factors(scale: Tensor) -> Tensor:
    """FP32 [E, 1]: the power of two that is taken out of each expert's scales. It is usually 1."""
    if scale.dtype == torch.float16 or not scale.numel():
        return scale.new_ones((len(scale), 1), dtype=torch.float32)
    exponent = scale.abs().flatten(1).amax(1, keepdim=True).float().frexp().exponent
    usual = (exponent > _LOWEST) & (exponent <= _HIGHEST)
    return (exponent.masked_fill(usual, 0).clamp(-126, 127) + 127 << 23).view(torch.float32)


class Int4Weight(QuantizedWeight):
    """Integer codes, with a scale and perhaps a zero point for each group of a row's values."""

    _name = "int4"
    _values_per_byte = 2
    _max_code = 16.0
    _fp8_activations = True

    @staticmethod
    def _matches(weight: RawWeight) -> bool:
        return weight[0].dtype == torch.int32

    @staticmethod
    def _dequantize_blocks(data: Tensor, scale: Tensor) -> Tensor:
        return (_centered(data, scale) * _scales(scale, 2).float()[..., None]).flatten(1)

    def _code_amax(self, data: Tensor, scale: Tensor) -> Tensor:
        return _centered(data, scale).abs().amax(-1)

    @staticmethod
    def _scale_values(scale: Tensor) -> Tensor:
        return _scales(scale, 2).float().abs()

    @property
    def _scale(self) -> Tensor:
        """[E, N, groups], or [E, N, groups, 2] with the zero points."""
        scale = self._arguments[1]
        assert scale is not None
        return scale

    @property
    def group_size(self) -> int:
        """The values of a row that share a scale."""
        return self._shape[2] // max(self._scale.shape[2], 1)

    @property
    def symmetric(self) -> bool:
        """Whether there are no zero points."""
        return self._scale.dim() == 3

    @property
    def _block_k(self) -> int:  # type: ignore[override]
        return self.group_size if self._scale.shape[2] > 1 else WORD

    @property
    def _variant(self) -> str:
        return f"groups of {self.group_size}, scales in {self._scale.dtype}"

    @classmethod
    def from_checkpoint(
        cls,
        data: Tensor,
        scale: Tensor,
        zero_point: Tensor | None = None,
        *,
        in_place: bool = False,
    ) -> "Int4Weight":
        """int32 [E, N, K/8] as compressed-tensors packs it, and scales [E, N, K/group].

        A value is (nibble - 8 - zero point) * scale. `zero_point` is int8, shaped like `scale`.
        """
        check_tensor("data", data, (torch.int32,))
        check_tensor("scale", scale, FLOATS, like=data)
        experts, n, k = *data.shape[:2], WORD * data.shape[2]
        counts = [k // size for size in GROUP_SIZES if k % size == 0]
        if scale.shape not in [(experts, n, count) for count in (*counts, 1)]:
            raise ValueError(
                f"scale: shape must be [E, N, K/group] for groups of 32, 64, 128 or K, with "
                f"[E, N, K] = {[experts, n, k]}; got {list(scale.shape)}"
            )
        if zero_point is not None:
            _check_zero_point(zero_point, scale, in_place)
        data, scale = checked_layout("data", data, in_place), scale.detach()
        factors = scale.new_ones((experts, 1), dtype=torch.float32)
        if not in_place and not scale.is_meta:
            check_values("scale", scale.isfinite(), "every value must be finite")
            if scale.dtype == torch.float16:
                check_values("scale", scale.abs() < 4096, "FP16 scales must be below 4,096")
            if ((factors := expert_factors(scale)) != 1).any():
                scale = (scale.float() / factors[..., None]).to(scale.dtype)
        if zero_point is not None:
            scale = torch.stack([scale, zero_point.to(scale.dtype)], -1)
        weight = cls((data, checked_layout("scale", scale, in_place), factors))
        if not in_place:
            weight._check_range("scale")
        return weight

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor | None = None,
        g_idx: Tensor | None = None,
        *,
        checkpoint_format: str = "gptq",
    ) -> "Int4Weight":
        """Converts stacks of GPTQ's [K/8, N], [groups, N], [groups, N/8] and [K].

        The format "gptq" stores each zero point minus 1, and "gptq_v2" as it is.
        """
        if checkpoint_format not in ("gptq", "gptq_v2"):
            raise ValueError(
                f'checkpoint_format: must be "gptq" or "gptq_v2"; got {checkpoint_format!r}'
            )
        v2 = checkpoint_format == "gptq_v2"
        return cls._from_converted("scales", from_gptq(qweight, scales, qzeros, g_idx, v2))

    @classmethod
    def from_awq(cls, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> "Int4Weight":
        """Converts stacks of AWQ's [K, N/8], [groups, N] and [groups, N/8]."""
        return cls._from_converted("scales", from_awq(qweight, scales, qzeros))

    @classmethod
    def _from_converted(cls, source: str, parts: Converted) -> "Int4Weight":
        """Only the scales can still be wrong. They come from the caller's argument `source`."""
        try:
            return cls.from_checkpoint(*parts)
        except ValueError as error:
            raise ValueError(f"{source}: {str(error).partition(': ')[2]}") from None

    @classmethod
    def quantize(cls, weight: Tensor, group_size: int | None = 128) -> "Int4Weight":
        """Quantises [E, N, K] symmetrically. A scale is amax / 7.5, in the weight's dtype.

        `group_size` is 32, 64 or 128; K or None make each row one group.
        """
        check_tensor("weight", weight, FLOATS)
        experts, n, k = weight.shape
        if group_size not in (*GROUP_SIZES, k, None):
            raise ValueError(
                f"group_size: must be 32, 64, 128, K = {k} or None; got {group_size!r}"
            )
        if k % WORD:
            raise ValueError(f"weight: K must be a multiple of {WORD}; got K = {k}")
        size = int(group_size or k or WORD)
        check_block_size("weight", k, size)
        data = weight.new_empty((experts, n, k // WORD), dtype=torch.int32)
        scale = weight.new_empty((experts, n, k // size))
        for expert in range(experts):
            groups = weight[expert].detach().float().reshape(n, k // size, size)
            # In double precision, so that every device rounds this quotient alike.
            exact = (finite_magnitudes(groups).amax(-1).double() / 7.5).float()
            # Rounded up, so that no value is clipped by more than half a step.
            nearest = exact.to(weight.dtype)
            scale[expert] = nearest.where(nearest >= exact, nearest.nextafter(2 * nearest + 1))
            steps = (groups / scale[expert].float()[..., None]).nan_to_num(0.0)
            data[expert] = pack_nibbles(steps.round().clamp(-8, 7).flatten(1) + 8)
        return cls._from_converted("weight", (data, scale, None))

    def _take_columns(self, columns: range) -> "Int4Weight":
        data, _, factors = self._arguments
        assert factors is not None
        whole = self._scale.shape[2] == 1
        groups = range(1) if whole else covering_blocks(columns, self._block_k)
        words = take(data, 2, covering_blocks(columns, WORD))
        return self._part((words, take(self._scale, 2, groups), factors.clone()))

    def _concat(self, up: "Int4Weight") -> "Int4Weight":
        if self.symmetric == up.symmetric:
            return super()._concat(up)
        return self._with_zero_points()._concat(up._with_zero_points())

    def _with_zero_points(self) -> "Int4Weight":
        data, _, factors = self._arguments
        scale = F.pad(self._scale[..., None], (0, 1)) if self.symmetric else self._scale
        return self._part((data, scale, factors))


def _check_zero_point(zero_point: Tensor, scale: Tensor, in_place: bool) -> None:
    check_tensor("zero_point", zero_point, (torch.int8,), like=scale)
    if zero_point.shape != scale.shape:
        raise ValueError(
            f"zero_point: shape must be that of scale, {list(scale.shape)}; "
            f"got {list(zero_point.shape)}"
        )
    if in_place:
        raise ValueError(
            "zero_point: must be None with in_place=True, since it is copied next to the scales"
        )
    within = (zero_point >= -_MAX_ZERO_POINT) & (zero_point <= _MAX_ZERO_POINT)
    check_values("zero_point", within, "every value must be from -8 to 8")
