"""A real engine finds the installed plug-in, and gives the logprobs that it gives without it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
from expert_cases import H
from sglang_models import Checkpoint, files, write_config

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.hopper,
    pytest.mark.skipif(
        not entry_points(group="sglang.srt.plugins", name="grouped_moe_gemm"),
        reason="SGLang finds the plug-in only in an installed package",
    ),
]
LAYERS = 2
LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def write_mixtral(folder):
    """The experts make most of the residual stream, so that an error of theirs shows."""
    tensors = {
        "model.embed_tokens.weight": torch.randn(128, H) / 2,
        "model.norm.weight": torch.ones(H),
        "lm_head.weight": torch.randn(128, H) / 8,
    }
    for layer in range(LAYERS):
        block = Checkpoint.random(names=("w1", "w3", "w2")).tensors
        own = {f"block_sparse_moe.{name}": tensor for name, tensor in block.items()}
        own |= {f"self_attn.{name}_proj.weight": torch.randn(H, H) / 32 for name in "qkvo"}
        own |= {f"{name}_layernorm.weight": torch.ones(H) for name in ("input", "post_attention")}
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in own.items()}
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    files.safetensors.save_file(tensors, folder / "model.safetensors")
    write_config(folder, "mixtral", num_hidden_layers=LAYERS)


def serve(folder, switch):
    """Returns the log, and for each prompt its tokens' and its answer's (logprob, id, _)."""
    script, result = Path(__file__).with_name("sglang_engine.py"), folder / f"{switch}.json"
    variables = LOOPBACK | {
        "GMG_SERVE": switch,
        "HF_HUB_OFFLINE": "1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/{switch}.store",
    }
    done = subprocess.run(
        [sys.executable, script, folder, result], env=os.environ | variables,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout, json.loads(result.read_text())


def test_logprobs_agree_with_the_plug_in_on_and_off(tmp_path):
    write_mixtral(tmp_path)
    with ThreadPoolExecutor() as pool:
        (log, ours), (stock_log, stock) = pool.map(serve, [tmp_path] * 2, "10")
    assert log.count("grouped_moe_gemm takes") == 1
    assert "model.layers.{0-1}.block_sparse_moe.experts: router and experts" in log
    assert "grouped_moe_gemm takes" not in stock_log

    prefill, decode = [], []
    for (prompt, answer), (stock_prompt, stock_answer) in zip(ours, stock, strict=True):
        prefill += [a[0] - b[0] for a, b in zip(prompt[1:], stock_prompt[1:], strict=True)]
        for a, b in zip(answer, stock_answer, strict=True):
            if a[1] != b[1]:  # rounding has broken a tie, and the texts part
                break
            decode.append(a[0] - b[0])
    assert len(decode) >= 6
    # SGLang rounds its logits to BF16, so a few tokens visit another expert.
    for errors in (prefill, decode):
        assert torch.tensor(errors).abs().quantile(0.75) < 0.06
