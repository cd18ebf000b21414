"""The spellings in `compat`."""

import pytest
import torch
from checking import assert_rows_close
from layer_cases import LIMIT, Layer
from weight_cases import both_dtypes, exact_group_gemm, random_weight

from grouped_moe_gemm import compat


@both_dtypes
@pytest.mark.parametrize("name", ["moe_decode_fused", "moe_decode_cutlass"])
def test_one_token_goes_through_experts_already_picked(name, dtype, device):
    layer = Layer.random("dense", 128, 72, 8, device, dtype)
    hidden, weights, ids = layer.inputs(1, 4)
    w13, w2 = (weight[ids[0]] for weight in layer.weights)
    for given in (weights[0], weights.to(dtype)):
        got = getattr(compat, name)(hidden, w13, w2, given)
        assert_rows_close(got, layer.exact(hidden, given, ids), LIMIT)


@pytest.mark.parametrize("name", ["moe_group_gemm", "moe_expert_gemm", "group_gemm"])
def test_each_spelling_of_the_group_gemm(name, device):
    weight, x = random_weight("dense", 3, 40, 64, device), torch.randn(9, 64).bfloat16()
    given = x.to(device), weight.given, torch.tensor([4, 0, 5], device=device)
    for n in [(), (40,)]:
        assert_rows_close(getattr(compat, name)(*given, *n), exact_group_gemm(x, weight, [4, 0, 5]))


@both_dtypes
@pytest.mark.parametrize("rows", [(0,), (1,), (4,), (32,), (150,), (2, 3), ()], ids=str)
def test_hgemm_and_linear_differ_only_in_the_weights_order(rows, dtype, device):
    a, b = (torch.randn(shape).to(device, dtype) for shape in [(*rows, 200), (200, 136)])
    exact = a.double() @ b.double()
    assert_rows_close(compat.hgemm(a, b), exact)
    assert_rows_close(compat.linear(a, b.T.contiguous()), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [17, 40, 64])
@pytest.mark.parametrize("n", [8320, 9472, 35_080])
def test_a_few_rows_by_many_columns(rows, n):
    a, b = (
        torch.randn(shape, dtype=torch.half, device="cuda") for shape in [(rows, 584), (584, n)]
    )
    exact = a.double() @ b.double()
    assert_rows_close(compat.hgemm(a, b), exact)
    assert_rows_close(compat.linear(a, b.T.contiguous()), exact)


def test_the_back_end_is_named():
    assert compat.get_backend() == ("cuda" if torch.cuda.is_available() else "cpu")


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("named", "function", "args"),
    [
        ("hidden", "moe_decode_fused", (ones(2, 8), ones(3, 8, 8), ones(3, 8, 4), ones(3))),
        ("topk_weights", "moe_decode_fused", (ones(1, 8), ones(3, 8, 8), ones(3, 8, 4), ones(2))),
        ("n", "group_gemm", (ones(2, 8), ones(1, 4, 8), ones(1).int(), 8)),
        ("b", "hgemm", (ones(2, 8), ones(4, 8))),
        ("weight", "linear", (ones(2, 8), ones(8, 4))),
        ("a and b", "hgemm", (ones(2, 8).float(), ones(8, 4).float())),
    ],
)
def test_a_bad_argument_is_named(named, function, args):
    with pytest.raises(ValueError, match=rf"^{named}: "):
        getattr(compat, function)(*args)
