"""The cases of the layer's forward and backward pass."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..formulas import expert_loop
from ..shapes import Model
from ..weights import DENSE
from .base import Call, require, sample
from .layers import FP8_LIMIT, Forward

LORA_RANK = 16


class Step(Forward):
    """Its call is followed by a backward pass to `leaves`."""

    leaves: list[Tensor]
    dy: Tensor
    copies: tuple[Tensor, ...] = ()  # of the weights, which count as a peer's inputs

    def timed(self, call: Call) -> Call:
        def step() -> tuple[Tensor, ...]:
            y = call()
            return y.detach(), *torch.autograd.grad(y, self.leaves, self.dy, allow_unused=True)

        return step

    def compared_gradients(self, gradients: list[Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each one's name, and its part that is checked beside the reference."""
        raise NotImplementedError

    def check(self, result: Any, ours: bool) -> float:
        y, *gradients = result
        error, limit = super().check(y, ours), 2.5 * (self.limit if ours else self.peer_limit)
        for name, got, want in self.compared_gradients(gradients):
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
        weights = (*self.w13.tensors, *self.w2.tensors, *self.layer.biases, *self.copies)
        for given in filter(torch.is_tensor, (y, self.router, *self.leaves, *weights)):
            saved.pop(given.untyped_storage().data_ptr(), None)
        return sum(saved.values()) / 2**20


class Training(Step):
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

    def compared_gradients(self, gradients: list[Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
        names = ("x", "the router", "w13", "w2")
        for name, got, want in zip(names, gradients, self.gradients, strict=False):
            if name == "the router" and self.model.top_k == 1 and self.model.renormalize:
                continue  # the only share is 1, so this gradient is all rounding
            yield name, got[self.some] if name in names[2:] else got, want


class Fp8Training(Training):
    """BF16 weights, which `precision="fp8"` quantises within the call."""

    fp8, limit = True, FP8_LIMIT


class Adapted(Step):
    """With the gradients of the input and of adapters on both weights. The rest is frozen."""

    def __init__(self, model: Model, format: str, tokens: int) -> None:
        super().__init__(model, "fp8-a16" if format == "fp8" else format, tokens)
        self.dy, self.adapters = torch.randn_like(self.x), list[Tensor]()
        for m in model.matrices:
            a = torch.randn(m.groups, LORA_RANK, m.k, dtype=self.x.dtype) * m.k**-0.5
            b = torch.randn(m.groups, m.n, LORA_RANK, dtype=self.x.dtype) * LORA_RANK**-0.5 / 2
            self.adapters += [a, b]
        exact = [leaf.float().requires_grad_() for leaf in (self.x, *self.adapters)]
        x, (a13, b13, a2, b2) = exact[0], (adapter.unbind() for adapter in exact[1:])

        def expert(e: int, rows: Tensor, share: Tensor) -> Tensor:
            w13, w2 = self.w13.expert(e) + b13[e] @ a13[e], self.w2.expert(e) + b2[e] @ a2[e]
            return self.layer.expert(e, rows, share, w13, w2)

        y = expert_loop(x, *self.routing.select(x @ self.router.float().T), expert)
        self.expected = y.detach()[self.rows]
        self.gradients = torch.autograd.grad(y, exact, self.dy.float())
        self.leaves = [leaf.requires_grad_() for leaf in (self.x, *self.adapters)]
        self.flops, self.bytes = 2 * self.flops, 2 * self.bytes

    def compared_gradients(self, gradients: list[Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
        return zip(("x", "a13", "b13", "a2", "b2"), gradients, self.gradients, strict=True)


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
