"""The quantised weights' classes, their quantisers and `concat_gate_up`."""

import copy
import io
import pickle

import pytest
import torch
from checking import assert_rows_close, assert_same_bits, misaligned, relative_error, strided
from layer_cases import Layer
from weight_cases import (
    E4M3,
    FORMATS,
    WeightCase,
    check_group_gemm,
    every_format,
    k_step,
    random_weight,
)

import grouped_moe_gemm as gmg
from grouped_moe_gemm import Fp8Weight, Int4Weight, Mxfp4Weight, Nvfp4Weight

quantised_formats = pytest.mark.parametrize("format", FORMATS[2:])


def quantize(format, values):
    if format.startswith("fp8"):
        return Fp8Weight.quantize(values, granularity=format[4:] or "block")
    if format == "int4":
        return Int4Weight.quantize(values, 32)
    return {"nvfp4": Nvfp4Weight, "mxfp4": Mxfp4Weight}[format].quantize(values)


@quantised_formats
def test_dequantize_follows_the_formats_definition(format, device):
    weight = random_weight(format, 3, 131, 160, device)
    assert weight.given.shape == (3, 131, 160) and weight.given.device.type == device
    assert_rows_close(weight.given.dequantize(torch.float32), weight.exact(), 1e-7)
    assert weight.given.dequantize().dtype == torch.bfloat16


@quantised_formats
def test_quantising_loses_only_the_formats_precision(format, device):
    values = torch.randn(3, 131, 160) * torch.tensor([1e-4, 1, 300])[:, None, None]
    got = quantize(format, values.to(device)).dequantize(torch.float32)
    limit = {"nvfp4": 0.1, "mxfp4": 0.125, "int4": 0.1}.get(format, 0.03)
    assert_rows_close(got.flatten(1), values.flatten(1), limit)
    assert_same_bits(got, quantize(format, values).dequantize(torch.float32))


@quantised_formats
@pytest.mark.parametrize("shape", [(2, 5, 32), (0, 5, 32), (2, 0, 32), (2, 5, 0)], ids=str)
def test_zeros_and_empty_weights_quantise_to_themselves(format, shape, device):
    zeros = torch.zeros(shape, device=device)
    assert torch.equal(quantize(format, zeros).dequantize(torch.float32), zeros)


@quantised_formats
def test_a_parameter_can_be_quantised_and_stays_unchanged(format):
    values = torch.nn.Parameter(torch.randn(2, 64, 32).bfloat16().mT.contiguous().mT)
    before = values.detach().clone()
    weight = quantize(format, values)
    assert not any(part.requires_grad for part in weight.raw_arguments if part is not None)
    assert relative_error(weight.dequantize(), before) < 0.13 and torch.equal(values, before)


def test_an_fp8_scale_is_amax_over_448():
    values = torch.randn(2, 130, 200)
    assert torch.equal(
        Fp8Weight.quantize(values).raw_arguments[1][:, 0, 1, 1],
        values[:, 128:, 128:].abs().amax((1, 2)) / 448,
    )


def test_mxfp4s_scale_never_lets_a_value_saturate():
    values = torch.zeros(1, 3, 32)
    values[0, :, 0] = torch.tensor([6, 6.01, 3])
    assert Mxfp4Weight.quantize(values).raw_arguments[1].flatten().tolist() == [127, 128, 126]


@pytest.mark.parametrize(
    ("shape", "granularity"),
    [((2,), "tensor"), ((2, 130), "channel"), ((2, 130, 1), "channel"), ((2, 2, 1), "block")],
)
def test_fp8s_granularity_is_read_from_the_scales_shape(shape, granularity):
    scale = torch.full(shape, 0.5, dtype=torch.bfloat16)
    weight = Fp8Weight.from_checkpoint(torch.ones(2, 130, 64).to(E4M3), scale)
    assert weight.granularity == granularity and (weight.dequantize() == 0.5).all()


def test_checkpoint_tensors_may_be_typed_or_awkward_views_and_plain_ones_are_not_copied(device):
    for format, scale_dtype in [("nvfp4", E4M3), ("mxfp4", torch.float8_e8m0fnu)]:
        weight = random_weight(format, 2, 5, 96, device).given
        data, scale, overall = weight.raw_arguments
        rest = [] if overall is None else [overall[:, 0]]
        typed = data.view(torch.float4_e2m1fn_x2), scale.view(scale_dtype)
        for view in (strided, misaligned):
            again = type(weight).from_checkpoint(*map(view, [*typed, *rest]))
            assert_same_bits(again.dequantize(), weight.dequantize())
        same = type(weight).from_checkpoint(*typed, *rest).raw_arguments
        assert (same[0].data_ptr(), same[1].data_ptr()) == (data.data_ptr(), scale.data_ptr())


