"""Times by the wall clock. bench/timing.py has those of CUDA graphs."""

import statistics
import time

import torch

from .cases.base import Call


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def eager_us(call: Call, device: str) -> float:
    """From the call until the device is done: the median of five, after one more."""
    samples = []
    for _ in range(6):
        synchronize(device)
        if device == "cuda":
            time.sleep(0.02)  # for the card's power limit
        begin = time.perf_counter()
        call()
        synchronize(device)
        samples.append((time.perf_counter() - begin) * 1e6)
    return statistics.median(samples[1:])


def queueing_us(call: Call, device: str) -> float:
    """The time to queue a call, with its allocations, in one round that leaves the queue room."""
    calls = 50 if device == "cuda" else 1
    synchronize(device)
    begin = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - begin) * 1e6 / calls


def host_us(call: Call, device: str) -> float:
    return statistics.median(queueing_us(call, device) for _ in range(9))
