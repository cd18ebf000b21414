"""`route` against transformers' own routers, which run in FP32 on the CPU."""

from types import SimpleNamespace

import pytest
import torch
from routing_cases import MODELS, exact_selection

import grouped_moe_gemm as gmg

ROUTERS = {
    "deepseek-v3": ("deepseek_v3", "DeepseekV3TopkRouter"),
    "mixtral": ("mixtral", "MixtralTopKRouter"),
    "qwen3": ("qwen3_moe", "Qwen3MoeTopKRouter"),
    "gpt-oss": ("gpt_oss", "GptOssTopKRouter"),
    "glm-4.5-air": ("glm4_moe", "Glm4MoeTopkRouter"),
}


@torch.no_grad()
def compare(name, device):
    (family, router_class), model = ROUTERS[name], MODELS[name]
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    routing = model.routing(device)
    config = SimpleNamespace(
        hidden_size=256, num_experts=model.experts, num_local_experts=model.experts,
        n_routed_experts=model.experts, num_experts_per_tok=model.top_k, norm_topk_prob=True,
        n_group=routing.num_groups, topk_group=routing.top_groups,
        routed_scaling_factor=routing.scale,
    )  # fmt: skip
    # Coarse values make the logits exact in FP32, in any order of summation.
    x = torch.randint(-16, 17, (64, 256)) / 8
    w = torch.randint(-128, 129, (model.experts, 256)) / 1024
    router = getattr(module, router_class)(config)
    router.weight.copy_(w)
    if routing.selection_bias is not None:
        router.e_score_correction_bias.copy_(routing.selection_bias)
    if routing.logit_bias is not None:
        router.bias.copy_(routing.logit_bias)

    def by_expert(weights, ids):
        return torch.zeros(64, model.experts).scatter(1, ids.cpu().long(), weights.cpu())

    got = gmg.route(x.to(device, torch.bfloat16), w.to(device, torch.bfloat16), routing)
    clear = exact_selection(x @ w.T, routing)[2]
    assert clear.sum() >= 60
    torch.testing.assert_close(
        by_expert(*got)[clear], by_expert(*router(x)[1:])[clear], rtol=2e-5, atol=0, msg=name
    )


def test_the_same_experts_get_the_same_weights(device):
    """One test for all models, so that only one parallel worker pays for the import."""
    for name in ROUTERS:
        compare(name, device)
