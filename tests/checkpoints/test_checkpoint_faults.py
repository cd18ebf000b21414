"""Files as people save them load, and spoilt or oversized ones get a ValueError with their name."""

import copy
import json
import math
import random
import re
import subprocess
import sys

import pytest
import torch
from checkpoint_cases import (
    BLOCK,
    E4M3,
    INDEX,
    SCHEMES,
    encoded,
    in_scheme,
    saved,
    separate_layer,
    small_model,
    write,
)

from grouped_moe_gemm.checkpoints import Checkpoint
from grouped_moe_gemm.integrations.transformers import from_pretrained

LAYER = "model.layers.0.mlp.experts"
UP = f"{LAYER}.2.up_proj.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"
WEIGHTS = "model.safetensors"


def load(folder, **options):
    return from_pretrained(folder, progress=False, **options)


def read(folder, **options):
    return Checkpoint(folder).read_experts(0, **options)


def refused(loader, file, cause, **options):
    with pytest.raises(ValueError, match=f"(?s)^{re.escape(str(file))}: .*{cause}"):
        loader(file.parent, **options)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    torch.manual_seed(0)
    return saved(small_model("qwen3_moe", num_hidden_layers=1), tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_json_file_may_have_any_unicode_encoding(encoding, qwen, tmp_path):
    _, held, _ = in_scheme(qwen[1], "modelopt")
    folder = write(tmp_path, held, qwen[0] | {"note": "größer"}, shards=2)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    ids = torch.arange(3, 19)[None]
    expected = load(folder)(ids).logits
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_bytes()), indent=2, ensure_ascii=False)
        file.write_text(text, encoding, newline="\r\n")
    model = load(folder)
    assert torch.equal(model(ids).logits, expected) and read(folder).w2.shape == (4, 64, 32)
    assert model.generation_config.top_k == 7 and model.config.note == "größer"


def test_generation_settings_in_the_config_are_kept(qwen, tmp_path):
    folder = write(tmp_path, qwen[1], qwen[0] | {"do_sample": True, "top_k": 70})
    assert load(folder).generation_config.top_k == 70


