"""Cases of the layer in a masked layout."""

from typing import Any

import torch
from exact_layer import exact_experts
from torch import Tensor

import grouped_moe_gemm as gmg

from .compare import assert_bits
from .experts import (
    LOUD,
    Tolerance,
    draw_layer,
    exact_layer,
    in_fp8,
    may_quantize,
    quieten,
    scattered,
)
from .formats import FORMATS, rounds_for_4_bits
from .trial import Trial


def _garbage(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Any bits: among them NaN, infinities and huge values."""
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype)


def _spoil_rest(t: Trial, name: str, tensor: Tensor, live: Tensor) -> Tensor:
    rest = _garbage(tensor.shape, tensor.dtype).view(torch.uint8)
    if t.pick(f"rest of {name}", ["NaN", "garbage"]) == "NaN":
        rest.fill_(0xFF)
    return torch.where(live[..., None], tensor.view(torch.uint8), rest).view(tensor.dtype)


def _draw_counts(t: Trial, experts: int, rows: int) -> Tensor:
    dtype = t.pick("count dtype", [torch.int32, torch.int64])
    counts = [t.random.choice([0, rows, *(min(t.draw(rows), rows),) * 4]) for _ in range(experts)]
    if t.chance("hostile", 0.3):
        counts = t.spoil(counts, dtype, rows)
    return torch.tensor(t.note("counts", counts), dtype=dtype)


def masked_experts(t: Trial) -> None:
    layer, _ = draw_layer(t, FORMATS, may_share=False)
    experts, h, i = layer.weights[1].shape
    t.kernel = t.pick("kernel", ["", "", "", "decode"])
    most = min(t.random.choice([16, 400, 1200]), 20_000_000 // (h * i))
    rows = t.note("rows", t.draw(most // experts + 1))
    counts = _draw_counts(t, experts, rows)
    live = torch.arange(rows) < counts[:, None]
    gain = torch.ones(experts, rows, 1, dtype=layer.dtype)
    if layer.dtype == torch.float16 and t.chance_apart("loud", 0.3):
        gain[:, ::2] = 2**LOUD
        quieten(layer)

    values = layer.hidden(experts, rows) * gain
    by_row, fp8_input = {"hidden": values}, t.chance("FP8 input", 0.5)
    if fp8_input:
        by_row["hidden"], scale, values = in_fp8(t, values, gain)
        if 0 not in scale.stride():
            scale = _spoil_rest(t, "hidden_scale", scale, live)
        by_row["hidden_scale"] = scattered(t, scale)
    spoilt = torch.rand(live.shape) < t.pick("NaN rows", [0, 0, 0, 0.1])
    by_row["hidden"] = _spoil_rest(t, "hidden", by_row["hidden"], live)
    by_row["hidden"].view(torch.uint8)[spoilt] = 0xFF
    given = dict(zip(("w13", "w2"), layer.weights, strict=True)) | layer.options | by_row
    invariant = t.chance("invariant", 0.2)
    given |= {"expert_counts": counts, "out_dtype": layer.dtype, "batch_invariant": invariant}
    calls: list[dict[str, Any]] = [{name: t.put(name, value) for name, value in given.items()}]
    if invariant:  # the rows from `first` on, in a smaller layout
        first = t.note("first row", t.random.randint(0, max(rows - 1, 0)))
        fewer = {name: value[:, first:].clone() for name, value in by_row.items()}
        fewer["expert_counts"] = live[:, first:].sum(1)
        calls.append(calls[0] | {n: t.put(f"{n} again", value) for n, value in fewer.items()})

    before = torch.zeros(values.shape, dtype=layer.dtype)
    if t.chance("out", 0.7):
        before = _garbage(values.shape, layer.dtype)
        calls[0]["out"] = t.put("out", before, writable=True)
    if t.chance("own workspace", 0.7):
        calls[0]["workspace"] = t.workspace(gmg.ops.masked_workspace_bytes(experts, rows, h, i))

    def run() -> list[Tensor]:
        results = [gmg.masked_experts(**call) for call in calls]
        t.note("4 bits by FP8", rounds_for_4_bits(gmg.masked_experts, calls[0]))
        return results

    got, *again = t.run(run)
    assert_bits("the other rows", got[~live], before[~live])
    ids = live.nonzero()[:, :1]
    exact = exact_layer(layer) | {"topk_weights": torch.ones(ids.shape), "topk_ids": ids}

    def result_of(x: Tensor) -> Tensor:
        result: Tensor = exact_experts(x, **exact)[0]
        return result

    x, rounded = values[live].double(), t.choices["4 bits by FP8"]
    tolerance = Tolerance([layer], may_quantize(layer, invariant or fp8_input) or rounded)
    want = result_of(x)
    terms = tolerance.terms_of_rounding(result_of, x, want) if rounded else None
    tolerance.assert_near("result", got[live], want, tolerance.limit, spoilt[live], terms=terms)
    if invariant:
        sound = (live & ~spoilt)[:, first:]
        assert_bits("some rows alone", again[0][sound], got[:, first:][sound])
