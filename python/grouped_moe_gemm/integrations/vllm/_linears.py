"""Keeps the weight of a linear layer in the checkpoint's layout, for us to read in place."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase

from ..._weights.fp8 import E4M3, FP8_BLOCK
from .._serving import int4
from .._serving.eligibility import SWITCH, Unsupported, require
from .._serving.layouts import LINEAR, Fp8Layout, Layout, Mxfp4Layout, Nvfp4Layout


def layout_of(linear: LinearBase) -> Layout:
    """It changes nothing, and may raise `Unsupported`."""
    method = linear.quant_method
    if _stock_name(method) == "CompressedTensorsLinearMethod":
        method = linear.scheme
    elif _stock_name(method) == "ModelOptLinearMethod" and _is_plain_modelopt(method):  # 0.36
        method = method.wkey
    match _stock_name(method):
        case "UnquantizedLinearMethod":
            return Layout()
        case "Fp8LinearMethod" if method.block_quant:
            return _fp8_blocks(linear, "weight_scale_inv")
        case "CompressedTensorsW8A8Fp8" if method.strategy == "block":
            return _fp8_blocks(linear, "weight_scale")
        case "CompressedTensorsW8A8Fp8" if method.strategy == "channel":
            return Fp8Layout(granularity="channel")
        case (
            "Fp8LinearMethod" | "CompressedTensorsW8A8Fp8" | "ModelOptFp8LinearMethod"
            | "KFp8StaticTensor"
        ) if linear.weight.dtype == E4M3:  # fmt: skip
            return Fp8Layout()
        case "ModelOptNvFp4LinearMethod" | "ModelOptNvFp4W4A16LinearMethod" | "KNvfp4Static":
            group = 2 * linear.weight.shape[1] // linear.weight_scale.shape[1]
            require(group == 16, f"NVFP4 has groups of {group}")
            return Nvfp4Layout()
        case "CompressedTensorsW4A4Fp4":
            return Nvfp4Layout("weight_packed", divisor="weight_global_scale")
        case "CompressedTensorsW4A4Mxfp4":
            return Mxfp4Layout("weight_packed")
        case "CompressedTensorsWNA16" | "CompressedTensorsW4A8Fp8":
            return int4.compressed_linear_layout(method)
        case "AutoGPTQLinearMethod":
            return int4.gptq_layout(method.quant_config)
        case "AutoAWQLinearMethod" | "AutoAWQMarlinLinearMethod":
            return int4.awq_layout(method.quant_config)
    raise Unsupported(f"the method {type(method).__module__}.{type(method).__name__} is unknown")


def _stock_name(method: Any) -> str | None:
    kind = type(method)
    return kind.__name__ if kind.__module__.startswith("vllm.model_executor.layers.") else None


def _is_plain_modelopt(method: Any) -> bool:
    """FP8 weights must be meant for FP8 activations, which the routed experts may choose."""
    weights_only = method.akey is None and _stock_name(method.wkey) != "KNvfp4Static"
    return _stock_name(method.fmt) in ("FormatScheme", "_DropInputScale") and not weights_only


def _fp8_blocks(linear: LinearBase, scale: str) -> Layout:
    block = list(linear.weight_block_size)
    require(block == [FP8_BLOCK, FP8_BLOCK], f"FP8 has blocks of {block}")
    require(
        all(width % FP8_BLOCK == 0 for width in linear.logical_widths[:-1]),
        "gate and up share a block of FP8",
    )
    if getattr(linear, scale).dtype == torch.float32:
        return Fp8Layout(scale=scale, granularity="block")
    # The parameter stays, because vLLM's loaders call the methods of its class.
    return Fp8Layout(scale="weight_scale_fp32", granularity="block", narrow_scale=scale)


class _KeptMethod(LinearMethodBase):
    """Takes the place of a method that would repack or requantise the weight after each load."""

    def __init__(self, stock: LinearMethodBase, layout: Layout) -> None:
        self.stock, self.layout = stock, layout

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        self.stock.create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        self.layout.prepare(layer, LINEAR)

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        raise RuntimeError(
            f"{layer.prefix} runs inside grouped_moe_gemm's MoE layer, and its weight is not in "
            f"the layout of vLLM's kernels. To call it by itself, set {SWITCH}=0"
        )


def keep_layout(linear: LinearBase, layout: Layout) -> None:
    if isinstance(layout, int4.Int4Layout):
        layout.adapt_linear(linear)
    if type(layout) is not Layout:  # vLLM leaves 16-bit weights as they are
        linear.quant_method = _KeptMethod(linear.quant_method, layout)
