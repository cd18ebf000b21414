"""GMG_CHECK=1 raises on the device values that calls otherwise tolerate."""

import re

import pytest
import torch
from call_cases import arguments, assert_same_results, call, every_call, raw_arguments, raw_op
from checking import assert_same_bits, captured, misaligned, strided
from test_grouped_faults import offsets, scaled
from test_known_faults import assert_rows_are, ones, stairs
from weight_cases import E4M3

import grouped_moe_gemm as gmg
from grouped_moe_gemm._diagnostics import check_mode, value_checks
from grouped_moe_gemm._diagnostics.check_mode import checked_values
from grouped_moe_gemm.distributed._exchange import local_map


@pytest.fixture(autouse=True)
def checked():
    with checked_values():
        yield


def refused(name, found):
    return pytest.raises(ValueError, match=rf"^{name}: .*; got {re.escape(found)} \(found by GMG_")


@pytest.mark.parametrize(("value", "on"), [("1", True), ("0", False), ("", False)])
def test_the_variable_decides_and_off_leaves_no_kernel_in_the_way(value, on, monkeypatch):
    monkeypatch.setenv("GMG_CHECK", value)
    with checked_values(not on):
        check_mode.follow_environment()
        for name in value_checks.CHECKS:
            assert getattr(gmg.ops, name).has_kernel_for_dispatch_key("BackendSelect") == on


def test_every_raw_op_is_checked_but_for_the_quantisers_and_backward():
    rest = {name for name in vars(gmg.ops) if name.endswith("_out")} - set(value_checks.CHECKS)
    assert all(re.search("^_?quantize|^_round|backward", name) for name in rest)


@every_call
@pytest.mark.parametrize("tokens", [0, 5])
def test_sound_calls_keep_their_bits_in_any_layout(function, tokens, device):
    given = arguments(function, device, tokens, "nvfp4")
    if tokens == 0 and "expert_counts" in given:
        given["expert_counts"].zero_()
    with checked_values(False):
        want = call(function, given)
    assert_same_results(call(function, given), want)
    views = {name: strided(value) for name, value in given.items() if torch.is_tensor(value)}
    assert_same_results(call(function, given, **views), want)


@every_call
def test_a_nan_is_named_raw_wrapped_or_in_training_and_nothing_is_written(function, device):
    given = arguments(function, device)
    name, out = next(iter(given)), call(function, given)
    raw = raw_arguments(function, given, out)
    first = (out[0] if isinstance(out, tuple) else out).fill_(7)
    place = [3, 2, 3][-given[name].dim() :]
    given[name].view(torch.uint8).unflatten(-1, (-1, given[name].itemsize))[tuple(place)] = 0xFF
    with refused(name, f"nan at {place}"):
        raw_op(function)(*raw)
    with refused(name, f"nan at {place}"), torch.inference_mode():
        call(function, given, out=out)
    with refused(name, f"nan at {place}"):
        call(function, given, **{name: given[name].clone().requires_grad_()})
    assert (first == 7).all()


@every_call
def test_a_bad_argument_gets_its_usual_error_and_meta_tensors_pass(function, device):
    given = arguments(function, device)
    name = next(iter(given))
    for bad in (given[name].double().fill_(torch.nan), given[name][0, 0], None):
        with checked_values(False), pytest.raises(ValueError) as usual:
            call(function, given, **{name: bad})
        with pytest.raises(ValueError, match=re.escape(str(usual.value))):
            call(function, given, **{name: bad})
    assert gmg.dsv3_router_gemm(ones(3, 8, device="meta"), ones(2, 8, device="meta")).is_meta


@pytest.mark.parametrize(
    ("ends", "found"),
    [([32, 16, 48], "16 at [1]"), ([-5, 16, 16], "-5 at [0]"), ([0, 16, 49], "49 at [2]")],
)
def test_offsets_must_rise_within_the_split_dimension(ends, found, device):
    offs, a, b = offsets(ends, device), ones(48, 64, device=device), stairs(3, device)
    for function, *operands in [
        (gmg.grouped_mm, a, b),
        (gmg.grouped_mm, b, a.T),
        (gmg.grouped_mm, a.T, a),
        (scaled, a, b),
    ]:
        with refused("offs", found):
            function(*operands, offs)
        assert function(*operands, offsets([0, 48, 48], device)).any()


