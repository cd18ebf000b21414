"""The rules of docs/dev/development.md for which code may know what."""

import re

import pytest
from _source_loader import ROOT

CSRC = ROOT / "csrc"


def lines_with(pattern, *folders):
    """Comments do not count."""
    files = [file for folder in folders for file in (CSRC / folder).rglob("*") if file.is_file()]
    assert files
    return [
        f"{file.relative_to(CSRC)}: {line.strip()}"
        for file in files
        for line in file.read_text().splitlines()
        if re.search(pattern, line.partition("//")[0])
    ]


def test_the_planners_name_no_format_and_no_architecture():
    assert not lines_with(r"(?i)fp4|e2m1|e8m0|sm90|hopper|portable", "ops/gemm", "ops/moe")


def test_only_formats_instances_and_the_quantiser_name_a_four_bit_format():
    naming = lines_with(r"\b(Int4|Nvfp4|Mxfp4)\b|formats/(int4|nvfp4|mxfp4)\.cuh", "kernels")
    assert not [
        line for line in naming if not re.match(r"\S*/(formats/|instances/|quantize)", line)
    ]


def test_the_planners_include_nothing_of_cuda():
    assert not lines_with(r"#include.*(cuda|cute|cutlass|\.cuh|kernels/\w+/)", "ops", "common")


@pytest.mark.parametrize(
    ("folder", "above"),
    [
        ("common", "bindings|ops|kernels"),
        ("kernels", "bindings|ops"),
        ("kernels/shared", "kernels/(sm90|portable)"),
        ("kernels/portable", "kernels/sm90"),
        ("kernels/sm90", "kernels/portable"),
        ("ops", "bindings"),
    ],
)
def test_includes_point_down(folder, above):
    assert not lines_with(rf'#include ("({above})/|<(torch|pybind11)/)', folder)


def test_hoppers_gemm_has_one_entry_point():
    assert len(lines_with("__global__", "kernels/sm90/gemm")) == 1
