"""What is particular to INT4 files: g_idx, zero points, Kimi's config, and what is refused."""

import pytest
import torch
from checkpoint_cases import (
    AWQ,
    DENSE,
    EXPERT,
    GPTQ,
    assert_values,
    compressed_int4,
    encoded,
    in_scheme,
    int4,
    joined,
    saved,
    separate_layer,
    small_model,
    write,
)
from packed_cases import assert_same_model, load, packed_in
from test_checkpoint_reader import LAYER, refused

import grouped_moe_gemm as gmg
from grouped_moe_gemm.checkpoints import Checkpoint, _stored

pytestmark = pytest.mark.filterwarnings("error:.*(has no place|are expanded)")
UP, DOWN, WEIGHTS = f"{LAYER}.2.up_proj.", f"{LAYER}.2.down_proj.", "model.safetensors"
SCATTERING = [("gptq", GPTQ), ("compressed", compressed_int4())]


def layer_in(folder, scheme, encoders, **more):
    held, values = encoded(separate_layer(LAYER, sizes=(4, 64, 128)), encoders)
    return write(folder, held | more, scheme=scheme), joined(values, LAYER)


@pytest.mark.parametrize(("writer", "scheme"), [("gptq", GPTQ), ("awq", AWQ)])
def test_zero_points_are_kept_only_if_some_expert_has_any(writer, scheme, tmp_path, device):
    encoders = {r"1\.up_proj": int4(writer), EXPERT: int4(writer, symmetric=True)}
    folder, (w13, w2) = layer_in(tmp_path, scheme, encoders)
    for experts in (range(4), range(1, 3), range(2, 4)):
        read = Checkpoint(folder).read_experts(0, experts, device=device)
        assert read.w13.symmetric == (1 not in experts) and read.w2.symmetric
        assert_values(read.w13, w13[list(experts)])
        assert_values(read.w2, w2[list(experts)])


