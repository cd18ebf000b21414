"""A loop over 16-bit experts. It waits for the device, so no graph can hold it."""

import torch.nn.functional as F
from torch import Tensor

from ..cases.base import Call
from ..cases.layers import Forward
from ..cases.training import Eager
from ..formulas import expert_loop
from ..weights import DENSE
from .with_torch import routed

CLOCK = "eager"


def layer(c: Forward) -> Call | None:
    def call() -> Tensor:
        # Under autograd, indexing would give each expert a gradient as large as all the weights.
        w13, w2 = (w.data.unbind() if w.data.requires_grad else w.data for w in (c.w13, c.w2))
        share, ids = routed(c)
        return expert_loop(
            c.x, share.to(c.x.dtype), ids, lambda e, x, s: c.layer.expert(e, x, s, w13[e], w2[e])
        )

    return call if c.format in DENSE else None


train = layer


def eager(c: Eager) -> Call | None:
    def expert(e: int, rows: Tensor, share: Tensor) -> Tensor:
        module = c.experts[e]
        return module.w2(F.silu(module.w1(rows)) * module.w3(rows)) * share

    def call() -> Tensor:
        share, ids = routed(c)
        return expert_loop(c.x, share.to(c.x.dtype), ids, expert)

    return call if c.separate else layer(c)
