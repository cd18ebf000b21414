"""Each rank's checks that one rank's fault raises on all."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from distributed_problem import BY_TOKEN, Problem, has_fp8, is_last, raised
from training_cases import trained

import grouped_moe_gemm as gmg
from grouped_moe_gemm.distributed import slice_experts


def one_ranks_fault_raises_on_all(mode, device):
    problem, last = Problem.random(mode, device), dist.get_world_size() - 1
    own = problem.share_of(problem.whole)
    hidden, w13, out = own["hidden"], own["w13"], torch.ones_like(own["hidden"])
    narrow = {n: own[n][:, :2] for n in ("topk_weights", "topk_ids")}
    expert = [slice_experts(problem.whole[name], [0]) for name in ("w13", "w2")]
    a13, b13 = w13[:, :8], w13[..., :8]
    lora = gmg.LoRA(a13, b13, None, None)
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
        ({"inplace": True}, "out, workspace; got inplace"),
        ({"shared": expert}, "shared: must be a SharedExpert"),
        ({"shared": gmg.SharedExpert(*expert, hidden.new_ones(8))}, "shared_gate: shape must be"),
        ({"shared": gmg.SharedExpert(*expert)}, "shared: must be alike on every rank; got None on"),
        ({"batch_invariant": 1}, "batch_invariant: must be True or False"),
        ({"batch_invariant": True}, "batch_invariant: must be alike on every rank"),
        ({"hidden_scale": hidden[:, :1].float()}, "hidden: dtype must be"),
        ({"precision": "fp4"}, 'precision: must be None or "fp8"'),
        ({"precision": "fp8", "hidden_scale": hidden}, "precision: must be None with a hidden_s"),
        ({"precision": "fp8", "w13": gmg.Fp8Weight.quantize(w13)}, "w13: must be a tensor to"),
        ({"out_dtype": torch.float16, "out": None}, "out_dtype: must be hidden's"),
        ({"activation": "gelu_tanh"}, f"on rank 0 and gelu_tanh on rank {last}"),
        (
            narrow,
            f"topk_ids: must be alike on every rank; got k = 3 on rank 0 and k = 2 on rank {last}",
        ),
    ]
    if has_fp8(device):
        faults.append(({"precision": "fp8"}, "precision: must be alike on every rank; got None on"))
    if mode == "tensor":
        faults.append(({"w2_bias": hidden.new_zeros(5, 64)}, "w2_bias: must be None except on"))
        faults.append(({"lora": lora}, "lora: must be None in tensor_parallel"))
    else:
        other = {"sharded": "replicated", "replicated": "sharded"}[mode]
        faults += [
            ({"w13": torch.cat([w13, w13])}, "w13: must hold the"),
            ({"lora": (a13, b13)}, "lora: must be a LoRA or None"),
            ({"lora": gmg.LoRA(a13[:0], b13[:0], None, None)}, "lora_a13: shape must be"),
            ({"lora": lora, "precision": "fp8"}, "precision: must be None with lora"),
            ({"lora": lora, "batch_invariant": True}, "batch_invariant: must be False with lora"),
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


def ranks_compare_activations_and_shared_experts(mode, device):
    def message(usual, last):
        torch.manual_seed(0)
        problem = Problem.random(mode, device, **last if is_last() else usual)
        return raised(partial(problem.run, **problem.share_of(problem.whole)))

    pairs = [
        ("gelu", "gelu_tanh"),
        ("silu", "silu_no_mul"),
        ("gelu_no_mul", "gelu_tanh_no_mul"),
        (gmg.SiTU(2), gmg.SiTU(2, 3)),
        ("swiglustep", gmg.SwiGLUStep(6)),
        (gmg.SwiGLU(7), gmg.SwiGLUStep(7)),
    ]
    activations = [message({"activation": a}, {"activation": b}) for a, b in pairs]
    same = message({"activation": "situ"}, {"activation": gmg.SiTU()})
    shared = {"shared": "dense"}
    gates, widths = (message(shared, shared | other) for other in ({"gate": None}, {"s": 32}))
    assert all(text.startswith("activation: must be alike") for text in activations), activations
    assert same == "nothing was raised"
    assert "with a gate on rank 0" in gates and "without a gate on rank" in gates
    assert ("S = 96" in widths and "S = 32" in widths) == (mode != "tensor")  # slices may be uneven
