"""`from_pretrained`, against transformers' own loader on the same values in 16 bits."""

import copy
import json
import re
import weakref

import pytest
import torch
from checkpoint_cases import (
    BLOCK,
    EXPERT,
    FAMILIES,
    INDEX,
    MODELOPT,
    MXFP4,
    SCHEMES,
    assert_values,
    encoded,
    experts_of,
    fp8,
    gpt_oss_mxfp4,
    in_scheme,
    modelopt_nvfp4,
    saved,
    small_model,
    write,
)

import grouped_moe_gemm as gmg
from grouped_moe_gemm.checkpoints import _stored
from grouped_moe_gemm.integrations.transformers import from_pretrained

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:.*(has no place|are expanded)")
IDS = torch.arange(3, 27).view(2, 12)
ROUNDING = 2**-7  # one step of BF16
QUANTIZERS = {
    "nvfp4": gmg.Nvfp4Weight.quantize,
    "fp8": gmg.Fp8Weight.quantize,
    "mxfp4": gmg.Mxfp4Weight.quantize,
    "int4": gmg.Int4Weight.quantize,
}


def theirs(folder, **options):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    options = {"dtype": torch.bfloat16, "experts_implementation": "eager"} | options
    return getattr(transformers, name).from_pretrained(folder, use_kernels=False, **options)


def tensors_of(model):
    return dict(model.named_buffers()) | model.state_dict()


def packed_of(model):
    return {
        f"{path}.{name}": getattr(module, name).quantized
        for path, module in experts_of(model).items()
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        if hasattr(getattr(module, name), "quantized")
    }


def rows_of(model, name):
    weight = model.get_parameter(name).detach()
    return weight.mT if model.get_submodule(name.rpartition(".")[0]).is_transposed else weight


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS.to(model.device), use_cache=False).logits.float().cpu()


def assert_same_model(model, reference):
    """Where experts are packed, their values are compared."""
    found, expected, packed = tensors_of(model), tensors_of(reference), packed_of(model)
    found = {name: one for name, one in found.items() if name.rpartition(".")[0] not in packed}
    assert found.keys() | packed.keys() == expected.keys()
    for name, tensor in found.items():
        assert tensor.dtype == expected[name].dtype and tensor.device == model.device, name
        assert_values(tensor, expected[name], ROUNDING)
    for name, weight in packed.items():
        assert weight.device == model.device
        assert_values(weight, rows_of(reference, name), ROUNDING)
    wanted = logits(reference)
    errors = (logits(model) - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert errors.median() < 0.03  # rounding may send a few tokens to other experts


@pytest.fixture
def qwen(tmp_path):
    return saved(small_model("qwen3_moe"), tmp_path / "plain")


@pytest.fixture
def packed_model(qwen, tmp_path):
    scheme, held, _ = in_scheme(qwen[1], "modelopt")
    return from_pretrained(write(tmp_path / "packed", held, qwen[0], scheme), progress=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_16_bit_model_is_what_transformers_loads(family, dtype, tmp_path):
    original = small_model(family)
    original.generation_config.update(do_sample=True, top_k=7)
    original.save_pretrained(tmp_path, max_shard_size="60KB")
    model, reference = from_pretrained(tmp_path, dtype=dtype), theirs(tmp_path, dtype=dtype)
    assert type(model) is type(reference) and not any(m.training for m in model.modules())
    found, expected = tensors_of(model), tensors_of(reference)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    trained = [{n: p.requires_grad for n, p in m.named_parameters()} for m in (model, reference)]
    assert trained[0] == trained[1]  # a tied weight is listed once
    assert model.generation_config == reference.generation_config
    assert model.generation_config.top_k == 7 and model.name_or_path == str(tmp_path)
    for module in experts_of(model).values():
        assert module.config._experts_implementation == "grouped_moe_gemm"
    assert_same_model(model, reference)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_keeps_experts_packed_and_expands_the_rest(
    scheme, tmp_path, device, monkeypatch
):
    monkeypatch.setattr(_stored, "_CHUNK", 1000)  # so that lm_head is expanded in three pieces
    sizes = {"vocab_size": 304, "hidden_size": 192, "moe_intermediate_size": 160}
    config, tensors = saved(small_model("qwen3_moe", num_hidden_layers=1, **sizes), tmp_path / "a")
    scheme_config, held, values = in_scheme(tensors, scheme)
    folder = write(tmp_path / "b", held, config, scheme_config, shards=3)
    model = from_pretrained(folder, device=device, quantize_activations=False)
    assert [type(weight).__name__ for weight in packed_of(model).values()] == 2 * [
        SCHEMES[scheme][3]
    ]
    assert model.device.type == device and not hasattr(model.config, "quantization_config")
    assert_same_model(model, theirs(write(tmp_path / "c", values, config)))


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "nemotron_h"])
def test_families_that_store_a_matrix_for_each_expert(family, tmp_path):
    config, tensors = saved(small_model(family), tmp_path / "a")
    scheme, held, values = in_scheme(tensors, "modelopt-mixed")
    model = from_pretrained(write(tmp_path / "b", held, config, scheme))
    assert len(packed_of(model)) == 2 * len(experts_of(model))
    assert_same_model(model, theirs(write(tmp_path / "c", values, config)))


