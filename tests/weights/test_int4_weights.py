"""`Int4Weight`: each writer's layout, the quantiser, extreme scales and bad arguments."""

import copy
import io
import pickle

import pytest
import torch
from checking import assert_same_bits, misaligned, strided
from int4_cases import awq_tensors, gptq_tensors, random_codes, values_of, words
from weight_cases import WeightCase, check_group_gemm, random_int4

import grouped_moe_gemm as gmg
from grouped_moe_gemm import Int4Weight
from grouped_moe_gemm._diagnostics.check_mode import checked_values

every_group = pytest.mark.parametrize("group", [32, 64, 128, 384])
# From the codes, scales and zero points' codes, to a constructor and its tensors.
LAYOUTS = {
    "checkpoint": lambda q, s, z: (Int4Weight.from_checkpoint, words(q), s, (z - 8).to(torch.int8)),
    "gptq": lambda *parts: (Int4Weight.from_gptq, *gptq_tensors(*parts)),
    "gptq_v2": lambda *parts: (
        lambda *given: Int4Weight.from_gptq(*given, checkpoint_format="gptq_v2"),
        *gptq_tensors(*parts, v2=True),
    ),
    "awq": lambda *parts: (Int4Weight.from_awq, *awq_tensors(*parts)),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def exact(weight):
    return weight.dequantize(torch.float32).cpu()


@every_layout
@every_group
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_layout_gives_its_values(layout, group, dtype, device):
    parts = random_codes((3, 24, 384), group, dtype)
    make, *tensors = LAYOUTS[layout](*parts)
    weight = make(*(tensor.to(device) for tensor in tensors))
    assert (weight.shape, weight.group_size, weight.symmetric) == ((3, 24, 384), group, False)
    assert weight.device.type == device and torch.equal(exact(weight), values_of(*parts))


@every_layout
@pytest.mark.parametrize("view", [strided, misaligned, lambda t: t.mT.contiguous().mT])
def test_views_give_the_same_values_and_stay_unchanged(layout, view):
    parts = random_codes((2, 16, 64), 32)
    make, *tensors = LAYOUTS[layout](*parts)
    views = [view(tensor.clone()) for tensor in tensors]
    weight = make(*views)
    assert torch.equal(exact(weight), values_of(*parts)) and all(map(torch.equal, views, tensors))
    assert all(part.is_contiguous() for part in weight.raw_arguments)


@every_layout
@pytest.mark.parametrize("shape", [(0, 8, 32), (2, 0, 32), (2, 8, 0), (1, 8, 8)], ids=str)
def test_empty_and_least_shapes(layout, shape):
    parts = random_codes(shape, shape[2] or 32)
    make, *tensors = LAYOUTS[layout](*parts)
    assert torch.equal(exact(make(*tensors)), values_of(*parts))


@every_layout
def test_meta_tensors_give_a_meta_weight(layout):
    make, *tensors = LAYOUTS[layout](*random_codes((2, 16, 64), 32))
    weight = make(*(tensor.to("meta") for tensor in tensors))
    assert weight.dequantize().is_meta and weight.shape == (2, 16, 64)
    assert Int4Weight.quantize(weight.dequantize(), 32).device.type == "meta"


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2", "awq"])
def test_zero_points_that_are_all_in_the_middle_are_dropped(layout):
    parts = random_codes((2, 16, 64), 32, symmetric=True)
    make, *tensors = LAYOUTS[layout](*parts)
    assert make(*tensors).symmetric and torch.equal(exact(make(*tensors)), values_of(*parts))
    if layout != "awq":
        assert torch.equal(exact(make(*tensors[:2])), values_of(*parts))


@pytest.mark.parametrize(
    ("stored", "zeros"),
    [
        (0xE6543210, [1, 2, 3, 4, 5, 6, 7, 15]),
        (0x777776F7, [8, 0, 8, 8, 8, 8, 8, 8]),
        (0xF7776FEF, [0, 0, 1, 8, 8, 8, 8, 0]),
    ],
)
def test_in_gptqs_first_format_a_zero_point_of_0_borrows_from_the_next(stored, zeros):
    qzeros = torch.tensor([[[stored]]]).int()
    weight = Int4Weight.from_gptq(torch.zeros(1, 1, 8).int(), torch.ones(1, 1, 8), qzeros)
    assert (-exact(weight)[0, :, 0]).tolist() == zeros


def test_a_symmetric_checkpoint_is_not_copied(device):
    codes, scale, _ = random_codes((2, 5, 64), 32)
    given = words(codes).to(device), scale.to(device)
    held = Int4Weight.from_checkpoint(*given).raw_arguments
    assert [part.data_ptr() for part in held[:2]] == [part.data_ptr() for part in given]


@every_group
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_quantising_moves_no_value_by_more_than_half_a_step(group, dtype, device):
    values = torch.randn(2, 9, 384).to(dtype)
    weight = Int4Weight.quantize(values.to(device), group)
    scale = weight.raw_arguments[1].cpu()
    assert (weight.group_size, weight.symmetric, scale.dtype) == (group, True, dtype)
    least = values.float().unflatten(-1, (-1, group)).abs().amax(-1) / 7.5
    torch.testing.assert_close(scale.float(), least, rtol=2**-7, atol=0)
    steps = (exact(weight) - values) / scale.float().repeat_interleave(group, -1)
    assert steps.abs().max() <= 0.5 + 1e-5


def test_the_default_group_is_128_and_none_is_a_row():
    assert Int4Weight.quantize(torch.ones(1, 2, 256)).group_size == 128
    assert Int4Weight.quantize(torch.ones(1, 2, 40), None).group_size == 40


@pytest.mark.parametrize("power", [-120, -30, 30, 110])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_extreme_scales_keep_their_values(power, dtype):
    codes, scale, zeros = random_codes((2, 8, 64), 32, dtype)
    scale[1] *= 2.0**power
    make, *tensors = LAYOUTS["checkpoint"](codes, scale, zeros)
    weight = make(*tensors)
    assert (weight.raw_arguments[2] != 1).tolist() == [[False], [True]]
    assert torch.equal(exact(weight), values_of(codes, scale, zeros))


def test_a_scale_may_be_huge_only_where_its_values_stay_finite():
    codes, scale = torch.full((2, 1, 64), 9), torch.tensor([[[1, 1]], [[1, 3e38]]])
    assert exact(Int4Weight.from_checkpoint(words(codes), scale)).max() == scale.max()
    codes[1, 0, -1] = 10
    with pytest.raises(ValueError, match=r"^scale: .* into infinity; got .* in expert 1"):
        Int4Weight.from_checkpoint(words(codes), scale)


@pytest.mark.parametrize("zero_points", [(True, True), (True, False), (False, True)], ids=str)
def test_gate_and_up_are_joined_with_their_zero_points(zero_points, device):
    gate, up = (random_int4(3, 7, 64, device, zero_points=one) for one in zero_points)
    joined, values = gmg.concat_gate_up(gate.given, up.given), [gate.exact(), up.exact()]
    assert not joined.symmetric and torch.equal(exact(joined).double(), torch.cat(values, 1))
    case = WeightCase(joined, lambda e, r: torch.cat(values, 1)[e, r], "cpu")
    check_group_gemm(case, [2, 0, 9], device)


def test_copies_and_files_keep_the_zero_points():
    weight = random_int4(2, 5, 128, "cpu", 64, torch.float16, zero_points=True).given
    torch.save(weight, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), torch.load(file)):
        assert (other.group_size, other.symmetric) == (64, False)
        assert_same_bits(exact(other), exact(weight))


