"""GPU time of a call with a cold L2 cache, and the floor that the hardware sets for it.

A time is the median of nine rounds of a CUDA graph that evicts L2 before each call, less the time
of the evictions alone. Triton, which comes with CUDA builds of torch, supplies the reading kernel.
"""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch
import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]
import triton.language as tl  # type: ignore[import-untyped, import-not-found, unused-ignore]

Call = Callable[[], object]
_EVICT_BYTES = 128 << 20


# Triton evaluates annotations as part of the kernel, so this one has none for mypy.
@triton.jit
def _read(source, sink, words, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.sum(tl.load(source + at, mask=at < words, other=0))
    tl.store(sink, total, mask=total == 0x5EED5EED)


def _reader(size: int) -> Call:
    words = -(-size // 64) * 16
    source = torch.randint(0, 1 << 30, (words,), dtype=torch.int32, device="cuda")
    sink = source.new_empty(1)
    return lambda: _read[(triton.cdiv(words, 4096),)](source, sink, words, BLOCK=4096)


@cache
def _evict() -> Call:
    """Evicts by reading: a write would leave dirty lines for the timed call to flush."""
    return _reader(_EVICT_BYTES)


def _elapsed_us(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    _evict()()  # keeps the GPU busy while the host queues the timed work
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _graph(call: Call, repeats: int) -> Call:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(repeats):
            _evict()()
            call()
        graph.capture_end()
    return graph.replay


def cold_us(call: Call) -> float:
    _elapsed_us(call)
    about = _elapsed_us(call)
    repeats = max(2, min(20, int(3000 / about)))
    run, idle = _graph(call, repeats), _graph(lambda: None, repeats)
    samples = []
    for _ in range(9):
        if about > 300:
            time.sleep(
                0.02
            )  # or the card's power limit would make a time depend on the ones before
        samples.append((_elapsed_us(run) - _elapsed_us(idle)) / repeats)
    return statistics.median(samples)


@cache
def _flops_per_us() -> float:
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    return 2 * 8192**3 / cold_us(lambda: a @ b.T)


def floor_us(flops: int, size: int) -> float:
    """The slower of a kernel that only reads `size` bytes, and `flops` at cuBLAS's BF16 rate."""
    sample = min(size, 1 << 30)
    return max(cold_us(_reader(sample)) * size / sample, flops / _flops_per_us())
