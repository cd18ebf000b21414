"""Where the build takes nvcc from. Nothing is compiled."""

import importlib
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
from _source_loader import ROOT

HOOKS = ["get_requires_for_build_wheel", "get_requires_for_build_editable"]


@pytest.fixture
def backend(monkeypatch, tmp_path):
    """The back end on a machine with no toolkit, over a scikit-build-core that echoes settings."""
    hooks = {hook: lambda settings, hook=hook: [hook, *settings] for hook in HOOKS}
    inner = SimpleNamespace(**hooks, build_wheel=object())
    monkeypatch.setitem(sys.modules, "scikit_build_core.build", inner)
    monkeypatch.syspath_prepend(ROOT / "cmake")
    module = importlib.import_module("build_backend")
    monkeypatch.setattr(module.toolkit, "DEFAULT_HOME", str(tmp_path / "default"))
    for variable in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "PATH"):
        monkeypatch.setenv(variable, "")
    yield module
    del sys.modules["build_backend"], sys.modules["toolkit"]


def make_nvcc(home):
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.touch(mode=0o755)
    return nvcc


def find_in_wheels(site, versions):
    """Runs the script as CMake does, in a Python that has only these wheels."""
    for wheel, version in versions.items():
        info = site / f"{wheel.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {wheel}\nVersion: {version}\n")
    command = [sys.executable, "-S", ROOT / "cmake" / "toolkit.py"]
    return subprocess.run(command, env={"PYTHONPATH": str(site)}, capture_output=True, text=True)


@pytest.mark.parametrize("hook", HOOKS)
def test_without_a_toolkit_wheels_of_one_release_are_required(backend, hook):
    first, setting, *added = getattr(backend, hook)({"setting": "1"})
    assert (first, setting) == (hook, "setting")
    assert "nvidia-cuda-nvcc==13.0.*" in added
    assert all(requirement.endswith("==13.0.*") for requirement in added)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("place", ["CUDACXX", "CUDA_HOME", "CUDA_PATH", "PATH", "default"])
def test_with_a_toolkit_nothing_is_added(backend, monkeypatch, tmp_path, hook, place):
    home = tmp_path / place
    nvcc = make_nvcc(home)
    if place != "default":
        monkeypatch.setenv(place, str({"CUDACXX": nvcc, "PATH": nvcc.parent}.get(place, home)))
    assert getattr(backend, hook)({}) == [hook]


def test_a_cuda_home_without_nvcc_is_no_toolkit(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert not backend.toolkit.has_toolkit()


def test_other_hooks_are_those_of_scikit_build_core(backend):
    assert backend.build_wheel is sys.modules["scikit_build_core.build"].build_wheel
    assert not hasattr(backend, "prepare_metadata_for_build_wheel")


def test_installed_wheels_are_found(backend, tmp_path):
    run = find_in_wheels(tmp_path, dict.fromkeys(backend.toolkit.WHEELS, "13.0.88"))
    assert (run.returncode, run.stdout) == (0, str(tmp_path / "nvidia/cu13/bin/nvcc"))


@pytest.mark.parametrize(
    ("nvvm", "reason"),
    [({}, "nvidia-nvvm is not installed"), ({"nvidia-nvvm": "13.1.80"}, "13.0; got 13.1.80")],
)
def test_missing_or_mixed_wheels_give_the_command_to_install(backend, tmp_path, nvvm, reason):
    others = {wheel: "13.0.88" for wheel in backend.toolkit.WHEELS if wheel != "nvidia-nvvm"}
    run = find_in_wheels(tmp_path, others | nvvm)
    assert run.returncode == 1
    assert reason in run.stderr
    arguments = run.stderr.partition(" -m pip install ")[2]
    assert shlex.split(arguments) == backend.toolkit.REQUIREMENTS
