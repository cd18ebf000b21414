"""Joins each weight of a checkpoint to its scales, under the name that its 16-bit form has."""

import re
from pathlib import Path

from ._files import Entry, Files
from ._scheme import CONFIG, MODELOPT_CONFIG, read_config
from ._stacks import PER_EXPERT, ROLES, sibling
from ._stored import EXPONENTS, Stored
from ._stored_int4 import StoredInt4

FLOATS = ("BF16", "F16", "F32", "F64")
_CODES = ("U8", "I8")
_PACKED = re.compile(r"(?<=weight)_packed$|(?<=_proj)_blocks$|(?<=\.)q(?=weight$)")


def _scale_keys(name: str) -> list[str]:
    """The names that writers give to a weight's scales."""
    if name.endswith("weight"):
        return [f"{name}_scale", f"{name}_scale_inv", f"{name.removesuffix('weight')}scale"]
    return [f"{name}{end}" for end in ("_scales", "_scale", "_scale_inv", "_weight_scale")]


def _global_scale_keys(name: str) -> list[str]:
    return [f"{name}{end}" for end in ("_scale_2", "_global_scale", "_weight_scale_2")]


def _int4_keys(data: Entry) -> list[str]:
    """The names of the scales, the zero points, g_idx, and any others that writers add."""
    if data.key.endswith(".qweight"):
        return [data.key.removesuffix("qweight") + end for end in ("scales", "qzeros", "g_idx")]
    name = data.key.removesuffix("_packed")
    return [f"{name}_{end}" for end in ("scale", "zero_point", "g_idx", "shape")]


def _require_dtype(entry: Entry | None, dtypes: tuple[str, ...]) -> None:
    if entry is not None and entry.dtype not in dtypes:
        raise entry.error(f"dtype must be {' or '.join(dtypes)}; got {entry.dtype}")


