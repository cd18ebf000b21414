"""Faults that users met in other libraries, each with a result that was worked out on paper."""

import pytest
import torch
from checking import assert_rows_close, assert_same_bits, dirty_allocator, misaligned, poisoned
from layer_cases import LIMIT, Layer
from routing_cases import assert_distinct_and_in_range
from test_skinny_kernels import ones as weight_of_ones
from weight_cases import E4M3, both_dtypes

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel


def ones(*shape, device, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device=device)


def stairs(experts, device):
    """Weights 64 x 64 filled with e + 1, so that a row of ones in group e gives 64 (e + 1)."""
    return torch.arange(1, experts + 1, device=device).bfloat16()[:, None, None].repeat(1, 64, 64)


def assert_rows_are(got, values):
    assert torch.equal(got.cpu(), torch.tensor(values).to(got.dtype)[:, None].expand(got.shape))


@pytest.mark.parametrize(
    ("counts", "rows"),
    [
        ([16, 0, 16], [64] * 16 + [192] * 16),
        ([0, 16, 0], [128] * 16),
        ([16, 16], [64] * 16 + [128] * 16 + [0] * 16),
        ([32, -16, 9999], [64] * 32 + [192] * 16),
        ([-5, 16], [128] * 16 + [0] * 32),
    ],
    ids=["empty_group", "empty_ends", "rows_past_the_end", "too_many", "negative"],
)
def test_empty_groups_spare_rows_and_wild_counts_on_dirty_memory(counts, rows, device):
    given = ones(len(rows), 64, device=device), stairs(len(counts), device)
    counts = torch.tensor(counts, device=device)
    dirty_allocator(device)
    assert_rows_are(gmg.moe_group_gemm(*given, counts), rows)
    out, assert_guards_intact = poisoned((len(rows), 64), torch.bfloat16, device)
    assert_rows_are(gmg.moe_group_gemm(*given, counts, out=out), rows)
    assert_guards_intact()


def test_zero_tokens_eager_and_compiled(device):
    layer = Layer.random("dense", 256, 64, 4, device)
    given = layer.hidden(0), layer.router(), *layer.weights, gmg.Routing(2)
    rows = ones(0, 64, device=device), stairs(2, device), torch.zeros(2, device=device).int()
    for function, args, shape in [
        (gmg.fused_moe, given, (0, 256)),
        (gmg.moe_group_gemm, rows, (0, 64)),
    ]:
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        assert function(*args).shape == compiled(*args).shape == shape


@pytest.mark.parametrize("quantize", [False, True])
def test_fp8_groups_need_no_alignment(quantize, device):
    weight = gmg.Fp8Weight.from_checkpoint(stairs(3, device).to(E4M3), torch.ones(3, device=device))
    counts = torch.tensor([1, 7, 13], device=device)
    got = gmg.moe_group_gemm(
        ones(21, 64, device=device), weight, counts, quantize_activations=quantize
    )
    assert_rows_are(got, [64] + [128] * 7 + [192] * 13)


@pytest.mark.parametrize("groups", [33, 1024, 4096])
def test_many_groups_of_one_row(groups, device):
    counts = ones(groups, device=device, dtype=torch.int32)
    got = gmg.moe_group_gemm(ones(groups, 64, device=device), stairs(groups, device), counts)
    assert_rows_are(got, [64 * (e + 1) for e in range(groups)])


@pytest.mark.parametrize("i", [80, 672, 1856])
def test_nvfp4_layers_of_odd_widths(i, device):
    layer = Layer.random("nvfp4", 256, i, 4, device)
    for tokens in (1, 9):
        layer.check_experts(*layer.inputs(tokens, 2))


