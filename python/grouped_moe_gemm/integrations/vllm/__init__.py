"""The vLLM plug-in. vLLM calls `register` in each of its processes; see docs/guide/engines.md."""

import logging
from functools import cache
from importlib.metadata import version

import torch

from .._serving.eligibility import Unsupported, require, require_release, switched_on

__all__ = ["register"]

# Everything that we hook is private, and moves between releases.
CHECKED_RELEASES = ("0.26.0", "0.36.0")
logger = logging.getLogger("vllm.grouped_moe_gemm")  # vLLM prints its own tree of loggers only


@cache
def register() -> None:
    """Hooks vLLM's MoE layers. It changes nothing if it fails, and never raises."""
    if not switched_on():
        return
    try:
        require_release("vLLM", version("vllm"), CHECKED_RELEASES)
        require(torch.version.cuda, "torch was built without CUDA")
        from ._hooks import install

        install()
    except Unsupported as reason:
        logger.info("grouped_moe_gemm takes nothing: %s", reason)
    except Exception:
        logger.exception("grouped_moe_gemm takes nothing: its hooks could not be installed")