class Catalogue:
    """A checkpoint's tensors, with scales and packing out of sight."""

    def __init__(self, folder: Path) -> None:
        self.config, self._declared, self._int4 = read_config(folder)
        self.config_file, self.files = folder / CONFIG, Files(folder)
        self._data = {_PACKED.sub("", key): entry for key, entry in self.files.entries.items()}
        for name, entry in list(self._data.items()):
            if self._is_int4(entry):
                for key in _int4_keys(entry):
                    self._data.pop(key, None)
            elif entry.dtype in (*_CODES, "F8_E4M3"):
                for key in (*_scale_keys(name), *_global_scale_keys(name)):
                    self._data.pop(key, None)
        if self._int4 and self._int4.writer == "awq":
            for name in (name for name in self._data if re.search(r"\.act\w*\.scales$", name)):
                raise self._data[name].error(
                    "unknown quantisation scheme: activations are rescaled"
                )

    @property
    def names(self) -> list[str]:
        return list(self._data)

    def __contains__(self, name: str) -> bool:
        return name in self._data

    def entry(self, name: str) -> Entry:
        if name not in self._data:
            raise self.files.missing(name)
        return self._data[name]

    def _first(self, keys: list[str]) -> Entry | None:
        return next((self.files.entries[key] for key in keys if key in self.files.entries), None)

    def _is_int4(self, data: Entry) -> bool:
        if self._int4 is None or self._int4.writer != "compressed-tensors":
            return self._int4 is not None and data.key.endswith(".qweight")
        if data.dtype == "I8" and data.key.endswith("weight"):  # a code to a byte, or else FP4
            scale = self._first([f"{data.key}_scale"])
            return scale is not None and scale.dtype in FLOATS
        return data.dtype == "I32" and data.key.endswith("weight_packed")

    def _scattered_columns(self, expert: re.Match[str]) -> Entry | None:
        """The g_idx of an expert's down projection, if gate and up can follow it."""
        down, *others = (sibling(expert, role, expert["expert"]) for role in ("down", "up", "gate"))
        if f"{others[-1]}.weight" not in self:
            others.pop()
        weights = [self._data.get(f"{module}.weight") for module in (down, *others)]
        if any(f"{module}.bias" in self for module in others) or weights[0] is None:
            return None
        if not all(one is not None and self._is_int4(one) for one in weights):
            return None
        return self._first(_int4_keys(weights[0])[2:3])

    def _int4_weight(self, name: str) -> StoredInt4:
        assert self._int4 is not None
        data, writer = self.entry(name), self._int4.writer
        by_rows = writer == "compressed-tensors"
        if len(data.shape) not in (2, 2 + by_rows) or not data.nbytes:
            raise data.error(f"shape must be a matrix's; got {list(data.shape)}")
        keys, needs = _int4_keys(data)[:3], (True, self._int4.zero_points, self._int4.g_idx)
        for key, needed in zip(keys, needs, strict=True):
            if needed and key not in self.files.entries:
                raise data.error(f"is incomplete: there is no {key}")
        scale, zero_point, g_idx = map(self.files.entries.get, keys)
        for codes in (data, zero_point):
            _require_dtype(codes, ("I32", "I8") if by_rows else ("I32",))
        _require_dtype(scale, ("BF16", "F16", "F32"))
        _require_dtype(g_idx, ("I32", "I64"))
        expert = PER_EXPERT.fullmatch(name)
        order = self._scattered_columns(expert) if expert else None
        _require_dtype(order, ("I32", "I64"))
        is_down = expert is not None and ROLES[expert["projection"]] == "down"
        return StoredInt4(
            data, "int4", scale, writer=writer, zero_point=zero_point, g_idx=g_idx,
            sorts=is_down and order is not None, rows_by=None if is_down else order,
        )  # fmt: skip

    def weight(self, name: str) -> Stored:
        """The tensor `name`, which stands for real numbers. Its shape is not yet checked."""
        data = self.entry(name)
        if self._is_int4(data):
            return self._int4_weight(name)
        if data.dtype in FLOATS:
            if self._declared and (scale := self._first([f"{name}_scale", f"{name}_scale_inv"])):
                raise data.error(f"has {scale.key}, so must be quantised; got {data.dtype}")
            return Stored(data)
        if data.dtype not in (*_CODES, "F8_E4M3"):
            raise data.error(
                f"dtype must be BF16, F16, F32, F8_E4M3 or U8, or that of an INT4 scheme in "
                f"{CONFIG}; got {data.dtype}"
            )
        if not self._declared:
            raise data.error(
                f"is quantised ({data.dtype}), but neither {CONFIG} nor {MODELOPT_CONFIG} "
                f"names a quantisation scheme"
            )
        axes = (3, 4) if data.key.endswith("_blocks") else (2, 3)
        if len(data.shape) not in axes or not data.nbytes:
            raise data.error(f"shape must be a matrix's or a stack's; got {list(data.shape)}")
        module = name.removesuffix("weight")
        if extra := self._first([f"{module}pre_quant_scale", f"{module}weight_g_idx"]):
            raise extra.error("unknown quantisation scheme: inputs are rescaled or reordered")

        def required(keys: list[str]) -> Entry:
            if (found := self._first(keys)) is None:
                raise data.error(f"its scale is missing: there is no {' or '.join(keys)}")
            return found

        scale = required(_scale_keys(name))
        if data.dtype == "F8_E4M3":
            _require_dtype(scale, (*FLOATS, *EXPONENTS))
            match scale.shape:
                case (*stack, down, 1, across, 1) if len(stack) + 2 == len(data.shape):
                    scale = scale._replace(shape=(*stack, down, across))  # ModelOpt's blocks
            return Stored(data, "block", scale)
        _require_dtype(scale, ("F8_E4M3", *EXPONENTS))
        if scale.dtype in EXPONENTS and not self._first(_global_scale_keys(name)):
            return Stored(data, "mxfp4", scale)
        global_scale = required(_global_scale_keys(name))
        _require_dtype(scale, ("F8_E4M3", "U8"))
        _require_dtype(global_scale, FLOATS)
        return Stored(data, "nvfp4", scale, global_scale)

    def bias(self, name: str, shape: tuple[int, ...]) -> Stored:
        """An expert's [N] or a stack's [E, N], checked, as a weight with K = 1."""
        data = self.entry(name)
        _require_dtype(data, FLOATS)
        Stored(data).checked(shape)
        return Stored(data._replace(shape=(*shape, 1)))
