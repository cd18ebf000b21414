"""bench/run.py on tiny shapes, with mock peers. Nothing here asserts a measured time."""

import json
import os
import re
import shlex
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from _source_loader import ROOT

sys.path.insert(0, str(ROOT / "bench"))

import run
from benchmarks import clocks, measuring, options, plan
from benchmarks.cases import CASES
from benchmarks.results import Results, cliffs, new_record
from benchmarks.shapes import MODELS, Model

TINY = Model("tiny", 64, 64, 16, 2)
EVERYONE = ["ours", "torch", "loop"]
MOCK_VLLM = """
import os, time

def dsv3_router_gemm(x, w, out_dtype):
    if len(x) == 2:
        raise RuntimeError("no such kernel")
    if len(x) == 4:
        os.abort() if len(w) == 256 else time.sleep(600)
    return (2 if len(x) == 3 else 1) * (x.float() @ w.float().T)
"""


@pytest.fixture
def measure(monkeypatch):
    def once(call, device):
        call()
        return 1.0

    monkeypatch.setattr(clocks, "eager_us", once)
    monkeypatch.setattr(clocks, "host_us", once)
    return lambda row, device="cpu", names=EVERYONE: measuring.measure(row, names, device, print)


@pytest.fixture
def command(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    backend = ["--backend", pytestconfig.getoption("--backend")]
    return lambda line: run.main([*shlex.split(line), *backend])


def assert_all_timed(record):
    assert "ours" in record["contenders"]
    assert all("us" in outcome for outcome in record["contenders"].values()), record


def saved(path, rows, device="A card"):
    """`rows` maps (op, format, size) to the contenders' made-up times."""
    records = [
        new_record(plan.rows(op, [TINY], [format], [size])[0])
        | {"floor_us": 1.0, "bytes": 1, "contenders": {n: {"us": us} for n, us in times.items()}}
        for (op, format, size), times in rows.items()
    ]
    Results([{"device": device, "kernels": "Hopper", "versions": {}}], records).save(path)


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[pytest.mark.hopper] * (op == "train-fp8")) for op in plan.OPS]
)
def test_every_op_passes_its_check_in_every_format(op, measure, device):
    shape = Model("small", 128 if device == "cpu" else 256, 128, 16, 2)
    # No graph can hold torch's grouped products on other GPUs.
    other_gpu = device == "cuda" and torch.cuda.get_device_capability() != (9, 0)
    for row in plan.rows(op, [shape], sizes=[3 if op == "tiles" else 130]):
        assert_all_timed(measure(row, device, ["ours", "loop"] if other_gpu else EVERYONE))


def test_a_peers_copy_of_a_frozen_base_does_not_count_as_saved(measure):
    record = measure(plan.Row("lora", Model("small", 256, 256, 16, 2), "nvfp4", 3))
    base_mib = 16 * 3 * 256 * 256 * 2 / 2**20
    assert record["contenders"]["torch"]["saved_mib"] < base_mib / 10


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if not model.plain])
def test_a_models_own_routing_and_activation_pass_their_checks(name, measure):
    model = MODELS[name]
    model = replace(model, hidden=256, intermediate=32, experts=16, top_k=min(model.top_k, 3))
    for op in ("layer", "train", "route"):
        record = measure(plan.Row(op, model, "bf16", 24))
        assert_all_timed(record)
        assert "torch" in record["contenders"]


@pytest.mark.parametrize("format", ["mxfp4", "int4"])
def test_only_an_a8_row_rounds_its_activations(format, measure):
    plain, rounded = (
        measure(plan.Row("layer", Model("small", 128, 128, 4, 2), name, 9))["contenders"]["ours"]
        for name in (format, f"{format}-a8")
    )
    assert plain["error"] < 0.01 < rounded["error"]


@pytest.mark.parametrize(("op", "format"), [("layer", "fp8-a16"), ("lora", "fp8")])
def test_fp8_weights_by_16_bits_get_neither_fp8s_option_nor_its_floor(op, format, gmg):
    from benchmarks import ours

    case = CASES[op](TINY, format, 300)
    assert "quantize_activations" not in getattr(ours, op)(case).keywords
    assert not case.fp8 and case.limit == 0.01


