"""Small checkpoints for an engine to serve, and the FP32 models that its logprobs are held to."""

import re
from dataclasses import dataclass, field

import checkpoint_cases as files
import tokenizers
import torch
import transformers
from vllm_engines import VOCABULARY

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 512, "max_position_embeddings": 1024}


@dataclass
class Family:
    sizes: dict
    # The most that an engine's rounding may add to the logprobs, as `error` measures it.
    ceiling: float
    scheme: dict | None = None
    encoders: dict = field(default_factory=dict)


FAMILIES = {
    "deepseek_v3": Family(
        {
            "num_hidden_layers": 3,
            "intermediate_size": 512,
            "moe_intermediate_size": 256,
            "n_routed_experts": 32,
            "num_experts_per_tok": 4,
            "n_group": 4,
            "topk_group": 2,
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "routed_scaling_factor": 2.5,
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
            # vLLM's MLA takes only the heads of published models. These are the smallest.
            "q_lora_rank": 128,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 64,
            "v_head_dim": 128,
        },
        ceiling=0.08,
        scheme=files.BLOCK | {"activation_scheme": "dynamic"},
        encoders={r"experts\..*weight$": files.fp8("block", "_scale_inv")},
    ),
    "gpt_oss": Family(
        {
            # Odd multiples of 64, as the published 2880 is.
            "hidden_size": 448,
            "intermediate_size": 320,
            "num_local_experts": 16,
            "num_experts_per_tok": 4,
            "num_attention_heads": 8,
            "head_dim": 64,
            "sliding_window": 32,
            "max_position_embeddings": 131072,
        },
        ceiling=0.02,
        scheme=files.MXFP4,
        encoders={r"experts\.\w+_proj$": files.gpt_oss_mxfp4},
    ),
    "mixtral": Family(
        {"intermediate_size": 384, "num_local_experts": 8, "num_attention_heads": 4},
        ceiling=0.02,
    ),
}


def _fill(name, tensor):
    """The embedding and each layer's routed experts add about as much to the residual stream."""
    if "norm" in name:
        tensor.uniform_(0.8, 1.2)
    elif name.endswith("bias"):
        tensor.normal_(std=0.05 if "correction" in name else 0.2)
    elif "embed" in name or "sinks" in name:
        tensor.normal_()
    else:
        gain = 0.25 if "o_proj" in name else 1
        # gpt-oss stacks its experts as [E, K, N].
        tensor.normal_(std=gain / tensor.shape[1] ** 0.5)


def write(name, folder):
    """Writes a checkpoint with new weights, and returns the FP32 model of the same values."""
    family = FAMILIES[name]
    config, tensors = files.saved(files.small_model(name, **_COMMON | family.sizes), folder)
    for key, tensor in tensors.items():
        _fill(key, tensor)
    held, values = files.encoded(tensors, family.encoders)
    plain = [key.removesuffix(".weight") for key in tensors if re.search(r"proj\w*\.weight$", key)]
    plain = [key for key in plain if "experts" not in key]
    files.write(folder, held, config, family.scheme and family.scheme | {"ignored_layers": plain})
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    exact = files.write(folder.with_name(f"{folder.name}-exact"), values, config)
    return transformers.AutoModelForCausalLM.from_pretrained(
        exact, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


@torch.no_grad()
def logprobs(model, tokens):
    """[len(tokens) - 1, VOCABULARY], with a row for each token but the first."""
    return model(torch.tensor([tokens[:-1]])).logits[0].float().log_softmax(-1)


def distance(got, want):
    """The RMS distance of a position's logprobs, whose standard deviation is about 1.

    It is the median over positions, because rounding lets a near tie pick another expert.
    """
    assert got.isfinite().all()
    return (got - want).square().mean(-1).sqrt().median().item()


def error(model, tokens, got):
    """`got` holds the logprobs at the last positions of `tokens`."""
    return distance(got, logprobs(model, tokens)[-len(got) :])
