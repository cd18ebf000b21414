"""The NVFP4 tile GEMM on the CPU."""

import torch
from torch import Tensor

from .._weights.nvfp4 import dequantize_nvfp4
from .._weights.swizzle import expert_rows, swizzled_bytes, unswizzle


def grouped_nvfp4_gemm_bf16(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    tile_expert: Tensor,
    tile_rows: int,
    input_scale_stride: int,
    weight_stride: int | None,
    weight_scale_stride: int | None,
    out: Tensor,
    zero_skipped: bool = False,
) -> None:
    experts, n, k = weight.shape[0], weight.shape[1], 2 * weight.shape[2]
    codes = expert_rows(weight, experts, n * k // 2, weight_stride)
    scales = expert_rows(weight_scale, experts, swizzled_bytes(n, k), weight_scale_stride)
    x_codes = input.view(torch.uint8)
    x_scales = unswizzle(input_scale.view(torch.uint8).flatten(), len(input), k)
    row_expert = tile_expert.repeat_interleave(tile_rows)
    for expert in tile_expert.unique().tolist():
        rows = row_expert == expert
        if 0 <= expert < experts:
            x = dequantize_nvfp4(x_codes[rows], x_scales[rows])
            w = dequantize_nvfp4(codes[expert].view(n, k // 2), unswizzle(scales[expert], n, k))
            out[rows] = (x @ w.T * alpha[expert]).to(out.dtype)
        elif zero_skipped:
            out[rows] = 0
