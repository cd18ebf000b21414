"""Which GPUs a build is for, which it serves, and what it runs on them."""

import runpy
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from _source_loader import ROOT
from grouped_cases import Case

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C

BUILD = SimpleNamespace(**runpy.run_path(str(ROOT / "cmake" / "architectures.py")))
KNOWN = [75, 80, 86, 87, 89, 90, 100, 103, 120, 121]
GPUS = {
    75: "Tesla T4",
    80: "A100",
    86: "RTX 3090",
    89: "L40S",
    90: "H100",
    100: "B200",
    120: "RTX 5090",
}


@pytest.mark.parametrize(
    ("listed", "gpus", "native", "ptx"),
    [
        ("", [], [90], [80]),
        (" ", [75], [90], [80]),
        ("", [90, 90], [90], []),
        ("", [75, 120, 86], [86, 120], []),
        ("", [130], [], [80]),
        ("9.0a", [86], [90], []),
        ("7.5 8.0;8.6 12.0+PTX", [], [80, 86, 120], [120]),
        ("Turing;Ampere", [], [80, 86], [86]),
    ],
)
def test_the_build_follows_the_list_then_the_gpus_then_its_default(listed, gpus, native, ptx):
    assert BUILD.choose(listed, gpus, KNOWN) == (native, ptx)


@pytest.mark.parametrize("listed", ["7.5", "sm_90", "90", "9.0+ptx", "9.9"])
def test_a_list_that_cannot_be_built_is_refused_by_name(listed):
    with pytest.raises(ValueError, match=r"^TORCH_CUDA_ARCH_LIST: "):
        BUILD.choose(listed, [90], KNOWN)


@pytest.mark.parametrize(
    ("native", "ptx", "served"),
    [
        ([90], [80], [80, 86, 89, 90, 100, 120]),
        ([90], [], [90]),
        ([80], [], [80, 86, 89]),
        ([86, 120], [], [86, 89, 120]),
        ([89], [89], [89, 90, 100, 120]),
    ],
)
def test_a_refusal_names_the_gpu_and_the_command_that_serves_it(native, ptx, served):
    for capability, name in GPUS.items():
        refusal = _C.refusal(name, capability, native, ptx)
        assert (refusal == "") == (capability in served)
        if refusal:
            assert name in refusal and f"capability {capability / 10}" in refusal
            command = f"TORCH_CUDA_ARCH_LIST={capability / 10} pip install"
            assert (command in refusal) == (capability >= 80)


def test_too_old_a_driver_is_refused_with_the_remedy():
    def refusal(capability, driver, toolkit):
        return _C.refusal(GPUS[capability], capability, [90], [80], driver, toolkit)

    assert "580" in refusal(90, 12080, 13000) and "CUDACXX" in refusal(80, 12090, 13020)
    # Within a major release only PTX needs a driver that is as new as the toolkit.
    assert "TORCH_CUDA_ARCH_LIST=8.0" in refusal(80, 13000, 13020)
    assert refusal(90, 13000, 13020) == refusal(90, 12040, 12080) == refusal(80, 13000, 12080) == ""


def test_too_old_a_driver_is_not_supported(monkeypatch):
    monkeypatch.setattr(_C, "driver_version", lambda: 11080)
    with described(90, monkeypatch):
        assert not gmg.is_supported()


@contextmanager
def described(capability, monkeypatch):
    """CPU tensors are planned for this GPU, and torch says that it has one."""
    gpu = SimpleNamespace(name=GPUS[capability], major=capability // 10, minor=capability % 10)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        _C.describe_gpu(gpu.name, capability, 108)
        try:
            yield
        finally:
            _C.forget_described_gpu()


@pytest.mark.parametrize("capability", GPUS)
def test_the_support_query_and_the_call_agree(capability, monkeypatch):
    case, kernels = Case.small("m", "cpu"), {k.name: k for k in _C.gemm_kernels()}
    with described(capability, monkeypatch):
        supported = gmg.is_supported()
        assert supported == gmg.is_supported(0) == gmg.compat.available()
        assert gmg.is_supported("cpu") and not gmg.is_supported("cuda:1")
        if not supported:
            with pytest.raises(RuntimeError, match=GPUS[capability]):
                case.explain()
            return
        plan = case.explain()
    hopper = capability == 90 and 90 in _C.NATIVE_ARCHITECTURES and not _C.portable_forced()
    assert capability >= 80 and plan.gpu == GPUS[capability]
    assert {kernels[candidate.kernel].needs_hopper for candidate in plan.candidates} == {hopper}


def test_the_device_of_the_tests_is_supported(device):
    assert gmg.is_supported(device) and not gmg.is_supported("meta")