@quantised_formats
def test_moving_or_copying_keeps_the_values_and_the_original(format, device):
    half = random_weight(format, 2, 5, 64, "cpu").given
    weight = gmg.concat_gate_up(half, half)
    torch.save(weight.to(device), file := io.BytesIO())
    file.seek(0)
    unpickled = pickle.loads(pickle.dumps(weight.to(device)))
    for other in (weight.to(device), copy.deepcopy(weight), unpickled, torch.load(file)):
        assert type(other) is type(weight) and other.shape == (2, 10, 64)
        assert_same_bits(other.dequantize(), weight.dequantize())
    assert weight.to("meta").device.type == "meta" and weight.device.type == "cpu"


@every_format
@pytest.mark.parametrize("i", [1, 7, 128, 200])
def test_each_half_of_gate_and_up_keeps_its_own_scales(format, i, device):
    gate, up = (random_weight(format, 3, i, 160, device) for _ in range(2))
    exact = torch.cat([gate.exact(), up.exact()], 1)
    w13 = WeightCase(gmg.concat_gate_up(gate.given, up.given), lambda e, r: exact[e, r], "cpu")
    if not torch.is_tensor(w13.given):
        assert_rows_close(w13.given.dequantize(torch.float32), exact, 1e-7)
    check_group_gemm(w13, [2, 0, 9], device)
    w2 = random_weight("dense" if i % k_step(format) else format, 3, 160, i, device)
    layer = Layer(w13, w2, {}, torch.bfloat16, device)
    for tokens in (1, 12):
        layer.check_experts(*layer.inputs(tokens, 2))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_joined_gate_and_up_may_come_with_a_scale_each(format, device):
    gate, up = (random_weight(format, 3, 24, 64, device) for _ in range(2))
    joined = gmg.concat_gate_up(gate.given, up.given)
    weight = type(joined).from_checkpoint(*(p for p in joined.raw_arguments if p is not None))
    exact = torch.cat([gate.exact(), up.exact()], 1)
    check_group_gemm(WeightCase(weight, lambda e, r: exact[e, r], "cpu"), [2, 0, 9], device)
    x, w2 = (torch.ones(s, device=device).bfloat16() for s in ((1, 64), (3, 64, 24)))
    with pytest.raises(ValueError, match=r"^interleaved: "):
        gmg.fused_experts(x, weight, w2, x[:, :1], x[:, :1].int(), interleaved=True)


def test_two_fp8_scales_for_two_rows_are_by_channel():
    weight = Fp8Weight.from_checkpoint(torch.ones(3, 2, 8).to(E4M3), torch.ones(3, 2))
    assert weight.granularity == "channel"


def under_one_scale(format, byte, scale, device):
    """Ones, except that the last scale is `scale`, over zeros and one `byte`."""
    k, one = (256, 0x38) if format.startswith("fp8") else (128, 0x22)
    data = torch.full((2, 256, k), one, dtype=torch.uint8, device=device)
    shape, covered = {
        "fp8": ((2, 2), data[1, 128:, 128:]),
        "fp8_channel": ((256,), data[1, -1:]),
        "fp8_tensor": ((2,), data[1, 128:]),
        "nvfp4": ((2,), data[1, 128:]),
        "mxfp4": ((256, 8), data[1, -1:, -16:]),
    }[format]
    covered.fill_(0x80)  # negative zero
    covered[-1, -2] = byte
    scales = torch.ones(2, *shape, device=device)
    scales = (127 * scales).byte() if format == "mxfp4" else scales
    scales.view(-1)[-1] = scale
    if format == "nvfp4":
        return Nvfp4Weight.from_checkpoint(data, data.new_full((2, 256, 16), 0x38), scales)
    if format == "mxfp4":
        return Mxfp4Weight.from_checkpoint(data, scales)
    return Fp8Weight.from_checkpoint(data.view(E4M3), scales)


@pytest.mark.parametrize("format", [name for name in FORMATS[2:] if name != "int4"])
def test_a_scale_may_be_extreme_only_where_its_values_survive(format, device):
    tiny, huge = ([0], 254) if format == "mxfp4" else ([0, 1e-45], 3e38)
    for scale in (*tiny, huge):
        values = under_one_scale(format, 0, scale, device).dequantize(torch.float32)
        assert values.unique().tolist() == [0, 1]
    for scale in tiny:
        with pytest.raises(ValueError, match=r"scale: .* into zeros; got .* in expert 1"):
            under_one_scale(format, 0x10, scale, device)
    with pytest.raises(ValueError, match=r"scale: .* into infinity; got .* in expert 1"):
        under_one_scale(format, 0x70, huge, device)
    for scale in (1, 254) if format == "mxfp4" else (1e-39, 3e38):
        value = under_one_scale(format, 0x10, scale, device).dequantize(torch.float32)[1, -1, -3:]
        assert value.isfinite().all() and value.any()


