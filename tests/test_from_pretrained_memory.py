"""Loading peaks at the loaded model plus one layer.

As a script, it prints the resident bytes that loading each folder peaks at and ends with.
"""

import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoint_cases import in_scheme, saved, small_model, write

from grouped_moe_gemm.integrations.transformers import from_pretrained

LAYERS, EXPERTS, HIDDEN, INNER = 3, 32, 256, 256
LAYER_VALUES = 3 * EXPERTS * HIDDEN * INNER
# The folder, `quantize`, and a loaded expert weight's bytes for each value.
CASES = [("plain", None, 2), ("plain", "fp8", 1), ("plain", "nvfp4", 9 / 16)]
CASES += [("packed", None, 9 / 16), ("stacked", "fp8", 1)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "num_experts": EXPERTS}
    model = small_model("qwen3_moe", moe_intermediate_size=INNER, **sizes)
    config, tensors = saved(model, root / "plain")
    scheme, held, _ = in_scheme(tensors, "modelopt")
    write(root / "packed", held, config, scheme)
    write(root / "stacked", model.state_dict(), config)
    config, tensors = saved(small_model("qwen3_moe"), root / "small-plain")
    scheme, held, _ = in_scheme(tensors, "modelopt")
    write(root / "small-packed", held, config, scheme)
    return root


def assert_within_a_layer(peak, kept, bytes_per_value):
    layer = LAYER_VALUES * bytes_per_value
    assert LAYERS * layer <= kept + 2**20 and kept < (LAYERS + 1) * layer
    assert peak - kept < layer


def test_peak_of_resident_memory(folders, launch):
    if not os.access("/proc/self/clear_refs", os.W_OK) or "VmHWM" not in _status():
        pytest.skip("this kernel keeps no peak of resident memory that can be reset")
    # With a fixed threshold, glibc hands large freed tensors back at once.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "1048576", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launch, __file__, folders]
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    for line, case in zip(run.stdout.splitlines(), CASES, strict=True):
        assert_within_a_layer(*json.loads(line), case[2])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "quantize", "bytes_per_value"), CASES)
def test_peak_of_gpu_memory(name, quantize, bytes_per_value, folders):
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = from_pretrained(folders / name, quantize, device="cuda")
    peak, kept = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    assert model.device.type == "cuda"
    assert_within_a_layer(peak, kept, bytes_per_value)


def _status():
    found = re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text())
    return {name: 1024 * int(size) for name, size in found}


def _measure(folder, quantize):
    # A small model comes first, so that imports and pages of code do not count.
    small = "small-packed" if folder.name == "packed" else "small-plain"
    from_pretrained(folder.with_name(small), quantize, progress=False)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = _status()["VmRSS"]
    model = from_pretrained(folder, quantize, progress=False)
    after = _status()
    del model
    return [after["VmHWM"] - before, after["VmRSS"] - before]


if __name__ == "__main__":
    for name, quantize, _ in CASES:
        print(_measure(Path(sys.argv[1]) / name, quantize))
