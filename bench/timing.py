"""GPU time of a call with a cold L2 cache, and the floor that the hardware sets for it.

A time is the median of nine rounds of a CUDA graph that evicts L2 before each call, less the time
of the evictions alone. Triton, which comes with CUDA builds of torch, supplies the reading kernel.
"""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

import torch
import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]
import triton.language as tl  # type: ignore[import-untyped, import-not-found, unused-ignore]

Call = Callable[[], object]
_Name = TypeVar("_Name")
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


def once_us(call: Call) -> float:
    """One eager call's time, which includes any wait for the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    _evict()()  # keeps the GPU busy while the host queues the timed work
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _release_cached_memory() -> None:
    """A capture would do this without waiting. Memory is slower for up to 2 ms a freed GB."""
    before = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((before - torch.cuda.memory_reserved()) / 3e11)


class Graph:
    """A call that has run before and takes about `about_us`, captured between evictions."""

    def __init__(self, call: Call, about_us: float) -> None:
        self.about_us = about_us
        self.repeats = max(1 if about_us > 10_000 else 2, min(20, int(3000 / about_us)))
        self._call = call  # it owns tensors that the graph reads
        self._graph, evict = torch.cuda.CUDAGraph(), _evict()
        evict()  # Triton must compile outside the capture
        _release_cached_memory()
        with torch.cuda.graph(self._graph):
            for _ in range(self.repeats):
                evict()
                call()

    def elapsed_us(self) -> float:
        return once_us(self._graph.replay)


def in_turns(
    graphs: dict[_Name, Graph], announce: Callable[[_Name], None] = lambda name: None
) -> dict[_Name, float]:
    """The time of each call. Their graphs have one `about_us`, and meet the same clocks."""
    about_us = next(iter(graphs.values())).about_us
    idle = Graph(lambda: None, about_us)
    samples: dict[_Name, list[float]] = {name: [] for name in graphs}
    for _ in range(9):
        for name, graph in graphs.items():
            announce(name)
            if about_us > 300:
                time.sleep(0.02)  # or the card's power limit would tie a time to those before it
            samples[name].append((graph.elapsed_us() - idle.elapsed_us()) / idle.repeats)
    return {name: statistics.median(values) for name, values in samples.items()}


def cold_us(call: Call, about_us: float | None = None) -> float:
    once_us(call)
    return in_turns({"": Graph(call, about_us or once_us(call))})[""]


@cache
def _flops_per_us(fp8: bool) -> float:
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    call: Call = partial(torch.mm, a, b.T)
    if fp8:
        a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), a.new_ones(()).float()
        call = partial(
            torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
        )
    return 2 * 8192**3 / cold_us(call, 1000)


@cache
def _read_us(size: int) -> float:
    return cold_us(_reader(size), 2 + size / 3e6)


def floor_us(flops: int, size: int, fp8: bool = False) -> float:
    """The slower of a kernel that only reads `size` bytes, and `flops` at cuBLAS's dense rate."""
    sample, fp8 = min(size, 1 << 30), fp8 and torch.cuda.get_device_capability() >= (8, 9)
    return max(_read_us(sample) * size / sample, flops / _flops_per_us(fp8))
