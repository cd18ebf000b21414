"""The examples for transformers, offline on a tiny saved model, and bench/models.py's dry run."""

import os
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from _source_loader import ROOT
from model_cases import OURS, save_chat_model
from safetensors.torch import load_file
from transformers import Trainer

from grouped_moe_gemm.integrations.transformers import from_pretrained


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=offline)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_generate_prints_the_models_answer(folder, launch, device):
    printed = python(
        *launch, ROOT / "examples" / "generate.py", "w7 w8", "--model", folder,
        "--quantize", "fp8", "--max-new-tokens", 6, "--device", device,
    )  # fmt: skip
    model = from_pretrained(folder, quantize="fp8", dtype=torch.bfloat16, device=device)
    want = model.generate(torch.tensor([[5, 7, 8]], device=device), max_new_tokens=6)[0, 3:]
    assert printed.split() == [f"w{i}" for i in want.tolist()]


@pytest.mark.parametrize(
    ("device", "quantize"),
    [("cpu", None), ("cpu", "nvfp4"), pytest.param("cuda", "nvfp4", marks=pytest.mark.gpu)],
)
def test_finetune_lowers_the_loss_and_saves_an_adapter(device, quantize, folder, launch, tmp_path):
    pytest.importorskip("peft")
    (tmp_path / "text").write_text(" ".join(f"w{i}" for i in range(10, 30)))
    printed = python(
        *launch, ROOT / "examples" / "finetune_lora.py", "--model", folder, "--device", device,
        "--text", tmp_path / "text", "--steps", 8, "--learning-rate", 0.01, "--output", tmp_path,
        *(["--quantize", quantize] if quantize else []),
    )  # fmt: skip
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 8 and losses[-1] < 0.9 * losses[0]
    adapter = load_file(tmp_path / "adapter_model.safetensors")
    assert all(tensor.any() for tensor in adapter.values())
    assert any("experts" in name for name in adapter)


def test_qlora_resumes_to_the_adapter_of_an_unbroken_run(
    device, folder, tmp_path, capsys, monkeypatch
):
    pytest.importorskip("peft")
    (tmp_path / "text").write_text(" ".join(f"w{i}" for i in range(10, 40)))

    def run(output):
        monkeypatch.setattr(sys, "argv", [
            "qlora", f"--model={folder}", f"--device={device}", f"--text={tmp_path / 'text'}",
            f"--output={tmp_path / output}", "--steps=12", "--length=10", "--learning-rate=0.01",
        ])  # fmt: skip
        runpy.run_path(ROOT / "examples" / "qlora_trainer.py", run_name="__main__")
        return load_file(tmp_path / output / "adapter" / "adapter_model.safetensors")

    def interrupted(trainer, *args, step=Trainer.training_step):
        if trainer.state.global_step == 7:
            raise KeyboardInterrupt
        return step(trainer, *args)

    want = run("unbroken")
    with mock.patch.object(Trainer, "training_step", interrupted), pytest.raises(KeyboardInterrupt):
        run("broken")
    capsys.readouterr()
    torch.testing.assert_close(run("broken"), want, rtol=0, atol=0)
    assert len(want) == 8 and all("experts" in name for name in want)
    printed = capsys.readouterr().out
    assert re.search("starting from .*checkpoint-5", printed)
    before, trained, loaded = map(float, re.findall(r"([\d.]+) (?:before|trained|loaded)", printed))
    assert loaded == trained < 0.95 * before


@pytest.fixture
def dry_run(pytestconfig):
    backend = pytestconfig.getoption("--backend")
    return f"--backend {backend} --device cpu --tiny --layers 1 --tokens 24 --batches 2".split()


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    import models

    return models


def measured(printed):
    return re.findall(r"^\| (\w+), .* \| (\w+) \| (\w+) \| [\d,]+ \| n/a \| \S+ \|$", printed, re.M)


def test_the_benchmark_times_what_fits_and_says_what_does_not(bench, dry_run, capsys):
    options = "--jobs 1 --modes eager --parts decode prefill train --copies-gib 1e-4"
    assert bench.main([*dry_run, *options.split()]) == 0
    printed = capsys.readouterr().out
    assert len(measured(printed)) == 7 and printed.count("batched_mm | skipped: would copy") == 2


def test_the_benchmark_compares_lora_and_notices_lost_adapters(bench, dry_run, capsys, monkeypatch):
    pytest.importorskip("peft")
    assert bench.main([*dry_run, "--parts", "lora"]) == 0
    printed = capsys.readouterr().out
    assert [row[2] for row in measured(printed)] == ["grouped_mm", OURS, OURS]
    monkeypatch.setattr("grouped_moe_gemm.integrations._experts.lora_of", lambda *_: None)
    assert bench.main([*dry_run, "--parts", "lora"]) == 1


@pytest.mark.parametrize(
    ("rate", "peak", "met"), [(200, 49, True), (199, 49, False), (200, 50, False)]
)
def test_the_benchmark_holds_lora_to_its_targets(rate, peak, met, bench, capsys):
    results = [(100, 100, 0.0), (rate, 70, 0.0), (150, peak, 0.0)]
    assert bench.judge_lora(results, SimpleNamespace(device="cuda", tokens=8)) == met
    assert ("MISSED" not in capsys.readouterr().out) == met


def test_the_benchmark_outlives_a_failure_and_notices_wrong_logits(
    bench, dry_run, capsys, monkeypatch
):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    def failing(*_):
        raise RuntimeError("no kernel")

    wrong = {"grouped_mm": failing, "batched_mm": lambda module, hidden, *_: -hidden}
    monkeypatch.setattr(ALL_EXPERTS_FUNCTIONS, "_local_mapping", wrong)
    assert bench.main([*dry_run, "--jobs", "1", "--modes", "eager", "--parts", "prefill"]) == 1
    ours, grouped, batched = capsys.readouterr().out.splitlines()[2:]
    assert measured(ours) and "RuntimeError: no kernel" in grouped and "DISAGREES" in batched


def test_the_benchmark_compiles_in_another_process(dry_run):
    printed = python(
        ROOT / "bench" / "models.py", *dry_run, "--modes", "compiled", "--parts", "decode",
        "--implementations", OURS, "--compiler", "eager",
    )  # fmt: skip
    assert measured(printed) == [("decode", "compiled", OURS)]