@pytest.mark.gpu
def test_an_input_past_31_bits_of_elements():
    x, weight = ones(525312, 4096, device="cuda"), ones(2, 8, 4096, device="cuda")
    x[-2] = 2
    counts = torch.tensor([525300, 12], device="cuda")
    assert_rows_are(gmg.moe_group_gemm(x, weight, counts)[-2:], [8192, 4096])
    assert_rows_are(gmg.dsv3_router_gemm(x, weight[0])[-2:], [8192, 4096])
    del x
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_weights_past_32_bits_of_elements():
    weight = torch.zeros(513, 4096, 2048, dtype=torch.bfloat16, device="cuda")
    counts = torch.zeros(513, dtype=torch.int32, device="cuda")
    weight[256::256], counts[256::256] = 1, 1
    x = ones(2, 2048, device="cuda")
    assert_rows_are(gmg.moe_group_gemm(x, weight, counts), [2048, 2048])
    assert_rows_are(gmg.moe_group_gemm(x.repeat(1, 2), weight.mT, counts), [4096, 4096])
    ids, halves = torch.tensor([[256, 512]] * 2, device="cuda"), x[:, :2] / 2
    for t in (1, 2):
        got = gmg.fused_experts(x[:t], weight, weight[:, :2048], halves[:t], ids[:t])
        assert_rows_are(got, [2048**3] * t)
    del weight
    torch.cuda.empty_cache()


def test_ids_out_of_range_are_empty_slots(device):
    layer = Layer.random("dense", 64, 32, 4, device)
    hidden, weights, _ = layer.inputs(2, 2)
    ids = torch.tensor([[0, -1], [4, 2**30]], dtype=torch.int32, device=device)
    dirty_allocator(device)
    got = layer.experts(hidden, weights, ids)
    assert_rows_close(got[:1], layer.exact(hidden[:1], weights[:1, :1], ids[:1, :1]), LIMIT)
    assert (got[1] == 0).all()


def test_nan_logits_still_give_eight_distinct_ids(device):
    logits = torch.randn(2, 256, device=device)
    want = gmg.select_experts(logits, gmg.Routing(8))
    logits[1] = torch.nan
    weights, ids = gmg.select_experts(logits, gmg.Routing(8))
    assert_distinct_and_in_range(ids, 256)
    assert torch.equal(weights[0], want[0][0]) and torch.equal(ids[0], want[1][0])


@pytest.mark.parametrize("tokens", [1, 17])
def test_logits_stay_fp32_so_1_loses_to_1_plus_2_to_the_minus_9(tokens, device):
    hidden, router = ones(tokens, 64, device=device), torch.zeros(2, 64).to(device, torch.bfloat16)
    router[:, 0], router[1, 1] = 1, 2**-9
    assert (gmg.route(hidden, router, gmg.Routing(1))[1] == 1).all()
    w13, w2 = ones(2, 128, 64, device=device), stairs(2, device)
    assert_rows_are(gmg.fused_moe(hidden, router, w13, w2, gmg.Routing(1)), [2 * 64**3] * tokens)


def test_an_input_one_element_off_alignment(device):
    x, counts = misaligned(ones(5, 64, device=device)), torch.tensor([2, 3], device=device)
    assert_rows_are(gmg.moe_group_gemm(x, stairs(2, device), counts), [64] * 2 + [128] * 3)


@both_dtypes
@pytest.mark.parametrize("quantize", [False, True])
def test_small_fp8_products_survive_beside_large_ones(quantize, dtype, device):
    row = torch.tensor([16.0] * 128 + [1.0] * 4096, device=device)
    weight = gmg.Fp8Weight.from_checkpoint(row.repeat(1, 8, 1).to(E4M3), row.new_ones(1, 1, 33))
    got = gmg.moe_group_gemm(row.to(dtype)[None, None], weight, None, quantize_activations=quantize)
    assert_rows_are(got[0], [36864])


