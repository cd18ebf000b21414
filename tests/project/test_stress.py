"""The stress command and the sanitizer's driver find faults, and find none where there are none."""

import importlib
import os
import subprocess
import sys
import time

import pytest
import torch
from _source_loader import ROOT

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import registered_kernels


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"tools.{name}")


@pytest.fixture
def failure_of(part, device):
    """Of a small case of one kind, in which there is work to do."""
    pinned = (
        part("sanitize.aimed").PLAIN
        | part("sanitize.aimed").LAYER
        | {"tokens": 9, "out": True, "n": 40}
    )
    pinned |= {"sizes": [5, 9], "counts": [5, 9], "form": "m", "k": 64, "h": 64, "i": 64}
    kinds = {kind.__name__: kind for kind in part("stress.cases").SHARES}
    memory = part("stress.memory").GuardedMemory(device)
    return lambda name: part("stress.cases").attempt(
        kinds[name], part("stress.trial").Trial(memory, "0", pinned)
    )


@pytest.fixture
def script(pytestconfig):
    def run(name, *options):
        backend = ["--backend", pytestconfig.getoption("--backend")]
        command = [sys.executable, ROOT / "bench" / name, *backend, *options]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def tamper(monkeypatch, name, harm):
    function = getattr(gmg, name)

    def harmful(*args, **options):
        result = function(*args, **options)
        harm(result, args, options)
        return result

    monkeypatch.setattr(gmg, name, harmful)


def beside(tensor, step):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + step)


def test_random_cases_of_every_kind_pass(part, device):
    cases, memory = part("stress.cases"), part("stress.memory").GuardedMemory(device)
    first_of_kind = {cases.kind_of(0, number): number for number in range(999, -1, -1)}
    assert set(first_of_kind) == set(cases.SHARES)
    for number in sorted({*range(36), *first_of_kind.values()}):
        assert cases.run_case(memory, 0, number) is None, number


@pytest.mark.parametrize("name", ["grouped_mm", "moe_group_gemm", "fused_experts", "fused_moe"])
@pytest.mark.parametrize(
    "harm",
    [lambda y: y.zero_(), lambda y: y[:2].copy_(y[:2].flip(0)), lambda y: y[1, 2].fill_(torch.nan)],
    ids=["zeros", "swapped_rows", "nan"],
)
def test_a_wrong_result_is_caught(name, harm, failure_of, monkeypatch):
    assert failure_of(name) is None
    tamper(monkeypatch, name, lambda result, *_: harm(result))
    assert "errs by" in failure_of(name)


def test_a_wrong_gradient_is_caught(failure_of, monkeypatch):
    assert failure_of("fused_experts_gradients") is None
    tamper(monkeypatch, "fused_experts", lambda y, *_: y.register_hook(lambda dy: 1.1 * dy))
    assert "gradient" in failure_of("fused_experts_gradients")


@pytest.mark.parametrize(
    ("harm", "place"),
    [
        (lambda y, args, _: beside(y, -1).zero_(), "byte -2 of out"),
        (lambda y, args, _: beside(y, y.numel()).zero_(), "of out"),
        (lambda y, args, _: args[0][0].zero_(), "of input"),
        (lambda y, args, _: beside(y.new_empty(5), 5).zero_(), "byte 10 of an allocation"),
    ],
    ids=["before", "after", "input", "allocated_by_the_call"],
)
def test_a_stray_write_is_caught_and_placed(harm, place, failure_of, monkeypatch):
    tamper(monkeypatch, "moe_group_gemm", harm)
    failure = failure_of("moe_group_gemm")
    assert failure.startswith("stray write") and place in failure


