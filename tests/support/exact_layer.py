"""The layer as a per-expert loop in float64, on the tensors' device and with autograd."""

import torch
from layer_cases import activated


def assert_near(got, want, limit, name="result"):
    """Row by row. Sums may cancel, so a row also gets the allowance of its matrix's typical row."""
    assert got.shape == want.shape, name
    if got.numel() == 0:
        return
    got, want = (torch.atleast_2d(t.detach().double()) for t in (got, want))
    errors, norms = (got - want).norm(dim=-1), want.norm(dim=-1)
    allowed = limit * (norms + norms.square().mean(-1, keepdim=True).sqrt())
    wrong = ~(errors <= allowed)
    assert not wrong.any(), (
        f"{name}: {int(wrong.sum())} of {wrong.numel()} rows, such as "
        f"{wrong.nonzero()[:6].tolist()}, err by {(errors / allowed)[wrong][:6]} allowances"
    )
    assert errors.norm() <= limit * norms.norm(), f"{name}: {errors.norm() / norms.norm()}"


def exact_values(weight, device):
    """A `WeightCase` in float64."""
    if torch.is_tensor(weight.given):
        return weight.given.detach().double()
    experts = range(weight.given.shape[0])
    return torch.stack([weight.rows(e, slice(None)) for e in experts]).to(device)


def local_ids(ids, experts, expert_map=None):
    """With -1 in empty slots."""
    ids = ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map.long()[ids.clamp(0, len(expert_map) - 1)], -1)
    return torch.where((ids >= 0) & (ids < experts), ids, -1)


def exact_experts(
    hidden, w13, w2, topk_weights, topk_ids, *, activation="silu", w13_bias=None, w2_bias=None,
    interleaved=False, apply_router_weight_on_input=False, expert_map=None,
    quantize_activations=None, preactivation=None, lora_a13=None, lora_b13=None, lora_a2=None,
    lora_b2=None, lora_scale=1.0,
):  # fmt: skip
    """`fused_experts` without any rounding, and each non-empty slot's w13 @ x, sorted by expert.

    Given a `preactivation`, the layer goes on from those values, and gradients pass straight by.
    """
    w13 = w13 if lora_a13 is None else w13 + lora_scale * lora_b13 @ lora_a13
    w2 = w2 if lora_a2 is None else w2 + lora_scale * lora_b2 @ lora_a2
    top_k, x = topk_ids.shape[-1], hidden.reshape(-1, hidden.shape[-1])
    ids, slots = local_ids(topk_ids, len(w13), expert_map).flatten().sort(stable=True)
    empty, *counts = (ids + 1).bincount(minlength=len(w13) + 1).tolist()
    slots = slots[empty:]
    token, weight = slots // top_k, topk_weights.flatten()[slots, None]
    before, after = (weight, 1) if apply_router_weight_on_input else (1, weight)

    def each_expert(rows, matrices):
        pairs = zip(rows.split(counts), matrices.unbind(), strict=True)
        return torch.cat([part @ matrix.T for part, matrix in pairs])

    def bias(values):
        return 0 if values is None else values[ids[empty:]]

    y = products = each_expert(x[token], w13)
    if preactivation is not None:
        y = preactivation[: len(y)].double() + (y - y.detach())
    y = activated(y * before + bias(w13_bias), activation, interleaved)
    y = (each_expert(y, w2) + bias(w2_bias)) * after
    return torch.zeros_like(x).index_add(0, token, y).view(hidden.shape), products


def exact_weights(logits, ids, routing, scale=None, logit_bias=None):
    """The weights of given winners. The last two stand in for the routing's tensors."""
    logits = logits if logit_bias is None else logits + logit_bias
    scores = {
        "softmax": lambda: logits.softmax(-1),
        "sigmoid": logits.sigmoid,
        "sqrt_softplus": lambda: logits.exp().log1p().sqrt(),
    }[routing.scoring]()
    weights = scores.gather(-1, ids.long())
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * (routing.scale if scale is None else scale[ids.long()])
