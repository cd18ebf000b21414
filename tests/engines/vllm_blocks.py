"""The MoE blocks of vLLM's own models, with checkpoints for them and their results in float64."""

import importlib
from dataclasses import dataclass, field

import torch
from exact_layer import exact_experts
from expert_cases import FP8_ACTIVATIONS_LIMIT, LIMIT, NAMES, SCHEMES, E, Experts, H, I
from vllm_layers import IS_OLD, PREFIX, Served, engine_config, fused_moe

import grouped_moe_gemm as gmg

# One configuration has every family's names.
MODEL = {
    "hidden_act": "silu", "moe_intermediate_size": I, "intermediate_size": I,
    "num_experts_per_tok": 2, "norm_topk_prob": True, "shared_expert_intermediate_size": I,
    "n_routed_experts": E, "n_shared_experts": 1, "n_group": 4, "topk_group": 2,
    "topk_method": "noaux_tc", "scoring_func": "sigmoid", "routed_scaling_factor": 2.5,
    "moe_num_experts": E, "moe_num_shared_experts": 1, "moe_k": 2, "num_local_experts": E,
    "use_routing_bias": True, "num_shared_experts": 1, "num_experts_per_token": 2,
    "moe_renormalize": True, "use_grouped_topk": True, "num_expert_group": 4,
    "moe_router_activation_func": "sigmoid",
}  # fmt: skip
_GROUPED = {"scoring": "sigmoid", "scale": 2.5, "num_groups": 4, "top_groups": 2}


@dataclass
class Family:
    block: str
    rule: dict = field(default_factory=dict)
    shared: str | None = "shared_experts"  # Qwen's, "shared_expert", has a gate
    bias: str | None = "gate.e_score_correction_bias"
    router_dtype: torch.dtype | None = None
    names: tuple = NAMES


FAMILIES = {
    "qwen3_moe": Family("Qwen3MoeSparseMoeBlock", shared="shared_expert", bias=None),
    "qwen3_next": Family("Qwen3NextSparseMoeBlock", shared="shared_expert", bias=None),
    "deepseek_v2": Family("DeepseekV2MoE", _GROUPED),
    "glm4_moe": Family("Glm4MoE", _GROUPED, router_dtype=torch.float32),
    "ernie45_moe": Family("Ernie4_5_MoeMoE", router_dtype=torch.float32),
    "minimax_m2": Family(
        "MiniMaxM2MoE", {"scoring": "sigmoid"}, None, "e_score_correction_bias", torch.float32,
        ("w1", "w3", "w2"),
    ),
}  # fmt: skip
if IS_OLD:
    FAMILIES["qwen2_moe"] = Family("Qwen2MoeSparseMoeBlock", shared="shared_expert", bias=None)
    FAMILIES["kimi_linear"] = Family("KimiMoE", _GROUPED)


def _build(name, config):
    kind = getattr(
        importlib.import_module(f"vllm.model_executor.models.{name}"), FAMILIES[name].block
    )
    model = config.model_config.hf_config
    if name in ("qwen3_moe", "qwen3_next"):
        return kind(config, prefix=PREFIX)
    if name != "deepseek_v2":
        return kind(model, config.quant_config, prefix=PREFIX)
    if IS_OLD:  # as DeepSeek's decoder layer asks
        scale = {"apply_routed_scale_to_output": True}
    else:
        scale = {"routed_scale_mode": fused_moe.layer.RoutedScaleMode.OUTPUT_FP16_GUARD}
    return kind(model, config.parallel_config, config.quant_config, prefix=PREFIX, **scale)


