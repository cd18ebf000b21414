"""The stress command and the sanitizer's driver find faults, and find none where there are none."""

import importlib
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch
from _source_loader import ROOT
from training_cases import layer_of, named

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
    pins = part("sanitize.pins")
    pinned = pins.PLAIN | pins.LAYER | {"tokens": 9, "out": True, "n": 40, "some tokens": 4}
    pinned |= {"sizes": [5, 9], "counts": [5, 9], "form": "m", "k": 64, "h": 64, "i": 64}
    kinds = {kind.__name__: kind for kind in part("stress.cases").SHARES}
    memory = part("stress.memory").GuardedMemory(device)
    return lambda name, more=None: part("stress.cases").attempt(
        kinds[name], part("stress.trial").Trial(memory, "0", pinned | (more or {}))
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


def alter(monkeypatch, name, change):
    """`change` gives the options that the function gets instead."""
    function = getattr(gmg, name)
    monkeypatch.setattr(gmg, name, lambda **options: function(**options | change(options)))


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


SHARED = {"shared": "alike", "gate": torch.float32, "format": "dense", "activation": "silu"}
MASKED = {"rows": 9, "counts": [5, -1, 99], "NaN rows": 0}


@pytest.mark.parametrize("name", ["fused_experts", "fused_moe", "fused_experts_gradients"])
def test_a_dropped_gate_is_caught(name, failure_of, monkeypatch):
    assert failure_of(name, SHARED) is None
    alter(
        monkeypatch,
        name.removesuffix("_gradients"),
        lambda given: {"shared": replace(given["shared"], gate=0 * given["shared"].gate)},
    )
    assert "errs by" in failure_of(name, SHARED)


@pytest.mark.parametrize("field", ["w13", "w2", "gate"])
def test_a_shared_experts_wrong_gradient_is_caught(field, failure_of, monkeypatch):
    def harm(y, args, options):
        if y.requires_grad:
            getattr(options["shared"], field).register_hook(lambda gradient: 1.25 * gradient)

    tamper(monkeypatch, "fused_experts", harm)
    assert failure_of("fused_experts_gradients", SHARED).startswith(f"shared_{field}'s gradient")


LORA = {"lora": True, "ranks": (4, 16)}


@pytest.mark.parametrize("name", ["fused_experts", "fused_moe", "fused_experts_gradients"])
def test_an_adapters_wrong_scale_is_caught(name, failure_of, monkeypatch):
    assert failure_of(name, LORA) is None
    alter(
        monkeypatch,
        name.removesuffix("_gradients"),
        lambda given: {"lora": replace(given["lora"], scale=1.25 * given["lora"].scale)},
    )
    assert "errs by" in failure_of(name, LORA)


@pytest.mark.parametrize("field", ["a13", "b13", "a2", "b2"])
def test_an_adapters_wrong_gradient_is_caught(field, failure_of, monkeypatch):
    def harm(y, args, options):
        getattr(options["lora"], field).register_hook(lambda gradient: 1.15 * gradient)

    tamper(monkeypatch, "fused_experts", harm)
    assert failure_of("fused_experts_gradients", LORA).startswith(f"lora_{field}'s gradient")


@pytest.mark.parametrize(
    ("choice", "change"),
    [("FP8 training", lambda g: 1.3 * g), ("autocast", lambda g: g.bfloat16().float())],
    ids=["fp8", "autocast"],
)
def test_a_wrong_or_rounded_weight_gradient_is_caught(choice, change, failure_of, monkeypatch):
    pins = {choice: True, "format": "dense", "dtype": torch.bfloat16}
    assert failure_of("fused_experts_gradients", pins) is None
    tamper(monkeypatch, "fused_experts", lambda y, _, given: given["w13"].register_hook(change))
    assert failure_of("fused_experts_gradients", pins).startswith("w13's gradient")


def test_a_product_that_overwrites_what_it_should_add_to_is_caught(failure_of, monkeypatch):
    assert failure_of("grouped_mm", {"accumulate": True}) is None
    function = gmg.grouped_mm
    monkeypatch.setattr(gmg, "grouped_mm", lambda *a, accumulate, **rest: function(*a, **rest))
    assert "errs by" in failure_of("grouped_mm", {"accumulate": True})


@pytest.mark.parametrize("name", ["fused_experts", "masked_experts"])
def test_another_blocks_scale_is_caught(name, failure_of, monkeypatch):
    pins = MASKED | {"FP8 input": True, "scales": "blocks", "h": 256}
    assert failure_of(name, pins) is None
    alter(monkeypatch, name, lambda given: {"hidden_scale": given["hidden_scale"].flip(-1)})
    assert "errs by" in failure_of(name, pins)


@pytest.mark.parametrize("name", ["fused_experts", "masked_experts"])
@pytest.mark.parametrize("group", [32, 64, 128, None])
def test_dropped_zero_points_are_caught(name, group, part, failure_of, monkeypatch):
    pins = MASKED | part("sanitize.pins").int4(group, torch.float32, True, h=256, i=128)
    assert failure_of(name, pins) is None

    def symmetric(given):
        data, scale, _ = given["w2"].raw_arguments
        return {"w2": gmg.Int4Weight.from_checkpoint(data, scale[..., 0])}

    alter(monkeypatch, name, symmetric)
    assert "errs by" in failure_of(name, pins)


@pytest.mark.hopper
@pytest.mark.parametrize("format", ["mxfp4", "int4_long"])
def test_four_bits_get_fp8s_tolerance_only_where_they_meet_it(format, part):
    layer = layer_of(format, 256, 128, 4, "cpu")

    def rounds(quantize, tokens, device):
        given = named(layer, *layer.inputs(tokens, 2))
        given = {n: v.to(device) for n, v in given.items() if n != "quantize_activations"}
        given["quantize_activations"] = quantize
        return part("stress.formats").rounds_for_4_bits(gmg.fused_experts, given)

    calls = product((False, None, True), (2, 500), ("cpu", "meta"))  # "meta" is planned for
    rounding = [call for call in calls if rounds(*call)]
    assert rounding == [(True, 2, "cpu"), (True, 500, "cpu"), (True, 500, "meta")]


def test_a_row_may_move_as_far_as_rounding_its_input_moves_it(part, monkeypatch):
    """This case has zero points, and one row that the rounding moves by a fifth."""
    case = part("stress.memory").GuardedMemory("cpu"), 3401, 10442
    assert part("stress.cases").run_case(*case) is None
    monkeypatch.setattr(part("stress.experts").Tolerance, "terms_of_rounding", lambda *_: None)
    assert "1 of 1139 rows" in part("stress.cases").run_case(*case)


@pytest.mark.parametrize("out", [False, True])
@pytest.mark.parametrize(("row", "found"), [(4, "result"), (5, "the other rows")])
def test_a_masked_layouts_rows_are_checked_on_both_sides_of_a_count(
    row, found, out, failure_of, monkeypatch
):
    assert failure_of("masked_experts", MASKED | {"out": out}) is None
    tamper(monkeypatch, "masked_experts", lambda y, *_: y[0, row].fill_(3))
    assert failure_of("masked_experts", MASKED | {"out": out}).startswith(found)


@pytest.mark.parametrize(
    ("kind", "name"),
    [*((n, n) for n in ("fused_experts", "fused_moe", "masked_experts")),
     ("router_gemm", "dsv3_router_gemm")],
)  # fmt: skip
def test_a_bit_that_depends_on_the_batch_is_caught(kind, name, failure_of, monkeypatch):
    pins = MASKED | {"invariant": True, "first row": 5, "dtype": torch.float16}
    assert failure_of(kind, pins) is None
    tamper(
        monkeypatch, name, lambda y, *_: y.shape[-2] == 4 and y.view(torch.int16).bitwise_xor_(1)
    )
    assert "alone" in failure_of(kind, pins)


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
    numbers = (n for n in range(999) if cases.kind_of(3, n).__name__ == "fused_experts")
    tamper(monkeypatch, "fused_experts", lambda y, *_: y.add_(9))
    number = next(n for n in numbers if cases.run_case(memory, 3, n))  # one with tokens
    first = cases.run_case(memory, 3, number)
    cases.run_case(memory, 4, number)
    assert "errs by" in first and cases.run_case(memory, 3, number) == first


def test_a_case_that_outgrows_the_arena_runs_in_a_larger_one(part, monkeypatch):
    monkeypatch.setattr(part("stress.memory"), "ARENA_BYTES", 1 << 16)
    memory = part("stress.memory").GuardedMemory("cpu")
    assert [part("stress.cases").run_case(memory, 0, number) for number in range(30)] == [None] * 30
    assert len(memory._arena) > 1 << 16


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


@pytest.mark.hopper
def test_aimed_cases_reach_each_path_and_the_kernels_that_cannot_be_forced(part, monkeypatch):
    plans, memory = [], part("stress.memory").Memory("cpu")

    def plan(function, **given):
        plans.append(gmg.explain(function, **given))
        raise AssertionError("the plan is all that is needed")

    for name in ("fused_experts", "fused_moe", "masked_experts"):
        monkeypatch.setattr(gmg, name, partial(plan, getattr(gmg, name)))
    for case in part("sanitize.aimed").aimed_cases():
        if not case.registered and case.kind.__name__.startswith(("fused", "masked")):
            part("stress.cases").attempt(
                case.kind, part("stress.trial").Trial(memory, "0", case.pinned)
            )

    def launched(*words):
        suitable = [plan for plan in plans if all(word in plan.problem for word in words)]
        return {launch.kernel for plan in suitable for launch in plan.launches}

    for path, way in product(("decode", "prefill"), ("joins", "runs before")):
        assert launched(path, way) >= {"shared_gates", "repair_results"}
    for path in ("decode", "prefill"):
        assert "dequantize_rows" in launched(path, "tokens")
        assert launched(path, "Up to") >= {"dequantize_rows", "round_through_fp8"}
    assert launched("adapters") >= {"project_rows", "repair_results"}
    assert launched("Up to") >= {"quantize_fp8", "k_permute", "repair_results"}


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
