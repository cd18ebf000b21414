r"""What each rank of a group checks. A case runs all its collectives before it asserts anything,
so that one rank's failure does not leave the others waiting.

python tests/support/launch.py BACKEND tests/support/distributed_cases.py \
    FOLDER RANK RANKS DEVICE gloo|nccl
"""

import json
import sys
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checking import assert_same_bits, captured, dirty_allocator, strided
from exact_layer import assert_near, exact_experts
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from training_cases import DIFFERENTIABLE, OPTIONS, layer_of, named, trained, with_strays
from weight_cases import FORMATS

import grouped_moe_gemm as gmg
from grouped_moe_gemm.distributed import (
    expert_parallel,
    local_experts,
    slice_experts,
    slice_intermediate,
    tensor_parallel,
)
from grouped_moe_gemm.distributed._group import Group

MODES = "replicated", "sharded", "tensor"
BY_TOKEN, BY_EXPERT = ("hidden", "topk_weights", "topk_ids"), ("w13", "w2", "w13_bias", "w2_bias")
LIMIT = 0.015


@dataclass
class Problem:
    """A layer that every rank draws alike, and how it is spread."""

    mode: str
    whole: dict
    dy: torch.Tensor
    counts: tuple
    group: object = None

    @classmethod
    def random(
        cls, mode, device, format="dense", experts=5, counts=(9, 14, 0, 1), k=3, i=None, **options
    ):
        """`counts` is each rank's tokens where they are sharded."""
        counts = counts[: dist.get_world_size()]
        i = i or (384 if mode == "tensor" and "fp8" in format else 96)
        layer = layer_of(format, 64, i, experts, device, **options)
        inputs = with_strays(layer, sum(counts), min(k, experts))
        return cls(mode, named(layer, *inputs), layer.hidden(sum(counts)), counts)

    @property
    def experts(self):
        return self.whole["w13"].shape[0]

    def own_rows(self, tensor):
        if self.mode != "sharded":
            return tensor
        rank = dist.get_rank(self.group)
        return tensor.narrow(0, sum(self.counts[:rank]), self.counts[rank])

    def share_of(self, whole):
        """This rank's part of the arguments, or of their gradients."""
        part = whole | {n: self.own_rows(whole[n]) for n in BY_TOKEN if n in whole}
        if self.mode != "tensor":
            held = local_experts(self.experts, group=self.group)
            return part | {n: slice_experts(whole[n], held) for n in BY_EXPERT if n in whole}
        weights = {n: whole.get(n, self.whole.get(n)) for n in BY_EXPERT}
        interleaved = self.whole.get("interleaved", False)
        shard = slice_intermediate(**weights, interleaved=interleaved, group=self.group)
        return part | {n: getattr(shard, n) for n in BY_EXPERT if n in whole}

    def run(self, **arguments):
        if self.mode == "tensor":
            return tensor_parallel(**arguments, group=self.group)
        layout = {"num_experts": self.experts, "tokens": self.mode, "group": self.group}
        return expert_parallel(**layout | arguments)

    def step(self, names=DIFFERENTIABLE, run=None):
        """This rank's result, and its gradients of `names`."""
        own = self.share_of(self.whole)
        leaves = trained(own, names)
        y = (run or self.run)(**own | leaves)
        y.backward(self.own_rows(self.dy))
        return y, {name: leaf.grad for name, leaf in leaves.items()}

    def assert_as_one_process(self, y, gradients, limit=LIMIT):
        leaves = trained(self.whole)
        want = gmg.fused_experts(**self.whole | leaves)
        want.backward(self.dy)
        assert y.dtype == want.dtype
        assert_near(y, self.own_rows(want), limit)
        wanted = self.share_of({name: leaf.grad for name, leaf in leaves.items()})
        for name, gradient in gradients.items():
            assert_near(gradient, wanted[name], limit, name)


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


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


def ranks_want_different_gradients(mode, device):
    problem, rank = Problem.random(mode, device, bias=torch.float32), dist.get_rank()
    plans = [[(), ("hidden",)], [("w2_bias",), ()], [("topk_weights",), ("w13",)], [("w2",), ()]]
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
    size = gmg.ops.moe_workspace_bytes(len(own["hidden"]), 3, 64, 96, 0)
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


def autocast_and_16_bit_routing_weights(mode, device):
    problem = Problem.random(mode, device)
    problem.whole["topk_weights"] = problem.whole["topk_weights"].bfloat16()

    def run(**arguments):
        with torch.autocast(device, torch.bfloat16):
            return problem.run(
                **arguments | {n: arguments[n].float() for n in ("hidden", "w13", "w2")}
            )

    problem.assert_as_one_process(*problem.step(run=run))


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
    problem = Problem.random(mode, device)
    problem.assert_as_one_process(*problem.step(run=torch.compile(problem.run, backend="eager")))


