"""`explain` and the cost model's plain choices."""

import dataclasses
from functools import partial

import pytest
import torch
from call_cases import BLOCK_CALLS, arguments, call, keywords, name_of
from checking import assert_same_bits, strided
from grouped_cases import Case, both_functions, every_form
from weight_cases import E4M3, every_format, random_weight

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel

KERNELS = {kernel.name: kernel for kernel in _C.gemm_kernels()}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def llama(rows, dtype=torch.bfloat16):
    return meta(rows, 5120, dtype=dtype), meta(16, 8192, 5120, dtype=dtype).mT


OFFS = meta(16, dtype=torch.int32)


@pytest.mark.hopper
def test_meta_tensors_are_planned_for_an_h100_and_the_text_gives_the_reason():
    plan = gmg.explain(gmg.grouped_mm, *llama(16640), OFFS)
    best, times = plan.candidates[0], [candidate.microseconds for candidate in plan.candidates]
    assert times == sorted(times) and times[0] > 0 and len(times) > 1
    assert plan.kernel == best.kernel and plan.kernel.startswith("gemm_tma")
    assert all(text in str(plan) for text in ("H100", "5120", "least", best.kernel, best.detail))
    assert plan == gmg.explain(gmg.grouped_mm, *llama(16640), offs=OFFS)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.gpu = "another"


def test_few_rows_an_expert_take_a_few_row_kernel():
    weight = random_weight("nvfp4", 16, 1024, 1024, "meta").given
    assert gmg.explain(gmg.moe_group_gemm, meta(8, 1024), weight, OFFS).kernel.startswith("skinny_")


def test_no_work_has_no_kernel():
    plan = gmg.explain(gmg.grouped_mm, *llama(0), OFFS)
    assert plan.kernel is None and "no work" in str(plan)


@pytest.mark.hopper
@pytest.mark.parametrize("fast", [False, True])
def test_sums_are_promoted_unless_fast_accumulation_is_asked_for(fast):
    scales = meta(16640, dtype=torch.float32), meta(16, 8192, dtype=torch.float32)
    plan = gmg.explain(
        gmg.scaled_grouped_mm, *llama(16640, E4M3), *scales, OFFS, use_fast_accum=fast
    )
    assert KERNELS[plan.kernel].promotes != fast


@pytest.mark.hopper
@pytest.mark.parametrize("rows", [24, 64, 128])
def test_block_scales_with_a_short_k_take_the_kernel_that_stores_while_it_multiplies(rows):
    a, b = meta(16 * rows, 256, dtype=E4M3), meta(16, 7168, 256, dtype=E4M3).mT
    scales = meta(16 * rows, 2, dtype=torch.float32), meta(16, 2, 56, dtype=torch.float32)
    assert KERNELS[gmg.explain(gmg.scaled_grouped_mm, a, b, *scales, OFFS).kernel].unswapped


@pytest.mark.hopper
@pytest.mark.parametrize(("stride", "fits"), [((1 << 30) - 1, True), (1 << 30, False)])
def test_the_unswapped_kernel_needs_a_stride_of_block_scales_that_fits_32_bits(stride, fits):
    a, b = meta(2, 256, dtype=E4M3), meta(16, 128, 256, dtype=E4M3).mT
    scale_a = torch.empty_strided((2, 2), (stride, 1), device="meta")
    plan = gmg.explain(gmg.scaled_grouped_mm, a, b, scale_a, scale_a.new_empty(16, 2, 1), OFFS)
    assert any(KERNELS[candidate.kernel].unswapped for candidate in plan.candidates) == fits


@both_functions
@every_form
def test_the_named_kernel_gives_the_calls_bits_and_nothing_is_written(dtype, form, device):
    case = Case.small(form, device, dtype, (300, 0, 141), bias=torch.float32)
    want = case.run()
    out = torch.zeros_like(want)
    plan = case.explain(out=out)
    assert plan == case.explain() and not plan.steps and not out.any() and out._version == 0
    with forced_kernel(plan.kernel):
        assert_same_bits(case.run(), want)


def test_copies_and_casts_are_reported(device):
    case = Case.small("m", device)
    with torch.autocast(device, torch.float16):
        cast = gmg.explain(gmg.grouped_mm, case.a.float().requires_grad_(), case.b, case.offs)
    assert len(cast.steps) == 2 and "autocast converts a" in str(cast)
    assert cast.kernel == Case.small("m", device, torch.float16).explain().kernel
    assert "a is copied" in str(gmg.explain(gmg.grouped_mm, strided(case.a), case.b, case.offs))
    copied, kept = (Case.small("m", device, E4M3, orders=o).explain() for o in ("rr", "rc"))
    assert "b is copied" in str(copied) and copied.candidates == kept.candidates


@every_format
def test_many_rows_an_expert_take_a_many_row_kernel(format):
    weight = random_weight(format, 4, 1024, 1024, "meta").given
    for choice in (None, False):
        given = meta(16384, 1024), weight, OFFS[:4]
        plan = gmg.explain(gmg.moe_group_gemm, *given, quantize_activations=choice)
        in_fp8 = format.startswith("fp8") and choice is None and not _C.portable_forced()
        assert KERNELS[plan.kernel].dtype == ("float8_e4m3fn" if in_fp8 else "bfloat16")
        assert ("quantised to FP8" in str(plan)) == in_fp8


def test_halves_that_the_fp8_kernels_cannot_take_are_reported():
    half = random_weight("fp8", 2, 80, 128, "cpu").given
    given = meta(600, 128), gmg.concat_gate_up(half, half).to("meta"), OFFS[:2]
    assert not gmg.explain(gmg.moe_group_gemm, *given).steps
    assert "rounded" in str(gmg.explain(gmg.moe_group_gemm, *given, quantize_activations=True))


