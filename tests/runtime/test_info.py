"""`python -m grouped_moe_gemm info`, and the main program on a GPU that is not served."""

import sys
from types import SimpleNamespace

import pytest
import torch

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm import __main__ as main_program
from grouped_moe_gemm._diagnostics import self_test
from grouped_moe_gemm._diagnostics.check_mode import checked_values


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*command):
        monkeypatch.setattr(sys, "argv", ["grouped_moe_gemm", *command])
        return main_program.main(), capsys.readouterr().out

    return run


@pytest.mark.parametrize("checked", [False, True])
def test_info_reports_the_build_and_passes_its_self_test(checked, device, run, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    portable = _C.portable_forced()
    with checked_values(checked):
        status, printed = run("info")
    assert status == 0 and printed.endswith("\nOK\n"), printed
    assert printed.count(": ok, error") == len(self_test.CASES)
    facts = gmg.__version__, torch.__version__, "Source hash", "Machine code", "Kernels, tile"
    assert all(fact in printed for fact in facts)
    assert f"GMG_CHECK: {'on' if checked else 'off'}" in printed
    assert f"Self-test on: {device}" in printed and _C.portable_forced() == portable
    assert device == "cpu" or (torch.cuda.get_device_name(0) in printed and "Served by" in printed)


def test_the_self_test_names_each_raw_ops_function():
    tested = {case.name.split(",")[0] + "_out" for case in self_test.CASES}
    assert tested == {name for name in gmg.ops.__all__ if name.endswith("_out")}


def test_wrong_results_and_errors_fail_and_the_report_goes_on(run, monkeypatch):
    def broken(*args):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(self_test, "scaled_grouped_mm", broken)
    monkeypatch.setattr(self_test, "dsv3_router_gemm", lambda x, w: x @ w.T * torch.nan)
    monkeypatch.setattr(self_test, "route", lambda x, w, rule: gmg.route(x, w.flip(0), rule))
    status, printed = run("info")
    assert status == 1 and printed.endswith("\nFAILED\n")
    assert "scaled_grouped_mm: FAILED with RuntimeError: no kernel image" in printed
    assert "dsv3_router_gemm: FAILED, error nan" in printed and "route: FAILED, error" in printed
    assert printed.count(": ok, error") == len(self_test.CASES) - 3


@pytest.mark.parametrize("command", [(), ("info",)])
def test_a_gpu_that_is_not_served_gets_its_refusal(command, run, monkeypatch):
    gpu = SimpleNamespace(
        name="Tesla T4", major=7, minor=5, multi_processor_count=40, total_memory=2**34
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    status, printed = run(*command)
    assert status == 1 and "8.0 or later; got Tesla T4" in printed
    assert printed.count(": ok, error") == (len(self_test.CASES) if command else 0)
