"""The package as a whole: its main program, its loader, its ABI and its install."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import _source_loader
import pytest
import torch
from _source_loader import NAME, ROOT, STAMP

import grouped_moe_gemm as gmg
from grouped_moe_gemm import __main__ as main_program


def python(*args, **environment):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture
def artifact(tmp_path):
    """A copy of the checkout's build, laid out as an install."""
    package, build = tmp_path / NAME, _source_loader.build()
    shutil.copytree(_source_loader.PACKAGE, package)
    for file in (*build.glob("_C.*.so"), build / STAMP):
        shutil.copy(file, package)
    return tmp_path


def test_the_main_program_reports_device_error_and_time(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [NAME])
    assert main_program.main() == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("Device", "Back end", "error", "time", "OK"))
    assert ("smaller case on the CPU path" in printed) != torch.cuda.is_available()


def test_importing_the_parity_helpers_leaves_the_package_alone():
    imports = (
        "from _source_loader import load_source_ops; from test_grouped_moe_gemm import make_sf"
    )
    run = python(
        "-c",
        f"{imports}; import sys; print({NAME!r} in sys.modules)",
        PYTHONPATH=str(ROOT / "tests"),
    )
    assert run.stdout.strip() == "False", run.stderr


def test_a_build_made_elsewhere_is_reused_only_while_its_hash_matches(artifact, monkeypatch):
    folder = artifact / NAME
    monkeypatch.setenv("GMG_BUILD_DIR", str(folder))
    monkeypatch.setattr(_source_loader, "_run", lambda *_: pytest.fail("it compiled"))
    assert _source_loader.build() == folder.resolve()
    (folder / STAMP).write_text("another")
    assert not _source_loader.is_current(folder)


def test_a_second_copy_of_the_package_is_refused(artifact):
    with pytest.raises(RuntimeError, match="already imported"):
        _source_loader.load_installed_ops(artifact)


def test_the_installed_package_agrees_with_the_checkout():
    try:
        metadata.version(NAME)
    except metadata.PackageNotFoundError:
        pytest.skip("the package is not installed")
    run = python(ROOT / "bench" / "source_vs_installed.py")
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_stale_install_is_reported_as_stale(artifact):
    (artifact / NAME / STAMP).write_text("older")
    with (artifact / NAME / "ops.py").open("a") as file:
        file.write("# older\n")
    run = python(ROOT / "bench" / "source_vs_installed.py", "--artifact", artifact)
    assert run.returncode == 1
    assert run.stdout.startswith("the install is stale") and run.stdout.endswith("csrc, ops.py\n")


def test_our_declarations_of_the_stable_abi_agree_with_torchs(tmp_path):
    """C functions cannot be overloaded, so a declaration that differs does not compile."""
    dtypes = {
        "UInt8": "Byte", "Int8": "Char", "Int16": "Short", "Int32": "Int", "Int64": "Long",
        "Float16": "Half", "Float32": "Float", "Float64": "Double", "Bool": "Bool",
        "BFloat16": "BFloat16", "E5M2": "Float8_e5m2", "E4M3": "Float8_e4m3fn",
        "E8M0": "Float8_e8m0fnu", "E2M1x2": "Float4_e2m1fn_x2",
        "UInt16": "UInt16", "UInt32": "UInt32", "UInt64": "UInt64",
    }  # fmt: skip
    headers = ["torch/csrc/stable/c/shim.h", "torch/headeronly/core/ScalarType.h"]
    lines = [f'#include "{name}"' for name in (*headers, "bindings/torch_abi.h", "common/tensor.h")]
    lines += [
        f"static_assert(int(gmg::DType::k{ours}) == int(c10::ScalarType::{theirs}));"
        for ours, theirs in dtypes.items()
    ]
    lines += ['#include "ATen/dlpack.h"', '#include "bindings/dlpack.h"', "#include <cstddef>"]
    for ours, theirs in [
        ("View, device_index", "DLTensor, device.device_id"),
        ("View, dim", "DLTensor, ndim"),
        ("View, bits", "DLTensor, dtype.bits"),
        ("View, sizes", "DLTensor, shape"),
        ("View, byte_offset", "DLTensor, byte_offset"),
        ("Exchange, view", "DLPackExchangeAPI, dltensor_from_py_object_no_sync"),
    ]:
        lines.append(f"static_assert(offsetof(gmg::dlpack::{ours}) == offsetof({theirs}));")
    (tmp_path / "both.cpp").write_text("\n".join(lines))
    includes = [f"-I{Path(torch.__file__).parent / 'include'}", f"-I{ROOT / 'csrc'}"]
    command = ["c++", "-std=c++20", "-fsyntax-only", "-DUSE_CUDA", *includes, tmp_path / "both.cpp"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_version_is_the_projects():
    assert f'\nversion = "{gmg.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