@pytest.mark.parametrize(
    ("family", "scheme", "encoders"),
    [
        ("gpt_oss", MXFP4, {r"experts\.\w+_proj$": gpt_oss_mxfp4}),
        ("gpt_oss", BLOCK, {r"experts\.\w+_proj$": fp8("block", "_scale_inv")}),
        ("granitemoe", BLOCK, {r"put_linear\.weight$": fp8("channel")}),
    ],
)
def test_families_that_stack_their_experts(family, scheme, encoders, tmp_path, device):
    config, tensors = saved(small_model(family), tmp_path / "a")
    held, values = encoded(tensors, encoders)
    folder = write(tmp_path / "b", held, config, scheme)
    model = from_pretrained(folder, device=device, quantize_activations=False)
    assert len(packed_of(model)) == 4
    assert_same_model(model, theirs(write(tmp_path / "c", values, config)))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "granitemoe"])
def test_stacks_that_a_quantiser_has_split_into_experts(family, tmp_path):
    reference = small_model(family).eval()
    reference.set_experts_implementation("eager")
    config, _ = saved(reference, tmp_path / "a")
    tensors = {name: t for name, t in reference.state_dict().items() if ".experts." not in name}
    for path, module in experts_of(reference).items():
        gate, up = module.gate_up_proj.data.chunk(2, 1)
        for role, stack in {"gate": gate, "up": up, "down": module.down_proj.data}.items():
            for expert, matrix in enumerate(stack):
                parts, values = modelopt_nvfp4(f"{path}.{expert}.{role}_proj.weight", matrix)
                tensors |= parts
                matrix.copy_(values)
    folder = write(tmp_path / "b", tensors, config, MODELOPT)
    model = from_pretrained(folder)
    assert len(packed_of(model)) == 4
    assert_same_model(model, reference)
    text_only = from_pretrained(folder, model_class=transformers.AutoModelForCausalLM)
    assert type(text_only).__name__.endswith("ForCausalLM")
    assert torch.equal(logits(text_only), logits(model))


@pytest.mark.parametrize("quantize", QUANTIZERS)
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gpt_oss", "nemotron_h"])
def test_quantising_while_loading(family, quantize, tmp_path, device):
    small_model(family).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, quantize, device=device, quantize_activations=False)
    reference = theirs(tmp_path)
    groups = {"group_size": 64 if family == "gpt_oss" else 32} if quantize == "int4" else {}
    assert len(packed_of(model)) == 2 * len(experts_of(model))
    for name in packed_of(model):
        apart = name.endswith("gate_up_proj") and family != "gpt_oss"
        for part in rows_of(reference, name).chunk(2 if apart else 1, 1):
            part.copy_(QUANTIZERS[quantize](part.to(device).contiguous(), **groups).dequantize())
    assert_same_model(model, reference)


def test_int4_takes_the_largest_groups_that_fit_and_scales_in_the_models_type(tmp_path):
    sizes = {"hidden_size": 256, "num_hidden_layers": 1}
    small_model("qwen3_moe", moe_intermediate_size=192, **sizes).save_pretrained(tmp_path / "a")
    weights = packed_of(from_pretrained(tmp_path / "a", "int4", dtype=torch.float16)).values()
    assert [weight.group_size for weight in weights] == [64, 64]
    assert {weight.raw_arguments[1].dtype for weight in weights} == {torch.float16}
    small_model("qwen3_moe", moe_intermediate_size=48, **sizes).save_pretrained(tmp_path / "b")
    with pytest.raises(ValueError, match=r"down_proj.weight: cannot be .* multiple of 32; got K"):
        from_pretrained(tmp_path / "b", "int4")


@pytest.mark.parametrize("quantize", ["int4", "mxfp4"])
def test_four_bit_experts_take_fp8_activations(quantize, qwen, tmp_path):
    exact, rounded = (
        from_pretrained(tmp_path / "plain", quantize, quantize_activations=q) for q in (False, True)
    )
    assert [layer.quantize_activations for layer in experts_of(rounded).values()] == [True, True]
    given = torch.randn(8, 64).bfloat16(), torch.randint(4, (8, 2)), torch.rand(8, 2)
    want, got = (model.model.layers[0].mlp.experts(*given) for model in (exact, rounded))
    assert 0 < (got - want).norm() < 0.1 * want.norm()
    with pytest.raises(ValueError, match=r"^quantize_activations: "):
        from_pretrained(tmp_path / "plain", "nvfp4", quantize_activations=True)