def test_a_compiled_call_checks_on_every_run(device):
    graph = torch.compile(gmg.grouped_mm, fullgraph=True, dynamic=True, backend="aot_eager")
    a, b = misaligned(ones(3, 64, device=device)), stairs(2, device)
    assert_rows_are(graph(a, b, offsets([1, 3], device)), [64, 128, 128])
    with refused("offs", "4 at [1]"):
        graph(a, b, offsets([1, 4], device))
    torch.compiler.reset()


@pytest.mark.parametrize("function", [gmg.grouped_mm, scaled])
def test_rows_past_the_last_group_may_hold_nan(function, device):
    a, b = ones(3, 64, device=device), stairs(2, device)
    a[2, 5] = torch.nan
    assert_rows_are(function(a, b, offsets([1, 2], device)), [64, 128, 0])
    with refused("a", "nan at [2, 5]"):
        function(a, b, offsets([1, 3], device))


def test_gradients_may_overflow_as_loss_scaling_needs(device):
    a = ones(3, 64, device=device).requires_grad_()
    result = gmg.grouped_mm(a, stairs(2, device), offsets([1, 3], device))
    result.backward(torch.full_like(result, torch.inf))
    assert not a.grad.isfinite().any()


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_counts_must_fit_the_rows_and_padding_may_hold_nan(padded, quantize, device):
    weight = gmg.Fp8Weight.from_checkpoint(stairs(2, device).to(E4M3), torch.ones(2, device=device))
    x = ones(2, 3, 64, device=device) if padded else ones(5, 64, device=device)
    x.view(-1, 64)[-1, 9] = torch.nan

    def run(*counts):
        counts = torch.tensor(counts, device=device)
        return gmg.moe_group_gemm(x, weight, counts, quantize_activations=quantize)

    assert_rows_are(run(2, 2).view(-1, 64)[-3:], [128, 128, 0])
    with refused("expert_counts", "-1 at [0]"):
        run(-1, 2)
    with refused("expert_counts", "4 at [1]"):
        run(2, 4)
    with refused("input", "nan at [1, 2, 9]" if padded else "nan at [4, 9]"):
        run(2, 3)


@pytest.mark.parametrize("mapped", [False, True])
def test_ids_may_mark_empty_slots_but_not_stray(mapped, device):
    given = arguments("fused_experts", device)
    # As the second of two ranks has it: entries from -4 to 3.
    group = type("Group", (), {"rank": 1, "size": 2})
    given["expert_map"] = local_map(None, 8, group, device) if mapped else None
    ids, experts = given["topk_ids"], 8 if mapped else 4
    ids[0, 0], ids[0, 1], ids[1, 0], ids[1, 1] = -1, experts, 0 if mapped else -1, -1
    given["hidden"][:2], given["topk_weights"][:2] = torch.nan, torch.nan
    assert not call("fused_experts", given)[:2].any()
    for stray in (-2, experts + 1, 2**30):
        ids[3, 1] = stray
        with refused("topk_ids", f"{stray} at [3, 1]"):
            call("fused_experts", given)
    ids[3, 1], given["topk_weights"][3, 1] = experts - 1, torch.inf
    with refused("topk_weights", "inf at [3, 1]"):
        call("fused_experts", given)


@pytest.mark.parametrize("function", ["masked_experts", "masked_experts+fp8"])
def test_a_masked_layouts_counts_must_fit_and_its_other_rows_may_hold_nan(function, device):
    given = arguments(function, device)
    name, want = "hidden_scale" if "fp8" in function else "hidden", call(function, given)
    given[name][2, 2:, 0] = torch.nan
    assert_same_bits(call(function, given), want)
    for count, name_and_place in [
        (3, (name, "nan at [2, 2, 0]")),
        (6, ("expert_counts", "6 at [2]")),
        (-1, ("expert_counts", "-1 at [2]")),
    ]:
        given["expert_counts"][2] = count
        with refused(*name_and_place):
            call(function, given)


