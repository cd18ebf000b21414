"""The tile GEMM among PyTorch's compiler, graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checking import assert_same_bits, captured, misaligned
from nvfp4_cases import TileCase

import grouped_moe_gemm as gmg


def arguments(device, tiles=3):
    return TileCase.random(16, 136, 320, tiles, 4, device).arguments()


def test_a_compiled_graph_gives_eagers_bits_at_any_size(device):
    def call(given, out):
        gmg.grouped_nvfp4_gemm_bf16(**given, out=out)
        return gmg.grouped_nvfp4_gemm_bf16(**given)

    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for tiles in (3, 9):
        given = arguments(device, tiles)
        given["tile_expert"][0] = -1
        given["input_scale"] = misaligned(given["input_scale"])
        outs = torch.ones(2, 16 * tiles, 136, dtype=torch.bfloat16, device=device)
        got, want = outs[0].clone(), outs[1].clone()
        assert_same_bits(compiled(given, got), call(given, want))
        assert_same_bits(got, want)


def test_quantising_inside_a_compiled_graph_gives_eagers_bits(device):
    def call(x, w, ids):
        x, x_scale, x_global = gmg.quantize_nvfp4(x)
        w, w_scale, w_global = gmg.quantize_nvfp4(w)
        alpha = x_global * w_global
        return gmg.grouped_nvfp4_gemm_bf16(x, w, x_scale, w_scale, alpha, ids, tile_rows=16)

    x, w = torch.randn(32, 128, device=device), torch.randn(3, 24, 128, device=device)
    ids = torch.tensor([2, 0], dtype=torch.int32, device=device)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(x, w, ids), call(x, w, ids))


def test_the_schema_and_fake_kernel_are_true(device):
    out = torch.zeros(48, 136, dtype=torch.bfloat16, device=device)
    args = (*arguments(device).values(), 0, None, None, out)
    assert set(torch.library.opcheck(gmg.ops.grouped_nvfp4_gemm_bf16_out, args).values()) == {
        "SUCCESS"
    }


def test_autograd_notices_a_write_to_a_tensor_that_it_saved(device):
    out = torch.ones(48, 136, dtype=torch.bfloat16, device=device)
    product = torch.ones_like(out, requires_grad=True) * out
    gmg.grouped_nvfp4_gemm_bf16(**arguments(device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_inference_mode_and_autocast_change_nothing(device):
    given = arguments(device)
    want = gmg.grouped_nvfp4_gemm_bf16(**given)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        assert_same_bits(gmg.grouped_nvfp4_gemm_bf16(**given), want)


@pytest.mark.gpu
def test_graph_replays_follow_new_inputs_and_routing():
    given = arguments("cuda")
    graph, result = captured(lambda: gmg.grouped_nvfp4_gemm_bf16(**given))
    for _ in range(100):
        given["input"].random_(256), given["tile_expert"].random_(-1, 5)
        graph.replay()
        assert_same_bits(result, gmg.grouped_nvfp4_gemm_bf16(**given))


@pytest.mark.gpu
def test_the_op_allocates_nothing():
    given = arguments("cuda")
    out = gmg.grouped_nvfp4_gemm_bf16(**given)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    gmg.grouped_nvfp4_gemm_bf16(**given, out=out)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.gpu
def test_each_stream_sees_what_was_queued_on_it_before():
    given = arguments("cuda", tiles=64)
    want, results = gmg.grouped_nvfp4_gemm_bf16(**given), []
    torch.cuda.synchronize()
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            late = torch.zeros_like(given["weight"])
            torch.cuda._sleep(2_000_000)
            results.append(
                gmg.grouped_nvfp4_gemm_bf16(**given | {"weight": late.copy_(given["weight"])})
            )
    torch.cuda.synchronize()
    for result in results:
        assert_same_bits(result, want)


@pytest.mark.gpu
def test_a_new_thread_may_make_the_call():
    given = arguments("cuda")
    want = gmg.grouped_nvfp4_gemm_bf16(**given)
    out = torch.zeros_like(want)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gmg.grouped_nvfp4_gemm_bf16, **given, out=out).result()
    assert_same_bits(out, want)
