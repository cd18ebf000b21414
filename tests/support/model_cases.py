"""Small random transformers models, and their experts modules alone."""

import importlib
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification

from grouped_moe_gemm.integrations.transformers import from_pretrained

OURS = "grouped_moe_gemm"
VOCABULARY, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 96, 64, 32, 8, 2

_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE,
    "moe_intermediate_size": INTERMEDIATE, "shared_expert_intermediate_size": INTERMEDIATE,
    "num_experts": EXPERTS, "num_local_experts": EXPERTS, "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 32, "n_group": 2, "topk_group": 1,
    "first_k_dense_replace": 0, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_LATENT = {
    "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16,
    "v_head_dim": 32, "head_dim": 16,
}  # fmt: skip

# A model type, and what it needs beyond the sizes. DeepSeek-V4's limit is low, to be met.
FAMILIES = {
    "mixtral": {},
    "qwen2_moe": {},
    "qwen3_moe": {},
    "olmoe": {},
    "granitemoe": {},
    "glm4_moe": {},
    "deepseek_v3": _LATENT,
    "deepseek_v4": {
        "swiglu_limit": 1.0, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2,
        "layer_types": ["sliding_attention"] * 2, "mlp_layer_types": ["moe"] * 2,
    },
    "gpt_oss": {},
    "openai_privacy_filter": {},
    "gemma4_text": {
        "enable_moe_block": True, "top_k_experts": TOP_K, "global_head_dim": 32,
        "hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"],
    },
    "nemotron_h": {
        "layers_block_type": ["attention", "moe", "moe"], "moe_latent_size": 32,
        "moe_shared_expert_intermediate_size": INTERMEDIATE, "num_hidden_layers": 3,
    },
    "lfm2_moe": {"num_dense_layers": 0, "layer_types": ["conv", "full_attention"]},
    "phimoe": {"hidden_act": "gelu_10"},  # the fused layer has no clipped GELU
}  # fmt: skip


def experts_in(model):
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]


def randomize(experts):
    """Values of about 1 at each step, so that the experts matter and their activation curves."""
    for name, parameter in experts.named_parameters():
        if parameter.dim() == 3:
            inputs = parameter.shape[1 if experts.is_transposed else 2]
            torch.nn.init.normal_(parameter, std=inputs**-0.5)
        else:
            torch.nn.init.normal_(parameter, mean=0 if "bias" in name else 1, std=0.3)


def small_model(family, device="cpu", implementation=OURS, dtype=torch.bfloat16, **changes):
    defaults = AutoConfig.for_model(family).to_dict()
    sizes = {name: size for name, size in _SIZES.items() if name in defaults}
    config = AutoConfig.for_model(
        family, **sizes | {"initializer_range": 0.1} | FAMILIES.get(family, {}) | changes
    )
    encoder = family == "openai_privacy_filter"
    model = (AutoModelForTokenClassification if encoder else AutoModelForCausalLM).from_config(
        config, experts_implementation=implementation, dtype=dtype
    )
    for experts in experts_in(model):
        randomize(experts)
    return model.to(device).eval()


def save_chat_model(path):
    """A tiny Granite. The words are w0, w1 and so on, and a chat puts w5 before the prompt."""
    torch.manual_seed(0)
    small_model("granitemoe", implementation="eager").save_pretrained(path)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template="w5 {{ messages[0]['content'] }}"
    ).save_pretrained(path)
    return path


def experts_classes():
    """(folder, class name) for every user of the interface in the installed transformers."""
    pattern = r"^@use_experts_implementation.*\n(?:[@ )].*\n)*class (\w+)"
    return [
        (file.parent.name, name)
        for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
        if "@use_experts_implementation" in (text := file.read_text(encoding="utf-8"))
        for name in re.findall(pattern, text, re.M)
    ]


def small_experts(folder="mixtral", name="MixtralExperts", device="cpu", **changes):
    """One experts module in FP32, whose values BF16 can hold."""
    source = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    settings = _SIZES | {
        "moe_num_experts": EXPERTS, "expert_ffn_hidden_size": INTERMEDIATE, "moe_latent_size": None,
        "hidden_act": "silu", "hidden_activation": "gelu_pytorch_tanh", "mlp_hidden_act": "relu2",
        "swiglu_alpha": 1.702, "swiglu_limit": 1.3, "swiglu_limits": [1.3], "limit_after_act": True,
        "mlp_gate_softcap": 2.0, "mlp_up_softcap": 3.0, "rms_norm_eps": 1e-6, "post_norm_eps": 1e-6,
        "moe_hidden_size": HIDDEN, "_experts_implementation": OURS,
    }  # fmt: skip
    cls = getattr(source, name)
    layer = [0] if "layer_idx" in inspect.signature(cls.__init__).parameters else []
    experts = cls(SimpleNamespace(**settings | changes), *layer)
    randomize(experts)
    return experts.bfloat16().float().to(device)


def routed_tokens(tokens, device, dtype=torch.bfloat16):
    """The arguments of an experts module. The last expert is idle."""
    hidden = torch.randn(tokens, HIDDEN).to(device, dtype).requires_grad_()
    weights, ids = torch.rand(tokens, EXPERTS - 1).topk(TOP_K)
    return hidden, ids.to(device), weights.to(device, dtype).requires_grad_()


def with_gradients(result, inputs):
    """`result`, and the gradients of a fixed random projection of it."""
    direction = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    loss = (result.float() * direction.to(result.device)).sum()
    return [result, *torch.autograd.grad(loss, inputs)]


def loaded_model(folder, family, device="cpu", quantize=None, dtype=torch.float16, **changes):
    """From our loader, with biases that matter to its routing."""
    if family == "deepseek_v4":
        pytest.importorskip("transformers", "5.20")
    model = small_model(family, implementation="eager", **changes)
    for block in blocks_in(model):
        for name, tensor in block.state_dict().items():
            if name.endswith("bias") or name in ("gate.weight", "router.weight"):
                tensor.normal_(std=0.15)
    model.save_pretrained(folder)
    return from_pretrained(folder, quantize, dtype=dtype, device=device, progress=False)


def blocks_in(model):
    return [module for module in model.modules() if hasattr(module, "experts")]


def is_fused(block):
    return block.extra_repr() == "fused_moe=True"


def own_forward(block, *inputs):
    """transformers' code for the block, around our experts."""
    own = next(c for c in reversed(type(block).__mro__) if c.__name__ == type(block).__name__)
    return own.forward(block, *inputs)


class Operators(TorchDispatchMode):
    """Lists the names of those that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator._opname)
        return operator(*args, **kwargs or {})
