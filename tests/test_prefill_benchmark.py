"""bench/prefill.py's verdict on a sweep, and its tables, on small shapes with a made-up clock."""

from argparse import Namespace

import pytest
from _source_loader import ROOT


@pytest.fixture
def prefill(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    import prefill

    return prefill


def test_a_cliff_is_a_slower_small_batch_or_a_jump_beyond_the_tokens(prefill):
    assert not list(prefill.cliffs({1: 14, 2: 24, 64: 440, 65: 430, 8192: 1000, 16384: 2050}))
    assert len(list(prefill.cliffs({64: 440, 65: 600, 128: 610}))) == 1
    assert len(list(prefill.cliffs({32: 400, 64: 700, 128: 500}))) == 1


@pytest.mark.parametrize(
    ("part", "rows"), [("layer", 2), ("sweep", 3), ("train", 2), ("linear", 3)]
)
def test_each_table_has_its_rows(part, rows, prefill, gmg, device, monkeypatch, capsys):
    def clock(call):
        call()
        return 1.0

    monkeypatch.setitem(prefill.MODELS, "mixtral", (64, 32, 8, 2))
    monkeypatch.setattr(prefill, "eager_us", clock)
    args = Namespace(
        models=["mixtral"], formats=["bf16", "fp8"], tokens=[8, 80], sweep=[1, 9, 70], device=device
    )
    assert prefill.PARTS[part](gmg, args, clock)
    assert capsys.readouterr().out.count("|\n") == 2 + rows
