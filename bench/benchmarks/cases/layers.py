"""The cases of the layer and its routing."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..formulas import Layer, Router
from ..shapes import Model, stored_format, takes_fp8_activations
from ..weights import DENSE, resident
from .base import Case, sample

FP8_LIMIT = 0.07  # of the error, with FP8 activations


class Routed(Case):
    model: Model
    routing: Router
    router: Tensor
    x: Tensor
    limit, peer_limit = 0.01, 0.04  # the peers round the router's logits to 16 bits


class Route(Routed):
    def __init__(self, model: Model, format: str, tokens: int) -> None:
        self.model, self.routing = model, resident(Router, model, DENSE[format])
        self.router, self.x = self.routing.weight, self.routing.tokens(tokens)
        self.expected = self.compared(self.routing.exact(self.x))
        self.flops, self.bytes = 2 * tokens * self.router.numel(), self.router.nbytes
        self.bytes += self.x.nbytes

    def compared(self, result: Any) -> Tensor:
        share, ids = result
        return torch.zeros(len(ids), self.model.experts).scatter_(1, ids.long(), share.float())


class WithExperts(Case):
    limit = peer_limit = 0.01

    def __init__(self, model: Model, format: str) -> None:
        self.model, self.format = model, format
        self.layer = resident(Layer, model, stored_format(format))
        self.w13, self.w2 = self.layer.w13, self.layer.w2
        if takes_fp8_activations(format):
            self.fp8, self.limit, self.peer_limit = True, FP8_LIMIT, FP8_LIMIT

    def count_work(self, ids: Tensor, other_bytes: int) -> None:
        """`ids` has the expert of each slot that is multiplied."""
        used = len(ids.unique())
        self.flops = 2 * ids.numel() * sum(m.n * m.k for m in self.model.matrices)
        self.bytes = self.w13.bytes(used) + self.w2.bytes(used) + other_bytes


class Forward(Routed, WithExperts):
    def __init__(self, model: Model, format: str, tokens: int) -> None:
        super().__init__(model, format)
        self.routing, self.router = self.layer.router, self.layer.router.weight
        self.x, self.rows = self.tokens(tokens), sample(tokens)
        self.expected = self.layer.exact(self.x[self.rows])
        self.share, self.ids = self.routing.exact(self.x)
        self.count_work(self.ids, self.router.nbytes + 2 * self.x.nbytes)

    def tokens(self, count: int) -> Tensor:
        return self.routing.tokens(count)


class Experts(Forward):
    def __init__(self, model: Model, format: str, tokens: int) -> None:
        super().__init__(model, format, tokens)
        self.bytes -= self.router.nbytes


class Host(Forward):
    clock = "host"


class Sweep(Forward):
    """A larger batch holds each smaller one, so it never uses fewer experts."""

    def tokens(self, count: int) -> Tensor:
        return self.routing.tokens(max(count, 32768))[:count].clone()


class Selection(Forward):
    """Equal tokens use top-k experts under either rule, so only the selection's cost differs."""

    def __init__(self, model: Model, rule: str, tokens: int) -> None:
        model = Model(model.name, *model.sizes)
        if rule == "grouped":
            model = replace(
                model, scoring="sigmoid", scale=2.5, groups=(8, 4), vector="selection_bias"
            )
        super().__init__(model, "nvfp4", tokens)

    def tokens(self, count: int) -> Tensor:
        return self.routing.tokens(16)[:1].repeat(count, 1)
