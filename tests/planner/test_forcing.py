"""A forced kernel runs, or the test that forced it fails."""

import pytest
import torch
from grouped_cases import Case
from layer_cases import Layer

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._runtime.forcing import forced_kernel, registered_kernels


def test_names_are_distinct():
    names = [*_C.PATHS, *(kernel.name for kernel in registered_kernels())]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("name", ["", "prefil", "gemm_tma", "single_nvfp4_float32"])
def test_an_unknown_name_raises(name):
    with pytest.raises(ValueError, match="must be a registered kernel"), forced_kernel(name):
        pass


def test_a_kernel_that_cannot_run_the_problem_raises_and_writes_nothing(device):
    kernel = next(k for k in _C.gemm_kernels() if k.dtype == "float16")
    case = Case.small("k", device)
    out = torch.zeros_like(case.run())
    with pytest.raises(ValueError, match="cannot run"), forced_kernel(kernel.name):
        case.run(out=out)
    assert not out.any()


def test_a_kernel_of_a_family_that_the_call_never_asks_raises(device):
    with pytest.raises(ValueError, match="no call took"), forced_kernel(_C.tile_kernels()[0].name):
        Case.small("m", device).run()


@pytest.mark.parametrize(("name", "fp32"), [("router_dot", True), ("router_dot_fp32", False)])
def test_a_router_kernel_takes_only_its_own_type_of_weight(name, fp32, device):
    x = torch.ones(1, 64, device=device).bfloat16()
    with pytest.raises(ValueError, match="cannot run"), forced_kernel(name):
        gmg.dsv3_router_gemm(x, x.float() if fp32 else x)


def test_a_path_that_cannot_take_the_layer_raises(device):
    layer = Layer.random("dense", 64, 7, 2, device)
    with pytest.raises(ValueError, match="prefill cannot run"), forced_kernel("prefill"):
        layer.experts(*layer.inputs(300, 2))
    layer.check_experts(*layer.inputs(300, 2))
