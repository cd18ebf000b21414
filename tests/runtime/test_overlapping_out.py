"""An `out` whose own elements share memory is refused, whatever its strides."""

import pytest
import torch
from call_cases import arguments, assert_same_results, call, each, every_call, parts
from weight_cases import random_weight

import grouped_moe_gemm as gmg

REFUSAL = "elements must not share memory"


def sliding(like):
    """Each row starts one element after the last."""
    return like.new_zeros(like.numel()).as_strided(like.shape, (1,) * like.dim())


def assert_refused(call, out):
    with pytest.raises(ValueError, match=REFUSAL):
        call(out=out)
    assert not any(
        part.view(torch.uint8 if part.itemsize == 1 else part.dtype).any() for part in parts(out)
    )


@every_call
def test_routing_and_expert_functions(function, device):
    given = arguments(function, device)
    want = call(function, given)
    assert_refused(lambda out: call(function, given, out=out), each(sliding, want))
    spaced = each(lambda t: t.new_zeros(*t.shape[:-2], t.shape[-1], 2 * t.shape[-2] + 1), want)
    spaced = each(lambda t: t.mT[..., 1::2, :], spaced)
    assert_same_results(call(function, given, out=spaced), want)


def test_grouped_products_and_quantisers(device):
    a, ends = torch.randn(8, 32).to(device, torch.bfloat16), torch.tensor([3, 8], device=device)
    w, out = a.new_ones(2, 16, 32), sliding(a[:, :16])
    (a8, of_a), (w8, of_w) = gmg.quantize_fp8(a), gmg.quantize_fp8(w)
    fp8 = random_weight("fp8", 2, 16, 32, device).given
    assert_refused(lambda out: gmg.grouped_mm(a, w.mT, ends, out=out), out)
    assert_refused(lambda out: gmg.scaled_grouped_mm(a8, w8.mT, of_a, of_w, ends, out=out), out)
    assert_refused(
        lambda out: gmg.moe_group_gemm(a, fp8, ends, quantize_activations=True, out=out), out
    )
    assert_refused(lambda out: gmg.quantize_fp8(a, out=out), (sliding(a8), torch.zeros_like(of_a)))
    between_groups = a.new_zeros(256).as_strided((2, 16, 8), (64, 8, 1))
    assert_refused(lambda out: gmg.grouped_mm(w, a.T.expand(2, -1, -1), out=out), between_groups)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_under_torch_compile(backend, device):
    a, ends = torch.randn(8, 32).to(device, torch.bfloat16), torch.tensor([3, 8], device=device)
    w = a.new_ones(2, 32, 16)
    torch.compiler.reset()
    compiled = torch.compile(lambda out: gmg.grouped_mm(a, w, ends, out=out), backend=backend)
    with pytest.raises((ValueError, RuntimeError), match=REFUSAL):
        compiled(sliding(a[:, :16]))
