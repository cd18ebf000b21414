"""Ranks compare their calls before they move data, so that all of them go on or all raise."""

import zlib
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ._group import Group

_FAULT = -1  # in place of a checksum
_TEXT_BYTES = 1024


class Gradients(NamedTuple):
    """Which gradients a rank wants, or any rank."""

    some: bool
    hidden: bool
    topk_weights: bool


class _Header(NamedTuple):
    checksum: int
    records: bool
    some: bool
    hidden: bool
    topk_weights: bool
    rows: int


def _swap_headers(
    group: Group, device: torch.device, header: _Header, rows: Tensor | None
) -> list[_Header]:
    headers = torch.tensor([header] * group.size, dtype=torch.int64, device=device)
    if rows is not None:
        headers[:, -1] = rows.to(device)
    return [_Header._make(row) for row in group.swap(headers)]


def _swap_texts(group: Group, device: torch.device, text: str) -> list[str]:
    data = list(text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES))
    rows = group.swap(torch.tensor([data] * group.size, dtype=torch.uint8, device=device))
    return [bytes(row).decode(errors="replace").rstrip() for row in rows]


def refuse(group: Group, device: torch.device, error: Exception) -> None:
    """What a rank with a bad argument calls in place of `agree`, which then raises on the rest."""
    _swap_headers(group, device, _Header(_FAULT, False, False, False, False, 0), None)
    _swap_texts(group, device, str(error))


def _raise_for(headers: list[_Header], texts: list[str], names: list[str]) -> NoReturn:
    for rank, header in enumerate(headers):
        if header.checksum == _FAULT:
            raise ValueError(f"{texts[rank]} (on rank {rank})")
    name, first, other, rank = next(
        (name, first, other, rank)
        for rank, text in enumerate(texts)
        for name, first, other in zip(names, texts[0].split("\n"), text.split("\n"), strict=False)
        if first != other
    )
    raise ValueError(
        f"{name}: must be alike on every rank; got {first} on rank 0 and {other} on rank {rank}"
    )


def agree(
    group: Group,
    device: torch.device,
    facts: list[tuple[str, str]],
    records: bool,
    wanted: Gradients,
    rows: Tensor | None,
) -> tuple[Gradients, list[int]]:
    """The gradients that any rank wants, and the number of rows that each will send here.

    Args:
        facts: pairs of an argument's name and a line about it, which all ranks must share.
        records: whether this rank can take part in a backward pass.
        rows: how many this rank will send to each, if any.
    """
    text = "\n".join(fact for _, fact in facts)
    own = _Header(zlib.crc32(text.encode()), records, *wanted, 0)
    headers = _swap_headers(group, device, own, rows)
    if any(header.checksum != own.checksum for header in headers):
        _raise_for(headers, _swap_texts(group, device, text), [name for name, _ in facts])
    anywhere = Gradients(*[any(getattr(h, name) for h in headers) for name in Gradients._fields])
    absent = [rank for rank, header in enumerate(headers) if not header.records]
    if anywhere.some and absent:
        raise ValueError(
            "grad mode: must be on, with out=None, on every rank if any wants gradients; "
            f"got it off, or an out, on rank {absent[0]}"
        )
    return anywhere, [header.rows for header in headers]
