"""Random MoE layers, and their results in float64, from the layer's definition."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from checking import assert_rows_close, assert_same_bits, captured, poisoned, poisoned_bytes
from weight_cases import WeightCase, random_weight

import grouped_moe_gemm as gmg

LIMIT = 0.008


def occupy_most_sms():
    """Starts long products on another stream, with one tile for each SM but eight."""
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(sms - 8, 1, 1 << 18, dtype=torch.bfloat16, device="cuda")
        weight = x.new_ones(1, 32, 1 << 18).expand(len(x), -1, -1)
        for _ in range(10):
            gmg.moe_group_gemm(x, weight, None)


def check_replays(call, inputs, wanted):
    """Replays `call` on two sets of `inputs` in turn, first on all SMs and then on a few."""
    given = [tensor.clone() for tensor in inputs[0]]
    graph, result = captured(lambda: call(*given))
    results = []
    for turn in range(80):
        if turn == 40:
            occupy_most_sms()
        for tensor, value in zip(given, inputs[turn % 2], strict=True):
            tensor.copy_(value)
        graph.replay()
        results.append(result.clone())
    torch.cuda.synchronize()
    assert_same_bits(torch.stack(results), torch.stack(wanted * 40))


def _gelu(x):
    return x / 2 * (1 + (x / math.sqrt(2)).erf())


def _gelu_tanh(x):
    return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


GATES = {"silu": F.silu, "gelu": _gelu, "gelu_tanh": _gelu_tanh}
UNGATED = {"relu2": lambda x: x.clamp_min(0) ** 2} | {f"{n}_no_mul": f for n, f in GATES.items()}


def activated(y, activation, interleaved):
    if activation in UNGATED:
        return UNGATED[activation](y)
    gate, up = (y[:, 0::2], y[:, 1::2]) if interleaved else y.tensor_split(2, 1)
    if activation in GATES:
        return GATES[activation](gate) * up
    activation = {"situ": gmg.SiTU(1), "swiglustep": gmg.SwiGLUStep(7)}.get(activation, activation)
    if isinstance(activation, gmg.SiTU):
        beta, linear = activation.beta, activation.linear_beta
        up = up if linear is None else linear * (up / linear).tanh()
        return beta * (gate / beta).tanh() * gate.sigmoid() * up
    if isinstance(activation, gmg.SwiGLUStep):
        limit = activation.limit
        return F.silu(gate).clamp_max(limit) * up.clamp(-limit, limit)
    if activation.limit is not None:
        gate, up = gate.clamp_max(activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * (activation.alpha * gate).sigmoid() * (up + activation.up_offset)


def through_fp8(x, weight):
    """Rounded by runs of 128 for block scales, and by whole rows otherwise."""
    k = x.shape[-1]
    run = 128 if weight.granularity == "block" else k
    runs = F.pad(x.float(), (0, -k % run)).unflatten(-1, (-1, run))
    scale = (runs.abs().amax(-1, keepdim=True) / 448).clamp_min(1e-30)
    return ((runs / scale).to(torch.float8_e4m3fn).double() * scale).flatten(-2)[..., :k]


@dataclass
class Layer:
    w13: WeightCase
    w2: WeightCase
    options: dict
    dtype: torch.dtype
    device: str

    @classmethod
    def random(cls, format, h, i, experts, device, dtype=torch.bfloat16, bias=None, **options):
        """`format` may be a pair, for w13 and w2. `bias` is the biases' dtype."""
        first, second = (format, format) if isinstance(format, str) else format
        n = i if options.get("activation") in UNGATED else 2 * i
        if bias:
            options["w13_bias"] = (torch.randn(experts, n) / 2).to(device, bias)
            options["w2_bias"] = (torch.randn(experts, h) / 2).to(device, bias)
        w13 = random_weight(first, experts, n, h, device, dtype)
        return cls(w13, random_weight(second, experts, h, i, device, dtype), options, dtype, device)

    @property
    def weights(self):
        return self.w13.given, self.w2.given

    def hidden(self, *tokens):
        return torch.randn(*tokens, self.w2.given.shape[1]).to(self.device, self.dtype)

    def router(self, experts=None):
        local, h, _ = self.w2.given.shape
        return (torch.randn(experts or local, h) / h**0.5).to(self.device, self.dtype)

    def inputs(self, tokens, top_k):
        """(hidden, weights, ids), with distinct ids for each token."""
        experts = len(self.options.get("expert_map", range(self.w2.given.shape[0])))
        ids = torch.rand(tokens, experts).topk(top_k).indices.int()
        weights = torch.rand(tokens, top_k) * 0.75 + 0.25
        return self.hidden(tokens), weights.to(self.device), ids.to(self.device)

    def experts(self, hidden, weights, ids, **more):
        return gmg.fused_experts(hidden, *self.weights, weights, ids, **self.options | more)

    def moe(self, hidden, router, routing, **more):
        return gmg.fused_moe(hidden, router, *self.weights, routing, **self.options | more)

    def workspace_bytes(self, tokens, top_k, router_rows=0):
        return gmg.ops.moe_workspace_bytes(tokens, top_k, *self.w2.given.shape[1:], router_rows)

    def exact(self, hidden, weights, ids):
        option = {k: v.cpu() if torch.is_tensor(v) else v for k, v in self.options.items()}.get
        x = hidden.cpu().double().reshape(-1, hidden.shape[-1])
        weights, ids = (t.cpu().reshape(len(x), t.shape[-1]) for t in (weights, ids))
        if (expert_map := option("expert_map")) is not None:
            known = (ids >= 0) & (ids < len(expert_map))
            ids = torch.where(known, expert_map[ids.clamp(0, len(expert_map) - 1)], -1)

        def affine(x, weight, bias, expert):
            if option("quantize_activations") and isinstance(weight.given, gmg.Fp8Weight):
                x = through_fp8(x.to(self.dtype), weight.given).to(self.dtype)
            return weight.times(x, expert) + (0 if bias is None else bias[expert].double())

        out = torch.zeros_like(x)
        for expert in sorted(set(ids.flatten().tolist()) & set(range(self.w2.given.shape[0]))):
            token, place = (ids == expert).nonzero(as_tuple=True)
            weight = weights[token, place, None].double()
            before, after = (weight, 1) if option("apply_router_weight_on_input") else (1, weight)
            y = affine(x[token] * before, self.w13, option("w13_bias"), expert)
            y = activated(y, option("activation", "silu"), option("interleaved"))
            out.index_add_(0, token, affine(y, self.w2, option("w2_bias"), expert) * after)
        return out.view(hidden.shape)

    def guarded(self, call, hidden, top_k, router_rows=0):
        """The result of `call` with a poisoned output, and the least workspace that is promised."""
        size = self.workspace_bytes(math.prod(hidden.shape[:-1]), top_k, router_rows)
        out, assert_out_guards = poisoned(hidden.shape, self.dtype, self.device)
        workspace, assert_workspace_guards = poisoned_bytes(size, self.device)
        assert call(out=out, workspace=workspace) is out
        assert_out_guards(), assert_workspace_guards()
        return out

    def check_experts(self, hidden, weights, ids, limit=LIMIT):
        def call(**buffers):
            return self.experts(hidden, weights, ids, **buffers)

        out = self.guarded(call, hidden, ids.shape[-1])
        assert_rows_close(out, self.exact(hidden, weights, ids), limit)
        return out

    def check_moe(self, hidden, router, routing, limit=LIMIT, within=nullcontext):
        """The reference follows `route`, which has its own tests, so near ties do no harm."""

        def call(**buffers):
            return self.moe(hidden, router, routing, **buffers)

        with within():
            out = self.guarded(call, hidden, routing.top_k, len(router))
        assert_rows_close(out, self.exact(hidden, *gmg.route(hidden, router, routing)), limit)
        return out
