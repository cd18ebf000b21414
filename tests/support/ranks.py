"""Starts the processes of a group, and runs a module's cases on each."""

import inspect
import json
import os
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

TORCHRUN = [
    "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1",
    "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0",
]  # fmt: skip
TIMEOUT = 600
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@contextmanager
def stopped_afterwards(processes):
    try:
        yield
    finally:
        for process in processes:
            process.terminate()  # which torchrun passes on to its workers
        for process in processes:
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


def run_together(commands, folder):
    """Each command's output. The first to fail stops the rest."""
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"}
    logs, processes = [folder / f"{i}.log" for i in range(len(commands))], []
    with stopped_afterwards(processes):
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as file:
                command = [sys.executable, *map(str, command)]
                processes.append(
                    subprocess.Popen(command, stdout=file, stderr=file, env=environment)
                )
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.05)
    outputs = [log.read_text() for log in logs]
    assert codes == [0] * len(commands), "\n".join(outputs)
    return outputs


def assert_cases_pass(cases, launch, folder, ranks, device, backend):
    """`cases` is a function of a script that ends in `run_rank(cases)`."""
    script = [*launch, inspect.getfile(cases), folder]
    run_together([[*script, rank, ranks, device, backend] for rank in range(ranks)], folder)
    failures = []
    for rank in range(ranks):
        outcomes = json.loads((folder / f"{rank}.json").read_text())
        assert list(outcomes) == list(cases(ranks, device, backend))
        failures += [f"{n} on rank {rank}:\n{o}" for n, o in outcomes.items() if o != "passed"]
    assert not failures, "\n".join(failures)


def common_folder():
    """One that all ranks of this run see."""
    return Path(sys.argv[1])


def run_rank(cases):
    """The script's arguments are FOLDER RANK RANKS DEVICE BACKEND."""
    (rank, ranks), (device, backend) = map(int, sys.argv[2:4]), sys.argv[4:]
    dist.init_process_group(
        backend,
        init_method=(common_folder() / "store").as_uri(),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=120),
    )
    outcomes = {}
    for name, case in cases(ranks, device, backend).items():
        torch.manual_seed(0)
        try:
            case(device)
            outcomes[name] = "passed"
        except (AssertionError, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    (common_folder() / f"{rank}.json").write_text(json.dumps(outcomes))
    if ranks > 1:
        dist.barrier()
    dist.destroy_process_group()
