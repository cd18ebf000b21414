"""`python -m grouped_moe_gemm info`: what a bug report needs. No failure cuts it short."""

import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import grouped_moe_gemm as gmg

from .. import _C
from .._runtime import support
from .._runtime.forcing import portable_kernels
from . import check_mode, self_test


def _say(label: str, text: object) -> None:
    print(f"{label}: {text}", flush=True)  # a crash must not take the lines before it along


def _attempt(label: str, step: Callable[[], bool]) -> bool:
    try:
        return step()
    except Exception as error:
        _say(label, f"FAILED with {type(error).__name__}: {error}")
        return False


def _driver() -> str:
    try:
        return " ".join(Path("/proc/driver/nvidia/version").read_text().split("\n")[0].split())
    except OSError:
        return "not found"


def _versions() -> bool:
    _say("grouped_moe_gemm", f"{gmg.__version__}, in {Path(gmg.__file__).parent}")
    _say("torch", f"{torch.__version__}, for CUDA {torch.version.cuda or 'none'}")
    _say("Python", f"{platform.python_version()}, on {platform.platform()}")
    _say("NVIDIA driver", _driver())
    return True


def _build() -> bool:
    stamp = Path(_C.__file__).with_name("_C.sha256")
    _say("Source hash", stamp.read_text().strip() if stamp.exists() else "not recorded")
    for label, listed in (("Machine code", _C.NATIVE_ARCHITECTURES), ("PTX", _C.PTX_ARCHITECTURES)):
        _say(label, ", ".join(f"{capability / 10}" for capability in listed) or "none")
    _say("GMG_PORTABLE", "on" if _C.portable_forced() else "off")
    _say("GMG_CHECK", "on" if check_mode.is_on() else "off")
    with portable_kernels(False):  # or the lists would leave out Hopper's
        for family in ("gemm", "skinny", "single", "router", "tile"):
            kernels = getattr(_C, f"{family}_kernels")()
            hopper = sum(kernel.needs_hopper for kernel in kernels)
            _say(f"Kernels, {family}", f"{len(kernels) - hopper} portable, {hopper} for Hopper")
    return True


def _gpu(device: torch.device) -> bool:
    gpu = torch.cuda.get_device_properties(device)
    sizes = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
    _say(str(device), f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {sizes}")
    if refusal := support.refusal(device):
        _say("  REFUSED", refusal)
        return False
    hopper = _C.runs_hopper_kernels(True, device.index)
    _say("  Served by", "Hopper's kernels" if hopper else "the portable kernels")
    return True


def _test(case: self_test.Case, device: torch.device) -> bool:
    error = case.error(device)
    verdict = "ok" if error <= case.limit else "FAILED"
    _say(f"  {case.name}", f"{verdict}, error {error:.1e} (limit {case.limit})")
    return error <= case.limit


def report() -> bool:
    """Whether every GPU is served, and the self-test passes on the first that is."""
    passed = [_attempt("Versions", _versions), _attempt("Build", _build)]
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.device("cuda", index) for index in range(count)]
    if not gpus:
        _say("GPUs", "torch finds none")
    served = [gpu for gpu in gpus if _attempt(str(gpu), partial(_gpu, gpu))]
    device = served[0] if served else torch.device("cpu")
    _say("Self-test on", device)
    passed += [_attempt(f"  {case.name}", partial(_test, case, device)) for case in self_test.CASES]
    sound = all(passed) and served == gpus
    print("OK" if sound else "FAILED")
    return sound
