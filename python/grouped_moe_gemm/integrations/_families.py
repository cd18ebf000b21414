"""Refuses our experts for a model that would not run them, and adopts Llama 4.

transformers accepts a registered name for any model, and has no hook for saying otherwise. So two
methods of `PreTrainedModel` get a check, which does nothing unless our name was asked for.
"""

import inspect
import traceback
from functools import cache, wraps
from typing import Any

from .._runtime.library import NAMESPACE as NAME
from . import _llama4
from ._peft import adopt_wrappers


def _is_ours(module: Any) -> bool:
    return getattr(getattr(module, "config", None), "_experts_implementation", None) == NAME


def _runs_ours(model: Any) -> bool:
    return any(_is_ours(m) and hasattr(m, "is_concatenated") for m in model.modules())


def _refusal(model: Any) -> ValueError:
    return ValueError(
        f'experts_implementation: "{NAME}" needs a model whose experts follow transformers\' '
        f"experts interface; got {type(model).__name__}, in which nothing would run on it"
    )


def _is_part(model: Any, base: type) -> bool:
    """Whether another model is building it. A vision tower inherits a name that it does not use."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "__init__":
            builder = frame.f_locals.get("self")
            if isinstance(builder, base) and builder is not model:
                return True
    return False


def _set_for_llama4(model: Any, names: str | dict[str, str]) -> None:
    """transformers leaves the config of a family without the interface as it is."""
    for text_model in _llama4.text_models(model):
        key = "" if text_model.config is model.config else "text_config"
        name = names.get(key) if isinstance(names, dict) else names
        if name == NAME:
            _llama4.adopt(text_model)
        if name == NAME or (name is not None and _is_ours(text_model)):
            text_model.config._experts_implementation_internal = name


@cache
def refuse_other_families() -> None:
    from transformers import PreTrainedModel

    post_init, set_experts = PreTrainedModel.post_init, PreTrainedModel.set_experts_implementation

    @wraps(post_init)
    def checked_post_init(model: Any) -> None:
        for text_model in filter(_is_ours, _llama4.text_models(model)):
            _llama4.adopt(text_model)
        asked = any(map(_is_ours, model.modules()))
        if asked and not _runs_ours(model) and not _is_part(model, PreTrainedModel):
            raise _refusal(model)
        post_init(model)

    @wraps(set_experts)
    def checked_set_experts(model: Any, experts_implementation: str | dict[str, str]) -> None:
        names, before = experts_implementation, model.get_experts_implementation()
        set_experts(model, names)
        _set_for_llama4(model, names)
        if NAME in (names.values() if isinstance(names, dict) else [names]) and not _runs_ours(
            model
        ):
            set_experts(model, before)
            raise _refusal(model)
        adopt_wrappers(model)

    PreTrainedModel.post_init = checked_post_init
    PreTrainedModel.set_experts_implementation = checked_set_experts
