"""What calls would launch on several GPUs, by a mock of the CUDA runtime. No kernel runs."""

import json
import subprocess
import sys

import _source_loader
import mock_gpu
import pytest
from launch_sweep import GPUS


@pytest.fixture(scope="module")
def sweep(pytestconfig):
    if pytestconfig.getoption("--backend") != "source":
        pytest.skip("the mock links the checkout's objects")
    if mock_gpu.build() is None:
        pytest.skip("the build was made elsewhere, and has no objects")
    command = [sys.executable, _source_loader.ROOT / "tests" / "support" / "launch_sweep.py"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("gpu", GPUS)
def test_no_valid_call_is_refused_or_asks_more_than_the_gpu_has(sweep, gpu):
    assert sweep["gpus"][gpu]["launched"] and not sweep["gpus"][gpu]["failures"]


@pytest.mark.parametrize("gpu", GPUS)
def test_hoppers_kernels_run_on_hopper_alone(sweep, gpu):
    launched = sweep["gpus"][gpu]["launched"]
    assert any("sm90" in kernel for kernel in launched) == (GPUS[gpu][0] == 90)


@pytest.mark.parametrize("gpu", GPUS)
def test_explain_lists_the_launches_that_a_layer_makes(sweep, gpu):
    assert sweep["gpus"][gpu]["unexplained"] == []


def test_the_planner_picks_every_compiled_kernel_for_some_call(sweep):
    launched = {kernel for gpu in sweep["gpus"].values() for kernel in gpu["launched"]}
    assert set(sweep["compiled"]) - launched == set()
