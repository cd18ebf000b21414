"""Parses a checkpoint's JSON, within limits that keep any file's cost in time and memory small."""

import json
from pathlib import Path
from typing import Any

MAX_CONFIG_BYTES = 32 << 20
MAX_HEADER_BYTES = 64 << 20
MAX_INDEX_BYTES = 256 << 20
# A parsed value takes far more memory than its text, so a limit on bytes also limits their number.
_BYTES_PER_VALUE = 48
_MAX_DEPTH = 32


def read_json(
    path: Path, max_bytes: int = MAX_CONFIG_BYTES, part: range | None = None
) -> dict[str, Any]:
    """The object that the file holds, or its bytes in `part`."""
    part = range(path.stat().st_size) if part is None else part
    if len(part) > max_bytes:
        raise ValueError(
            f"{path}: its JSON must be at most {max_bytes >> 20} MiB; got {len(part)} bytes"
        )
    try:
        with path.open("rb") as file:
            file.seek(part.start)
            text = file.read(len(part))
        count, limit = sum(map(text.count, b",[{")), max_bytes // _BYTES_PER_VALUE
        content = json.loads(text) if count <= limit else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: is not valid JSON: {error}") from None
    except MemoryError:
        raise ValueError(f"{path}: its {len(part)} bytes of JSON do not fit in memory") from None
    if count > limit:
        raise ValueError(f"{path}: its JSON must hold at most {limit} values; got about {count}")
    if not isinstance(content, dict):
        raise ValueError(f"{path}: must hold a JSON object; got {type(content).__name__}")
    level: list[Any] = [content]
    for _ in range(_MAX_DEPTH):
        members = (part.values() if isinstance(part, dict) else part for part in level)
        level = [one for part in members for one in part if isinstance(one, (dict, list))]
    if level:
        raise ValueError(f"{path}: its JSON must nest at most {_MAX_DEPTH} deep; got more")
    return content
