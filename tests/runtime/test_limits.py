"""Sizes past the limits are refused by name, before memory is allocated by them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from weight_cases import E4M3

import grouped_moe_gemm as gmg

OVER, MANY = 10**9 + 1, 10**8
BYTES, IDS, FP32 = torch.uint8, torch.int32, torch.float32


class SmallAllocations(TorchDispatchMode):
    """Tries each of torch's own operators on meta tensors first, so nothing large is ever made."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "aten" and not op.is_view:
            meta = [x.to("meta") if torch.is_tensor(x) else x for x in args]
            options = {k: "meta" if k == "device" else v for k, v in (kwargs or {}).items()}
            result = op(*meta, **options)
            assert result.nbytes < 1 << 24, f"{op} makes {list(result.shape)}"
        return op(*args, **kwargs or {})


def experts(t, tokens=MANY, k=2, e=4, h=64, i=32, **options):
    weights = t(e, 2 * i, h), t(e, h, i)
    return gmg.fused_experts(t(tokens, h), *weights, t(tokens, k), t(tokens, k, of=IDS), **options)


def moe(t, tokens=MANY, k=2, e=64, h=64, i=32, **options):
    weights = t(e, 2 * i, h), t(e, h, i)
    return gmg.fused_moe(t(tokens, h), t(e, h), *weights, gmg.Routing(k), **options)


def shared(t, s=32):
    return gmg.SharedExpert(t(1, 2 * s, 64), t(1, 64, s), t(64))


def masked(t, e=4, rows=8, i=32, of=torch.bfloat16, **options):
    weights = t(e, 2 * i, 64), t(e, 64, i)
    return gmg.masked_experts(t(e, rows, 64, of=of), *weights, t(e, of=IDS), **options)


def from_fp8(t, tokens, k):
    given = t(tokens, 64, of=E4M3), t(4, 64, 64), t(4, 64, 32), t(tokens, k), t(tokens, k, of=IDS)
    return gmg.fused_experts(*given, hidden_scale=t(tokens, 1, of=FP32))


def scaled(t, m, groups):
    operands = t(m, 64, of=E4M3), t(groups, 64, 64, of=E4M3)
    scales = t(m, of=FP32), t(groups, 64, of=FP32)
    return gmg.scaled_grouped_mm(*operands, *scales, t(groups, of=IDS))


