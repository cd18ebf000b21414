"""The router's GEMM and selection on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._arguments import Rule


def logits_of(hidden: Tensor, weight: Tensor) -> Tensor:
    return hidden.float() @ weight.float().T


def _best(values: Tensor, count: int) -> Tensor:
    """Places of the largest values, best first, with ties to the lower place."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _nan_last(values: Tensor) -> Tensor:
    return values.masked_fill(values.isnan(), -torch.inf)


def biased(logits: Tensor, logit_bias: Tensor | None) -> Tensor:
    return logits.float() if logit_bias is None else logits.float() + logit_bias


def scores_of(logits: Tensor, scoring: int) -> Tensor:
    if scoring == 0:
        return logits.softmax(-1)
    return logits.sigmoid() if scoring == 1 else F.softplus(logits).sqrt()


def selection(logits: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    scores = scores_of(biased(logits, rule.logit_bias), rule.scoring)
    choice = _nan_last(scores if rule.selection_bias is None else scores + rule.selection_bias)

    size = logits.shape[-1] // rule.num_groups
    summed = 1 if rule.selection_bias is None else min(2, size)
    worth = choice.unflatten(-1, (rule.num_groups, size)).topk(summed).values.sum(-1)
    groups = _best(_nan_last(worth), rule.top_groups).sort().values
    eligible = (groups[..., None] * size + torch.arange(size, device=logits.device)).flatten(-2)
    ids = eligible.gather(-1, _best(choice.gather(-1, eligible), rule.top_k))

    weights = scores.gather(-1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    scale, expert_scale = rule.scale, rule.expert_scale
    return weights * (scale if expert_scale is None else scale * expert_scale.float()[ids]), ids


def router_gemm(hidden: Tensor, weight: Tensor, out: Tensor) -> None:
    out.copy_(logits_of(hidden, weight))


def select_experts(logits: Tensor, *rest: Any) -> None:
    *routing, topk_weights, topk_ids = rest
    weights, ids = selection(logits, Rule(*routing))
    topk_weights.copy_(weights)
    topk_ids.copy_(ids)


def route(hidden: Tensor, weight: Tensor, *rest: Any) -> None:
    *routing, logits, topk_weights, topk_ids = rest
    router_gemm(hidden, weight, logits)
    select_experts(logits, *routing, topk_weights, topk_ids)
