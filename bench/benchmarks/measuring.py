"""Checks and times the contenders on one row."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from . import clocks
from .cases import CASES
from .cases.base import Call, Case, Padded
from .plan import OPS, Row
from .results import OURS, Record, describe, new_record


class DeviceLost(Exception):
    """A failure after which this process cannot use the GPU."""


@contextmanager
def _default_device(device: str) -> Iterator[None]:
    """It intercepts every call of torch, so the wall clocks run without it."""
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


def _usable(device: str) -> bool:
    try:
        clocks.synchronize(device)
    except Exception:
        return False
    # A capture that breaks leaves its stream current.
    return device == "cpu" or torch.cuda.current_stream() == torch.cuda.default_stream()


def _checked(case: Case, call: Call, ours: bool, outcome: dict[str, Any]) -> Call:
    timed = case.timed(call)
    result = call.unpad(timed()) if isinstance(call, Padded) else timed()
    outcome["error"] = float(f"{case.check(result, ours):.3g}")
    del result
    if (saved := case.saved_mib(call)) is not None:
        outcome["saved_mib"] = round(saved, 1)
    return timed


def measure(
    row: Row, contenders: list[str], device: str, announce: Callable[[str], None]
) -> Record:
    """`announce` hears whose code is about to run, so that a crash can be laid at its door."""
    record, graphs, walled = new_record(row), dict[str, Any](), dict[str, Call]()
    outcomes = record["contenders"]

    @contextmanager
    def turn(name: str) -> Iterator[None]:
        announce(name)
        try:
            yield
            clocks.synchronize(device)
        except Exception as failure:
            if not _usable(device):
                raise DeviceLost(describe(failure)) from failure
            outcomes[name] = {"failed": describe(failure)}
            graphs.pop(name, None)
            walled.pop(name, None)

    with _default_device(device):
        announce("inputs")
        case = CASES[row.op](row.shape, row.format, row.size)
        record |= {"flops": case.flops, "bytes": case.bytes}
        if device == "cuda" and case.clock != "host":
            import timing

            record["floor_us"] = floor = round(timing.floor_us(case.flops, case.bytes, case.fp8), 2)
        for name in contenders:
            with turn(name):
                module = import_module(
                    ".ours" if name == OURS else f".peers.with_{name}", __package__
                )
                adapter = getattr(module, OPS[row.op].adapter or row.op.replace("-", "_"), None)
                if adapter is None or (call := adapter(case)) is None:
                    continue
                clock = getattr(module, "CLOCK", case.clock)
                clock = "eager" if device == "cpu" and clock == "graph" else clock
                outcomes[name] = {"clock": clock}
                call = _checked(case, call, name == OURS, outcomes[name])
                if clock == "graph":
                    graphs[name] = timing.Graph(call, floor)
                else:
                    walled[name] = call
            if "failed" in outcomes.get(name, ()):
                gc.collect()  # a traceback may hold a graph, which must not be freed in a capture
        if graphs:
            for name, us in timing.in_turns(graphs, announce).items():
                outcomes[name]["us"] = round(us, 2)
            graphs.clear()
    for name, call in list(walled.items()):
        with turn(name):
            timer = clocks.host_us if case.clock == "host" else clocks.eager_us
            outcomes[name]["us"] = round(timer(call, device), 2)
    return record