def tiles(t, rows=64, e=2, n=64):
    given = t(rows, 32, of=BYTES), t(e, n, 32, of=BYTES), t(512, of=BYTES), t(e, 512, of=BYTES)
    return gmg.grouped_nvfp4_gemm_bf16(*given, t(e, of=FP32), t(rows // 64, of=IDS), tile_rows=64)


ROWS, EXPERTS = "the number of rows must be at most", "at most 4096 experts"
CASES = [
    (f"hidden: {ROWS}", lambda t: experts(t, OVER)),
    (f"hidden: {ROWS}", lambda t: moe(t, OVER)),
    ("hidden: tokens times top_k", lambda t: experts(t, k=11)),
    ("hidden: tokens times top_k", lambda t: moe(t, k=11)),
    ("hidden: tokens times top_k", lambda t: experts(t, k=11, workspace=t(8, of=BYTES))),
    ("hidden: tokens times top_k", lambda t: moe(t, k=11, workspace=t(8, of=BYTES))),
    ("hidden: tokens times top_k", lambda t: experts(t, k=10, shared=shared(t))),
    ("hidden: tokens times top_k", lambda t: moe(t, k=10, shared=shared(t))),
    ("hidden: tokens times top_k", lambda t: from_fp8(t, MANY, 11)),
    ("shared_w13: N must be at most", lambda t: experts(t, 1, shared=shared(t, OVER))),
    ("shared_w13: N must be at most", lambda t: moe(t, 1, shared=shared(t, OVER))),
    (f"hidden: {ROWS}", lambda t: masked(t, 11, MANY)),
    (
        f"hidden: {ROWS}",
        lambda t: masked(t, 11, MANY, of=E4M3, hidden_scale=t(11, MANY, 1, of=FP32)),
    ),
    (f"w13: {EXPERTS}", lambda t: masked(t, 4097, 1)),
    (f"w13: {EXPERTS}", lambda t: masked(t, 4097, 999)),
    ("w13: N must be at most", lambda t: masked(t, i=OVER)),
    ("hidden: H must be at most", lambda t: experts(t, 1, h=OVER)),
    ("w13: N must be at most", lambda t: experts(t, 1, i=OVER)),
    ("topk_ids: k must be from 1 to 32", lambda t: experts(t, k=33)),
    ("topk_ids: k must be from 1 to 32", lambda t: experts(t, 1, k=33)),
    ("top_k: must be from 1 to 32", lambda t: moe(t, k=33)),
    ("top_k: must be from 1 to 32", lambda t: moe(t, 1, k=OVER)),
    (f"w13: {EXPERTS}", lambda t: experts(t, e=4097)),
    (f"w13: {EXPERTS}", lambda t: experts(t, 1, e=4097)),
    (f"router_weight: {EXPERTS}", lambda t: moe(t, e=4097)),
    (f"router_weight: {EXPERTS}", lambda t: moe(t, 1, e=4097)),
    (f"hidden_states: {ROWS}", lambda t: gmg.dsv3_router_gemm(t(OVER, 64), t(8, 64))),
    ("router_weights: E must be at most", lambda t: gmg.dsv3_router_gemm(t(1, 64), t(OVER, 64))),
    (f"logits: {ROWS}", lambda t: gmg.select_experts(t(OVER, 8), gmg.Routing(2))),
    (f"logits: {EXPERTS}", lambda t: gmg.select_experts(t(MANY, 4097), gmg.Routing(2))),
    ("top_k: must be from 1 to 32", lambda t: gmg.select_experts(t(1, 64), gmg.Routing(OVER))),
    (f"hidden: {ROWS}", lambda t: gmg.route(t(OVER, 64), t(8, 64), gmg.Routing(2))),
    (f"router_weight: {EXPERTS}", lambda t: gmg.route(t(MANY, 64), t(4097, 64), gmg.Routing(2))),
    ("top_k: must be from 1 to 32", lambda t: gmg.route(t(MANY, 64), t(64, 64), gmg.Routing(33))),
    (f"input: {ROWS}", lambda t: gmg.moe_group_gemm(t(OVER, 64), t(2, 8, 64), t(2, of=IDS))),
    (f"input: {ROWS}", lambda t: gmg.moe_group_gemm(t(11, MANY, 64), t(11, 8, 64), None)),
    (f"weight: {EXPERTS}", lambda t: gmg.moe_group_gemm(t(4097, 999, 8), t(4097, 8, 8), None)),
    ("weight: N must be at most", lambda t: gmg.moe_group_gemm(t(1, 1, 8), t(1, OVER, 8), None)),
    ("a: M must be at most", lambda t: gmg.grouped_mm(t(OVER, 8), t(2, 8, 8), t(2, of=IDS))),
    ("b: N must be at most", lambda t: gmg.grouped_mm(t(2, 8, 8), t(8, OVER), t(2, of=IDS))),
    ("a: K must be at most", lambda t: gmg.grouped_mm(t(8, OVER), t(OVER, 8), t(2, of=IDS))),
    ("a: G times M must be at most", lambda t: gmg.grouped_mm(t(11, MANY, 8), t(11, 8, 8))),
    ("a: at most 4096 groups", lambda t: gmg.grouped_mm(t(4097, 999, 8), t(4097, 8, 999))),
    ("offs: at most 4096 groups", lambda t: gmg.grouped_mm(t(999, 8), t(8, 999), t(4097, of=IDS))),
    ("a: M must be at most", lambda t: scaled(t, OVER, 2)),
    ("offs: at most 4096 groups", lambda t: scaled(t, MANY, 4097)),
    (f"input: {ROWS}", lambda t: tiles(t, rows=64 * MANY)),
    ("weight: E must be at most", lambda t: tiles(t, e=OVER)),
    ("weight: N must be at most", lambda t: tiles(t, n=16 * MANY)),
    (f"x: {ROWS}", lambda t: gmg.quantize_fp8(t(OVER, 16))),
    ("x: K must be at most", lambda t: gmg.quantize_fp8(t(1, OVER), 128)),
    (f"x: {ROWS}", lambda t: gmg.quantize_nvfp4(t(OVER, 16))),
    ("x: E must be at most", lambda t: gmg.quantize_nvfp4(t(OVER, 1, 16))),
    ("x: K must be at most", lambda t: gmg.quantize_nvfp4(t(1, 16 * MANY))),
]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("message", "call"), CASES, ids=[message for message, _ in CASES])
def test_a_size_past_its_limit_is_named_with_nothing_large_allocated(message, call, trains, device):
    seeds = {
        dtype: torch.empty((), dtype=dtype, device=device)
        for dtype in (torch.bfloat16, BYTES, IDS, FP32, E4M3)
    }
    seeds[torch.bfloat16].requires_grad_(trains)
    with SmallAllocations(), pytest.raises(ValueError, match=f"^{message}"):
        call(lambda *shape, of=torch.bfloat16: seeds[of].expand(shape))


def test_raw_ops_refuse_the_size_before_they_object_to_the_layout(device):
    def t(*shape, of=torch.bfloat16):
        return torch.empty((), dtype=of, device=device).expand(shape)

    with pytest.raises(ValueError, match=r"^a: M must be at most 1000000000; got 1000000001"):
        gmg.ops.grouped_mm_out(t(OVER, 8), t(2, 8, 8), t(2, of=IDS), None, t(OVER, 8))
    buffers = {"out": t(MANY, 64), "workspace": t(8, of=BYTES)}
    for layer in (experts, moe):
        with pytest.raises(ValueError, match=r"^hidden: tokens times top_k must be at most"):
            layer(t, k=11, **buffers)


def test_sizes_at_the_limits_pass():
    def t(*shape, of=torch.bfloat16):
        return torch.empty(shape, dtype=of, device="meta")

    assert moe(t, 10**9 // 32, k=32, e=4096).shape == (10**9 // 32, 64)
    assert scaled(t, 10**9, 4096).shape == (10**9, 64)
