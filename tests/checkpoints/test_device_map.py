"""`from_pretrained` with a `device_map`, and models with offloaded layers."""

import re
from pathlib import Path

import pytest
import torch
from packed_cases import IDS, assert_same_model, load, logits, packed_model
from torch.nn.modules.module import register_module_forward_hook

pytest.importorskip("accelerate")
LAYER = "model.layers.1"


@pytest.fixture(autouse=True)
def no_whole_blocks():
    """A model with accelerate's hooks runs transformers' router, so its reference must too."""
    with register_module_forward_hook(lambda *_: None):
        yield


def offloaded(folder, quantize, device="cpu", away="disk"):
    device_map = {"model.embed_tokens": device, "model.layers.0": device, LAYER: away}
    device_map |= dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], device)
    options = {"device_map": device_map, "offload_folder": folder / "offload"}
    return load(folder / "plain", quantize, None, **options)


def on_meta(model):
    return {name for name, parameter in model.named_parameters() if parameter.is_meta}


@pytest.mark.parametrize(
    ("quantize", "family"),
    [(None, "mixtral"), ("nvfp4", "deepseek_v3"), ("fp8", "granitemoe"), ("mxfp4", "gpt_oss")],
)
@pytest.mark.parametrize("away", ["disk", "cpu"])
def test_an_offloaded_layer_runs_and_is_saved(quantize, family, away, device, tmp_path):
    whole = packed_model(tmp_path, quantize, family, device)
    model = offloaded(tmp_path, quantize, device, away)
    expected = {name for name, _ in whole.named_parameters() if LAYER in name and away != device}
    for _ in range(2):
        assert_same_model(model, whole)
        assert on_meta(model) == expected
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(load(tmp_path / "saved", device=device), whole)


def test_what_is_on_disk_is_mapped_from_files_that_nobody_has_to_delete(tmp_path):
    packed_model(tmp_path)
    codes = offloaded(tmp_path, "nvfp4").state_dict()[f"{LAYER}.mlp.experts.down_proj.codes"]
    pattern = rf"^(\w+)-(\w+) .* {re.escape(str(tmp_path))}/offload/\S+ \(deleted\)$"
    ranges = re.findall(pattern, Path("/proc/self/maps").read_text(), re.M)
    assert any(int(start, 16) <= codes.data_ptr() < int(end, 16) for start, end in ranges)
    assert not list((tmp_path / "offload").iterdir())


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_reaches_the_offloaded_layers(assign, tmp_path):
    _, other = packed_model(tmp_path), packed_model(tmp_path / "other")
    model = offloaded(tmp_path, "nvfp4")
    model.load_state_dict(other.state_dict(), assign=assign)
    assert_same_model(model, other)
    assert on_meta(model)


def test_gradients_pass_through_a_layer_on_disk_which_is_frozen(tmp_path):
    whole, model = packed_model(tmp_path), offloaded(tmp_path, "nvfp4")
    for one in (whole, model):
        one(input_ids=IDS, labels=IDS).loss.backward()
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == (LAYER not in name and "experts" not in name)
        if parameter.requires_grad:
            assert torch.equal(parameter.grad, whole.get_parameter(name).grad)


def test_a_whole_model_with_tied_weights_may_be_on_disk(tmp_path):
    whole = packed_model(tmp_path, "int4", "granitemoe")
    model = load(tmp_path / "plain", "int4", None, device_map="disk", offload_folder=tmp_path)
    assert torch.equal(model(IDS).logits, logits(whole))
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(load(tmp_path / "saved"), whole)


@pytest.mark.parametrize("stored", [False, True])
def test_an_automatic_map_counts_experts_at_their_packed_size(stored, tmp_path):
    whole = packed_model(tmp_path, num_experts=64, num_hidden_layers=4)
    whole.save_pretrained(tmp_path / "packed")
    limit = {"cpu": int(1.4 * whole.get_memory_footprint())}  # with room to bring a layer in
    options = {"device_map": "auto", "max_memory": limit, "offload_folder": tmp_path}
    source = (tmp_path / "packed", None) if stored else (tmp_path / "plain", "nvfp4")
    model = load(*source, None, **options)
    assert model.hf_device_map == {"": "cpu"}
    assert_same_model(model, whole)
    assert "disk" in load(tmp_path / "plain", None, None, **options).hf_device_map.values()


@pytest.mark.parametrize("form", [str, torch.device, lambda name: {"": name}])
def test_a_map_of_one_device_keeps_whole_blocks(form, device, tmp_path):
    whole = packed_model(tmp_path, device=device)
    model = load(tmp_path / "plain", "nvfp4", None, device_map=form(device))
    assert hasattr(model.model.layers[0].mlp, "_recipe") and not hasattr(model, "_hf_hook")
    assert_same_model(model, whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "everywhere"}, "device_map: must be one usable device; got 'everywhere'"),
        ({"device_map": {"model": "cpu"}}, "device_map: must place every tensor.*lm_head.weight"),
        ({"device_map": {"": "cpu", LAYER: "disk"}}, f"offload_folder: must be given.*{LAYER}"),
        ({"device_map": "auto", "device": "cpu"}, "device_map: must be None where device"),
        ({"device_mesh": [0, 1]}, "device_mesh: must be a DeviceMesh with one axis"),
    ],
)
def test_bad_placements_are_refused(options, message, tmp_path):
    packed_model(tmp_path, None)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "plain", **{"device": None} | options)
