"""`grouped_mm` under autograd, autocast and activation checkpointing."""

from dataclasses import replace

import pytest
import torch
from checking import assert_rows_close, assert_same_bits, dirty_allocator, relative_error
from grouped_cases import Case, every_form, every_order
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from weight_cases import E4M3

import grouped_moe_gemm as gmg


def leaves(case):
    found = case.a, case.b, case.options.get("bias")
    return [tensor.requires_grad_() for tensor in found if tensor is not None]


class Operators(TorchDispatchMode):
    """Records the names of the operators that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


@every_form
@every_order
def test_gradients_agree_with_a_loop_over_the_groups(form, orders, device):
    """NaN lies in all that no group uses, whose gradient must be zero."""
    for sizes, shape, dtype, bias, out_dtype in [
        ([5, 0, 18], (21, 35, 27), torch.bfloat16, torch.bfloat16, None),
        ([0, 290, 1, 130], (136, 264, 200), torch.float16, torch.float32, None),
        ([150, 0, 47], (72, 136, 264), torch.bfloat16, torch.float32, torch.float32),
    ]:
        options = {"orders": orders, "bias": bias, "out_dtype": out_dtype}
        case = Case.of_groups(form, sizes, *shape, device, dtype, **options)
        inputs, gradient = leaves(case), torch.randn(case.shape, device=device).to(dtype)
        want = torch.autograd.grad(case.exact()[0], inputs, gradient.double())
        result = case.run()
        dirty_allocator(device)
        got = torch.autograd.grad(result, inputs, gradient.to(result.dtype))
        for tensor, one, wanted in zip(inputs, got, want, strict=True):
            assert one.dtype == tensor.dtype and one.stride() == tensor.stride()
            assert_rows_close(one, wanted, 0.008)


@every_form
def test_only_the_wanted_gradients_are_computed_and_nothing_is_copied(form, device):
    for wanted in ("a", "b"):
        case = Case.small(form, device, bias=torch.float32)
        leaf = getattr(case, wanted).mT.detach().requires_grad_()
        result = replace(case, **{wanted: leaf.mT}).run()
        gradient = torch.ones_like(result)
        with Operators() as seen:
            result.backward(gradient)
        assert seen.names.count("grouped_mm_out") == 1
        assert not {"clone", "copy_", "_to_copy", "_local_scalar_dense"} & set(seen.names)
        assert leaf.grad.stride() == leaf.stride()


def test_the_bias_alone_may_want_a_gradient(device):
    case = Case.small("m", device, bias=torch.float32)
    bias = case.options["bias"].requires_grad_()
    case.run().sum().backward()
    assert bias.grad.tolist() == [[rows] * 80 for rows in (19, 0, 30)]


@every_form
def test_gradients_have_gradients(form, device):
    case = Case.small(form, device, torch.float16, bias=torch.float16)
    inputs = leaves(case)

    def second(result):
        first = torch.autograd.grad(result.double().square().sum() / 512, inputs, create_graph=True)
        return torch.autograd.grad(sum(g.double().square().sum() for g in first), inputs)

    for got, want in zip(second(case.run()), second(case.exact()[0]), strict=True):
        assert relative_error(got, want) < 0.004


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant, device):
    case = Case.small("m", device)
    inputs = leaves(case)
    want = torch.autograd.grad(case.run().relu().sum(), inputs)
    block = checkpoint(lambda *x: gmg.grouped_mm(*x).relu(), *case.args, use_reentrant=reentrant)
    block.sum().backward()
    for tensor, wanted in zip(inputs, want, strict=True):
        assert_same_bits(tensor.grad, wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_the_operands_and_gradients_keep_their_dtypes(dtype, device):
    case = Case.small("m", device, dtype, bias=torch.float32)
    wide = replace(case, a=case.a.float(), b=case.b.float())
    with torch.autocast(device, dtype):
        inputs, got = leaves(wide), wide.run()
        assert wide.run(out_dtype=torch.float32).dtype == torch.float32
        gradients = torch.autograd.grad(got.sum(), inputs)
    inputs, want = leaves(case), case.run()
    assert_same_bits(got, want)
    for one, wanted in zip(gradients, torch.autograd.grad(want.sum(), inputs), strict=True):
        assert one.dtype == torch.float32
        assert_same_bits(one.to(wanted.dtype), wanted)


def test_out_is_refused_where_a_gradient_is_wanted(device):
    case = Case.small("m", device, bias=torch.float32)
    want = case.run()
    out = torch.zeros_like(want)
    for tensor in (case.a, case.b, case.options["bias"], out):
        tensor.requires_grad_()
        with pytest.raises(RuntimeError, match=r"^out: "):
            case.run(out=out)
        with torch.no_grad():
            assert_same_bits(case.run(out=out), want)
        tensor.requires_grad_(False)


def test_autograd_notices_changed_offsets(device):
    case = Case.small("m", device)
    leaves(case)
    result = case.run()
    case.offs.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_backward_through_the_scaled_product_raises(device):
    case = Case.small("m", device, E4M3, bias=torch.float32)
    for tensor in (case.a, case.b, *case.scales, case.options["bias"]):
        tensor.requires_grad_()
        with pytest.raises(NotImplementedError, match="no gradients"):
            case.run().sum().backward()
        tensor.requires_grad_(False)
