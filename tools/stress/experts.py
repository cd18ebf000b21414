"""What all cases of the layer share: its experts, its input, and how far its results may err."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from exact_layer import exact_values
from layer_cases import UNGATED, Layer, through_fp8
from torch import Tensor
from training_cases import FP8_LIMIT, LIMIT
from weight_cases import DTYPES, E4M3, WeightCase, fp8_values

import grouped_moe_gemm as gmg

from .compare import assert_rows
from .formats import Format
from .recipes import PLAIN, Recipe
from .trial import Trial

ACTIVATIONS = [
    *["silu"] * 5, "gelu", "gelu_tanh", "situ", *UNGATED,
    gmg.SwiGLU(0.7), gmg.SwiGLU(1.3, 1.702, 1), gmg.SiTU(2, 1.5), gmg.SwiGLUStep(0.7),
]  # fmt: skip
# Below this H or I, a few roundings make up a row's whole error.
NARROW, NARROW_FACTOR = 32, 3
NARROW_IN_FP8, NARROW_FP8_LIMIT = 128, 0.15
INT4_LIMIT = 0.013  # its kernels round each scale, and each code times that, to 16 bits
LORA_LIMIT = 0.015  # as steps of their own, the terms are added to rounded products
ROWS_IN_FP8 = 24  # for an expert, from which None quantises activations
# A loud token is 2^8 times another, so FP16 cannot hold its activations. 2^-13 makes up for that.
LOUD, QUIETING = 8, 13


def _joined(gate: WeightCase, up: WeightCase) -> WeightCase:
    return WeightCase(
        gmg.concat_gate_up(gate.given, up.given),
        lambda e, rows: torch.cat([half.rows(e, slice(None)) for half in (gate, up)])[rows],
        "cpu",
    )


def quieten(layer: Layer) -> None:
    """Makes w2 small enough for a loud token's result to fit, where no routing weight does."""
    loud: Any = layer.w2
    factor = 2.0**-QUIETING
    if torch.is_tensor(loud.given):
        quiet = loud.given * factor
    else:
        data, scale, row_scale = loud.given.raw_arguments
        if row_scale is not None:
            row_scale = row_scale * factor
        elif scale.dtype == torch.float32:
            scale = scale * factor
        else:
            scale = (scale.view(torch.uint8) - QUIETING).view(scale.dtype)
        quiet = loud.given._part((data, scale, row_scale))
    layer.w2 = replace(loud, given=quiet, rows=lambda e, rows: loud.rows(e, rows) * factor)


