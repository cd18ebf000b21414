"""Humming's GEMMs on FP8 and NVFP4 weights, with the kernels that its own heuristics choose."""

import json
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cases.base import Call
from ..cases.layers import Forward
from ..cases.products import Gemm, Tiles
from ..weights import BF16, Weights
from . import provider
from .with_vllm import softmax_route


def _repacked(w: Weights) -> Any:
    from humming.layer import HummingLayer

    experts, n, k = w.data.shape
    config: dict[str, Any] = {"dtype": "float8e4m3"}
    inputs: Any = {"dtype": "float8e4m3"}
    if w.format == "nvfp4":
        k, config, inputs = 2 * k, {"quant_method": "modelopt", "quant_algo": "nvfp4"}, None
        tensors = {"weight": w.data, "weight_scale_2": w.global_scale}
    else:
        tensors = {"weight": w.data.view(torch.int32)}
    if w.format == "fp8":
        config |= {"group_size": 128, "group_size_n": 128}
        inputs |= {"group_size": 128}
    module = HummingLayer(n, k, config, inputs, num_experts=experts, torch_dtype=BF16)
    scale = w.scale[..., None] if w.format == "fp8-row" else w.scale
    module.load_from_tensors(tensors | {"weight_scale": scale})
    module.transform()
    return module


def _options(module: Any, gemm_type: str, rows: int) -> tuple[dict[str, Any], int]:
    """The choice of kernel for this many rows, and that kernel's tile height."""
    from humming.tune import get_heuristics_config

    table = get_heuristics_config(module.humming_config, gemm_type=gemm_type)
    tuning = next(config for low, high, config in table if low < rows <= high)
    options = {
        "compute_config": json.dumps({"gemm_type": gemm_type}),
        "tuning_config": json.dumps(tuning),
        "valid_shape_m": rows,
    }
    return options, tuning["block_shape"][0]


def _grouped(w: Weights, x: Tensor, x_scale: Tensor | None, offs: Tensor) -> Call:
    module, layout = _repacked(w), F.pad(offs.long(), (1, 0))
    options, _ = _options(module, "grouped_contiguous", len(x))
    return lambda: module(x, input_scale=x_scale, expert_layout=layout, **options)


def tiles(c: Tiles) -> Call:
    """BF16 activations, dequantised beforehand."""
    w = Weights("nvfp4", *(t[: c.used] for t in (c.w.data, c.w.scale, c.w.global_scale)))
    return _grouped(w, c.x.expert(0).to(BF16), None, c.ids.bincount().cumsum(0) * c.tile_rows)


def gemm(c: Gemm) -> Call | None:
    if c.variant not in ("fp8", "fp8-row"):
        return None
    return _grouped(c.w, c.a, c.a_scale.view(len(c.a), -1), c.offs)


def layer(c: Forward) -> Call | None:
    """The indexed GEMMs, between vLLM's routing, alignment and summing kernels."""
    if not c.model.plain or c.format not in ("fp8", "nvfp4") or not provider("vllm"):
        return None
    from humming.forward import may_process_input
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    if "humming" not in c.layer.prepared:
        c.layer.prepared["humming"] = _repacked(c.w13), _repacked(c.w2)
    (up, down), routed, top_k = c.layer.prepared["humming"], softmax_route(c), c.model.top_k
    (up_options, up_tile), (down_options, down_tile) = (
        _options(module, "indexed", len(c.x) * top_k) for module in (up, down)
    )

    def call() -> Tensor:
        share, ids = routed()
        names = ("sorted_ids", "expert_ids", "num_tokens_padded")
        aligned = {
            tile: dict(zip(names, moe_align_block_size(ids, tile, len(c.router)), strict=False))
            for tile in {up_tile, down_tile}
        }
        h = up(c.x, top_k=top_k, **aligned[up_tile], **up_options)
        h, scale, _ = may_process_input(
            down.humming_config, h, activation_type="binary_split",
            activation_impl="__fdividef(a, 1.f + __expf(-a)) * b",
        )  # fmt: skip
        y = down(h, input_scale=scale, **aligned[down_tile], **down_options)
        return moe_fused_mul_sum(y.view(len(c.x), top_k, -1), share)

    return call
