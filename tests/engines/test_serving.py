"""The parts of the plug-ins that need no engine."""

import importlib
import re
import subprocess
import sys

import pytest
import torch
from _source_loader import ROOT

import grouped_moe_gemm as gmg
from grouped_moe_gemm.integrations._serving import eligibility, int4, layouts, precision
from grouped_moe_gemm.integrations._serving.summary import summary


@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
def test_an_entry_point_loads_and_its_engine_is_no_dependency(group):
    project = (ROOT / "pyproject.toml").read_text()
    module, name = re.search(rf'"{group}"\]\ngrouped_moe_gemm = "(.*):(.*)"', project).groups()
    assert callable(getattr(importlib.import_module(module), name))
    assert not re.search(r'"(vllm|sglang)\b(?!\.)', project)


def test_importing_the_package_imports_no_plug_in(launch, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys; assert not [m for m in sys.modules if 'vllm' in m or 'sglang' in m]"
    )
    subprocess.run([sys.executable, *launch, script], check=True)


@pytest.mark.parametrize(("value", "on"), [("1", True), ("", True), ("0", False), (" Off", False)])
def test_the_switch(value, on, monkeypatch):
    monkeypatch.setenv("GMG_SERVE", value)
    assert eligibility.switched_on() == on


def test_a_bad_choice_of_activations_is_named(monkeypatch):
    monkeypatch.setenv("GMG_SERVE_W4A8", "fp4")
    with pytest.raises(
        eligibility.Unsupported, match="GMG_SERVE_W4A8 must be 0 or 1, and is 'fp4'"
    ):
        precision.quantize_activations(layouts.Mxfp4Layout(), None, None)


def test_only_the_very_release_counts_as_checked():
    eligibility.require_release("vLLM", "0.26.0+cu129", ["0.26.0"])
    for other in ("0.26.1", "0.26.0rc1", "0.26.0.dev3+gabc"):
        with pytest.raises(eligibility.Unsupported, match="is not a release that we have checked"):
            eligibility.require_release("vLLM", other, ["0.26.0"])


def test_the_cpu_is_left_to_the_engine():
    with pytest.raises(eligibility.Unsupported, match="the device is cpu"):
        eligibility.require_hopper(torch.device("cpu"))


def test_16_bit_scales_become_parameters_that_later_loads_reach():
    layer, layout = torch.nn.Module(), layouts.Fp8Layout()
    layer.w2_weight = torch.nn.Parameter(torch.ones(2, 4, 16).to(torch.float8_e4m3fn), False)
    layer.w2_weight_scale = torch.nn.Parameter(torch.ones(2).bfloat16(), False)
    layer.w2_weight_scale.weight_loader = "the engine's"
    layout.prepare(layer, "w2")
    weight = layout.read(layer, "w2")
    layer.w2_weight_scale.data.fill_(3)
    layout.prepare(layer, "w2")
    assert (
        weight.dequantize() == 3
    ).all() and layer.w2_weight_scale.weight_loader == "the engine's"


@pytest.mark.parametrize(
    ("layout", "quantize", "dtype"),
    [
        (layouts.Fp8Layout(), lambda w: gmg.Fp8Weight.quantize(w, "tensor"), torch.bfloat16),
        (layouts.Nvfp4Layout(), gmg.Nvfp4Weight.quantize, torch.bfloat16),
        (layouts.Mxfp4Layout(), gmg.Mxfp4Weight.quantize, torch.float16),
        (int4.Int4Layout(), lambda w: gmg.Int4Weight.quantize(w, None), torch.bfloat16),
    ],
    ids=["fp8", "nvfp4", "mxfp4", "int4"],
)
def test_the_oddest_sizes_that_a_layout_accepts_have_prefill_kernels(layout, quantize, dtype):
    size = 5 * layout.multiple
    layout.require_fast(size, size)
    with pytest.raises(eligibility.Unsupported, match="are not multiples"):
        layout.require_fast(size, size + layout.multiple // 2)
    w13, w2 = quantize(torch.randn(2, 2 * size, size)), quantize(torch.randn(2, size, size))
    slots = torch.ones(4096, 1), torch.zeros(4096, 1, dtype=torch.int32)
    plan = gmg.explain(gmg.fused_experts, torch.zeros(4096, size, dtype=dtype), w13, w2, *slots)
    assert "prefill" in plan.problem


def test_the_log_line_folds_layers_of_one_outcome():
    outcomes = {f"layers.{i}.mlp": "experts" for i in (10, 0, 1, 2, 9, 5)}
    assert summary(outcomes | {"layers.3.mlp": "nothing", "draft": "nothing"}) == (
        "grouped_moe_gemm takes, in layers.{0-2,5,9-10}.mlp: experts; "
        "in draft, layers.3.mlp: nothing"
    )