@pytest.mark.parametrize(
    ("stored", "value", "dtype"),
    [
        (torch.bfloat16, -1e5, torch.float16),
        (torch.float32, 3.4e38, torch.bfloat16),
        (torch.float64, 1e300, torch.bfloat16),
        (torch.bfloat16, math.inf, torch.bfloat16),
        (torch.bfloat16, math.nan, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("key", [UP, QUERY, "model.norm.weight"])
def test_a_value_that_would_not_be_finite(key, stored, value, dtype, qwen, tmp_path, device):
    tensor = qwen[1][key].to(stored, copy=True)
    tensor.view(-1)[5] = value
    file = write(tmp_path, qwen[1] | {key: tensor}, qwen[0]) / WEIGHTS
    for loader in (load, read) if key == UP else (load,):
        refused(loader, file, f"{key}: every value must be finite", dtype=dtype, device=device)


def test_a_vector_may_be_stored_as_infinite_but_may_not_become_so(tmp_path):
    config, tensors = saved(small_model("gpt_oss", num_hidden_layers=1), tmp_path / "a")
    sinks, bias = "model.layers.0.self_attn.sinks", f"{LAYER}.down_proj_bias"
    tensors[sinks][0] = -math.inf
    model = load(write(tmp_path / "b", tensors, config), dtype=torch.float16)
    assert model.get_parameter(sinks)[0] == -math.inf
    for key, loader in ((sinks, load), (bias, load), (bias, read)):
        large = tensors[key].clone()
        large[1] = 1e5
        file = write(tmp_path / "c", tensors | {key: large}, config) / WEIGHTS
        refused(loader, file, f"{key}: .*finite in torch.float16", dtype=torch.float16)


def rescaled(held, key, factor):
    """With the outermost scale of the weight `key` changed so that its values grow by `factor`."""
    ends = ("_scale_2", "_global_scale", "_scale_inv", "_scale")
    name = next(n for n in [*(key + end for end in ends), key[:-6] + "scale"] if n in held)
    scale = held[name].double()
    scale = scale / factor if "global" in name else scale * factor
    if held[name].dtype == torch.float8_e8m0fnu:
        return held | {name: scale.clamp(2.0**-127, 2.0**127).to(held[name].dtype)}
    return held | {name: scale.float()}


SCALED = [
    "modelopt",
    "compressed-nvfp4",
    "compressed-channel",
    "block-fp32",
    "block-with-fp4-experts",
]


@pytest.mark.parametrize("key", [UP, QUERY])
@pytest.mark.parametrize("scheme", SCALED)
def test_a_scale_that_gives_infinity_or_zeros(scheme, key, qwen, tmp_path):
    quantization, held, _ = in_scheme(qwen[1], scheme)

    def file(factor):
        return write(tmp_path, rescaled(held, key, factor), qwen[0], quantization) / WEIGHTS

    module = key.removesuffix("weight")
    for loader in (load, read) if key == UP else (load,):
        refused(loader, file(2.0**26), f"{key}.*finite in torch.float16", dtype=torch.float16)
        loader(tmp_path, dtype=torch.bfloat16)
        refused(loader, file(2.0**136), f"{module}.*(finite|infinity)")
        refused(loader, file(2.0**-200), f"{module}.*zeros")
    if key == QUERY:
        refused(load, file(2.0**-40), f"{key}.*zeros in torch.float16", dtype=torch.float16)


@pytest.mark.parametrize("key", [UP, QUERY])
def test_block_scales_that_are_all_zero(key, qwen, tmp_path):
    quantization, held, _ = in_scheme(qwen[1], "modelopt")
    held[f"{key}_scale"] = torch.zeros_like(held[f"{key}_scale"])
    refused(load, write(tmp_path, held, qwen[0], quantization) / WEIGHTS, f"{key}_scale: .*zeros")
    held[key] = torch.full_like(held[key], 0x80)  # the codes of 0 and -0
    assert load(write(tmp_path, held, qwen[0], quantization))


def test_large_scales_are_accepted_where_the_codes_are_small(tmp_path):
    tensors = separate_layer(LAYER, sizes=(1, 32, 64))
    held = {name: torch.ones_like(weight).to(E4M3) for name, weight in tensors.items()}
    held |= {f"{name}_scale": torch.tensor(6e4) for name in tensors}
    assert (
        read(write(tmp_path, held, scheme=BLOCK), dtype=torch.float16).w2.dequantize().min() > 5e4
    )


@pytest.mark.parametrize("key", [UP, QUERY])
def test_a_nan_byte_in_fp8(key, qwen, tmp_path):
    held, _ = encoded(qwen[1], {key: SCHEMES["block-fp32"][1], "experts": SCHEMES["block-fp32"][1]})
    held[key].view(torch.uint8)[3, 5] = 0xFF
    refused(load, write(tmp_path, held, qwen[0], BLOCK) / WEIGHTS, f"{key}: .*NaN")


def test_quantising_does_not_hide_a_value_beyond_fp16(qwen, tmp_path):
    file = write(tmp_path, qwen[1] | {UP: qwen[1][UP] * 1e6}, qwen[0]) / WEIGHTS
    refused(load, file, f"{UP}: .*finite in torch.float16", quantize="fp8", dtype=torch.float16)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_local_experts": 10**7}, "from 0 to 4096"),
        ({"num_local_experts": "4"}, "whole number"),
        ({"num_local_experts": True}, "whole number"),
        ({"num_experts_per_tok": 33}, "from 0 to 32"),
        ({"num_hidden_layers": 10**6}, "from 0 to 512"),
        ({"vision_config": {"depth": 10**6}}, "vision_config.depth must be at most 512"),
        ({"num_labels": 10**9}, "num_labels"),
        ({"hidden_size": -64}, "hidden_size"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_theta": math.nan}}, "rope_theta must be a number"),
        ({"a": 60_000 * [0]}, "at most 50000 settings"),
        ({"text_config": [1]}, "JSON object"),
        ({"a": json.loads(40 * "[" + 40 * "]")}, "at most 32 deep"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_both_loaders_refuse(change, cause, qwen, tmp_path):
    for loader in (load, read):
        refused(loader, write(tmp_path, qwen[1], qwen[0] | change) / "config.json", cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_act": "none such"}, "does not know 'none such'"),
        ({"architectures": [5]}, "architectures"),
        ({"model_type": ["qwen3_moe"]}, "model_type"),
        ({"dtype": "bf16"}, "bf16"),
        ({"num_attention_heads": -2}, "negative"),
        ({"num_experts_per_tok": 5}, "from 1 to 4"),
        ({"num_experts_per_tok": 0}, "from 1 to 4"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "finite"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_gives_no_model(change, cause, qwen, tmp_path):
    refused(load, write(tmp_path, qwen[1], qwen[0] | change) / "config.json", cause)


@pytest.mark.parametrize("text", ["{", "[]", '{"max_new_tokens": "many"}', '{"top_p": NaN}'])
def test_a_malformed_generation_config(text, qwen, tmp_path):
    file = write(tmp_path, qwen[1], qwen[0]) / "generation_config.json"
    file.write_text(text)
    refused(load, file, "")


def with_header(file, change):
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    change(header)
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + content[start:])
    return file


def empty(*shape):
    return {"dtype": "BF16", "shape": shape, "data_offsets": [0, 0]}


@pytest.mark.parametrize(
    ("added", "cause"),
    [
        ({UP: ["BF16", [0], [0, 0]]}, "must be described by"),
        ({f"{LAYER}.{10**12}.up_proj.weight": empty(0)}, "4096 experts"),
        ({f"{LAYER}.{5000 * '9'}.up_proj.weight": empty(0)}, "1000 characters"),
        ({"a.gate_up_proj": empty(10**12, 0, 0), "a.down_proj": empty(10**12, 0, 0)}, "4096"),
        ({"a.gate_up_proj": empty(4, 0, 2**40), "a.down_proj": empty(4, 2**40, 0)}, "shape"),
        ({"a.gate_up_proj": empty(3, 0, 0), "a.down_proj": empty(3, 0, 0)}, "the 4 experts of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_is_malformed_or_past_the_limits(added, cause, qwen, tmp_path):
    file = write(tmp_path, qwen[1], qwen[0]) / WEIGHTS
    refused(read, with_header(file, lambda header: header.update(added)), cause)


ODD = [None, -1, 0, True, 1.5, "x", "", [], {}, [5], [[]], {"a": 1}, 500, 10**9, 2**63, 10**30]


def spoil(content, generator):
    """Replaces one value, at any depth."""
    key = generator.choice(list(content) if isinstance(content, dict) else range(len(content)))
    if content[key] and isinstance(content[key], dict | list) and generator.random() < 0.8:
        spoil(content[key], generator)
    else:
        content[key] = copy.deepcopy(generator.choice(ODD))


@pytest.mark.filterwarnings("ignore:.*has no place")
@pytest.mark.parametrize("name", ["config.json", INDEX, "model-0.safetensors"])
def test_any_spoilt_field_loads_or_is_refused_by_a_files_name(name, qwen, tmp_path):
    quantization, held, _ = in_scheme(qwen[1], "compressed-nvfp4")
    file = write(tmp_path, held, qwen[0], quantization, shards=2) / name
    clean, generator, refusals = file.read_bytes(), random.Random(0), 0
    for _ in range(100):
        file.write_bytes(clean)
        if name.endswith(".json"):
            spoil(content := json.loads(clean), generator)
            file.write_text(json.dumps(content))
        else:
            with_header(file, lambda header: spoil(header, generator))
        for loader in (read, load):
            try:
                loader(tmp_path)
            except ValueError as error:
                assert re.match(rf"{re.escape(str(tmp_path))}.[\w.-]+: ", str(error))
                refusals += 1
    assert refusals > 40


UNDER_A_CAP = """
import resource, sys
from pathlib import Path
from grouped_moe_gemm.integrations.transformers import from_pretrained

clean, *folders = sys.argv[1:]
from_pretrained(clean, progress=False)
held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**28, held + 2**28))
for folder in folders:
    try:
        from_pretrained(folder, progress=False)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_sizes_that_the_files_cannot_back_are_refused_within_256_mb(
    qwen, tmp_path, launch, monkeypatch
):
    config, tensors = qwen
    cases = [
        ({"num_hidden_layers": 512}, "config.json", "512 layers"),
        ({"num_local_experts": 4096}, WEIGHTS, "is missing"),
        ({"vocab_size": 10**9}, WEIGHTS, "shape must be"),
        ({"head_dim": 10**9}, WEIGHTS, "shape must be"),
        ({"a": [{}] * 3_000_000}, "config.json", "values"),
        ({}, "config.json", "at most 32 MiB"),
    ]
    folders = [write(tmp_path / str(i), tensors, config | c[0]) for i, c in enumerate(cases)]
    with (folders[-1] / "config.json").open("r+b") as file:
        file.truncate(2**30)
    (tmp_path / "script.py").write_text(UNDER_A_CAP)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    clean = write(tmp_path / "clean", tensors, config)
    command = [sys.executable, *launch, tmp_path / "script.py", clean, *folders]
    run = subprocess.run(command, capture_output=True, text=True)
    lines = run.stdout.splitlines()
    assert len(lines) == len(cases), run.stderr[-2000:]
    for line, folder, (_, name, cause) in zip(lines, folders, cases, strict=True):
        assert line.startswith(f"{folder / name}: ") and cause in line