@pytest.mark.parametrize(("op", "format"), [("lora", "nvfp4"), ("train-fp8", "bf16")])
def test_torch_is_a_peer_on_the_lora_and_fp8_steps(op, format, measure):
    record = measure(plan.Row(op, Model("small", 128, 128, 4, 2), format, 9))
    assert_all_timed(record)
    assert "torch" in record["contenders"]


def test_one_expert_a_token_trains_although_the_router_has_no_gradient(measure):
    assert_all_timed(measure(plan.Row("train", replace(TINY, top_k=1), "bf16", 5)))


@pytest.mark.parametrize(
    ("op", "spoil", "message"),
    [
        ("layer", lambda y: y * 1.05, "the result has a relative error"),
        ("layer", lambda y: torch.cat([y[:-1], y[-1:] * 1.08]), "a row of the result"),
        ("layer", lambda y: y.index_fill(0, torch.tensor(1), torch.nan), "not finite"),
        ("train", lambda y: y.detach() + 2 * (y - y.detach()), "the gradient of x"),
    ],
)
def test_a_wrong_result_of_ours_is_not_timed_and_fails_the_run(
    op, spoil, message, measure, gmg, monkeypatch
):
    real = gmg.fused_moe
    monkeypatch.setattr(gmg, "fused_moe", lambda *arguments: spoil(real(*arguments)))
    record = measure(plan.Row(op, TINY, "bf16", 300))
    assert list(record["contenders"]["ours"]) == ["failed"] and "us" in record["contenders"]["loop"]
    assert message in record["contenders"]["ours"]["failed"]
    assert not Results([], [record]).passed()


@pytest.mark.parametrize(("op", "option"), [("block", "shared"), ("lora", "lora")])
def test_a_layer_that_drops_its_option_fails_the_check(op, option, measure, gmg, monkeypatch):
    real = gmg.fused_moe
    monkeypatch.setattr(
        gmg, "fused_moe", lambda *a, **options: real(*a, **options | {option: None})
    )
    record = measure(plan.Row(op, TINY, "bf16", 40))
    assert "the result has a relative error" in record["contenders"]["ours"]["failed"]


def test_skewed_tokens_give_nine_tenths_of_their_slots_to_top_k_experts():
    case = CASES["skew"](Model("wide", 512, 32, 32, 4), "bf16", 500)
    counts = case.ids.flatten().bincount()
    assert counts.topk(4).values.sum() / counts.sum() == pytest.approx(0.9, abs=0.03)


