"""Checkpoints that compressed-tensors and ModelOpt write load to the values that they mean."""

import copy

import pytest
import torch
from checkpoint_cases import assert_values, joined, safetensors, saved, small_model, write
from torch import nn

from grouped_moe_gemm.checkpoints import Checkpoint
from grouped_moe_gemm.integrations.transformers import from_pretrained

LAYER = "model.layers.0.mlp.experts"
SIZES = {"num_hidden_layers": 1, "hidden_size": 256, "moe_intermediate_size": 128}
ROUNDING = 2**-7  # one step of BF16, in which both writers dequantise


def uneven_model():
    model = small_model("qwen3_moe", **SIZES).eval()
    model.model.layers[0].mlp.experts.gate_up_proj.data[:, 128:] *= 7
    return model


def assert_loads_to(folder, values, kind):
    model, read = from_pretrained(folder), Checkpoint(folder).read_experts(0)
    experts = model.get_submodule(LAYER)
    w13, w2 = joined(values, LAYER)
    for weight in (read.w13, experts.gate_up_proj.quantized):
        assert type(weight).__name__ == kind
        assert_values(weight, w13, ROUNDING)
    for weight in (read.w2, experts.down_proj.quantized):
        assert_values(weight, w2, ROUNDING)
    dense = [name for name in values if "self_attn" in name]
    assert len(dense) == 4
    for name in dense:
        assert_values(model.get_parameter(name).data, values[name], ROUNDING)


def linear_layers(tensors):
    """A module with an nn.Linear for each projection, as llm-compressor makes before it starts."""
    root = nn.Module()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        *path, last, _ = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        parent.add_module(last, nn.Linear(*tensors[name].shape[::-1], bias=False))
        getattr(parent, last).weight = nn.Parameter(tensors.pop(name))
    return root


@pytest.mark.filterwarnings("error:.*has no place")
@pytest.mark.parametrize(
    ("preset", "kind"),
    [
        ("NVFP4", "Nvfp4Weight"),
        ("NVFP4A16", "Nvfp4Weight"),
        ("MXFP4A16", "Mxfp4Weight"),
        ("FP8", "Fp8Weight"),
        ("FP8_DYNAMIC", "Fp8Weight"),
        ("FP8_BLOCK", "Fp8Weight"),
    ],
)
def test_compressed_tensors(preset, kind, tmp_path):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config, rest = saved(uneven_model(), tmp_path / "plain")
    root = linear_layers(rest)
    recipe = quantization.QuantizationConfig(config_groups={preset: ["Linear"]})
    quantization.apply_quantization_config(root, recipe)
    layers = {name: part for name, part in root.named_modules() if isinstance(part, nn.Linear)}
    for layer in layers.values():
        down, across = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.data.view(down, -1, across, layer.in_features // across)
        low, high, factor = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(layer, "weight_global_scale"):
            factor = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scale, _ = calculate_qparams(low, high, layer.quantization_scheme.weights, factor)
        layer.weight_scale.data.copy_(scale.view(layer.weight_scale.shape))
        layer.quantization_status = quantization.QuantizationStatus.FROZEN
    compressor = compressors.ModelCompressor.from_pretrained_model(root)
    compressor.compress_model(root)
    held = copy.deepcopy(root.state_dict())
    compressor.update_config(write(tmp_path / "packed", rest | held, config, shards=2))
    if kind == "Nvfp4Weight":
        gate, up = (held[f"{LAYER}.0.{role}_proj.weight_global_scale"] for role in ("gate", "up"))
        assert gate > 4 * up

    compressor.decompress_model(root)
    values = {f"{name}.weight": layer.weight.data for name, layer in layers.items()}
    assert_loads_to(tmp_path / "packed", values, kind)


@pytest.mark.filterwarnings("error:.*has no place")
@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        ("MXFP4_DEFAULT_CFG", "Mxfp4Weight"),
        ("W4A8_MXFP4_FP8_CFG", "Mxfp4Weight"),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "Fp8Weight"),
    ],
)
def test_modelopts_other_recipes_give_the_weights_that_were_quantised(recipe, kind, tmp_path):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model = uneven_model()
    model.config.architectures = [type(model).__name__]
    model.set_experts_implementation("eager")
    original = model.get_submodule(LAYER).gate_up_proj.detach().float()
    settings = copy.deepcopy(getattr(quantization, recipe))
    quantization.quantize(model, settings, lambda model: model(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=tmp_path)
    loaded = from_pretrained(tmp_path).get_submodule(LAYER).gate_up_proj.quantized
    for weight in (loaded, Checkpoint(tmp_path).read_experts(0).w13):
        assert type(weight).__name__ == kind
        errors = (weight.dequantize(torch.float32) - original).norm(dim=-1)
        assert (errors < 0.2 * original.norm(dim=-1)).all()


@pytest.mark.filterwarnings("error:.*has no place")
@pytest.mark.parametrize("recipe", ["NVFP4", "FP8", "MIXED_PRECISION"])
def test_modelopt(recipe, tmp_path):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = uneven_model()
    model.config.architectures = [type(model).__name__]
    model.set_experts_implementation("eager")
    settings = quantization.FP8_DEFAULT_CFG if recipe == "FP8" else quantization.NVFP4_DEFAULT_CFG
    settings = copy.deepcopy(settings)
    if recipe == "MIXED_PRECISION":
        settings["quant_cfg"] += [
            {"quantizer_name": f"*self_attn*{side}_quantizer", "cfg": {"num_bits": (4, 3)}}
            for side in ("weight", "input")
        ]
    quantization.quantize(model, settings, lambda model: model(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=tmp_path)
    assert f'"quant_algo": "{recipe}"' in (tmp_path / "hf_quant_config.json").read_text()

    held, values = safetensors.load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in held if name.endswith("_proj.weight")]:
        data, scale = held[name], held[f"{name}_scale"]
        if data.dtype == torch.uint8:
            shape = torch.Size((len(data), 2 * data.shape[1]))
            values[name] = NVFP4QTensor(shape, torch.bfloat16, data).dequantize(
                scale=scale, double_scale=held[f"{name}_scale_2"], block_sizes={-1: 16}
            )
        else:
            values[name] = FP8QTensor(data.shape, torch.float32, data).dequantize(scale=scale)
    assert_loads_to(tmp_path, values, "Fp8Weight" if recipe == "FP8" else "Nvfp4Weight")