@pytest.mark.parametrize(
    ("place", "value", "need"),
    [(0, torch.nan, "must be finite"), (1, 9, "a zero point"), (1, 0.5, "a zero point")],
)
def test_gmg_check_names_a_scale_that_went_bad_after_loading(place, value, need, device):
    w13, w2 = (random_int4(2, n, 32, device, zero_points=True).given for n in (64, 32))
    x, ids = torch.ones(1, 32, device=device).bfloat16(), torch.zeros(1, 1, device=device).int()
    with checked_values():
        gmg.fused_experts(x, w13, w2, x[:, :1], ids)
        w2.raw_arguments[1][1, 5, 0, place] = value
        with pytest.raises(ValueError, match=rf"^w2_scale: {need}.* at \[1, 5, 0"):
            gmg.fused_experts(x, w13, w2, x[:, :1], ids)
        with pytest.raises(ValueError, match=rf"^weight_scale: {need}"):
            gmg.moe_group_gemm(x.expand(2, 1, 32), w2, None)


def meta_weight(n, k):
    data = torch.empty(2, n, k // 8, dtype=torch.int32, device="meta")
    return Int4Weight.from_checkpoint(data, torch.empty(2, n, 1, device="meta"))


def test_explain_says_what_is_multiplied_in_fp8():
    w13, w2 = meta_weight(1024, 512), meta_weight(512, 512)
    x, ids = torch.empty(512, 512, device="meta").bfloat16(), torch.empty(512, 1, device="meta")
    for rounds in (False, True):
        given = x, w13, w2, ids, ids.int()
        plan = gmg.explain(gmg.fused_experts, *given, quantize_activations=rounds)
        assert "int4" in str(plan) and ("int4_float8" in str(plan)) == rounds
    plan = gmg.explain(gmg.moe_group_gemm, x.view(2, -1, 512), w2, None, quantize_activations=True)
    assert "int4" in plan.kernel and "each row, and multiplied in 16 bits" in plan.steps[0]


def test_the_limit_on_k_counts_values_and_not_words():
    k = 1_000_000_008
    x = torch.empty(2, 1, k, dtype=torch.bfloat16, device="meta")
    with pytest.raises(ValueError, match=f"at most 1000000000; got {k}"):
        gmg.explain(gmg.moe_group_gemm, x[..., :8], meta_weight(1, k), None)


PARTS = random_codes((2, 16, 64), 32)
_, DATA, SCALE, ZEROS = LAYOUTS["checkpoint"](*PARTS)
QWEIGHT, SCALES, QZEROS, G_IDX = gptq_tensors(*PARTS)
AWQ, ONES = awq_tensors(*PARTS)[0], torch.ones(2, 4, 64)
load, quantize = Int4Weight.from_checkpoint, Int4Weight.quantize
from_gptq, from_awq = Int4Weight.from_gptq, Int4Weight.from_awq
BAD = [
    ("data", lambda: load(DATA.view(torch.uint8), SCALE)),
    ("data", lambda: load(DATA[0], SCALE[0])),
    ("scale", lambda: load(DATA, SCALE.double())),
    ("scale", lambda: load(DATA, SCALE.repeat(1, 1, 2))),
    ("scale", lambda: load(DATA, SCALE[..., 0])),
    ("scale", lambda: load(DATA, SCALE / 0)),
    ("scale", lambda: load(DATA, torch.full(SCALE.shape, 4096.0).half())),
    ("scale", lambda: load(DATA, SCALE.to("meta"))),
    ("zero_point", lambda: load(DATA, SCALE, ZEROS.int())),
    ("zero_point", lambda: load(DATA, SCALE, ZEROS[..., :1])),
    ("zero_point", lambda: load(DATA, SCALE, 0 * ZEROS + 9)),
    ("zero_point", lambda: load(DATA, SCALE, 0 * ZEROS - 128)),
    ("zero_point", lambda: load(DATA, SCALE, ZEROS, in_place=True)),
    ("qweight", lambda: from_gptq(QWEIGHT[0], SCALES)),
    ("scales", lambda: from_gptq(QWEIGHT, SCALE)),
    ("scales", lambda: from_gptq(QWEIGHT, SCALES.repeat(1, 2, 1))),
    ("scales", lambda: from_gptq(QWEIGHT, SCALES / 0)),
    ("qzeros", lambda: from_gptq(QWEIGHT, SCALES, QZEROS[..., :1])),
    ("qzeros", lambda: from_gptq(QWEIGHT, SCALES, QZEROS.long())),
    ("g_idx", lambda: from_gptq(QWEIGHT, SCALES, QZEROS, G_IDX[0])),
    ("g_idx", lambda: from_gptq(QWEIGHT, SCALES, QZEROS, G_IDX.flip(1))),
    ("checkpoint_format", lambda: from_gptq(QWEIGHT, SCALES, checkpoint_format="marlin")),
    ("qweight", lambda: from_awq(AWQ[:, :60], SCALES, QZEROS)),
    ("scales", lambda: from_awq(QWEIGHT, SCALES, QZEROS)),
    ("qzeros", lambda: from_awq(AWQ, SCALES, None)),
    ("group_size", lambda: quantize(ONES, 16)),
    ("weight", lambda: quantize(ONES)),
    ("weight", lambda: quantize(ONES[..., :12], None)),
    ("weight", lambda: quantize(ONES.half() * 4e4, 32)),
    ("up", lambda: gmg.concat_gate_up(quantize(ONES, 32), quantize(ONES, 64))),
    ("up", lambda: gmg.concat_gate_up(quantize(ONES, 32), quantize(ONES.half(), 32))),
]


@pytest.mark.parametrize(("named", "call"), BAD, ids=[named for named, _ in BAD])
def test_a_bad_argument_is_named(named, call):
    with pytest.raises(ValueError, match=rf"^{named}: "):
        call()
