"""Which layout each of SGLang's quantisation methods gives to a layer's parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from torch import Tensor, nn

from ..._weights import Weight
from ..._weights.fp8 import FP8_BLOCK
from ..._weights.mxfp4 import MX_BLOCK
from .._serving import int4
from .._serving.eligibility import Unsupported, require
from .._serving.int4 import Int4Layout
from .._serving.layouts import PROJECTIONS, Fp8Layout, Layout, Mxfp4Layout, Nvfp4Layout

_ONLINE = "the weights are quantised as they load"
_COMPRESSED_NVFP4 = Nvfp4Layout("weight_packed", global_scale="weight_global_scale")
_GPT_OSS_MXFP4 = Mxfp4Layout()


@dataclass(frozen=True)
class _TransposedLayout(Layout):
    """16-bit weights [E, K, N], as the backend triton_kernel holds them."""

    def read(self, layer: nn.Module, projection: str) -> Weight:
        return getattr(layer, f"{projection}_{self.data}").data.mT


def layout_of(layer: FusedMoE) -> Layout:
    """Changes nothing, and may raise `Unsupported`."""
    method = layer.quant_method
    if _stock_name(method) == "CompressedTensorsFusedMoEMethod":
        method = layer.scheme
    match _stock_name(method):
        case "UnquantizedFusedMoEMethod":
            return _TransposedLayout() if getattr(method, "use_triton_kernels", False) else Layout()
        case "Fp8MoEMethod":
            require(not method.is_fp4_expert, "the weights are FP4 in an FP8 checkpoint")
            return _fp8(method)
        case "ModelOptFp8MoEMethod":
            return _modelopt_fp8(method)
        case "CompressedTensorsW8A8Fp8MoE":
            return _compressed_fp8(method)
        case "ModelOptNvFp4FusedMoEMethod":
            return _modelopt_nvfp4(method)
        case "CompressedTensorsW4A16Nvfp4MoE":
            return _COMPRESSED_NVFP4
        case "Mxfp4MoEMethod":
            return _GPT_OSS_MXFP4
        case "CompressedTensorsW4A16Mxfp4MoE":
            return Mxfp4Layout("weight_packed")
        case "CompressedTensorsWNA16MoE" | "CompressedTensorsWNA16TritonMoE":
            require(method.sym, "SGLang reads zero points in a layout of its own")
            return int4.compressed_layout(method.num_bits, method.group_size, True, method.actorder)
        case "CompressedTensorsW4AFP8MoE":
            actorder = getattr(method.weight_quant, "actorder", None)
            return int4.compressed_layout(method.num_bits, method.group_size, True, actorder)
        case "GPTQMarlinMoEMethod":
            return int4.gptq_layout(method.quant_config)
        case "AWQMoEMethod":
            return int4.awq_layout(method.quant_config)
        case "MoeWNA16Method":
            return int4.wna16_layout(method.quant_config)
    raise Unsupported(f"the method {type(method).__name__} is unknown")


def linear_layout_of(linear: Any) -> Layout:
    """`layout_of`, for a linear layer."""
    method = linear.quant_method
    if _stock_name(method) == "CompressedTensorsLinearMethod":
        method = linear.scheme
    match _stock_name(method):
        case "UnquantizedLinearMethod":
            return Layout()
        case "Fp8LinearMethod":
            return _fp8(method)
        case "ModelOptFp8LinearMethod":
            return _modelopt_fp8(method)
        case "CompressedTensorsW8A8Fp8":
            return _compressed_fp8(method)
        case "ModelOptFp4LinearMethod" | "ModelOptNvFp4A16LinearMethod":
            require(not hasattr(linear, "pre_quant_scale"), "AWQ scales the input")
            return _modelopt_nvfp4(method)
        case "CompressedTensorsW4A16Fp4":
            return _COMPRESSED_NVFP4
        case "CompressedTensorsWNA16":
            return int4.compressed_linear_layout(method)
        case "GPTQMarlinLinearMethod":
            return int4.gptq_layout(method.quant_config)
        case "AWQLinearMethod":
            return int4.awq_layout(method.quant_config)
    raise Unsupported(f"the method {type(method).__name__} is unknown")


def require_sizes(layout: Layout, layer: FusedMoE, width: int) -> None:
    layout.require_fast(layer.hidden_size, width)
    if isinstance(layout, Fp8Layout) and layout.granularity == "block":
        require(width % FP8_BLOCK == 0, f"an expert's width, {width}, splits FP8's blocks")


def require_readable(layer: FusedMoE, layout: Layout, interleaved: bool) -> None:
    """The parameters must have the sizes and the order of rows that our fast kernels take."""
    width, gated = _width(layer, layout), layer.moe_runner_config.is_gated
    require_sizes(layout, layer, width)
    up_first = getattr(layer.quant_method, "load_up_proj_weight_first", False)
    require(not up_first, "up's rows come before gate's")
    if layout is _GPT_OSS_MXFP4:
        require(gated, "MXFP4 has no gate")
        return
    if not isinstance(layout, Int4Layout):  # whose parameters we make
        rows = layout.read(layer, "w13").shape[1]
        require(rows == (1 + gated) * width, f"w13 has {rows} rows for a width of {width}")
    # Other quantised weights have scales by halves of w13, or no loader that interleaves them.
    is_16_bit = type(layout) in (Layout, _TransposedLayout)
    require(is_16_bit or not interleaved, "quantised rows of gate and up are interleaved")


def is_repacked_by_stock(layout: Layout) -> bool:
    """SGLang reorders 4-bit codes, and merges gate's and up's scales of a whole tensor."""
    if isinstance(layout, Fp8Layout):
        return layout.granularity == "tensor"
    return isinstance(layout, Nvfp4Layout | Mxfp4Layout | Int4Layout)


def adapt_parameters(layer: FusedMoE, layout: Layout) -> None:
    """Before the first load, so that every load leaves just what `layout` reads."""
    width, hidden = _width(layer, layout), layer.hidden_size
    if isinstance(layout, Int4Layout):
        experts, gated = layer.num_local_experts, layer.moe_runner_config.is_gated
        layout.adapt_experts(layer, experts, width, gated, _load_int4)
        vars(layer).pop("_original_shapes", None)  # which a reload would restore
    for projection, (n, k) in zip(PROJECTIONS, ((2 * width, hidden), (hidden, width)), strict=True):
        if layout is _GPT_OSS_MXFP4:  # padded for the stock kernel
            shapes = {"": (n, k // 2), "_scale": (n, k // MX_BLOCK), "_bias": (n,)}
            for suffix, shape in shapes.items():
                parameter = getattr(layer, f"{projection}_weight{suffix}")
                parameter.data = parameter.data[(slice(None), *map(slice, shape))].contiguous()
        elif layout is _COMPRESSED_NVFP4:
            parameter = getattr(layer, f"{projection}_weight_global_scale")
            parameter.weight_loader = partial(_load_reciprocal, parameter.weight_loader)
        elif isinstance(layout, Nvfp4Layout):  # a second copy of the scales, for Blackwell
            setattr(layer, f"{projection}_blockscale_swizzled", None)


def adapt_linear(linear: Any, layout: Layout) -> None:
    """Likewise. SGLang would repack or transpose all but 16-bit weights and FP8's blocks."""
    by_blocks = isinstance(layout, Fp8Layout) and layout.granularity == "block"
    linear.keeps_checkpoint_layout = type(layout) is not Layout and not by_blocks
    if isinstance(layout, Int4Layout):
        aliased = hasattr(linear, "weight")  # DeepSeek's MLP gives the codes this name too
        if aliased:
            del linear.weight
        layout.adapt_linear(linear)
        if aliased:
            linear.weight = getattr(linear, layout.data)
    elif layout is _COMPRESSED_NVFP4:
        parameter = linear.weight_global_scale
        parameter._weight_loader = partial(_load_reciprocal, parameter.weight_loader)


