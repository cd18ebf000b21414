r"""What each rank of a group checks. A case runs all its collectives before it asserts anything,
so that one rank's failure does not leave the others waiting.

python tests/support/launch.py BACKEND tests/support/distributed_cases.py \
    FOLDER RANK RANKS DEVICE gloo|nccl
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checking import assert_same_bits, captured, dirty_allocator, strided
from distributed_faults import (
    one_ranks_fault_raises_on_all,
    ranks_compare_activations_and_shared_experts,
)
from distributed_numerics import (
    batch_invariant,
    fp8_input,
    fp16_parts_overflow_and_cancel,
    fp32_weights_get_the_unrounded_sums,
    invariant_sums_follow_the_order_of_the_ranks,
    trains_in_fp8,
)
from distributed_problem import (
    BY_TOKEN,
    DIFFERENTIABLE,
    LIMIT,
    MODES,
    SHARED,
    Problem,
    has_fp8,
    is_last,
    with_options,
)
from exact_layer import assert_near
from ranks import run_rank
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from training_cases import OPTIONS, trained
from weight_cases import FORMATS

import grouped_moe_gemm as gmg
from grouped_moe_gemm.distributed import local_experts
from grouped_moe_gemm.distributed._group import Group


def as_one_process(mode, device, limit=LIMIT, **layer):
    problem = Problem.random(mode, device, **layer)
    problem.assert_as_one_process(*problem.step(), limit)


def same_bits_again_and_without_gradients(mode, device, **layer):
    problem = Problem.random(mode, device, **layer)
    y, gradients = problem.step()
    dirty_allocator(device)
    again, gradients_again = problem.step()
    with torch.no_grad():
        inferred = problem.run(**problem.share_of(problem.whole))
    problem.assert_as_one_process(y, gradients)
    assert {"hidden", "topk_weights"} <= gradients.keys() and not inferred.requires_grad
    assert_same_bits(again, y), assert_same_bits(inferred, y)
    for name, gradient in gradients.items():
        assert_same_bits(gradients_again[name], gradient)


def ranks_want_different_gradients(mode, device, **layer):
    problem, rank = Problem.random(mode, device, bias=torch.float32, **layer), dist.get_rank()
    plans = [[(), ("hidden",)], [("w2_bias",), ()], [("topk_weights",), ("w13",)], [("w2",), ()]]
    if "shared" in layer:
        plans += [[("shared_gate",), ()], [("hidden",), ("shared_w2",)], [(), ("shared_w13",)]]
    if "lora" in layer:
        plans += [[("lora_a13",), ()], [("lora_b13",), ("lora_a2", "lora_b2")]]
    steps = [problem.step(plan[rank % 2]) for plan in plans]
    # Asking for one gradient must not prune the collectives that others wait in.
    own = problem.share_of(problem.whole)
    leaves, name = trained(own), ("hidden", "w2")[rank % 2]
    y = problem.run(**own | leaves)
    steps.append((y, {name: torch.autograd.grad(y, leaves[name], problem.own_rows(problem.dy))[0]}))
    for step in steps:
        problem.assert_as_one_process(*step)


def views_buffers_and_batch_axes(mode, device, **layer):
    problem = Problem.random(mode, device, counts=(2, 70, 0, 4), **layer)
    own = problem.share_of(problem.whole)
    views = {n: strided(own[n]).unflatten(0, (len(own[n]) // 2, 2)) for n in BY_TOKEN}
    views["topk_ids"] = views["topk_ids"].long()
    rank = max(layer.get("lora", [0]))
    size = gmg.ops.moe_workspace_bytes(len(own["hidden"]), 3, 64, 96, 0, layer.get("s"), rank)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
    out = strided(torch.full_like(views["hidden"], torch.nan))
    returned = problem.run(**own | views, out=out, workspace=workspace)
    leaves = trained(views)
    y = problem.run(**own | views | leaves, workspace=workspace)
    y.mul_(1).backward(problem.own_rows(problem.dy).view(y.shape))
    assert returned is out and not out.requires_grad
    assert_same_bits(out, y)
    gradients = {name: leaf.grad.flatten(0, 1) for name, leaf in leaves.items()}
    problem.assert_as_one_process(y.flatten(0, 1), gradients)


def autocast_and_16_bit_routing_weights(mode, device, **layer):
    problem = Problem.random(mode, device, **layer)
    problem.whole["topk_weights"] = problem.whole["topk_weights"].bfloat16()

    def run(**arguments):
        names = arguments.keys() & {"hidden", "w13", "w2", "shared_w13", "shared_w2"}
        with torch.autocast(device, torch.bfloat16):
            return problem.run(**arguments | {n: arguments[n].float() for n in names})

    (y, gradients), (plain, _) = problem.step(run=run), problem.step()
    problem.assert_as_one_process(y, gradients)
    assert_same_bits(y, plain)  # so an FP32 gate was not rounded


def after_an_fp32_router(mode, device):
    """With sharded tokens, replicated parameters' gradients add up to one process's."""
    problem = Problem.random(mode, device, shared="dense")
    whole = problem.whole | {"router": torch.randn(problem.experts, 64).to(device) / 8}
    names = ("router", "shared_gate") if mode == "tensor" else ("router", *SHARED)

    def gradients(layer, given, dy):
        leaves = trained(given, names)
        given = given | leaves
        with torch.autocast(device, torch.bfloat16):
            slots = gmg.route(given["hidden"], given.pop("router"), gmg.Routing(3))
            y = layer(**with_options(given | dict(zip(BY_TOKEN[1:], slots, strict=True))))
        return torch.autograd.grad(y, list(leaves.values()), dy)

    found = gradients(problem.run, problem.share_of(whole), problem.own_rows(problem.dy))
    totals = [gradient.to("cpu", torch.float32, copy=True) for gradient in found]
    for total in totals if mode == "sharded" else ():
        dist.all_reduce(total)
    wanted = gradients(gmg.fused_experts, whole, problem.dy)
    assert found[0].dtype == torch.float32
    for name, total, want in zip(names, totals, wanted, strict=True):
        assert_near(total, want.cpu(), LIMIT, name)


def checkpointed(mode, device):
    problem = Problem.random(mode, device)
    step = problem.step(run=partial(checkpoint, problem.run, use_reentrant=False))
    problem.assert_as_one_process(*step)


def selectively_checkpointed(mode, device, **layer):
    """The policy also asks to save the collectives, which only write into their arguments."""
    problem = Problem.random(mode, device, **layer)
    contexts = partial(
        create_selective_checkpoint_contexts, lambda _, op, *args, **kwargs: op.namespace != "aten"
    )

    def squared(**arguments):
        return problem.run(**arguments).square()

    want = problem.step(run=squared)
    got = problem.step(run=partial(checkpoint, squared, use_reentrant=False, context_fn=contexts))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def transformed(mode, device, **layer):
    problem = Problem.random(mode, device, **layer)
    own, dy = problem.share_of(problem.whole), problem.own_rows(problem.dy)
    inputs = {name: own[name] for name in DIFFERENTIABLE if name in own}

    def run(inputs):
        return problem.run(**own | inputs)

    y, backward = torch.func.vjp(run, inputs)
    (by_vjp,) = backward(dy)
    by_grad = torch.func.grad(lambda inputs: (run(inputs) * dy).sum())(inputs)
    with pytest.raises(NotImplementedError, match="no gradients"):
        torch.func.grad(lambda inputs: run(inputs | {"out": torch.empty_like(dy)}).sum())(inputs)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(run, (inputs,), (inputs,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        run({"hidden": forward_ad.make_dual(own["hidden"], dy)})
    problem.assert_as_one_process(y, by_vjp)
    problem.assert_as_one_process(y, by_grad)


def compiled(mode, device):
    problem = Problem.random(mode, device, shared="dense")
    problem.assert_as_one_process(*problem.step(run=torch.compile(problem.run, backend="eager")))


def nan_spoils_only_its_token(mode, device, **layer):
    problem = Problem.random(mode, device, **layer)
    clean = problem.run(**problem.share_of(problem.whole))
    problem.whole["hidden"][0] = torch.nan
    y = problem.run(**problem.share_of(problem.whole))
    spoiled = problem.own_rows(problem.whole["hidden"]).isnan().any(-1)
    assert not y[spoiled].isfinite().any() and torch.equal(y[~spoiled], clean[~spoiled])


def in_subgroups(mode, device):
    groups = [dist.new_group(ranks) for ranks in ([0, 3], [1, 2])]
    side = dist.get_rank() in (1, 2)
    torch.manual_seed(side)
    problem = Problem.random(mode, device, counts=(5, 8), shared="dense", batch_invariant=side)
    problem.group = groups[side]
    problem.assert_as_one_process(*problem.step())
    with pytest.raises(ValueError, match="group: must be None or a process group that holds"):
        local_experts(4, group=groups[not side])


def a_token_goes_once_to_each_rank_that_needs_it(device):
    ranks = dist.get_world_size()
    problem = Problem.random("sharded", device, experts=3 * ranks, counts=(4,) * 4)
    ids = [[0, 1, 2], [1, 3 * ranks - 1, 1], [-1, 3 * ranks, -5], [-1, 3, 4]]
    problem.whole["topk_ids"] = torch.tensor(ids * ranks, device=device)
    problem.whole["topk_weights"].fill_(0.5)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        y = problem.run(**problem.share_of(problem.whole))
    sent = [call.args[3] for call in spy.call_args_list if call.args[1].dtype == y.dtype]
    assert sent[0] == {2: [2, 2], 4: [2, 1, 0, 1]}[ranks]
    assert (y[2] == 0).all() and not y.requires_grad
    problem.assert_as_one_process(y, {})


def as_under_nccl(mode, device):
    """Where ranks do not compare their calls, each pass is one all-reduce and nothing else."""
    problem = Problem.random(mode, device, shared="dense")
    with (
        mock.patch.object(Group, "runs_on_host", False),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
    ):
        step = problem.step(DIFFERENTIABLE if is_last() else ())
    assert (all_reduce.call_count, all_to_all.call_count) == (2, 0)
    problem.assert_as_one_process(*step)


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def never_waits_for_the_device(mode, device, **layer):
    problem = Problem.random(mode, device, bias=torch.float32, **layer)
    problem.step()
    own = problem.share_of(problem.whole)
    leaves = trained(own, DIFFERENTIABLE)
    with no_synchronisation():
        y = problem.run(**own | leaves)
        y.backward(problem.dy)
    problem.assert_as_one_process(y, {name: leaf.grad for name, leaf in leaves.items()})
    with torch.no_grad():
        graph, replayed = captured(partial(problem.run, **own))
    graph.replay()
    assert_same_bits(replayed, y)


ROUNDING = {"format": "fp8", "quantize_activations": True}
INVARIANT = {
    "plain": {},
    "shared": {"shared": "dense"},
    "fp8": ROUNDING | {"shared": "fp8"},
    "fp16": {"dtype": torch.float16, "apply_router_weight_on_input": True, "shared": "nvfp4"},
}
FP8_INPUTS = {
    "by_row": {"by_row": True, "shared": "dense", "gate": None},
    "rounding": ROUNDING | {"shared": "fp8", "limit": 0.06},
    "few_weights": {"format": "nvfp4", "experts": 1, "i": 32, "shared": "dense", "s": 8},
}


def shared_layers(ranks):
    layers = {format: {"format": format, "shared": format} for format in FORMATS}
    layers |= {name: options | {"shared": "dense", "s": 40} for name, options in OPTIONS.items()}
    activations = "gelu", gmg.SiTU(2, 3), gmg.SwiGLUStep(3.3), "silu_no_mul", "gelu_no_mul"
    layers |= {str(a): {"activation": a, "shared": "dense"} for a in activations}
    few = {"experts": ranks - 1, "i": 128, "shared": "fp8", "s": 512}
    layers |= {
        "ungated_fp8": {"activation": "gelu_tanh_no_mul", "format": "fp8", "shared": "nvfp4"},
        "no_gate": {"shared": "dense", "gate": None},
        "16_bit_gate": {"shared": "dense", "gate": torch.bfloat16},
        "fp8_activations-dense": ROUNDING | {"shared": "dense", "limit": 0.06},
        "fp8_activations-int4": ROUNDING | {"format": "int4", "shared": "int4", "limit": 0.06},
        "no_routed_weights": few | {"format": "fp8"},
        "no_routed_weights-fp8_activations": few | ROUNDING | {"limit": 0.06},
        "no_slice": {"shared": "nvfp4", "s": 32},
        "no_weights-fp16": {"experts": 1, "i": 8, "shared": "dense", "dtype": torch.float16},
    }
    return {f"shared-{name}": layer for name, layer in layers.items()}


def adapter_cases(ranks, device):
    lora, fp16 = {"lora": (8, 16)}, {"dtype": torch.float16}
    shared = {"shared": "dense", "s": 64}
    layers = {format: {"format": format} for format in ("dense", "fp8", "nvfp4", "int4")} | {
        "gpt_oss": OPTIONS["gpt_oss"] | {"format": "mxfp4"},
        "mapped": OPTIONS["gelu_mapped"],
        "on_input": OPTIONS["on_input"] | fp16,
        "one_pair": {"lora": (0, 5)},
        "shared": shared,
        "shared-fp16": shared | fp16,
        "no_tokens": {"counts": (0, 0, 0, 0)},
        "a_rank_without_weights": shared | {"format": "nvfp4", "experts": ranks - 1},
    }
    overflows, unrounded = fp16_parts_overflow_and_cancel, fp32_weights_get_the_unrounded_sums
    found = {
        n: partial(same_bits_again_and_without_gradients, **lora | v) for n, v in layers.items()
    }
    checks = [views_buffers_and_batch_axes, ranks_want_different_gradients, unrounded]
    checks += [transformed, selectively_checkpointed] * (ranks == 2 and device == "cpu")
    found |= {check.__name__: partial(check, **lora | shared) for check in checks}
    return found | {
        "fp32": partial(unrounded, **lora, autocasts=False),
        "cancelling": partial(overflows, **lora),
        "cancelling-on_input": partial(overflows, **lora, apply_router_weight_on_input=True),
        "cancelling-shared": partial(overflows, **lora, shared="dense"),
    }


def precision_cases(ranks, device):
    fp8, fp16, shared = {"precision": "fp8"}, {"dtype": torch.float16}, {"shared": "dense"}
    layers = {
        "plain": {},
        "transposed": {"format": "transposed", "bias": torch.float32},
        "on_input": OPTIONS["on_input"] | fp16,
        "shared": shared,
        "shared-fp16": shared | fp16,
        "invariant": shared | {"batch_invariant": True},
        "no_tokens": shared | {"counts": (0, 0, 0, 0)},
        "a_rank_without_weights": shared | {"experts": ranks - 1, "i": 8},
    }
    unrounded = fp32_weights_get_the_unrounded_sums
    found = {
        "fp32": partial(unrounded, **shared),
        "fp32-fp16": partial(unrounded, **shared | fp16),
        "fp32-a_rank_without_weights": partial(unrounded, **layers["a_rank_without_weights"]),
    }
    if not has_fp8(device):
        return found
    found |= {f"fp8-{name}": partial(trains_in_fp8, **layer) for name, layer in layers.items()}
    if ranks == 2 and device == "cpu":
        found["fp8-checkpointed"] = partial(selectively_checkpointed, **fp8 | shared)
        found["fp8-transformed"] = partial(transformed, **fp8, i=256)
    return found | {
        "fp8-cancelling": partial(fp16_parts_overflow_and_cancel, peak=40_000, limit=0.25, **fp8),
        "fp32-fp8": partial(unrounded, **fp8 | shared, autocasts=False),
    }


def cases(ranks, device, backend):
    """By name, each as a function of the device."""
    batches = {
        "a_rank_without_tokens": {"counts": (11, 0, 6, 3), "bias": "16-bit"},
        "no_tokens_at_all": {"counts": (0, 0, 0, 0)},
        "one_token": {"counts": (1, 0, 0, 0), "format": "nvfp4"},
        "many_tokens": {"counts": (300, 170, 0, 40), "experts": 7, "dtype": torch.float16},
    }
    shared = {"shared": "dense", "s": 64}  # too narrow to join, so training has inference's bits
    batches |= {f"shared-{name}": batch | shared for name, batch in batches.items()}
    layers, checks = {}, [views_buffers_and_batch_axes]
    in_fp16, beside_shared = [views_buffers_and_batch_axes], [views_buffers_and_batch_axes]
    fp16, on_input = {"dtype": torch.float16}, {"apply_router_weight_on_input": True}
    if backend == "nccl":
        found = {f"no_waiting-{m}": partial(never_waits_for_the_device, m) for m in MODES[::2]}
        found["no_waiting-fp16"] = partial(never_waits_for_the_device, "replicated", **fp16)
        for mode in MODES[::2]:
            check = partial(never_waits_for_the_device, mode, **shared)
            found[f"no_waiting-shared-{mode}"] = partial(check, **fp16)
            found[f"no_waiting-invariant-{mode}"] = partial(check, batch_invariant=True)
    else:
        found = {"sent_once": a_token_goes_once_to_each_rank_that_needs_it}
        found |= {f"as_under_nccl-{m}": partial(as_under_nccl, m) for m in MODES[::2]}
        layers |= {format: {"format": format} for format in FORMATS}
        layers |= OPTIONS | {
            "gpt_oss_mxfp4": OPTIONS["gpt_oss"] | {"format": "mxfp4"},
            "fp16_no_tokens": fp16 | {"counts": (0, 0, 0, 0)},
            "fp16_a_rank_without_weights": fp16 | on_input | {"experts": ranks - 1, "i": 8},
            "mixed_formats": {"format": ("fp8_channel", "dense")},
            # Each rank rounds its own columns, so their FP8 values are not one process's.
            "fp8_activations": {"format": "fp8", "quantize_activations": True, "limit": 0.06},
        }
        for format in ("dense", "fp8", "nvfp4", "int4"):
            layers[f"a_rank_without_weights-{format}"] = {
                "format": format,
                "experts": ranks - 1,
                "i": {"dense": 8, "fp8": 128}.get(format, 32),
                "bias": torch.float32,
            }
        layers |= shared_layers(ranks)
        for mode in MODES:
            found |= {
                f"fp8_input-{n}-{mode}": partial(fp8_input, mode, **v)
                for n, v in FP8_INPUTS.items()
            }
            found |= {
                f"precision-{n}-{mode}": partial(case, mode)
                for n, case in precision_cases(ranks, device).items()
            }
        for mode in MODES[:2]:
            found |= {
                f"lora-{n}-{mode}": partial(case, mode)
                for n, case in adapter_cases(ranks, device).items()
            }
        checks += [
            ranks_want_different_gradients,
            autocast_and_16_bit_routing_weights,
            nan_spoils_only_its_token,
            one_ranks_fault_raises_on_all,
            ranks_compare_activations_and_shared_experts,
            after_an_fp32_router,
        ]
        checks += [invariant_sums_follow_the_order_of_the_ranks] * (ranks == 4)
        beside_shared += [
            ranks_want_different_gradients,
            autocast_and_16_bit_routing_weights,
            nan_spoils_only_its_token,
        ]
        in_fp16.append(nan_spoils_only_its_token)
        if device == "cpu":  # checkpointing and compiling take seconds to import
            modes = [checkpointed, selectively_checkpointed, transformed]
            checks += modes if ranks == 2 else [in_subgroups]
            in_fp16 += [selectively_checkpointed, transformed] if ranks == 2 else []
            beside_shared += modes[1:] if ranks == 2 else []
            found |= {"compiled": partial(compiled, "sharded")} if ranks == 2 else {}
    for mode in MODES:
        repeated = partial(same_bits_again_and_without_gradients, mode)
        found |= {f"{n}-{mode}": partial(repeated, **v) for n, v in batches.items()}
        found |= {f"{n}-{mode}": partial(as_one_process, mode, **v) for n, v in layers.items()}
        found |= {f"{check.__name__}-{mode}": partial(check, mode) for check in checks}
        found |= {f"{c.__name__}-fp16-{mode}": partial(c, mode, **fp16) for c in in_fp16}
        found[f"cancelling-{mode}"] = partial(fp16_parts_overflow_and_cancel, mode)
        found[f"cancelling-on_input-{mode}"] = partial(found[f"cancelling-{mode}"], **on_input)
        found[f"cancelling-shared-{mode}"] = partial(found[f"cancelling-{mode}"], shared="dense")
        found |= {f"{c.__name__}-shared-{mode}": partial(c, mode, **shared) for c in beside_shared}
        found |= {
            f"{c.__name__}-shared-fp16-{mode}": partial(c, mode, **shared | fp16) for c in in_fp16
        }
        found |= {
            f"invariant-{n}-{mode}": partial(batch_invariant, mode, **v)
            for n, v in INVARIANT.items()
        }
    return found


if __name__ == "__main__":
    run_rank(cases)
