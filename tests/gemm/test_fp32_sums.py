"""Results from the FP32 sums with one rounding: `accumulate`, and autocast's gradients."""

import pytest
import torch
from checking import assert_same_bits, misaligned, relative_error, strided
from training_cases import gradients_of, layer_of, named, with_strays

import grouped_moe_gemm as gmg

FORMS = {  # a, b, and what `offs` splits
    "rows": lambda g, m, n, k: ((m, k), (g, k, n), m),
    "columns": lambda g, m, n, k: ((g, m, k), (k, n), n),
    "k": lambda g, m, n, k: ((m, k), (k, n), k),
    "batched": lambda g, m, n, k: ((g, m, k), (g, k, n), None),
}
every_form = pytest.mark.parametrize("form", FORMS)


def operands(form, m, n, k, dtype, device):
    """The second group is empty, and the last end leaves some of the axis to no group."""
    a, b, size = FORMS[form](4, m, n, k)
    offs = size and torch.tensor([size // 3, size // 3, size // 2, size - 3], device=device).int()
    return torch.randn(a).to(device, dtype), torch.randn(b).to(device, dtype), offs


@every_form
@pytest.mark.parametrize(("m", "n", "k"), [(424, 264, 200), (37, 21, 19)])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float32),
    ],
    ids=str,
)
def test_accumulate_adds_the_fp32_sums(form, m, n, k, dtype, out_dtype, device):
    a, b, offs = operands(form, m, n, k, dtype, device)
    sums = gmg.grouped_mm(a, b, offs, out_dtype=torch.float32)
    assert relative_error(sums, gmg.grouped_mm(a.float(), b.float(), offs)) < 1e-5
    before = torch.randn_like(sums).to(out_dtype) * 10
    for view in (torch.clone, misaligned, strided):
        out = view(before)
        assert gmg.grouped_mm(a, b, offs, out=out, accumulate=True) is out
        assert_same_bits(out, (sums + before).to(out_dtype))


def test_accumulate_adds_a_bias_to_the_groups_rows_alone(device):
    a, b, offs = operands("rows", 40, 24, 16, torch.bfloat16, device)
    bias, out = torch.randn(4, 24, device=device), torch.ones(40, 24, device=device)
    want = gmg.grouped_mm(a, b, offs, bias=bias, out_dtype=torch.float32) + 1
    assert_same_bits(gmg.grouped_mm(a, b, offs, bias=bias, out=out, accumulate=True), want)


@pytest.mark.parametrize(
    ("message", "accumulate"), [("out: must be a tensor where", True), ("accumulate: must be", 1)]
)
def test_accumulate_needs_a_bool_and_an_out(message, accumulate):
    with pytest.raises(ValueError, match=message):
        gmg.grouped_mm(*operands("rows", 8, 8, 8, torch.bfloat16, "cpu"), accumulate=accumulate)


@every_form
def test_grouped_mm_under_autocast(form, device):
    a, b, offs = operands(form, 136, 72, 200, torch.bfloat16, device)
    leaves = a.float().requires_grad_(), b.float().requires_grad_()
    exact = gmg.grouped_mm(*leaves, offs)
    dy = torch.randn_like(exact).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        out = gmg.grouped_mm(*leaves, offs)
    found, wanted = (
        torch.autograd.grad(out, leaves, dy),
        torch.autograd.grad(exact, leaves, dy.float()),
    )
    for got, want in zip(found, wanted, strict=True):
        assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize("format", ["dense", "transposed"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("h", "i"), [(288, 160), (67, 35)])
def test_the_layer_under_autocast(format, dtype, h, i, device):
    layer = layer_of(format, h, i, 5, device, dtype)
    given, dy = named(layer, *with_strays(layer, 300, 3)), layer.hidden(300)
    narrow = gradients_of(given, dy)[1]
    with torch.autocast(device, dtype):
        found = gradients_of(given | {name: given[name].float() for name in ("w13", "w2")}, dy)[1]
    for name in ("w13", "w2"):
        assert found[name].stride() == given[name].stride()
        assert relative_error(found[name].to(dtype), narrow[name]) < 5e-4
        assert (found[name] != found[name].to(dtype)).float().mean() > 0.9


def test_an_fp32_gradient_may_pass_fp16s_range(device):
    w13, w2 = torch.ones(1, 16, 8, device=device), torch.ones(1, 8, 8, device=device)
    hidden, ids = torch.ones(2048, 8, device=device), torch.zeros(2048, 1, device=device).int()
    with torch.autocast(device, torch.float16):
        out = gmg.fused_experts(hidden, w13, w2.requires_grad_(), ids + 1.0, ids)
    out.backward(torch.ones_like(out))
    assert relative_error(w2.grad, torch.full_like(w2, 2048 * 64)) < 2e-3
