"""Our experts in vLLM's modular kernel, behind its own classes for DeepEP's two modes.

DeepEP's buffer is a stand-in. This rank's tokens reach only its own experts, so the results of two
ranks that are given the same tokens add up to the layer's.
"""

import importlib
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from expert_cases import FP8_ACTIVATIONS_LIMIT, LIMIT, E, H
from vllm_layers import (
    DEVICE,
    Checkpoint,
    calls_of,
    engine_config,
    fused_moe,
    parallel_state,
    served_block,
)

import grouped_moe_gemm as gmg

RANKS, LOCAL, MAX_TOKENS = 2, E // 2, 32
MODES = ["deepep_high_throughput", "deepep_low_latency"]
_DONE = SimpleNamespace(event=None)


class Buffer:
    def __init__(self, rank):
        self.first = rank * LOCAL

    def capture(self):
        return None

    def get_dispatch_layout(self, **_):
        return None, None, None, None, _DONE

    def dispatch(self, x, topk_idx, topk_weights, **_):
        assert topk_idx.dtype == torch.int64
        ids = topk_idx - self.first
        ids = torch.where((ids >= 0) & (ids < LOCAL), ids, -1)
        sent = (ids >= 0).any(1)
        rows = (x[0].float()[sent].to(x[0].dtype), x[1][sent]) if isinstance(x, tuple) else x[sent]
        counts = [int((ids == expert).sum()) for expert in range(LOCAL)]
        return rows, ids[sent], topk_weights[sent], counts, sent, _DONE

    def combine(self, x, handle, **_):
        return x.new_zeros(len(handle), H).index_put((handle,), x), None, _DONE

    def low_latency_dispatch(self, x, topk_idx, max_tokens, experts, use_fp8, **_):
        """Rows beyond a count hold NaN. As in DeepEP, an expert's scales are column-major."""
        assert topk_idx.dtype == torch.int64
        rows = x.new_full((LOCAL, RANKS * max_tokens, H), torch.nan)
        slots = [(topk_idx == self.first + e).nonzero(as_tuple=True) for e in range(LOCAL)]
        for expert, (tokens, _) in enumerate(slots):
            rows[expert, : len(tokens)] = x[tokens]
        if use_fp8:
            data, scale = gmg.quantize_fp8(rows, 128)
            rows = data, scale.mT.contiguous().mT
        counts = torch.tensor([len(t) for t, _ in slots], dtype=torch.int32, device=DEVICE)
        return rows, counts, slots, None, lambda: None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, out, **_):
        total = torch.zeros_like(out, dtype=torch.float32)
        for rows, (tokens, slots) in zip(x, handle, strict=True):
            total[tokens] += topk_weights[tokens, slots, None] * rows[: len(tokens)]
        out.copy_(total)
        return None, None, lambda: None


@pytest.fixture(autouse=True)
def deep_ep(monkeypatch):
    engine_config()
    monkeypatch.setitem(sys.modules, "deep_ep", MagicMock())
    package = f"{fused_moe.__name__}.prepare_finalize"
    high, low = (importlib.import_module(f"{package}.deepep_{mode}") for mode in ("ht", "ll"))
    for module, name in (
        (high, "DeepEPHTPrepareAndFinalize"),
        (low, "DeepEPLLPrepareAndFinalize"),
        (low, "DEEPEP_QUANT_BLOCK_SHAPE"),
    ):
        monkeypatch.setattr(fused_moe.all2all_utils, name, getattr(module, name), raising=False)
    monkeypatch.setattr(low.DeepEPLLPrepareAndFinalize, "SUPPORTED_HIDDEN_SIZES", [H])
    if DEVICE.type == "cpu":
        name = "per_token_group_quant_fp8"
        monkeypatch.setattr(fused_moe.utils, name, lambda *args, **_: gmg.quantize_fp8(*args))
        monkeypatch.setattr(fused_moe.modular_kernel, "PIN_MEMORY", False, raising=False)
        monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)