def test_shards_and_the_place_of_the_config_change_nothing(qwen, tmp_path):
    config, (scheme, held, _) = qwen[0], in_scheme(qwen[1], "modelopt")
    apart = write(tmp_path / "apart", held, config, shards=2)
    (apart / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    others = [write(tmp_path / str(shards), held, config, scheme, shards) for shards in (1, 7)]
    first, *rest = (logits(from_pretrained(folder)) for folder in (apart, *others))
    assert all(torch.equal(first, other) for other in rest)


def test_layers_may_differ_in_format_and_only_fp8_ones_quantise_activations(qwen, tmp_path):
    held, values = encoded(qwen[1], {rf"layers\.0\..*{EXPERT}": fp8("block", "_scale_inv")})
    folder = write(tmp_path / "b", held, qwen[0], BLOCK)
    exact, rounded = (from_pretrained(folder, quantize_activations=q) for q in (False, True))
    assert len(packed_of(exact)) == 2
    assert_same_model(exact, theirs(write(tmp_path / "c", values, qwen[0])))
    assert not torch.equal(logits(exact), logits(rounded))


@pytest.mark.parametrize(
    "options", [{}, {"quantize_activations": None}, {"quantize_activations": True}]
)
@pytest.mark.parametrize("stored", [False, True])
def test_quantize_activations_reaches_every_layer(stored, options, qwen, tmp_path):
    scheme, held, _ = in_scheme(qwen[1], "block-fp32")
    source = (
        [write(tmp_path / "b", held, qwen[0], scheme)] if stored else [tmp_path / "plain", "fp8"]
    )
    layers = experts_of(from_pretrained(*source, **options)).values()
    expected = options.get("quantize_activations", False)
    assert [layer.quantize_activations for layer in layers] == [expected, expected]


def test_a_name_is_looked_up_in_the_hubs_cache(qwen, tmp_path):
    repository, commit = tmp_path / "models--someone--small", 40 * "a"
    folder = write(repository / "snapshots" / commit, qwen[1], qwen[0], shards=2)
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(commit)
    (folder / "model-0.safetensors").rename(repository / "blob")
    (folder / "model-0.safetensors").symlink_to("../../blob")
    model = from_pretrained(
        "someone/small", revision="v1", cache_dir=tmp_path, local_files_only=True
    )
    assert model.name_or_path == "someone/small"
    assert_same_model(model, theirs(tmp_path / "plain"))


def test_the_progress_bar_names_the_shard_and_can_be_silenced(qwen, tmp_path, capsys):
    capsys.readouterr()
    from_pretrained(tmp_path / "plain", progress=False)
    assert capsys.readouterr() == ("", "")
    from_pretrained(tmp_path / "plain")
    assert re.search(r"100%.*model\.safetensors", capsys.readouterr().err)


def test_packed_experts_follow_the_device_and_ignore_casts(packed_model, device):
    before = {name: w.dequantize(torch.float32) for name, w in packed_of(packed_model).items()}
    model = copy.deepcopy(packed_model).half().float().to(device, torch.bfloat16)
    for name, weight in packed_of(model).items():
        assert weight.device.type == device
        assert_values(weight, before[name], rtol=0)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    assert model.generate(IDS.to(device), **options).shape == (2, 15)
    assert {weight.device.type for weight in packed_of(model.to("meta")).values()} == {"meta"}
    assert {weight.device.type for weight in packed_of(packed_model).values()} == {"cpu"}


def test_packed_experts_compile_into_one_graph(packed_model, device):
    experts = packed_model.to(device).model.layers[0].mlp.experts
    hidden, weights = torch.randn(5, 64, device=device).bfloat16(), torch.rand(5, 2, device=device)
    ids = torch.randint(4, (5, 2), device=device)
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, **options)
    with torch.no_grad():
        for _ in range(3):
            assert torch.equal(compiled(hidden, ids, weights), experts(hidden, ids, weights))


def test_deleting_a_packed_model_frees_its_experts_at_once(qwen, tmp_path):
    model = from_pretrained(tmp_path / "plain", "fp8")
    data = weakref.ref(model.model.layers[0].mlp.experts.down_proj.quantized.raw_arguments[0])
    del model
    assert data() is None


def test_a_16_bit_model_saves_the_checkpoint_that_it_came_from(qwen, tmp_path):
    config, tensors = saved(from_pretrained(tmp_path / "plain"), tmp_path / "again")
    assert config == qwen[0]
    torch.testing.assert_close(tensors, qwen[1], rtol=0, atol=0)


