"""SonicMoE's BF16 layer. It tunes itself for each shape, so it only runs large batches."""

import torch

from ..cases.base import Call
from ..cases.layers import Forward


def train(c: Forward, inference: bool = False) -> Call | None:
    if not c.model.plain or c.format != "bf16":
        return None
    from sonicmoe import moe_TC_softmax_topk_layer

    return lambda: moe_TC_softmax_topk_layer(
        c.x, c.router, c.w13.data.permute(1, 2, 0), None, c.w2.data.permute(1, 2, 0), None,
        c.model.top_k, torch.cuda.current_stream().cuda_stream, "swiglu", inference,
        concat_layout=True,
    )[0]  # fmt: skip


def layer(c: Forward) -> Call | None:
    return train(c, inference=True) if len(c.x) >= 8192 else None