class _Model(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.mlp = block

    def load_weights(self, tensors):
        for name, tensor in tensors:
            if name.startswith("experts."):
                list(self.mlp.experts.load_weights([(name.removeprefix("experts."), tensor)]))
                continue
            shard = [i for i, part in enumerate((".gate_proj", ".up_proj")) if part in name]
            for part in (".gate_proj", ".up_proj"):
                name = name.replace(part, ".gate_up_proj")
            parameter = self.mlp.get_parameter(name)
            if hasattr(parameter, "weight_loader"):
                parameter.weight_loader(parameter, tensor, *shard)
            else:
                parameter.data.copy_(tensor)

    def forward(self, hidden):
        return self.mlp(hidden)


def _ignoring(quantization, names):
    """A quantization_config under which these of the block's layers stay in 16 bits."""
    if quantization is None:
        return None
    keys = {"fp8": "ignored_layers", "awq": "modules_to_not_convert"}
    key = keys.get(quantization["quant_method"], "ignore")
    return quantization | {key: [f"{PREFIX}.{name}" for name in names]}


class BlockCheckpoint:
    """`plain_shared` leaves the shared expert in 16 bits. Only Qwen's has a width of its own."""

    def __init__(
        self, name="qwen3_moe", scheme="16-bit", dtype=torch.bfloat16, width=I, plain_shared=False
    ):
        self.name, self.dtype, self.width, family = name, dtype, width, FAMILIES[name]
        quantization, encode = SCHEMES[scheme] if isinstance(scheme, str) else scheme
        plain = [
            f"{family.shared}.{part}" for part in ("gate_up_proj", "down_proj") if plain_shared
        ]
        self.quantization = _ignoring(quantization, ["gate", *plain])
        self.experts = Experts.random(encode, dtype, names=family.names)
        self.tensors = {f"experts.{key}": value for key, value in self.experts.tensors.items()}
        self.tensors["gate.weight"] = (torch.randn(E, H) / 16).to(family.router_dtype or dtype)
        self.routing, self.shared = gmg.Routing(2, **family.rule), None
        if family.bias:
            bias = self.tensors[family.bias] = (torch.randn(E) / 16).to(dtype).float()
            self.routing = gmg.Routing(2, selection_bias=bias, **family.rule)
        if family.shared:
            encode = SCHEMES["16-bit"][1] if plain_shared else encode
            self.shared = Experts.random(encode, dtype, (1, width, H))
            self.tensors |= {family.shared + k[1:]: v for k, v in self.shared.tensors.items()}
        if family.shared == "shared_expert":
            self.tensors["shared_expert_gate.weight"] = (torch.randn(1, H) / 16).to(dtype)

    def build(self, change=lambda block: None, **parts):
        """`change` may alter the block before the model is complete."""
        model = MODEL | {"shared_expert_intermediate_size": self.width}
        config = engine_config(self.quantization, self.dtype, model, **parts)

        def build(config):
            change(block := _build(self.name, config))
            return _Model(block)

        return Served(config, build)

    def serve(self, **parts):
        return self.build(**parts).load(self.tensors)

    def hidden(self, tokens):
        return torch.randn(tokens, H).to(self.dtype)

    def exact_shared(self, hidden):
        if self.shared is None:
            return 0
        x, gate = hidden.cpu().double(), self.tensors.get("shared_expert_gate.weight")
        weights = x.new_ones(len(x), 1) if gate is None else (x @ gate.double().T).sigmoid()
        ids = torch.zeros_like(weights).int()
        return exact_experts(x, self.shared.w13, self.shared.w2, weights, ids)[0]

    def check(self, got, hidden, limit=None):
        """From about 64 rows an expert on, FP8 checkpoints have FP8 activations on the GPU."""
        is_fp8 = any(
            t.dtype == torch.float8_e4m3fn and "scale" not in n for n, t in self.tensors.items()
        )
        limit = limit or (FP8_ACTIVATIONS_LIMIT if is_fp8 and len(hidden) > 32 else LIMIT)
        logits = hidden.cpu().double() @ self.tensors["gate.weight"].double().T
        shared = self.exact_shared(hidden)
        self.experts.assert_result(got, hidden, logits, self.routing, limit, shared)
