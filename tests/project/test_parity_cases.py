"""The parity benchmark's cases, and the description that compares an install with the checkout."""

import importlib

import pytest
from _source_loader import ROOT


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module


def test_each_raw_op_has_a_pair_that_agrees_only_once_it_has_run(gmg, bench, device):
    cases, covered = bench("parity_cases"), {"quantize_nvfp4_out"}  # its wrapper has no `out`
    for pair in cases.pairs(gmg, device):
        assert cases.bytes_of(pair.raw_out) != cases.bytes_of(pair.wrapper_out)
        pair.raw(), pair.wrapper()
        assert cases.bytes_of(pair.raw_out) == cases.bytes_of(pair.wrapper_out), pair.name
        covered.add(pair.name.split()[0] + "_out")
    assert covered == {name for name in gmg.ops.__all__ if name.endswith("_out")}


def test_the_description_reaches_methods_and_submodules_and_holds_no_address(gmg, bench):
    api = bench("source_vs_installed")._signatures("", gmg)
    assert api.keys() >= {
        "Fp8Weight.from_checkpoint", "Nvfp4Weight.to", "Mxfp4Weight.shape", "Routing.raw_arguments",
        "SwiGLU", "compat.hgemm", "ops.fused_moe_out", "ops.moe_workspace_bytes",
        "SharedExpert.raw_arguments", "SiTU", "masked_experts", "ops.masked_experts_out",
        "Int4Weight.from_gptq", "LoRA.raw_arguments",
    }  # fmt: skip
    assert not any(" at 0x" in text for text in api.values())
