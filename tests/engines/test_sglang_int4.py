"""INT4 through each of SGLang's methods, and FP8 activations for 4-bit weights."""

import checkpoint_cases as files
import int4_schemes as int4
import pytest
import torch
from expert_cases import FP8_ACTIVATIONS_LIMIT, I
from sglang_models import (  # noqa: F401
    OLD,
    WHOLE,
    WITH_SHARED,
    Checkpoint,
    build_scheme,
    server_fixture,
    tokens,
)

WNA16 = {"method": "moe_wna16"}
# The scheme, the method or scheme that SGLang chooses, and the options of the build.
CASES = {
    "rows": (int4.compressed(None), "CompressedTensorsWNA16MoE", {}),
    "static-order": (int4.compressed(128, actorder="static"), "CompressedTensorsWNA16MoE", {}),
    "triton": (int4.compressed(), "CompressedTensorsWNA16TritonMoE", {"default_backend": "triton"}),
    "gptq-v2": (int4.gptq(32, format="gptq_v2"), "GPTQMarlinMoEScheme", {}),
    "gptq-rows": (int4.gptq(-1, desc_act=True), "GPTQMarlinMoEScheme", {}),
    "awq": (int4.awq(128), "AWQMoEScheme", {}),
    "wna16-gptq": (int4.gptq(), "MoeWNA16Method", WNA16),
    "wna16-gptq-zero-points": (int4.gptq(64, False), "MoeWNA16Method", WNA16),
    "wna16-gptq-v2-zero-points": (int4.gptq(64, False, "gptq_v2"), "MoeWNA16Method", WNA16),
    "wna16-awq": (int4.awq(128), "MoeWNA16Method", WNA16),
}
every_case = pytest.mark.parametrize(("scheme", "method", "options"), CASES.values(), ids=CASES)


@every_case
def test_each_method_takes_updates_in_any_order(server, scheme, method, options):
    served = build_scheme(server, scheme, **options).load(Checkpoint.random(scheme).tensors)
    layer, later, hidden = served.layer, Checkpoint.random(scheme), tokens(24)
    assert served.outcome == WHOLE
    assert type(getattr(layer, "scheme", None) or layer.quant_method).__name__ == method
    before = [parameter.data_ptr() for parameter in layer.parameters()]
    if hasattr(layer.quant_method, "restore_weights_before_loading"):
        layer.quant_method.restore_weights_before_loading(layer)
    served.update(dict(reversed(later.tensors.items())))
    assert [parameter.data_ptr() for parameter in layer.parameters()] == before
    later.assert_result(served(hidden), hidden)


@every_case
@pytest.mark.parametrize("kind", ["tp", "ep"])
def test_two_ranks_add_up(server, scheme, method, options, kind):
    checkpoint, hidden, total = Checkpoint.random(scheme), tokens(24), 0
    for rank in range(2):
        ranks = {f"moe_{kind}_size": 2, f"moe_{kind}_rank": rank}
        served = build_scheme(server, scheme, ranks=ranks, **options).load(checkpoint.tensors)
        total += served.given_logits(hidden, checkpoint.logits(hidden)).float()
    checkpoint.assert_result(total, hidden)


@pytest.mark.parametrize("shared", ["16-bit", "int4-compressed"])
def test_deepseeks_shared_expert_and_factor(server, shared):
    (checkpoint, routing), hidden = Checkpoint.deepseek("int4-compressed"), tokens(24)
    checkpoint.tensors = {k: v for k, v in checkpoint.tensors.items() if "shared" not in k}
    served = server.build("deepseek_v3", int4.compressed()[0], plain_shared=shared == "16-bit")
    assert served.outcome == WITH_SHARED
    served.load(checkpoint.with_shared(shared).tensors)
    checkpoint.assert_result(served(hidden), hidden, routing)
    held = sum(parameter.nbytes for parameter in served.block.shared_experts.parameters())
    assert held <= sum(tensor.nbytes for tensor in checkpoint.shared.tensors.values())


@pytest.mark.parametrize(
    ("scheme", "width", "reason"),
    [
        (int4.compressed(128, num_bits=8), I, "the weights are integers of 8 bits"),
        (int4.compressed(256), I, "INT4 has groups of 256"),
        (int4.awq(128), 192, "this rank's size 192 splits INT4's groups of 128"),
        (int4.gptq(desc_act=True), I, "desc_act permutes"),
        (int4.compressed(symmetric=False), I, "SGLang reads zero points in a layout of its own"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_stays(server, scheme, width, reason):
    served = build_scheme(server, scheme, moe_intermediate_size=width)
    assert served.outcome.startswith(f"nothing, since {reason}")
    assert all(parameter.dim() for parameter in served.layer.parameters())


def test_a_checkpoint_that_asks_for_fp8_activations(server, monkeypatch):
    scheme = int4.compressed(128, activations=int4.FP8_ROWS)
    checkpoint, hidden = Checkpoint.random(scheme), tokens(600)
    served = build_scheme(server, scheme).load(checkpoint.tensors)
    assert served.outcome == f"{WHOLE} [W4A8]"
    checkpoint.assert_result(rounded := served(hidden), hidden, limit=FP8_ACTIVATIONS_LIMIT)
    monkeypatch.setenv("GMG_SERVE_W4A8", "0")
    served = build_scheme(server, scheme).load(checkpoint.tensors)
    assert served.outcome == WHOLE
    checkpoint.assert_result(exact := served(hidden), hidden)
    assert not torch.equal(rounded, exact)


@pytest.mark.parametrize("switch", ["ours", "sglang's"])
def test_a_user_who_asks_for_them_in_gpt_oss(server, switch, monkeypatch):
    settings = {"flashinfer_mxfp4_moe_precision": "bf16" if switch == "ours" else "fp8"}
    if switch == "ours":
        monkeypatch.setenv("GMG_SERVE_W4A8", "1")
    elif OLD:
        pytest.skip("0.5.17 has no such choice")
    checkpoint, hidden = Checkpoint.gpt_oss(True), tokens(300)
    served = server.build("gpt_oss", files.MXFP4, settings=settings).load(checkpoint.tensors)
    assert served.outcome == f"{WHOLE} [W4A8]"
    checkpoint.assert_result(served(hidden), hidden, limit=FP8_ACTIVATIONS_LIMIT)
