"""The layer's path for many tokens. On the CPU forcing only plans."""

import random
import re
from contextlib import nullcontext

import pytest
import torch
from checking import assert_same_bits, captured, poisoned_bytes, relative_error
from exact_layer import assert_near
from routing_cases import BIASED, MODELS, random_routing
from training_cases import (
    LIMIT,
    OPTIONS,
    check_result,
    check_routed_result,
    every_option,
    layer_of,
    with_counts,
    with_strays,
)
from weight_cases import (
    DTYPES,
    FORMATS,
    WeightCase,
    both_dtypes,
    every_code_in_every_place,
    every_format,
    k_step,
    mxfp4_values,
    random_weight,
)

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel

FP8 = ["fp8", "fp8_channel", "fp8_tensor"]
# (format, quantize_activations): one case for each way of multiplying.
KINDS = [
    *((f, False) for f in ("dense", "transposed", "fp8", "nvfp4", "mxfp4", "int4")),
    ("fp8", True),
]
KINDS += [("mxfp4", True), ("int4_long", True)]
every_kind = pytest.mark.parametrize(("format", "quantize"), [*KINDS, ("fp8_channel", True)])


@pytest.fixture
def forced():
    with forced_kernel("prefill"):
        yield


def forced_if_it_fits(layer):
    """Other layers must be served all the same, by the decode path."""

    def fits(weight):
        step = 8 if torch.is_tensor(weight) else 32 if _C.portable_forced() else 16
        return weight.shape[2] % step == 0

    return forced_kernel("prefill") if all(map(fits, layer.weights)) else nullcontext()


def test_the_checker_fails_on_zeros_swapped_rows_and_nan():
    want = torch.randn(300, 16, dtype=float)
    assert_near(want.bfloat16(), want, LIMIT)
    swapped, spoilt = want[[1, 0, *range(2, 300)]], want.clone()
    spoilt[7, 3] = torch.nan
    for got in (torch.zeros_like(want), swapped, spoilt, want * 1.015):
        with pytest.raises(AssertionError):
            assert_near(got, want, LIMIT)


@every_format
@both_dtypes
@every_option
def test_every_format_with_every_option(format, dtype, option, device):
    layer = layer_of(format, 288, 160, 5, device, dtype, **OPTIONS[option])
    for tokens in (90, 700) if device == "cuda" else (40,):
        with forced_if_it_fits(layer):
            check_result(layer, *with_strays(layer, tokens, 3))


@pytest.mark.parametrize(
    "formats",
    [("dense", "nvfp4"), ("nvfp4", "dense"), ("fp8", "transposed"), ("transposed", "mxfp4"),
     ("mxfp4", "fp8_channel"), ("fp8_tensor", "nvfp4"), ("dense", "transposed")],
    ids="_then_".join,
)  # fmt: skip
def test_the_two_weights_may_differ_in_format(formats, device, forced):
    for quantize in (False, True) if "fp8" in "".join(formats) else (False,):
        layer = layer_of(formats, 288, 160, 4, device, quantize_activations=quantize)
        check_result(layer, *with_strays(layer, 300, 2))


@pytest.mark.parametrize("format", [*FP8, ("fp8", "fp8_channel"), ("fp8_tensor", "fp8")], ids=str)
@both_dtypes
@every_option
def test_fp8_activations_with_every_option(format, dtype, option, device):
    """Blocks of scales fit the tiles only where I is a multiple of 128."""
    for h, i in [(272, 256), (384, 144), (288, 160)] if device == "cuda" else [(144, 48)]:
        layer = layer_of(
            format, h, i, 3, device, dtype, quantize_activations=True, **OPTIONS[option]
        )
        with forced_if_it_fits(layer):
            check_result(layer, *with_strays(layer, 400 if device == "cuda" else 40, 2))


@pytest.mark.parametrize("format", FP8)
def test_none_takes_fp8_activations_only_for_many_rows_on_hopper(format, device):
    layer = layer_of(format, 256, 128, 4, device, quantize_activations=None)
    for tokens in (16, 1000):
        inputs = layer.inputs(tokens, 2)
        chosen = check_result(layer, *inputs)
        kept, rounded = (layer.experts(*inputs, quantize_activations=q) for q in (False, True))
        assert 0.01 < relative_error(rounded, kept) < 0.07
        in_fp8 = tokens > 16 and device == "cuda" and not _C.portable_forced()
        assert_same_bits(chosen, rounded if in_fp8 else kept)


