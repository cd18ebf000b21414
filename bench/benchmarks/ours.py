"""grouped_moe_gemm on each op, through its public API. An adapter returns the call to time."""

from functools import partial
from typing import Any

import grouped_moe_gemm as gmg

from .cases.base import Call
from .cases.layers import Forward, Routed, WithExperts
from .cases.products import Gemm, Hgemm, Quantize, RouterGemm, Tiles
from .cases.serving import Block, Masked, Rank
from .cases.training import Adapted, Eager
from .shapes import INT4_GROUPS
from .weights import Weights


def weight_of(w: Weights) -> Any:
    if w.format == "fp8":
        return gmg.Fp8Weight.from_checkpoint(w.data, w.scale, granularity="block")
    if w.format == "nvfp4":
        return gmg.Nvfp4Weight.from_checkpoint(w.data, w.scale, w.global_scale)
    if w.format == "mxfp4":
        return gmg.Mxfp4Weight.from_checkpoint(w.data, w.scale)
    if w.format in INT4_GROUPS:
        return gmg.Int4Weight.from_checkpoint(w.data, w.scale)
    return w.data


def _routing(c: Routed) -> gmg.Routing:
    model = c.model
    rule: Any = {"scale": model.scale, "num_groups": model.groups[0], "top_groups": model.groups[1]}
    return gmg.Routing(model.top_k, model.scoring, model.renormalize, **rule | c.routing.vectors)


def _precision(c: WithExperts) -> dict[str, Any]:
    """The peers' FP8 layers quantise their activations, so ours may too."""
    if c.format.endswith("-a8"):
        return {"quantize_activations": True}
    return {"quantize_activations": None} if c.format == "fp8" else {}


def _options(c: Forward) -> dict[str, Any]:
    options = _precision(c)
    if c.model.plain:
        return options
    return options | {
        "activation": gmg.SwiGLU(*c.model.swiglu) if c.model.swiglu else c.model.activation,
        "w13_bias": c.layer.biases[0],
        "w2_bias": c.layer.biases[1],
        "interleaved": c.model.interleaved,
        "apply_router_weight_on_input": c.model.weight_on_input,
    }


def layer(c: Forward, **more: Any) -> Call:
    weights = weight_of(c.w13), weight_of(c.w2)
    return partial(gmg.fused_moe, c.x, c.router, *weights, _routing(c), **_options(c) | more)


sweep = selection = host = train = layer


def block(c: Block) -> Call:
    w13, w2 = map(weight_of, c.shared)
    return layer(c, shared=gmg.SharedExpert(w13, w2, gate=c.gate))


def rank(c: Rank) -> Call:
    arguments = c.x, weight_of(c.w13), weight_of(c.w2), c.share, c.ids
    return partial(gmg.fused_experts, *arguments, expert_map=c.expert_map, **_precision(c))


def masked(c: Masked) -> Call:
    arguments = c.x, weight_of(c.w13), weight_of(c.w2), c.counts
    return partial(
        gmg.masked_experts, *arguments, hidden_scale=c.x_scale, out=c.out, **_precision(c)
    )


def train_fp8(c: Forward) -> Call:
    return layer(c, precision="fp8")


def lora(c: Adapted) -> Call:
    a13, b13, a2, b2 = c.adapters
    return layer(c, lora=gmg.LoRA(a13, b13, a2, b2))


def experts(c: Forward) -> Call:
    weights = weight_of(c.w13), weight_of(c.w2)
    return partial(gmg.fused_experts, c.x, *weights, c.share, c.ids.int(), **_options(c))


def eager(c: Eager) -> Call:
    if not c.separate:
        return layer(c)
    return lambda: gmg.compat.moe_ffn_forward_grouped(c.x, c.gate, c.experts, c.model.top_k)[0]


def route(c: Routed) -> Call:
    return partial(gmg.route, c.x, c.router, _routing(c))


def router(c: RouterGemm) -> Call:
    return partial(gmg.dsv3_router_gemm, c.x, c.w, out_dtype=c.out_dtype)


def hgemm(c: Hgemm) -> Call:
    return partial(gmg.compat.hgemm, c.a, c.b)


def gemm(c: Gemm) -> Call:
    if not c.fp8:
        return partial(gmg.grouped_mm, c.a, c.b, c.offs)
    scale, fast = c.w.scale.mT if c.variant == "fp8" else c.w.scale, c.variant == "fp8-row"
    return partial(gmg.scaled_grouped_mm, c.a, c.b, c.a_scale, scale, c.offs, use_fast_accum=fast)


def group_gemm(c: Gemm) -> Call:
    return partial(gmg.moe_group_gemm, c.a, weight_of(c.w), c.counts, quantize_activations=False)


def quantize(c: Quantize) -> Call:
    if c.format == "nvfp4":
        return partial(gmg.quantize_nvfp4, c.x)
    return partial(gmg.quantize_fp8, c.x, 128 if c.format == "fp8" else None)


def tiles(c: Tiles) -> Call:
    scales = gmg.swizzle_scales(c.x.scale[0]), gmg.swizzle_scales(c.w.scale)
    arguments = c.x.data[0], c.w.data, *scales, c.w.global_scale, c.ids
    return partial(gmg.grouped_nvfp4_gemm_bf16, *arguments, tile_rows=c.tile_rows)
