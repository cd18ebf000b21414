"""The router's GEMM and selection on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.arguments import Rule


def logits_of(hidden: Tensor, weight: Tensor, invariant: bool) -> Tensor:
    """torch sums by the batch's size. In FP64, that does not survive the rounding to FP32."""
    wide = torch.float64 if invariant else torch.float32
    return (hidden.to(wide) @ weight.to(wide).T).float()


def _nan_last(values: Tensor) -> Tensor:
    return values.masked_fill(values.isnan(), -torch.inf)


def _order(values: Tensor, logits: Tensor) -> Tensor:
    """Best first. Finite values that tie go by their logits, and then to the lower place."""
    ties = logits.where(values.isfinite(), 0).argsort(dim=-1, descending=True, stable=True)
    places = _nan_last(values).gather(-1, ties).argsort(dim=-1, descending=True, stable=True)
    return ties.gather(-1, places)


def biased(logits: Tensor, logit_bias: Tensor | None) -> Tensor:
    return logits.float() if logit_bias is None else logits.float() + logit_bias


def scores_of(logits: Tensor, scoring: int) -> Tensor:
    if scoring == 0:
        return logits.softmax(-1)
    return logits.sigmoid() if scoring == 1 else F.softplus(logits).sqrt()


def _best_groups(choice: Tensor, logits: Tensor, rule: Rule) -> Tensor:
    choice, logits = (t.unflatten(-1, (rule.num_groups, -1)) for t in (choice, logits))
    best = _order(choice, logits)[..., : 1 if rule.selection_bias is None else 2]
    worth, logits = choice.gather(-1, best).sum(-1), logits.gather(-1, best)
    # The logit of one score that is as far from saturation as those together.
    sign = torch.where((logits > 0).all(-1) & (rule.scoring == 1), -1, 1)
    return _order(worth, sign * (sign[..., None] * logits).logsumexp(-1))[..., : rule.top_groups]


def selection(logits: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    logits = biased(logits, rule.logit_bias).double()
    scores = scores_of(logits, rule.scoring)
    choice = logits  # without a bias they are in the scores' order
    if rule.selection_bias is not None:
        choice = scores + rule.selection_bias

    size = logits.shape[-1] // rule.num_groups
    groups = _best_groups(choice, logits, rule).sort().values
    eligible = (groups[..., None] * size + torch.arange(size, device=logits.device)).flatten(-2)
    order = _order(choice.gather(-1, eligible), logits.gather(-1, eligible))
    ids = eligible.gather(-1, order[..., : rule.top_k])

    weights = scores.gather(-1, ids).float().double()
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    scale, expert_scale = rule.scale, rule.expert_scale
    factor = scale if expert_scale is None else scale * expert_scale.float()[ids]
    return weights.float() * factor, ids


def router_gemm(hidden: Tensor, weight: Tensor, out: Tensor, invariant: bool = False) -> None:
    out.copy_(logits_of(hidden, weight, invariant))


def select_experts(logits: Tensor, *rest: Any) -> None:
    *routing, topk_weights, topk_ids = rest
    weights, ids = selection(logits, Rule(*routing))
    topk_weights.copy_(weights)
    topk_ids.copy_(ids)


def route(hidden: Tensor, weight: Tensor, *rest: Any) -> None:
    count = len(Rule._fields)
    logits, topk_weights, topk_ids, *invariant = rest[count:]
    router_gemm(hidden, weight, logits, *invariant)
    select_experts(logits, *rest[:count], topk_weights, topk_ids)
