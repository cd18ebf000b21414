"""What each rank checks of `grouped_mm` and the layer with DTensor weights. See ranks.py."""

import copy
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from distributed_problem import (
    BY_EXPERT,
    BY_TOKEN,
    DIFFERENTIABLE,
    LIMIT,
    Problem,
    has_fp8,
    with_options,
)
from exact_layer import assert_near
from ranks import run_rank
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from training_cases import ADAPTERS, trained

import grouped_moe_gemm as gmg

R, S = Replicate(), Shard(0)


@cache
def mesh_of(device, axes=1):
    shape = (dist.get_world_size(),) if axes == 1 else (2, 2)
    return dist.init_device_mesh(device, shape, mesh_dim_names=("data", "expert")[-axes:])


def spread(tensor, placements):
    mesh = mesh_of(tensor.device.type, len(placements))
    return distribute_tensor(tensor.detach(), mesh, placements).requires_grad_(tensor.requires_grad)


def assert_gradients(found, leaves, limit=LIMIT):
    whole = {name: found[name].grad.full_tensor() for name in leaves}
    for name, leaf in leaves.items():
        assert_near(whole[name], leaf.grad, limit, name)


def grouped_operands(device, groups, rows):
    shapes = {"a": (*rows, 64), "w": (groups, 48, 64), "bias": (groups, 48)}
    return {
        n: torch.randn(s).to(device, torch.bfloat16).requires_grad_() for n, s in shapes.items()
    }


def grouped_mm_of_whole_operands(device, ends, weights=(S,), rows=(R,)):
    """`ends` is None for the form with a matrix of `a` for each group."""
    offs = None if ends is None else torch.tensor(ends, dtype=torch.int32, device=device)
    whole = grouped_operands(device, len(ends or "12345"), (40,) if ends else (5, 8))
    given = {n: spread(one, rows if n == "a" else weights) for n, one in whole.items()}
    y, want = (gmg.grouped_mm(o["a"], o["w"].mT, offs, bias=o["bias"]) for o in (given, whole))
    y, dy = y.full_tensor(), torch.randn_like(want)
    torch.autograd.backward([y, want], [dy, dy])
    assert_gradients(given, whole)
    assert_near(y, want, 1e-3)


def grouped_mm_of_a_ranks_own_rows(device):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    whole = grouped_operands(device, 2 * ranks, (10 * ranks,))
    w, own = spread(whole["w"], [S]), slice(10 * rank, 10 * rank + 10)
    ends = torch.tensor([3, 10], device=device)
    y = gmg.grouped_mm(whole["a"].detach()[own], w.mT, ends)
    offs = torch.cat([ends + 10 * other for other in range(ranks)])
    want = gmg.grouped_mm(whole["a"], whole["w"].mT, offs)
    dy = torch.randn_like(want)
    torch.autograd.backward([y, want], [dy[own], dy])
    assert_gradients({"w": w}, {"w": whole["w"]})
    assert type(y) is torch.Tensor
    assert_near(y, want[own], 1e-3)


def grouped_mm_accumulates(device):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    a, w, _ = (one.detach() for one in grouped_operands(device, 2 * ranks, (10,)).values())
    ends, start = torch.tensor([3, 8], device=device), torch.randn(10, 48, device=device)
    out = gmg.grouped_mm(a, spread(w, [S]).mT, ends, out=start.clone(), accumulate=True)
    product = gmg.grouped_mm(a, w[2 * rank : 2 * rank + 2].mT, ends, out_dtype=torch.float32)
    torch.testing.assert_close(out, start + product)


def experts(device, tokens, weights=(S,), adapters=None, **options):
    """`tokens` are the placements of the batch, or None for plain tensors.

    `adapters` are theirs, if not those of the weights.
    """
    counts = (9, 14, 0, 1) if tokens is None else (7, 6, 5, 4)
    problem = Problem.random(
        "sharded", device, experts=8, counts=counts, bias=torch.float32, **options
    )
    leaves = trained(problem.whole, DIFFERENTIABLE)
    given = whole = problem.whole | leaves
    for name, value in whole.items():
        if name in BY_TOKEN and tokens is None:
            given = given | {name: problem.own_rows(value)}
        elif torch.is_tensor(value):
            like = weights if name in BY_EXPERT else tokens if name in BY_TOKEN else None
            like = adapters or weights if name in ADAPTERS else like
            given = given | {name: spread(value, like or [R] * len(weights))}
    y = gmg.fused_experts(**with_options(given))
    leaves = {name: leaf for name, leaf in leaves.items() if isinstance(given[name], DTensor)}
    want = gmg.fused_experts(**with_options(whole))
    want.backward(problem.dy)
    if tokens is None:
        y.backward(problem.own_rows(problem.dy))
        want = problem.own_rows(want)
    else:
        (y := y.full_tensor()).backward(problem.dy)
    assert_gradients(given, leaves)
    assert_near(y, want, LIMIT)


