"""Which devices this build serves."""

import torch

from .. import _C


def refusal(device: torch.device) -> str:
    """Why calls on `device` raise, or nothing if they work."""
    if device.type == "cpu":
        return ""
    if device.type != "cuda" or torch.version.hip:
        return f"grouped_moe_gemm runs on CPUs and NVIDIA's GPUs; got {device}"
    if not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
        return f"torch finds no {device}"
    gpu = torch.cuda.get_device_properties(device)
    built = _C.NATIVE_ARCHITECTURES, _C.PTX_ARCHITECTURES
    return _C.refusal(gpu.name, 10 * gpu.major + gpu.minor, *built, _C.driver_version())


def is_supported(device: torch.device | str | int | None = None) -> bool:
    """Whether calls work on `device`. None is the current GPU, or without one the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return not refusal(
        torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    )


def has_hopper_kernels(device: torch.device) -> bool:
    """Whether it runs the kernels that multiply in FP8, and by packed weights in backward.

    Other devices than GPUs stand for an H100.
    """
    return _C.runs_hopper_kernels(device.type == "cuda", device.index or 0)


# What torch.compiler.assume_constant_result does, less its import of the whole compiler.
has_hopper_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]
