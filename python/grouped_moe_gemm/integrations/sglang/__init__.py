"""The SGLang plug-in. SGLang calls `register` in each process; see docs/guide/engines.md."""

import logging
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from torch import nn

from .._serving.eligibility import SWITCH, Unsupported, require_release, switched_on

__all__ = ["register"]

# Everything that we read and replace is private, and moves between releases.
CHECKED_RELEASES = ("0.5.17", "1.0.1")
_LOADER = "sglang.srt.model_loader.loader"
logger = logging.getLogger(__name__)


@cache
def register() -> None:
    """Asks SGLang to show us each model that it builds or saves. It changes nothing else."""
    # A process that will build one has the loader by now. Importing it would initialise CUDA.
    if not switched_on() or _LOADER not in sys.modules:
        return
    try:
        require_release("SGLang", version("sglang"), CHECKED_RELEASES)
    except Unsupported as reason:
        logger.warning("grouped_moe_gemm takes nothing: %s", reason)  # INFO is not yet printed
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{_LOADER}._initialize_model", _build_model, HookType.AROUND)
    for saver in ("ShardedStateLoader", "RemoteModelLoader"):
        HookRegistry.register(f"{_LOADER}.{saver}.save_model", _save_model, HookType.AROUND)


def _build_model(stock: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    """Every loader starts here. The weights have their shapes then, and no values yet."""
    model = stock(*args, **kwargs)
    try:
        from ._model import plan_model, take_over

        plans = plan_model(model)
    except Exception:
        logger.exception("grouped_moe_gemm takes nothing: its checks failed")
    else:
        take_over(plans)
    return model


def _save_model(stock: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """These files are read back as SGLang's own kernels hold their weights."""
    for name, module in model.named_modules():
        if getattr(module, "keeps_checkpoint_layout", False):
            raise RuntimeError(
                f"{name}: grouped_moe_gemm keeps these weights in the checkpoint's layout, which "
                f"SGLang could not load from such a file. To save, start with {SWITCH}=0."
            )
    stock(model, *args, **kwargs)
