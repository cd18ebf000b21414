"""Tells what a module of vLLM's computes, by the code that a call of it would run."""

from torch import nn


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def forward_of(module: nn.Module) -> str:
    """The class that defines its `forward`, as in "llama.LlamaMLP"."""
    forward = type(module).forward
    name = f"{forward.__module__}.{forward.__qualname__}"
    return name.removeprefix("vllm.model_executor.models.").removesuffix(".forward")
