"""The layer as large deployments call it: with a shared expert, skewed, or as one rank of many."""

from typing import Any

import torch
from torch import Tensor

from ..formulas import Layer, expert_loop
from ..shapes import GATED_SHARED_EXPERT, Model
from ..weights import BF16, popularity, random_fp8, random_weights, resident, spread
from .base import Case, sample
from .layers import FP8_LIMIT, Forward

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
    """top-k experts get 90% of the slots, and the others share the rest evenly."""

    def choose(self, count: int) -> Tensor:
        experts, top_k = self.model.experts, self.model.top_k
        score, busy = torch.rand(count, experts), torch.randperm(experts)[:top_k]
        score[:, busy] = torch.where(torch.rand(count, top_k) < 0.9, 2.0, -1.0)
        return score.topk(top_k).indices

    def tokens(self, count: int) -> Tensor:
        return self.routing.tokens(count, self.choose)


class OnRank(Case):
    """The model's experts are one rank's, and the caller has routed."""

    limit = peer_limit = 0.01

    def __init__(self, model: Model, format: str) -> None:
        self.model, self.format = model, format
        self.layer = resident(Layer, model, format.removesuffix("-a8"))
        self.w13, self.w2 = self.layer.w13, self.layer.w2
        if format == "fp8" or format.endswith("-a8"):
            self.fp8, self.limit, self.peer_limit = True, FP8_LIMIT, FP8_LIMIT

    def count_work(self, ids: Tensor, activation_bytes: int) -> None:
        """`ids` has the local expert of each slot that is here."""
        used = len(ids.unique())
        self.flops = 2 * len(ids) * sum(m.n * m.k for m in self.model.matrices)
        self.bytes = self.w13.bytes(used) + self.w2.bytes(used) + activation_bytes


class Rank(OnRank):
    """It gets every token, with global ids. The first slot is here, so that some work is."""

    def __init__(self, model: Model, format: str, tokens: int) -> None:
        super().__init__(model, format)
        torch.manual_seed(tokens)
        everyone, first = RANKS * model.experts, RANKS // 2 * model.experts
        self.expert_map = torch.full((everyone,), -1, dtype=torch.int32)
        self.expert_map[first : first + model.experts] = torch.arange(model.experts)
        self.ids = popularity(everyone).expand(tokens, -1).multinomial(model.top_k).int()
        self.ids[0, 0] = first
        self.x = torch.randn(tokens, model.hidden, dtype=self.layer.router.weight.dtype)
        self.share, self.rows = torch.randn(tokens, model.top_k).softmax(-1), sample(tokens)
        local = self.expert_map[self.ids]

        def expert(e: int, rows: Tensor, share: Tensor) -> Tensor:
            return self.layer.exact_expert(e, rows, share) if e >= 0 else torch.zeros_like(rows)

        x, share = self.x[self.rows].float(), self.share[self.rows]
        self.expected = expert_loop(x, share, local[self.rows], expert)
        visitors = int((local >= 0).any(1).sum())
        self.count_work(local[local >= 0], (visitors + tokens) * self.x[0].nbytes)


class Masked(OnRank):
    """FP8 rows in DeepEP's low-latency layout. The unused ones have NaN for their scales."""

    def __init__(self, model: Model, format: str, mean_rows: int) -> None:
        super().__init__(model, format)
        torch.manual_seed(mean_rows)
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
