"""Checks what an eager call costs the host, as a multiple of what `torch.mm` costs it.

Each call allocates its result. A round is short enough that no launch waits for the GPU. The calls
take turns over many rounds, and a ratio is the median of the rounds' ratios.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from _checkout import add_backend_options, load_backend
from benchmarks.clocks import queueing_us
from parity_cases import normal, nvfp4_weight

ROUNDS = 41
EXPERTS, TOP_K, H, WIDTH = 256, 8, 2048, 512  # as in Qwen3.5-35B-A3B


class Row(NamedTuple):
    name: str
    call: Callable[[], object]
    limit: float | None


def gemm_rows(gmg: Any) -> Iterator[Row]:
    x, router = normal(1, 7168, "cuda"), normal(256, 7168, "cuda")
    yield Row("dsv3_router_gemm, 1 token", lambda: gmg.dsv3_router_gemm(x, router), 1.0)

    a, b = normal(64, H, "cuda"), normal(8 * H, WIDTH, "cuda").view(8, H, WIDTH)
    offs = torch.arange(8, 65, 8, dtype=torch.int32, device="cuda")
    yield Row("grouped_mm, 64 rows", lambda: gmg.grouped_mm(a, b, offs), 1.0)
    rows, matrix = a[:8].half(), b[0].half()
    yield Row("hgemm, 8 rows", lambda: gmg.compat.hgemm(rows, matrix), 1.0)

    codes, scales, _ = gmg.quantize_nvfp4(normal(16 * 64, H, "cuda"))
    weight, weight_scales, alpha = gmg.quantize_nvfp4(
        normal(16 * WIDTH, H, "cuda").view(16, WIDTH, H)
    )
    tiles = codes, weight, scales, weight_scales, alpha, torch.arange(16).int().cuda()
    yield Row("tile GEMM, 16 tiles", lambda: gmg.grouped_nvfp4_gemm_bf16(*tiles, tile_rows=64), 1.0)


def layer_rows(gmg: Any, tokens: int, limit: float) -> Iterator[Row]:
    x, bias = normal(tokens, H, "cuda"), torch.zeros(EXPERTS, device="cuda")
    routing = gmg.Routing(TOP_K, "sigmoid", selection_bias=bias)
    module = gmg.MoE(H, WIDTH, EXPERTS, routing, device="cuda", dtype=torch.bfloat16)
    dense = module.router_weight, module.w13, module.w2, routing
    w13, w2 = (nvfp4_weight(gmg, EXPERTS, n, k, "cuda") for n, k in [(2 * WIDTH, H), (H, WIDTH)])
    packed = module.router_weight, w13, w2, routing
    yield Row(f"fused_moe, NVFP4, T = {tokens}", lambda: gmg.fused_moe(x, *packed), limit)
    yield Row(f"fused_moe, BF16, T = {tokens}", lambda: gmg.fused_moe(x, *dense), limit)
    yield Row(f"MoE, BF16, T = {tokens}", lambda: module(x), limit)
    # More addresses than the library keeps plans for.
    inputs = cycle(normal(8192 * tokens, H, "cuda").split(tokens))
    name = f"fused_moe, BF16, T = {tokens}, at new addresses"
    yield Row(name, lambda: gmg.fused_moe(next(inputs), *dense), None)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, "source")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU, and torch finds none")
    gmg, passed = load_backend(parser, args), True
    a, b = normal(1, 7168, "cuda"), normal(256, 7168, "cuda").T
    host_us = partial(queueing_us, device="cuda")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.backend} back end")
    print(f"{'host time in us':46}{'ours':>8}{'torch.mm':>10}{'ratio':>8}{'limit':>7}")
    for name, call, limit in [*gemm_rows(gmg), *layer_rows(gmg, 1, 1.2), *layer_rows(gmg, 64, 1.8)]:
        rounds = [(host_us(call), host_us(lambda: torch.mm(a, b))) for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(first / second for first, second in rounds)
        verdict = "" if limit is None else f"{limit:7.1f}  {'ok' if ratio <= limit else 'FAILED'}"
        print(f"{name:46}{ours:8.1f}{theirs:10.1f}{ratio:8.2f}{verdict}")
        passed &= limit is None or ratio <= limit
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
