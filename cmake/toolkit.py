"""Where nvcc comes from. As a script, prints the path of the one from NVIDIA's wheels."""

import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

DEFAULT_HOME = "/usr/local/cuda"
RELEASE = "13.0"
# nvcc's wheel does not pin the others, so pip alone would mix releases.
WHEELS = (
    "nvidia-cuda-nvcc",
    "nvidia-nvvm",
    "nvidia-cuda-crt",
    "nvidia-cuda-runtime",
    "nvidia-cuda-cccl",
)
REQUIREMENTS = [f"{wheel}=={RELEASE}.*" for wheel in WHEELS]


def has_toolkit() -> bool:
    """Whether dependencies.cmake finds an nvcc without the wheels."""
    if os.environ.get("CUDACXX"):
        return True
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), DEFAULT_HOME]
    folders = filter(None, [*homes, *os.get_exec_path()])
    return any(shutil.which(Path(f, below, "nvcc")) for f in folders for below in ("bin", ""))


def wheel_nvcc() -> Path:
    """Raises LookupError unless every wheel is installed, and of the one release."""
    for wheel in WHEELS:
        try:
            version = metadata.version(wheel)
        except metadata.PackageNotFoundError:
            raise LookupError(f"{wheel} is not installed") from None
        if not version.startswith(f"{RELEASE}."):
            raise LookupError(f"{wheel} must be of CUDA {RELEASE}; got {version}")
    return Path(str(metadata.distribution(WHEELS[0]).locate_file("nvidia/cu13/bin/nvcc")))


def main() -> None:
    try:
        print(wheel_nvcc(), end="")
    except LookupError as error:
        quoted = " ".join(f'"{requirement}"' for requirement in REQUIREMENTS)
        # CMake does not wrap an indented line.
        sys.exit(
            f"grouped_moe_gemm compiles CUDA kernels and found no CUDA toolkit, and {error}. "
            "Set CUDA_HOME to a toolkit's folder, or install nvcc (a GPU is not needed) with\n"
            f"  {sys.executable} -m pip install {quoted}"
        )


if __name__ == "__main__":
    main()
