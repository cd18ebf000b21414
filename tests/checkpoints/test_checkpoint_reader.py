"""`Checkpoint`: every layout gives its values, and every fault names its file and cause."""

import json
import re
import subprocess
import sys

import pytest
import torch
from checkpoint_cases import (
    BLOCK,
    E4M3,
    INDEX,
    MIXED,
    MODELOPT,
    MXFP4,
    SCHEMES,
    assert_values,
    encoded,
    fp8,
    gpt_oss_mxfp4,
    in_scheme,
    joined,
    separate_layer,
    write,
)

import grouped_moe_gemm as gmg
from grouped_moe_gemm.checkpoints import Checkpoint

LAYER = "model.layers.0.mlp.experts"
UP = f"{LAYER}.2.up_proj.weight"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_gives_its_values_and_stays_packed(scheme, tmp_path, device):
    config, held, values = in_scheme(separate_layer(LAYER), scheme)
    checkpoint = Checkpoint(write(tmp_path, held, scheme=config, shards=3))
    for experts in (None, range(1, 3), range(3, 0, -2)):
        read = checkpoint.read_experts(LAYER, experts, device=device)
        for weight, expected in zip((read.w13, read.w2), joined(values, LAYER), strict=True):
            assert type(weight).__name__ == SCHEMES[scheme][3] and weight.device.type == device
            assert_values(weight, expected[list(experts or range(4))])


