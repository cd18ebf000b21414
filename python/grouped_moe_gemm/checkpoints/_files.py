"""A folder's safetensors files: where each tensor lies, and its bytes."""

import ctypes
import math
import reprlib
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._json import MAX_HEADER_BYTES, MAX_INDEX_BYTES, read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LENGTH_BYTES = 8
_MAX_NAME_BYTES = 255
_MAX_KEY_LENGTH = 1000
_MAX_AXES = 16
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


class Index(NamedTuple):
    shards: dict[str, str]  # each tensor's file
    metadata: Any


def read_index(path: Path) -> Index:
    """Only the shards' names are checked: a hub's cache links its files elsewhere."""
    content = read_json(path, MAX_INDEX_BYTES)
    shards = content.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise ValueError(f'{path}: "weight_map" must map the names of tensors to those of files')
    for shard in set(shards.values()):
        name = PurePath(shard)
        usable = shard.isprintable() and len(shard.encode()) <= _MAX_NAME_BYTES
        if not usable or name.anchor or ".." in name.parts or name.suffix != ".safetensors":
            raise ValueError(
                f"{path}: a shard must be a .safetensors file inside the folder; "
                f"got {shard[:_MAX_NAME_BYTES]!r}"
            )
    return Index(shards, content.get("metadata"))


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
        """The tensor, or a range of its first axis, on the CPU.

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


def _tied(entries: dict[str, Entry], metadata: Any) -> dict[str, Entry]:
    """The tensors that were stored once, under another name.

    safetensors' `save_model` and huggingface_hub's savers note each as {its name: the other}.
    """
    return {
        key: entries[kept]._replace(key=key)
        for key, kept in (metadata.items() if isinstance(metadata, dict) else ())
        if isinstance(kept, str) and kept in entries and key not in entries
    }


def _entries(path: Path) -> dict[str, Entry]:
    try:
        import safetensors
    except ImportError as error:
        raise ImportError(
            "reading a checkpoint needs safetensors 0.8 or later: pip install safetensors"
        ) from error

    size = path.stat().st_size
    unreadable = f"{path}: is cut off or is no safetensors file ({size} bytes)"
    with path.open("rb") as file:
        start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if start > size:
        raise ValueError(f"{unreadable}: its header would end at byte {start}")
    header = read_json(path, MAX_HEADER_BYTES, range(_LENGTH_BYTES, start))
    metadata = header.pop("__metadata__", None)
    entries = {}
    while header:  # emptied as it goes, since a large one takes much memory
        key, facts = header.popitem()
        match facts:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(first), int(last)]}:
                entries[key] = Entry(path, start + first, last - first, key, dtype, tuple(shape))
            case _:
                raise ValueError(
                    f"{path}: {key}: must be described by its dtype, shape and data_offsets; "
                    f"got {reprlib.repr(facts)}"
                )
    try:
        # This checks the header against the file's size, and each shape against its bytes.
        with safetensors.safe_open(path, "pt", backend="pread"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"{unreadable}: {error}") from None
    entries = dict(reversed(entries.items()))
    return entries | _tied(entries, metadata)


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
        single = self.listing.name == SINGLE
        self.entries = _entries(self.listing) if single else self._sharded(folder)
        for key, entry in self.entries.items():
            if len(key) > _MAX_KEY_LENGTH or len(entry.shape) > _MAX_AXES:
                raise ValueError(
                    f"{entry.file}: {reprlib.repr(key)}: a tensor may have {_MAX_AXES} axes and a "
                    f"name of {_MAX_KEY_LENGTH} characters; got {len(entry.shape)} and {len(key)}"
                )

    def _sharded(self, folder: Path) -> dict[str, Entry]:
        (shards, metadata), headers = read_index(self.listing), {}
        for shard in sorted(set(shards.values())):
            if not (folder / shard).is_file():
                raise FileNotFoundError(f"{folder / shard}: is missing, though {INDEX} lists it")
            headers[shard] = _entries(folder / shard)
        # transformers also loads what a shard holds beyond the index.
        entries = {key: entry for held in headers.values() for key, entry in held.items()}
        for key, shard in shards.items():
            if key not in headers[shard]:
                raise ValueError(f"{folder / shard}: {key}: is missing, though {INDEX} lists it")
            entries[key] = headers[shard][key]
        return entries | _tied(entries, metadata)

    def missing(self, what: str) -> ValueError:
        return ValueError(f"{self.listing}: {what}: is missing")
