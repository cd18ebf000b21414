"""SGLang's DeepEP layers and dispatchers, around a stand-in for DeepEP's buffer on one rank."""

from types import SimpleNamespace
from unittest import mock

import int4_schemes as int4
import pytest
import torch
from exact_layer import assert_near, exact_experts
from expert_cases import FP8_ACTIVATIONS_LIMIT, LIMIT, SCHEMES, E, H
from sglang_models import DEVICE, WHOLE, Checkpoint, K, server_fixture, tokens  # noqa: F401

# isort: split
from sglang.srt.eplb.expert_location_dispatch import ExpertLocationDispatchInfo
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.layers.moe.token_dispatcher import deepep

DEEPEP = {"moe_a2a_backend": "deepep"}
BATCH = SimpleNamespace(num_token_non_padded=None, moe_num_token_non_padded=lambda: None)
ROWS = 32  # for each expert, in the low-latency layout
E4M3 = torch.float8_e4m3fn


def quantized(rows, *_, **__):
    blocks = rows.float().unflatten(-1, (-1, 128))
    scale = blocks.abs().amax(-1).clamp_min(1e-4) / 448
    return (blocks / scale[..., None]).flatten(-2).to(E4M3), scale


def dequantized(rows, scale):
    return rows.cpu().double() * scale.cpu().double().repeat_interleave(128, -1)


def masked_rows(rows, fp8):
    """DeepEP's scales are column-major in this layout."""
    if not fp8:
        return rows, None
    data, scale = quantized(rows)
    return data, scale.mT.contiguous().mT


class Buffer:
    """What DeepEP does where one rank holds every expert."""

    group_size, num_sms, sent_fp8 = 1, 20, None
    _event = SimpleNamespace(current_stream_wait=lambda: None)
    capture = staticmethod(lambda: None)

    def get_dispatch_layout(self, *args, **kwargs):
        return (None,) * 5

    def dispatch(self, x, topk_idx, topk_weights, **kwargs):
        self.sent_fp8 = isinstance(x, tuple)
        return x, topk_idx, topk_weights, [], None, self._event

    def combine(self, x, handle, **kwargs):
        return x, None, self._event

    def low_latency_dispatch(self, x, ids, *args, use_fp8, **kwargs):
        self.sent_fp8 = use_fp8
        senders = [(ids == expert).any(1).nonzero()[:, 0] for expert in range(E)]
        rows = x.new_full((E, ROWS, H), torch.nan)
        for expert, sender in enumerate(senders):
            rows[expert, : len(sender)] = x[sender]
        counts = torch.tensor([len(s) for s in senders], dtype=torch.int32, device=x.device)
        received = masked_rows(rows, True) if use_fp8 else rows
        return received, counts, senders, self._event, lambda: None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, **kwargs):
        total = x.new_zeros((len(topk_idx), H), dtype=torch.float32)
        for expert, sender in enumerate(handle):
            weights = (topk_weights * (topk_idx == expert)).sum(1, keepdim=True)
            total[sender] += weights[sender] * x[expert, : len(sender)]
        return total.to(x.dtype), self._event, lambda: None


