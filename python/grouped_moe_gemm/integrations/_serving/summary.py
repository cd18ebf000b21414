"""The one line that tells a server's operator which layers are ours."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby


def _ranges(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] gives "0-2,5"."""
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    ends = ((run[0][1], run[-1][1]) for run in (list(run) for _, run in runs))
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ends)


def _folded(names: Iterable[str]) -> str:
    """Names that differ in their first number become one, as in "layers.{0-47}.mlp"."""
    numbers, folded = defaultdict(list), []
    for name in names:
        if found := re.fullmatch(r"(\D*)(\d+)(.*)", name):
            numbers[found[1], found[3]].append(int(found[2]))
        else:
            folded.append(name)
    for (before, after), values in numbers.items():
        middle = values[0] if len(values) == 1 else f"{{{_ranges(values)}}}"
        folded.append(f"{before}{middle}{after}")
    return ", ".join(folded)


def summary(outcomes: Mapping[str, str]) -> str:
    """`outcomes` maps each MoE layer's name to a phrase such as "router and experts"."""
    layers = defaultdict(list)
    for name, outcome in outcomes.items():
        layers[outcome].append(name)
    parts = (f"{_folded(names)}: {outcome}" for outcome, names in layers.items())
    return f"grouped_moe_gemm takes, in {'; in '.join(parts)}"