def nan_spoils_only_its_token(mode, device, **layer):
    problem = Problem.random(mode, device, **layer)
    clean = problem.run(**problem.share_of(problem.whole))
    problem.whole["hidden"][0] = torch.nan
    y = problem.run(**problem.share_of(problem.whole))
    spoiled = problem.own_rows(problem.whole["hidden"]).isnan().any(-1)
    assert not y[spoiled].isfinite().any() and torch.equal(y[~spoiled], clean[~spoiled])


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
        ids[:, :2] = torch.tensor([0, 1], device=device)
        ids[2::7, 0] = -1
        ids[:, 2:] = ids[:, :2] + 2 * (ids[:, :2] >= 0)
        weights[:, :2].nan_to_num_(0.5)
        weights[:, 2:] = weights[:, :2]
    whole["hidden"] *= 4  # so that a w2 that fits can make the results large
    whole["topk_weights"] = weights.half()
    return problem


def in_float64(problem, name):
    """The whole layer's result, and its gradient of `name`."""
    exact = {n: x.double() for n, x in problem.whole.items() if n in DIFFERENTIABLE}
    leaves = trained(exact, [name])
    y, _ = exact_experts(**problem.whole | exact | leaves)
    return y.detach(), torch.autograd.grad(y, leaves[name], problem.dy.double())[0]


def fp16_parts_overflow_and_cancel(mode, device, **options):
    """The largest result and gradient are 60,000, so some tokens' parts fit and others' do not."""
    problem, found = cancelling(mode, device, **options), []
    problem.whole["w2"] *= 60_000 / in_float64(problem, "hidden")[0].abs().max()
    for name in ("hidden", "topk_weights"):
        problem.dy *= 60_000 / in_float64(problem, name)[1].abs().max()
        dirty_allocator(device)
        y, gradients = problem.step([name])
        found.append((name, y, gradients[name], *in_float64(problem, name)))
    with torch.no_grad():
        inferred = problem.run(**problem.share_of(problem.whole))
    for name, y, gradient, want, wanted in found:
        assert_same_bits(y, inferred)
        assert_near(y, problem.own_rows(want), LIMIT)
        assert_near(gradient, problem.own_rows(wanted), LIMIT, name)


def in_subgroups(mode, device):
    groups = [dist.new_group(ranks) for ranks in ([0, 3], [1, 2])]
    side = dist.get_rank() in (1, 2)
    torch.manual_seed(side)
    problem = Problem.random(mode, device, counts=(5, 8))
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
    problem = Problem.random(mode, device)
    with (
        mock.patch.object(Group, "runs_on_host", False),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
    ):
        step = problem.step(DIFFERENTIABLE if is_last() else ())
    assert (all_reduce.call_count, all_to_all.call_count) == (2, 0)
    problem.assert_as_one_process(*step)


def raised(call):
    try:
        call()
    except (ValueError, TypeError) as error:
        return str(error)
    return "nothing was raised"


