"""The layer in plain torch. In FP32 it is the reference, and in 16 bits the torch peers' glue."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .shapes import Model
from .weights import DENSE, popularity, random_weights

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: F.softplus(logits).sqrt(),
}


def _lead(values: Tensor, count: int) -> Tensor:
    """By what fraction the last of each row's `count` best beats the next."""
    last, following = F.pad(values, (0, 1), value=-torch.inf).topk(count + 1).values[:, -2:].T
    return (last - following) / last.abs()


def uneven_choice(tokens: int, experts: int, top_k: int) -> Tensor:
    return popularity(experts).expand(tokens, -1).multinomial(top_k)


def skewed_choice(tokens: int, experts: int, top_k: int) -> Tensor:
    """`top_k` experts get 90% of the slots, and the others share the rest evenly."""
    score, busy = torch.rand(tokens, experts), torch.randperm(experts)[:top_k]
    score[:, busy] = torch.where(torch.rand(tokens, top_k) < 0.9, 2.0, -1.0)
    return score.topk(top_k).indices


class Router:
    """A model's routing, with random parameters."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self.model = model
        self.weight = torch.randn(model.experts, model.hidden, dtype=dtype) * model.hidden**-0.5
        self.vectors: dict[str, Tensor] = {}
        if model.vector == "scale":
            self.vectors["scale"] = torch.rand(model.experts) + 0.5
        elif model.vector:
            self.vectors[model.vector] = torch.randn(model.experts) / 100

    def _choices(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The scores, the values that compete, and the worth of the groups if there are any."""
        if "logit_bias" in self.vectors:
            logits = logits + self.vectors["logit_bias"]
        choice = scores = _SCORES[self.model.scoring](logits)
        if biased := "selection_bias" in self.vectors:
            choice = scores + self.vectors["selection_bias"]
        groups, kept = self.model.groups
        if groups == 1:
            return scores, choice, None
        choice = choice.detach().unflatten(-1, (groups, -1))
        worth = choice.topk(1 + biased).values.sum(-1)
        barred = torch.full_like(worth, -torch.inf).scatter(-1, worth.topk(kept).indices, 0.0)
        return scores, (choice + barred[..., None]).flatten(-2), worth

    def select(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's shares and experts."""
        scores, choice, _ = self._choices(logits)
        ids = choice.topk(self.model.top_k).indices
        share = scores.gather(-1, ids)
        if self.model.renormalize:
            share = share / share.sum(-1, keepdim=True)
        scale = self.vectors["scale"][ids] if "scale" in self.vectors else self.model.scale
        return share * scale, ids

    def exact(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.select(x.detach().float() @ self.weight.float().T)

    def tokens(
        self, count: int, choose: Callable[[int, int, int], Tensor] = uneven_choice
    ) -> Tensor:
        """Tokens that lean on their experts' rows, so that rounding cannot change the choice."""
        model, weight = self.model, self.weight.float()
        torch.manual_seed(count)
        chosen = choose(count, model.experts, model.top_k)
        lean = torch.zeros(count, model.experts).scatter_(1, chosen, 10.0) @ weight
        x = (torch.randn(count, model.hidden) + lean).to(self.weight.dtype)

        # Other tokens replace any that still nearly tie. Peers round a plain model's logits.
        _, choice, worth = self._choices(x.float() @ weight.T)
        clear = _lead(choice, model.top_k) > (0.2 if model.plain else 1e-4)
        if worth is not None:
            clear &= _lead(worth, model.groups[1]) > 1e-4
        if len(spare := clear.nonzero()[:, 0]):
            x[~clear] = x[spare[torch.arange(count - len(spare)) % len(spare)]]
        return x


class Layer:
    """A model's layer, with random parameters. Contenders keep repacked copies in `prepared`."""

    def __init__(self, model: Model, format: str) -> None:
        self.model, dtype = model, DENSE.get(format, torch.bfloat16)
        self.router = Router(model, dtype)
        self.w13, self.w2 = (random_weights(format, m.groups, m.n, m.k) for m in model.matrices)
        self.biases = [
            torch.randn(m.groups, m.n, dtype=dtype) / 4 if model.biases else None
            for m in model.matrices
        ]
        self.prepared: dict[str, Any] = {}

    def activate(self, h: Tensor) -> Tensor:
        model = self.model
        if model.activation == "relu2":
            return h.relu().square()
        gate, up = (h[:, 0::2], h[:, 1::2]) if model.interleaved else h.chunk(2, -1)
        if model.activation == "gelu_tanh":
            return F.gelu(gate, approximate="tanh") * up
        if model.swiglu is None:
            return F.silu(gate) * up
        limit, alpha, offset = model.swiglu
        gate = gate.clamp_max(limit)
        return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + offset)

    def expert(self, e: int, rows: Tensor, share: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
        """What expert `e`, with these two matrices, adds to its tokens."""
        first, second = (None if b is None else b[e].to(rows.dtype) for b in self.biases)
        if self.model.weight_on_input:
            return F.linear(self.activate(F.linear(rows * share, w13, first)), w2, second)
        return F.linear(self.activate(F.linear(rows, w13, first)), w2, second) * share

    def exact_expert(self, e: int, rows: Tensor, share: Tensor) -> Tensor:
        return self.expert(e, rows, share, self.w13.expert(e), self.w2.expert(e))

    def exact(self, x: Tensor) -> Tensor:
        return expert_loop(x.detach().float(), *self.router.exact(x), self.exact_expert)

    def exact_gradients(self, x: Tensor, dy: Tensor, some: list[int]) -> list[Tensor]:
        """Of x, the router, and `some` experts' w13 and w2. One expert is in FP32 at a time."""
        x, router = (t.detach().float().requires_grad_() for t in (x, self.router.weight))
        routed, ids = self.router.select(x @ router.T)
        share, found = routed.detach().requires_grad_(), {}
        for e in ids.unique().tolist():
            token, slot = (ids == e).nonzero(as_tuple=True)
            w13, w2 = (w.expert(e).requires_grad_(e in some) for w in (self.w13, self.w2))
            y = self.expert(e, x[token], share[token, slot, None], w13, w2)
            y.backward(dy[token].float())
            found[e] = w13.grad, w2.grad
        routed.backward(share.grad)
        gradients: Any = [x.grad, router.grad]
        return gradients + [torch.stack(g) for g in zip(*(found[e] for e in some), strict=True)]


def expert_loop(
    x: Tensor, share: Tensor, ids: Tensor, expert: Callable[[int, Tensor, Tensor], Tensor]
) -> Tensor:
    """Adds up `expert(e, its tokens, their shares)` over the experts that have tokens."""
    y = torch.zeros_like(x)
    for e in ids.unique().tolist():
        token, slot = (ids == e).nonzero(as_tuple=True)
        y.index_add_(0, token, expert(e, x[token], share[token, slot, None]))
    return y
