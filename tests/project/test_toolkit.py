"""Where the build takes nvcc from, and when the tests take the wheel's build. Scripts stand for
nvcc and nvidia-smi, so nothing is compiled."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import _source_loader
import pytest
from _source_loader import MODULE, ROOT, STAMP

HOOKS = ["get_requires_for_build_wheel", "get_requires_for_build_editable"]
GLIBC = "mathcalls.h(206): error: exception specification is incompatible"
FAULTS = {
    "old": ({"release": "12.4"}, "12.8 or later; got 12.4"),
    "glibc": ({"error": GLIBC}, f"glibc and C++ compiler: {GLIBC}"),
    "broken": ({"release": "none"}, "does not run"),
}
every_hook = pytest.mark.parametrize("hook", HOOKS)


@pytest.fixture
def backend(monkeypatch, tmp_path):
    """The back end on a machine with no toolkit, over a scikit-build-core that echoes settings."""
    hooks = {hook: lambda settings, hook=hook: [hook, *settings] for hook in HOOKS}
    inner = SimpleNamespace(**hooks, build_sdist=object())
    monkeypatch.setitem(sys.modules, "scikit_build_core.build", inner)
    monkeypatch.syspath_prepend(ROOT / "cmake")
    module = importlib.import_module("build_backend")
    monkeypatch.setattr(module.toolkit, "HOMES", tmp_path)
    monkeypatch.setattr(module.toolkit, "_cuda_of_driver", lambda: 0)
    monkeypatch.setattr(
        metadata, "distribution", lambda name: metadata.PathDistribution(tmp_path / "site" / name)
    )
    for variable in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "CUDAFLAGS", "CUDAHOSTCXX"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
    yield module
    for name in ("build_backend", "toolkit", "kept_build", "architectures", "source_hash"):
        del sys.modules[name]


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def make_nvcc(home, release="13.0", error=None, unless="never"):
    """It fails to compile with `error`, unless its arguments hold `unless`."""
    failure = f'echo "{error}" >&2; exit 1' if error else ""
    cases = f'--version) echo "release {release}, V1";; *"{unless}"*) ;; *) {failure};;'
    return script(home / "bin" / "nvcc", f'case "$*" in {cases} esac')


def make_gpu(folder, driver="580.65.06", capability="9.0"):
    cases = f"*driver_version) echo {driver};; *compute_cap) echo {capability};;"
    script(folder / "path" / "bin" / "nvidia-smi", f'case "$1" in {cases} esac')


@every_hook
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_without_a_toolkit_that_works_wheels_are_required(backend, tmp_path, hook, fault):
    if fault:
        make_nvcc(tmp_path / "path", **FAULTS[fault][0])
    first, setting, *added = getattr(backend, hook)({"setting": "1"})
    assert (first, setting) == (hook, "setting")
    assert "nvidia-cuda-nvcc==13.2.*" in added
    assert all(requirement.endswith("==13.2.*") for requirement in added)

    fetched = make_nvcc(tmp_path / "site/nvidia/cu13", "13.2")
    assert backend.toolkit.find_nvcc() == fetched


@every_hook
@pytest.mark.parametrize("place", ["CUDACXX", "CUDA_HOME", "CUDA_PATH", "path", "cuda", "cuda-13"])
def test_with_a_toolkit_nothing_is_added(backend, monkeypatch, tmp_path, hook, place):
    nvcc = make_nvcc(home := tmp_path / place)
    if place.isupper():
        monkeypatch.setenv(place, nvcc if place == "CUDACXX" else str(home))
    assert getattr(backend, hook)({}) == [hook]
    assert backend.toolkit.find_nvcc() == nvcc


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_nvcc_is_passed_over_unless_it_is_named(backend, monkeypatch, tmp_path, fault):
    options, reason = FAULTS[fault]
    faulty, sound = make_nvcc(tmp_path / "path", **options), make_nvcc(tmp_path / "cuda")
    assert backend.toolkit.find_nvcc() == sound
    monkeypatch.setenv("CUDACXX", faulty)
    with pytest.raises(SystemExit, match=f"(?s){re.escape(reason)}.*without CUDACXX"):
        backend.get_requires_for_build_wheel({})


@pytest.mark.parametrize("variable", ["CUDACXX", "CUDAFLAGS", "CUDAHOSTCXX"])
def test_the_trial_takes_the_users_host_compiler(backend, monkeypatch, tmp_path, variable):
    nvcc = make_nvcc(tmp_path / "cuda", error="error: unsupported GNU", unless="-ccbin g++-13")
    before = {"CUDACXX": f"{nvcc} -ccbin ", "CUDAFLAGS": "-ccbin ", "CUDAHOSTCXX": ""}
    monkeypatch.setenv(variable, before[variable] + "g++-13")
    assert backend.toolkit.find_nvcc() == nvcc


@every_hook
@pytest.mark.parametrize("has_cuda_13", [False, True])
def test_an_old_driver_takes_cuda_12_or_stops_the_build(backend, tmp_path, hook, has_cuda_13):
    make_gpu(tmp_path, "570.86.15")
    if has_cuda_13:
        make_nvcc(tmp_path / "cuda")
    with pytest.raises(SystemExit, match=r"(?s)580 or later; got 570\.86\.15.*Install CUDA 12\.8"):
        getattr(backend, hook)({})
    older = make_nvcc(tmp_path / "cuda-12.8", "12.8")
    assert getattr(backend, hook)({}) == [hook] and backend.toolkit.find_nvcc() == older


def test_cuda_compat_lets_an_old_driver_take_cuda_13(backend, monkeypatch, tmp_path):
    make_gpu(tmp_path, "535.216.01")
    monkeypatch.setattr(backend.toolkit, "_cuda_of_driver", lambda: 13)
    nvcc = make_nvcc(tmp_path / "cuda")
    assert backend.toolkit.find_nvcc() == nvcc


def test_cmake_is_told_the_path_or_the_command_to_install(backend, tmp_path):
    def run(nvcc):
        command = [sys.executable, "-S", ROOT / "cmake" / "toolkit.py"]
        environment = {"CUDACXX": nvcc, "PATH": ""}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    nvcc = make_nvcc(tmp_path / "sound")
    assert run(nvcc).stdout == nvcc
    failed = run(str(tmp_path / "absent"))
    (arguments,) = re.findall("pip install --target ~/cuda (.*)", failed.stderr)
    assert failed.returncode == 1 and shlex.split(arguments) == backend.toolkit.REQUIREMENTS


def test_other_hooks_are_those_of_scikit_build_core(backend):
    assert backend.build_sdist is sys.modules["scikit_build_core.build"].build_sdist
    assert not hasattr(backend, "prepare_metadata_for_build_wheel")


@pytest.fixture
def checkout(backend, monkeypatch, tmp_path):
    """A copy of the build's scripts. `install` makes a wheel's files. CMake is not run."""
    root, commands = tmp_path / "checkout", []
    shutil.copytree(ROOT / "cmake", root / "cmake")
    (root / "CMakeLists.txt").touch()
    kept = root / backend.kept_build.FOLDER.relative_to(ROOT)
    cmake = script(tmp_path / "cmake", f'echo "$4" > {tmp_path}/target')
    monkeypatch.setattr(backend.kept_build, "ROOT", root)
    monkeypatch.setattr(backend.kept_build, "FOLDER", kept)
    monkeypatch.setattr(_source_loader, "ROOT", root)
    monkeypatch.setattr(_source_loader, "_run", lambda *command: commands.append(command))
    for variable in ("GMG_BUILD_DIR", "GMG_STRICT", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(variable, raising=False)

    def install(hopper):
        def build_wheel(wheels, settings, metadata):
            assert settings == {"build-dir": str(kept)}
            (kept / "CMakeFiles" / ("hopper.dir" if hopper else "_C.dir")).mkdir(parents=True)
            (kept / "CMakeCache.txt").write_text(f"CMAKE_COMMAND:INTERNAL={cmake}\n")
            (kept / MODULE).write_text("the wheel's")
            (kept / STAMP).write_text(_source_loader.source_hash())

        sys.modules["scikit_build_core.build"].build_wheel = build_wheel
        backend.build_wheel("wheels")

    return SimpleNamespace(root=root, kept=kept, commands=commands, install=install)


def test_the_tests_compile_nothing_after_an_install(checkout, tmp_path):
    for _ in range(2):
        checkout.install(hopper=True)
    assert (_source_loader.build() / MODULE).read_text() == "the wheel's"
    assert not checkout.commands and (tmp_path / "target").read_text() == "mock\n"


@pytest.mark.parametrize("capability", ["8.0", "9.0"])
def test_a_build_for_other_gpus_lends_its_kernels_except_on_hopper(checkout, tmp_path, capability):
    make_gpu(tmp_path, capability=capability)
    checkout.install(hopper=False)
    _source_loader.build()
    lent = f"-DGMG_PORTABLE_FROM={checkout.kept}" in checkout.commands[0]
    assert lent == (capability == "8.0")


@pytest.mark.parametrize("change", ["source", "gpu", "GMG_STRICT", "TORCH_CUDA_ARCH_LIST"])
def test_after_a_change_the_tests_compile_for_themselves(checkout, monkeypatch, tmp_path, change):
    checkout.install(hopper=True)
    if change == "source":
        (checkout.root / "CMakeLists.txt").write_text("changed")
    elif change == "gpu":
        make_gpu(tmp_path, capability="12.0")
    else:
        monkeypatch.setenv(change, "1")
    assert not (_source_loader.build() / MODULE).exists()
    assert checkout.commands and "GMG_PORTABLE_FROM" not in str(checkout.commands)