def one_ranks_fault_raises_on_all(mode, device):
    problem, last = Problem.random(mode, device), dist.get_world_size() - 1
    own = problem.share_of(problem.whole)
    hidden, w13, out = own["hidden"], own["w13"], torch.ones_like(own["hidden"])
    narrow = {n: own[n][:, :2] for n in ("topk_weights", "topk_ids")}
    faults = [
        ({"hidden": None}, "hidden: must be a tensor; got NoneType"),
        ({"hidden": hidden.float()}, "hidden: dtype"),
        ({"hidden": hidden.to("meta")}, "hidden: must be on a device that the group serves"),
        ({"w2": own["w2"].to("meta")}, "w2: must be on the device of hidden"),
        ({"w2": own["w2"][:, :32]}, "w2: shape must be"),
        ({"topk_ids": own["topk_ids"].float()}, "topk_ids: dtype"),
        ({"topk_weights": narrow["topk_weights"]}, "topk_weights: shape"),
        ({"out": hidden}, "out: "),
        ({"out": hidden[:1, :1].clone().expand_as(hidden)}, "out: elements must not share"),
        ({"quantize_activations": True}, "quantize_activations: True needs FP8"),
        ({"activation": "tanh"}, "activation: must be one of"),
        ({"inplace": True}, "options: must be those of fused_experts; got inplace"),
        ({"activation": "gelu_tanh"}, f"on rank 0 and gelu_tanh on rank {last}"),
        (
            narrow,
            f"topk_ids: must be alike on every rank; got k = 3 on rank 0 and k = 2 on rank {last}",
        ),
    ]
    if mode == "tensor":
        faults.append(({"w2_bias": hidden.new_zeros(5, 64)}, "w2_bias: must be None except on"))
    else:
        other = {"sharded": "replicated", "replicated": "sharded"}[mode]
        faults += [
            ({"w13": torch.cat([w13, w13])}, "w13: must hold the"),
            ({"num_experts": 5.0}, "num_experts: must be an integer"),
            ({"tokens": "mine"}, 'tokens: must be "replicated" or "sharded"'),
            ({"tokens": other}, f"tokens: must be alike on every rank; got {mode} on rank 0"),
        ]
    if mode != "sharded":
        faults.append(({n: own[n][:2] for n in BY_TOKEN} | {"out": None}, "2 tokens on rank"))
    messages = [
        raised(partial(problem.run, **own | {"out": out} | (fault if is_last() else {})))
        for fault, _ in faults
    ]
    with torch.no_grad() if is_last() else nullcontext():
        without_grad = raised(partial(problem.run, **own | trained(own)))
    step = problem.step()

    for message, (_, expected) in zip(messages, faults, strict=True):
        assert expected in message, (message, expected)
        assert is_last() or f"on rank {last}" in message
    assert without_grad.startswith("grad mode: ") and without_grad.endswith(f"on rank {last}")
    assert (out == 1).all()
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
    leaves = trained(own)
    with no_synchronisation():
        y = problem.run(**own | leaves)
        y.backward(problem.dy)
    problem.assert_as_one_process(y, {name: leaf.grad for name, leaf in leaves.items()})
    with torch.no_grad():
        graph, replayed = captured(partial(problem.run, **own))
    graph.replay()
    assert_same_bits(replayed, y)


def cases(ranks, device, backend):
    """By name, each as a function of the device."""
    batches = {
        "a_rank_without_tokens": {"counts": (11, 0, 6, 3), "bias": "16-bit"},
        "no_tokens_at_all": {"counts": (0, 0, 0, 0)},
        "one_token": {"counts": (1, 0, 0, 0), "format": "nvfp4"},
        "many_tokens": {"counts": (300, 170, 0, 40), "experts": 7, "dtype": torch.float16},
    }
    layers, checks = {}, [views_buffers_and_batch_axes]
    in_fp16 = [views_buffers_and_batch_axes]
    fp16, on_input = {"dtype": torch.float16}, {"apply_router_weight_on_input": True}
    if backend == "nccl":
        found = {f"no_waiting-{m}": partial(never_waits_for_the_device, m) for m in MODES[::2]}
        found["no_waiting-fp16"] = partial(never_waits_for_the_device, "replicated", **fp16)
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
        for format in ("dense", "fp8", "nvfp4"):
            layers[f"a_rank_without_weights-{format}"] = {
                "format": format,
                "experts": ranks - 1,
                "i": {"dense": 8, "fp8": 128, "nvfp4": 32}[format],
                "bias": torch.float32,
            }
        checks += [
            ranks_want_different_gradients,
            autocast_and_16_bit_routing_weights,
            nan_spoils_only_its_token,
            one_ranks_fault_raises_on_all,
        ]
        in_fp16.append(nan_spoils_only_its_token)
        if device == "cpu":  # checkpointing and compiling take seconds to import
            modes = [checkpointed, selectively_checkpointed, transformed]
            checks += modes if ranks == 2 else [in_subgroups]
            in_fp16 += [selectively_checkpointed, transformed] if ranks == 2 else []
            found |= {"compiled": partial(compiled, "sharded")} if ranks == 2 else {}
    for mode in MODES:
        repeated = partial(same_bits_again_and_without_gradients, mode)
        found |= {f"{n}-{mode}": partial(repeated, **v) for n, v in batches.items()}
        found |= {f"{n}-{mode}": partial(as_one_process, mode, **v) for n, v in layers.items()}
        found |= {f"{check.__name__}-{mode}": partial(check, mode) for check in checks}
        found |= {f"{c.__name__}-fp16-{mode}": partial(c, mode, **fp16) for c in in_fp16}
        found[f"cancelling-{mode}"] = partial(fp16_parts_overflow_and_cancel, mode)
        found[f"cancelling-on_input-{mode}"] = partial(found[f"cancelling-{mode}"], **on_input)
    return found


def main(folder, rank, ranks, device, backend):
    dist.init_process_group(
        backend,
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=120),
    )
    outcomes = {}
    for name, case in cases(ranks, device, backend).items():
        torch.manual_seed(0)
        try:
            case(device)
            outcomes[name] = "passed"
        except (AssertionError, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    if ranks > 1:
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
