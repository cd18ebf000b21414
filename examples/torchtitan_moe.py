"""Trains torchtitan 0.4's MoE module on our grouped GEMM, with expert parallelism on CPU processes.

    torchrun --standalone --nproc-per-node 2 examples/torchtitan_moe.py

torchtitan routes, sorts and exchanges the tokens. `OurGroupedLinear` is all that a port needs.
"""

import argparse
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the group exists; see expert_parallel.py
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single
from torchtitan.distributed.spmd_types import set_spmd_meshes
from torchtitan.models.common import config_utils
from torchtitan.models.common.activation import Sigmoid
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher

import grouped_moe_gemm as gmg

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, TOKENS = 8, 2, 128, 64, 32


class OurGroupedLinear(GroupedLinear):
    @dataclass(kw_only=True, slots=True)
    class Config(GroupedLinear.Config):
        """torchtitan builds the class that a config is nested in."""

    def _grouped_mm(self, *, input_RI: Tensor, weight_EOI: Tensor, offsets_E: Tensor) -> Tensor:
        return gmg.grouped_mm(input_RI, weight_EOI.bfloat16().mT, offsets_E)


class GlooDispatcher(AllToAllTokenDispatcher):
    """The exchange that torchtitan compiles. Its eager one needs equal pieces on gloo."""

    @dataclass(kw_only=True, slots=True)
    class Config(AllToAllTokenDispatcher.Config):
        pass

    def _dispatch_token_exchange(
        self, rows: Tensor, axis: str, received: list[int], sent: list[int]
    ) -> Tensor:
        return all_to_all_single(rows, received, sent, self.ep_mesh)

    _combine_token_exchange = _dispatch_token_exchange


def new_moe(linear: Any) -> Any:
    """The same weights on every call."""

    def converted(config: Any, kind: Any) -> Any:
        return kind.Config(**{field.name: getattr(config, field.name) for field in fields(config)})

    sizes = {"dim": HIDDEN, "num_experts": EXPERTS, "top_k": TOP_K}
    router = config_utils.make_router_config(
        **sizes, gate_param_init={}, score_func=Sigmoid.Config()
    )
    experts = config_utils.make_routed_experts_config(
        **sizes, hidden_dim=INTERMEDIATE, param_init={}, enable_ep=True
    )
    experts = replace(
        experts,
        w13=converted(experts.w13, linear),
        w2=converted(experts.w2, linear),
        token_dispatcher=converted(experts.token_dispatcher, GlooDispatcher),
    )
    moe = config_utils.make_moe_config(
        num_experts=EXPERTS, router=router, routed_experts=experts, enable_sp=False
    ).build()
    torch.manual_seed(0)
    for parameter in moe.parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return moe


def backward(moe: nn.Module, hidden: Tensor) -> Tensor:
    """The loss of these tokens, for a task that a layer can learn quickly."""
    loss = (moe(hidden) - hidden.roll(1, -1)).square().sum() / (TOKENS * HIDDEN)
    loss.backward()
    return loss.detach()


def train(steps: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    batch = torch.randn(ranks, TOKENS, HIDDEN, generator=torch.Generator().manual_seed(1))
    stock = new_moe(GroupedLinear)  # with every expert and every token, to compare with
    backward(stock, batch.flatten(0, 1))

    set_spmd_meshes(
        dense_mesh=dist.init_device_mesh("cpu", (ranks,), mesh_dim_names=("dp",)),
        sparse_mesh=dist.init_device_mesh("cpu", (ranks,), mesh_dim_names=("ep",)),
        dense_sp_enabled=False,
    )
    moe = new_moe(OurGroupedLinear)
    for linear in (moe.routed_experts.w13, moe.routed_experts.w2):
        linear.weight = nn.Parameter(linear.weight.detach().chunk(ranks)[rank].clone())
    optimizer = torch.optim.Adam(moe.parameters(), lr=3e-3)

    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = backward(moe, batch[rank])
        # An expert's gradient already covers every rank's tokens. The router's covers this rank's.
        dist.all_reduce(moe.router.gate.weight.grad)
        dist.all_reduce(loss)
        if step == 1:
            difference = largest_difference(moe, stock)
            print(f"rank {rank}: gradients within {difference:.1e}\n", end="", flush=True)
        if rank == 0 and step in (1, steps):
            print(f"step {step}: loss {loss.item() / ranks:.4f}\n", end="", flush=True)
        optimizer.step()


def largest_difference(moe: Any, stock: Any) -> float:
    """Between this rank's gradients and those of torchtitan's own module in one process."""
    differences = []
    for own, whole in zip(moe.parameters(), stock.parameters(), strict=True):
        shares = whole.grad.split(len(own))
        want = shares[dist.get_rank() % len(shares)]
        differences.append(((own.grad - want).norm() / want.norm()).item())
    return max(differences)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    if EXPERTS % dist.get_world_size():
        parser.error(f"the number of processes must divide the {EXPERTS} experts")
    train(arguments.steps)
    # The meshes would keep the group alive, whose threads can then abort the process as it exits.
    set_spmd_meshes(dense_mesh=None, sparse_mesh=None, dense_sp_enabled=False)
    dist.destroy_process_group()
