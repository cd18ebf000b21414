"""bench/serve.py's verdicts and table, with a stand-in for the engine's process."""

import json
import subprocess

import pytest
import torch
from _source_loader import ROOT

from grouped_moe_gemm import Int4Weight
from grouped_moe_gemm.integrations._serving.summary import summary

TAKEN = summary({"model.layers.0.mlp.experts": "router and experts"})
LOGPROBS = torch.linspace(-14, -10, 33)


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    import serve

    monkeypatch.setattr(serve, "find_spec", lambda name: True)
    return serve


@pytest.fixture
def bench(serve, monkeypatch, capsys):
    """Runs the script. `line` and `decoded` are the plug-in's, and without `decoded` it crashes."""

    def run(*arguments, line=TAKEN, decoded=LOGPROBS + 0.01):
        commands = []

        def engine(command, env, stdout, stderr):
            commands.append(command)
            on = env["GMG_SERVE"] == "1"
            print("INFO [runner.py:1] Model loading took 18.07 GiB memory and 2 s", file=stdout)
            if on and line:
                print(f"(Worker_TP0) INFO [runner.py:2] {line}", file=stdout)
            if decoded is not None or not on:
                logprobs = {"prefill": LOGPROBS, "batch 4": decoded if on else LOGPROBS}
                measured = {
                    "logprobs": {phase: values.tolist() for phase, values in logprobs.items()},
                    "decode_ms": {4: 2 if on else 3},
                    "prefill_tokens_per_s": 5000 if on else 4000,
                }
                command[4].write_text(json.dumps(measured))
            return subprocess.CompletedProcess(command, 3 * (decoded is None))

        monkeypatch.setattr(subprocess, "run", engine)
        return serve.main(["--batches", "4", *arguments]), capsys.readouterr(), commands

    return run


def test_each_format_gets_its_gains_memory_and_log_line(bench):
    status, printed, _ = bench()
    assert status == 0
    for name in ("bf16", "fp8", "nvfp4", "int4"):
        assert f"{name}: {TAKEN}" in printed.out
        assert f"| {name} | off | 3.00 | 4,000 | 18.07 |  |" in printed.out
        assert f"| {name} | on | 2.00 (1.50x) | 5,000 (1.25x) | 18.07 | 0.008 |" in printed.out


def test_a_users_model_gets_vllms_options_and_its_own_weights(bench):
    status, _, commands = bench("--model", "my/model", "--", "-tp", "2")
    assert status == 0
    assert [c[5:] for c in commands] == 2 * [["8192", "4", "--model=my/model", "-tp", "2"]]


def test_the_seeded_model_may_have_a_shared_expert(bench, serve, monkeypatch, tmp_path):
    write = serve.seeded.write_config
    monkeypatch.setattr(serve.seeded, "write_config", lambda _, *rest: write(tmp_path, *rest))
    line = summary({"layers.0.mlp": "router and experts (with the shared expert)"})
    assert bench("--format", "fp8", "--shared", "768", line=line)[0] == 0
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["shared_expert_intermediate_size"] == 768


@pytest.mark.parametrize("outcome", ["top-k and experts, on its logits", "experts alone, since x"])
def test_a_part_of_one_layer_counts_as_taken(outcome, bench):
    line = summary({"layers.0.mlp": "nothing, since LoRA is enabled", "layers.1.mlp": outcome})
    assert bench("--format", "fp8", line=line)[0] == 0


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ({"line": None}, "loaded no plug-in"),
        ({"line": "grouped_moe_gemm takes nothing: vLLM 0.1 is not a release"}, "took nothing"),
        ({"line": summary({"l.0.experts": "nothing, since there are 0 experts"})}, "took nothing"),
        ({"decoded": LOGPROBS.flip(0)}, "the logprobs differ by 1.655"),
        ({"decoded": LOGPROBS.index_fill(0, torch.tensor(5), torch.nan)}, "differ by nan"),
        ({"decoded": None}, "With the plug-in on, vLLM ended with 3"),
    ],
)
def test_a_fault_is_named_and_fails_the_run(plugin, message, bench):
    status, printed, _ = bench("--format", "fp8", **plugin)
    assert status == 1 and message in printed.err


@pytest.mark.parametrize(
    "arguments",
    [
        "--model m --format fp8", "--model m --layers 2", "--model m --shared 768", "--batches 0",
        "--layers 0", "--shared 0", "--shared 100",
    ],
)  # fmt: skip
def test_bad_options_are_refused(arguments, serve):
    with pytest.raises(SystemExit, match="2"):
        serve.main(arguments.split())


def test_seeded_fp8_weights_depend_on_the_name_alone_and_keep_a_rows_size(serve):
    def weight(layer):
        data, scale = torch.empty(256, 512, dtype=torch.float8_e4m3fn), torch.empty(2, 4)
        serve.seeded.fill(f"layers.{layer}.w13_weight", data)
        serve.seeded.fill(f"layers.{layer}.w13_weight_scale_inv", scale)
        return data.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)

    assert torch.equal(weight(0), weight(0)) and not torch.equal(weight(0), weight(1))
    assert 0.7 < weight(0).norm(dim=1).mean() < 1.3


def test_seeded_int4_weights_are_centred_and_alike_in_either_layout(serve):
    def weight(transposed):
        parts = torch.empty(2, 256, 64, dtype=torch.int32), torch.empty(2, 256, 4).bfloat16()
        parts = [part.mT.contiguous().mT if transposed else part for part in parts]
        for name, part in zip(("packed", "scale"), parts, strict=True):
            serve.seeded.fill(f"layers.0.w13_weight_{name}", part)
        return Int4Weight.from_checkpoint(*parts).dequantize(torch.float32)

    values = weight(False)
    assert torch.equal(values, weight(True))
    assert 0.7 < values.norm(dim=2).mean() < 1.3 and values.mean().abs() < 0.02 * values.std()
