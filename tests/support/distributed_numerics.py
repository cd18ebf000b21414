"""Each rank's checks of FP16's range, batch invariance, FP8 and FP32 gradients."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from block_cases import fp8_rows
from checking import assert_same_bits, dirty_allocator, relative_error
from distributed_problem import (
    BY_TOKEN,
    DIFFERENTIABLE,
    LIMIT,
    SHARED,
    Problem,
    is_last,
    raised,
    with_options,
)
from exact_layer import assert_near, exact_experts
from training_cases import ADAPTERS, trained

import grouped_moe_gemm as gmg
from grouped_moe_gemm._cpu import experts as cpu_experts


def cancelling(mode, device, **options):
    """An FP16 layer whose second half takes back three quarters of what its first half gives."""
    problem = Problem.random(mode, device, experts=4, k=4, dtype=torch.float16, **options)
    whole = problem.whole
    w13, w2, weights, ids = (whole[n] for n in ("w13", "w2", "topk_weights", "topk_ids"))
    if mode == "tensor":
        rows = w13.unflatten(1, (2, 2, -1))
        rows[:, :, 1], w2[..., 48:] = rows[:, :, 0], w2[..., :48] * -0.75
    else:
        w13[2:], w2[2:] = w13[:2], w2[:2] * -0.75
        for name in whole.keys() & ADAPTERS:
            whole[name][2:] = whole[name][:2] * (-0.75 if name == "lora_b2" else 1)
        ids[:, :2] = torch.tensor([0, 1], device=device)
        ids[2::7, 0] = -1
        ids[:, 2:] = ids[:, :2] + 2 * (ids[:, :2] >= 0)
        weights[:, :2].nan_to_num_(0.5)
        weights[:, 2:] = weights[:, :2]
    if "shared_gate" in whole:  # it stands in for expert 0, with a weight near 0.5
        whole["shared_w13"], whole["shared_w2"] = w13[:1].clone(), w2[:1].clone()
        whole["shared_gate"] /= 64
        if mode != "tensor":
            ids[:, 0], ids[:, 2], weights[:, 2] = -1, 2, 0.5
    whole["hidden"] *= 4  # so that a w2 that fits can make the results large
    whole["topk_weights"] = weights.half()
    return problem


def in_float64(problem, name):
    """The whole layer's result, and its gradient of `name`."""
    exact = {n: x.double() for n, x in problem.whole.items() if n in DIFFERENTIABLE}
    leaves = trained(exact, [name])
    given = problem.whole | exact | leaves
    w13, w2, gate = (given.pop(n, None) for n in SHARED)
    given.pop("precision", None)
    y, _ = exact_experts(**given)
    if gate is not None:
        gates = (given["hidden"] @ gate).sigmoid()[:, None]
        y = y + exact_experts(given["hidden"], w13, w2, gates, torch.zeros_like(gates).int())[0]
    return y.detach(), torch.autograd.grad(y, leaves[name], problem.dy.double())[0]


def fp16_parts_overflow_and_cancel(mode, device, peak=60_000, limit=LIMIT, **options):
    """The largest result and gradient are `peak`, so some tokens' parts fit and others' do not."""
    problem, found = cancelling(mode, device, **options), []
    factor = peak / in_float64(problem, "hidden")[0].abs().max()
    for name in problem.whole.keys() & {"w2", "shared_w2", "lora_b2"}:
        problem.whole[name] *= factor
    for name in ("hidden", "topk_weights"):
        problem.dy *= peak / in_float64(problem, name)[1].abs().max()
        dirty_allocator(device)
        y, gradients = problem.step([name])
        found.append((name, y, gradients[name], *in_float64(problem, name)))
    with torch.no_grad():
        inferred = problem.run(**problem.share_of(problem.whole))
    for name, y, gradient, want, wanted in found:
        assert_same_bits(y, inferred)
        assert_near(y, problem.own_rows(want), limit)
        assert_near(gradient, problem.own_rows(wanted), limit, name)


def fp32_weights_get_the_unrounded_sums(mode, device, autocasts=True, **layer):
    """Without autocast, FP32 serves for adapters, and for all weights in FP8."""
    problem = Problem.random(mode, device, **layer)
    narrow_y, narrow = problem.step()
    weights = ("w13", "w2", *SHARED[:2]) if autocasts or "precision" in layer else ()
    names = problem.whole.keys() & {*weights, *ADAPTERS}
    problem.whole |= {name: problem.whole[name].float() for name in names}
    with torch.autocast(device, narrow_y.dtype, enabled=autocasts):
        y, wide = problem.step()
        with torch.no_grad():
            inferred = problem.run(**problem.share_of(problem.whole))
    assert_same_bits(y, narrow_y)
    assert_near(inferred, y, 0.06 if "precision" in layer else LIMIT)
    for name, gradient in wide.items():
        # A GPU has another kernel for FP32 gradients, whose sums may round the other way.
        error = relative_error(gradient.to(narrow[name].dtype), narrow[name])
        assert error <= (0 if device == "cpu" else 1e-3), name
    for name in names:
        assert wide[name].dtype == torch.float32
        assert (wide[name] != narrow[name]).any() == wide[name].any(), name


