"""Checkpoints that the quantisers' own libraries write load to the values that they mean."""

import copy
import importlib.util
import sys

import pytest
import torch
from checkpoint_cases import AWQ, assert_values, joined, safetensors, saved, small_model, write
from int4_cases import random_codes, values_of
from torch import nn

from grouped_moe_gemm.checkpoints import Checkpoint
from grouped_moe_gemm.integrations.transformers import from_pretrained

LAYER = "model.layers.0.mlp.experts"
SIZES = {"num_hidden_layers": 1, "hidden_size": 256, "moe_intermediate_size": 128}
ROUNDING = 2**-7  # one step of BF16, in which both writers dequantise
# A preset, changes to its weights, and a format in place of the one that it would get.
INT4_RECIPES = {
    "W4AFP8": ("W4AFP8", {}, None),
    "W4AFP8-packed": ("W4AFP8", {}, "pack-quantized"),
    "W4A8-zeros": ("W4A8", {"symmetric": False, "group_size": 64}, None),
    "channel": ("W4A16_ASYM", {"strategy": "channel", "group_size": None}, None),
    "actorder": ("W4A16", {"actorder": "weight", "group_size": 32}, None),
}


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
        *[(preset, "Int4Weight") for preset in ("W4A16", "W4A16_ASYM", "W4A8", *INT4_RECIPES)],
    ],
)
def test_compressed_tensors(preset, kind, tmp_path):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config, rest = saved(uneven_model(), tmp_path / "plain")
    root = linear_layers(rest)
    preset, changes, format = INT4_RECIPES.get(preset, (preset, {}, None))
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    recipe = quantization.QuantizationConfig(config_groups={preset: scheme})
    quantization.apply_quantization_config(root, recipe)
    layers = {name: part for name, part in root.named_modules() if isinstance(part, nn.Linear)}
    for layer in layers.values():
        down, across = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.data.view(down, -1, across, layer.in_features // across)
        low, high, factor = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(layer, "weight_global_scale"):
            factor = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scale, zeros = calculate_qparams(low, high, layer.quantization_scheme.weights, factor)
        layer.weight_scale.data.copy_(scale.view(layer.weight_scale.shape))
        if not scheme.weights.symmetric:
            layer.weight_zero_point.data.copy_(zeros.view(layer.weight_scale.shape))
        layer.quantization_status = quantization.QuantizationStatus.FROZEN
    compressor = compressors.ModelCompressor.from_pretrained_model(root, quantization_format=format)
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


def rewritten(tmp_path, pack):
    """(config, tensors, values). `pack` makes a library's module of a linear layer.

    It also gets, for each group of 64, a scale and the code that means zero, which take all values.
    """
    config, held = saved(uneven_model(), tmp_path / "plain")
    values = {}
    for name, layer in linear_layers(held).named_modules():
        if isinstance(layer, nn.Linear):
            parts = random_codes(layer.weight.shape, 64, torch.float16)
            layer.weight.data = values[f"{name}.weight"] = values_of(*parts)
            held |= pack(layer, *parts[1:]).state_dict(prefix=f"{name}.")
    return config, held, values


@pytest.mark.filterwarnings("error:.*has no place")
@pytest.mark.parametrize("format", ["gptq", "gptq_v2"])
def test_gptqmodel(format, tmp_path):
    gptqmodel = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    scheme = gptqmodel.QuantizeConfig(
        bits=4, group_size=64, sym=False, desc_act=False, format=format, offload_to_disk=False
    )

    def pack(layer, scale, zeros):
        n, k = layer.weight.shape
        module = TorchLinear(4, 64, False, False, k, n, bias=False)
        module.pack_original(layer, scale.float(), zeros.float(), torch.arange(k).int() // 64)
        if format == "gptq":
            convert_gptq_v2_to_v1_format_module(module, scheme)
        return module

    config, held, values = rewritten(tmp_path, pack)
    folder = write(tmp_path / "packed", held, config, scheme.to_dict(), shards=2)
    assert_loads_to(folder, values, "Int4Weight")


@pytest.mark.filterwarnings("error:.*has no place")
def test_autoawq(tmp_path, monkeypatch):
    if (package := importlib.util.find_spec("awq")) is None:
        pytest.skip("needs autoawq")
    # Its __init__ imports models that need transformers 4.
    monkeypatch.setitem(sys.modules, "awq", importlib.util.module_from_spec(package))
    from awq.modules.linear import gemm

    monkeypatch.setattr(gemm, "get_best_device", lambda: "cpu")

    def pack(layer, scale, zeros):
        return gemm.WQLinear_GEMM.from_linear(layer, 4, 64, scales=scale.T.float(), zeros=zeros.T)

    config, held, values = rewritten(tmp_path, pack)
    folder = write(tmp_path / "packed", held, config, AWQ | {"group_size": 64}, shards=2)
    assert_loads_to(folder, values, "Int4Weight")