@contextmanager
def as_data_parallel_rank(rank):
    manager = SimpleNamespace(
        rank=rank, world_size=RANKS, dp_world_size=RANKS, get_handle=lambda _: Buffer(rank)
    )
    with (
        patch.multiple(parallel_state.get_dp_group(), world_size=RANKS, rank_in_group=rank),
        patch.object(fused_moe.all2all_utils, "get_ep_all2all_manager", lambda *_: manager),
    ):
        yield


def config_for(mode, quantization=None):
    config = engine_config(quantization)
    config.parallel_config.enable_expert_parallel = True
    config.parallel_config.all2all_backend = mode
    config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
    return config


def ranks_of(checkpoint, mode, **options):
    for rank in range(RANKS):
        with as_data_parallel_rank(rank):
            served = served_block(config_for(mode, checkpoint.quantization), **options)
            served.load(checkpoint.tensors)
        yield served


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scheme", ["16-bit", "fp8-block", "fp8-tensor", "int4-compressed"])
def test_two_ranks_add_up(mode, scheme):
    checkpoint = Checkpoint(scheme)
    first, second = ranks_of(checkpoint, mode)
    assert first.log[0].endswith("router and experts")
    with calls_of("_dispatch", "fused_experts", "masked_experts") as calls:
        for tokens in (1, 24):
            hidden = checkpoint.hidden(tokens)
            limit = FP8_ACTIVATIONS_LIMIT if "fp8" in scheme else LIMIT
            checkpoint.check(first(hidden).float() + second(hidden), hidden, limit=limit)
    assert {(name, args[0].dtype) for name, args, _ in calls.mock_calls} == {
        (
            "masked_experts" if mode == "deepep_low_latency" else "fused_experts",
            torch.float8_e4m3fn if scheme == "fp8-block" else torch.bfloat16,
        )
    }


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_on_the_input_applies_once(mode):
    checkpoint, on_input = Checkpoint(), {"apply_router_weight_on_input": True}
    hidden, ranks = (
        checkpoint.hidden(24),
        ranks_of(checkpoint, mode, top_k=1, renormalize=False, **on_input),
    )
    got = sum(served(hidden).float() for served in ranks)
    checkpoint.check(got, hidden, gmg.Routing(1, renormalize=False), limit=2 * LIMIT, **on_input)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("router", ["ours", "vllms"])
def test_vllm_runs_the_shared_expert_beside_the_combine(mode, router):
    def softmax_top_k(hidden_states, gating_output, topk, renormalize):
        return gmg.route(hidden_states, checkpoint.gate.to(DEVICE), gmg.Routing(topk))

    checkpoint, shared = Checkpoint(), torch.nn.Tanh()
    rule = {"custom_routing_function": softmax_top_k} if router == "vllms" else {}
    first, second = ranks_of(checkpoint, mode, shared_experts=shared, **rule)
    assert "without the shared expert, since vLLM overlaps it" in first.log[0]
    hidden = checkpoint.hidden(24)
    got = first(hidden).float() + second(hidden)
    checkpoint.check(got, hidden, plus=2 * shared(hidden).double())


@pytest.mark.parametrize("mode", MODES)
def test_a_reload_keeps_the_dispatcher(mode):
    ranks, later = list(ranks_of(Checkpoint("fp8-block"), mode)), Checkpoint("fp8-block")
    for served in ranks:
        served.reload(later.tensors)
    hidden = later.hidden(24)
    got = sum(served(hidden).float() for served in ranks)
    later.check(got, hidden, limit=FP8_ACTIVATIONS_LIMIT)


def test_a_hidden_size_that_deepep_pads_stays_vllms():
    with as_data_parallel_rank(0):
        served = served_block(config_for(MODES[0]), hidden_size=H + 128)
    assert f"nothing, since DeepEP pads the hidden size to {2 * H}" in served.log[0]


def test_another_dispatcher_stays_vllms():
    with as_data_parallel_rank(0):
        served = served_block(config_for("allgather_reducescatter"))
    assert "nothing, since a dispatcher other than DeepEP's" in served.log[0]
