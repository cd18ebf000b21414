"""Results as JSON: writing, reading and merging them, and the verdict on them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

from .peers import PEERS
from .plan import OPS, Key, Row

Record = dict[str, Any]
OURS = "ours"
_VERSION = 1

METHOD = {
    "check": "Each result is compared with an FP32 reference before it is timed.",
    "graph": "A time is GPU time inside a CUDA graph, with L2 evicted before each call and the "
    "eviction's own time subtracted: the median of nine rounds in which the contenders take turns.",
    "eager": "An eager time is by the wall clock, with the host's time and no eviction: the median "
    "of five calls.",
    "host": "A host time is what it takes to queue a call: the median of nine rounds.",
    "floor": "The floor is the slower of a kernel that only reads as many bytes as the job "
    "touches, and the job's FLOPs at cuBLAS's dense rate, in FP8 for FP8 jobs and else in BF16.",
}
# A time may exceed what another batch's implies by this factor, and by the cost of one more launch.
MARGIN, MARGIN_US = 1.15, 3.0


def describe(failure: BaseException) -> str:
    return " ".join(f"{type(failure).__name__}: {failure}".split())[:240]


def new_record(row: Row) -> Record:
    names = dict(zip(("op", "shape", "format", "size"), row.key, strict=True))
    return names | {"dimensions": list(row.shape.sizes), "floor_us": None, "contenders": {}}


def key_of(record: Record) -> Key:
    return record["op"], record["shape"], record["format"], record["size"]


def times_of(record: Record) -> dict[str, float]:
    return {name: got["us"] for name, got in record["contenders"].items() if "us" in got}


def contenders_of(records: list[Record]) -> list[str]:
    return [name for name in (OURS, *PEERS) if any(name in r["contenders"] for r in records)]


def series_of(records: list[Record]) -> dict[tuple[str, str], list[Record]]:
    """One op's records by shape and format, each list by size."""
    series = defaultdict(list)
    for record in records:
        series[record["shape"], record["format"]].append(record)
    shapes, formats = [shape for shape, _ in series], OPS[records[0]["op"]].formats
    order = sorted(series, key=lambda pair: (shapes.index(pair[0]), formats.index(pair[1])))
    return {pair: sorted(series[pair], key=key_of) for pair in order}


def cliffs(times: dict[int, float], touched: dict[int, int]) -> Iterator[str]:
    """A time may grow with the tokens, or with the bytes that they touch, and may not shrink."""
    for few, many in combinations(sorted(times), 2):
        growth = max(many / few, touched[many] / touched[few])
        if times[few] > MARGIN * times[many] + MARGIN_US:
            yield f"{few} tokens take {times[few]:.1f} µs, and {many} only {times[many]:.1f}"
        elif times[many] > MARGIN * times[few] * growth + MARGIN_US:
            yield f"{many} tokens take {times[many]:.1f} µs, and {few} only {times[few]:.1f}"


@dataclass
class Results:
    runs: list[dict[str, Any]] = field(default_factory=list)
    rows: list[Record] = field(default_factory=list)

    def by_op(self) -> dict[str, list[Record]]:
        return {op: found for op in OPS if (found := [r for r in self.rows if r["op"] == op])}

    def cliffs(self) -> list[str]:
        """In the sweep's GPU times."""
        swept = [r for r in self.rows if r["op"] == "sweep" and r["floor_us"] and times_of(r)]
        return [
            f"{shape}, {format}: {cliff}"
            for (shape, format), records in (series_of(swept) if swept else {}).items()
            for cliff in cliffs(
                {r["size"]: times_of(r)[OURS] for r in records},
                {r["size"]: r["bytes"] for r in records},
            )
        ]

    def passed(self) -> bool:
        return all(OURS in times_of(record) for record in self.rows) and not self.cliffs()

    def save(self, path: Path) -> None:
        """Whole or not at all, whenever the process is killed."""
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps({"version": _VERSION} | vars(self), indent=1) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, paths: list[Path]) -> "Results":
        """Where files share a row, the later one's contenders replace the earlier one's."""
        runs, rows = [], dict[Key, Record]()
        for path in paths:
            try:
                saved = json.loads((path / "results.json" if path.is_dir() else path).read_text())
                if saved["version"] != _VERSION:
                    raise ValueError(f"its version is {saved['version']}, and not {_VERSION}")
                runs += saved["runs"]
                for record in saved["rows"]:
                    earlier = rows.get(key_of(record), record)
                    rows[key_of(record)] = record | {
                        "floor_us": record["floor_us"] or earlier["floor_us"],
                        "contenders": earlier["contenders"] | record["contenders"],
                    }
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{path} holds no results: {describe(error)}") from None
        if len(kinds := {f"{run['device']} ({run['kernels']} kernels)" for run in runs}) > 1:
            raise ValueError(f"results of {' and of '.join(sorted(kinds))} cannot be merged")
        return cls(runs, list(rows.values()))
