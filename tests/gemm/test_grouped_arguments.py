"""What the grouped GEMMs refuse, and which views they take."""

import pytest
import torch
from checking import assert_same_bits, misaligned, strided
from grouped_cases import ORDERS, Case, both_functions, every_form, laid_out
from torch import Tensor
from weight_cases import E4M3

import grouped_moe_gemm as gmg


def named(case):
    names = ["a", "b", *(["scale_a", "scale_b"] if case.scales else []), "offs"]
    return dict(zip(names, case.args, strict=True)) | case.options


def assert_refused(case, name, **changes):
    out = case.a.new_zeros(case.shape, dtype=case.out_dtype)
    for more in ({"out": out}, {}):
        with pytest.raises(ValueError, match=rf"^{name}: "):
            case.function(**named(case) | more | changes)
    assert not out.any()


@both_functions
@every_form
def test_a_bad_argument_is_named_and_nothing_is_written(dtype, form, device):
    case = Case.small(form, device, dtype, bias=torch.float32)
    given = named(case)
    for name, tensor in given.items():
        if tensor is not None:
            assert_refused(case, name, **{name: tensor.double()})
            assert_refused(case, name, **{name: tensor[None, None, None]})
    for name in given.keys() - {"bias"}:
        if given[name] is not None:
            assert_refused(case, name, **{name: None})
    for name in given.keys() & {"scale_a", "scale_b", "bias"}:
        assert_refused(case, name, **{name: given[name][..., :-1]})
    assert_refused(case, "b", b=case.b[..., :-1, :])
    assert_refused(case, "b", b=case.b.half())
    assert_refused(case, "(out|out_dtype)", out_dtype=torch.float64)
    if form == "batch":
        assert_refused(case, "offs", offs=torch.tensor([1, 2, 3], device=device))
        assert_refused(case, "b", b=case.b[:2])
    elif form != "k":
        assert_refused(case, "offs", offs=case.offs[:2])
    if "bias" not in given:
        assert_refused(case, "bias", bias=torch.zeros(3, case.shape[-1], device=device))


def test_block_scales_are_for_the_first_form_and_come_in_pairs(device):
    case, rows = (Case.small("m", device, E4M3, blocks=blocks) for blocks in (True, False))
    scale_a, scale_b = case.scales
    assert_refused(case, "scale_[ab]", scale_a=rows.scales[0])
    assert_refused(case, "scale_[ab]", scale_b=rows.scales[1])
    assert_refused(case, "scale_a", scale_a=scale_a[:, :1])
    assert_refused(case, "scale_b", scale_b=scale_b.mT)
    batch = Case.small("batch", device, E4M3)
    assert_refused(batch, "scale_[ab]", scale_a=scale_a.new_ones(3, 48, 2), scale_b=scale_b)


def test_more_than_4096_groups_are_refused(device):
    case = Case.random("m", [1] * 4097, 2, 2, 2, device, nan_outside=False)
    assert_refused(case, "(b|offs)")


@both_functions
def test_a_wrong_output_is_refused(dtype, device):
    case = Case.small("m", device, dtype)
    good = case.run()
    for change in (Tensor.double, lambda t: t[1:], lambda t: t[:1].expand(t.shape)):
        assert_refused(case, "out", out=change(good))
    assert_refused(case, "out", out=good, out_dtype=torch.float32)
    inside = case.b.mT.view(torch.bfloat16).view(-1)[: good.numel()].view(good.shape)
    assert_refused(case, "out", out=inside)


@both_functions
def test_a_tensor_on_another_device_is_refused(dtype, device):
    case = Case.small("m", device, dtype, bias=torch.float32)
    for name, tensor in list(named(case).items())[1:]:
        with pytest.raises(ValueError, match="must be on the device of"):
            case.function(**named(case) | {name: tensor.to("meta" if device == "cpu" else "cpu")})


VIEWS = {
    "misaligned": misaligned,
    "strided": strided,
    "spaced": lambda t: strided(t, 0),
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
}
few_and_many = pytest.mark.parametrize("sizes", [(3, 0, 6), (300, 0, 141)], ids=["few", "many"])


@both_functions
@every_form
@few_and_many
def test_any_view_gives_the_bits_of_its_contiguous_copy(dtype, form, sizes, device):
    case = Case.small(form, device, dtype, sizes, orders="rr", bias=torch.float32)
    want, given = case.run(), {k: v for k, v in named(case).items() if v is not None}
    for name, view in VIEWS.items():
        views = {argument: view(tensor) for argument, tensor in given.items()}
        assert torch.equal(case.function(**views), want), name
        assert torch.equal(case.run(out=view(torch.zeros_like(want))), want), name
    for orders in ORDERS:
        for lines in ("aligned", "odd"):
            a, b = map(laid_out, (case.a, case.b), orders, [lines] * 2)
            assert torch.equal(case.function(**given | {"a": a, "b": b}), want), (orders, lines)


@both_functions
@every_form
def test_a_raw_op_gives_the_wrappers_bits_and_refuses_what_the_wrapper_copies(dtype, form, device):
    for orders in ["rc"] if dtype == E4M3 else ORDERS:
        case = Case.small(form, device, dtype, orders=orders, lines="odd", bias=torch.float32)
        want, op = case.run(), getattr(gmg.ops, f"{case.function.__name__}_out")
        a, b, *rest = case.raw_arguments(out := torch.zeros_like(want))
        assert op(a, b, *rest) is None
        assert_same_bits(out, want)
    with pytest.raises(ValueError, match=r"^a: unsupported layout"):
        op(strided(a), b, *rest)
    with pytest.raises(ValueError, match=r"^b: unsupported layout"):
        op(a, b.contiguous() if dtype == E4M3 else strided(b), *rest)
