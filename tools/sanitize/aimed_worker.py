"""The process that a sanitizer watches. It runs the aimed cases that no other has claimed."""

import json
from pathlib import Path
from typing import Any

import torch

from grouped_moe_gemm import _C

from ..stress.cases import attempt
from ..stress.memory import Memory
from ..stress.trial import Trial
from .aimed import aimed_cases
from .reports import MARK


def _tell(**event: Any) -> None:
    print(f"{MARK}{json.dumps(event)}\n", end="", flush=True)


def work(device: str, claims: Path, match: str) -> None:
    """A fault on the GPU ends the process, and the driver starts another."""
    torch.set_num_threads(1)
    if device != "cpu":
        torch.cuda.synchronize()
        if not _C.runs_hopper_kernels(True, torch.cuda.current_device()):
            _C.force_portable(True)
    cases = [(seed, case) for seed, case in enumerate(aimed_cases()) if match in case.target]
    _tell(plan=[(case.target, case.registered) for _, case in cases])
    for number, (seed, case) in enumerate(cases):
        try:
            (claims / str(number)).mkdir()
        except FileExistsError:
            continue
        _tell(began=number)
        failure = attempt(case.kind, Trial(Memory(device), str(seed), case.pinned))
        _tell(ended=number, failure=failure)
        if device != "cpu":
            torch.cuda.synchronize()
