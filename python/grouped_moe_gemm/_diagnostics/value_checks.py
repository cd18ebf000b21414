"""The values that `GMG_CHECK=1` refuses. Each check takes a raw op's valid arguments, by name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._weights.fp8 import E4M3, MAX_E4M3_BYTE, NAN_E4M3_BYTE
from .._weights.swizzle import expert_rows, swizzled_bytes, unswizzle

Arguments = dict[str, Any]


def _refusal(name: str, need: str, value: object, place: object) -> ValueError:
    return ValueError(f"{name}: {need}; got {value} at {place} (found by GMG_CHECK)")


def _first(wrong: Tensor) -> list[int] | None:
    """The first place that is set. Unlike `nonzero`, this needs no memory for the others."""
    if not wrong.any():
        return None
    place = []
    while wrong.dim():
        lines = wrong.flatten(1).any(1) if wrong.dim() > 1 else wrong
        place.append(int(lines.to(torch.uint8).argmax()))
        wrong = wrong[place[-1]]
    return place


def _refuse(name: str, need: str, values: Tensor, wrong: Tensor) -> None:
    if (place := _first(wrong)) is not None:
        value = "nan" if values.dtype == E4M3 else values[tuple(place)].item()
        raise _refusal(name, need, value, place)


def _finite(given: Arguments, name: str, counted: Tensor | None = None) -> None:
    """`counted` leaves out padding. A backward pass is left out too: loss scaling overflows."""
    if torch._C._current_graph_task_id() != -1:
        return
    values = given[name]
    if values.dtype == E4M3:
        wrong = values.view(torch.uint8) & NAN_E4M3_BYTE == NAN_E4M3_BYTE
    else:
        wrong = ~values.isfinite()
    _refuse(name, "must be finite", values, wrong if counted is None else wrong & counted)


def _not_nan(given: Arguments, *names: str) -> None:
    """Minus infinity is how callers bar an expert."""
    for name in names:
        if (values := given[name]) is not None:
            _refuse(name, "must not be NaN", values, values.isnan())


def _scale_bytes(name: str, linear: Tensor, axes: str, counted: Tensor | None = None) -> None:
    wrong = linear > MAX_E4M3_BYTE
    if (place := _first(wrong if counted is None else wrong & counted)) is not None:
        need = f"a scale byte must be from 0x00 to 0x{MAX_E4M3_BYTE:02X}"
        raise _refusal(name, need, f"0x{int(linear[tuple(place)]):02X}", f"[{axes}] = {place}")


def _int4_scales(name: str, scale: Tensor) -> None:
    _refuse(name, "must be finite", scale, ~scale.isfinite())
    if scale.dim() == 4:
        zeros = scale[..., 1]
        need = "a zero point must be a whole number from -8 to 8"
        _refuse(name, need, zeros, zeros != zeros.round().clamp(-8, 8))


def _weight_scales(given: Arguments, *names: str) -> None:
    """Among the formats, only NVFP4 has scales of type E4M3."""
    for name in names:
        if (scale := given.get(name)) is None:
            continue
        if scale.dtype == E4M3:
            _scale_bytes(name, scale.view(torch.uint8), "expert, row, block")
        elif given[name.removesuffix("_scale")].dtype == torch.int32:
            _int4_scales(name, scale)


def _first_rows(of: Tensor, counts: list[int]) -> Tensor:
    """A mask for `of`, which is [M, K] with one count, or [E, rows, K] with one for each."""
    ends = torch.tensor(counts, dtype=torch.int64, device=of.device).view(*of.shape[:-2], 1, 1)
    return torch.arange(of.shape[-2], device=of.device)[:, None] < ends


def _tiles(given: Arguments) -> None:
    ids, (experts, n, row_bytes) = given["tile_expert"], given["weight"].shape
    need = f"must be from 0 to E - 1 = {experts - 1}, or -1 for a skipped tile"
    _refuse("tile_expert", need, ids, (ids < -1) | (ids >= experts))
    rows, k = len(given["input"]), 2 * row_bytes
    linear = unswizzle(given["input_scale"].view(torch.uint8).flatten(), rows, k)
    counted = (ids >= 0)[:, None].expand(-1, given["tile_rows"]).reshape(rows, 1)
    _scale_bytes("input_scale", linear, "row, block", counted)
    size = swizzled_bytes(n, k)
    scales = expert_rows(given["weight_scale"], experts, size, given["weight_scale_stride"])
    _scale_bytes("weight_scale", unswizzle(scales, n, k), "expert, row, block")


def _grouped(given: Arguments) -> None:
    a, b, offs = given["a"], given["b"], given["offs"]
    if offs is None:
        return
    axis = "M" if b.dim() == 3 else "N" if a.dim() == 3 else "K"
    size, last = {"M": a.shape[-2], "N": b.shape[-1], "K": a.shape[-1]}[axis], 0
    for group, end in enumerate(offs.tolist()):
        if not 0 <= end <= size:
            raise _refusal("offs", f"must be from 0 to {axis} = {size}", end, [group])
        if end < last:
            raise _refusal("offs", f"must not fall below the end before it, {last}", end, [group])
        last = end
    if axis == "M":
        _finite(given, "a", _first_rows(a, [last]))


def _group_gemm(given: Arguments) -> None:
    input, counts, counted = given["input"], given["expert_counts"], None
    if counts is not None:
        counts, left, padded = counts.tolist(), input.shape[-2], input.dim() == 3
        for expert, count in enumerate(counts):
            if not 0 <= count <= left:
                rows = "of an expert" if padded else "that the experts before it leave"
                need = f"must be from 0 to the {left} rows {rows}"
                raise _refusal("expert_counts", need, count, [expert])
            left -= 0 if padded else count
        counted = _first_rows(input, counts if padded else [sum(counts)])
    _finite(given, "input", counted)
    _weight_scales(given, "weight_scale")


def _router_gemm(given: Arguments) -> None:
    _finite(given, "hidden_states")
    _finite(given, "router_weights")


def _select(given: Arguments) -> None:
    _not_nan(given, "logits", "expert_scale", "selection_bias", "logit_bias")


def _route(given: Arguments) -> None:
    _finite(given, "hidden")
    _finite(given, "router_weight")
    _not_nan(given, "expert_scale", "selection_bias", "logit_bias")


def _experts(given: Arguments) -> None:
    ids, table, local = given["topk_ids"], given["expert_map"], len(given["w13"])
    experts = local if table is None else len(table)
    need = f"must be from 0 to {experts - 1}, or -1 or {experts} for an empty slot"
    _refuse("topk_ids", need, ids, (ids < -1) | (ids > experts))
    if table is not None:  # both marks of an empty slot index the entry that is added
        ids = torch.cat([table, table.new_full((1,), -1)])[ids.long() % (experts + 1)]
    filled = (ids >= 0) & (ids < local)
    used = filled.any(-1) | (given.get("shared_w13") is not None)
    _input(given, used.reshape(*given["hidden"].shape[:-1], 1))
    _finite(given, "topk_weights", filled)
    _layer_weights(given)


def _input(given: Arguments, counted: Tensor) -> None:
    _finite(given, "hidden", counted)
    if given.get("hidden_scale") is not None:
        _finite(given, "hidden_scale", counted)


def _layer_weights(given: Arguments) -> None:
    """The dispatcher leaves out trailing arguments that have their defaults."""
    _weight_scales(given, "w13_scale", "w2_scale", "shared_w13_scale", "shared_w2_scale")
    if given.get("shared_gate") is not None:
        _finite(given, "shared_gate")


def _masked(given: Arguments) -> None:
    hidden, counts = given["hidden"], given["expert_counts"]
    need = f"must be from 0 to the {hidden.shape[1]} rows of an expert"
    _refuse("expert_counts", need, counts, (counts < 0) | (counts > hidden.shape[1]))
    _input(given, _first_rows(hidden, counts.tolist()))
    _layer_weights(given)


def _moe(given: Arguments) -> None:
    _route(given)
    _layer_weights(given)


# The quantisers cannot tell padding from tokens, and keep a NaN for the GEMM that can. The backward
# operators take what their forward operators have passed.
CHECKS: dict[str, Callable[[Arguments], None]] = {
    "grouped_nvfp4_gemm_bf16_out": _tiles,
    "grouped_mm_out": _grouped,
    "scaled_grouped_mm_out": _grouped,
    "moe_group_gemm_out": _group_gemm,
    "_moe_group_gemm_fp8_out": _group_gemm,
    "_matmul_out": lambda given: _finite(given, "a"),
    "dsv3_router_gemm_out": _router_gemm,
    "select_experts_out": _select,
    "route_out": _route,
    "fused_experts_out": _experts,
    "_fused_experts_saving_out": _experts,
    "fused_moe_out": _moe,
    "masked_experts_out": _masked,
}