def whole_layer_with_fp32_adapters(device):
    whole = Problem.random("replicated", device, experts=8, lora=(4, 8)).whole
    x, router = whole["hidden"], torch.randn(8, 64).to(device) / 8
    weights = whole["w13"], whole["w2"]
    leaves = {name: whole[name].float().requires_grad_() for name in ADAPTERS}
    given = {name: spread(leaf, [S]) for name, leaf in leaves.items()}
    sharded = spread(x, [S]), spread(router, [R]), *[spread(w, [S]) for w in weights]
    y = gmg.fused_moe(*sharded, gmg.Routing(2), lora=gmg.LoRA(*given.values(), 2)).full_tensor()
    want = gmg.fused_moe(x, router, *weights, gmg.Routing(2), lora=gmg.LoRA(*leaves.values(), 2))
    torch.autograd.backward([y, want], [x, x])
    assert_gradients(given, leaves, 1e-3)
    assert_near(y, want, LIMIT)
    parts = [one.grad.to_local() for one in given.values()]
    assert all((part != part.bfloat16()).any() for part in parts)


def new_module(device, **changes):
    bias = torch.nn.Parameter(torch.randn(8, device=device) / 4)
    routing = gmg.Routing(2, "sigmoid", selection_bias=torch.randn(8) / 4, logit_bias=bias)
    options = {"bias": True, "shared_intermediate_size": 32, "shared_gate": True}
    return gmg.MoE(64, 32, 8, routing, **options | changes, device=device, dtype=torch.bfloat16)


def module(device, tokens, logits, **changes):
    whole = new_module(device, **changes)
    own, x = copy.deepcopy(whole), torch.randn(3, 4, 64).to(device, torch.bfloat16)
    for name, parameter in whole.named_parameters():
        setattr(own, name, torch.nn.Parameter(spread(parameter, [S if name in BY_EXPERT else R])))
    own.selection_bias = spread(whole.selection_bias, [R])
    inputs = {"x": x.requires_grad_()}
    given = {"x": spread(x, [tokens])}
    found, want = (
        m(one["x"], return_router_logits=logits) for m, one in ((own, given), (whole, inputs))
    )
    found, want = (found, want) if logits else ([found], [want])
    found, gradients = [one.full_tensor() for one in found], list(map(torch.randn_like, want))
    torch.autograd.backward([*found, *want], 2 * gradients)
    assert_gradients(given | dict(own.named_parameters()), inputs | dict(whole.named_parameters()))
    for one, other in zip(found, want, strict=True):
        assert_near(one, other, LIMIT)


def fsdp_beside_expert_parallelism(device):
    """FSDP shards each rank's experts again, over the other axis."""
    whole, mesh = new_module(device), mesh_of(device, 2)
    router, x = whole.router_weight.detach(), torch.randn(4, 5, 64).to(device, torch.bfloat16)

    class Layer(torch.nn.Module):
        def __init__(self, place):
            super().__init__()
            self.w13, self.w2 = (
                torch.nn.Parameter(place(w.detach())) for w in (whole.w13, whole.w2)
            )

        def forward(self, hidden):
            return gmg.fused_moe(hidden, router, self.w13, self.w2, gmg.Routing(2))

    one, own = Layer(torch.clone), Layer(lambda w: distribute_tensor(w, mesh["expert"], [S]))
    fully_shard(own, mesh=mesh["data"])
    (y := own(x[dist.get_rank()])).float().square().sum().backward()
    ((want := one(x)).float().square().sum() / 2).backward()  # FSDP takes the mean over its axis
    assert_gradients(dict(own.named_parameters()), dict(one.named_parameters()))
    assert_near(y, want[dist.get_rank()], LIMIT)


def compiled(device):
    own = new_module(device).requires_grad_(False)
    x, offs = torch.randn(9, 64).to(device, torch.bfloat16), torch.arange(8, device=device)

    def both(x, w13, w2):
        y = gmg.fused_moe(x, own.router_weight, w13, w2, gmg.Routing(2))
        return gmg.grouped_mm(y, w13.mT, offs)

    arguments = spread(x, [R]), spread(own.w13, [S]), spread(own.w2, [S])
    found = torch.compile(both, backend="aot_eager")(*arguments).full_tensor()
    assert torch.equal(found, both(*arguments).full_tensor())


