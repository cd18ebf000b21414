"""The layer as large deployments call it: with a shared expert, skewed, or as one rank of many."""

from typing import Any

import torch
from torch import Tensor

from ..formulas import expert_loop, skewed_choice, uneven_choice
from ..shapes import GATED_SHARED_EXPERT, Model
from ..weights import BF16, popularity, random_fp8, random_weights, spread
from .base import sample
from .layers import Forward, WithExperts

RANKS = 8
MASKED_ROOM = 4096  # 32 ranks send up to 128 tokens each


class Block(Forward):
    """With a shared expert of the routed ones' width and format."""

    def __init__(self, model: Model, format: str, tokens: int) -> None:
        super().__init__(model, format, tokens)
        torch.manual_seed(0)
        self.shared = [random_weights(self.w13.format, 1, m.n, m.k) for m in model.matrices]
        x, self.gate = self.x[self.rows].float(), None
        share = torch.ones(len(x), 1)
        if model.name in GATED_SHARED_EXPERT:
            self.gate = torch.randn(model.hidden, dtype=self.x.dtype) * model.hidden**-0.5
            share = (x @ self.gate.float()).sigmoid()[:, None]
        self.expected += self.layer.expert(0, x, share, *(w.expert(0) for w in self.shared))
        self.flops += self.flops // model.top_k
        self.bytes += sum(w.bytes(1) for w in self.shared)


class Skew(Forward):
    def tokens(self, count: int) -> Tensor:
        return self.routing.tokens(count, skewed_choice)


class Rank(WithExperts):
    """The model's experts are one rank's, which gets every token, with global ids."""

    def __init__(self, model: Model, format: str, tokens: int) -> None:
        super().__init__(model, format)
        torch.manual_seed(tokens)
        everyone, first = RANKS * model.experts, RANKS // 2 * model.experts
        self.expert_map = torch.full((everyone,), -1, dtype=torch.int32)
        self.expert_map[first : first + model.experts] = torch.arange(model.experts)
        self.ids = uneven_choice(tokens, everyone, model.top_k).int()
        self.ids[0, 0] = first  # so that it has some work
        self.x = torch.randn(tokens, model.hidden, dtype=self.layer.router.weight.dtype)
        self.share, self.rows = torch.randn(tokens, model.top_k).softmax(-1), sample(tokens)
        local = self.expert_map[self.ids]

        def expert(e: int, rows: Tensor, share: Tensor) -> Tensor:
            return self.layer.exact_expert(e, rows, share) if e >= 0 else torch.zeros_like(rows)

        x, share = self.x[self.rows].float(), self.share[self.rows]
        self.expected = expert_loop(x, share, local[self.rows], expert)
        visitors = int((local >= 0).any(1).sum())
        self.count_work(local[local >= 0], (visitors + tokens) * self.x[0].nbytes)


class Masked(WithExperts):
    """FP8 rows in DeepEP's low-latency layout. The unused ones have NaN for their scales."""

    def __init__(self, model: Model, format: str, mean_rows: int) -> None:
        super().__init__(model, format)
        torch.manual_seed(mean_rows)
        self.mean_rows = mean_rows
        experts, hidden, total = model.experts, model.hidden, model.experts * mean_rows
        ids = popularity(experts).multinomial(total, True).sort().values
        self.counts = torch.bincount(ids, minlength=experts).int()
        room, blocks = max(MASKED_ROOM, int(self.counts.max())), -(-hidden // 128)
        self.live = torch.arange(room) < self.counts[:, None]
        self.x, scale = random_fp8(experts, room, hidden), (torch.rand(total, blocks) + 0.5) / 64
        self.x_scale = torch.full((experts, blocks, room), torch.nan).mT  # as DeepEP lays them out
        self.x_scale[self.live] = scale
        self.out, self.rows = torch.empty(self.x.shape, dtype=BF16), sample(total)

        codes = self.x.view(torch.uint8)[self.live][self.rows].view(self.x.dtype)
        x = codes.float() * spread(scale[self.rows], 128, hidden)
        ones = torch.ones(len(x), 1)
        self.expected = expert_loop(x, ones, ids[self.rows, None], self.layer.exact_expert)
        self.count_work(ids, total * (3 * hidden + 4 * blocks))

    def compared(self, result: Any) -> Tensor:
        return super().compared(result[self.live])
