"""Humming's GEMMs on quantised weights, with the kernels that its own heuristics choose."""

import json
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cases.base import Call, Forms
from ..cases.layers import Forward
from ..cases.products import Gemm, Tiles
from ..cases.serving import Block, Masked, Rank
from ..shapes import INT4_GROUPS, takes_fp8_activations
from ..weights import BF16, DENSE, Weights
from . import provider
from .glue import Operands, Run, as_layer, as_padded_layer, as_rank, operands_of


def _checkpoint(w: Weights, fp8_inputs: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The weights' description and tensors, as Humming loads them."""
    tensors = {"weight": w.data, "weight_scale": w.scale}
    if w.format == "nvfp4":
        config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        return config, tensors | {"weight_scale_2": w.global_scale}
    if w.format == "mxfp4":
        return {"quant_method": "mxfp4"}, tensors
    if w.format in INT4_GROUPS:
        return {"dtype": "uint4", "group_size": INT4_GROUPS[w.format]}, tensors
    tensors["weight"] = w.data.view(torch.int32)
    if w.format == "fp8-row":
        return {"dtype": "float8e4m3"}, tensors | {"weight_scale": w.scale[..., None]}
    if fp8_inputs:
        return {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128}, tensors
    tensors = {"weight": w.data, "weight_scale_inv": w.scale}
    return {"quant_method": "fp8", "weight_block_size": [128, 128]}, tensors


def _repacked(w: Weights, fp8_inputs: bool, by_row: bool = False, dense: bool = False) -> Any:
    """FP8 inputs have a scale for each 128 values, or `by_row` for each row. Pads as vLLM does."""
    from humming.layer import HummingLayer

    (experts, n, k), (config, tensors) = w.shape, _checkpoint(w, fp8_inputs)
    inputs = {"dtype": "float8e4m3", "group_size": 0 if by_row else 128} if fp8_inputs else None
    if dense:
        tensors = {name: t[0] if t.ndim > 1 else t for name, t in tensors.items()}
    module = HummingLayer(
        n, k, config, inputs, pad_n_to_multiple=256, pad_k_to_multiple=128,
        num_experts=None if dense else experts, torch_dtype=BF16,
    )  # fmt: skip
    module.load_from_tensors(tensors)
    module.transform()
    return module


def _modules(o: Operands, by_row: bool = False) -> list[Any]:
    fp8 = takes_fp8_activations(o.format)
    key = f"humming, {o.format}, {by_row=}"
    return o.cached(key, lambda: [_repacked(w, fp8, by_row) for w in (o.w13, o.w2)])


def _options(module: Any, gemm_type: str, rows: int) -> tuple[dict[str, Any], int]:
    """The choice of kernel for this many rows, and that kernel's tile height."""
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(module.humming_config, shape_m=rows, gemm_type=gemm_type)
    options = {
        "compute_config": json.dumps({"gemm_type": gemm_type}),
        "tuning_config": json.dumps(tuning),
        "valid_shape_m": rows,
    }
    return options, tuning["block_shape"][0]


def _swiglu(down: Any, h: Tensor, **layout: Any) -> dict[str, Any]:
    """The second GEMM's inputs."""
    from humming.forward import may_process_input

    h, group_scale, row_scale = may_process_input(
        down.humming_config, h, activation_type="binary_split",
        activation_impl="__fdividef(a, 1.f + __expf(-a)) * b", **layout,
    )  # fmt: skip
    return {"inputs": h, "input_scale": row_scale if group_scale is None else group_scale}


def _grouped(w: Weights, x: Tensor, x_scale: Tensor | None, offs: Tensor) -> Call:
    module = _repacked(w, x_scale is not None, by_row=w.format == "fp8-row")
    options, _ = _options(module, "grouped_contiguous", len(x))
    layout = F.pad(offs.long(), (1, 0))
    return lambda: module(x, input_scale=x_scale, expert_layout=layout, **options)


def tiles(c: Tiles) -> Call:
    """BF16 activations, dequantised beforehand."""
    w = Weights("nvfp4", *(tensor[: c.used] for tensor in c.w.tensors))
    return _grouped(w, c.x.expert(0).to(BF16), None, c.ids.bincount().cumsum(0) * c.tile_rows)


def gemm(c: Gemm) -> Call | None:
    if c.variant not in ("fp8", "fp8-row"):
        return None
    return _grouped(c.w, c.a, c.a_scale.view(len(c.a), -1), c.offs)


def _experts(o: Operands, by_row: bool = False) -> Run | None:
    """The indexed GEMMs, between vLLM's alignment and summing kernels."""
    if o.format in DENSE or not provider("vllm"):
        return None
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    (up, down), rows = _modules(o, by_row), len(o.x) * o.top_k * o.local_experts // o.all_experts
    (up_options, up_tile), (down_options, down_tile) = (
        _options(module, "indexed", max(rows, 1)) for module in (up, down)
    )

    def align(ids: Tensor, tile: int) -> dict[str, Tensor]:
        tables = moe_align_block_size(
            ids, tile, o.all_experts, o.expert_map, ignore_invalid_experts=True
        )
        return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))

    def run(share: Tensor, ids: Tensor) -> Tensor:
        aligned = {tile: align(ids, tile) for tile in {up_tile, down_tile}}
        h = up(o.x, top_k=o.top_k, **aligned[up_tile], **up_options)
        y = down(**_swiglu(down, h), **aligned[down_tile], **down_options)
        return moe_fused_mul_sum(y.view(*ids.shape, -1), share, None, ids, o.expert_map)

    return run


def layer(c: Forward) -> Call | Forms | None:
    if not c.format.endswith("-a8"):
        return as_layer(_experts, c)
    return {
        "scales by group": as_padded_layer(_experts, c, 128, 128),
        "scales by row": as_layer(partial(_experts, by_row=True), c),
    }


def rank(c: Rank) -> Call | None:
    return as_rank(_experts, c)


def _shared_alone(c: Block) -> Call:
    up, down = (_repacked(w, c.fp8, dense=True) for w in c.shared)
    up_options, down_options = (_options(module, "dense", len(c.x))[0] for module in (up, down))
    return lambda: down(**_swiglu(down, up(c.x, **up_options)), **down_options)


def block(c: Block) -> Forms:
    if not provider("vllm"):
        return {}
    from .shared_expert import both_ways

    return both_ways(_experts, _shared_alone, c)


def masked(c: Masked) -> Call | None:
    """The input's scales are transposed beforehand."""
    if c.format != "fp8":
        return None
    (up, down), rows = _modules(operands_of(c)), c.model.experts * c.mean_rows
    up_options, down_options = (_options(m, "grouped_masked", rows)[0] for m in (up, down))
    x, scale = c.x.flatten(0, 1), c.x_scale.contiguous().flatten(0, 1)

    def call() -> Tensor:
        h = up(x, input_scale=scale, expert_layout=c.counts, **up_options)
        gated = _swiglu(down, h, layout="grouped_mask", expert_tokens=c.counts)
        return down(**gated, expert_layout=c.counts, **down_options).view(c.x.shape)

    return call