@pytest.mark.parametrize("format", FORMATS[2:5])
@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_a_nan_byte_in_fp8_data_is_refused(format, byte, device):
    assert under_one_scale(format, byte - 1, 1, device).dequantize().abs().max() == 448
    with pytest.raises(ValueError, match=r"^data: .*NaN"):
        under_one_scale(format, byte, 1, device)


@quantised_formats
def test_the_least_bf16_values_can_be_quantised(format):
    values = torch.full((1, 2, 32), 2.0**-133).bfloat16()
    assert (quantize(format, values).dequantize(torch.float32) <= 2.0**-132).all()


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


CODES, ONES = zeros(2, 4, 16), torch.ones(2, 4, 32)
FP8 = Fp8Weight.quantize(ONES)
BAD = [
    ("data", lambda: Fp8Weight.from_checkpoint(ONES, torch.ones(2))),
    ("data", lambda: Fp8Weight.from_checkpoint(ONES[0].to(E4M3), torch.ones(2))),
    ("scale", lambda: Fp8Weight.from_checkpoint(ONES.to(E4M3), torch.ones(3))),
    ("scale", lambda: Fp8Weight.from_checkpoint(ONES.to(E4M3), 1.0)),
    ("scale", lambda: Fp8Weight.from_checkpoint(ONES.to(E4M3), torch.ones(2) / 0)),
    ("scale", lambda: Fp8Weight.from_checkpoint(ONES.to(E4M3), torch.ones(2, device="meta"))),
    ("scale", lambda: Fp8Weight.from_checkpoint(ONES.to(E4M3), torch.ones(2), granularity="block")),
    ("granularity", lambda: Fp8Weight.from_checkpoint(ONES[:, :1].to(E4M3), torch.ones(2, 1, 1))),
    ("granularity", lambda: Fp8Weight.quantize(ONES, "row")),
    ("data", lambda: Nvfp4Weight.from_checkpoint(CODES[..., :4], zeros(2, 4, 1), torch.ones(2))),
    ("scale", lambda: Nvfp4Weight.from_checkpoint(CODES, zeros(2, 4, 1), torch.ones(2))),
    ("scale", lambda: Nvfp4Weight.from_checkpoint(CODES, zeros(2, 4, 2) + 0x7F, torch.ones(2))),
    ("scale", lambda: Nvfp4Weight.from_checkpoint(CODES, zeros(2, 4, 2) + 0x80, torch.ones(2))),
    ("global_scale", lambda: Nvfp4Weight.from_checkpoint(CODES, zeros(2, 4, 2), torch.ones(1))),
    ("global_scale", lambda: Nvfp4Weight.from_checkpoint(CODES, zeros(2, 4, 2), torch.ones(2) / 0)),
    (
        "global_scale",
        lambda: Nvfp4Weight.from_checkpoint(CODES[:, :3], zeros(2, 3, 2), torch.ones(2, 2)),
    ),
    ("scale", lambda: Fp8Weight.from_checkpoint(ONES[:, :3].to(E4M3), torch.ones(2, 2))),
    ("data", lambda: Mxfp4Weight.from_checkpoint(CODES[..., :8], zeros(2, 4, 1))),
    ("scale", lambda: Mxfp4Weight.from_checkpoint(CODES, zeros(2, 4, 1) + 0xFF)),
    ("scale", lambda: Mxfp4Weight.from_checkpoint(CODES, zeros(2, 4, 1, dtype=E4M3))),
    ("weight", lambda: Nvfp4Weight.quantize(ONES[..., :24])),
    ("weight", lambda: Mxfp4Weight.quantize(ONES[..., :16])),
    *[("weight", lambda f=f: quantize(f, ONES[0])) for f in FORMATS[2:]],
    *[("weight", lambda f=f: quantize(f, ONES * torch.nan)) for f in FORMATS[2:]],
    ("dtype", lambda: FP8.dequantize(torch.int8)),
    ("device", lambda: FP8.to(torch.float16)),
    ("gate", lambda: gmg.concat_gate_up(None, ONES)),
    ("gate", lambda: gmg.concat_gate_up(ONES[0], ONES[0])),
    ("gate", lambda: gmg.concat_gate_up(*[gmg.concat_gate_up(FP8, FP8)] * 2)),
    ("up", lambda: gmg.concat_gate_up(ONES, ONES.half())),
    ("up", lambda: gmg.concat_gate_up(ONES, ONES[:, :2])),
    ("up", lambda: gmg.concat_gate_up(FP8, Fp8Weight.quantize(ONES, "tensor"))),
    ("up", lambda: gmg.concat_gate_up(FP8, Mxfp4Weight.quantize(ONES))),
]


@pytest.mark.parametrize(("named", "call"), BAD, ids=[named for named, _ in BAD])
def test_a_bad_argument_is_named(named, call):
    with pytest.raises(ValueError, match=rf"^{named}: "):
        call()
