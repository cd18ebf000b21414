"""Each raw op with its wrapper, on the shapes of real models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor

_OPTIONS = 0, inf, 1.0, 0.0, None, None, False, False, None, False  # the layer's defaults
_NO_SHARED, _NO_LORA = (*(None,) * 7, False), (*(None,) * 4, 1.0)  # with batch_invariant


@dataclass
class Pair:
    """Two calls that do the same work, each into its own tensors."""

    name: str
    raw: Callable[[], object]
    wrapper: Callable[[], object]
    raw_out: tuple[Tensor, ...]
    wrapper_out: tuple[Tensor, ...]


def bytes_of(tensors: tuple[Tensor, ...]) -> bytes:
    return b"".join(tensor.view(torch.uint8).cpu().numpy().tobytes() for tensor in tensors)


def _outputs(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor]:
    """They differ, so that calls which write nothing cannot agree."""
    zeros = torch.zeros(shape, dtype=dtype, device=device)
    return zeros, zeros + 1


def _tiles(gmg: Any, n: int, k: int, device: str) -> Pair:
    tiles, experts = (16, 256) if device == "cuda" else (2, 3)

    def random_bytes(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=device)

    x, w = random_bytes(0, 256, tiles * 64, k // 2), random_bytes(0, 256, experts, n, k // 2)
    x_scale = gmg.swizzle_scales(random_bytes(32, 80, tiles * 64, k // 16))
    w_scale = gmg.swizzle_scales(random_bytes(32, 80, experts, n, k // 16))
    alpha = torch.rand(experts, device=device) + 0.5
    ids = torch.randperm(experts, device=device)[:tiles].int()
    w_stride, scale_stride = w.stride(0), w_scale.stride(0)
    first, second = _outputs((tiles * 64, n), torch.bfloat16, device)
    op, function = gmg.ops.grouped_nvfp4_gemm_bf16_out, gmg.grouped_nvfp4_gemm_bf16
    return Pair(
        f"grouped_nvfp4_gemm_bf16 N={n} K={k}",
        lambda: op(x, w, x_scale, w_scale, alpha, ids, 64, 0, w_stride, scale_stride, first),
        lambda: function(
            x, w, x_scale, w_scale, alpha, ids, tile_rows=64,
            weight_stride=w_stride, weight_scale_stride=scale_stride, out=second,
        ),
        (first,),
        (second,),
    )  # fmt: skip


def normal(rows: int, k: int, device: str, deviation: float = 1.0) -> Tensor:
    return (torch.randn(rows, k, device=device) * deviation).bfloat16()


def _router_gemm(gmg: Any, tokens: int, device: str) -> Pair:
    x, w = normal(tokens, 7168, device), normal(256, 7168, device)
    first, second = _outputs((tokens, 256), torch.bfloat16, device)
    op, function = gmg.ops.dsv3_router_gemm_out, gmg.dsv3_router_gemm
    return Pair(
        f"dsv3_router_gemm T={tokens} K=7168",
        lambda: op(x, w, first),
        lambda: function(x, w, out=second),
        (first,),
        (second,),
    )


def _routing(gmg: Any, device: str) -> Iterator[Pair]:
    """DeepSeek-V3's, for one token."""
    x, w = normal(1, 7168, device), normal(256, 7168, device, 7168**-0.5)
    logits, bias = torch.randn(1, 256, device=device), torch.randn(256, device=device) / 10
    routing = gmg.Routing(8, "sigmoid", scale=2.5, num_groups=8, top_groups=4, selection_bias=bias)

    def choices() -> Iterator[tuple[Tensor, ...]]:
        both = (_outputs((1, 8), dtype, device) for dtype in (torch.float32, torch.int32))
        return zip(*both, strict=True)

    raw_selected, selected = choices()
    select_arguments = logits, *routing.raw_arguments, *raw_selected
    select_op, select = gmg.ops.select_experts_out, gmg.select_experts
    yield Pair(
        "select_experts T=1 E=256",
        lambda: select_op(*select_arguments),
        lambda: select(logits, routing, out=selected),
        raw_selected,
        selected,
    )

    raw_routed, routed = choices()
    raw_logits, logits_out = _outputs((1, 256), torch.float32, device)
    route_arguments = x, w, *routing.raw_arguments, raw_logits, *raw_routed
    route_op, route = gmg.ops.route_out, gmg.route
    yield Pair(
        "route T=1 K=7168 E=256",
        lambda: route_op(*route_arguments),
        lambda: route(x, w, routing, out=routed, logits_out=logits_out),
        (raw_logits, *raw_routed),
        (logits_out, *routed),
    )


