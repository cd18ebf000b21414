"""`fused_experts` on rows that arrive in FP8."""

import pytest
import torch
from block_cases import Block, fp8_rows
from checking import assert_same_bits, strided
from exact_layer import assert_near, exact_experts
from training_cases import in_float64, layer_of, limit_of, named, with_strays
from weight_cases import both_dtypes, every_format

import grouped_moe_gemm as gmg


def check(layer, tokens, by_row):
    hidden, weights, ids = with_strays(layer, tokens, 2)
    data, scale, exact = fp8_rows(hidden, by_row)

    def call(**buffers):
        return layer.experts(data, weights, ids, hidden_scale=scale, **buffers)

    out = layer.guarded(call, hidden, 2)
    want, _ = exact_experts(**in_float64(layer, named(layer, exact, weights, ids)))
    assert_near(out, want, limit_of(layer))
    assert_same_bits(call(out_dtype=layer.dtype), out)


@every_format
@both_dtypes
@pytest.mark.parametrize("by_row", [False, True])
def test_every_format_takes_it(format, dtype, by_row, device):
    layer = layer_of(format, 288, 96, 5, device, dtype)
    for tokens in (0, 1, 4, 20, 400):
        check(layer, tokens, by_row)


@pytest.mark.parametrize("format", ["fp8", "fp8_channel", "fp8_tensor"])
@pytest.mark.parametrize("quantize", [True, None])
@pytest.mark.parametrize("by_row", [False, True])
def test_fp8_weights_multiply_it_as_it_is(format, quantize, by_row, device):
    layer = layer_of(format, 400, 128, 5, device, quantize_activations=quantize)
    for tokens in (1, 20, 400):
        check(layer, tokens, by_row)


@pytest.mark.parametrize(("format", "h"), [("dense", 131), ("fp8", 77), ("nvfp4", 176)])
def test_odd_widths(format, h, device):
    for tokens in (3, 300):
        check(layer_of(format, h, 48, 4, device), tokens, False)


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("width", [128, 256])
def test_a_shared_expert_and_its_gate_read_it_too(quantize, width, device):
    block = Block.random("fp8", 256, 128, 6, device, width=width, quantize_activations=quantize)
    for tokens in (1, 6, 30, 400):
        hidden, weights, ids = block.layer.inputs(tokens, 2)
        data, scale, exact = fp8_rows(hidden)
        got = block.layer.experts(data, weights, ids, hidden_scale=scale, shared=block.shared)
        assert got.dtype == torch.bfloat16
        assert_near(got, block.exact(exact, weights, ids), block.limit)


@pytest.mark.parametrize("quantize", [False, True])
def test_scales_may_have_any_strides(quantize, device):
    layer = layer_of("fp8", 384, 128, 4, device, quantize_activations=quantize)
    hidden, weights, ids = (t.unflatten(0, (4, 100)) for t in layer.inputs(400, 2))
    data, scale, _ = fp8_rows(hidden)
    want = layer.experts(data, weights, ids, hidden_scale=scale)
    by_columns = scale.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    for view in (
        by_columns,
        scale.mT.contiguous().mT,
        *(strided(scale, axis) for axis in range(3)),
    ):
        assert_same_bits(layer.experts(data, weights, ids, hidden_scale=view), want)
    one = scale[:1, :1, :1].expand(4, 100, 1)
    assert_same_bits(
        *(layer.experts(data, weights, ids, hidden_scale=s) for s in (one, one.contiguous()))
    )


@pytest.mark.parametrize("tokens", [2, 200])
def test_fp16_need_not_hold_the_input(tokens, device):
    layer = layer_of("dense", 64, 32, 3, device, torch.float16)
    layer.w13.given.div_(1024), layer.w2.given.div_(64)
    hidden, weights, ids = layer.inputs(tokens, 2)
    data, scale, exact = fp8_rows(hidden.float() * 2**16)
    got = layer.experts(data, weights, ids, hidden_scale=scale, out_dtype=torch.float16)
    assert_near(got, exact_experts(**in_float64(layer, named(layer, exact, weights, ids)))[0], 0.01)


def test_backward_raises(device):
    layer = layer_of("dense", 64, 32, 3, device)
    hidden, weights, ids = layer.inputs(4, 2)
    data, scale, _ = fp8_rows(hidden)
    out = layer.experts(data, weights.requires_grad_(), ids, hidden_scale=scale)
    with pytest.raises(NotImplementedError, match="no gradients"):
        out.sum().backward()


def test_bad_arguments_are_named(device):
    layer = layer_of("dense", 384, 32, 3, device)
    hidden, weights, ids = layer.inputs(4, 2)
    data, scale, _ = fp8_rows(hidden)
    for name, x, options in [
        ("hidden_scale", data, {}),
        ("hidden", hidden, {"hidden_scale": scale}),
        ("hidden_scale", data, {"hidden_scale": 1.0}),
        ("hidden_scale", data, {"hidden_scale": scale[:, :2]}),
        ("hidden_scale", data, {"hidden_scale": scale[:, 0]}),
        ("hidden_scale", data, {"hidden_scale": scale.bfloat16()}),
        ("out_dtype", data, {"hidden_scale": scale, "out_dtype": torch.float32}),
        ("out_dtype", hidden, {"out_dtype": torch.float16}),
        ("w13", data, {"hidden_scale": scale, "out_dtype": torch.float16}),
        ("out", data, {"hidden_scale": scale, "out": hidden.float()}),
        ("out", data, {"hidden_scale": scale, "out": hidden, "out_dtype": torch.float16}),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: "):
            gmg.fused_experts(x, *layer.weights, weights, ids, **options)
