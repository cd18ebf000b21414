"""Trains an MoE layer whose experts, and whose tokens, are spread over several processes.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py [--device cpu]

With a GPU for each process it uses NCCL. On CPUs, or where processes share a GPU, it uses gloo.
"""

import argparse
import os

import torch
import torch.distributed as dist

# The optimiser imports this. After init_process_group it would keep the group alive, whose threads
# can then abort the process as it exits.
import torch.distributed.nn
from torch import nn

import grouped_moe_gemm as gmg
from grouped_moe_gemm.distributed import expert_parallel, local_experts, slice_experts

EXPERTS, HIDDEN, INTERMEDIATE, STEPS = 7, 128, 64, 20


def join_group(device_type: str) -> torch.device:
    if device_type == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl" if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus else "gloo")
    return device


def train(device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # The same seed gives every rank the same layer. Each keeps the router and its own experts.
    torch.manual_seed(0)
    whole = gmg.MoE(HIDDEN, INTERMEDIATE, EXPERTS, gmg.Routing(top_k=2))
    held = local_experts(EXPERTS)
    router = nn.Parameter(whole.router_weight.to(device))
    w13, w2 = (nn.Parameter(slice_experts(w, held).to(device)) for w in (whole.w13, whole.w2))
    optimizer = torch.optim.Adam([router, w13, w2], lr=3e-3)

    # Each rank has its own tokens, and its own number of them.
    torch.manual_seed(1 + rank)
    hidden = torch.randn(32 + 8 * rank, HIDDEN).to(device)
    target = hidden.roll(1, -1)
    print(f"rank {rank}: experts {list(held)}, {len(hidden)} tokens\n", end="", flush=True)

    for step in range(1, STEPS + 1):
        with torch.autocast(device.type, torch.bfloat16):
            weights, ids = gmg.route(hidden, router, whole.routing)
            y = expert_parallel(
                hidden, w13, w2, weights, ids, num_experts=EXPERTS, tokens="sharded"
            )
        loss = (y.float() - target).square().mean() / ranks
        optimizer.zero_grad()
        loss.backward()
        # An expert's gradient already covers every rank's tokens. The router's covers this rank's.
        dist.all_reduce(router.grad)
        optimizer.step()

        total = loss.detach().clone()
        dist.all_reduce(total)
        if rank == 0 and step in (1, STEPS):
            print(f"step {step}: loss {total.item():.4f}\n", end="", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains an MoE layer with expert parallelism.")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    train(join_group(parser.parse_args().device))
    dist.destroy_process_group()
