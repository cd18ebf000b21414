"""Small transformers models with packed experts, and how to compare them."""

import pytest
import torch
from checkpoint_cases import in_scheme, saved, small_model, write

from grouped_moe_gemm.integrations.transformers import from_pretrained

pytest.importorskip("transformers")
IDS = torch.arange(3, 27).view(2, 12)


def load(folder, quantize=None, device="cpu", **options):
    return from_pretrained(folder, quantize, device=device, progress=False, **options)


def packed_model(folder, how="nvfp4", family="qwen3_moe", device="cpu", **sizes):
    """A new random one. `how` is a value of `quantize`, or the name of a checkpoint's scheme."""
    config, tensors = saved(small_model(family, **sizes), folder / "plain")
    if how in (None, "nvfp4", "fp8", "mxfp4", "int4"):
        return load(folder / "plain", how, device)
    scheme, held, _ = in_scheme(tensors, how)
    return load(write(folder / "source", held, config, scheme), device=device)


def packed_in(model):
    return {n: p.quantized for n, p in model.named_parameters() if hasattr(p, "quantized")}


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS.to(model.device), use_cache=False).logits


def assert_same_model(model, reference):
    """Bit for bit: the state, the kinds of the packed weights, and the logits."""
    found, expected = model.state_dict(), reference.state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
    kinds = [
        {name: (type(w), getattr(w, "granularity", None)) for name, w in packed_in(one).items()}
        for one in (model, reference)
    ]
    assert kinds[0] == kinds[1]
    if model.can_generate() and model.device == reference.device:
        assert torch.equal(logits(model), logits(reference))
