"""Results as Markdown."""

from collections.abc import Iterator
from statistics import geometric_mean

from .plan import OPS
from .results import METHOD, OURS, Record, Results, contenders_of, key_of, series_of, times_of

DRAW = 1.02  # a smaller lead counts as a draw


def _time(us: float | None) -> str:
    return "" if us is None else f"{us:,.1f}" if us < 1000 else f"{us:,.0f}"


def _cell(record: Record, name: str) -> str:
    outcome = record["contenders"].get(name, {})
    if "failed" in outcome:
        return "wrong" if outcome["failed"].startswith("WrongResult") else "failed"
    saved = f" ({outcome['saved_mib']:,.1f})" if "saved_mib" in outcome else ""
    return _time(outcome.get("us")) + saved


def _lead(record: Record) -> tuple[float, str] | None:
    """The fastest peer's time over ours, and that peer."""
    peers = times_of(record)
    ours = peers.pop(OURS, 0)
    if not peers or min(ours, *peers.values()) <= 0:
        return None
    fastest = min(peers, key=peers.__getitem__)
    return peers[fastest] / ours, fastest


def _speed_up(record: Record) -> str:
    return "{:.2f} ({})".format(*lead) if (lead := _lead(record)) else ""


def _summary(records: list[Record]) -> Iterator[str]:
    leads = {key_of(record): lead for record in records if (lead := _lead(record))}
    if not leads:
        return
    mean = geometric_mean(ratio for ratio, _ in leads.values())
    close = [key for key, (ratio, _) in leads.items() if ratio < DRAW]
    yield "\n## Summary\n"
    yield (
        f"A peer ran {len(leads)} of the {len(records)} rows. The geometric mean of the fastest "
        f"peer's time over ours is {mean:.2f}. That ratio is below {DRAW} on {len(close)} of them."
    )
    yield from [""] if close else []
    for key in close:
        yield "- {}: {:.3f} ({})".format("/".join(map(str, key)), *leads[key])


def progress(record: Record) -> str:
    cells = {"floor": _time(record["floor_us"])}
    for name, outcome in record["contenders"].items():
        cells[name] = (
            f"FAILED [{outcome['failed']}]" if "failed" in outcome else _cell(record, name)
        )
    return "  ".join(f"{name} {cell}" for name, cell in cells.items() if cell)


def _table(op: str, records: list[Record]) -> Iterator[str]:
    records = [record for series in series_of(records).values() for record in series]
    columns = {
        "Shape": [record["shape"] for record in records],
        "Format": [record["format"] for record in records],
        OPS[op].unit.capitalize(): [f"{record['size']:,}" for record in records],
        "Floor": [_time(record["floor_us"]) for record in records],
    }
    for name in contenders_of(records):
        eager = any(r["contenders"].get(name, {}).get("clock") == "eager" for r in records)
        columns[name + " (eager)" * eager] = [_cell(record, name) for record in records]
    columns["Fastest peer ÷ ours"] = [_speed_up(record) for record in records]
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}

    yield f"\n## {OPS[op].title}\n"
    if any("saved_mib" in got for record in records for got in record["contenders"].values()):
        yield "The brackets hold the MiB that are saved for backward.\n"
    yield f"| {' | '.join(columns)} |"
    yield "|---|---" + "|--:" * (len(columns) - 2) + "|"
    yield from (f"| {' | '.join(cells)} |" for cells in zip(*columns.values(), strict=True))
    failures = [
        f"- {name} on {record['shape']}, {record['format']}, {record['size']:,}: {got['failed']}"
        for record in records
        for name, got in record["contenders"].items()
        if "failed" in got
    ]
    yield from ["", *failures] if failures else []


def markdown(results: Results) -> str:
    setups = dict.fromkeys(
        f"- {run['device']}, {run['kernels']} kernels: "
        + ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        for run in results.runs
    )
    used = {got.get("clock") for record in results.rows for got in record["contenders"].values()}
    used |= {"check", *("floor" for record in results.rows if record["floor_us"])}
    method = " ".join(text for name, text in METHOD.items() if name in used)
    lines = ["# Benchmark results", "", *setups, ""]
    lines.append(f"Times are in µs. {method} An empty cell is a job that the peer was not given.")
    for op, records in results.by_op().items():
        lines += _table(op, records)
        if op == "sweep" and any(record["floor_us"] for record in records):
            lines += [
                "",
                *([f"- Cliff in {cliff}" for cliff in results.cliffs()] or ["No cliffs."]),
            ]
    return "\n".join([*lines, *_summary(results.rows)]) + "\n"