@pytest.fixture(autouse=True)
def buffer(monkeypatch):
    buffer = Buffer()
    replaced = {"use_deepep": True, "Buffer": Buffer, "sglang_per_token_group_quant_fp8": quantized}
    for name, value in replaced.items():
        monkeypatch.setattr(deepep, name, value, raising=False)
    # A scheduler would have placed the experts, which 0.5.17 asserts.
    monkeypatch.setattr(ExpertLocationDispatchInfo, "init_new", lambda *_, **__: None)
    for kind in (deepep._DeepEPDispatcherImplNormal, deepep._DeepEPDispatcherImplLowLatency):
        monkeypatch.setattr(kind, "_get_buffer", lambda _: buffer)
    with (
        mock.patch.object(deepep.deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
        torch.compiler.set_stance("force_eager"),
    ):
        yield buffer
    set_is_extend_in_batch(False)


def build(server, scheme="16-bit", family="qwen3_moe", settings=None, **options):
    return server.build(family, SCHEMES[scheme][0], settings=DEEPEP | (settings or {}), **options)


@pytest.mark.parametrize("prefill", [True, False])
@pytest.mark.parametrize(
    ("scheme", "rows", "fp8"),
    [
        ("16-bit", "auto", False),
        ("fp8-block", "auto", True),
        ("fp8-block", "bf16", False),
    ],
)
def test_a_block_applies_its_factor_once(server, buffer, scheme, rows, fp8, prefill):
    (checkpoint, routing), hidden = Checkpoint.deepseek(scheme), tokens(24)
    served = build(server, scheme, "deepseek_v3", {"deepep_dispatcher_output_dtype": rows})
    assert (
        served.outcome
        == f"{WHOLE} (without the shared expert, since its tokens stay on their rank)"
    )
    served.load(checkpoint.with_shared().tensors)
    set_is_extend_in_batch(prefill)
    got = served(hidden, BATCH)
    assert buffer.sent_fp8 is fp8
    checkpoint.assert_result(
        got, hidden, routing, limit=FP8_ACTIVATIONS_LIMIT if fp8 else 2 * LIMIT
    )
    assert served(hidden[:0], BATCH).shape == (0, H)


@pytest.mark.parametrize("prefill", [True, False])
def test_int4_for_fp8_activations_receives_bf16_rows(server, buffer, prefill):
    scheme = int4.compressed(128, activations=int4.FP8_ROWS)
    checkpoint, hidden = Checkpoint.random(scheme), tokens(24)
    served = server.build("qwen3_moe", scheme[0], settings=DEEPEP).load(checkpoint.tensors)
    set_is_extend_in_batch(prefill)
    checkpoint.assert_result(served(hidden, BATCH), hidden, limit=FP8_ACTIVATIONS_LIMIT)
    assert served.outcome == f"{WHOLE} [W4A8]" and not buffer.sent_fp8


def second_rank(server, scheme):
    checkpoint = Checkpoint.random(scheme)
    served = build(server, scheme, ranks={"moe_ep_size": 2, "moe_ep_rank": 1})
    experts = checkpoint.experts
    return served.load(checkpoint.tensors).layer, experts.w13[E // 2 :], experts.w2[E // 2 :]


@pytest.mark.parametrize("scheme", ["16-bit", "fp8-block", "compressed-fp8-channel"])
@pytest.mark.parametrize("fp8", [False, True])
def test_normal_rows_have_local_ids(server, scheme, fp8):
    layer, w13, w2 = second_rank(server, scheme)
    rows, scale = quantized(tokens(24)) if fp8 else (tokens(24), None)
    ids, weights = torch.rand(24, E).argsort()[:, :K] - E // 2, torch.rand(24, K)
    ids = ids.clamp_min(-1)
    given = deepep.DeepEPNormalDispatchOutput(rows, scale, ids.to(DEVICE), weights.to(DEVICE), [])
    got = layer.run_moe_core(given)
    assert type(got) is deepep.DeepEPNormalCombineInput
    assert got.topk_ids is given.topk_ids
    assert got.topk_weights is given.topk_weights
    assert got.hidden_states.dtype == torch.bfloat16
    x = dequantized(rows, scale) if fp8 else rows.cpu().double()
    want, _ = exact_experts(x, w13, w2, weights.double(), ids)
    assert_near(got.hidden_states.cpu(), want, FP8_ACTIVATIONS_LIMIT if "fp8" in scheme else LIMIT)


@pytest.mark.parametrize("scheme", ["16-bit", "fp8-block", "compressed-fp8-channel"])
@pytest.mark.parametrize("fp8", [False, True])
def test_low_latency_rows_are_not_weighted(server, scheme, fp8):
    layer, w13, w2 = second_rank(server, scheme)
    counts = torch.tensor([5, 0, ROWS, 1], dtype=torch.int32)
    valid = torch.arange(ROWS) < counts[:, None]
    rows = tokens(len(counts) * ROWS).view(-1, ROWS, H)
    rows[~valid.to(DEVICE)] = torch.nan
    rows, scale = masked_rows(rows, fp8)
    ids, weights = torch.zeros(3, K, dtype=torch.int64), torch.rand(3, K)  # for the combine alone
    got = layer.run_moe_core(
        deepep.DeepEPLLDispatchOutput(rows, scale, ids, weights, counts.to(DEVICE), 10)
    )
    assert type(got) is deepep.DeepEPLLCombineInput
    assert got.topk_ids is ids
    assert got.topk_weights is weights
    x = (dequantized(rows, scale) if fp8 else rows.cpu().double())[valid]
    want, _ = exact_experts(x, w13, w2, torch.ones(len(x), 1), valid.nonzero()[:, :1])
    limit = FP8_ACTIVATIONS_LIMIT if "fp8" in scheme else LIMIT
    assert_near(got.hidden_states.cpu()[valid], want, limit)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"settings": {"deepep_dispatcher_output_dtype": "nvfp4"}}, "DeepEP sends nvfp4 rows"),
        ({"settings": {"elastic_ep_backend": "mooncake"}}, "ranks may join and leave"),
        ({"settings": {"enable_two_batch_overlap": True}}, "batches overlap"),
        ({"dtype": torch.float16}, "DeepEP combines only BF16"),
        ({"family": "gpt_oss"}, "the block GptOssSparseMoeBlock is not one that we have checked"),
    ],
)
def test_what_stays(server, options, reason):
    served = build(server, **options)
    assert served.outcome == f"nothing, since {reason}"
    assert "apply" not in vars(served.layer.quant_method)
    assert not served.layer.deprecate_flag