def test_graphs_take_turns_and_the_loop_stays_out_of_them(measure, monkeypatch):
    pytest.importorskip("triton")
    import timing

    samples, graph = iter(range(1000, 0, -1)), SimpleNamespace(replay=lambda: None)
    monkeypatch.setattr(measuring, "_default_device", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", nullcontext)
    monkeypatch.setattr(timing, "_evict", lambda: lambda: None)
    monkeypatch.setattr(timing, "once_us", lambda call: 20.0 * next(samples))
    monkeypatch.setattr(timing, "_read_us", lambda size: timing.cold_us(lambda: None, 2))
    monkeypatch.setattr(timing, "_flops_per_us", lambda fp8: 1e9)
    record = measure(plan.Row("train", TINY, "bf16", 3), "cuda")
    assert_all_timed(record)
    assert [got["clock"] for got in record["contenders"].values()] == ["graph", "graph", "eager"]
    assert record["floor_us"]


def test_a_peer_that_raises_errs_crashes_or_hangs_costs_only_its_own_entries(
    command, tmp_path, monkeypatch, capsys
):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").touch()
    (tmp_path / "vllm" / "_custom_ops.py").write_text(MOCK_VLLM)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    line = "--device cpu --ops router --formats fp32 --peers vllm --plots none --tokens"
    assert command(f"{line} 1 2 3 4 5 --model deepseek-v3 --out crash") == 0
    table = capsys.readouterr().out
    rows = json.loads((tmp_path / "crash" / "results.json").read_text())["rows"]
    reasons = [row["contenders"]["vllm"].get("failed", "") for row in rows]
    assert not reasons[0] and "no such kernel" in reasons[1] and "relative error" in reasons[2]
    assert "status -6" in reasons[3] and reasons[4] == reasons[3]
    assert table.count("| failed |") == 3 and "| wrong |" in table and reasons[3] in table

    assert command(f"{line} 4 --model kimi-k2 --patience 5 --out hang") == 0
    assert "no answer in 5 s" in capsys.readouterr().out


def test_a_row_that_cannot_be_built_fails_the_run_but_does_not_end_it(command, tmp_path):
    line = f"--device cpu --ops router --formats bf16 --shape 64,32,4,2 --tokens {2**62} 1 --out a"
    assert command(f"{line} --plots none") == 1
    first, second = Results.load([tmp_path / "a"]).rows
    assert "setting the row up" in first["contenders"]["ours"]["failed"]
    assert_all_timed(second)


def test_the_limit_on_time_ends_a_run(command, capsys):
    assert command("--device cpu --shape 64,32,4,2 --seconds 0.01") == 1
    assert "Out of time after 0 of" in capsys.readouterr().err


def test_the_documented_commands_run_or_at_least_choose_rows(command, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        saved(tmp_path / name / "results.json", {("layer", "fp8", len(name)): {"ours": 2.0}})
    page = (ROOT / "docs" / "reference" / "benchmarks.md").read_text()
    lines = re.findall(r"^python bench/run\.py (.*)", page, re.M)
    for line in lines:
        assert command(line if "cpu" in line or "--from" in line else f"{line} --list") == 0
    assert lines and "loop (eager)" in (tmp_path / "build/bench/cpu/results.md").read_text()
    assert all(f"`{name}`" in page for op in plan.OPS for name in (op, *plan.OPS[op].formats))


def test_presets_hold_distinct_rows_that_exist():
    assert len(plan.PRESETS["comparison"]) == 145
    for rows in plan.PRESETS.values():
        assert len({row.key for row in rows}) == len(rows) and not any(r.obstacle for r in rows)


def test_options_narrow_a_preset_and_skip_what_is_done(command, tmp_path, capsys):
    assert command("--preset comparison --model mixtral --formats fp8 --tokens 8 --list") == 0
    assert capsys.readouterr().out == "layer/mixtral/fp8/8\n"
    done = new_record(plan.rows("layer", ["olmoe"], ["fp8"], [1])[0])
    Results([], [done | {"contenders": {"ours": {"us": 1}}}]).save(tmp_path / "done.json")
    assert command("--model olmoe --formats fp8 --tokens 1 2 --skip done.json --list") == 0
    assert capsys.readouterr().out == "layer/olmoe/fp8/2\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--shape 64,32,4", "must be H,I,E,K"),
        ("--shape 64,32,4,5", "K must be at most E"),
        ("--tokens 0", "must be above 0"),
        ("--shape 64,24,4,2 --formats nvfp4", "multiples of 16"),
        ("--shape 128,64,4,2 --formats int4-a8", "multiples of 128"),
        ("--ops router --formats nvfp4", "no row fits"),
        ("--peers humming", "not installed: humming"),
        ("--from nothing.json", "holds no results"),
        ("--from results.json other.json", "cannot be merged"),
        ("--out .", "already holds results"),
    ],
)
def test_a_bad_command_is_refused(line, message, command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(options, "provider", lambda peer: peer != "humming")
    monkeypatch.setattr(options, "default_peers", lambda device: [])
    saved(tmp_path / "results.json", {})
    saved(tmp_path / "other.json", {}, device="Another card")
    with pytest.raises(SystemExit, match="2"):
        command(line)
    assert message in capsys.readouterr().err


def test_merged_files_give_one_table_and_a_plot_for_each_op(command, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    rows = {("layer", "bf16", size): {"ours": 9.0, "torch": 30.0} for size in (1, 8)}
    saved(tmp_path / "a.json", rows | {("gemm", "fp8", 64): {"ours": 2.0, "humming": 3.0}})
    saved(tmp_path / "b.json", {("layer", "bf16", 8): {"ours": 10.0, "sonic": 20.0}})
    assert command("--from a.json b.json --out both") == 0
    table = capsys.readouterr().out
    assert "| tiny | bf16 | 8 | 1.0 | 10.0 | 30.0 | 20.0 | 2.00 (sonic) |" in table
    assert "A peer ran 3 of the 3 rows" in table and "over ours is 2.15." in table
    assert sorted(os.listdir(tmp_path / "both")) == ["gemm.png", "layer.png", "results.md"]
    assert command("--from a.json b.json --peers torch --plots none") == 0
    assert "| 10.0 | 30.0 | 3.00 (torch) |" in capsys.readouterr().out


def test_the_summary_lists_the_rows_that_are_lost_or_drawn(command, tmp_path, capsys):
    times = {1: {"vllm": 90.0}, 2: {"torch": 101.0}, 3: {"torch": 110.0}, 4: {}}
    saved(tmp_path / "a.json", {("layer", "bf16", n): {"ours": 100.0} | times[n] for n in times})
    assert command("--from a.json --plots none") == 0
    summary = capsys.readouterr().out.split("## Summary")[1]
    assert "A peer ran 3 of the 4 rows" in summary and "over ours is 1.00." in summary
    lost = ["layer/tiny/bf16/1: 0.900 (vllm)", "layer/tiny/bf16/2: 1.010 (torch)"]
    assert re.findall(r"^- (.*)", summary, re.M) == lost


def test_without_matplotlib_there_is_a_table_and_a_hint(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    saved(tmp_path / "a.json", {("layer", "bf16", 1): {"ours": 9.0}})
    assert command("--from a.json --out a") == 0
    assert ".[bench]" in capsys.readouterr().err and os.listdir(tmp_path / "a") == ["results.md"]


def test_a_cliff_is_a_slower_small_batch_or_a_jump_beyond_the_work(command, tmp_path, capsys):
    def count(times, touched=None):
        return len(list(cliffs(times, touched or dict.fromkeys(times, 1))))

    assert count({1: 14, 2: 24, 64: 440, 65: 430, 8192: 1000, 16384: 2050}) == 0
    assert count({64: 440, 65: 600, 128: 610}) == count({32: 400, 64: 700, 128: 500}) == 1
    assert count({2: 200, 4: 500}) == 1 and count({2: 200, 4: 500}, {2: 2, 4: 5}) == 0
    rows = {("sweep", "fp8", size): {"ours": us} for size, us in ((64, 440), (65, 600))}
    saved(tmp_path / "a.json", rows)
    assert command("--from a.json --plots none") == 1
    assert "Cliff in tiny, fp8: 65 tokens" in capsys.readouterr().out


def test_the_calls_of_an_awkward_pair_fill_as_many_slots(gmg):
    from cliffs import call_of, pairs

    small = [pair for pair in pairs() if pair[0].endswith("/dense/12")]
    assert len(small) == 6
    for name, *layers in small:
        with torch.device("meta"):
            shapes = [[x.shape for x in call_of(gmg, layer).args] for layer in layers]
        assert shapes[0] != shapes[1] or name.startswith("fp16")
        for layer in layers:
            ids = call_of(gmg, replace(layer, hidden=8, width=8)).args[-1]
            local = (ids >= 0) & (ids < (layer.busy or layer.experts))
            assert local.sum() == 12 * layer.top_k
            assert (ids >= 0).sum() == local.sum() * layer.ranks


def test_int4s_awkward_pairs_differ_in_their_scales_alone(gmg):
    from cliffs import call_of, pairs

    named = {name: layers for name, *layers in pairs()}

    def forms(kind):
        with torch.device("meta"):
            weights = [call_of(gmg, layer).args[1] for layer in named[f"{kind}/int4/12"]]
        return [(w.group_size, w.raw_arguments[1].dtype, w.symmetric) for w in weights]

    plain = 128, torch.bfloat16, True
    assert forms("scales") == forms("fp16") == [(128, torch.float16, True), plain]
    assert forms("zeros") == [(128, torch.bfloat16, False), plain]