@pytest.mark.parametrize("format", [*FP8, "nvfp4", "mxfp4"])
@pytest.mark.parametrize("i", [96, 160, 352, 256])
def test_concatenated_halves_keep_their_own_scales(format, i, device, forced):
    gate, up = (random_weight(format, 3, i, 288, device) for _ in range(2))

    def rows(expert, part):
        return torch.cat([half.rows(expert, slice(None)) for half in (gate, up)])[part]

    for quantize in (False, True) if format in FP8 else (False,):
        layer = layer_of(format, 288, i, 3, device, quantize_activations=quantize)
        layer.w13 = WeightCase(gmg.concat_gate_up(gate.given, up.given), rows, gate.home)
        check_result(layer, *layer.inputs(260, 2))


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize(
    ("h", "i"),
    [(8, 8), (32, 32), (72, 96), (96, 72), (64, 128), (128, 136), (160, 352), (352, 160),
     (256, 256), (264, 120), (544, 384), (2880, 96), (96, 2880), (100, 36),
     (77, 64), (80, 176), (176, 48), (1040, 400), (128, 52)],
)  # fmt: skip
def test_edges_of_h_and_i(format, quantize, h, i):
    h, i = (size + -size % k_step(format) for size in (h, i))
    for option in ("plain", "relu2") if quantize else ("plain", "gpt_oss", "relu2"):
        layer = layer_of(format, h, i, 3, "cuda", quantize_activations=quantize, **OPTIONS[option])
        with forced_if_it_fits(layer):
            check_result(layer, *with_strays(layer, 250, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])
@pytest.mark.parametrize("option", ["plain", "gpt_oss"])
def test_few_rows_by_long_weight_rows_that_share_lines_of_l2(format, option, forced):
    layer = layer_of(format, 2080, 1568, 3, "cuda", **OPTIONS[option])
    check_result(layer, *with_strays(layer, 24, 2))


@pytest.mark.gpu
@every_kind
def test_edges_of_an_experts_rows(format, quantize, forced):
    """The mean decides the tiles and whether two blocks share an expert, so it varies too."""
    edges = [16, 64, 96, 128, 160, 192, 256, 320]
    around = [edge + step for edge in edges for step in (-1, 0, 1)]
    for counts in (
        [0, *around, 0, 1, 641, 2, 0],
        [*around, *[0, 1, 3] * 30],
        [1, 0, 15, 16, 17, 33],
        [0, 0, 5000],
        [1],
    ):
        layer = layer_of(
            format, 288, 256, len(counts), "cuda", bias=torch.float32, quantize_activations=quantize
        )
        check_result(layer, *with_counts(layer, counts))


@pytest.mark.gpu
@every_kind
def test_a_block_that_takes_many_tiles_gets_each_right(format, quantize):
    layer = layer_of(format, 1056, 640, 40, "cuda", quantize_activations=quantize)
    for tokens in (300, 3000):
        check_result(layer, *with_strays(layer, tokens, 6))


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "quantize"), [("dense", False), ("fp8", True)])
def test_long_tiles_of_the_greedy_scheduler_cover_every_row(format, quantize):
    layer = layer_of(format, 2560, 1024, 5, "cuda", quantize_activations=quantize)
    check_result(layer, *with_counts(layer, [2500, 0, 1, 700, 1900]))


@pytest.mark.parametrize(("tokens", "top_k"), [(4095, 1), (2048, 2), (4097, 1), (4100, 5)])
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
def test_edges_of_the_sorts_blocks(tokens, top_k, id_dtype, device):
    layer = layer_of("dense", 32, 16, 37, device)
    hidden, weights, ids = with_strays(layer, tokens, top_k)
    ids = ids.to(id_dtype)
    ids[5], ids[6] = torch.iinfo(id_dtype).min, torch.iinfo(id_dtype).max
    if id_dtype == torch.int64:
        ids[8] = 2**32 + 1
    check_result(layer, hidden, weights.bfloat16(), ids)


@pytest.mark.parametrize("expert", [0, 6, -1])
def test_one_expert_or_none_may_take_every_slot(expert, device):
    layer = layer_of("nvfp4", 64, 64, 7, device, bias=torch.float32)
    hidden, weights, ids = layer.inputs(1500, 4)
    check_result(layer, hidden, weights, torch.full_like(ids, expert))