def trains_in_fp8(mode, device, **layer):
    """Slices are whole blocks of 128, so that the ranks round as one process does."""
    width = 128 * dist.get_world_size() if mode == "tensor" else 128
    problem = Problem.random(mode, device, **{"i": width, "precision": "fp8"} | layer)
    y, gradients = problem.step()
    own = problem.share_of(problem.whole)
    out = problem.run(**own, out=torch.full_like(y, torch.nan))
    in_16_bits = problem.run(**own | {"precision": None})
    # A whole shared expert's gradients are scaled over this rank's tokens alone.
    apart = {n: gradients.pop(n) for n in SHARED[:2] if n in gradients and mode == "sharded"}
    # A GPU's kernels depend on the batch, and a last bit may decide a code.
    limit = LIMIT if device == "cpu" else 0.06
    problem.assert_as_one_process(y, gradients, limit)
    problem.assert_as_one_process(y, apart, 0.08)
    assert_near(out, y, limit)
    assert not y.any() or 0.01 < relative_error(y, in_16_bits) < 0.12


def batch_invariant(mode, device, **layer):
    """Tokens keep their bits in another order, among fewer, and in inference."""
    problem = Problem.random(mode, device, counts=(150, 40, 0, 9), batch_invariant=True, **layer)
    whole, ranks, found = problem.whole, dist.get_world_size(), []
    with mock.patch.object(cpu_experts, "_sum_of_slots", wraps=cpu_experts._sum_of_slots) as spy:
        y = problem.run(**problem.share_of(whole)).detach()
    step = problem.step()
    for count in (1, 3, 37):  # of rank 0's tokens, which every rank then has
        rows = torch.randperm(150)[:count].to(device)
        few = {name: whole[name][rows].repeat(ranks, 1).flip(0) for name in BY_TOKEN}
        fewer = Problem(mode, whole | few, problem.dy, (count,) * ranks)
        with torch.no_grad():
            found.append((rows, fewer.run(**fewer.share_of(fewer.whole))[:count].flip(0)))
    problem.assert_as_one_process(*step, 0.06 if layer.get("quantize_activations") else LIMIT)
    assert_same_bits(step[0], y)
    if device == "cpu":  # whose sums seldom differ enough to show in 16 bits
        assert {call.args[2] for call in spy.call_args_list} == {True}
    if mode != "sharded" or dist.get_rank() == 0:
        for rows, got in found:
            assert_same_bits(got, y[rows])


def invariant_sums_follow_the_order_of_the_ranks(mode, device):
    """Rank 2 takes back a term so large that FP32 has lost rank 1's in it, but not yet rank 3's."""
    problem = Problem.random(mode, device, experts=4, k=4, batch_invariant=True)
    whole = problem.whole
    whole["topk_weights"].fill_(0.5), whole["topk_ids"].copy_(torch.arange(4))
    w13, w2 = whole["w13"], whole["w2"]
    if mode == "tensor":
        w13, w2 = w13.unflatten(1, (2, 4, -1)).movedim(2, 0), w2.unflatten(2, (4, -1)).movedim(2, 0)
    w2[0] *= 2.0**60
    w13[2], w2[2] = w13[0], -w2[0]
    y = problem.run(**problem.share_of(whole))
    w2[:3] = 0
    assert_same_bits(y, problem.own_rows(gmg.fused_experts(**whole)))


def fp8_input(mode, device, by_row=False, limit=LIMIT, **layer):
    problem = Problem.random(mode, device, h=256, **layer)
    whole = problem.whole
    whole["hidden"], scale, _ = fp8_rows(whole["hidden"], by_row)
    whole["hidden_scale"] = scale.T.contiguous().T
    own = problem.share_of(whole)
    out = torch.full_like(own["hidden"], torch.nan, dtype=torch.bfloat16)
    problem.run(**own, out=out, out_dtype=torch.bfloat16)
    y = problem.run(**own | trained(own, ["topk_weights"]))
    refusals = [
        raised(partial(problem.run, **own | (fault if is_last() else {})))
        for fault in ({"out_dtype": torch.float16}, {"out": out.half()}, {"hidden_scale": None})
    ]
    other = own | {"hidden_scale": own["hidden_scale"].new_ones(len(y), 2 if by_row else 1)}
    refusals.append(raised(partial(problem.run, **other if is_last() else own)))
    assert_same_bits(out, y)
    assert_near(y, problem.own_rows(gmg.fused_experts(**with_options(whole))), limit)
    with pytest.raises(NotImplementedError, match="no gradients"):
        y.sum().backward()
    starts = (
        "out_dtype: must be torch.bf",
        "out: dtype must be torch.bf",
        "hidden_scale: must be a t",
    )
    for message, start in zip(refusals, (*starts, "hidden_scale: must be alike"), strict=True):
        assert message.startswith(start), message
