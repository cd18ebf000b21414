"""The package `triton_kernels`, which vLLM bundles and runs gpt-oss with on Hopper."""

from typing import Any

import torch.nn.functional as F
import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]
import triton.language as tl  # type: ignore[import-untyped, import-not-found, unused-ignore]
from torch import Tensor

from ..cases.base import Call
from ..cases.layers import Forward
from . import provider
from .glue import operands_of, softmax_route


# Triton evaluates annotations as part of the kernel, so this one has none for mypy.
@triton.jit
def _swiglu(pairs):  # type: ignore[no-untyped-def]
    gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    return gate / (1 + tl.exp(-gate)) * up


def _repacked(data: Tensor, scale: Tensor | None = None) -> tuple[Any, Any]:
    """A weight, and its `precision_config`."""
    if scale is None:
        return data.mT, None
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    data, flex, scale = _swizzle_mxfp4(data, scale)
    return data, PrecisionConfig(weight_scale=scale, flex_ctx=FlexCtx(rhs_data=flex))


def _router(c: Forward) -> Call:
    """The package's own routing needs a top-k that is a power of two. vLLM's serves the others."""
    from triton_kernels.routing import routing
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as engine

    if c.model.top_k.bit_count() == 1:
        return lambda: routing(F.linear(c.x, c.router), c.model.top_k)
    route = softmax_route(c.x, c.router, c.model.top_k)
    return lambda: engine.make_routing_data(*reversed(route()), c.model.experts)


def layer(c: Forward) -> Call | None:
    served = c.format == "mxfp4" or (c.format == "bf16" and len(c.x) >= 512)
    if not c.model.plain or not served or not provider("vllm"):
        return None
    from vllm.utils.import_utils import import_triton_kernels

    import_triton_kernels()
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs

    def repack() -> list[tuple[Any, Any]]:
        paired = (t.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) for t in c.w13.tensors)
        return [_repacked(*paired), _repacked(*c.w2.tensors)]

    (w13, precision13), (w2, precision2) = operands_of(c).cached("triton_kernels", repack)
    route, swiglu = _router(c), FusedActivation(FnSpecs("plain_swiglu", _swiglu, ()), (), 2)

    def call() -> Tensor:
        slots, gather, scatter = route()
        h = matmul_ogs(
            c.x, w13, None, slots, gather_indx=gather, precision_config=precision13,
            fused_activation=swiglu,
        )  # fmt: skip
        return matmul_ogs(
            h, w2, None, slots, scatter_indx=scatter, precision_config=precision2,
            gammas=slots.gate_scal,
        )  # fmt: skip

    return call