def _width(layer: FusedMoE, layout: Layout) -> int:
    """This rank's intermediate size. The loader of gpt-oss deals whole blocks to the ranks."""
    width = layer.intermediate_size_per_partition
    return width + -width % MX_BLOCK if layout is _GPT_OSS_MXFP4 else width


def _load_reciprocal(
    stock: Callable[..., None], param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any
) -> None:
    """The checkpoint's scale divides. Some updates of weights run nothing but this loader."""
    stock(param, 1 / loaded_weight.float(), *args, **kwargs)


def _load_int4(layer: FusedMoE, param: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> None:
    """For these schemes the loader transposes what it is given."""
    transposes = type(getattr(layer, "scheme", None)).__name__.startswith("CompressedTensorsWNA16")
    layer.weight_loader(param, values.mT if transposes else values, *args, **kwargs)


def _stock_name(method: object) -> str | None:
    stock = type(method)
    return (
        stock.__name__ if stock.__module__.startswith("sglang.srt.layers.quantization.") else None
    )


def _fp8(method: Any) -> Layout:
    require(method.quant_config.is_checkpoint_fp8_serialized, _ONLINE)
    require(not method.use_mxfp8, "the weights are MXFP8")
    return _by_blocks(method, "weight_scale_inv") if method.block_quant else Fp8Layout()


def _modelopt_fp8(method: Any) -> Layout:
    require(method.quant_config.is_checkpoint_fp8_serialized, _ONLINE)
    return Fp8Layout()


def _compressed_fp8(scheme: Any) -> Layout:
    if scheme.weight_block_size is not None:
        return _by_blocks(scheme, "weight_scale")
    by_channel = scheme.weight_quant.strategy == "channel"
    return Fp8Layout(granularity="channel" if by_channel else "tensor")


def _modelopt_nvfp4(method: Any) -> Layout:
    config = method.quant_config
    require(config.is_checkpoint_nvfp4_serialized, _ONLINE)
    require(config.group_size == 16, f"NVFP4 has groups of {config.group_size}")
    return Nvfp4Layout()


def _by_blocks(method: Any, scale: str) -> Layout:
    for block in (method.weight_block_size, getattr(method, "w2_weight_block_size", None)):
        require(block is None or list(block) == [FP8_BLOCK] * 2, f"FP8 has blocks of {block}")
    return Fp8Layout(scale=scale, granularity="block")
