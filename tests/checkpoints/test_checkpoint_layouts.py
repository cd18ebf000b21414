"""The ways in which writers split, join, turn, name and share experts, in both loaders."""

import json

import pytest
import torch
from checkpoint_cases import (
    BLOCK,
    E4M3,
    MODELOPT,
    MXFP4,
    SCHEMES,
    assert_values,
    deepseek_mxfp4,
    encoded,
    fp8,
    gpt_oss_mxfp4,
    joined,
    modelopt_nvfp4,
    safetensors,
    saved,
    separate_layer,
    small_model,
    write,
)

import grouped_moe_gemm as gmg
from grouped_moe_gemm.checkpoints import Checkpoint
from grouped_moe_gemm.integrations.transformers import from_pretrained

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:.*(has no place|are expanded)")
LAYER = "model.layers.0.mlp.experts"


def load(folder, *arguments, **options):
    return from_pretrained(folder, *arguments, progress=False, **options)


def weights_of(experts):
    """`w13` and `w2` of a transformers module, as [E, N, K]."""
    held = experts.gate_up_proj, experts.down_proj
    return [getattr(w, "quantized", None) or (w.mT if experts.is_transposed else w) for w in held]


def alternating(gate, up):
    return torch.stack([gate, up], 2).flatten(1, 2)


def split_gpt_oss(tensors, layer=LAYER):
    """Three linear layers an expert, as llm-compressor makes them."""
    tensors = dict(tensors)
    w13, b13, w2, b2 = (
        tensors.pop(f"{LAYER}.{name}_proj{end}")
        for name in ("gate_up", "down")
        for end in ("", "_bias")
    )
    for name, weight, bias in (
        ("gate", w13[..., 0::2], b13[:, 0::2]),
        ("up", w13[..., 1::2], b13[:, 1::2]),
        ("down", w2, b2),
    ):
        for e in range(len(weight)):
            tensors[f"{layer}.{e}.{name}_proj.weight"] = weight[e].T
            tensors[f"{layer}.{e}.{name}_proj.bias"] = bias[e]
    return tensors


def assert_gpt_oss_rows(run, w13, w2, b13, b2, device):
    """`run(hidden, ids, weights)` against gpt-oss's formula, for a few tokens and for many."""
    for tokens in (4, 600):
        hidden, ids = torch.randn(tokens, 64).bfloat16(), torch.arange(tokens) % 4
        both = (w13[ids].double() @ hidden.double()[..., None])[..., 0] + b13[ids]
        gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        inner = gate * (1.702 * gate).sigmoid() * (up + 1)
        expected = (w2[ids].double() @ inner[..., None])[..., 0] + b2[ids]
        with torch.no_grad():
            found = run(*(t.to(device) for t in (hidden, ids[:, None], torch.ones(tokens, 1))))
        assert ((found.cpu() - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)).all()


def running(read):
    options = vars(read) | {"activation": gmg.SwiGLU(7, 1.702, 1)}
    return lambda x, ids, weights: gmg.fused_experts(
        x, topk_weights=weights, topk_ids=ids, **options
    )


@pytest.fixture
def gpt_oss(tmp_path):
    return saved(small_model("gpt_oss", num_hidden_layers=1), tmp_path / "stacked")


@pytest.mark.parametrize(
    "scheme",
    [None, "modelopt", "compressed-tensor", "compressed-channel", "block-with-fp4-experts", "awq"],
)
def test_gpt_oss_split_by_expert_is_interleaved_again(scheme, gpt_oss, tmp_path, device):
    config, tensors = gpt_oss
    quantization, encode, _, kind = SCHEMES.get(scheme, (None, None, None, None))
    held, values = encoded(split_gpt_oss(tensors), {r"\.\d+\.\w+_proj\.weight": encode})
    folder = write(tmp_path / "split", held, config, quantization, shards=2)
    w13, w2 = joined(values, LAYER)
    w13 = alternating(*w13.chunk(2, 1))
    biases = [tensors[f"{LAYER}.{name}_proj_bias"] for name in ("gate_up", "down")]

    read = Checkpoint(folder).read_experts(0, device=device)
    experts = load(folder, device=device).get_submodule(LAYER)
    assert read.interleaved
    for first, second in ((read.w13, read.w2), weights_of(experts)):
        assert type(first).__name__ == (kind or "Tensor")
        assert_values(first, w13)
        assert_values(second, w2)
    for run in (running(read), experts):
        assert_gpt_oss_rows(run, w13, w2, *biases, device)


