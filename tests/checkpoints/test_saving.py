"""`save_pretrained` with packed experts: what we, `Trainer` and other libraries read back."""

import copy
import json

import pytest
import torch
from checkpoint_cases import (
    BLOCK,
    EXPERT,
    FAMILIES,
    MIXED,
    MXFP4,
    SCHEMES,
    assert_values,
    compressed_int4,
    deepseek_mxfp4,
    encoded,
    experts_of,
    fp8,
    gpt_oss_mxfp4,
    int4,
    joined,
    modelopt_nvfp4,
    safetensors,
    saved,
    small_model,
    write,
)
from packed_cases import IDS, assert_same_model, load, packed_in, packed_model

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:.*(has no place|are expanded)")
LAYER = "model.layers.0.mlp.experts"
ROUNDING = 2**-7  # one step of BF16
WHOLE_BLOCKS = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}
STACKS, GRANITE = r"experts\.\w+_proj$", r"put_linear\.weight$"


def encoded_model(folder, family, scheme, encoders):
    config, tensors = saved(small_model(family), folder / "plain")
    return load(write(folder / "source", encoded(tensors, encoders)[0], config, scheme))


def shards_of(folder):
    return [safetensors.load(file.read_bytes()) for file in folder.glob("*.safetensors")]


def assert_round_trips(make, folder):
    """By `from_pretrained`, and as `Trainer` resumes, into a model that has other weights."""
    model, other = make(), make()
    model.save_pretrained(folder / "saved", max_shard_size="20KB")
    assert not hasattr(model.config, "quantization_config")
    assert_same_model(load(folder / "saved", device=model.device), model)
    shards = shards_of(folder / "saved")
    assert len(shards) > 1
    for shard in shards:
        assert not other.load_state_dict(shard, strict=False).unexpected_keys
    assert_same_model(other, model)


