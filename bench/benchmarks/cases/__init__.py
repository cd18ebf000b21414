"""Each op's inputs, FP32 reference and least work. A case is built from (shape, format, size)."""

from collections.abc import Callable

from . import layers, products, serving, training
from .base import Case

CASES: dict[str, Callable[..., Case]] = {
    "layer": layers.Forward,
    "experts": layers.Experts,
    "sweep": layers.Sweep,
    "selection": layers.Selection,
    "host": layers.Host,
    "block": serving.Block,
    "skew": serving.Skew,
    "rank": serving.Rank,
    "masked": serving.Masked,
    "train": training.Training,
    "train-fp8": training.Fp8Training,
    "lora": training.Adapted,
    "eager": training.Eager,
    "route": layers.Route,
    "router": products.RouterGemm,
    "gemm": products.gemm,
    "group-gemm": products.GroupGemm,
    "quantize": products.Quantize,
    "hgemm": products.Hgemm,
    "tiles": products.Tiles,
}