@pytest.mark.parametrize("scheme", ["modelopt", "compressed-tensor", "gptq"])
def test_scales_that_alternate_survive_saving(scheme, gpt_oss, tmp_path):
    quantization, encode, _, _ = SCHEMES[scheme]
    held, _ = encoded(split_gpt_oss(gpt_oss[1]), {r"\.\d+\.\w+_proj\.weight": encode})
    model = load(write(tmp_path / "split", held, gpt_oss[0], quantization))
    model.save_pretrained(tmp_path / "again")
    ids = torch.arange(3, 19)[None]
    assert torch.equal(load(tmp_path / "again")(ids).logits, model(ids).logits)


def test_a_global_scale_that_gate_and_up_share_is_kept_once(gpt_oss, tmp_path):
    held, _ = encoded(split_gpt_oss(gpt_oss[1]), {r"\.\d+\.\w+_proj\.weight": modelopt_nvfp4})
    held |= {name: torch.tensor(1e-4) for name in held if name.endswith("scale_2")}
    read = Checkpoint(write(tmp_path / "split", held, gpt_oss[0], MODELOPT)).read_experts(0)
    assert read.w13.raw_arguments[2].shape == (4, 1)


@pytest.mark.parametrize("stacked_biases", [False, True])
def test_split_gpt_oss_in_fp8_blocks_cannot_alternate_and_is_still_right(
    stacked_biases, gpt_oss, tmp_path, device
):
    config, tensors = gpt_oss
    encoders = {r"\.\d+\.\w+_proj\.weight": fp8("block", "_scale_inv")}
    held, values = encoded(split_gpt_oss(tensors), encoders)
    biases = {
        name: tensors[name] for name in (f"{LAYER}.{n}_proj_bias" for n in ("gate_up", "down"))
    }
    if stacked_biases:
        held = {k: v for k, v in held.items() if not (LAYER in k and k.endswith("bias"))} | biases
    folder = write(tmp_path / "split", held, config, BLOCK)
    w13, w2 = joined(values, LAYER)
    read = Checkpoint(folder).read_experts(0, device=device)
    assert isinstance(read.w13, gmg.Fp8Weight) and not read.interleaved
    with pytest.warns(UserWarning, match="expanded to 16 bits"):
        experts = load(folder, device=device).get_submodule(LAYER)
    for run in (running(read), experts):
        assert_gpt_oss_rows(run, alternating(*w13.chunk(2, 1)), w2, *biases.values(), device)


