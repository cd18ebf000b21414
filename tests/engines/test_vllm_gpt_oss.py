"""gpt-oss's block, through that model's own loader: biases, interleaved rows and uneven shards."""

import checkpoint_cases as files
import pytest
import torch
from expert_cases import E, Experts
from vllm_layers import DEVICE, Served, as_rank, configs, engine_config

import grouped_moe_gemm as gmg

H, I = 160, 96  # noqa: E741  vLLM's own kernels would pad both, and two ranks get 64 and 32
MODEL = {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "hidden_size": H,
    "intermediate_size": I, "num_local_experts": E, "num_experts_per_tok": 2,
}  # fmt: skip


def without_attention(vllm_config):
    from vllm.model_executor.models import gpt_oss

    def empty(kind):
        module = kind.__new__(kind)
        torch.nn.Module.__init__(module)
        module.config = vllm_config.model_config.hf_config
        module.parallel_config = vllm_config.parallel_config
        return module

    whole, block = (
        empty(gpt_oss.GptOssForCausalLM),
        gpt_oss.MLPBlock(vllm_config, 0, "model.layers.0.mlp"),
    )
    whole.model = empty(gpt_oss.GptOssModel)
    whole.model.layers = torch.nn.ModuleList([torch.nn.ModuleDict({"mlp": block})])
    whole.forward = block.forward
    return whole


@pytest.mark.parametrize("quantized", [False, True], ids=["bf16", "mxfp4"])
@pytest.mark.parametrize("shards", ["whole", "tensor", "expert"])
def test_gpt_oss(quantized, shards):
    shapes = {
        "experts.gate_up_proj": (E, H, 2 * I), "experts.gate_up_proj_bias": (E, 2 * I),
        "experts.down_proj": (E, I, H), "experts.down_proj_bias": (E, H),
        "router.weight": (E, H), "router.bias": (E,),
    }  # fmt: skip
    plain = {f"model.layers.0.mlp.{k}": (torch.randn(v) / 4).bfloat16() for k, v in shapes.items()}
    tensors, values = files.encoded(plain, {"_proj$": files.gpt_oss_mxfp4} if quantized else {})
    w13, b13, w2, b2, router, router_bias = (value.double() for value in values.values())

    ranks, hidden, total = 1 if shards == "whole" else 2, torch.randn(40, H).bfloat16(), 0
    for rank in range(ranks):
        parallel = configs.ParallelConfig(enable_expert_parallel=shards == "expert")
        config = engine_config(
            files.MXFP4 if quantized else None, model=MODEL, parallel_config=parallel
        )
        with as_rank(rank, ranks):
            served = Served(config, without_attention).load(tensors)
            total += served(hidden).float()
        assert served.runner.moe_config.hidden_dim == H
        assert rank or "top-k and experts" in served.log[0]

    logits = torch.nn.functional.linear(
        *(t.to(DEVICE, torch.bfloat16) for t in (hidden, router, router_bias))
    )
    options = {
        "activation": gmg.SwiGLU(7, 1.702, 1),
        "interleaved": True,
        "w13_bias": b13,
        "w2_bias": b2,
    }
    Experts({}, w13.mT, w2.mT).assert_result(total, hidden, logits, gmg.Routing(2), **options)
