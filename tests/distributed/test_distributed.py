"""Groups of processes give one process's results and gradients. The cases are listed in
tests/support; a test starts its group once and runs them all."""

import re

import pytest
import torch
import torch.distributed as dist
from _source_loader import ROOT
from ranks import TORCHRUN, assert_cases_pass, run_together

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


@pytest.mark.parametrize(
    ("ranks", "device", "backend"),
    [
        (2, "cpu", "gloo"),
        (4, "cpu", "gloo"),
        pytest.param(2, "cuda", "gloo", marks=pytest.mark.gpu),
        pytest.param(1, "cuda", "nccl", marks=pytest.mark.gpu),
    ],
)
def test_a_group_gives_one_processs_results_and_gradients(ranks, device, backend, launch, tmp_path):
    from distributed_cases import cases

    assert_cases_pass(cases, launch, tmp_path, ranks, device, backend)


@pytest.mark.parametrize(
    ("ranks", "device", "backend"),
    [
        (1, "cpu", "gloo"),
        (2, "cpu", "gloo"),
        (4, "cpu", "gloo"),
        pytest.param(1, "cuda", "nccl", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("module", ["dtensor_cases", "sharded_model_cases"])
def test_sharding_on_a_mesh_matches_one_process(module, ranks, device, backend, launch, tmp_path):
    assert_cases_pass(pytest.importorskip(module).cases, launch, tmp_path, ranks, device, backend)


def test_the_example_trains_under_torchrun(device, launch, tmp_path):
    example = [*launch, ROOT / "examples" / "expert_parallel.py", "--device", device]
    (output,) = run_together([TORCHRUN + example], tmp_path)
    assert "rank 0: experts [0, 1, 2, 3]" in output and "rank 1: experts [4, 5, 6]" in output
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2


def test_torchtitans_module_trains_on_our_gemm_as_on_its_own(launch, tmp_path):
    pytest.importorskip("torchtitan")
    example = [*launch, ROOT / "examples" / "torchtitan_moe.py"]
    (output,) = run_together([TORCHRUN + example], tmp_path)
    assert [float(one) < 0.01 for one in re.findall(r"within (\S+)", output)] == [True, True]
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2


def test_a_call_needs_a_process_group(gmg):
    from grouped_moe_gemm.distributed import local_experts, tensor_parallel

    with pytest.raises(ValueError, match=r"group: needs torch\.distributed\.init_process_group"):
        local_experts(8)
    with pytest.raises(ValueError, match="group: needs"):
        tensor_parallel(*[torch.zeros(1)] * 5)


def test_slicing_works_in_a_torch_without_distributed(launch, tmp_path):
    script = tmp_path / "without.py"
    script.write_text(
        "import sys, torch\n"
        "bare = torch.distributed = sys.modules['torch.distributed'] = type(sys)('distributed')\n"
        "bare.is_available = lambda: False\n"
        "for name in [n for n in sys.modules if n.startswith('grouped_moe_gemm.distributed')]:\n"
        "    del sys.modules[name]\n"
        "from grouped_moe_gemm.distributed import local_experts, slice_experts\n"
        "print(slice_experts(torch.arange(5), local_experts(5, rank=1, world_size=2)).tolist())\n"
        "try:\n"
        "    local_experts(5)\n"
        "except RuntimeError as error:\n"
        "    print(error, 'torch._dynamo' in sys.modules)\n"
    )
    (output,) = run_together([[*launch, script]], tmp_path)
    assert "[3, 4]\nthis build of torch has no torch.distributed False\n" in output