@pytest.mark.parametrize("scheme", ["modelopt", "compressed-tensor", "block-fp32", "gptq"])
def test_what_is_read_runs_in_the_layer(scheme, tmp_path, device):
    config, held, values = in_scheme(separate_layer(LAYER), scheme)
    read = Checkpoint(write(tmp_path, held, scheme=config)).read_experts(0, device=device)
    hidden, ids = torch.randn(4, 288).bfloat16(), torch.arange(4)[:, None]
    found = gmg.fused_experts(
        hidden.to(device),
        topk_weights=torch.ones(4, 1, device=device),
        topk_ids=ids.to(device),
        quantize_activations=False,
        **vars(read),
    )
    w13, w2 = joined(values, LAYER)
    gate, up = (w13 @ hidden.float()[..., None]).chunk(2, 1)
    expected = (w2 @ (gate * gate.sigmoid() * up))[..., 0]
    assert ((found.cpu() - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    "names", [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("up_proj", "down_proj")]
)
def test_layers_come_in_order_under_any_spelling(names, tmp_path):
    layers = [f"model.language_model.layers.{index}.moe.experts" for index in (2, 10)]
    tensors = {"visual.patch.weight": torch.randn(4, 3, 2, 2)}
    for layer in layers:
        tensors |= separate_layer(layer, names, (11, 8, 16))
    checkpoint = Checkpoint(str(write(tmp_path, tensors)))
    assert checkpoint.layers == layers and checkpoint.num_experts(-1) == 11
    read = checkpoint.read_experts(1, dtype=torch.float32)
    assert read.w13.dtype == torch.float32 and read.w13_bias is None and not read.interleaved
    assert all(map(torch.equal, (read.w13, read.w2), joined(tensors, layers[1], names)))


@pytest.mark.parametrize("granularity", [None, "tensor", "channel", "block"])
@pytest.mark.parametrize("layout", ["fused", "transposed", "granite", "apart"])
def test_stacked_experts(layout, granularity, tmp_path):
    w13, w2 = torch.randn(3, 320, 288).bfloat16(), torch.randn(3, 288, 160).bfloat16()
    tensors = {
        "fused": {"gate_up_proj": w13, "down_proj": w2},
        "transposed": {"gate_up_proj": w13.mT, "down_proj": w2.mT},
        "granite": {"input_linear.weight": w13, "output_linear.weight": w2},
        "apart": {
            "gate_proj.weight": w13[:, :160],
            "up_proj.weight": w13[:, 160:],
            "down_proj.weight": w2,
        },
    }[layout]
    tensors = {f"moe.{name}": tensor for name, tensor in tensors.items()}
    if layout == "transposed" and granularity == "channel":
        held, values = encoded({k: v.mT for k, v in tensors.items()}, {"": fp8("channel")})
        held, values = ({k: v.mT for k, v in part.items()} for part in (held, values))
    else:
        held, values = encoded(tensors, {"": fp8(granularity)} if granularity else {})
    read = Checkpoint(write(tmp_path, held, scheme=BLOCK)).read_experts("moe", range(1, 3))
    *first, second = (v.mT[1:] if layout == "transposed" else v[1:] for v in values.values())
    assert_values(read.w13, torch.cat(first, 1))
    assert_values(read.w2, second)


def test_gpt_oss_has_biases_and_interleaved_rows(tmp_path):
    shapes = {"gate_up_proj": (4, 64, 128), "down_proj": (4, 64, 64)}
    shapes |= {"gate_up_proj_bias": (4, 128), "down_proj_bias": (4, 64)}
    tensors = {f"{LAYER}.{name}": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    for name, encoders in (("plain", {}), ("packed", {"proj$": gpt_oss_mxfp4})):
        held, values = encoded(tensors, encoders)
        folder = write(tmp_path / name, held, {"model_type": "gpt_oss"}, encoders and MXFP4)
        read = Checkpoint(folder).read_experts(0, range(2, 4))
        w13, w2, w13_bias, w2_bias = (value[2:] for value in values.values())
        assert read.interleaved and isinstance(read.w13, gmg.Mxfp4Weight) == (name == "packed")
        assert_values(read.w13, w13.mT)
        assert_values(read.w2, w2.mT)
        assert torch.equal(read.w13_bias, w13_bias) and torch.equal(read.w2_bias, w2_bias)


def test_what_is_read_outlives_the_file(tmp_path):
    tensors = separate_layer(LAYER)
    read = Checkpoint(write(tmp_path, tensors)).read_experts(0)
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert torch.equal(read.w2, joined(tensors, LAYER)[1])


def test_only_reading_imports_safetensors_and_nothing_imports_transformers(tmp_path, launch):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "import grouped_moe_gemm.integrations._loading\n"
        "from grouped_moe_gemm.checkpoints import Checkpoint\n"
        "print(sorted({'safetensors', 'transformers'} & set(sys.modules)))\n"
        "Checkpoint(sys.argv[1]).read_experts(0)\n"
        "print(sorted({'safetensors', 'transformers'} & set(sys.modules)))\n"
    )
    command = [sys.executable, *launch, script, write(tmp_path, separate_layer(LAYER))]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.stdout.splitlines() == ["[]", "['safetensors']"], run.stderr


def refused(folder, file, cause, error=ValueError):
    with pytest.raises(error, match=f"^{re.escape(str(folder / file))}: .*{cause}"):
        Checkpoint(folder).read_experts(0)


@pytest.mark.parametrize(
    ("scheme", "key", "change", "cause"),
    [
        ("modelopt", UP, None, f"{UP}: is missing"),
        ("modelopt", f"{UP}_scale", None, f"there is no {UP}_scale"),
        ("modelopt", f"{UP}_scale_2", None, f"there is no {UP}_scale_2"),
        ("compressed-nvfp4", f"{UP}_global_scale", None, f"{UP}_global_scale"),
        ("block-fp32", f"{UP}_scale_inv", None, f"{UP}_scale_inv"),
        ("modelopt", UP, lambda t: t[:80], rf"{UP}: shape must be \[160, 288\].*\[80, 288\]"),
        ("modelopt", f"{LAYER}.0.gate_proj.weight", lambda t: t[:80], "0.gate_proj.weight: shape"),
        ("modelopt", UP, lambda t: t.flatten(), f"{UP}: shape must be"),
        ("modelopt", f"{UP}_scale", lambda t: t.T, rf"{UP}_scale: shape must be \[160, 18\]"),
        ("modelopt", f"{UP}_scale_2", lambda t: t.repeat(2), f"{UP}_scale_2: shape must be"),
        ("block-fp32", f"{UP}_scale_inv", lambda t: t.T, r"must be \[2, 3\].*got \[3, 2\]"),
        ("modelopt", f"{UP}_scale", lambda t: t.float(), f"{UP}_scale: dtype must be"),
        ("modelopt", UP, lambda t: t.int(), f"{UP}: dtype must be.*I32"),
        ("block-fp32", UP, lambda t: t.bfloat16(), "must be quantised; got BF16"),
        ("modelopt", f"{UP}_scale", lambda t: (-t.float()).to(E4M3), f"{UP}_scale: every byte"),
        ("compressed-nvfp4", f"{UP}_global_scale", lambda t: 0 * t, "global_scale: .*finite"),
        ("block-fp32", f"{UP}_scale_inv", lambda t: t / 0, f"{UP}_scale_inv: .*finite"),
        ("block-fp32", f"{UP}_scale_inv", lambda t: t[0, 0], f"{UP}: format must be.*got tensor"),
    ],
)
def test_a_faulty_tensor_is_named(scheme, key, change, cause, tmp_path):
    config, held, _ = in_scheme(separate_layer(LAYER), scheme)
    tensor = held.pop(key)
    held |= {key: change(tensor)} if change else {}
    refused(write(tmp_path, held, scheme=config), "model.safetensors", cause)


def test_the_config_shows_that_the_last_expert_is_missing(tmp_path):
    write(tmp_path, separate_layer(LAYER), {"text_config": {"num_experts": 5}})
    refused(tmp_path, "model.safetensors", f"{LAYER}.4.gate_proj.weight: is missing")


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_file_that_is_cut_off(kept, tmp_path):
    shard = write(tmp_path, separate_layer(LAYER), shards=2) / "model-1.safetensors"
    opened_before = Checkpoint(tmp_path)
    shard.write_bytes(shard.read_bytes()[:kept])
    refused(tmp_path, shard.name, "cut off")
    with pytest.raises(ValueError, match=f"{shard.name}: .*cut off"):
        opened_before.read_experts(0)


def test_an_index_that_does_not_match_the_shards(tmp_path):
    folder = write(tmp_path / "model", separate_layer(LAYER), shards=2)
    outside = write(tmp_path, separate_layer(LAYER)) / "model.safetensors"
    places = json.loads((folder / INDEX).read_text())["weight_map"]

    def with_index(**changes):
        (folder / INDEX).write_text(json.dumps({"weight_map": places | changes}))
        return folder

    for shard in ("../model.safetensors", str(outside), "weights.bin"):
        refused(with_index(**{UP: shard}), INDEX, "inside the folder")
    refused(with_index(other="model-0.safetensors"), "model-0.safetensors", "other: is missing")
    refused(with_index(other="x.safetensors"), "x.safetensors", "is missing", FileNotFoundError)
    refused(with_index(other=3), INDEX, "weight_map")
    (folder / INDEX).write_text('{"weight_map": {')
    refused(folder, INDEX, "not valid JSON")


def _group(**weights):
    config = SCHEMES["compressed-block"][0]
    weights = config["config_groups"]["group_0"]["weights"] | weights
    return config | {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "w4afp8"}, "quant_method .*'w4afp8'"),
        ({"bits": 4}, "quant_method .*None"),
        ("fp8", "JSON object"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (MODELOPT | {"group_size": 32}, "group_size must be 16; got 32"),
        (MIXED | {"quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        (BLOCK | {"weight_block_size": [64, 64]}, r"got \[64, 64\]"),
        (_group() | {"format": "pack-quantized"}, "got 'pack-quantized'"),
        (_group() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (_group(type="int"), "num_bits, for the type 'int', must be 4; got 8"),
        (_group(symmetric=False), "symmetric"),
        (_group(strategy="group"), "got 'group'"),
        (_group(block_structure=[1, 128]), "block_structure"),
    ],
)
def test_an_unknown_scheme(config, cause, tmp_path):
    write(tmp_path, separate_layer(LAYER, sizes=(1, 8, 8)), scheme=config)
    refused(tmp_path, "config.json", f"unknown quantisation scheme: .*{cause}")


def test_quantised_tensors_need_a_scheme_that_explains_them(tmp_path):
    config, held, _ = in_scheme(separate_layer(LAYER), "modelopt")
    refused(write(tmp_path, held), "model.safetensors", "names a quantisation scheme")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "INT8"}}')
    refused(tmp_path, "hf_quant_config.json", "got 'INT8'")
    held[UP.replace("weight", "pre_quant_scale")] = torch.ones(288)
    refused(write(tmp_path / "awq", held, scheme=config), "model.safetensors", "pre_quant_scale")


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"^folder: "):
        Checkpoint(tmp_path / "nowhere")
    refused(tmp_path, "config.json", "is missing", FileNotFoundError)
    checkpoint = Checkpoint(write(tmp_path, separate_layer(LAYER)))
    for name, value in [
        ("layer", 1),
        ("layer", "model.layers.0"),
        ("experts", range(2, 5)),
        ("experts", range(-1, 2)),
        ("experts", range(0)),
        ("experts", [0]),
        ("dtype", torch.int8),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: must .*; got {re.escape(repr(value))}"):
            checkpoint.read_experts(**{"layer": 0, name: value})