@every_format
@pytest.mark.parametrize("shape", [(9, 256), (900, 256), (4, 200, 256)], ids=str)
def test_meta_tensors_get_the_plan_of_real_ones(format, shape):
    weight = random_weight(format, 4, 128, 256, "cpu").given
    given = torch.empty(shape, dtype=torch.bfloat16), weight, torch.ones(4, dtype=torch.int32)
    plan = gmg.explain(gmg.moe_group_gemm, *given)
    assert plan == gmg.explain(gmg.moe_group_gemm, *(x.to("meta") for x in given))


@every_format
@pytest.mark.parametrize(("tokens", "path"), [(1, "decode"), (4096, "prefill")])
def test_a_layers_plan_names_its_path_and_every_launch(format, tokens, path):
    w13, w2 = (random_weight(format, 8, n, k, "meta").given for n, k in [(512, 1024), (1024, 256)])
    hidden = meta(tokens, 1024)
    whole = gmg.explain(gmg.fused_moe, hidden, meta(8, 1024), w13, w2, gmg.Routing(2))
    slots = meta(tokens, 2, dtype=torch.float32), meta(tokens, 2, dtype=torch.int32)
    experts = gmg.explain(gmg.fused_experts, hidden, w13, w2, *slots, activation="gelu_tanh")
    for plan in (whole, experts):
        assert f"{path} path" in plan.problem and plan.kernel is None and plan.launches
        assert all(str(launch) in str(plan) for launch in plan.launches)
    routers = {kernel.name for kernel in _C.router_kernels()}
    assert not routers & {launch.kernel for launch in experts.launches}
    assert whole.launches[-1].kernel == experts.launches[-1].kernel


def launched(plan):
    return [launch.kernel for launch in plan.launches]


def explained(function, given):
    return gmg.explain(getattr(gmg, name_of(function)), **keywords(given))


@pytest.mark.parametrize("function", BLOCK_CALLS)
def test_a_blocks_plan_writes_nothing_and_is_that_of_meta_tensors(function):
    given = arguments(function, "cpu", format="nvfp4")
    out = torch.zeros_like(call(function, given))
    plan = explained(function, given | {"out": out})
    assert not out.any() and plan == explained(function, arguments(function, "meta", 5, "nvfp4"))
    assert ("shared expert" in plan.problem) == ("shared" in function)
    assert ("Up to 5 rows" in plan.problem) == ("masked" in function)


@pytest.mark.hopper
def test_fp8_input_is_dequantised_unless_the_gemm_takes_it_as_it_is():
    w13, w2 = (random_weight("fp8", 16, n, k, "meta").given for n, k in [(512, 1024), (1024, 256)])
    hidden, scale = meta(16, 128, 1024, dtype=E4M3), meta(16, 128, 8, dtype=torch.float32)
    plan = partial(gmg.explain, gmg.masked_experts, hidden, w13, w2, OFFS, hidden_scale=scale)
    assert [KERNELS[name].dtype for name in launched(plan(quantize_activations=None))] == [
        "float8_e4m3fn"
    ] * 2
    assert launched(plan())[0] == "k_permute" and "FP8 activations" not in plan().problem


@pytest.mark.hopper
def test_batch_invariance_takes_one_path_with_strips_for_a_few_tokens():
    w13, w2 = meta(64, 1024, 2048), meta(64, 2048, 512)
    for tokens in (1, 4096):
        given = meta(tokens, 2048), meta(64, 2048), w13, w2, gmg.Routing(4)
        plan = gmg.explain(gmg.fused_moe, *given, batch_invariant=True)
        assert "prefill path" in plan.problem and ("gemm_strips" in str(plan)) == (tokens == 1)
        assert "gemm_strips" not in str(gmg.explain(gmg.fused_moe, *given))


def test_fp32_operands_have_kernels_of_their_own():
    assert KERNELS[gmg.explain(gmg.grouped_mm, *llama(99, torch.float32), OFFS).kernel].dtype == (
        "float32"
    )
    given = arguments("fused_moe", "meta")
    plan = explained("fused_moe", given | {"router_weight": given["router_weight"].float()})
    assert "fp32" in launched(plan)[0] and not plan.steps


def test_a_layers_casts_copies_and_faults_are_reported():
    x, w13, w2 = torch.randn(3, 64), torch.randn(2, 64, 64), torch.randn(2, 64, 32)
    given = x, x[:2], w13, w2, gmg.Routing(1)
    with torch.autocast("cpu"):
        assert len(gmg.explain(gmg.fused_moe, *given).steps) == 3  # the router keeps its FP32
        shared = gmg.SharedExpert(w13[:1], w2[:1], x[0])
        steps = gmg.explain(gmg.fused_moe, *given, shared=shared).steps
        assert [step.split()[2] for step in steps[3:]] == ["shared_w13", "shared_w2"]
    with pytest.raises(ValueError, match=r"^hidden: dtype"):
        gmg.explain(gmg.fused_moe, *given)
    x, router, w13, w2 = (tensor.bfloat16() for tensor in given[:4])
    plan = gmg.explain(gmg.fused_moe, strided(x), router, w13, w2, gmg.Routing(1))
    assert "hidden is copied" in str(plan)


def test_bad_arguments_and_other_functions_are_refused():
    with pytest.raises(ValueError, match=r"^offs: "):
        gmg.explain(gmg.grouped_mm, *llama(8), OFFS[:3])
    with pytest.raises(ValueError, match=r"^function: "):
        gmg.explain(torch.mm, *llama(8))
