"""Refusals stay ValueErrors on a torch that turns C++ exceptions into RuntimeError."""

import pytest
import torch

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime import errors


def failing(message):
    def call():
        raise RuntimeError(message)

    return call


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("hidden: unsupported layout: must start at a multiple of 16 bytes", ValueError),
        ("forced kernel: router_dot cannot run this problem", ValueError),
        ("grouped_moe_gemm could not launch a kernel: out of memory", RuntimeError),
        ("CUDA error: an illegal memory access was encountered", RuntimeError),
    ],
)
def test_only_refusals_get_their_type_back(message, kind, monkeypatch):
    monkeypatch.setattr(errors, "TYPE_IS_LOST", True)
    with pytest.raises(kind) as caught:
        errors.refusing(failing(message))()
    assert type(caught.value) is kind and str(caught.value) == message


def test_a_raw_op_refuses_with_value_error_on_this_torch():
    x, weight = torch.ones(4, 64).bfloat16(), torch.ones(8, 32).bfloat16()
    with pytest.raises(ValueError, match="router_weights: shape"):
        gmg.ops.dsv3_router_gemm_out(x, weight, torch.empty(4, 8))