@pytest.mark.parametrize("quantize", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize("layer", [LAYER, f"{LAYER}.experts"])
def test_split_gpt_oss_loads_to_the_bits_of_its_stacks(layer, quantize, gpt_oss, tmp_path):
    folder = write(tmp_path / "split", split_gpt_oss(gpt_oss[1], layer), gpt_oss[0])
    found, expected = (
        load(one, quantize)(torch.arange(3, 19)[None]).logits
        for one in (folder, tmp_path / "stacked")
    )
    assert torch.equal(found, expected)


def test_a_split_expert_without_its_bias_is_refused(gpt_oss, tmp_path):
    tensors = split_gpt_oss(gpt_oss[1])
    del tensors[f"{LAYER}.2.up_proj.bias"]
    folder = write(tmp_path / "split", tensors, gpt_oss[0])
    for read in (load, lambda folder: Checkpoint(folder).read_experts(0)):
        with pytest.raises(ValueError, match=r"safetensors: .*2\.up_proj\.bias: is missing"):
            read(folder)


def joined_with_a_scale_each(format, name, weight, interleaved):
    """(the tensors, the values) of one matrix [2I, H]. Up is eight times as large as gate."""
    encode, outer = (modelopt_nvfp4, "_scale_2") if format == "nvfp4" else (fp8("tensor"), "_scale")
    parts, values = encode(name, weight)
    parts[name + outer] = parts[name + outer] * torch.tensor([1.0, 8.0])
    values[slice(1, None, 2) if interleaved else slice(len(values) // 2, None)] *= 8
    return parts, values


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_joined_gate_and_up_with_a_scale_each(family, format, stacked, tmp_path):
    model = small_model(family, num_hidden_layers=1)
    config, _ = saved(model, tmp_path / "plain")
    tensors = {k: v for k, v in model.state_dict().items() if not k.endswith("_proj")}
    expected = []
    for role, stack in zip(
        ("gate_up", "down"), weights_of(model.get_submodule(LAYER)), strict=True
    ):
        matrices = []
        for e, matrix in enumerate(stack.detach()):
            name = f"{LAYER}.{role}_proj" if stacked else f"{LAYER}.{e}.{role}_proj.weight"
            if role == "gate_up":
                matrices.append(joined_with_a_scale_each(format, name, matrix, family == "gpt_oss"))
            else:
                matrices.append(
                    (modelopt_nvfp4 if format == "nvfp4" else fp8("tensor"))(name, matrix)
                )
            tensors |= matrices[-1][0]
        if stacked:
            tensors |= {n: torch.stack([parts[n] for parts, _ in matrices]) for n in matrices[0][0]}
        expected.append(torch.stack([values for _, values in matrices]))
    folder = write(tmp_path / "b", tensors, config, MODELOPT | {"quant_algo": format})
    read = Checkpoint(folder).read_experts(0, range(1, 4))
    assert read.interleaved == (family == "gpt_oss")
    loaded = weights_of(load(folder).get_submodule(LAYER))
    for part, whole, values in zip((read.w13, read.w2), loaded, expected, strict=True):
        assert not isinstance(part, torch.Tensor) and not isinstance(whole, torch.Tensor)
        assert_values(part, values[1:])
        assert_values(whole, values)


def modelopt_mxfp4(name, weight):
    parts, values = deepseek_mxfp4(name, weight)
    codes, scale = (part.view(torch.uint8) for part in parts.values())
    return {name: codes, f"{name}_scale": scale}, values


def modelopt_blocks(name, weight):
    parts, values = fp8("block")(name, weight)
    return parts | {f"{name}_scale": parts[f"{name}_scale"][..., None, :, None]}, values


@pytest.mark.parametrize(
    ("scheme", "encode"),
    [
        ({"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}, modelopt_blocks),
        ({"quant_algo": "fp8_pb_wo"}, modelopt_blocks),
        ({"quant_algo": "fp8_pc_pt", "quant_method": "ModelOpt"}, fp8("channel")),
        ({"quant_algo": "MXFP4", "group_size": 32}, modelopt_mxfp4),
        ({"quant_algo": "W4A16_MXFP4"}, modelopt_mxfp4),
        ({"quant_algo": "w4a8_mxfp4_fp8"}, modelopt_mxfp4),
        ({"quant_algo": "nvfp4", "quant_method": "modelopt_fp4"}, modelopt_nvfp4),
        (
            {"quant_algo": "mixed_precision", "quantized_layers": {"a": {"quant_algo": "mxfp4"}}},
            modelopt_mxfp4,
        ),
    ],
    ids=lambda value: value["quant_algo"] if isinstance(value, dict) else "",
)
def test_modelopts_names(scheme, encode, tmp_path):
    held, values = encoded(separate_layer(LAYER), {"": encode})
    write(tmp_path, held)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    read = Checkpoint(tmp_path).read_experts(0)
    for weight, expected in zip((read.w13, read.w2), joined(values, LAYER), strict=True):
        assert_values(weight, expected)


def test_modelopts_block_scales_are_transposed_with_their_stack(tmp_path):
    stacks = {
        "moe.gate_up_proj": torch.randn(2, 256, 512),
        "moe.down_proj": torch.randn(2, 256, 256),
    }
    held, values = encoded(stacks, {"": modelopt_blocks})
    read = Checkpoint(write(tmp_path, held, scheme={"quant_algo": "FP8_PB_WO"})).read_experts(0)
    for weight, expected in zip((read.w13, read.w2), values.values(), strict=True):
        assert_values(weight, expected.mT)


def stacked_nvfp4(name, weight):
    parts, values = zip(*(modelopt_nvfp4(name, matrix) for matrix in weight), strict=True)
    return {key: torch.stack([one[key] for one in parts]) for key in parts[0]}, torch.stack(values)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("inner", "encode"),
    # The first two make a square of values, and the last two one of FP4's bytes.
    [(32, None), (64, None), (32, fp8("tensor")), (64, fp8("channel")), (16, stacked_nvfp4),
     (128, stacked_nvfp4)],
)  # fmt: skip
def test_a_square_stack_lies_as_its_partner_does(inner, encode, transposed, tmp_path):
    """Qwen3-VL's checkpoints come either way round."""
    model = small_model("qwen3_vl_moe", num_hidden_layers=1, moe_intermediate_size=inner)
    config, _ = saved(model, tmp_path / "plain")
    held, values = encoded(model.state_dict(), {r"experts\.\w+_proj$": encode})
    if transposed:
        held |= {k: v.mT for k, v in held.items() if "experts" in k and v.dim() == 3}
    folder = write(tmp_path / "b", held, config, encode and MODELOPT)
    layer = "model.language_model.layers.0.mlp.experts"
    read = Checkpoint(folder).read_experts(0)
    for w13, w2 in ((read.w13, read.w2), weights_of(load(folder).get_submodule(layer))):
        assert_values(w13, values[f"{layer}.gate_up_proj"])
        assert_values(w2, values[f"{layer}.down_proj"])


def test_a_square_stack_that_no_partner_tells(gpt_oss, tmp_path):
    """Blocks are never transposed, so they say nothing of a 16-bit stack beside them."""
    config, tensors = gpt_oss
    held, _ = encoded(tensors, {"gate_up_proj$": gpt_oss_mxfp4})
    folder = write(tmp_path / "known", held, config, MXFP4)
    assert_values(Checkpoint(folder).read_experts(0).w2, tensors[f"{LAYER}.down_proj"].mT)
    refusal = r"model\.safetensors: .*down_proj: .*fits both"
    with pytest.raises(ValueError, match=refusal):
        Checkpoint(write(tmp_path / "unknown", held, {}, MXFP4)).read_experts(0)

    # Here the quantised stack is the other way round than the family's.
    name = f"{LAYER}.gate_up_proj"
    turned = {name: tensors[name].mT.to(E4M3), f"{name}_scale": torch.ones(4)}
    folder = write(tmp_path / "turned", tensors | turned, config, BLOCK)
    with pytest.raises(ValueError, match=refusal):
        Checkpoint(folder).read_experts(0)
    with pytest.raises(ValueError, match=refusal):
        load(folder)


@pytest.mark.parametrize("saver", ["safetensors", "hub", "hub-sharded"])
def test_layers_whose_shared_experts_were_stored_once(saver, tmp_path):
    from huggingface_hub import save_torch_model

    model = small_model("qwen3_moe", tie_word_embeddings=True)
    shared = model.model.layers[1].mlp.experts = model.model.layers[0].mlp.experts
    model.config.save_pretrained(tmp_path)
    if saver == "safetensors":
        safetensors.save_model(model, tmp_path / "model.safetensors")
    else:
        save_torch_model(model, tmp_path, max_shard_size="40KB" if "sharded" in saver else "1GB")
    checkpoint, loaded = Checkpoint(tmp_path), load(tmp_path)
    assert len(checkpoint.layers) == 2
    assert torch.equal(checkpoint.read_experts(1).w13, shared.gate_up_proj)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_quantised_experts_that_were_stored_once(tmp_path):
    held, values = encoded(separate_layer(LAYER, sizes=(1, 32, 64)), {"": modelopt_nvfp4})
    ties = {name.replace("experts.0", "experts.1"): name for name in held}
    safetensors.save_file(held, write(tmp_path, {}, scheme=MODELOPT) / "model.safetensors", ties)
    assert_values(
        Checkpoint(tmp_path).read_experts(0).w13, joined(values, LAYER)[0].repeat(2, 1, 1)
    )


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_experts_that_the_model_ties_are_held_once(quantize, tmp_path, device):
    """DiffusionGemma's encoder and decoder share their layers."""
    small_model("diffusion_gemma").save_pretrained(tmp_path)
    model = load(tmp_path, quantize, device=device)
    encoder, decoder = (
        weights_of(part.layers[0].experts)
        for part in (model.model.encoder.language_model, model.model.decoder)
    )
    for one, other in zip(encoder, decoder, strict=True):
        assert one is other and one.device.type == device
        assert isinstance(one, gmg.Fp8Weight) == bool(quantize)