@pytest.mark.parametrize("wrapped", [True, False])
def test_adapters_on_a_packed_model_train_and_save(wrapped, packed_model, tmp_path):
    peft = pytest.importorskip("peft")
    model, fresh = packed_model, copy.deepcopy(packed_model)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    if wrapped:
        model = peft.get_peft_model(model, lora)
    else:
        model.add_adapter(lora)
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(
        fresh, tmp_path / "adapter", autocast_adapter_dtype=wrapped
    )
    assert torch.equal(logits(again), logits(model))


UP = "model.layers.1.mlp.experts.3.up_proj.weight"
QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        (UP, None, f"{UP}: is missing"),
        (QUERY, None, f"{QUERY}: is missing"),
        ("model.layers.1.mlp.experts.", None, "experts.gate_up_proj.*: is missing"),
        (f"{QUERY}_scale_2", None, f"there is no {QUERY}_scale_2"),
        (UP, lambda t: t[:16], rf"{UP}: shape must be \[32, 64\] in values; got \[16, 64\]"),
        (QUERY, lambda t: t[:16], rf"{QUERY}: shape must be \[64, 64\]"),
        ("model.norm.weight", lambda t: t[:16], r"norm.weight: shape must be \[64\]; got \[16\]"),
    ],
)
def test_a_faulty_tensor_is_named_with_its_file(key, change, cause, qwen, tmp_path):
    scheme, held, _ = in_scheme(qwen[1], "modelopt")
    if change:
        held[key] = change(held[key])
    else:
        held = {name: tensor for name, tensor in held.items() if not name.startswith(key)}
    folder = write(tmp_path / "bad", held, qwen[0], scheme, shards=3)
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    file = places.get(key.removesuffix("_scale_2"), INDEX)
    with pytest.raises(ValueError, match=f"^{re.escape(str(folder / file))}: .*{cause}"):
        from_pretrained(folder)


def test_faulty_checkpoints(qwen, tmp_path):
    config, tensors = qwen
    with pytest.raises(ValueError, match=r"config\.json: unknown quantisation scheme: .*'hqq'"):
        from_pretrained(write(tmp_path / "a", tensors, config, {"quant_method": "hqq"}))
    with pytest.raises(ValueError, match=r"safetensors: .*\.4\.up_proj.*none of the 4 experts"):
        from_pretrained(
            write(tmp_path / "b", tensors | {UP.replace("3", "4"): tensors[UP]}, config)
        )
    with pytest.raises(ValueError, match=f"safetensors: {UP}: cannot be quantised .*finite"):
        from_pretrained(write(tmp_path / "c", tensors | {UP: tensors[UP] / 0}, config), "fp8")
    with pytest.raises(ValueError, match=r"config\.json: .*experts interface; LlamaForCausalLM"):
        dense = {"model_type": "llama", "num_hidden_layers": 1}
        from_pretrained(write(tmp_path / "d", tensors, dense))
    with pytest.warns(UserWarning, match="no place for 1 tensors, such as extra.weight"):
        from_pretrained(write(tmp_path / "e", tensors | {"extra.weight": torch.ones(1)}, config))
    file = tmp_path / "e" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors: is cut off"):
        from_pretrained(tmp_path / "e")


def test_nothing_is_unpickled_and_no_code_of_the_checkpoint_runs(qwen, tmp_path):
    folder = tmp_path / "plain"
    (folder / "custom.py").write_text("raise SystemExit('it ran')")
    code = {"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}}
    write(folder, qwen[1], qwen[0] | code | {"architectures": ["Model"]})
    assert type(from_pretrained(folder)) is transformers.Qwen3MoeForCausalLM
    torch.save(qwen[1], folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"Pickled weights .* are never read"):
        from_pretrained(folder)


@pytest.mark.parametrize(
    "argument",
    [
        {"quantize": "int8"},
        {"dtype": torch.float32},
        {"device": "auto"},
        {"quantize_activations": "yes"},
        {"quantize_activations": True},
        {"model_class": "causal"},
        {"attn_implementation": "none such"},
    ],
    ids=str,
)
def test_bad_arguments(argument, qwen, tmp_path):
    with pytest.raises(ValueError, match=f"^{next(iter(argument))}: "):
        from_pretrained(tmp_path / "plain", **argument)


def test_a_missing_folder_and_quantising_twice(packed_model, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"^name_or_folder: "):
        from_pretrained(tmp_path / "nowhere")
    with pytest.raises(ValueError, match=r"^quantize: must be None where .* quantised already"):
        from_pretrained(tmp_path / "packed", "fp8")
