"""Models' shapes and rules, and the selection of experts in float64, from its definition."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import grouped_moe_gemm as gmg


@dataclass
class Model:
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    rule: dict = field(default_factory=dict)  # `...` stands for a tensor [E]
    options: dict = field(default_factory=dict)

    def routing(self, device):
        return random_routing(self.experts, self.top_k, device, **self.rule)


BIASED = {"scoring": "sigmoid", "selection_bias": ...}
MODELS = {
    "mixtral": Model(4096, 14336, 8, 2),
    "qwen3": Model(2048, 768, 128, 8),
    "qwen3.5": Model(2048, 512, 256, 8),
    "deepseek-v3": Model(
        7168, 2048, 256, 8, BIASED | {"num_groups": 8, "top_groups": 4, "scale": 2.5}
    ),
    "deepseek-v4": Model(
        4096, 2048, 256, 6, BIASED | {"scoring": "sqrt_softplus", "scale": 1.5},
        {"activation": gmg.SwiGLU(10)},
    ),
    "kimi-k2": Model(7168, 2048, 384, 8, BIASED | {"scale": 2.827}),
    "gpt-oss": Model(
        2880, 2880, 128, 4, {"logit_bias": ...},
        {"activation": gmg.SwiGLU(7, 1.702, 1), "bias": torch.bfloat16, "interleaved": True},
    ),
    "llama-4": Model(
        5120, 8192, 16, 1, {"scoring": "sigmoid", "renormalize": False},
        {"apply_router_weight_on_input": True},
    ),
    "glm-4.5-air": Model(4096, 1408, 128, 8, BIASED),
    "gemma-4": Model(2816, 704, 128, 8, {"scale": ...}, {"activation": "gelu_tanh"}),
    "olmoe": Model(2048, 1024, 64, 8, {"renormalize": False}),
    "granite": Model(1024, 512, 32, 8),
    "nemotron-3": Model(1024, 2688, 512, 22, BIASED | {"scale": 5.0}, {"activation": "relu2"}),
}  # fmt: skip


def random_routing(experts, top_k, device, dtype=torch.float32, **rule):
    vectors = {
        "selection_bias": torch.randn(experts) / 10,
        "logit_bias": torch.randn(experts) / 2,
        "scale": torch.rand(experts) + 0.5,
    }
    drawn = {name: vectors[name].to(device, dtype) for name in rule if rule[name] is ...}
    return gmg.Routing(top_k, **rule | drawn)


def _ranked(values, count):
    """The places of the `count` best, and the rows in which FP32 rounding cannot change them."""
    order = values.float().argsort(dim=-1, descending=True, stable=True)
    best = values.gather(-1, order[..., : count + 1])
    gaps = (best.diff() / best[..., :1]).abs()  # values that FP32 ties may be in either order
    return order[..., :count], ~((gaps > 1e-13) & (gaps < 3e-6)).any(-1)


def exact_selection(logits, routing):
    """(weights, ids, the rows that have no near tie)."""

    def vector(value):
        return torch.as_tensor(0 if value is None else value, dtype=float).cpu()

    logits = logits.cpu().double() + vector(routing.logit_bias)
    scores = {
        "softmax": lambda: logits.softmax(-1),
        "sigmoid": logits.sigmoid,
        "sqrt_softplus": lambda: F.softplus(logits, threshold=50).sqrt(),
    }[routing.scoring]()
    groups = (scores + vector(routing.selection_bias)).unflatten(-1, (routing.num_groups, -1))
    summed = 1 if routing.selection_bias is None else 2
    worth = groups.sort(descending=True).values[..., :summed].sum(-1)
    kept, clear_groups = _ranked(worth, routing.top_groups)
    barred = torch.full_like(worth, -torch.inf).scatter(-1, kept, 0)
    ids, clear = _ranked((groups + barred[..., None]).flatten(-2), routing.top_k)
    weights = scores.gather(-1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * vector(routing.scale).expand(logits.shape[-1])[ids], ids, clear & clear_groups


def assert_distinct_and_in_range(ids, experts):
    ids = ids.cpu().sort().values
    assert (ids.diff() > 0).all() and (ids >= 0).all() and (ids < experts).all()


def assert_selected(got, logits, routing):
    weights, ids = (part.cpu() for part in got)
    want_weights, want_ids, clear = exact_selection(logits, routing)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert weights.shape == ids.shape == want_ids.shape
    assert (~clear).sum() <= 1 + clear.numel() // 3
    assert_distinct_and_in_range(ids, logits.shape[-1])
    assert torch.equal(ids[clear].long(), want_ids[clear])
    torch.testing.assert_close(weights[clear].double(), want_weights[clear], rtol=2e-5, atol=1e-30)
