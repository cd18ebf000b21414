"""A folder's safetensors files: where each tensor lies, and its bytes."""

import ctypes
import json
import math
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from torch import Tensor

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LENGTH_BYTES = 8
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: must hold a JSON object; got {type(content).__name__}")
    return content


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's shard. Only the names are checked: a hub's cache links its files elsewhere."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise ValueError(f'{path}: "weight_map" must map the names of tensors to those of files')
    for shard in set(shards.values()):
        name = PurePath(shard)
        if name.anchor or ".." in name.parts or name.suffix != ".safetensors":
            raise ValueError(
                f"{path}: a shard must be a .safetensors file inside the folder; got {shard!r}"
            )
    return shards


class Entry(NamedTuple):
    """One tensor of a file. `dtype` is the file's own spelling, such as "BF16"."""

    file: Path
    offset: int
    nbytes: int
    key: str
    dtype: str
    shape: tuple[int, ...]

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.file}: {self.key}: {cause}")

    def read(self, rows: range | None = None) -> Tensor:
        """The tensor, or a run along its first axis, on the CPU.

        The file is not mapped, so only these bytes take memory, and the result outlives the file.
        """
        if self.dtype not in _DTYPES:
            raise self.error(f"dtype must be one of {', '.join(_DTYPES)}; got {self.dtype}")
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        tensor = torch.empty(shape, dtype=_DTYPES[self.dtype], device="cpu")
        first = 0 if rows is None else rows.start * math.prod(shape[1:]) * tensor.element_size()
        if tensor.nbytes:
            memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
            with self.file.open("rb") as file:
                file.seek(self.offset + first)
                if file.readinto(memory) != tensor.nbytes:
                    raise self.error("the file is cut off within this tensor")
        return tensor


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and what the header says of each tensor."""
    with path.open("rb") as file:
        start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(start - _LENGTH_BYTES))
    header.pop("__metadata__", None)
    return start, header


def _entries(path: Path) -> dict[str, Entry]:
    try:
        import safetensors
    except ImportError as error:
        raise ImportError(
            "reading a checkpoint needs safetensors 0.8 or later: pip install safetensors"
        ) from error
    try:
        # This checks the header against the file's size, and each shape against its bytes.
        with safetensors.safe_open(path, "pt", backend="pread"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path}: is cut off or is no safetensors file ({path.stat().st_size} bytes): {error}"
        ) from None
    start, header = _header(path)
    entries = {}
    for key, facts in header.items():
        first, last = facts["data_offsets"]
        entries[key] = Entry(
            path, start + first, last - first, key, facts["dtype"], tuple(facts["shape"])
        )
    return entries


class Files:
    """The checked headers of a checkpoint. No file stays open."""

    def __init__(self, folder: Path) -> None:
        # As in transformers, a single file comes before an index.
        self.listing = folder / (SINGLE if (folder / SINGLE).is_file() else INDEX)
        if not self.listing.is_file():
            raise FileNotFoundError(
                f"{folder}: must hold {SINGLE} or {INDEX}; has neither. "
                f"Pickled weights (.bin, .pt) are never read"
            )
        if self.listing.name == SINGLE:
            self.entries = _entries(self.listing)
            return
        shards, headers = read_index(self.listing), {}
        for shard in sorted(set(shards.values())):
            if not (folder / shard).is_file():
                raise FileNotFoundError(f"{folder / shard}: is missing, though {INDEX} lists it")
            headers[shard] = _entries(folder / shard)
        # transformers also loads what a shard holds beyond the index.
        self.entries = {key: entry for held in headers.values() for key, entry in held.items()}
        for key, shard in shards.items():
            if key not in headers[shard]:
                raise ValueError(f"{folder / shard}: {key}: is missing, though {INDEX} lists it")
            self.entries[key] = headers[shard][key]

    def missing(self, what: str) -> ValueError:
        return ValueError(f"{self.listing}: {what}: is missing")