def _draw_k(t: Trial, name: str, most: int, least: int, *formats: Format) -> int:
    """An odd multiple of 16 ends a quantised row in half of the kernels' chunk."""
    needed = max(format.k_step for format in formats)
    k = t.size(name, max(most, least), least, max(t.random.choice([1, 16, 32, 32]), needed))
    return t.note(name, k // 32 * 32 + 16) if needed < 32 and t.random.random() < 0.15 else k


def draw_layer(
    t: Trial, formats: list[str], may_share: bool, recipe: Recipe = PLAIN
) -> tuple[Layer, Layer | None]:
    """On the CPU: the routed experts, and the shared one as a layer of its own."""
    first, dtype = Format.draw(t, formats), t.pick("dtype", DTYPES)
    routed = own = first, Format.draw(t, formats, "w2 ") if t.chance("mixed", 0.2) else first
    shared = may_share and t.pick("shared", [False] * 4 + ["alike", "alike", "other"])
    if shared == "other":
        own = Format.draw(t, formats, "shared "), Format.draw(t, formats, "shared w2 ")
    experts = t.pick("experts", [1, 2, 2, 3, 3, 4, 4, 5, 8, 12, 40])
    takes_fp8 = any(f.takes_fp8 for f in routed) and not recipe.lora
    quantize = t.pick("quantize", [None, False] + [True] * takes_fp8)
    rounds = recipe.fp8 or quantize or (quantize is None and any(f.is_fp8 for f in routed + own))
    least, area = NARROW if rounds else 1, 110000 // experts
    h = _draw_k(t, "h", min(520, area // 32), least, first, own[0])
    i = _draw_k(t, "i", min(400, area // h), least, routed[1])
    activation = t.pick("activation", ACTIVATIONS)
    interleaved = activation not in UNGATED and t.chance("interleaved", 0.25)
    halves = activation not in UNGATED and not interleaved and t.chance("halves", 0.15)
    # Only a layer without biases lets a shared expert join it.
    bias = t.pick("bias", [None] * (6 if shared == "alike" else 2) + [dtype, torch.float32])

    def made(formats: tuple[Format, Format], width: int, count: int, bias: Any) -> Layer:
        options = {"activation": activation, "interleaved": interleaved}
        options["quantize_activations"] = quantize
        n = width if activation in UNGATED else 2 * width
        if bias:
            options["w13_bias"] = (torch.randn(count, n) / 2).to(bias)
            options["w2_bias"] = (torch.randn(count, h) / 2).to(bias)
        parts = [formats[0].weight(count, n >> halves, h, dtype) for _ in range(1 + halves)]
        w13 = _joined(*parts) if halves else parts[0]
        return Layer(w13, formats[1].weight(count, h, width, dtype), options, dtype, "cpu")

    width = _draw_k(t, "shared width", 300, least, own[1]) if shared == "other" else i
    return made(routed, i, experts, bias), made(own, width, 1, None) if shared else None


def exact_layer(layer: Layer) -> dict[str, Any]:
    """The weights and options, as `exact_experts` takes them."""
    biases = {n: value.double() for n, value in layer.options.items() if n.endswith("_bias")}
    weights = {name: exact_values(getattr(layer, name), "cpu") for name in ("w13", "w2")}
    return layer.options | biases | weights


def in_fp8(t: Trial, values: Tensor, gain: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of about `gain` in E4M3, their scales, and what those stand for in float64."""
    kind, h = t.pick("scales", ["blocks", "blocks", "rows", "one"]), values.shape[-1]
    scale = (torch.rand(*values.shape[:-1], -(-h // 128) if kind == "blocks" else 1) + 0.5) / 64
    scale = scale * (gain.amax() if kind == "one" and gain.numel() else gain)
    if kind == "one" and scale.numel():
        scale = scale.amax().expand(scale.shape)
    spread = scale.repeat_interleave(128, -1)[..., :h] if kind == "blocks" else scale
    data = (values / spread).clamp(-448, 448).to(E4M3)
    return data, scale, fp8_values(data) * spread


def scattered(t: Trial, scale: Tensor) -> Tensor:
    """The same values amid NaN, with the axes in any order. A repeated value stays as it is."""
    if 0 in scale.stride() or not t.chance("scattered", 0.7):
        return scale
    strides, stride = [0] * scale.dim(), t.random.choice([1, 1, 1, 2])
    for axis in t.random.sample(range(scale.dim()), scale.dim()):
        strides[axis], stride = stride, stride * scale.shape[axis] + t.random.choice([0, 0, 1, 4])
    whole = torch.full((stride,), torch.nan)
    return whole.as_strided(scale.shape, t.note("scale strides", strides)).copy_(scale)


def may_quantize(layer: Layer, under_none: bool) -> bool:
    """For FP8 weights."""
    choice = layer.options["quantize_activations"]
    fp8 = any(isinstance(weight, gmg.Fp8Weight) for weight in layer.weights)
    return fp8 and (under_none if choice is None else choice)


@dataclass
class Tolerance:
    layers: list[Layer]
    quantizes: bool
    adapted: bool = False

    @property
    def narrowest(self) -> int:
        """Of H and the experts' widths."""
        return min(min(layer.weights[1].shape[1:]) for layer in self.layers)

    @property
    def limit(self) -> float:
        if self.quantizes:
            return NARROW_FP8_LIMIT if self.narrowest < NARROW_IN_FP8 else FP8_LIMIT
        if self.adapted:
            return LORA_LIMIT
        int4 = any(isinstance(w, gmg.Int4Weight) for layer in self.layers for w in layer.weights)
        return INT4_LIMIT if int4 else LIMIT

    def terms_of_rounding(
        self, result_of: Callable[[Tensor], Tensor], x: Tensor, want: Tensor
    ) -> Tensor:
        """The `terms` that let each row move as far as rounding x alone moves it, for 4 bits.

        With zero points a weight's rows have large means. All of a token's products then share one
        error, that of the sum of its x, which does not average out.
        """
        moved = result_of(through_fp8(x, Format("int4"))) - want
        terms: Tensor = moved.norm(dim=-1) / self.limit
        return terms

    def assert_near(
        self,
        name: str,
        got: Tensor,
        want: Tensor,
        limit: float,
        spoilt: Tensor | None,
        size: float = 0.3,
        terms: Tensor | None = None,
    ) -> None:
        """`size` is what an element amounts to where nothing cancels."""
        if self.narrowest < NARROW:
            limit, size = NARROW_FACTOR * limit, NARROW_FACTOR * size
        assert_rows(name, got, want, limit, size * want.shape[-1] ** 0.5, spoilt, terms)
