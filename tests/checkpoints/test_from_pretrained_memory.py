"""Loading peaks at the loaded model plus one layer, by the count of PyTorch's allocators."""

import gc
from itertools import accumulate

import pytest
import torch
from checkpoint_cases import in_scheme, saved, small_model, write

from grouped_moe_gemm.integrations.transformers import from_pretrained

LAYERS, EXPERTS, HIDDEN, INNER = 3, 32, 128, 128


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "num_experts": EXPERTS}
    model = small_model("qwen3_moe", moe_intermediate_size=INNER, **sizes)
    config, tensors = saved(model, root / "plain")
    scheme, held, _ = in_scheme(tensors, "modelopt")
    write(root / "packed", held, config, scheme)
    write(root / "stacked", model.state_dict(), config)
    return root


def measured_on_the_cpu(load):
    """(the model, the peak in bytes, the bytes that stay)."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        model = load()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = list(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
    return model, max(held), held[-1]


def measured_on_the_gpu(load):
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    model = load()
    after = torch.cuda.memory_stats()
    return model, *(after[f"requested_bytes.all.{key}"] - before for key in ("peak", "current"))


@pytest.mark.parametrize(
    ("name", "quantize", "bytes_per_value"),
    [
        ("plain", None, 2),
        ("plain", "nvfp4", 9 / 16),
        ("plain", "int4", 33 / 64),
        ("stacked", "fp8", 1),
        ("packed", None, 9 / 16),
    ],
)
def test_the_peak_is_within_one_loaded_layer(name, quantize, bytes_per_value, folders, device):
    measured = measured_on_the_gpu if device == "cuda" else measured_on_the_cpu
    gc.collect()
    model, peak, kept = measured(lambda: from_pretrained(folders / name, quantize, device=device))
    layer = 3 * EXPERTS * HIDDEN * INNER * bytes_per_value
    dense = sum(p.nbytes for key, p in model.named_parameters() if ".experts." not in key)
    assert kept == pytest.approx(LAYERS * layer + dense, rel=0.01)
    assert peak - kept < layer
