"""`torch.library.opcheck` on every operator in the namespace, with the arguments of real calls."""

import re
from functools import cache

import pytest
import torch
from call_cases import CALLS, arguments, call, has_gradients, parts
from checking import assert_same_bits
from nvfp4_cases import TileCase
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from weight_cases import E4M3

import grouped_moe_gemm as gmg
from grouped_moe_gemm._linear_experts.stacked import stacked_experts
from grouped_moe_gemm._runtime.library import NAMESPACE, _operator
from grouped_moe_gemm.integrations._halves import moe_with_halves
from grouped_moe_gemm.integrations._unfused import _through_quantized

REGISTERED = sorted(
    name.removeprefix(f"{NAMESPACE}::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith(f"{NAMESPACE}::")
)
ALWAYS_RAISES = "_refuse_backward"
CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


class Recorder(TorchDispatchMode):
    """Keeps the arguments of each operator's first call, also from inside other operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != NAMESPACE or op._opname.endswith("_out"):
            result = op(*args, **kwargs or {})
        else:
            with self:
                result = op.redispatch(CPU, *args)
        if op.namespace == NAMESPACE:
            self.calls.setdefault(op._opname, args)
        return result


def call_everything():
    x, w = torch.randn(6, 128).bfloat16(), torch.randn(2, 32, 128).bfloat16()
    offs, counts = torch.tensor([2, 6]), torch.tensor([2, 4])
    gmg.grouped_mm(x, w.mT, offs, bias=w[:, :, 0].contiguous())
    gmg.grouped_mm(x.clone().requires_grad_(), w.mT, offs)
    (x8, x_scale), (w8, w_scale) = gmg.quantize_fp8(x), gmg.quantize_fp8(w)
    gmg.scaled_grouped_mm(x8, w8.mT, x_scale, w_scale, offs)
    gmg.quantize_nvfp4(x)
    gmg.compat.linear(x, w[0])
    gmg.grouped_nvfp4_gemm_bf16(**TileCase.random(16, 136, 320, 3, 4, "cpu").arguments())
    for function in CALLS:
        given = arguments(function, "cpu")
        call(function, given)
        if has_gradients(function):
            next(iter(given.values())).requires_grad_()
            parts(call(function, given))[0].sum().backward()
    half = gmg.Fp8Weight.quantize(w)
    for weight in (gmg.Fp8Weight.quantize(w, "channel"), gmg.concat_gate_up(half, half)):
        gmg.moe_group_gemm(x, weight, counts, quantize_activations=True)
    _through_quantized(x[:, :32].contiguous(), offs, 128, *half.raw_arguments)
    lists = [list(w.repeat(2, 1, 1) / 8), list(w.mT.contiguous() / 8), [], []]
    slots = torch.rand(6, 1), torch.randint(2, (6, 1))
    stacked_experts("silu", x, *slots, lists)
    gmg.fused_experts(x, w.repeat(1, 2, 1) / 8, w.mT / 8, *slots, precision="fp8")
    gate, up, down = *(w / 8), w[:1].mT.contiguous() / 8
    layer = x, w[:, 0] / 8, w.repeat(1, 2, 1) / 8, None, None, w.mT.contiguous() / 8, None, None
    options = 0, torch.inf, 1.0, 0.0, None, None, False, False, None, False
    moe_with_halves(gate, up, down, None, *layer, *gmg.Routing(1).raw_arguments, *options)
    stacked_experts("silu", x.requires_grad_(), *slots, lists).sum().backward()


@cache
def recorded():
    with Recorder() as recorder:
        call_everything()
    return recorder.calls


def arguments_of(name, device):
    """A raw op's checking, validating, planning and copying twins take its arguments."""
    source = re.sub("^_(check|validate|plan|any_layout)_", "", name)
    assert source in recorded(), f"call_everything() must reach {source}"
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device, copy=True), recorded()[source]
    )


@pytest.mark.parametrize("name", [name for name in REGISTERED if name != ALWAYS_RAISES])
def test_the_schema_and_the_fake_kernel_are_true(name, device):
    if name.startswith("_check_") and device == "cuda":
        pytest.skip("it is registered for the CPU alone")
    op, args = _operator(name), arguments_of(name, device)
    tests = ["test_autograd_registration", "test_faketensor"]
    # Planning and validating need real sizes, and are never traced. A copying twin is traced alike
    # on any device.
    if not name.startswith(("_plan_", "_validate_", *["_any_layout_"] * (device == "cuda"))):
        tests.append("test_aot_dispatch_dynamic")
    if any(torch.is_tensor(x) and x.dtype == E4M3 for x in tree_leaves(args)):
        # torch's test of a schema cannot compare FP8 tensors, so this does its work.
        op(*args)
        declared = zip(op._schema.arguments, args, arguments_of(name, device), strict=False)
        for argument, after, before in declared:
            if torch.is_tensor(after) and not argument.is_write:
                assert_same_bits(after, before)
    else:
        tests.append("test_schema")
    assert torch.library.opcheck(op, args, test_utils=tests) == dict.fromkeys(tests, "SUCCESS")


def test_the_operator_that_refuses_a_backward_pass_traces_and_then_raises(device):
    op, like = _operator(ALWAYS_RAISES), torch.ones(2, 3, device=device)
    gradient = like.sum(0)
    with FakeTensorMode() as mode:
        assert op(mode.from_tensor(gradient), mode.from_tensor(like)).shape == like.shape
    with pytest.raises(NotImplementedError):
        op(gradient, like)


def test_the_list_of_operators_holds_the_public_ones():
    assert {name for name in gmg.ops.__all__ if name.endswith("_out")} < set(REGISTERED)
