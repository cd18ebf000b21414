"""The cases of the layer and its routing."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..formulas import Layer, Router
from ..shapes import Model
from ..weights import DENSE, resident
from .base import Call, Case, require, sample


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


class Forward(Routed):
    def __init__(self, model: Model, format: str, tokens: int) -> None:
        self.model, self.format = model, format
        self.layer = resident(Layer, model, format.removesuffix("-a8"))
        self.routing, self.router = self.layer.router, self.layer.router.weight
        self.w13, self.w2 = self.layer.w13, self.layer.w2
        self.x, self.rows = self.tokens(tokens), sample(tokens)
        self.expected = self.layer.exact(self.x[self.rows])
        self.share, self.ids = self.routing.exact(self.x)
        used = len(self.ids.unique())
        self.flops = 2 * tokens * model.top_k * sum(m.n * m.k for m in model.matrices)
        self.bytes = self.w13.bytes(used) + self.w2.bytes(used)
        self.bytes += self.router.nbytes + 2 * self.x.nbytes
        if format == "fp8" or format.endswith("-a8"):  # the activations may be quantised too
            self.fp8, self.limit, self.peer_limit = True, 0.07, 0.07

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


class Training(Forward):
    """With the gradients of the input, the router and any 16-bit weights."""

    def __init__(self, model: Model, format: str, tokens: int) -> None:
        super().__init__(model, format, tokens)
        self.dy, used = torch.randn_like(self.x), self.ids.unique()
        self.some = used[sample(len(used), 3)].tolist()
        self.gradients = self.layer.exact_gradients(self.x, self.dy, self.some)
        self.router = self.router.detach().requires_grad_()
        self.leaves = [self.x.requires_grad_(), self.router]
        if format in DENSE:
            self.w13, self.w2 = (
                replace(w, data=w.data.detach().requires_grad_()) for w in (self.w13, self.w2)
            )
            self.leaves += [self.w13.data, self.w2.data]
        self.passes = 3 if format in DENSE else 2
        self.flops, self.bytes = self.passes * self.flops, self.passes * self.bytes

    def timed(self, call: Call) -> Call:
        def step() -> tuple[Tensor, ...]:
            y = call()
            return y.detach(), *torch.autograd.grad(y, self.leaves, self.dy, allow_unused=True)

        return step

    def check(self, result: Any, ours: bool) -> float:
        y, *gradients = result
        error, limit = super().check(y, ours), 2.5 * (self.limit if ours else self.peer_limit)
        names = ("x", "the router", "w13", "w2")
        for name, got, want in zip(names, gradients, self.gradients, strict=False):
            if name == "the router" and self.model.top_k == 1 and self.model.renormalize:
                continue  # the only share is 1, so this gradient is all rounding
            if name in names[2:]:
                got = got[self.some]
            require(f"the gradient of {name}", got, want, limit)
        return error

    def saved_mib(self, call: Call) -> float | None:
        """What autograd holds for backward, beyond the inputs."""
        saved = {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            y = call()
        weights = (*vars(self.w13).values(), *vars(self.w2).values(), *self.layer.biases)
        for given in filter(torch.is_tensor, (y, *self.leaves, *weights)):
            saved.pop(given.untyped_storage().data_ptr(), None)
        return sum(saved.values()) / 2**20


def _linear(weight: Tensor) -> nn.Linear:
    module = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    module.weight = nn.Parameter(weight.detach().clone())
    return module


class Eager(Training):
    """BF16 experts, stacked or as separate modules, in a forward pass or a whole step."""

    clock = "eager"

    def __init__(self, model: Model, variant: str, tokens: int) -> None:
        super().__init__(model, "bf16", tokens)
        self.separate, self.backward = variant.startswith("modules"), variant.endswith("step")
        if not self.backward:
            self.flops, self.bytes = self.flops // self.passes, self.bytes // self.passes
        if self.separate:
            self.gate = _linear(self.router)
            self.experts: Any = nn.ModuleList(
                nn.ModuleDict({"w1": _linear(gate), "w3": _linear(up), "w2": _linear(down)})
                for (gate, up), down in zip(
                    (w13.chunk(2) for w13 in self.w13.data.detach()),
                    self.w2.data.detach(),
                    strict=True,
                )
            )
            self.router, self.gradients = self.gate.weight, self.gradients[:2]
            self.leaves = [self.x, self.router, *self.experts.parameters()]

    def timed(self, call: Call) -> Call:
        return super().timed(call) if self.backward else lambda: [call().detach()]

    def saved_mib(self, call: Call) -> None:
        return None
