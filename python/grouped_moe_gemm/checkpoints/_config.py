"""Refuses a config whose counts are malformed or past our limits, before they size anything."""

import math
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._runtime.limits import MAX_EXPERTS, MAX_TOP_K

_MAX_LAYERS = 512
_MAX_VALUES = 50_000  # transformers copies a config many times
_MAX_NAME_LENGTH = 1000
_MAX_SIZE = 1_000_000_000
_EXPERTS = "num_experts|num_local_experts|n_routed_experts"
_TOP_K = "num_experts_per_tok(en)?|experts_per_token|top_k_experts|moe_(k|top_?k)"
_GROUPS = "n_group|num_expert_group"
# Keys whose values are numbers from 0 to a limit, or lists with one for each layer. They are whole
# numbers if the limit is.
_LIMITS = {
    f"{_EXPERTS}|moe_num_experts|{_GROUPS}|topk_group": MAX_EXPERTS,
    _TOP_K: MAX_TOP_K,
    "num_hidden_layers": _MAX_LAYERS,
    "num_labels": 20_000,
    "(hidden|intermediate|moe_intermediate|vocab)_size": _MAX_SIZE,
    r"\w*norm_eps(ilon)?|partial_rotary_factor": 1.0,
    r"routed_scaling_factor|(attention|embedding|residual)_multiplier": float(_MAX_SIZE),
}
_OTHER_LAYERS = r"(num|n)_(\w+_)?layers|depth"
_PARTS = ("text_config", "vision_config")


def _first(config: dict[str, Any], keys: str) -> int | None:
    values = (config[key] for key in config if isinstance(key, str) and re.fullmatch(keys, key))
    return next((value for value in values if isinstance(value, int)), None)


def _need(key: str, value: Any) -> str | None:
    """What the value of `key`, or a member of it, must be and is not."""
    if key in _PARTS and not isinstance(value, dict):
        return "a JSON object"
    if isinstance(value, list):
        return None
    for keys, limit in _LIMITS.items():
        if re.fullmatch(keys, key) and not (
            type(value) in (int, type(limit)) and 0 <= value <= limit
        ):
            return f"a {'whole ' * isinstance(limit, int)}number from 0 to {limit}"
    if isinstance(value, int) and value > _MAX_LAYERS and re.fullmatch(_OTHER_LAYERS, key):
        return f"at most {_MAX_LAYERS}"
    if isinstance(value, int) and value.bit_length() > 64:
        return "a number that fits in 64 bits"
    return "a number" if isinstance(value, float) and math.isnan(value) else None


def _values(content: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each value at any depth, with its key, which follows those of its parents."""
    if isinstance(content, dict):
        for key, value in content.items():
            if key != "quantization_config":
                yield from _values(value, f"{name}.{key}" if name else str(key))
    for member in content if isinstance(content, list) else ():
        yield from _values(member, name)
    yield name, content


def check_config(path: Path | str, config: dict[str, Any]) -> None:
    for count, (name, value) in enumerate(_values(config, "")):
        if count == _MAX_VALUES:
            raise ValueError(f"{path}: must hold at most {_MAX_VALUES} settings; got more")
        if len(name) > _MAX_NAME_LENGTH:
            raise ValueError(
                f"{path}: a key must be at most {_MAX_NAME_LENGTH} characters; got {len(name)}"
            )
        if value is not None and (need := _need(name.rpartition(".")[2], value)):
            raise ValueError(f"{path}: {name} must be {need}; got {reprlib.repr(value)}")


def check_routing(path: Path | str, config: dict[str, Any]) -> None:
    """Whether a router can choose as the checked config of a language model says."""
    experts, groups = _first(config, f"{_EXPERTS}|moe_num_experts"), _first(config, _GROUPS)
    for what, count, limit in (
        ("a token's experts", _first(config, _TOP_K), experts),
        ("the groups of experts", groups or None, experts),
        ("a token's groups", _first(config, "topk_group") or None, groups),
    ):
        if limit and count is not None and not 1 <= count <= limit:
            raise ValueError(f"{path}: {what} must number from 1 to {limit}; got {count}")


def declared_experts(config: dict[str, Any], layer: str) -> int:
    """How many experts a checked config gives `layer`, or 0 if it does not say."""
    return _first(config.get(_PARTS["vis" in layer]) or config, _EXPERTS) or 0