def refusals(device):
    ranks = dist.get_world_size()
    whole = Problem.random("replicated", device, experts=2 * ranks + 1, bias=torch.float32).whole
    odd = whole | {name: spread(whole[name], [S]) for name in BY_EXPERT}
    good = whole | {name: spread(whole[name][1:], [S]) for name in BY_EXPERT}
    hidden, x = spread(whole["hidden"], [R]), whole["hidden"]
    partial_sums = DTensor.from_local(whole["w13"], mesh_of(device), [Partial()])
    other = distribute_tensor(x, dist.init_device_mesh(device, (1, ranks)), [R, R])
    a13, b13 = whole["w13"][1:, :8], whole["w13"][1:, :, :8]
    plain, by_row = (
        gmg.LoRA(a, spread(b13, [S]), None, None) for a in (a13, spread(a13, [Shard(1)]))
    )
    for message, change in [
        ("lora_a13: must be a DTensor .* or replicated; got a Tensor", {"lora": plain}),
        ("lora_a13: must be a DTensor .* or replicated; got shape", {"lora": by_row}),
        ("lora: must be a LoRA or None", {"lora": (a13, b13)}),
        ("w13: a DTensor must have three axes", {"w13": spread(whole["w13"], [Shard(1)])}),
        ("w13: a DTensor must have three axes", {"w13": partial_sums}),
        (f"w2: must be a DTensor of {2 * ranks} experts", {"w2": whole["w2"]}),
        (f"w2: must be a DTensor of {2 * ranks} experts", {"w2": odd["w2"]}),
        ("w2_bias: must be a DTensor", {"w2_bias": spread(whole["w2_bias"][1:], [R])}),
        ("hidden: must be on the mesh of w13", {"hidden": other}),
        ("out: must be a plain tensor", {"out": hidden}),
        ("out: must be None where the result is a DTensor", {"hidden": hidden, "out": x.clone()}),
        *[(f"w13: a DTensor's experts must divide among its {ranks}", odd)] * (ranks > 1),
    ]:
        with pytest.raises(ValueError, match=message):
            gmg.fused_experts(**good | change)
    b, offs = good["w13"].mT, torch.arange(2 * ranks, device=device)
    for message, arguments in [
        ("b: a DTensor must have three axes", (x, spread(whole["w13"][0].mT, [S]), offs)),
        ("offs: must be a plain tensor, as a is", (x, b, spread(offs, [R]))),
        (r"offs: shape must be \[G\]", (hidden, b, offs[1:])),
        (r"a: a DTensor must be \[M, K\] with offs", (spread(x[None], [R]), b)),
    ]:
        with pytest.raises(ValueError, match=message):
            gmg.grouped_mm(*arguments)
    out = x.new_zeros(len(x), b.shape[2])
    for message, given in [("None where the result is", out), ("a plain tensor", spread(out, [R]))]:
        with pytest.raises(ValueError, match=f"out: must be {message}"):
            gmg.grouped_mm(hidden, b, offs, out=given, accumulate=True)


def cases(ranks, device, backend):
    grouped, usual = grouped_mm_of_whole_operands, [7, 7, 20, 33]
    found = {
        "grouped": partial(grouped, ends=usual),
        "grouped-uneven": partial(grouped, ends=[3, 9, 9, 30, 40]),
        "grouped-fewer-than-ranks": partial(grouped, ends=[31]),
        "grouped-stray-ends": partial(grouped, ends=[-2, 25, 11, 99]),
        "grouped-sharded-rows": partial(grouped, ends=usual, rows=(S,)),
        "grouped-replicated": partial(grouped, ends=usual, weights=(R,), rows=(S,)),
        "grouped-batched": partial(grouped, ends=None),
        "grouped-own-rows": grouped_mm_of_a_ranks_own_rows,
        "experts-replicated-weights": partial(experts, tokens=None, weights=(R,)),
        "experts-fp16": partial(experts, tokens=(S,), dtype=torch.float16),
        "grouped-accumulate": grouped_mm_accumulates,
        "lora-fp32": whole_layer_with_fp32_adapters,
        "lora-one-pair": partial(experts, tokens=(S,), lora=(0, 5)),
        "lora-replicated-weights": partial(experts, tokens=None, weights=(R,), lora=(8, 8)),
        "module-fp8": partial(module, tokens=R, logits=False, precision="fp8"),
        "module-fp8-logits": partial(module, tokens=R, logits=True, precision="fp8"),
        "compiled": compiled,
        "refusals": refusals,
    }
    for tokens in (None, (R,), (S,), (Shard(1),)):
        found[f"experts-{tokens}"] = partial(experts, tokens=tokens, shared="dense")
    for tokens in (None, (R,), (S,)):
        found[f"fp8-{tokens}"] = partial(experts, tokens=tokens, precision="fp8")
        for adapters in ((S,), (R,)):
            found[f"lora-{tokens}-{adapters}"] = partial(
                experts, tokens=tokens, adapters=adapters, lora=(8, 16)
            )
    for tokens in (R, S, Shard(1)):
        for logits in (False, True):
            found[f"module-{tokens}-{logits}"] = partial(module, tokens=tokens, logits=logits)
    if ranks == 4:
        found["grouped-2d"] = partial(grouped, ends=usual, weights=(R, S), rows=(R, R))
        found["fsdp-2d"] = fsdp_beside_expert_parallelism
        for tokens in (None, (S, R), (S, S), (R, S)):
            found[f"experts-2d-{tokens}"] = partial(
                experts, tokens=tokens, weights=(R, S), shared="dense"
            )
            for adapters in ((R, S), (R, R)):
                found[f"lora-2d-{tokens}-{adapters}"] = partial(
                    experts, tokens=tokens, weights=(R, S), adapters=adapters, lora=(8, 16)
                )
    return {name: case for name, case in found.items() if "fp8" not in name or has_fp8(device)}


if __name__ == "__main__":
    run_rank(cases)
