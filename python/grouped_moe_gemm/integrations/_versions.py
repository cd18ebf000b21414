"""Models that the older of the supported versions of transformers get wrong, without saying so."""

from collections.abc import Callable
from typing import Any, NamedTuple


class _Fault(NamedTuple):
    fixed: tuple[int, int]  # the first version without it
    what: str
    applies: Callable[[Any], bool] = lambda config: True


_CONSTANT_SWIGLU = _Fault(
    (5, 19),
    "ignores swiglu_limit and swiglu_alpha",
    lambda config: (
        getattr(config, "swiglu_limit", 7) != 7 or getattr(config, "swiglu_alpha", 1.702) != 1.702
    ),
)
_FAULTS = {
    "minimax_m2": _Fault(
        (5, 18),
        "ignores rotary_dim, and rotates the whole head",
        lambda config: (
            getattr(config, "rotary_dim", None) not in (None, config.head_dim)
            and "partial_rotary_factor" not in config.rope_parameters
        ),
    ),
    "gpt_oss": _CONSTANT_SWIGLU,
    "openai_privacy_filter": _CONSTANT_SWIGLU,
    "deepseek_v4": _Fault((5, 20), "passes the results of FP32 norms to 16-bit layers"),
    "mimo_v2_flash": _Fault(
        (5, 20),
        "ignores sliding_window_size, and attends to a window of another size",
        lambda config: (
            getattr(config, "sliding_window_size", None) not in (None, config.sliding_window - 1)
        ),
    ),
    "hy_v4": _Fault((5, 25), "rotates the halves of a head instead of adjacent pairs"),
}


def require_right_version(config: Any) -> None:
    """`config` is the language model's."""
    from transformers import __version__

    fault = _FAULTS.get(config.model_type)
    installed = tuple(int(part) for part in __version__.split(".")[:2])
    if fault and installed < fault.fixed and fault.applies(config):
        needed = ".".join(map(str, fault.fixed))
        raise ValueError(
            f"for {config.model_type}, it {fault.what}. "
            f'Upgrade it: pip install "transformers>={needed}"'
        )


def apply_time_step_limit(model: Any) -> None:
    """Before 5.25, Nemotron-H's Mamba layers take `time_step_min` for the config's lower limit."""
    config = model.config.get_text_config()
    if config.model_type == "nemotron_h":
        for module in model.modules():
            if hasattr(module, "time_step_limit"):
                module.time_step_limit = config.time_step_limit