@pytest.mark.parametrize(("experts", "top_k"), [(4096, 32), (4096, 1), (33, 32), (1000, 22)])
def test_4096_experts_and_top_32(experts, top_k, device):
    layer = layer_of("dense", 32, 16, experts, device)
    hidden = layer.hidden(600 if device == "cuda" else 20)
    check_routed_result(layer, hidden, layer.router(), gmg.Routing(top_k))


@pytest.mark.parametrize("name", MODELS)
def test_each_models_routing(name, device):
    model = MODELS[name]
    layer = layer_of("dense", 64, 32, model.experts, device, **model.options)
    for tokens in (129, 1100) if device == "cuda" else (30,):
        check_routed_result(layer, layer.hidden(tokens), layer.router(), model.routing(device))


@every_kind
def test_a_nan_token_spoils_only_its_own_row(format, quantize, device):
    layer = layer_of(format, 160, 128, 4, device, quantize_activations=quantize)
    hidden, weights, ids = layer.inputs(400, 2)
    want = layer.experts(hidden, weights, ids)
    hidden[[0, 211]] = want[[0, 211]] = torch.nan
    got = layer.experts(hidden, weights, ids)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", ["dense", "transposed"])
def test_an_idle_experts_nan_reaches_no_result(format, device):
    layer = layer_of(format, 72, 88, 3, device, bias=torch.float32)
    for tensor in (*layer.weights, layer.options["w13_bias"], layer.options["w2_bias"]):
        tensor[::2] = torch.nan
    check_result(layer, *with_counts(layer, [0, 333, 0]))


@pytest.mark.parametrize(
    "kernel",
    [
        k
        for k in _C.gemm_kernels()
        if k.fuses
        and not k.serves_backward_only
        and not re.search("gather_k|portable.*float8", k.name)
    ],
    ids=lambda kernel: kernel.name,
)
def test_edges_of_each_fused_kernels_tiles(kernel, device):
    in_fp8 = kernel.dtype == "float8_e4m3fn"
    dtype = torch.bfloat16 if in_fp8 else getattr(torch, kernel.dtype)
    format = "int4_long" if in_fp8 and kernel.format == "int4" else kernel.format
    layer = layer_of(format, 512, 512, 6, device, dtype, quantize_activations=in_fp8)
    rows = kernel.tokens
    with forced_kernel(kernel.name):
        check_result(layer, *with_counts(layer, [rows - 1, 0, 1, rows + 1, rows, 2 * rows + 9]))


@pytest.mark.parametrize("shift", [-22, -12, 9, 16])
def test_fp16_need_not_hold_mxfp4s_scales(shift, device, forced):
    """x and the routing weights make up for w2's scales, as far as they can."""
    layer = layer_of("mxfp4", 64, 64, 3, device, torch.float16)
    data, scale, _ = layer.w2.given.raw_arguments
    scale = (scale.view(torch.uint8).int() + shift).to(torch.uint8)
    values = mxfp4_values(data.view(torch.uint8).cpu(), scale.cpu())
    layer.w2 = WeightCase(
        gmg.Mxfp4Weight.from_checkpoint(data, scale), lambda e, r: values[e, r], "cpu"
    )
    hidden, weights, ids = layer.inputs(60, 2)
    check_result(layer, hidden * (64 if shift < 0 else 1), weights * min(2.0**-shift, 1), ids)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [48, 128])
def test_mxfp4_is_exact_for_scales_on_both_sides_of_one(tokens, forced):
    """Each token's activations are one-hot, and pick a column of w2."""
    data, scale = every_code_in_every_place([0, *range(2, 253)], 32)
    data, scale = (torch.cat([t, t], 1).repeat(1, 1, 3) for t in (data, scale))
    w2, exact = gmg.Mxfp4Weight.from_checkpoint(data, scale), mxfp4_values(data[0], scale[0])
    h, i = exact.shape
    w13, one = torch.eye(i, h).to("cuda", torch.bfloat16), torch.ones(tokens, 1, device="cuda")
    rest = w13[None], w2.to("cuda"), one, 0 * one.int()
    columns = [gmg.fused_experts(x, *rest, activation="relu2") for x in w13.split(tokens)]
    assert torch.equal(torch.cat(columns).T.cpu().double(), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "fp8"])
@pytest.mark.parametrize("rest", [32, 64, 96, 128, 160])
def test_a_short_last_stage_and_a_narrow_last_tile(format, rest, forced):
    layer = layer_of(format, 256 + rest, 512 + rest, 2, "cuda")
    for rows in (40, 130):
        check_result(layer, *with_counts(layer, [rows, rows - 23]))


