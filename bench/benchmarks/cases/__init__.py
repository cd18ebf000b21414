"""Each op's inputs, FP32 reference and least work. A case is built from (shape, format, size)."""

from collections.abc import Callable

from . import layers, products
from .base import Case

CASES: dict[str, Callable[..., Case]] = {
    "layer": layers.Forward,
    "experts": layers.Experts,
    "sweep": layers.Sweep,
    "selection": layers.Selection,
    "host": layers.Host,
    "train": layers.Training,
    "eager": layers.Eager,
    "route": layers.Route,
    "router": products.RouterGemm,
    "gemm": products.gemm,
    "group-gemm": products.GroupGemm,
    "quantize": products.Quantize,
    "hgemm": products.Hgemm,
    "tiles": products.Tiles,
}