def test_dynamic_settings_and_biases_are_read_from_the_tensors(tmp_path):
    dynamic = {"+:.*down_proj": {"group_size": 64, "sym": False}, "-:.*(gate|up)_proj": {"bits": 8}}
    sizes = {"gate": 64, "up": 64, "down": 128}
    biases = {
        f"{LAYER}.{e}.{role}_proj.bias": torch.full((n,), 1.0 + e)
        for e in range(4)
        for role, n in sizes.items()
    }
    for kind, encoders in (("Tensor", {}), ("Int4Weight", {EXPERT: int4("gptq")})):
        encoders = {"down_proj": int4("gptq", 64)} | encoders
        folder, values = layer_in(tmp_path, GPTQ | {"dynamic": dynamic}, encoders, **biases)
        read = Checkpoint(folder).read_experts(0)
        assert type(read.w13).__name__ == kind and read.w2.group_size == 64
        assert_values(read.w2, values[1])
        assert read.w13_bias[:, 0].tolist() == read.w2_bias[:, 0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(("writer", "scheme"), SCATTERING)
def test_downs_scattered_groups_reorder_the_rows_of_gate_and_up(writer, scheme, tmp_path):
    encoders = {"down_proj": int4(writer, scattered=True), EXPERT: int4(writer)}
    folder, values = layer_in(tmp_path, scheme, encoders)
    read, x = Checkpoint(folder).read_experts(0), torch.randn(128, 3).double()

    def each_expert(w13, w2):
        gate, up = (w13.double() @ x).chunk(2, 1)
        return w2.double() @ (gate.relu() * up)

    found = [weight.dequantize(torch.float32) for weight in (read.w13, read.w2)]
    torch.testing.assert_close(each_expert(*found), each_expert(*values))


@pytest.mark.parametrize(("writer", "scheme"), SCATTERING)
def test_scattered_groups_that_nothing_can_follow_are_refused(writer, scheme, tmp_path):
    usual, scattered = int4(writer), int4(writer, scattered=True)
    folder, _ = layer_in(tmp_path, scheme, {UP: scattered, EXPERT: usual})
    refused(folder, WEIGHTS, f"{UP}\\w*g_idx: must be in order.*desc_act")
    folder, _ = layer_in(tmp_path, scheme, {DOWN: scattered, "down_proj": usual})
    refused(folder, WEIGHTS, f"{DOWN}\\w*g_idx: must be in order")


@pytest.mark.parametrize(("writer", "scheme"), SCATTERING)
def test_other_layers_may_have_scattered_groups(writer, scheme, tmp_path, device, monkeypatch):
    monkeypatch.setattr(_stored, "_CHUNK", 1000)
    vocabulary = 96 if writer == "gptq" else 99
    model = small_model("qwen3_moe", num_hidden_layers=1, vocab_size=vocabulary)
    config, tensors = saved(model, tmp_path / "plain")
    held, values = encoded(tensors, {DENSE: int4(writer, scattered=True)})
    model = load(write(tmp_path / "a", held, config, scheme), device=device)
    assert_same_model(model, load(write(tmp_path / "b", values, config), device=device))


def test_an_unset_g_idx_and_unpacked_zero_points_of_older_compressed_tensors(tmp_path):
    config, held, values = in_scheme(separate_layer(LAYER), "compressed-int4")
    for name in [name for name in held if name.endswith("_scale")]:
        module, (n, groups) = name.removesuffix("scale"), held[name].shape
        held[f"{module}zero_point"] = torch.zeros(n, groups, dtype=torch.int8)
        held[f"{module}g_idx"] = torch.full((32 * groups,), -1, dtype=torch.int32)
    read = Checkpoint(write(tmp_path, held, scheme=config)).read_experts(0)
    assert_values(read.w13, joined(values, LAYER)[0])


def test_kimi_k2_thinking_loads_as_deepseek_v3(tmp_path):
    config, tensors = saved(small_model("deepseek_v3"), tmp_path / "plain")
    held, _ = encoded(tensors, {EXPERT: int4("compressed", symmetric=True)})
    scheme = compressed_int4(group_size=32, strategy="group", symmetric=True, actorder=None)
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    kimi = config | {"model_type": "kimi_k2", "auto_map": code}
    model = load(write(tmp_path / "kimi", held, kimi, scheme), quantize_activations=True)
    assert type(model).__name__ == "DeepseekV3ForCausalLM"
    kinds = [(type(one), one.group_size, one.symmetric) for one in packed_in(model).values()]
    assert kinds == [(gmg.Int4Weight, 32, True)] * 2
    usual = load(write(tmp_path / "usual", held, config, scheme), quantize_activations=True)
    assert_same_model(model, usual)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GPTQ | {"bits": 8}, "bits must be 4; got 8"),
        (AWQ | {"bits": 3}, "bits must be 4; got 3"),
        (GPTQ | {"group_size": 16}, "group_size .*; got 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format .*; got 'marlin'"),
        (GPTQ | {"format": "bitblas"}, "got 'bitblas'"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format must be 'gptq'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {".*down": {"bits": 8}}}, r"dynamic\['\.\*down'\]'s bits"),
        (GPTQ | {"dynamic": {".*": {"format": "gptq_v2"}}}, "dynamic.*format"),
        (GPTQ | {"dynamic": [1]}, "dynamic must be a JSON object"),
        (AWQ | {"version": "gemv"}, "version must be 'gemm'; got 'gemv'"),
        (AWQ | {"version": "marlin"}, "got 'marlin'"),
        (AWQ | {"backend": "llm-awq"}, "got 'llm-awq'"),
        ({"quant_method": "exl2"}, "got 'exl2'"),
        (compressed_int4(num_bits=2), "num_bits.*got 2"),
        (compressed_int4(group_size=256), "group_size .*got 256"),
        (compressed_int4(strategy="tensor"), "got 'tensor'"),
        (compressed_int4() | {"format": "marlin-24"}, "got 'marlin-24'"),
    ],
)
def test_a_scheme_that_is_not_served_is_named(config, cause, tmp_path):
    write(tmp_path, separate_layer(LAYER, sizes=(1, 8, 8)), scheme=config)
    refused(tmp_path, "config.json", f"unknown quantisation scheme: .*{cause}")


