"""A layer that is spread over the ranks, and what one process makes of it."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from exact_layer import assert_near
from training_cases import ADAPTERS, layer_of, named, trained, with_adapters, with_strays
from training_cases import TRAINABLE as ROUTED

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime.support import has_hopper_kernels
from grouped_moe_gemm.distributed import (
    expert_parallel,
    local_experts,
    slice_experts,
    slice_intermediate,
    slice_shared_expert,
    tensor_parallel,
)

MODES = "replicated", "sharded", "tensor"
BY_TOKEN, BY_EXPERT = ("hidden", "topk_weights", "topk_ids"), ("w13", "w2", "w13_bias", "w2_bias")
SHARED = "shared_w13", "shared_w2", "shared_gate"
LORA = *ADAPTERS, "lora_scale"
DIFFERENTIABLE = *ROUTED, *SHARED
LIMIT = 0.015


def with_options(arguments):
    """The values of `SHARED` and of `LORA` become those options."""
    options = {}
    if "shared_w13" in arguments:
        options["shared"] = gmg.SharedExpert(*map(arguments.get, SHARED))
    if "lora_scale" in arguments:
        options["lora"] = gmg.LoRA(*map(arguments.get, LORA))
    return options | {name: one for name, one in arguments.items() if name not in SHARED + LORA}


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
        cls, mode, device, format="dense", experts=5, counts=(9, 14, 0, 1), k=3, h=64, i=None,
        shared=None, s=None, gate=torch.float32, lora=None, precision=None, **options,
    ):  # fmt: skip
        """`counts` is each rank's tokens where they are sharded. `shared` is the format of a shared
        expert of width `s`, and `gate` is a dtype or None. `lora` has the adapters' two ranks.
        """
        counts = counts[: dist.get_world_size()]
        i = i or (384 if mode == "tensor" and "fp8" in format else 96)
        layer = layer_of(format, h, i, experts, device, **options)
        inputs = with_strays(layer, sum(counts), min(k, experts))
        whole = named(layer, *inputs)
        if lora:
            whole = with_adapters(layer, whole, lora)
        if precision:
            whole["precision"] = precision
        if shared:
            own = {name: options[name] for name in ("activation", "interleaved") if name in options}
            alone = layer_of(shared, h, s or i, 1, device, layer.dtype, **own)
            whole["shared_w13"], whole["shared_w2"] = alone.weights
            if gate:
                whole["shared_gate"] = (torch.randn(h) / h**0.5).to(device, gate)
        return cls(mode, whole, layer.hidden(sum(counts)), counts)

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
        part = whole | {
            n: self.own_rows(whole[n]) for n in (*BY_TOKEN, "hidden_scale") if n in whole
        }
        if self.mode != "tensor":
            held = local_experts(self.experts, group=self.group)
            names = whole.keys() & {*BY_EXPERT, *ADAPTERS}
            return part | {n: slice_experts(whole[n], held) for n in names}
        weights = {n: whole.get(n, self.whole.get(n)) for n in BY_EXPERT}
        interleaved = self.whole.get("interleaved", False)
        shard = slice_intermediate(**weights, interleaved=interleaved, group=self.group)
        if shared := with_options(self.whole | whole).get("shared"):
            shared = slice_shared_expert(shared, interleaved=interleaved, group=self.group)
            part |= {n: getattr(shared, n.removeprefix("shared_")) for n in SHARED if n in whole}
        return part | {n: getattr(shard, n) for n in BY_EXPERT if n in whole}

    def run(self, **arguments):
        arguments = with_options(arguments)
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
        leaves = trained(self.whole, DIFFERENTIABLE)
        want = gmg.fused_experts(**with_options(self.whole | leaves))
        assert y.dtype == want.dtype
        assert_near(y, self.own_rows(want), limit)
        wanted = self.share_of(self.gradients_of(want, leaves))
        for name, gradient in gradients.items():
            assert gradient.dtype == wanted[name].dtype, name
            assert_near(gradient, wanted[name], limit, name)

    def gradients_of(self, y, leaves):
        """From the whole batch's result. The shared expert's cover this rank's tokens."""
        dy = self.dy.to(y.dtype)
        own = torch.zeros_like(dy)
        self.own_rows(own).copy_(self.own_rows(dy))
        found = {}
        for names, gradient in ((ROUTED, dy), (SHARED, own)):
            if some := {name: leaves[name] for name in names if name in leaves}:
                each = torch.autograd.grad(y, list(some.values()), gradient, retain_graph=True)
                found |= zip(some, each, strict=True)
        return found


def has_fp8(device):
    return has_hopper_kernels(torch.device(device))


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def raised(call):
    try:
        call()
    except (ValueError, TypeError) as error:
        return str(error)
    return "nothing was raised"
