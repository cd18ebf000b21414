"""Cases of the grouped GEMMs and the tile GEMM."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from grouped_cases import FORMS, ORDERS, Case
from layer_cases import through_fp8
from nvfp4_cases import TileCase
from torch import Tensor
from weight_cases import DTYPES, E4M3, exact_group_gemm

import grouped_moe_gemm as gmg
from grouped_moe_gemm._gemm.experts import fp8_is_faster

from .compare import assert_elements, assert_rows, assert_zero
from .formats import FORMATS, Format
from .trial import Trial

# Shares of the sum of an element's terms' magnitudes.
FP32_SUMS, FP8_SUMS = 1e-5, 2e-3
ROW_LIMIT, INT4_ROW_LIMIT, FP8_ROW_LIMIT = 0.004, 0.008, 0.012
COUNT_DTYPES = [getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]


def _grouped_case(t: Trial, dtype: torch.dtype, may_spoil: bool, **options: Any) -> Case:
    form = t.pick("form", ["m", *FORMS])
    sizes = t.counts("sizes", t.random.choice([60, 300, 1000]))
    most = 330 if len(sizes) <= 4 else 140 if len(sizes) <= 8 else 40
    shape = {axis: t.size(axis, most, least=int(t.random.random() > 0.1)) for axis in "mnk"}
    if form != "batch":
        shape[form] = t.note(form, sum(sizes) + t.pick("spare", [0, 0, 3, 16, -sum(sizes) % 16]))
    if form != "k" and len(sizes) <= 3 and t.chance("long", 0.1):
        shape["k"] = t.note("k", shape["k"] + 768)
    offs_dtype, ends = t.pick("offs", [torch.int32, torch.int64]), list(accumulate(sizes))
    if t.chance("hostile", 0.3):
        ends = t.note("ends", t.spoil(ends, offs_dtype, shape.get(form, 0)))
    spoiled = t.pick("NaN group", [None] * 5 + [len(sizes) // 2]) if may_spoil else None
    blocks = dtype == E4M3 and form == "m" and t.chance("blocks", 0.5)
    if dtype == E4M3 and not blocks:
        options["use_fast_accum"] = t.chance("fast", 0.4)
    return Case.random(
        form, ends, shape["m"], shape["n"], shape["k"], "cpu", dtype,
        orders=t.pick("orders", ["rc"] * (8 if dtype == E4M3 else 1) + ORDERS),
        lines=t.pick("lines", ["aligned", "aligned", "packed", "packed", "odd"]),
        blocks=blocks, offs_dtype=offs_dtype, spoiled=spoiled, **options,
    )  # fmt: skip


def _placed(t: Trial, case: Case) -> Case:
    return replace(
        case, a=t.put("a", case.a), b=t.put("b", case.b), offs=t.put("offs", case.offs),
        scales=tuple(t.put(f"scale_{x}", s) for x, s in zip("ab", case.scales, strict=False)),
        options={name: t.put(name, value) for name, value in case.options.items()},
    )  # fmt: skip


def _check_product(t: Trial, case: Case, summing: float) -> None:
    placed, out = _placed(t, case), t.maybe_out(case.shape, case.out_dtype)
    (got,) = t.run(lambda: [placed.run(out=out)])
    want, magnitude = case.exact()
    assert got.dtype == case.out_dtype, f"result: dtype {got.dtype}"
    assert_elements("result", got, want, summing * magnitude)


def _plain_case(t: Trial, may_spoil: bool) -> Case:
    dtype = t.pick("dtype", [*DTYPES, *DTYPES, torch.float32])
    bias = t.pick("bias", [None, None, dtype, torch.float32])
    out_dtype = t.pick("out_dtype", [None, None, torch.float32])
    return _grouped_case(t, dtype, may_spoil, bias=bias, out_dtype=out_dtype)


def _check_accumulation(t: Trial, case: Case) -> None:
    """What belongs to no group must stay as it was."""
    before = (10 * torch.randn(case.shape)).to(case.out_dtype)
    placed, out = _placed(t, case), t.put("out", before, writable=True)
    (got,) = t.run(lambda: [placed.run(out=out, accumulate=True)])
    want, magnitude = case.exact()
    assert_elements("result", got, want + before, FP32_SUMS * (magnitude + before.abs()))


def grouped_mm(t: Trial) -> None:
    case = _plain_case(t, True)
    if t.chance_apart("accumulate", 0.3):
        _check_accumulation(t, case)
    else:
        _check_product(t, case, FP32_SUMS)


def scaled_grouped_mm(t: Trial) -> None:
    bias = t.pick("bias", [None, None, None, *DTYPES, torch.float32])
    out_dtype = t.pick("out_dtype", [*DTYPES, *DTYPES, torch.float32])
    case = _grouped_case(t, E4M3, True, bias=bias, out_dtype=out_dtype)
    _check_product(t, case, FP8_SUMS if t.on_gpu else FP32_SUMS)


def _leaves(case: Case) -> list[Tensor]:
    found = case.a, case.b, case.options.get("bias")
    return [tensor for tensor in found if tensor is not None]


def _exact_gradients(case: Case, values: list[Tensor], dy: Tensor) -> list[Tensor]:
    a, b, *bias = leaves = [value.double().requires_grad_() for value in values]
    result, _ = replace(case, a=a, b=b, options=dict(zip(["bias"], bias, strict=False))).exact()
    if not result.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return list(torch.autograd.grad(result, leaves, dy.double(), materialize_grads=True))


def grouped_mm_gradients(t: Trial) -> None:
    case = _plain_case(t, False)
    dy = torch.randn(case.shape).to(case.a.dtype).to(case.out_dtype)
    dtype = case.a.dtype
    autocasts = dtype in DTYPES and t.chance_apart("autocast", 0.3)
    if autocasts:  # the gradients of a and b must then be as exact as FP32 allows
        bias = {name: value.to(dtype) for name, value in case.options.items() if name == "bias"}
        case = replace(case, a=case.a.float(), b=case.b.float(), options=case.options | bias)
    placed, placed_dy = _placed(t, case), t.put("dy", dy)
    leaves = [leaf.requires_grad_() for leaf in _leaves(placed)]

    def step() -> tuple[Tensor, ...]:
        with torch.autocast(placed_dy.device.type, dtype) if autocasts else nullcontext():
            result = placed.run()
        return torch.autograd.grad(result, leaves, placed_dy)

    got = t.run(step)
    want = _exact_gradients(case, _leaves(case), dy)
    magnitudes = _exact_gradients(case, [leaf.abs() for leaf in _leaves(case)], dy.abs())
    for name, one, wanted, size in zip(("a", "b", "bias"), got, want, magnitudes, strict=False):
        assert_elements(f"{name}'s gradient", one, wanted, FP32_SUMS * size)


def moe_group_gemm(t: Trial) -> None:
    format, dtype = Format.draw(t, FORMATS), t.pick("dtype", DTYPES)
    counts = t.counts("counts", t.random.choice([12, 60, 300, 1000]))
    experts, padded = len(counts), t.chance("padded", 0.35)
    most = 330 if experts <= 4 else 200 if experts <= 8 else 64
    n, k = t.size("n", most), t.size("k", most * (3 if experts <= 2 else 1), step=format.k_step)
    rows = (max(counts) if padded else sum(counts)) + t.pick("spare", [0, 3, 40])
    count_dtype = t.pick("count dtype", [torch.int32, torch.int64] * 3 + COUNT_DTYPES)
    counts = [min(count, torch.iinfo(count_dtype).max) for count in counts]
    if t.chance("hostile", 0.3):
        counts = t.note("given counts", t.spoil(counts, count_dtype, rows))
    given = (
        None if padded and t.chance("uncounted", 0.2) else torch.tensor(counts, dtype=count_dtype)
    )
    counts = [rows if given is None else min(max(count, 0), rows) for count in counts]
    live = torch.arange(rows) < (torch.tensor(counts)[:, None] if padded else sum(counts))
    weight, x = format.weight(experts, n, k, dtype), torch.randn(*live.shape, k)
    x = x.to(dtype)
    quantize = t.pick("quantize", [None, False, True] if format.takes_fp8 else [None, False])
    spoilt = ~live | (torch.rand(live.shape) < t.pick("NaN rows", [0, 0, 0, 0.1]))
    placed_x = t.put("input", x.masked_fill(spoilt[..., None], torch.nan))
    placed = placed_x, t.put("weight", weight.given), t.put("expert_counts", given)
    out = t.maybe_out((*live.shape, n), dtype)

    def call() -> list[Tensor]:
        default = format.is_fp8 and quantize is None and fp8_is_faster(placed_x, placed[1])
        t.note("in FP8", bool(quantize or default))
        return [gmg.moe_group_gemm(*placed, quantize_activations=quantize, out=out)]

    (got,) = t.run(call)
    rounds = t.choices["in FP8"] and x.numel() > 0
    want = exact_group_gemm(through_fp8(x, format) if rounds else x, weight, counts)
    limit = FP8_ROW_LIMIT if rounds else INT4_ROW_LIMIT if format.name == "int4" else ROW_LIMIT
    spoilt = (spoilt & live).flatten()
    assert_rows("result", got.flatten(0, -2), want.flatten(0, -2), limit, 0.5 * n**0.5, spoilt)
    assert_zero("result", got, ~live)


def tile_gemm(t: Trial) -> None:
    tile_rows, experts = t.pick("tile_rows", [16, 64]), t.pick("experts", [1, 2, 3])
    n, k = t.size("n", 280, step=8), t.pick("k", [64, 64, 128, 192, 256, 320, 576])
    tiles = t.pick("tiles", [0, 1, 1, 2, 3, 3, 5, 9, 600 // tile_rows])
    case = TileCase.random(tile_rows, n, k, tiles, experts, "cpu")
    if t.chance("hostile", 0.4):
        case = case.with_experts(t.spoil(case.tile_expert.tolist(), torch.int32, experts))
    t.note("tile_expert", case.tile_expert.tolist())
    placed = {name: t.put(name, value) for name, value in case.arguments().items()}
    out = None
    if t.chance("out", 0.6):
        out = t.memory.put("out", torch.full(case.out_shape, 7, dtype=torch.bfloat16), True)
    (got,) = t.run(lambda: [gmg.grouped_nvfp4_gemm_bf16(**placed, out=out)])
    skipped = ((case.tile_expert < 0) | (case.tile_expert >= experts)).repeat_interleave(tile_rows)
    assert_rows("result", got, case.exact(), ROW_LIMIT, 0, skipped)
    assert_zero("the skipped tiles' change", got - (0 if out is None else 7), skipped)