@every_kind
def test_both_paths_agree(format, quantize, device):
    layer = layer_of(format, 160, 128, 6, device, quantize_activations=quantize)
    inputs, results = with_strays(layer, 1300, 2), []
    for path in ("decode", "prefill"):
        with forced_kernel(path):
            results.append(check_result(layer, *inputs))
    assert relative_error(*results) < (0.07 if quantize else LIMIT)


@pytest.mark.parametrize(
    ("format", "quantize"), [("dense", False), ("nvfp4", False), ("fp8", True)]
)
def test_81920_tokens_go_in_chunks_with_the_bits_of_one_call(format, quantize, device):
    layer = layer_of(format, *((256, 128) if device == "cuda" else (16, 16)), 8, device)
    layer.options["quantize_activations"] = quantize
    assert layer.workspace_bytes(81920, 2, 8) == layer.workspace_bytes(32768, 2, 8)
    hidden, router, routing = layer.hidden(81920), layer.router(), gmg.Routing(2)
    got = check_routed_result(layer, hidden, router, routing)
    whole = layer.moe(hidden.requires_grad_(), router, routing)  # training makes no chunks
    assert_same_bits(got, whole)


@every_kind
def test_a_small_workspace_makes_smaller_chunks_with_the_same_bits(format, quantize, device):
    layer = layer_of(format, 160, 128, 6, device, quantize_activations=quantize)
    given = layer.hidden(3001), layer.router(), gmg.Routing(3)
    workspace, assert_guards_intact = poisoned_bytes(layer.workspace_bytes(400, 3, 6), device)
    assert_same_bits(layer.moe(*given, workspace=workspace), layer.moe(*given))
    assert_guards_intact()


@pytest.mark.gpu
def test_81920_tokens_allocate_no_more_than_the_result_and_the_capped_workspace():
    layer = layer_of("dense", 2048, 512, 16, "cuda")
    hidden = torch.randn(81920, 2048, dtype=torch.bfloat16, device="cuda")
    router, routing = layer.router(), gmg.Routing(8)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = layer.moe(hidden, router, routing)
    scratch = torch.cuda.max_memory_allocated() - before - got.nbytes
    assert scratch <= layer.workspace_bytes(32768, 8, 16) + (4 << 20)
    choice = [part[::80].contiguous() for part in gmg.route(hidden, router, routing)]
    assert_near(got[::80], check_result(layer, hidden[::80], *choice), LIMIT)


@pytest.mark.gpu
@every_kind
def test_repeated_calls_give_the_same_bits(format, quantize):
    layer = layer_of(format, 1024, 256, 32, "cuda", quantize_activations=quantize)
    for tokens in (200, 1500):
        given = layer.hidden(tokens), layer.router(), gmg.Routing(8)
        first = layer.moe(*given)
        assert sum((layer.moe(*given) != first).sum() for _ in range(50)) == 0


@pytest.mark.gpu
@every_kind
def test_graph_replays_follow_other_routing(format, quantize):
    layer = layer_of(format, 256, 128, 8, "cuda", quantize_activations=quantize)
    (hidden, weights, ids), router = layer.inputs(1200, 4), layer.router()

    def both():
        chained = layer.experts(hidden, weights, ids)
        return torch.stack([chained, layer.moe(chained, router, gmg.Routing(4))])

    graph, result = captured(both)
    for low, high in [(0, 8), (3, 4), (-1, 0), (-4, 12), (6, 8), (0, 8)]:
        hidden.normal_(), router.normal_(0, 0.1), ids.random_(low, high)
        graph.replay()
        assert_same_bits(result, both())


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_and_options(seed, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    formats, dtype = (draw.choice(FORMATS), draw.choice(FORMATS)), draw.choice(DTYPES)
    h, i = (draw.randrange(32, 420, max(k_step(f), 8 if f in FORMATS[:2] else 16)) for f in formats)
    options = OPTIONS[draw.choice(list(OPTIONS))]
    layer = layer_of(formats, h, i, draw.choice([1, 2, 5, 12]), device, dtype, **options)
    experts = len(layer.options.get("expert_map", range(layer.w2.given.shape[0])))
    tokens, top_k = draw.choice([1, 9, 65, 130, 450]), draw.randint(1, min(experts, 6))
    routing = random_routing(experts, top_k, device, **draw.choice([{}, BIASED, {"scale": ...}]))
    with forced_if_it_fits(layer):
        check_routed_result(layer, layer.hidden(tokens), layer.router(experts), routing)
