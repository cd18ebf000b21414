"""Results as figures, one for each op. Importing this module needs matplotlib."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from .plan import OPS
from .results import OURS, Record, Results, contenders_of, series_of, times_of

# Label, colour and marker. Most colours are Okabe and Ito's, which suit colour-blind readers.
_STYLES = {
    OURS: ("grouped_moe_gemm", "#D55E00", "o"),
    "torch": ("torch", "#0072B2", "s"),
    "loop": ("Per-expert loop (eager)", "#999999", "x"),
    "vllm": ("vLLM", "#009E73", "^"),
    "deepgemm": ("DeepGEMM", "#CC79A7", "D"),
    "humming": ("Humming", "#56B4E9", "v"),
    "sonic": ("SonicMoE", "#E69F00", "P"),
    "triton_kernels": ("triton_kernels", "#F0E442", "<"),
    "marlin": ("Marlin", "#6A3D9A", "*"),
    "colonels": ("FlashInfer's Colonels", "#8C510A", ">"),
}
_FLOOR: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1, "label": "Floor"}
_SETTINGS: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
}


def _panel(axes: Any, records: list[Record]) -> None:
    for name in contenders_of(records):
        label, colour, marker = _STYLES[name]
        points = [(r["size"], times_of(r)[name]) for r in records if name in times_of(r)]
        if points:
            axes.plot(
                *zip(*points, strict=True), label=label, color=colour, marker=marker,
                markersize=3.5, linewidth=2 if name == OURS else 1.1, zorder=2 + (name == OURS),
            )  # fmt: skip
    if floors := [(r["size"], r["floor_us"]) for r in records if r["floor_us"]]:
        axes.plot(*zip(*floors, strict=True), **_FLOOR)
    if not axes.lines:
        return
    axes.set(xscale="log", yscale="log")
    sizes = [record["size"] for record in records]
    axes.set_xticks(sizes if len(sizes) <= 6 else [s for s in sizes if s in (1, 8, 64, 512, 4096)])
    low, high = axes.get_ylim()
    steps = (1,) if high > 300 * low else (1, 3) if high > 30 * low else (1, 2, 5)
    narrow = high < 5 * low
    axes.yaxis.set_major_locator(ticker.MaxNLocator(4) if narrow else ticker.LogLocator(subs=steps))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
    axes.minorticks_off()
    axes.grid(color="#E6E6E6", linewidth=0.6)


def _curves(series: dict[tuple[str, str], list[Record]], unit: str) -> Figure:
    """Time against size. Shapes run down and formats across, unless most cells would be empty."""
    shapes, formats = (list(dict.fromkeys(names)) for names in zip(*series, strict=True))
    cells = [(shape, format) for shape in shapes for format in formats]
    across = len(formats)
    if across == 1 or 2 * len(series) <= len(cells):
        cells, across = list(series), min(3, len(series))
    down = -(-len(cells) // across)
    figure = Figure((max(6, 3 * across), 2.1 * down + 1), layout="constrained")
    for place, cell in enumerate(cells):
        if cell in series:
            axes = figure.add_subplot(down, across, place + 1)
            axes.set_title(", ".join(cell), fontsize=9.5)
            if not any(below in series for below in cells[place + across :: across]):
                axes.set_xlabel(unit.capitalize())
            if place % across == 0:
                axes.set_ylabel("Time, µs")
            _panel(axes, series[cell])
    return figure


def _bars(records: list[Record], unit: str) -> Figure:
    """For rows that have no neighbours in size: each time as a multiple of ours."""
    timed = [times_of(record) for record in records]
    figure = Figure((8, 1.5 + sum(0.13 * (len(t) + 1) for t in timed)), layout="constrained")
    axes, top, middles = figure.add_subplot(), 0, []
    for record, times in zip(records, timed, strict=True):
        for place, (name, us) in enumerate(times.items(), top):
            label, colour, _ = _STYLES[name]
            bar = axes.barh(place, us / times[OURS], 0.9, color=colour, label=label)
            axes.bar_label(bar, [f"{us:,.1f} µs"], padding=2, fontsize=7)
        if record["floor_us"]:
            ends = top - 0.5, top + len(times) - 0.5
            axes.plot([record["floor_us"] / times[OURS]] * 2, ends, **_FLOOR)
        middles.append(top + (len(times) - 1) / 2)
        top += len(times) + 1
    axes.set_yticks(
        middles, [f"{r['shape']}, {r['format']}, {r['size']:,} {unit}" for r in records]
    )
    axes.set(xlabel="Time ÷ ours", ylim=(top - 1, -1), xmargin=0.12)
    return figure


def draw(results: Results, folder: Path, suffix: str) -> list[Path]:
    paths = []
    for op, records in results.by_op().items():
        series = series_of(records)
        timed = [r for found in series.values() for r in found if times_of(r).get(OURS, 0) > 0]
        if not timed:
            continue
        with rc_context(_SETTINGS):
            unit, curved = OPS[op].unit, len(records) >= 1.5 * len(series)
            figure = _curves(series, unit) if curved else _bars(timed, unit)
            lines = {
                label: line
                for axes in figure.axes
                for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
            }
            labels = [label for label, *_ in (*_STYLES.values(), ["Floor"]) if label in lines]
            figure.legend(
                [lines[label] for label in labels], labels, loc="outside lower center",
                ncols=int(figure.get_figwidth() / 2), frameon=False,
            )  # fmt: skip
            figure.suptitle(f"{OPS[op].title}: {results.runs[0]['device']} (lower is faster)")
            paths.append(folder / f"{op}.{suffix}")
            figure.savefig(paths[-1], dpi=100)
    return paths
