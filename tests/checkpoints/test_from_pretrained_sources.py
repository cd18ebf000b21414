"""What `from_pretrained` depends on: the Hub's cache, and the version of transformers."""

import socket

import pytest
import torch
from checkpoint_cases import saved, small_model, write

from grouped_moe_gemm.integrations.transformers import from_pretrained

transformers = pytest.importorskip("transformers")
constants = pytest.importorskip("huggingface_hub.constants")
COMMIT = 40 * "1"
IDS = torch.arange(3, 19)[None]


@pytest.fixture(params=["offline", "local_files_only", "unreachable"])
def without_the_hub(request, monkeypatch, tmp_path):
    """The options of a call. The Hub's address is a port of our own, on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield {"cache_dir": tmp_path, "local_files_only": request.param == "local_files_only"}


@pytest.fixture
def snapshot(tmp_path):
    """A cache as transformers' loader leaves it, with no listing of the repository."""
    repository = tmp_path / "models--nobody--tiny"
    small_model("qwen3_moe").save_pretrained(
        repository / "snapshots" / COMMIT, max_shard_size="60KB"
    )
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


def test_a_cached_model_loads_without_the_hub(snapshot, without_the_hub):
    model = from_pretrained("nobody/tiny", **without_the_hub)
    assert torch.equal(model(IDS).logits, from_pretrained(snapshot)(IDS).logits)


@pytest.mark.parametrize("without_the_hub", ["offline"], indirect=True)
def test_a_cached_commit_loads_offline_unless_it_lacks_a_shard(snapshot, without_the_hub):
    assert from_pretrained("nobody/tiny", revision=COMMIT, **without_the_hub)
    next(snapshot.glob("*.safetensors")).unlink()
    with pytest.raises(OSError, match=r"(?i)offline|is missing"):
        from_pretrained("nobody/tiny", revision=COMMIT, **without_the_hub)


def test_a_model_that_is_not_cached_is_not_found(snapshot, without_the_hub):
    with pytest.raises(FileNotFoundError):
        from_pretrained("nobody/other", **without_the_hub)


SIZES = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 48,
    "num_local_experts": 4, "num_experts_per_tok": 2, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2,
}  # fmt: skip
LATENT = {"q_lora_rank": 32, "index_n_heads": 2}


def older_than(version):
    return [*map(int, transformers.__version__.split(".")[:2])] < [*map(int, version.split("."))]


def checkpoint(folder, family, sizes, published):
    """`published` holds what the publisher's config.json has, and transformers does not write."""
    config = transformers.AutoConfig.for_model(family, **SIZES | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config, tensors = saved(model, folder)
    return write(folder, tensors, config | published)


@pytest.mark.parametrize(
    ("family", "sizes", "published", "fixed", "is_right"),
    [
        ("minimax_m2", {}, {"rotary_dim": 24}, "5.18", lambda m: len(m.rotary_emb.inv_freq) == 12),
        (
            "gpt_oss",
            {},
            {"swiglu_limit": 3.0},
            "5.19",
            lambda m: m.layers[0].mlp.experts.limit == 3,
        ),
        (
            "mimo_v2_flash",
            {"n_routed_experts": 4, "v_head_dim": 32},
            {"sliding_window": 8, "sliding_window_size": 8},
            "5.20",
            lambda m: m.config.sliding_window == 9,
        ),
        (
            "deepseek_v4",
            LATENT | {"o_lora_rank": 32, "o_groups": 2, "index_head_dim": 32},
            {},
            "5.20",
            bool,
        ),
        ("hy_v4", LATENT | {"num_key_value_heads": 2, "kv_lora_rank": 32}, {}, "5.25", bool),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_an_old_transformers_gets_wrong_is_refused(
    family, sizes, published, fixed, is_right, tmp_path
):
    folder = checkpoint(tmp_path, family, sizes, published)
    if older_than(fixed):
        with pytest.raises(ValueError, match=rf'config\.json: .*install "transformers>={fixed}"'):
            from_pretrained(folder)
    else:
        model = from_pretrained(folder)
        assert is_right(model.model) and model(IDS).logits.isfinite().all()


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("minimax_m2", {"rotary_dim": 48}),
        ("minimax_m2", {"rotary_dim": 24, "partial_rotary_factor": 0.5}),
        ("gpt_oss", {"swiglu_limit": 7.0}),
    ],
)
def test_what_every_version_reads_right_is_accepted(family, published, tmp_path):
    model = from_pretrained(checkpoint(tmp_path, family, {}, published))
    assert 2 * len(model.model.rotary_emb.inv_freq) == published.get("rotary_dim", 48)


def test_nemotrons_mamba_layers_have_the_configs_limit_on_time_steps(tmp_path):
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8}
    small_model("nemotron_h", layers_block_type=["mamba", "moe"], **mamba).save_pretrained(tmp_path)
    assert list(from_pretrained(tmp_path).model.layers[0].mixer.time_step_limit) == [0, torch.inf]