@pytest.mark.parametrize("quantize", [None, "nvfp4", "fp8", "mxfp4", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_comes_back_with_the_same_bits(family, quantize, tmp_path):
    assert_round_trips(lambda: packed_model(tmp_path, quantize, family), tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_comes_back_with_the_same_bits(scheme, tmp_path, device):
    sizes = {"hidden_size": 192, "moe_intermediate_size": 160, "num_hidden_layers": 1}
    assert_round_trips(lambda: packed_model(tmp_path, scheme, device=device, **sizes), tmp_path)


@pytest.mark.parametrize(
    ("family", "scheme", "encoders"),
    [
        ("gpt_oss", MXFP4, {STACKS: gpt_oss_mxfp4}),
        ("gpt_oss", BLOCK, {STACKS: fp8("tensor")}),
        ("gpt_oss", BLOCK, {r"0.*gate_up_proj$": fp8("block"), STACKS: gpt_oss_mxfp4}),
        ("granitemoe", BLOCK, {GRANITE: fp8("channel")}),
        ("granitemoe", BLOCK, {GRANITE: fp8("block")}),
        ("granitemoe", BLOCK, {GRANITE: fp8("tensor")}),
        ("granitemoe", compressed_int4(), {GRANITE: int4("compressed")}),
        (
            "mixtral",
            compressed_int4(),
            {r"w2\.weight": fp8("channel"), rf"layers\.0.*{EXPERT}": int4("compressed", 64)},
        ),
        ("mixtral", MIXED, {rf"layers\.0.*{EXPERT}": modelopt_nvfp4}),
        ("qwen3_moe", BLOCK, {rf"layers\.1.*{EXPERT}": fp8("block")}),
        (
            "qwen3_moe",
            MIXED,
            {
                r"layers\.0.*down_proj": fp8("block"),
                rf"layers\.0.*{EXPERT}": deepseek_mxfp4,
                r"(gate|up)_proj": modelopt_nvfp4,
            },
        ),
    ],
)
def test_stacked_and_mixed_checkpoints_come_back(family, scheme, encoders, tmp_path):
    assert_round_trips(lambda: encoded_model(tmp_path, family, scheme, encoders), tmp_path)


def test_a_family_that_stacks_its_experts_keeps_block_fp8_in_stacks(tmp_path):
    sizes = {"intermediate_size": 128, "num_hidden_layers": 1}
    assert_round_trips(lambda: packed_model(tmp_path, "fp8", "granitemoe", **sizes), tmp_path)
    names = {name for shard in shards_of(tmp_path / "saved") for name in shard}
    assert "model.layers.0.block_sparse_moe.input_linear.weight_scale_inv" in names


def test_tied_experts_stay_tied_and_are_saved_once(tmp_path, monkeypatch):
    second = "model.layers.1.mlp.experts"
    ties = {f"{second}.{name}": f"{LAYER}.{name}" for name in ("gate_up_proj", "down_proj")}
    monkeypatch.setattr(transformers.Qwen3MoeForCausalLM, "_tied_weights_keys", ties)
    assert_round_trips(lambda: packed_model(tmp_path, tie_word_embeddings=True), tmp_path)
    assert not any(second in name for shard in shards_of(tmp_path / "saved") for name in shard)
    model = copy.deepcopy(load(tmp_path / "saved")).half()
    assert model.get_submodule(second).down_proj is model.get_submodule(LAYER).down_proj


def test_interleaved_gate_and_up_keep_a_global_scale_each(tmp_path):
    def make():
        packed_model(tmp_path, "nvfp4", "gpt_oss").save_pretrained(tmp_path / "split")
        (tensors,) = shards_of(tmp_path / "split")
        for name in tensors:
            tensors[name] = tensors[name] * 3 if ".up_proj.weight_global" in name else tensors[name]
        safetensors.save_file(tensors, tmp_path / "split" / "model.safetensors")
        return load(tmp_path / "split")

    assert_round_trips(make, tmp_path)
    with pytest.raises(RuntimeError, match="must equal gate's"):
        load(tmp_path / "plain", "nvfp4").load_state_dict(*shards_of(tmp_path / "split"))


def test_a_global_scale_that_no_fp32_divisor_gives_comes_back(tmp_path):
    model = packed_model(tmp_path)
    candidates = torch.linspace(0.75, 1, 100) / 1024
    awkward = candidates[1 / (1 / candidates) != candidates][0]
    down = model.get_submodule(LAYER).down_proj
    down.row_scale[:, 0] = torch.tensor([awkward, 2**-10, 0, 1e-39])
    down.codes[2] = 0
    model.save_pretrained(tmp_path / "saved")
    (tensors,) = shards_of(tmp_path / "saved")
    dtypes = [tensors[f"{LAYER}.{e}.down_proj.weight_global_scale"].dtype for e in range(2)]
    assert dtypes == [torch.float64, torch.float32]
    down.row_scale[2] = 1
    assert_same_model(load(tmp_path / "saved"), model)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_int4_with_tiny_scales_comes_back_and_resumes(family, tmp_path):
    plain = small_model(family)
    plain.get_submodule(LAYER).gate_up_proj.data[1] *= 2**-20
    plain.save_pretrained(tmp_path / "plain")
    model, other = (load(tmp_path / "plain", "int4") for _ in range(2))
    weight = other.get_submodule(LAYER).gate_up_proj
    assert (weight.row_scale[1] < 1).all()
    weight.scale.zero_()
    model.save_pretrained(tmp_path / "saved")
    other.load_state_dict(*shards_of(tmp_path / "saved"), strict=False)
    assert_same_model(other, model)
    again = load(tmp_path / "saved").get_submodule(LAYER).gate_up_proj
    assert torch.equal(again.dequantize(), weight.dequantize())
    with pytest.raises(RuntimeError, match="weight_scale: must be near the model's in size"):
        packed_model(tmp_path, "int4", family).load_state_dict(*shards_of(tmp_path / "saved"))


def test_a_zero_point_that_no_file_can_hold_is_refused(tmp_path):
    model = packed_model(tmp_path, "awq")
    model.get_submodule(LAYER).down_proj.scale[1, 2, 0, 1] = 8
    with pytest.raises(ValueError, match=r"1\.down_proj\.weight_zero_point: .* got 8"):
        model.save_pretrained(tmp_path / "saved")


def test_a_given_state_dict_a_part_and_a_temporary_are_saved(tmp_path):
    model, other = (packed_model(tmp_path, "nvfp4", "mixtral") for _ in range(2))
    model.save_pretrained(tmp_path / "given", True, state := other.state_dict())
    assert_same_model(load(tmp_path / "given"), other)
    assert state.keys() == other.state_dict().keys()
    model.model.save_pretrained(tmp_path / "part")
    assert_same_model(load(tmp_path / "part"), model.model)
    copy.deepcopy(model).save_pretrained(tmp_path / "own", save_original_format=False)
    assert_same_model(load(tmp_path / "own"), model)
    del state[f"{LAYER}.down_proj.scale"]
    with pytest.raises(ValueError, match=rf"^state_dict: {LAYER}\.down_proj must have"):
        model.save_pretrained(tmp_path / "lacking", state_dict=state)
    assert not (tmp_path / "lacking").exists()


def test_a_checkpoint_in_another_format_is_refused_by_load_state_dict(tmp_path):
    kinds = None, "nvfp4", "fp8", "compressed-tensor", "int4", "gptq", "gptq-v2"
    models = [packed_model(tmp_path, how) for how in kinds]
    for source in models:
        source.save_pretrained(tmp_path / "saved")
        for model in (copy.deepcopy(one) for one in models if one is not source):
            before = copy.deepcopy(model.get_submodule(LAYER).state_dict())
            with pytest.raises(RuntimeError, match="Load the checkpoint with from_pretrained"):
                model.load_state_dict(*shards_of(tmp_path / "saved"), strict=False)
            after = model.get_submodule(LAYER).state_dict()
            torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_strict_load_of_a_checkpoint_names_a_missing_expert(tmp_path):
    model = packed_model(tmp_path)
    model.save_pretrained(tmp_path / "saved")
    (tensors,) = shards_of(tmp_path / "saved")
    model.load_state_dict(tensors)
    del tensors[key := f"{LAYER}.2.up_proj.weight_scale"]
    with pytest.raises(RuntimeError, match=f'Missing key.*: "{key}"\\. $'):
        model.load_state_dict(tensors)


@pytest.mark.parametrize("quantize", [None, "nvfp4"])
def test_trainer_resumes_with_the_checkpoints_experts_and_router(quantize, tmp_path):
    pytest.importorskip("accelerate")

    def train(model, checkpoint=None):
        arguments = transformers.TrainingArguments(
            tmp_path / "run", max_steps=2, save_steps=1, learning_rate=0.01, report_to=[],
            disable_tqdm=True, use_cpu=True,
        )  # fmt: skip
        examples = [{"input_ids": IDS[0], "labels": IDS[0]}] * 2
        transformers.Trainer(model, arguments, train_dataset=examples).train(checkpoint)
        return model

    model, other = (packed_model(tmp_path, quantize, "mixtral") for _ in range(2))
    assert_same_model(train(model), load(tmp_path / "run" / "checkpoint-2"))
    assert_same_model(train(other, str(tmp_path / "run" / "checkpoint-1")), model)


def assert_transformers_reads(model, folder, **options):
    model.save_pretrained(folder)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True, **options
    )
    assert not any(report.values())
    for name, parameter in model.named_parameters():
        values = parameter.dequantize() if name in packed_in(model) else parameter
        assert_values(theirs.get_parameter(name), values, ROUNDING)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_transformers_reads_block_fp8(family, tmp_path):
    pytest.importorskip("accelerate")
    model = packed_model(tmp_path, "fp8", family, hidden_size=256)
    expanded = transformers.FineGrainedFP8Config(dequantize=True)
    assert_transformers_reads(model, tmp_path / "saved", quantization_config=expanded)
    scheme = json.loads((tmp_path / "saved" / "config.json").read_text())["quantization_config"]
    assert {"lm_head", "model.layers.1.self_attn.o_proj"} < set(scheme["modules_to_not_convert"])


def test_transformers_reads_gpt_oss_mxfp4(tmp_path):
    pytest.importorskip("accelerate")
    model = encoded_model(tmp_path, "gpt_oss", MXFP4, {STACKS: gpt_oss_mxfp4})
    expanded = transformers.Mxfp4Config(dequantize=True)
    assert_transformers_reads(model, tmp_path / "saved", quantization_config=expanded)


@pytest.mark.parametrize(
    "how", ["compressed-channel", "compressed-tensor", "block-with-fp4-experts", "int4"]
)
def test_transformers_reads_compressed_tensors(how, tmp_path):
    pytest.importorskip("compressed_tensors")
    assert_transformers_reads(packed_model(tmp_path, how), tmp_path / "saved")


@pytest.mark.parametrize(
    "encoders",
    [
        {EXPERT: modelopt_nvfp4},
        {EXPERT: deepseek_mxfp4},
        {EXPERT: fp8("tensor")},
        {"down_proj": fp8("block"), EXPERT: fp8("channel")},
        {"down_proj": fp8("block"), EXPERT: modelopt_nvfp4},
        {"down_proj": int4("compressed", 64, symmetric=True), EXPERT: int4("compressed")},
        {"down_proj": fp8("block"), EXPERT: int4("compressed", None)},
    ],
)
def test_compressed_tensors_reads_what_its_config_describes(encoders, tmp_path):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors import quantization
    from test_checkpoint_writers import linear_layers

    config, plain = saved(small_model("qwen3_moe", **WHOLE_BLOCKS), tmp_path / "plain")
    model = load(write(tmp_path / "source", encoded(plain, encoders)[0], config, compressed_int4()))
    config, tensors = saved(model, tmp_path / "saved")
    scheme = quantization.QuantizationConfig.model_validate(config["quantization_config"])
    root = linear_layers(plain)
    quantization.apply_quantization_config(root, scheme)
    compressor = compressors.ModelCompressor(quantization_config=scheme)
    compressor.compress_model(root)
    root.load_state_dict({name: one for name, one in tensors.items() if "_proj." in name})
    compressor.decompress_model(root)
    (experts,) = experts_of(model).values()
    for found, weight in zip(joined(root.state_dict(), LAYER), experts.parameters(), strict=True):
        assert_values(weight.quantized, found, 2 * ROUNDING)