def test_a_case_depends_only_on_its_seed_and_number(part, monkeypatch):
    cases, memory = part("stress.cases"), part("stress.memory").GuardedMemory("cpu")
    number = next(n for n in range(999) if cases.kind_of(3, n).__name__ == "fused_experts")
    tamper(monkeypatch, "fused_experts", lambda y, *_: y.add_(9))
    first = cases.run_case(memory, 3, number)
    cases.run_case(memory, 4, number)
    assert "errs by" in first and cases.run_case(memory, 3, number) == first


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_dead_or_hung_worker_is_reported_and_replaced(part):
    def run(number):
        if number == 1:
            os._exit(7)
        time.sleep(600 * (number == 3))
        return ("lasting fault", False) if number == 4 else (None, True)

    found = {
        o.number: o.failure for o in part("stress.pool").outcomes(lambda: run, range(6), 1, 600, 2)
    }
    assert [number for number in range(6) if found[number] is None] == [0, 2, 5]
    assert "exit code 7" in found[1] and "hung" in found[3] and found[4] == "lasting fault"


def test_the_stress_command_sums_up(script):
    done = script("stress.py", "--device", "cpu", "--cases", "6", "--jobs", "2")
    assert done.returncode == 0 and "6 of 6 cases ran" in done.stdout, done


def test_every_registered_kernel_has_aimed_cases_that_pass(part):
    names = {kernel.name for kernel in registered_kernels()}
    cases, memory = part("sanitize.aimed").aimed_cases(), part("stress.memory").Memory("cpu")
    assert {case.target for case in cases if case.registered} == names
    for case in cases[::9]:
        assert (
            part("stress.cases").attempt(
                case.kind, part("stress.trial").Trial(memory, "0", case.pinned)
            )
            is None
        )


def test_the_sanitizers_dry_run_counts_its_kernels(script):
    done = script("sanitize.py", "--dry-run", "--jobs", "1", "--match", "single_")
    kernels = len(_C.single_kernels())
    assert done.returncode == 0 and f" {kernels} of {kernels} " in done.stdout, done


STAND_IN = """
import json, os, sys, time
if "--help" in sys.argv:
    sys.exit()
def tell(**event):
    print("@@case " + json.dumps(event), flush=True)
tell(plan=[[name, True] for name in ("dies", "hangs", "reports", "clean")])
for number in range(4):
    if not os.path.exists(claim := f"{sys.argv[-1]}/{number}"):
        os.mkdir(claim)
        tell(began=number)
        if number == 0:
            sys.exit(1)
        time.sleep(600 * (number == 1))
        if number == 2:
            print("========= Invalid read\\n=========     at gmg::f(int)\\n=========")
        tell(ended=number, failure=None)
"""


def test_the_sanitizers_driver_outlives_a_crash_and_a_hang(script, tmp_path, monkeypatch):
    """A script stands in for compute-sanitizer and the worker under it."""
    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!{sys.executable}{STAND_IN}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    options = "--tools", "memcheck", "--jobs", "1", "--patience", "1", "--out", tmp_path / "out"
    done = script("sanitize.py", *options)
    assert done.returncode == 1
    for line in (
        "2 of 4",
        "dies: process died",
        "hangs: hung",
        "gmg::f: Invalid read; near reports",
    ):
        assert line in done.stdout, done
    assert "at gmg::f(int)" in (tmp_path / "out" / "memcheck_2_gmg_f.txt").read_text()


def test_reports_are_told_apart_by_kernel_and_kind(part):
    output = """\
========= COMPUTE-SANITIZER
========= Invalid __global__ read of size 16 bytes
=========     at gmg::load(const void *)+0x90 in bits.cuh:9
=========     by thread (1,0,0) in block (0,0,0)
=========         Device Frame: void gmg::<unnamed>::sum_rows<float>(gmg::Sums)+0x40 in rows.cu:3
=========
other output
========= Error: Race reported between Write access at void gmg::sm90::f<(int)2>(T1)+0x10
=========     and Read access at void gmg::sm90::f<(int)2>(T1)+0x20 [4 hazards]
========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)
"""
    reader = part("sanitize.reports").ReportReader()
    reports = filter(None, [*map(reader.feed, output.splitlines()), reader.finish()])
    assert [part("sanitize.reports").kernel_and_kind(report) for report in reports] == [
        ("gmg::sum_rows", "Invalid __global__ read"),
        ("gmg::sm90::f", "Error: Race reported between Write access"),
    ]
