"""Checks and times the contenders on one row."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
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


def _forms(contender: ModuleType, op: str, case: Case) -> dict[str, Call]:
    """The contender's calls for this case. A single one has the empty name."""
    adapter = getattr(contender, OPS[op].adapter or op.replace("-", "_"), None)
    found = adapter(case) if adapter else None
    forms = found if isinstance(found, dict) else {"": found}
    return {form: call for form, call in forms.items() if call is not None}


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
    record, graphs, walled = new_record(row), dict[str, Any](), dict[str, dict[str, Call]]()
    outcomes, checked = record["contenders"], dict[tuple[str, str], dict[str, Any]]()

    def keep_if_fastest(name: str, form: str, us: float) -> None:
        if us < outcomes[name].get("us", math.inf):
            outcomes[name] = checked[name, form] | {"us": round(us, 2)}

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
                clock = getattr(module, "CLOCK", case.clock)
                clock = "eager" if device == "cpu" and clock == "graph" else clock
                for form, call in _forms(module, row.op, case).items():
                    outcome = {"clock": clock} | ({"form": form} if form else {})
                    outcomes[name] = checked[name, form] = outcome
                    call = _checked(case, call, name == OURS, outcome)
                    if clock == "graph":
                        graphs.setdefault(name, {})[form] = timing.Graph(call, floor)
                    else:
                        walled.setdefault(name, {})[form] = call
            if "failed" in outcomes.get(name, ()):
                gc.collect()  # a traceback may hold a graph, which must not be freed in a capture
        if graphs:
            every = {(name, form): graphs[name][form] for name in graphs for form in graphs[name]}
            for (name, form), us in timing.in_turns(every, lambda key: announce(key[0])).items():
                keep_if_fastest(name, form, us)
            every.clear()
            graphs.clear()
    timer = clocks.host_us if case.clock == "host" else clocks.eager_us
    for name, calls in list(walled.items()):
        with turn(name):
            for form, call in calls.items():
                keep_if_fastest(name, form, timer(call, device))
    return record
