"""`python -m grouped_moe_gemm`: runs the library on a 35B model's expert shapes and checks it."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

import grouped_moe_gemm as gmg

from ._diagnostics import check_mode, info
from ._runtime import support
from ._weights import expert_values
from ._weights.nvfp4 import dequantize_nvfp4
from ._weights.swizzle import unswizzle

TOLERANCE = 0.0025
LAYER_TOLERANCE = 0.008


def _time_us(call: Callable[[], object], device: torch.device) -> float:
    """The time of a call; on a GPU inside a CUDA graph, which leaves out the host's share."""
    if device.type == "cpu":
        begin = time.perf_counter()
        call()
        return (time.perf_counter() - begin) * 1e6
    graph, repeats, samples = torch.cuda.CUDAGraph(), 20, []
    with check_mode.checked_values(False), torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / repeats)
    return statistics.median(samples)


def _error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())


def _run_tiles(name: str, tiles: int, n: int, k: int, device: torch.device) -> bool:
    x = torch.randn(tiles * 64, k, device=device)
    w = torch.randn(tiles, n, k, device=device) / k**0.5
    x_codes, x_scale, x_global = gmg.quantize_nvfp4(x)
    w_codes, w_scale, w_global = gmg.quantize_nvfp4(w)
    alpha, experts = x_global * w_global, torch.arange(tiles, dtype=torch.int32, device=device)

    def call() -> Tensor:
        return gmg.grouped_nvfp4_gemm_bf16(
            x_codes, w_codes, x_scale, w_scale, alpha, experts, tile_rows=64
        )

    x_values = dequantize_nvfp4(x_codes, unswizzle(x_scale, len(x), k)).view(tiles, 64, k)
    w_values = dequantize_nvfp4(w_codes, unswizzle(w_scale, n, k))
    reference = (x_values.double() @ w_values.double().mT * alpha[:, None, None]).flatten(0, 1)
    result = call()
    error = _error(result, reference.bfloat16())
    unquantised = _error(result, (x.view(tiles, 64, k) @ w.mT).flatten(0, 1))
    print(f"NVFP4 GEMM, {name}: {tiles} tiles of 64 rows, N = {n}, K = {k}")
    print(f"  error {error:.1e} against a reference on the same codes (limit {TOLERANCE}),")
    print(f"  {unquantised:.2f} against the values before quantisation")
    print(f"  time {_time_us(call, device):,.1f} us")
    return error <= TOLERANCE


def _random_nvfp4(experts: int, n: int, k: int, device: torch.device) -> gmg.Nvfp4Weight:
    """Values near 1 / sqrt(K)."""
    return gmg.Nvfp4Weight.from_checkpoint(
        torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, device=device),
        torch.randint(48, 64, (experts, n, k // 16), dtype=torch.uint8, device=device),
        torch.full((experts,), k**-0.5 / 3, device=device),
    )


def _expert_values(weight: gmg.Nvfp4Weight, expert: int) -> Tensor:
    return expert_values(weight.raw_arguments, expert).double()


def _run_layer(experts: int, device: torch.device) -> bool:
    h, i, top_k = 2048, 512, 8
    hidden = torch.randn(1, h, device=device).bfloat16()
    router = (torch.randn(experts, h, device=device) / h**0.5).bfloat16()
    w13, w2 = _random_nvfp4(experts, 2 * i, h, device), _random_nvfp4(experts, h, i, device)
    routing = gmg.Routing(top_k)

    def call() -> Tensor:
        return gmg.fused_moe(hidden, router, w13, w2, routing)

    x = hidden[0].double()
    logits, ids = (router.double() @ x).topk(top_k)
    reference = torch.zeros_like(x)
    for weight, expert in zip(logits.softmax(0), ids.tolist(), strict=True):
        gate, up = (_expert_values(w13, expert) @ x).chunk(2)
        reference += weight * (_expert_values(w2, expert) @ (gate * gate.sigmoid() * up))
    error = _error(call()[0], reference)
    print(f"NVFP4 layer with its router: 1 token, {top_k} of {experts} experts, H = {h}, I = {i}")
    print(f"  error {error:.1e} against a reference on the same codes (limit {LAYER_TOLERANCE})")
    print(f"  time {_time_us(call, device):,.1f} us")
    return error <= LAYER_TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m grouped_moe_gemm", description=__doc__)
    parser.add_argument(
        "command",
        nargs="?",
        choices=["info"],
        help="info: print versions, GPUs, kernels and a self-test instead, for a bug report",
    )
    if parser.parse_args().command == "info":
        return 0 if info.report() else 1
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    print(f"grouped_moe_gemm {gmg.__version__}, torch {torch.__version__}")
    if refusal := support.refusal(device):
        print(f"FAILED: {refusal}")
        return 1
    if on_gpu:
        print(f"Device: {torch.cuda.get_device_name()}. Back end: CUDA kernels.")
        print("Times are GPU time in a CUDA graph, with a warm L2 cache.")
    else:
        print("Device: CPU. Back end: plain PyTorch.")
        print("No GPU was found, so this runs a smaller case on the CPU path.")
    tiles = 16 if on_gpu else 2
    results = [
        _run_tiles("gate and up", tiles, 1024, 2048, device),
        _run_tiles("down", tiles, 2048, 512, device),
        _run_layer(256 if on_gpu else 12, device),
    ]
    print("OK" if all(results) else "FAILED: an error is above its limit")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
