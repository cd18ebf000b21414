"""The types in which a layer multiplies its weights, where they are not the weights' own."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import ops
from ._autograd.common import autocast_dtype
from ._runtime.arguments import ADAPTERS, WEIGHTS, Block, Layer
from ._runtime.library import copying, opaque_op
from ._runtime.support import has_hopper_kernels
from ._weights import FP8_BLOCK, Fp8Weight, Weight

Precision = Literal["fp8"] | None

_quantize_out = copying(ops._quantize_blocks_out)
_16_BITS = torch.bfloat16, torch.float16


class Training(NamedTuple):
    """`masters` has, for each of `WEIGHTS`, the FP32 tensor that it was rounded from, or None."""

    masters: tuple[Tensor | None, ...] = (None,) * len(WEIGHTS)
    fp8: bool = False


def with_masters(masters: tuple[Tensor | None, ...]) -> list[str]:
    """Those of `WEIGHTS` whose gradients are FP32."""
    return [name for name, one in zip(WEIGHTS, masters, strict=True) if one is not None]


def take_for_masters(gradients: dict[str, Any], names: list[str]) -> list[Tensor | None]:
    """For each of `WEIGHTS`. `names` is `with_masters`, and those leave `gradients`."""
    return [gradients.pop(name, None) if name in names else None for name in WEIGHTS]


def check_precision(precision: object, hidden_scale: Tensor | None = None) -> None:
    if hidden_scale is not None and precision is not None:
        raise ValueError(f"precision: must be None with a hidden_scale; got {precision!r}")
    if precision not in (None, "fp8"):
        raise ValueError(f'precision: must be None or "fp8"; got {precision!r}')


def _require_fp8(hidden: Tensor, weights: dict[str, Any], block: Block) -> None:
    scales = {"shared_w13": block[1:3], "shared_w2": block[4:6]}
    for name, weight in weights.items():
        if name in ADAPTERS and weight is not None:
            raise ValueError('precision: must be None with lora, which trains no weight; got "fp8"')
        quantized = any(scale is not None for scale in scales.get(name, ()))
        if quantized or not isinstance(weight, Tensor | None):
            raise ValueError(
                f'{name}: must be a tensor to train with precision="fp8"; '
                f"got {'a quantised weight' if quantized else type(weight).__name__}"
            )
    if hidden.is_cuda and not has_hopper_kernels(hidden.device):
        raise ValueError(
            'precision: "fp8" needs the FP8 kernels, which run on Hopper; '
            f"got {torch.cuda.get_device_name(hidden.device)} on the portable kernels"
        )


def narrowed(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    block: tuple[Any, ...],
    precision: Precision,
    autocasts: bool,
    hidden_scale: Tensor | None = None,
) -> tuple[Tensor, Weight, Weight, tuple[Any, ...], Training | None]:
    """The arguments in the layer's 16-bit type, and what training must know of that, if anything.

    FP32 weights are rounded under autocast and for FP8, and FP32 adapters always. A router's weight
    and a shared expert's gate never are. `block` is empty, or the fields of a `Block`.
    """
    check_precision(precision, hidden_scale)
    if not isinstance(hidden, Tensor):  # for the caller to report
        return hidden, w13, w2, block, None
    if autocasts:
        hidden = hidden.to(autocast_dtype(hidden))
    whole = Block(*block)
    weights: dict[str, Any] = {"w13": w13, "w2": w2}
    weights |= {name: getattr(whole, name) for name in WEIGHTS[2:]}
    if precision:
        _require_fp8(hidden, weights, whole)
    masters = []
    for name, given in weights.items():
        if name in ADAPTERS and hasattr(given, "placements"):
            raise ValueError(f"{name}: must be a plain tensor, as w13 is; got a DTensor")
        if isinstance(given, Tensor) and given.dtype is torch.float32:
            if name in ADAPTERS and hidden.dtype in _16_BITS:
                weights[name] = given.to(hidden.dtype, memory_format=torch.contiguous_format)
            elif precision and hidden.dtype in _16_BITS:
                weights[name] = given.to(hidden.dtype)
            elif autocasts:
                weights[name] = given.to(autocast_dtype(given))
        masters.append(None if weights[name] is given else given)
    plain = not precision and all(master is None for master in masters)
    w13, w2 = weights.pop("w13"), weights.pop("w2")
    block = block and tuple(whole._replace(**weights))
    return hidden, w13, w2, block, None if plain else Training(tuple(masters), bool(precision))


def new_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    experts, *sizes = weight.shape
    blocks = [(size + FP8_BLOCK - 1) // FP8_BLOCK for size in sizes]
    return (
        weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn),
        weight.new_empty((experts, 1, *blocks), dtype=torch.float32),
    )


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    results = new_blocks(weight)
    _quantize_out(weight, *results)
    return results


_quantize_blocks = opaque_op(
    "_quantize_blocks(Tensor weight) -> (Tensor, Tensor)", _quantize, new_blocks
)


def _in_blocks(weight: Any) -> Any:
    """A checked 16-bit weight as the three raw arguments of one in blocks of FP8."""
    return (None,) * 3 if weight is None else (*_quantize_blocks(weight.detach()), None)


def in_fp8(
    w13: Weight, w2: Weight, options: tuple[Any, ...], block: tuple[Any, ...]
) -> tuple[Fp8Weight, Fp8Weight, tuple[Any, ...], tuple[Any, ...]]:
    """The same checked arguments, as the forward pass of `precision="fp8"` runs them.

    The last of `options` is `quantize_activations`.
    """
    weights = Fp8Weight(_in_blocks(w13)), Fp8Weight(_in_blocks(w2))
    block = block and (*_in_blocks(block[0]), *_in_blocks(block[3]), *block[6:])
    return *weights, (*options[:-1], True), block


def layer_in_fp8(layer: Layer, block: tuple[Any, ...]) -> tuple[Layer, Block]:
    """Likewise for raw arguments."""
    w13, w2, rest, block = in_fp8(layer.w13, layer.w2, layer[7:], block)
    return Layer._make((layer.hidden, *w13.raw_arguments, *w2.raw_arguments, *rest)), Block(*block)
