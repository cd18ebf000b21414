"""Groups of processes give one process's results and gradients. distributed_cases.py lists
the cases; a test starts its group once and runs them all."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from _source_loader import ROOT

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")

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


@pytest.mark.parametrize(
    ("ranks", "device", "backend"),
    [
        (2, "cpu", "gloo"),
        (4, "cpu", "gloo"),
        pytest.param(2, "cuda", "gloo", marks=pytest.mark.gpu),
        pytest.param(1, "cuda", "nccl", marks=pytest.mark.gpu),
    ],
)
def test_a_group_gives_one_processs_results_and_gradients(ranks, device, backend, launch, tmp_path):
    from distributed_cases import cases

    script = [*launch, ROOT / "tests" / "support" / "distributed_cases.py", tmp_path]
    run_together([[*script, rank, ranks, device, backend] for rank in range(ranks)], tmp_path)
    failures = []
    for rank in range(ranks):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(outcomes) == list(cases(ranks, device, backend))
        failures += [f"{n} on rank {rank}:\n{o}" for n, o in outcomes.items() if o != "passed"]
    assert not failures, "\n".join(failures)


def test_the_example_trains_under_torchrun(device, launch, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    example = [*launch, ROOT / "examples" / "expert_parallel.py", "--device", device]
    (output,) = run_together([torchrun + example], tmp_path)
    assert "rank 0: experts [0, 1, 2, 3]" in output and "rank 1: experts [4, 5, 6]" in output
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2


def test_a_call_needs_a_process_group(gmg):
    from grouped_moe_gemm.distributed import local_experts, tensor_parallel

    with pytest.raises(ValueError, match=r"group: needs torch\.distributed\.init_process_group"):
        local_experts(8)
    with pytest.raises(ValueError, match="group: needs"):
        tensor_parallel(*[torch.zeros(1)] * 5)


def test_slicing_works_in_a_torch_without_distributed(launch, tmp_path):
    script = tmp_path / "without.py"
    script.write_text(
        "import sys, torch\n"
        "bare = torch.distributed = sys.modules['torch.distributed'] = type(sys)('distributed')\n"
        "bare.is_available = lambda: False\n"
        "for name in [n for n in sys.modules if n.startswith('grouped_moe_gemm.distributed')]:\n"
        "    del sys.modules[name]\n"
        "from grouped_moe_gemm.distributed import local_experts, slice_experts\n"
        "print(slice_experts(torch.arange(5), local_experts(5, rank=1, world_size=2)).tolist())\n"
        "try:\n"
        "    local_experts(5)\n"
        "except RuntimeError as error:\n"
        "    print(error, 'torch._dynamo' in sys.modules)\n"
    )
    (output,) = run_together([[*launch, script]], tmp_path)
    assert "[3, 4]\nthis build of torch has no torch.distributed False\n" in output