def nvfp4_weight(gmg: Any, experts: int, n: int, k: int, device: str) -> Any:
    return gmg.Nvfp4Weight.from_checkpoint(
        torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, device=device),
        torch.randint(48, 64, (experts, n, k // 16), dtype=torch.uint8, device=device),
        torch.full((experts,), k**-0.5 / 3, device=device),
    )


def _int4_weight(gmg: Any, experts: int, n: int, k: int, device: str) -> Any:
    data = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, device=device)
    scale = (torch.rand(experts, n, k // 32, device=device) + 0.5) * k**-0.5 / 5
    return gmg.Int4Weight.from_checkpoint(data.view(torch.int32), scale.bfloat16())


def _group_gemm(gmg: Any, format: str, weight: Any, device: str) -> Pair:
    experts, n, k = weight.shape
    x = normal(8, k, device)
    counts = (torch.randperm(experts, device=device) < len(x)).int()
    first, second = _outputs((len(x), n), torch.bfloat16, device)
    arguments = x, *weight.raw_arguments, counts, first
    op, function = gmg.ops.moe_group_gemm_out, gmg.moe_group_gemm
    return Pair(
        f"moe_group_gemm {format} M=8 N={n} K={k}",
        lambda: op(*arguments),
        lambda: function(x, weight, counts, out=second),
        (first,),
        (second,),
    )


def _grouped(gmg: Any, device: str) -> Iterator[Pair]:
    """So small that the host sets the pace, which is where a wrapper's cost shows."""
    groups, m, n, k = 4, 64, 256, 256
    a, w = normal(m, k, device), normal(groups * n, k, device).view(groups, n, k)
    b, offs = w.mT, torch.tensor([9, 9, 40, m], dtype=torch.int32, device=device)
    raw_plain, plain = _outputs((m, n), torch.bfloat16, device)
    plain_op, grouped_mm = gmg.ops.grouped_mm_out, gmg.grouped_mm
    yield Pair(
        f"grouped_mm M={m} N={n} K={k}",
        lambda: plain_op(a, b, offs, None, raw_plain),
        lambda: grouped_mm(a, b, offs, out=plain),
        (raw_plain,),
        (plain,),
    )

    # The outputs start 1 apart. The first sums are so large that rounding loses that difference,
    # and from then on the two agree whenever they have run equally often.
    large, positive = (a.abs() + 1) * 2.0**24, (w.abs() + 1).mT
    raw_total, total = _outputs((m, n), torch.float32, device)
    yield Pair(
        f"grouped_mm accumulate M={m} N={n} K={k}",
        lambda: plain_op(large, positive, offs, None, raw_total, True),
        lambda: grouped_mm(large, positive, offs, out=total, accumulate=True),
        (raw_total,),
        (total,),
    )

    (a8, scale_a), (w8, scale_b) = gmg.quantize_fp8(a), gmg.quantize_fp8(w)
    b8, (raw_scaled, scaled) = w8.mT, _outputs((m, n), torch.bfloat16, device)
    scaled_op, scaled_grouped_mm = gmg.ops.scaled_grouped_mm_out, gmg.scaled_grouped_mm
    yield Pair(
        f"scaled_grouped_mm M={m} N={n} K={k}",
        lambda: scaled_op(a8, b8, scale_a, scale_b, offs, None, False, raw_scaled),
        lambda: scaled_grouped_mm(a8, b8, scale_a, scale_b, offs, out=scaled),
        (raw_scaled,),
        (scaled,),
    )

    raw_data, raw_scales = gmg.quantize_fp8(a + 1, 128)
    quantized = gmg.quantize_fp8(a - 1, 128)
    quantize_op, quantize_fp8 = gmg.ops.quantize_fp8_out, gmg.quantize_fp8
    yield Pair(
        f"quantize_fp8 M={m} K={k} block=128",
        lambda: quantize_op(a, 128, raw_data, raw_scales),
        lambda: quantize_fp8(a, 128, out=quantized),
        (raw_data, raw_scales),
        quantized,
    )


def _layer(gmg: Any, format: str, w13: Any, w2: Any, tokens: int, device: str) -> Iterator[Pair]:
    experts, h, i = w2.shape
    x, router = normal(tokens, h, device), normal(experts, h, device, h**-0.5)
    routing = gmg.Routing(8)
    weights, ids = gmg.route(x, router, routing)
    size = gmg.ops.moe_workspace_bytes(tokens, 8, h, i, experts)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    both = *w13.raw_arguments, *w2.raw_arguments
    options = *_OPTIONS, workspace

    raw_summed, summed = _outputs((tokens, h), torch.bfloat16, device)
    experts_arguments = x, *both, weights, ids, *options, raw_summed
    experts_op, fused_experts = gmg.ops.fused_experts_out, gmg.fused_experts
    yield Pair(
        f"fused_experts {format} T={tokens} H={h} I={i}",
        lambda: experts_op(*experts_arguments),
        lambda: fused_experts(x, w13, w2, weights, ids, out=summed, workspace=workspace),
        (raw_summed,),
        (summed,),
    )

    raw_whole, whole = _outputs((tokens, h), torch.bfloat16, device)
    moe_arguments = x, router, *both, *routing.raw_arguments, *options, raw_whole
    moe_op, fused_moe = gmg.ops.fused_moe_out, gmg.fused_moe
    yield Pair(
        f"fused_moe {format} T={tokens} H={h} I={i}",
        lambda: moe_op(*moe_arguments),
        lambda: fused_moe(x, router, w13, w2, routing, out=whole, workspace=workspace),
        (raw_whole,),
        (whole,),
    )


def _block(gmg: Any, w13: Any, w2: Any, device: str) -> Iterator[Pair]:
    """One token, with a gated shared expert and in FP8."""
    experts, h, i = w2.shape
    x, router = normal(1, h, device), normal(experts, h, device, h**-0.5)
    own = nvfp4_weight(gmg, 1, 2 * i, h, device), nvfp4_weight(gmg, 1, h, i, device)
    shared, routing = gmg.SharedExpert(*own, normal(1, h, device, h**-0.5)[0]), gmg.Routing(8)
    size = gmg.ops.moe_workspace_bytes(1, 8, h, i, experts, i)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    both, options = (*w13.raw_arguments, *w2.raw_arguments), (*_OPTIONS, workspace)

    raw_whole, whole = _outputs((1, h), torch.bfloat16, device)
    moe_arguments = x, router, *both, *routing.raw_arguments, *options, raw_whole
    moe_arguments += shared.raw_arguments
    moe_op, fused_moe = gmg.ops.fused_moe_out, gmg.fused_moe
    yield Pair(
        f"fused_moe NVFP4 T=1 H={h} I=S={i}",
        lambda: moe_op(*moe_arguments),
        lambda: fused_moe(
            x, router, w13, w2, routing, shared=shared, out=whole, workspace=workspace
        ),
        (raw_whole,),
        (whole,),
    )

    (x8, scale), (weights, ids) = gmg.quantize_fp8(x, 128), gmg.route(x, router, routing)
    raw_summed, summed = _outputs((1, h), torch.bfloat16, device)
    experts_arguments = x8, *both, weights, ids, *options, raw_summed, *_NO_SHARED, *_NO_LORA, scale
    experts_op, fused_experts = gmg.ops.fused_experts_out, gmg.fused_experts
    yield Pair(
        f"fused_experts FP8 by NVFP4 T=1 H={h} I={i}",
        lambda: experts_op(*experts_arguments),
        lambda: fused_experts(
            x8, w13, w2, weights, ids, hidden_scale=scale, out=summed, workspace=workspace
        ),
        (raw_summed,),
        (summed,),
    )


def _adapted(gmg: Any, w13: Any, w2: Any, device: str) -> Iterator[Pair]:
    """One token, with adapters that the wrapper need neither round nor pad."""
    (experts, h, i), rank = w2.shape, 16
    x, router = normal(1, h, device), normal(experts, h, device, h**-0.5)
    shapes = (rank, h), (2 * i, rank), (rank, i), (h, rank)
    matrices = [normal(experts * n, k, device, k**-0.5).view(experts, n, k) for n, k in shapes]
    lora, routing = gmg.LoRA(*matrices, 0.5), gmg.Routing(8)
    weights, ids = gmg.route(x, router, routing)
    size = gmg.ops.moe_workspace_bytes(1, 8, h, i, experts, lora_rank=rank)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    both, options = (*w13.raw_arguments, *w2.raw_arguments), (*_OPTIONS, workspace)
    block = *_NO_SHARED, *lora.raw_arguments

    raw_summed, summed = _outputs((1, h), torch.bfloat16, device)
    experts_arguments = x, *both, weights, ids, *options, raw_summed, *block
    experts_op, fused_experts = gmg.ops.fused_experts_out, gmg.fused_experts
    yield Pair(
        f"fused_experts NVFP4 lora T=1 H={h} I={i} r={rank}",
        lambda: experts_op(*experts_arguments),
        lambda: fused_experts(x, w13, w2, weights, ids, lora=lora, out=summed, workspace=workspace),
        (raw_summed,),
        (summed,),
    )

    raw_whole, whole = _outputs((1, h), torch.bfloat16, device)
    moe_arguments = x, router, *both, *routing.raw_arguments, *options, raw_whole, *block
    moe_op, fused_moe = gmg.ops.fused_moe_out, gmg.fused_moe
    yield Pair(
        f"fused_moe NVFP4 lora T=1 H={h} I={i} r={rank}",
        lambda: moe_op(*moe_arguments),
        lambda: fused_moe(x, router, w13, w2, routing, lora=lora, out=whole, workspace=workspace),
        (raw_whole,),
        (whole,),
    )


def _masked(gmg: Any, h: int, i: int, device: str) -> Pair:
    """One rank's experts. Every row counts, since the others would stay as they are."""
    experts, rows = 8, 4
    w13, w2 = (nvfp4_weight(gmg, experts, n, k, device) for n, k in [(2 * i, h), (h, i)])
    x, scale = gmg.quantize_fp8(normal(experts * rows, h, device).view(experts, rows, h), 128)
    counts = torch.full((experts,), rows, dtype=torch.int32, device=device)
    size = gmg.ops.masked_workspace_bytes(experts, rows, h, i)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    first, second = _outputs(x.shape, torch.bfloat16, device)
    both = *w13.raw_arguments, *w2.raw_arguments
    arguments = x, *both, counts, *_OPTIONS, workspace, first, False, scale
    op, function = gmg.ops.masked_experts_out, gmg.masked_experts
    return Pair(
        f"masked_experts FP8 by NVFP4 H={h} I={i}",
        lambda: op(*arguments),
        lambda: function(x, w13, w2, counts, hidden_scale=scale, out=second, workspace=workspace),
        (first,),
        (second,),
    )


def pairs(gmg: Any, device: str) -> Iterator[Pair]:
    """The same inputs in every process. On the CPU the cases have smaller sizes."""
    torch.manual_seed(0)
    yield _tiles(gmg, 1024, 2048, device)
    yield _tiles(gmg, 2048, 512, device)
    yield _router_gemm(gmg, 1, device)
    yield _router_gemm(gmg, 16, device)
    yield from _routing(gmg, device)
    experts, h, i = (256, 2048, 512) if device == "cuda" else (12, 256, 64)  # Qwen3.5-35B-A3B
    w13, w2 = (
        nvfp4_weight(gmg, experts, 2 * i, h, device),
        nvfp4_weight(gmg, experts, h, i, device),
    )
    yield _group_gemm(gmg, "NVFP4", w13, device)
    for tokens in (1, 8):
        yield from _layer(gmg, "NVFP4", w13, w2, tokens, device)
    yield from _block(gmg, w13, w2, device)
    yield from _adapted(gmg, w13, w2, device)
    yield _masked(gmg, h, i, device)
    yield from _grouped(gmg, device)
    small = gmg.Fp8Weight.quantize(normal(16 * 256, 256, device).view(16, 256, 256))
    yield _group_gemm(gmg, "FP8", small, device)
    w13, w2 = (_int4_weight(gmg, experts, n, k, device) for n, k in [(2 * i, h), (h, i)])
    yield _group_gemm(gmg, "INT4", w13, device)
    yield from _layer(gmg, "INT4", w13, w2, 1, device)
