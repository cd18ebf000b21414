"""What the tile GEMM refuses, and which views and strides it takes."""

import pytest
import torch
from checking import assert_same_bits, misaligned, poisoned, strided
from nvfp4_cases import TileCase

import grouped_moe_gemm as gmg

TENSORS = ["input", "weight", "input_scale", "weight_scale", "alpha", "tile_expert"]
N, K, EXPERT_BYTES, SCALE_BYTES = 72, 128, 72 * 64, 1024


@pytest.fixture
def arguments(device):
    return TileCase.random(16, N, K, 3, 4, device).with_experts([3, 0, 2]).arguments()


def assert_refused(arguments, named):
    out, _ = poisoned((48, N), torch.bfloat16, arguments["alpha"].device)
    arguments = {"out": out} | arguments
    before = arguments["out"].clone()
    with pytest.raises(ValueError, match=rf"^{named}: "):
        gmg.grouped_nvfp4_gemm_bf16(**arguments)
    assert_same_bits(arguments["out"], before)


BAD = [
    *[(name, torch.Tensor.double) for name in TENSORS],
    ("tile_expert", torch.Tensor.long),
    ("input", lambda t: t[None]),
    ("input", lambda t: t[0, 0]),
    ("input", lambda t: t[:40]),
    ("input", lambda t: t[:, :48]),
    ("weight", lambda t: t[0]),
    ("weight", lambda t: t[:, :68]),
    ("weight", lambda t: t[..., :32]),
    ("input_scale", lambda t: t[:-1]),
    ("weight_scale", lambda t: t[:, :-1]),
    ("weight_scale", lambda t: t[:3]),
    ("weight_scale", lambda t: t.flatten()[:-1]),
    ("weight_scale", lambda t: t[None]),
    ("alpha", lambda t: t[:3]),
    ("tile_expert", lambda t: t[:2]),
    ("alpha", lambda t: None),
    *[("tile_rows", lambda _, rows=rows: rows) for rows in (0, -16, 32)],
    ("input_scale_stride", lambda _: -1),
    *[("weight_stride", lambda _, s=s: s) for s in (-16, 16, EXPERT_BYTES + 16, 2**62)],
    *[("weight_scale_stride", lambda _, s=s: s) for s in (-16, 0, SCALE_BYTES + 16, 2**62)],
]


@pytest.mark.parametrize(("name", "spoil"), BAD, ids=[name for name, _ in BAD])
def test_a_bad_argument_is_named_and_out_is_untouched(device, arguments, name, spoil):
    out, _ = poisoned((48, N), torch.bfloat16, device)
    with pytest.raises(ValueError, match=rf"^{name}: "):
        gmg.grouped_nvfp4_gemm_bf16(**arguments | {name: spoil(arguments.get(name))}, out=out)
    assert out.isnan().all()


def test_a_wrong_rank_is_named_without_out_too(arguments):
    for name in ("input", "weight"):
        with pytest.raises(ValueError, match=rf"^{name}: shape"):
            gmg.grouped_nvfp4_gemm_bf16(**arguments | {name: arguments[name].flatten()[0]})


def test_a_bad_out_is_refused(device, arguments):
    good = torch.ones(48, N, dtype=torch.bfloat16, device=device)
    for out in (good.half(), good[:32], good[:, :64], good.flatten(), good[:1].expand(48, N)):
        assert_refused(arguments | {"out": out}, "out")


@pytest.mark.parametrize("name", ["input", "input_scale"])
def test_an_out_that_overlaps_an_input_is_refused(device, arguments, name):
    out = torch.zeros(48, N, dtype=torch.bfloat16, device=device)
    inside = out.view(torch.uint8).flatten()[-arguments[name].numel() :].view_as(arguments[name])
    assert_refused(arguments | {name: inside, "out": out}, "out")