@pytest.mark.parametrize(
    ("function", "name"),
    [("fused_experts+shared", "hidden"), ("fused_experts+fp8", "hidden_scale")],
)
def test_a_token_without_slots_counts_only_beside_a_shared_expert(function, name, device):
    given = arguments(function, device)
    given["topk_ids"][1], given[name][1, 0] = -1, torch.nan
    if "fp8" in function:
        assert not call(function, given)[1].any()
        given["topk_ids"][1, 0] = 0
    with refused(name, "nan at [1, 0]"):
        call(function, given)


@pytest.mark.parametrize("function", ["fused_experts+shared", "fused_moe+shared"])
def test_a_shared_experts_gate_must_be_finite(function, device):
    given = arguments(function, device)
    given["shared_gate"][7] = torch.inf
    with refused("shared_gate", "inf at [7]"):
        call(function, given)


def test_what_would_make_a_logit_nan_is_named_and_minus_infinity_passes(device):
    logits = torch.tensor([[-torch.inf, 1, 0]], device=device)
    assert gmg.select_experts(logits, gmg.Routing(2))[1].tolist() == [[1, 2]]
    given = arguments("route", device)
    given["routing"].logit_bias[1] = torch.nan
    with refused("logit_bias", "nan at [1]"):
        call("route", given)
    given["router_weight"][3, 0] = torch.inf
    with refused("router_weight", "inf at [3, 0]"):
        call("route", given)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("moe_group_gemm", "weight"),
        ("fused_experts", "w13"),
        ("fused_moe", "w2"),
        ("masked_experts", "w2"),
        ("fused_experts+shared", "shared_w2"),
        ("fused_moe+shared", "shared_w13"),
    ],
)
def test_a_weights_scale_byte_that_went_bad_after_loading_is_named(function, name, device):
    given = arguments(function, device, format="nvfp4")
    given[name].raw_arguments[1].view(torch.uint8)[-1, 5, 1] = 0x80
    last = given[name].shape[0] - 1
    with refused(f"{name}_scale", f"0x80 at [expert, row, block] = [{last}, 5, 1]"):
        call(function, given)


@pytest.mark.parametrize("flat", [False, True])
def test_the_tile_gemm_checks_experts_and_scales_but_no_padding(flat, device):
    codes = torch.full((2, 32, 32), 0x22, dtype=torch.uint8, device=device)
    x_scale, w_scale = codes.new_full((32, 4), 0x38), codes.new_full((2, 32, 4), 0x38)

    def run(*ids):
        scales = [gmg.swizzle_scales(linear) for linear in (x_scale, w_scale)]
        scales = [scale.masked_fill(scale == 0, 0xFF) for scale in scales]
        return gmg.grouped_nvfp4_gemm_bf16(
            codes[0], codes, scales[0], scales[1].flatten() if flat else scales[1],
            torch.ones(2, device=device), offsets(ids, device), tile_rows=16,
        )  # fmt: skip

    x_scale[20, 3] = 0x7F
    assert_rows_are(run(1, -1), [64] * 16 + [0] * 16)
    for stray in (-2, 2):
        with refused("tile_expert", f"{stray} at [1]"):
            run(0, stray)
    with refused("input_scale", "0x7F at [row, block] = [20, 3]"):
        run(1, 0)
    w_scale[1, 31, 2] = 0xB8
    with refused("weight_scale", "0xB8 at [expert, row, block] = [1, 31, 2]"):
        run(1, -1)


@pytest.mark.gpu
def test_a_captured_call_goes_unchecked_with_a_warning():
    given = arguments("fused_experts", "cuda")
    given["topk_ids"][0, 0] = 99
    with pytest.warns(RuntimeWarning, match="GMG_CHECK"):
        graph, result = captured(lambda: call("fused_experts", given))
    graph.replay()
    with checked_values(False):
        assert_same_bits(result, call("fused_experts", given))
