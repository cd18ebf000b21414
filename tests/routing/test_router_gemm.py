"""The router's GEMM at any size, on each of its kernels."""

import pytest
import torch
from checking import assert_rows_close, assert_same_bits, poisoned
from weight_cases import both_dtypes

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel


def check(tokens, h, experts, dtype, device, fp32=False):
    """Small integers make every sum exact, so each element has one right value."""
    x, w = (torch.randint(-3, 4, (rows, h), device=device).to(dtype) for rows in (tokens, experts))
    exact = (x.double() @ w.double().T).cpu()
    for out_dtype in (dtype, torch.float32):
        out, assert_guards_intact = poisoned((tokens, experts), out_dtype, device)
        gmg.dsv3_router_gemm(x, w.float() if fp32 else w, out=out)
        assert torch.equal(out.cpu(), exact.to(out_dtype)), (tokens, h, experts, out_dtype)
        assert_guards_intact()


@both_dtypes
@pytest.mark.parametrize("tokens", [0, 1, 2, 16, 17, 128, 129, 300])
def test_no_size_is_a_cliff(tokens, dtype, device):
    for h, experts in [(0, 3), (8, 0), (1, 1), (7, 5), (100, 33), (520, 257), (2880, 128)]:
        for fp32 in (False, True):
            check(tokens, h, experts, dtype, device, fp32)


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("kernel", _C.router_kernels(), ids=lambda kernel: kernel.name)
def test_edges_of_each_router_kernel_fill_their_outputs_and_no_others(kernel, dtype):
    sizes = [(8, 1), (72, 15), (1032, 17), (7168, 256), (20488, 9)]
    with forced_kernel(kernel.name):
        for tokens in (1, 2, 7, 9, 16, 17, 128):
            for h, experts in sizes:
                check(tokens, h, experts, dtype, "cuda", kernel.fp32_weight)


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("tokens", [191, 512, 1025, 8200])
def test_edges_of_the_kernels_for_many_tokens(tokens, dtype):
    for h, experts in [(8, 1), (4096, 8), (72, 33), (2880, 128), (1032, 257), (264, 1000)]:
        check(tokens, h, experts, dtype, "cuda")


@both_dtypes
@pytest.mark.parametrize("experts", [256, 384])
def test_sums_keep_fp32s_precision(experts, dtype, device):
    w = torch.randn(experts, 7168, device=device).to(dtype)
    for tokens in (1, 16):
        x = torch.randn(tokens, 7168, device=device).to(dtype)
        logits = gmg.dsv3_router_gemm(x, w, torch.float32)
        assert_rows_close(logits, x.double() @ w.double().T, 1e-4)
        assert_same_bits(gmg.dsv3_router_gemm(x, w), logits.to(dtype))


@both_dtypes
@pytest.mark.parametrize("tokens", [1, 16, 100, 3000])
def test_an_fp32_weight_is_never_rounded(tokens, dtype, device):
    w = torch.randn(160, 1024, device=device)
    x = torch.randn(tokens, 1024, device=device).to(dtype)
    with torch.autocast(device, dtype):
        logits = gmg.dsv3_router_gemm(x.float(), w, torch.float32)
    assert_rows_close(logits, x.double() @ w.double().T, 1e-6)
    one_hot = torch.eye(1024, device=device, dtype=dtype)[torch.arange(tokens) % 1024]
    assert torch.equal(gmg.dsv3_router_gemm(one_hot, w, torch.float32), w.T[one_hot.argmax(1)])


@both_dtypes
def test_an_fp32_weights_gradient_is_fp32s(dtype, device):
    x = torch.randn(70, 264, device=device).to(dtype).requires_grad_()
    w, dy = torch.randn(21, 264, device=device, requires_grad=True), torch.randn(70, 21).to(device)
    gmg.dsv3_router_gemm(x, w, torch.float32).backward(dy)
    assert_rows_close(w.grad, dy.double().T @ x.double(), 1e-6)
    assert_rows_close(x.grad, dy.double() @ w.double())


def test_leading_dimensions_are_kept(device):
    x, w = (torch.randn(shape, device=device).bfloat16() for shape in [(2, 3, 64), (10, 64)])
    flat = gmg.dsv3_router_gemm(x.view(6, 64), w)
    assert_same_bits(gmg.dsv3_router_gemm(x, w), flat.view(2, 3, 10))
    assert gmg.dsv3_router_gemm(x[0, 0], w).shape == (10,)


@pytest.mark.parametrize("tokens", [3, 16, 130])
def test_a_nan_token_spoils_only_its_own_logits(tokens, device):
    x, w = (torch.randn(rows, 264, device=device).bfloat16() for rows in (tokens, 40))
    want = gmg.dsv3_router_gemm(x, w)
    x[1] = want[1] = torch.nan
    torch.testing.assert_close(gmg.dsv3_router_gemm(x, w), want, rtol=0, atol=0, equal_nan=True)
