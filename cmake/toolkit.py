"""Where nvcc comes from. As a script, prints the path of the first one that works here."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from architectures import ask_gpus

HOMES = Path("/usr/local")  # of cuda and cuda-<release>
OLDEST = (12, 8)
DRIVERS = {12: 525, 13: 580}  # the oldest that runs each major release
FETCHED = (13, 2)  # earlier ones do not compile against glibc 2.42
# nvcc's wheel does not pin the others, so pip alone would mix releases.
WHEELS = (
    "nvidia-cuda-nvcc",
    "nvidia-nvvm",
    "nvidia-cuda-crt",
    "nvidia-cuda-runtime",
    "nvidia-cuda-cccl",
)
REQUIREMENTS = [f"{wheel}=={FETCHED[0]}.{FETCHED[1]}.*" for wheel in WHEELS]
# CCCL refuses a compiler and a runtime of different releases.
TRIAL = "#include <cmath>\n#include <cuda/std/cstdint>\n__global__ void trial() {}\n"


class NoToolkit(Exception):
    """No nvcc here works. The message has the reasons and the remedy."""


class Fetchable(NoToolkit):
    """That of NVIDIA's wheels may."""


def _cuda_of_driver() -> int:
    """The major release that libcuda runs. With cuda-compat it is later than the driver's own."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _driver_fault(major: int) -> str | None:
    """A machine with no driver builds for others."""
    driver, needed = "".join(ask_gpus("driver_version")[:1]), DRIVERS.get(major, 0)
    if driver and int(driver.partition(".")[0]) < needed and _cuda_of_driver() < major:
        return f"CUDA {major} needs driver {needed} or later; got {driver}"
    return None


def _run(*command: str | Path) -> tuple[bool, str]:
    """Whether it succeeded, and what it printed."""
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return False, str(error)
    return run.returncode == 0, run.stdout + run.stderr


def _fault(nvcc: str, *options: str) -> str | None:
    """A trial tells whether it suits this glibc and host compiler, which no table of ours could."""
    found = re.search(r"release (\d+)\.(\d+)", _run(nvcc, "--version")[1])
    if not found:
        return "it does not run as nvcc"
    if (release := (int(found[1]), int(found[2]))) < OLDEST:
        return f"it must be of CUDA {OLDEST[0]}.{OLDEST[1]} or later; got {found[1]}.{found[2]}"
    if fault := _driver_fault(release[0]):
        return fault
    flags = [*options, *shlex.split(os.environ.get("CUDAFLAGS", ""))]
    if host := os.environ.get("CUDAHOSTCXX"):
        flags += ["-ccbin", host]
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "trial.cu")).write_text(TRIAL)
        flags += ["-std=c++20", "-arch=sm_80", "-o", f"{source}.o"]
        compiled, printed = _run(nvcc, *flags, "-c", source)
    if compiled:
        return None
    errors = re.findall(r".*error.*", printed) or [printed.strip()]
    return f"it cannot compile with this machine's glibc and C++ compiler: {errors[0]}"


def _candidates() -> list[str]:
    homes = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")])
    folders = [Path(home, below) for home in homes for below in ("bin", "")]
    folders += map(Path, filter(None, os.get_exec_path()))
    folders += [HOMES / "cuda/bin", *sorted(HOMES.glob("cuda-*/bin"), reverse=True)]
    with suppress(metadata.PackageNotFoundError):
        folders.append(Path(str(metadata.distribution(WHEELS[0]).locate_file("nvidia/cu13/bin"))))
    by_target: dict[str, str] = {}
    for nvcc in filter(None, (shutil.which(folder / "nvcc") for folder in folders)):
        by_target.setdefault(os.path.realpath(nvcc), str(nvcc))
    return list(by_target.values())


def find_nvcc() -> str:
    """CUDACXX's, which may be followed by options, or else the first that works."""
    named = shlex.split(os.environ.get("CUDACXX", ""))
    reasons = []
    for nvcc in named[:1] or _candidates():
        if (fault := _fault(nvcc, *named[1:])) is None:
            return nvcc
        reasons.append(f"{nvcc}: {fault}")

    old_driver = _driver_fault(FETCHED[0])
    if old_driver:
        reasons.append(f"NVIDIA's wheels: {old_driver}")
        remedy = "Install CUDA 12.8 or 12.9 and set CUDA_HOME to its folder, or update the driver."
    else:
        remedy = (
            "Set CUDA_HOME to a toolkit that works. To get one (a GPU is not needed), run\n"
            f"  {sys.executable} -m pip install --target ~/cuda {shlex.join(REQUIREMENTS)}\n"
            "  export CUDA_HOME=~/cuda/nvidia/cu13"
        )
    if named:
        remedy = f"Only without CUDACXX and CMAKE_CUDA_COMPILER is another looked for. {remedy}"
    # CMake does not wrap an indented line.
    lines = ["grouped_moe_gemm compiles CUDA kernels, and found no nvcc that works.", *reasons]
    raise (NoToolkit if named or old_driver else Fetchable)("\n  ".join(lines) + f"\n{remedy}")


if __name__ == "__main__":
    try:
        print(find_nvcc(), end="")
    except NoToolkit as error:
        sys.exit(str(error))
