"""Calls in CUDA contexts other than the primary one, and on threads that have none yet."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from _source_loader import ROOT
from checking import assert_same_bits
from layer_cases import Layer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("sms", [8, 32])
def test_calls_stay_in_a_green_context_and_finish_with_the_same_bits(sms, launch):
    """In a process of its own, since a lost context or a hang would spoil later tests."""
    command = [sys.executable, *launch, ROOT / "tests" / "support" / "green_context.py", str(sms)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr


def test_a_threads_first_cuda_call_may_be_ours():
    layer = Layer.random("dense", 256, 128, 4, "cuda")
    inputs = layer.inputs(300, 2)
    want = layer.experts(*inputs)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(layer.experts, *inputs).result(), want)