@pytest.mark.parametrize("name", TENSORS[1:])
def test_a_tensor_on_another_device_is_named(device, arguments, name):
    out, _ = poisoned((48, N), torch.bfloat16, device)
    for other in {"meta", "cpu"} - {device}:
        with pytest.raises(ValueError, match=rf"^{name}: must be on the device of input"):
            gmg.grouped_nvfp4_gemm_bf16(**arguments | {name: arguments[name].to(other)}, out=out)
    assert out.isnan().all()


@pytest.mark.parametrize("view", [misaligned, strided, lambda t: strided(t, 0)])
@pytest.mark.parametrize("name", TENSORS)
def test_any_view_gives_the_result_of_its_contiguous_copy(arguments, name, view):
    want = gmg.grouped_nvfp4_gemm_bf16(**arguments)
    arguments[name] = view(arguments[name])
    assert_same_bits(gmg.grouped_nvfp4_gemm_bf16(**arguments), want)
    strides = {"weight_stride": EXPERT_BYTES, "weight_scale_stride": SCALE_BYTES}
    assert_same_bits(gmg.grouped_nvfp4_gemm_bf16(**arguments, **strides), want)


@pytest.mark.parametrize("view", [misaligned, strided])
def test_any_view_serves_as_out_and_keeps_skipped_rows(arguments, view):
    arguments["tile_expert"][1] = -1
    want = gmg.grouped_nvfp4_gemm_bf16(**arguments)
    want[16:32] = 7
    out = view(torch.full_like(want, 7))
    assert_same_bits(gmg.grouped_nvfp4_gemm_bf16(**arguments, out=out), want)


def test_expanded_weights_serve_every_expert(arguments):
    shared = {name: arguments[name][:1].expand_as(arguments[name]) for name in TENSORS[1:4:2]}
    want = gmg.grouped_nvfp4_gemm_bf16(**arguments | {n: t.contiguous() for n, t in shared.items()})
    assert_same_bits(gmg.grouped_nvfp4_gemm_bf16(**arguments | shared), want)


@pytest.mark.parametrize("gap", [0, 4, 48])
def test_experts_may_lie_apart(arguments, gap):
    want = gmg.grouped_nvfp4_gemm_bf16(**arguments)
    weight, scale = (
        torch.nn.functional.pad(arguments[name].flatten(1), (0, gap), value=0xFF)
        for name in ("weight", "weight_scale")
    )
    arguments["weight"] = weight[:, :EXPERT_BYTES].view(4, N, K // 2)
    flat = scale.flatten()[: scale.numel() - gap]
    for more in (
        {"weight_scale": scale},
        {"weight_scale": scale[:, :SCALE_BYTES], "weight_stride": EXPERT_BYTES + gap},
        {"weight_scale": flat, "weight_scale_stride": SCALE_BYTES + gap, "input_scale_stride": 99},
    ):
        assert_same_bits(gmg.grouped_nvfp4_gemm_bf16(**arguments | more), want)


def test_torchs_own_fp4_and_fp8_dtypes_are_taken(arguments):
    want = gmg.grouped_nvfp4_gemm_bf16(**arguments)
    for name in TENSORS[:4]:
        dtype = torch.float8_e4m3fn if "scale" in name else torch.float4_e2m1fn_x2
        arguments[name] = arguments[name].view(dtype)
    assert_same_bits(gmg.grouped_nvfp4_gemm_bf16(**arguments), want)
    arguments["input"] = strided(arguments["input"])
    assert_same_bits(gmg.grouped_nvfp4_gemm_bf16(**arguments), want)


def test_the_raw_op_returns_nothing_and_refuses_what_the_wrapper_copies(arguments):
    want = gmg.grouped_nvfp4_gemm_bf16(**arguments)
    out = torch.empty_like(want)
    rest = (*list(arguments.values())[1:], 0, None, None, out)
    assert gmg.ops.grouped_nvfp4_gemm_bf16_out(arguments["input"], *rest) is None
    assert_same_bits(out, want)
    with pytest.raises(ValueError, match=r"^input: unsupported layout"):
        gmg.ops.grouped_nvfp4_gemm_bf16_out(misaligned(arguments["input"]), *rest)
