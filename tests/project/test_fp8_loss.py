"""bench/fp8_loss.py's dry run."""

import json
import math

import pytest
from _source_loader import ROOT


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    import fp8_loss

    return fp8_loss


def test_both_runs_learn_and_are_written(bench, pytestconfig, tmp_path):
    pytest.importorskip("matplotlib")
    small = f"--backend {pytestconfig.getoption('--backend')} --device cpu --tiny --steps 20"
    assert bench.main([*small.split(), f"--out={tmp_path}"]) == 0
    runs = json.loads((tmp_path / "fp8_loss.json").read_text())["runs"]
    assert runs["bf16"]["curve"] != runs["fp8"]["curve"]
    assert all(len(run["curve"]) == 20 and run["held_out"] < 4.5 for run in runs.values())
    assert (tmp_path / "fp8_loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"held_out": 2.019}, 0),
        ({"held_out": 2.021}, 1),
        ({"last_tenth": 1.979}, 1),
        ({"held_out": math.nan}, 1),
        ({"curve": [3.0, 2.0]}, 1),
    ],
    ids=str,
)
def test_it_fails_beyond_one_percent_or_without_fp8(change, status, bench, tmp_path):
    bf16 = {"last_tenth": 2.0, "held_out": 2.0, "curve": [3.0, 2.0]}
    runs = {"bf16": bf16, "fp8": bf16 | {"curve": [3.1, 2.0]} | change}
    (saved := tmp_path / "saved.json").write_text(json.dumps({"device": "CPU", "runs": runs}))
    assert bench.main([f"--from={saved}", f"--out={tmp_path}"]) == status
