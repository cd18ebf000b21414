"""Finds a checkpoint's quantisation config, and refuses schemes that would be misread.

The config only admits a checkpoint. Each weight's format is told from its own tensors, so the lists
of modules that a writer left alone need no matching.
"""

import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._weights.fp8 import FP8_BLOCK
from .._weights.mxfp4 import MX_BLOCK
from .._weights.nvfp4 import NVFP4_BLOCK
from ._config import check_config
from ._json import read_json

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
# ModelOpt, TensorRT-LLM and the engines spell these in either case. A name may also say how
# activations are quantised, which does not change the weights.
_MODELOPT_METHODS = ("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed")
_MODELOPT_BLOCKS = {
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"], NVFP4_BLOCK),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8"], MX_BLOCK),
    **dict.fromkeys(["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PC_PT"]),
    **dict.fromkeys(["FP8_PB_WO", "FP8_PB_REAL", "FP8_BLOCK_SCALES"], FP8_BLOCK),
}
_COMPRESSED_FORMATS = (
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
)


class _Unknown(Exception):
    pass


def _require(name: str, value: Any, known: Sequence[Any]) -> None:
    if value not in known:
        choices = " or ".join(repr(choice) for choice in known if choice is not None)
        raise _Unknown(f"{name} must be {choices or 'absent'}; got {reprlib.repr(value)}")


def _object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _Unknown(f"{name} must be a JSON object; got {reprlib.repr(value)}")
    return value


def _check_modelopt(scheme: dict[str, Any]) -> None:
    algorithm = scheme.get("quant_algo")
    algorithm = algorithm.upper() if isinstance(algorithm, str) else algorithm
    if algorithm == "MIXED_PRECISION":
        for name, layer in _object("quantized_layers", scheme.get("quantized_layers", {})).items():
            _check_modelopt(_object(name, layer))
    elif algorithm or not scheme.get("kv_cache_quant_algo"):
        _require("quant_algo", algorithm, [*_MODELOPT_BLOCKS, "MIXED_PRECISION"])
        if block := _MODELOPT_BLOCKS[str(algorithm)]:
            _require("group_size", scheme.get("group_size"), [block, None])


def _check_compressed_tensors(scheme: dict[str, Any]) -> None:
    _require("format", scheme.get("format"), _COMPRESSED_FORMATS)
    # A transform rotates the weights, and needs its inverse at run time.
    _require("transform_config", scheme.get("transform_config") or None, [None])
    sparsity = _object("sparsity_config", scheme.get("sparsity_config") or {})
    _require("sparsity_config's format", sparsity.get("format"), ["dense", None])
    for name, group in _object("config_groups", scheme.get("config_groups")).items():
        if _object(name, group).get("weights") is None:
            continue
        weights = _object(f"{name}'s weights", group["weights"])
        _require(f"{name}'s format", group.get("format"), [*_COMPRESSED_FORMATS, None])
        _require(f"{name}'s type", weights.get("type"), ["float"])
        _require(f"{name}'s num_bits", weights.get("num_bits"), [4, 8])
        _require(f"{name}'s symmetric", weights.get("symmetric"), [True, None])
        _require(f"{name}'s actorder", weights.get("actorder") or None, ["weight", "static", None])
        if weights["num_bits"] == 4:
            _require(f"{name}'s group_size", weights.get("group_size"), [NVFP4_BLOCK, MX_BLOCK])
        else:
            strategies = ["tensor", "channel", "block", None]
            _require(f"{name}'s strategy", weights.get("strategy"), strategies)
            blocks = [[FP8_BLOCK, FP8_BLOCK], None]
            _require(f"{name}'s block_structure", weights.get("block_structure"), blocks)


def _check(scheme: dict[str, Any]) -> None:
    scheme = _object("quantization", scheme.get("quantization", scheme))
    method = scheme.get("quant_method", "modelopt" if "quant_algo" in scheme else None)
    method = method.lower() if isinstance(method, str) else method
    _require("quant_method", method, [*_MODELOPT_METHODS, "compressed-tensors", "fp8", "mxfp4"])
    if method in _MODELOPT_METHODS:
        _check_modelopt(scheme)
    elif method == "compressed-tensors":
        _check_compressed_tensors(scheme)
    elif method == "fp8":
        blocks = [[FP8_BLOCK, FP8_BLOCK], None]
        _require("weight_block_size", scheme.get("weight_block_size"), blocks)


def read_config(folder: Path) -> tuple[dict[str, Any], bool]:
    """What config.json holds, and whether the checkpoint declares a scheme, which is then known."""
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder / CONFIG}: is missing")
    config = read_json(folder / CONFIG)
    check_config(folder / CONFIG, config)
    found = [
        (CONFIG, part["quantization_config"])
        for part in (config, config.get("text_config"))
        if isinstance(part, dict) and part.get("quantization_config")
    ]
    if (folder / MODELOPT_CONFIG).is_file():
        found.append((MODELOPT_CONFIG, read_json(folder / MODELOPT_CONFIG)))
    for file, scheme in found:
        try:
            _check(_object("quantization_config", scheme))
        except _Unknown as cause:
            raise ValueError(f"{folder / file}: unknown quantisation scheme: {cause}") from None
    return config, bool(found)
