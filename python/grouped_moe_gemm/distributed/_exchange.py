"""The two ways in which tokens reach their experts' ranks, and the ranks' parts are summed.

Each of `spread` and `collect` is the other's transpose, so a backward pass uses the same two.
"""

from functools import reduce

import torch
from torch import Tensor

from .._fp16 import Term
from .._runtime.arguments import Layer
from ._call import Call
from ._group import Group
from ._placement import share


class Replicated:
    """Every rank has every token. Nothing here waits for the device.

    Args:
        slices_shared: each rank has a part of the shared expert, and not all of it.
        in_order: sums follow the order of the ranks. An all-reduce orders each value's terms by
            the message's size and by the value's place in it.
    """

    def __init__(self, group: Group, slices_shared: bool, in_order: bool) -> None:
        self._group, self.slices_shared, self._in_order = group, slices_shared, in_order

    def dispatch(self, call: Call) -> Call:
        return call

    def spread(self, values: Tensor) -> Tensor:
        return values

    def collect(self, *parts: Term) -> list[Tensor]:
        """The FP32 sum of each over the ranks, in one message."""
        sizes = [part.values.numel() for part in parts]
        total = parts[0].values.new_empty(sum(sizes), dtype=torch.float32)
        chunks = [
            chunk.view(part.values.shape).copy_(part.whole())
            for chunk, part in zip(total.split(sizes), parts, strict=True)
        ]
        (self._sum_in_order if self._in_order else self._group.all_reduce)(total)
        return chunks

    def _sum_in_order(self, values: Tensor) -> None:
        """Each rank adds up one range of the values, and sends it to all."""
        group = self._group
        sizes = [len(share(len(values), rank, group.size)) for rank in range(group.size)]
        own = [sizes[group.rank]] * group.size
        terms = group.all_to_all(values, sizes, values.new_empty(sum(own)), own)
        group.all_to_all(reduce(torch.add, terms.split(own)).repeat(group.size), own, values, sizes)


class Destinations:
    """The ranks that each of this rank's tokens must visit."""

    def __init__(self, layer: Layer, num_experts: int, world_size: int) -> None:
        ids = layer.topk_ids.reshape(-1, layer.topk_ids.shape[-1]).long()
        if (table := layer.expert_map) is not None:
            known = (ids >= 0) & (ids < len(table))
            ids = torch.cat([table, table.new_full((1,), -1)])[ids.where(known, len(table))].long()
        ids = ids.where((ids >= 0) & (ids < num_experts), num_experts)
        ends = [share(num_experts, rank, world_size).stop for rank in range(world_size)]
        owners = torch.bucketize(ids.contiguous(), ids.new_tensor(ends), right=True)
        # Empty slots belong to one more rank, which is dropped.
        visits = ids.new_zeros(world_size + 1, len(ids), dtype=torch.bool)
        self.visits = visits.scatter_(0, owners.T, True)[:-1]  # [ranks, T]
        self.counts = self.visits.sum(1)
        self.ids = ids.int()
        self.num_experts = num_experts


class Sharded:
    """Each rank has its own tokens, and sends one copy to each rank that holds an expert of it."""

    slices_shared = False

    def __init__(self, group: Group, destinations: Destinations, received: list[int]) -> None:
        self._group, self._destinations = group, destinations
        self._sent, self._received = destinations.counts.tolist(), received
        visits = destinations.visits
        self._tokens = visits.nonzero()[:, 1]  # of the rows that are sent, by rank
        # Each token's rows among those, by rank. Where it has fewer, a row of zeros stands in.
        rows = (visits.flatten().cumsum(0) - 1).view(visits.shape).where(visits, len(self._tokens))
        self._rows = rows.sort(0).values[: destinations.ids.shape[1]]

    def dispatch(self, call: Call) -> Call:
        """The call for the tokens that come here."""
        layer, ids, group = call.layer, self._destinations.ids, self._group
        weights = layer.topk_weights.float().reshape(ids.shape).contiguous()
        slots = self.spread(torch.cat([ids, weights.view(torch.int32)], 1))
        ids, weights = (half.contiguous() for half in slots.tensor_split(2, 1))
        if call.hidden_scale is None:
            hidden = self.spread(layer.hidden)
        else:  # as bytes, since not every back end has FP8
            hidden = self.spread(layer.hidden.view(torch.uint8)).view(layer.hidden.dtype)
            call = call._replace(hidden_scale=self.spread(call.hidden_scale))
        return call.with_layer(
            hidden=hidden,
            topk_weights=weights.view(torch.float32),
            topk_ids=ids,
            expert_map=local_map(None, self._destinations.num_experts, group, ids.device),
        )

    def spread(self, values: Tensor) -> Tensor:
        width = values.shape[-1]
        rows = values.reshape(self._rows.shape[1], width).index_select(0, self._tokens)
        out = rows.new_empty(sum(self._received), width)
        return self._group.all_to_all(rows, self._sent, out, self._received)

    def _send_back(self, rows: Tensor) -> Tensor:
        """What returns for the rows that were sent, and then the row of zeros."""
        returned = rows.new_empty(len(self._tokens) + 1, rows.shape[1])
        returned[-1].zero_()
        self._group.all_to_all(rows, self._received, returned[:-1], self._sent)
        return returned

    def collect(self, *parts: Term) -> list[Tensor]:
        """Each token's FP32 sum of the rows that come back, in the order of the ranks."""
        totals = []
        for values, factors in parts:
            returned = self._send_back(values)
            if factors is not None:
                returned = returned * self._send_back(factors)
            total = returned.index_select(0, self._rows[0]).float()
            for rows in self._rows[1:]:
                total += returned.index_select(0, rows)
            totals.append(total)
        return totals


Exchange = Replicated | Sharded


def totals_of(
    exchange: Exchange, routed: dict[str, Term], shared: dict[str, Term]
) -> dict[str, Tensor]:
    """By name, the FP32 sum of all ranks' terms, in which the shared expert counts once.

    Its slices are summed over the ranks too. A whole one is added afterwards, on each rank.
    """

    def plus(total: Tensor | None, term: Term) -> Tensor:
        values = term.whole()
        return values if total is None else total.view(values.shape).float() + values

    if exchange.slices_shared:
        others = {name: routed[name].whole() for name in shared if name in routed}
        routed = routed | {n: Term(plus(others.get(n), term)) for n, term in shared.items()}
        shared = {}
    totals = dict(zip(routed, exchange.collect(*routed.values()), strict=True))
    return totals | {name: plus(totals.get(name), term) for name, term in shared.items()}


def local_map(
    expert_map: Tensor | None, num_experts: int, group: Group, device: torch.device
) -> Tensor:
    """From an id to this rank's expert. Other ranks' experts come out of range."""
    first = share(num_experts, group.rank, group.size).start
    if expert_map is None:
        return torch.arange(-first, num_experts - first, dtype=torch.int32, device=device)
    return expert_map - first