@pytest.mark.parametrize(
    ("scheme", "end", "change", "cause"),
    [
        ("gptq", "scales", None, f"there is no {UP}scales"),
        ("gptq", "qzeros", None, f"there is no {UP}qzeros"),
        ("awq", "qzeros", None, f"there is no {UP}qzeros"),
        ("compressed-zeros", "weight_zero_point", None, f"there is no {UP}weight_zero_point"),
        ("gptq", "qweight", lambda t: t.repeat(2, 1), r"qweight: shape must be \[160, 288\] in"),
        ("gptq", "qweight", lambda t: t[None], "qweight: shape must be a matrix's"),
        ("gptq", "qweight", lambda t: t.short(), "qweight: dtype must be I32"),
        ("gptq", "scales", lambda t: t.T, r"scales: shape must be \[1, 160\] or \[9, 160\]"),
        ("gptq", "scales", lambda t: t[0, 0], "scales: shape must be"),
        ("gptq", "scales", lambda t: t / 0, "scales: .*finite"),
        ("gptq", "scales", lambda t: 0 * t, "scales: .*got only zeros"),
        ("gptq", "scales", lambda t: t.float(), "format must be that of .*F16.*; got .*F32"),
        ("gptq", "g_idx", lambda t: 0 * t, "g_idx: must put equally many columns"),
        ("gptq", "g_idx", lambda t: t[1:], r"g_idx: shape must be \[288\]"),
        ("awq", "qzeros", lambda t: t[:, 1:], r"qzeros: shape must be \[9, 20\]"),
        ("awq", "qzeros", lambda t: t.float(), "qzeros: dtype must be I32"),
        ("compressed-int4", "weight_scale", lambda t: t[:, :1], "groups of 32.*; got .*of 288"),
        ("compressed-int4", "weight_scale", lambda t: t.byte(), "weight_scale: dtype must be"),
        ("compressed-zeros", "weight_zero_point", lambda t: t.T, r"must be \[20, 1\]"),
        (
            "compressed-zeros",
            "weight_zero_point",
            lambda t: torch.full((160, 1), 8, dtype=torch.int8),
            "weight_zero_point: every value must be from -8 to 7",
        ),
    ],
)
def test_a_faulty_tensor_is_named(scheme, end, change, cause, tmp_path):
    config, held, _ = in_scheme(separate_layer(LAYER), scheme)
    tensor = held.pop(UP + end)
    held |= {UP + end: change(tensor)} if change else {}
    refused(write(tmp_path, held, scheme=config), WEIGHTS, cause)


def test_the_config_shows_what_is_missing_or_cannot_be_left_out(tmp_path):
    folder, _ = layer_in(tmp_path, compressed_int4(actorder="group"), {EXPERT: int4("compressed")})
    refused(folder, WEIGHTS, "there is no .*weight_g_idx")
    folder, _ = layer_in(tmp_path, AWQ, {EXPERT: int4("awq")}, **{"mlp.act.scales": torch.ones(4)})
    refused(folder, WEIGHTS, "activations are rescaled")
    refused(layer_in(tmp_path, None, {EXPERT: int4("gptq")})[0], WEIGHTS, "an INT4 scheme")


def test_a_scale_in_any_group_may_not_take_values_beyond_fp16(tmp_path):
    config, held, _ = in_scheme(separate_layer(LAYER), "compressed-int4")
    held[f"{UP}weight_scale"][5, -1] = 2e4
    checkpoint = Checkpoint(write(tmp_path, held, scheme=config))
    assert checkpoint.read_experts(0).w13.dequantize().abs().max() > 65504
    with pytest.raises(ValueError, match=rf"{UP}weight_packed: .*finite in torch\.float16"):
        checkpoint.read_experts(0, dtype=torch.float16)
