"""FP8 weights."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import QuantizedWeight, RawWeight
from .checks import FLOATS, check_tensor, checked_layout, finite_magnitudes, fp32_scale
from .slicing import covering_blocks, take

E4M3 = torch.float8_e4m3fn
MAX_E4M3 = 448.0
MAX_E4M3_BYTE, NAN_E4M3_BYTE = 0x7E, 0x7F
FP8_BLOCK = 128


def _has_nan(data: Tensor) -> bool:
    """E4M3's NaNs are the largest signed and the largest unsigned byte, so nothing is allocated."""
    if data.is_meta or not data.numel():
        return False
    return bool((data.view(torch.int8).max() == 0x7F) | (data.view(torch.uint8).max() == 0xFF))


def _block_amax(data: Tensor, down: int, across: int) -> Tensor:
    """The largest magnitude in each block of [..., N, K], which is read as bytes."""
    n, k = data.shape[-2:]
    magnitudes = F.pad(data.view(torch.uint8) & 0x7F, (0, -k % across, 0, -n % down))
    by_row = magnitudes.unflatten(-1, (-1, across)).amax(-1)
    return by_row.unflatten(-2, (-1, down)).amax(-2).view(E4M3).float()


class Fp8Weight(QuantizedWeight):
    """E4M3 values, with an FP32 scale for each expert, each row or each 128 x 128 block."""

    _name = "fp8"
    _values_per_byte = 1
    _max_code = MAX_E4M3
    _e4m3_part = 0
    _fp8_activations = True
    _granularity: str

    @property
    def granularity(self) -> str:
        """One of "tensor", "channel" and "block"."""
        return self._granularity

    @classmethod
    def from_checkpoint(
        cls, data: Tensor, scale: Tensor, *, granularity: str | None = None, in_place: bool = False
    ) -> "Fp8Weight":
        """`data` is E4M3 [E, N, K], and `scale` multiplies it.

        `scale` is [E] for "tensor", [E, N] or [E, N, 1] for "channel", and
        [E, ceil(N/128), ceil(K/128)] for "block". None reads the granularity from that shape.
        A "tensor" scale [E, 2] has gate's, for the first half of the rows, and then up's.
        """
        check_tensor("data", data, (E4M3,))
        check_tensor("scale", scale, FLOATS, like=data)
        experts, n, k = data.shape
        shapes: dict[str, list[tuple[int, ...]]] = {
            "tensor": [(experts,)],
            "channel": [(experts, n), (experts, n, 1)],
            "block": [(experts, -(-n // FP8_BLOCK), -(-k // FP8_BLOCK))],
        }
        if n % 2 == 0 and (n != 2 or granularity == "tensor"):
            shapes["tensor"].append((experts, 2))
        if granularity is not None:
            shapes = {granularity: shapes[cls._known(granularity)]}
        fitting = [name for name, forms in shapes.items() if scale.shape in forms]
        if not fitting:
            forms = "; ".join(
                f"{' or '.join(str(list(f)) for f in v)} for {name}" for name, v in shapes.items()
            )
            raise ValueError(f"scale: shape must be {forms}; got {list(scale.shape)}")
        if len(fitting) > 1:
            raise ValueError(
                f"granularity: must be given, "
                f"since scale {list(scale.shape)} fits {' and '.join(fitting)}"
            )

        data = checked_layout("data", data.detach(), in_place)
        scale = fp32_scale("scale", scale, in_place)
        if not in_place and _has_nan(data):
            raise ValueError("data: every value must be finite; got NaN (the byte 0x7F or 0xFF)")
        if fitting[0] == "block":
            weight = cls((data, scale[:, None], None))
        else:
            weight = cls((data, None, scale[:, None] if scale.dim() == 1 else scale.flatten(1)))
        weight._granularity = fitting[0]
        weight._concatenated = fitting[0] == "tensor" and scale.dim() == 2
        if not in_place:
            weight._check_range("scale")
        return weight

    @classmethod
    def quantize(cls, weight: Tensor, granularity: str = "block") -> "Fp8Weight":
        """Quantises [E, N, K]; a scale is its values' amax / 448, or 1 where they are all zero."""
        check_tensor("weight", weight, FLOATS)
        experts, n, k = weight.shape
        down, across = {
            "tensor": (max(n, 1), max(k, 1)),
            "channel": (1, max(k, 1)),
            "block": (FP8_BLOCK, FP8_BLOCK),
        }[cls._known(granularity)]
        grid = (
            (-(-n // down), -(-k // across))
            if granularity == "block"
            else (n if granularity == "channel" else 1, 1)
        )
        data = torch.empty(weight.shape, dtype=E4M3, device=weight.device)
        scale = torch.ones((experts, *grid), dtype=torch.float32, device=weight.device)
        for expert in range(experts if n and k else 0):
            padded = F.pad(weight[expert].detach().float(), (0, -k % across, 0, -n % down))
            blocks = padded.reshape(grid[0], down, grid[1], across)
            # In double precision, so that every device rounds this quotient alike.
            found = (finite_magnitudes(blocks).amax((1, 3)).double() / MAX_E4M3).float()
            scale[expert] = torch.where(found > 0, found, 1.0)
            scaled = (blocks / scale[expert][:, None, :, None]).reshape(padded.shape)[:n, :k]
            data[expert] = scaled.clamp(-MAX_E4M3, MAX_E4M3).to(E4M3)
        return cls.from_checkpoint(
            data, scale.view(experts) if granularity == "tensor" else scale, granularity=granularity
        )

    @staticmethod
    def _known(granularity: str) -> str:
        if granularity not in ("tensor", "channel", "block"):
            raise ValueError(
                f'granularity: must be "tensor", "channel" or "block"; got {granularity!r}'
            )
        return granularity

    @property
    def _scheme(self) -> str:
        return self._granularity

    _variant = _scheme

    @property
    def _block_k(self) -> int:  # type: ignore[override]
        return FP8_BLOCK if self._granularity == "block" else 1

    _block_rows = _block_k  # type: ignore[assignment]

    @staticmethod
    def _matches(weight: RawWeight) -> bool:
        return weight[0].dtype == E4M3

    # A block scale is [E, grids, rows, columns]. Gate and up may have a grid each, or share one.

    @staticmethod
    def _dequantize_blocks(data: Tensor, scale: Tensor | None) -> Tensor:
        if scale is None:
            return data.float().contiguous()
        n, k = data.shape
        rows = scale.repeat_interleave(FP8_BLOCK, 1)[:, : n // len(scale)].flatten(0, 1)
        return data.float() * rows.repeat_interleave(FP8_BLOCK, 1)[:, :k]

    def _code_amax(self, data: Tensor, scale: Tensor | None) -> Tensor:
        if scale is None:
            return _block_amax(data, 1, data.shape[1])
        return _block_amax(data.unflatten(0, (len(scale), -1)), FP8_BLOCK, FP8_BLOCK)

    def _take_scale_rows(self, scale: Tensor, rows: Sequence[range]) -> Tensor:
        in_grid = rows[:1] if self._concatenated else rows  # gate's rows index both grids
        return take(scale, 2, *[covering_blocks(one, FP8_BLOCK) for one in in_grid])

    def _in_halves(self) -> "Fp8Weight":
        data, scale, _ = self._arguments
        if scale is None or self._shape[1] % (2 * FP8_BLOCK):
            return super()._in_halves()
        return self._as_halves((data, scale.flatten(1, 2).unflatten(1, (2, -1)), None))

    def _with_scale_per_row(self, row_scale: Tensor | None) -> "Fp8Weight":
        result = super()._with_scale_per_row(row_scale)
        result._granularity = "channel"
        return result
