"""Finds a checkpoint's quantisation config, and refuses schemes that would be misread.

The config only admits a checkpoint. Each weight's format is told from its own tensors, so the lists
of modules that a writer left alone need no matching.
"""

import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._weights.fp8 import FP8_BLOCK
from .._weights.int4 import GROUP_SIZES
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
_INT4_FORMATS = ("pack-quantized", "int-quantized")
_WHOLE_ROW = -1


class Int4Scheme(NamedTuple):
    """What INT4 tensors do not show: their writer, and whether each needs zero points or g_idx."""

    writer: str
    zero_points: bool = True
    g_idx: bool = False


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


def _check_compressed_int4(name: str, weights: dict[str, Any]) -> None:
    _require(f"{name}'s num_bits, for the type 'int',", weights.get("num_bits"), [4])
    _require(f"{name}'s strategy", weights.get("strategy"), ["group", "channel", None])
    _require(f"{name}'s group_size", weights.get("group_size"), [*GROUP_SIZES, _WHOLE_ROW, None])


def _check_compressed_tensors(scheme: dict[str, Any]) -> Int4Scheme | None:
    formats, integers = [*_COMPRESSED_FORMATS, *_INT4_FORMATS], []
    _require("format", scheme.get("format"), formats)
    # A transform rotates the weights, and needs its inverse at run time.
    _require("transform_config", scheme.get("transform_config") or None, [None])
    sparsity = _object("sparsity_config", scheme.get("sparsity_config") or {})
    _require("sparsity_config's format", sparsity.get("format"), ["dense", None])
    for name, group in _object("config_groups", scheme.get("config_groups")).items():
        if _object(name, group).get("weights") is None:
            continue
        weights = _object(f"{name}'s weights", group["weights"])
        _require(f"{name}'s format", group.get("format"), [*formats, None])
        _require(f"{name}'s type", weights.get("type"), ["float", "int"])
        if weights["type"] == "int":
            _check_compressed_int4(name, weights)
            integers.append(weights)
            continue
        format = group.get("format") or scheme["format"]
        _require(f"{name}'s format, for the type 'float',", format, _COMPRESSED_FORMATS)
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
    if not integers:
        return None
    return Int4Scheme(
        "compressed-tensors",
        all(weights.get("symmetric") is False for weights in integers),
        all(weights.get("actorder") in ("group", "dynamic", True) for weights in integers),
    )


def _check_gptq_or_awq(scheme: dict[str, Any], method: str) -> Int4Scheme:
    """`dynamic` changes settings for some modules. Their tensors show any that we allow."""

    def formats(settings: dict[str, Any]) -> dict[str, str]:
        keys = ["checkpoint_format", "format", *["version"] * (method == "awq")]
        return {key: str(settings[key]).lower() for key in keys if settings.get(key)}

    known = ["gemm"] if method == "awq" else ["gptq", "gptq_v2"]
    format = next(iter(formats(scheme).values()), known[0])
    changes = _object("dynamic", scheme.get("dynamic") or {})
    parts = {"": scheme} | {
        f"dynamic[{reprlib.repr(modules)}]'s ": {"bits": 4} | _object("dynamic's values", one or {})
        for modules, one in changes.items()
        if not modules.startswith("-:")  # those are left unquantised
    }
    for owner, settings in parts.items():
        _require(f"{owner}bits", settings.get("bits"), [4])
        _require(f"{owner}group_size", settings.get("group_size"), [*GROUP_SIZES, _WHOLE_ROW, None])
        _require(f"{owner}pack_dtype", settings.get("pack_dtype"), ["int32", None])
        for key, value in formats(settings).items():
            _require(f"{owner}{key}", value, [format] if format in known else known)
        for key in ("is_marlin_format", "rotation", "adapter"):
            _require(f"{owner}{key}", settings.get(key) or None, [None])
    if method == "awq":
        if str(scheme.get("backend")).lower().replace("_", "-") == "llm-awq":
            raise _Unknown("backend must pack as AutoAWQ does; got 'llm-awq'")
        return Int4Scheme("awq")
    scattered = scheme.get("desc_act") is True and not scheme.get("static_groups")
    return Int4Scheme(format, g_idx=scattered and scheme.get("group_size") != _WHOLE_ROW)


def _check(scheme: dict[str, Any]) -> Int4Scheme | None:
    scheme = _object("quantization", scheme.get("quantization", scheme))
    method = scheme.get("quant_method", "modelopt" if "quant_algo" in scheme else None)
    method = method.lower() if isinstance(method, str) else method
    others = "compressed-tensors", "fp8", "mxfp4", "gptq", "awq"
    _require("quant_method", method, [*_MODELOPT_METHODS, *others])
    if method in _MODELOPT_METHODS:
        _check_modelopt(scheme)
    elif method == "compressed-tensors":
        return _check_compressed_tensors(scheme)
    elif method in ("gptq", "awq"):
        return _check_gptq_or_awq(scheme, str(method))
    elif method == "fp8":
        blocks = [[FP8_BLOCK, FP8_BLOCK], None]
        _require("weight_block_size", scheme.get("weight_block_size"), blocks)
    return None


def read_config(folder: Path) -> tuple[dict[str, Any], bool, Int4Scheme | None]:
    """What config.json holds, whether a scheme is declared, which is then known, and its INT4."""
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
    int4 = None
    for file, scheme in found:
        try:
            int4 = _check(_object("quantization_config", scheme)) or int4
        except _Unknown as cause:
            raise ValueError(f"{folder / file}: unknown quantisation scheme: {cause}") from None
    return config, bool(found), int4
