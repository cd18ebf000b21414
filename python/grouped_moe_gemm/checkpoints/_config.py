"""Refuses a config whose counts are malformed or past our limits, before they size anything."""

import math
import re
import reprlib
from pathlib import Path
from typing import Any

from .._limits import MOST_EXPERTS, MOST_TOP_K

MOST_LAYERS = 512
_EXPERTS = "num_experts|num_local_experts|n_routed_experts"
_TOP_K = "num_experts_per_tok(en)?|experts_per_token|top_k_experts|moe_(k|top_?k)"
# Keys whose values are whole numbers, or lists with one for each layer, and the largest allowed.
_LIMITS = {
    f"{_EXPERTS}|moe_num_experts": MOST_EXPERTS,
    _TOP_K: MOST_TOP_K,
    r"(num|n)_(\w+_)?layers|depth": MOST_LAYERS,
    "num_labels": 100_000,
    "(hidden|intermediate|moe_intermediate)_size": 1_000_000_000,
}
_PARTS = ("text_config", "vision_config")


def _first(config: dict[str, Any], keys: str) -> int | None:
    values = (config[key] for key in config if isinstance(key, str) and re.fullmatch(keys, key))
    return next((value for value in values if isinstance(value, int)), None)


def check_config(path: Path, config: dict[str, Any], prefix: str = "") -> None:
    """`config` is what the file holds, or a part of it whose keys are named after `prefix`."""

    def refuse(key: str, need: str) -> ValueError:
        return ValueError(f"{path}: {prefix}{key} must be {need}; got {reprlib.repr(config[key])}")

    for key, value in config.items():
        if value is None or key in ("quantization_config", "id2label", "label2id"):
            continue
        values = value if isinstance(value, list) else [value]
        if any(isinstance(one, float) and math.isnan(one) for one in values):
            raise refuse(key, "a number")
        for keys, most in _LIMITS.items():
            fits = (one is None or (type(one) is int and 0 <= one <= most) for one in values)
            if re.fullmatch(keys, str(key)) and not all(fits):
                raise refuse(key, f"a whole number from 0 to {most}")
        if isinstance(value, dict):
            check_config(path, value, f"{prefix}{key}.")
        elif key in _PARTS:
            raise refuse(key, "a JSON object")
    experts, top_k = _first(config, f"{_EXPERTS}|moe_num_experts"), _first(config, _TOP_K)
    if experts and top_k is not None and not 1 <= top_k <= experts:
        raise ValueError(
            f"{path}: a token must visit from 1 to all {experts} of the experts; got {top_k}"
        )


def declared_experts(config: dict[str, Any], layer: str) -> int:
    """How many experts a checked config gives `layer`, or 0 if it does not say."""
    return _first(config.get(_PARTS["vis" in layer]) or config, _EXPERTS) or 0