@pytest.mark.parametrize("tokens", [1, 3])
def test_nvfp4_gate_and_up_have_their_own_global_scales(tokens, device):
    codes = torch.full((1, 16, 8), 0x22, dtype=torch.uint8, device=device)
    gate, up = (
        gmg.Nvfp4Weight.from_checkpoint(codes, codes.new_full((1, 16, 1), 0x38), overall)
        for overall in torch.tensor([[1.0], [4.0]], device=device)
    )
    hidden, weights = ones(tokens, 16, device=device) / 16, ones(tokens, 1, device=device) / 16
    got = gmg.fused_experts(hidden, gmg.concat_gate_up(gate, up), gate, weights, weights.int())
    assert_rows_are(got, [2.924] * tokens)


def test_the_checkers_notice_zeros_swapped_experts_and_nan():
    layer = Layer.random("nvfp4", 64, 32, 4, "cpu")
    hidden, weights, ids = layer.inputs(9, 2)
    good, exact = layer.experts(hidden, weights, ids), layer.exact(hidden, weights, ids)
    swapped = layer.experts(hidden, weights, torch.tensor([1, 0, 2, 3])[ids])
    for wrong in (good * 0, swapped, good.index_fill(0, torch.tensor(4), torch.nan)):
        with pytest.raises(AssertionError):
            assert_rows_close(wrong, exact, LIMIT)
        with pytest.raises(AssertionError):
            assert_same_bits(wrong, good)


def assert_the_limit_holds(format, dtype, width, tokens, device, trains=False, **options):
    """Gate and up are both 20, so that a limit of 10 gives silu(10) * 10 and none gives 400."""
    w13, w2 = (weight_of_ones(format, n, width, dtype, device) for n in (2 * width, width))
    hidden = torch.full((tokens, width), 20 / width, dtype=dtype, device=device)
    weights = torch.full((tokens, 1), 1 / width, device=device)
    given = hidden.requires_grad_(trains), w13, w2, weights, weights.int()
    got = gmg.fused_experts(*given, activation=gmg.SwiGLU(10), **options)
    assert_rows_close(got, torch.full(got.shape, 100.0))


@pytest.mark.parametrize("kernel", [kernel.name for kernel in _C.single_kernels()])
def test_the_limit_holds_in_each_kernel_for_one_token(kernel, device):
    _, format, dtype = kernel.split("_")
    with forced_kernel(kernel):
        assert_the_limit_holds(format, getattr(torch, dtype), 32, 1, device)


@both_dtypes
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("format", ["dense", "transposed", "fp8", "nvfp4", "mxfp4"])
def test_the_limit_holds_for_many_tokens_and_in_training(format, trains, dtype, device):
    for quantize in (False, True) if format == "fp8" else (None,):
        for tokens in (40, 3000):
            assert_the_limit_holds(
                format, dtype, 128, tokens, device, trains, quantize_activations=quantize
            )


def test_one_graph_with_a_dynamic_m_gives_each_groups_value(device):
    graph = torch.compile(gmg.grouped_mm, fullgraph=True, dynamic=True, backend="aot_eager")
    for m, stance in [(21, "default"), (300, "fail_on_recompile")]:
        given = ones(m, 64, device=device), stairs(2, device), torch.tensor([5, m], device=device)
        with torch.compiler.set_stance(stance):
            assert_rows_are(graph(*given), [64] * 5 + [128] * (m - 5))
    torch.compiler.reset()


def test_four_tokens_by_a_k_of_1024_give_the_same_bits_in_each_gemm(device):
    x, w = (torch.randn(*shape, 1024).to(device, torch.bfloat16) for shape in [(4,), (2, 256)])
    sizes = torch.tensor([1, 3], device=device)
    for call in (
        lambda: gmg.dsv3_router_gemm(x, w[0], torch.float32),
        lambda: gmg.moe_group_gemm(x, w, sizes),
        lambda: gmg.grouped_mm(x, w.mT, sizes, out_dtype=torch.float32),
    ):
        results = torch.stack([call() for _ in range(250 if device == "cuda" else 2)])
        assert (results == results[0]).all()
