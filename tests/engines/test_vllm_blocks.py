"""The blocks of vLLM's models run as one call, with their routers and shared experts."""

import dataclasses

import checkpoint_cases as files
import pytest
import torch
from expert_cases import FP8_ACTIVATIONS_LIMIT, SCHEMES, H
from vllm_blocks import FAMILIES, BlockCheckpoint
from vllm_layers import (
    DEVICE,
    IS_OLD,
    addresses,
    as_rank,
    calls_of,
    choose_reload_mode,
    configs,
    replayable,
    stock,
)

import grouped_moe_gemm as gmg

WHOLE = "router and experts (with the shared expert)"
TOKENS = (1, 24, 600 if DEVICE.type == "cuda" else 0)


def the_call(served, hidden):
    """The result, and the arguments of the one `fused_moe` that must give it."""
    with calls_of("_runner", "fused_moe") as calls:
        result = served(hidden)
    ((_, args, kwargs),) = calls.mock_calls
    return result, args, kwargs


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_one_call(family):
    if family == "qwen3_next" and not IS_OLD and DEVICE.type == "cpu":
        pytest.skip("this vLLM cannot import that model without a GPU")
    checkpoint = BlockCheckpoint(family)
    served, hidden = checkpoint.serve(), checkpoint.hidden(24)
    assert served.log[0].endswith(WHOLE if checkpoint.shared else "router and experts")
    checkpoint.check(the_call(served, hidden)[0], hidden)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_in_each_format_the_shared_expert_joins_the_routed_ones(scheme):
    checkpoint = BlockCheckpoint(scheme=scheme)
    served = checkpoint.build()
    before = addresses(served)
    assert served.load(checkpoint.tensors).log[0].endswith(WHOLE)
    assert before.items() <= addresses(served).items()
    for tokens in TOKENS:
        hidden = checkpoint.hidden(tokens)
        result, (_, *args), kwargs = the_call(served, hidden)
        checkpoint.check(result, hidden)
    for tokens in (1, 8, 64, 8192):
        plan = gmg.explain(gmg.fused_moe, result.new_empty(tokens, H), *args, **kwargs)
        assert "the shared expert joins them" in plan.problem


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "fp8-block", "width": 384},
        {"scheme": "fp8-block", "plain_shared": True},
        {"scheme": "modelopt-nvfp4", "plain_shared": True, "width": 72},
        {"scheme": "int4-compressed", "plain_shared": True},
        {"dtype": torch.float16},
    ],
    ids=["wider", "beside-fp8", "beside-nvfp4", "beside-int4", "fp16"],
)
def test_a_shared_expert_of_another_kind(options):
    checkpoint = BlockCheckpoint(**options)
    served = checkpoint.serve()
    assert served.log[0].endswith(WHOLE)
    for tokens in TOKENS:
        hidden = checkpoint.hidden(tokens)
        checkpoint.check(served(hidden), hidden)


def test_scales_that_are_powers_of_two_as_in_deepseek_v4(monkeypatch):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    def with_such_scales():
        encode = files.fp8("block", "_scale_inv", torch.float8_e8m0fnu)
        checkpoint = BlockCheckpoint(scheme=(SCHEMES["fp8-block"][0], encode))
        for name, tensor in checkpoint.tensors.items():
            if name.startswith("experts.") and "scale" in name:
                checkpoint.tensors[name] = tensor.float()
        return checkpoint

    monkeypatch.setattr(Fp8Config, "is_scale_e8m0", True, raising=False)
    first, later = with_such_scales(), with_such_scales()
    served, hidden = first.serve(), first.hidden(8).to(DEVICE)
    assert served.model.mlp.shared_expert.down_proj.weight_scale_inv.dtype.itemsize == 1
    run, before = replayable(served, hidden), addresses(served)
    first.check(run(), hidden)
    served.reload(later.tensors)
    assert addresses(served) == before
    later.check(run(), hidden)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("mode", ["auto", "layerwise"])
def test_a_reload(scheme, mode, monkeypatch):
    choose_reload_mode(mode, scheme, monkeypatch)
    first, later = BlockCheckpoint(scheme=scheme), BlockCheckpoint(scheme=scheme)
    served, hidden = first.serve(), first.hidden(8).to(DEVICE)
    run, before = replayable(served, hidden), addresses(served)
    served.reload(later.tensors)
    assert addresses(served) == before
    later.check(run(), hidden)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v2"])
@pytest.mark.parametrize("scheme", ["16-bit", "fp8-block", "modelopt-nvfp4", "int4-awq"])
@pytest.mark.parametrize("by", ["tensor", "expert"])
def test_two_ranks_add_up_in_one_reduction_each(family, scheme, by):
    checkpoint, parts = BlockCheckpoint(family, scheme), []
    hidden = checkpoint.hidden(24)
    checkpoint.build()
    for rank in range(2):
        parallel = configs.ParallelConfig(enable_expert_parallel=by == "expert")
        with as_rank(rank, 2, lambda part: parts.append(part.float()) or part):
            served = checkpoint.serve(parallel_config=parallel)
            served(hidden)
        assert rank or served.log[0].endswith(WHOLE)
    first, second = parts
    checkpoint.check(first + second, hidden)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v2", "glm4_moe"])
def test_torch_compile_sees_the_layers_operator_and_no_arithmetic(family):
    checkpoint, graphs = BlockCheckpoint(family, "fp8-block"), []
    served, hidden = checkpoint.serve(), checkpoint.hidden(8)
    torch.compiler.reset()
    compiled = torch.compile(
        served.model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    with served.step():
        checkpoint.check(compiled(hidden.to(DEVICE, copy=True)), hidden)
    called = {str(node.target) for node in graphs[0].graph.nodes if node.op.startswith("call")}
    assert called - {"view"} == {"vllm.moe_forward"}


def test_parameters_keep_their_names():
    checkpoint = BlockCheckpoint("glm4_moe", "fp8-block")
    with stock():
        theirs = checkpoint.build()
    assert list(addresses(checkpoint.build())) == list(addresses(theirs))


@pytest.mark.parametrize("family", ["deepseek_v2", "glm4_moe"])
def test_vllms_router_may_return_later(family):
    checkpoint = BlockCheckpoint(family, "fp8-block")
    served, hidden = checkpoint.serve(), checkpoint.hidden(24)
    logits = hidden.double() @ checkpoint.tensors["gate.weight"].double().T
    served.model.mlp.gate.forward = lambda _: (logits.float().to(DEVICE), None)
    checkpoint.check(served(hidden), hidden)

    router, recorded = served.runner.router, []
    router.set_capture_fn(recorded.append)
    if DEVICE.type == "cpu":  # vLLM's top-k is a CUDA kernel; it leaves out the routed scale
        unscaled = dataclasses.replace(checkpoint.routing, scale=1.0)
        router._compute_routing = lambda _, found, *__, **___: gmg.select_experts(found, unscaled)
    checkpoint.check(served(hidden), hidden)
    assert len(recorded) == 1


def test_rows_of_padding_leave_the_others_alone(monkeypatch):
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")
    checkpoint = BlockCheckpoint("deepseek_v2")
    served, hidden = checkpoint.serve(), checkpoint.hidden(24)
    hidden[17:] = torch.nan
    got = served(hidden, is_padding=torch.arange(24, device=DEVICE) >= 17)
    checkpoint.check(got[:17], hidden[:17])


def test_a_linear_layer_that_we_took_refuses_to_run_alone():
    served = BlockCheckpoint(scheme="fp8-block").serve()
    with pytest.raises(RuntimeError, match=r"down_proj runs inside .* set GMG_SERVE=0"):
        served.model.mlp.shared_expert.down_proj(torch.zeros(1, H, device=DEVICE))


def _set(path, value):
    owner, _, name = path.rpartition(".")
    return lambda block: setattr(block.get_submodule(owner), name, value)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_set("shared_expert.act_fn", torch.nn.GLU()), "its activation is not the routed experts'"),
        (_set("shared_expert.down_proj.bias", torch.nn.Parameter(torch.ones(H))), "it has biases"),
        (_set("shared_expert.expert_gate", torch.nn.Linear(H, 1)), "its gate is not a plain"),
        (_set("shared_expert.down_proj.quant_method", object()), "the method builtins.object"),
        (_set("experts.routed_output_transform", torch.nn.Tanh()), "the routed experts work in a"),
        (lambda block: block.shared_expert.act_fn.register_forward_hook(print), "it has hooks"),
        (
            lambda block: vars(block.shared_expert.down_proj).update(
                tp_size=2, reduce_results=True
            ),
            "it communicates by itself",
        ),
    ],
    ids=["activation", "bias", "gate", "method", "latent", "hook", "reduction"],
)
def test_shared_experts_that_stay_vllms(change, reason):
    served = BlockCheckpoint(scheme="fp8-block").build(change)
    assert f"router and experts (without the shared expert, since {reason}" in served.log[0]
    mlp = served.model.mlp.shared_expert
    assert served.runner.shared_experts._layer is mlp
    assert type(mlp.gate_up_proj.quant_method).__name__ == "Fp8LinearMethod"


def test_deepseek_in_fp16_keeps_vllms_guard_against_overflow():
    served = BlockCheckpoint("deepseek_v2", dtype=torch.float16).build()
    assert "since vLLM scales it down in FP16" in served.log[0]
    assert served.runner.routed_scaling_factor == 2.5


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "scheme"), [("qwen3_moe", "fp8-block"), ("glm4_moe", "16-bit")])
def test_vllms_own_block_agrees(family, scheme, monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")  # which would first compile its kernels
    checkpoint = BlockCheckpoint(family, scheme)
    hidden, ours = checkpoint.hidden(40), checkpoint.serve()
    with stock():
        theirs = checkpoint.serve()
    got, want = ours(hidden).float(), theirs(hidden).float()
    errors = (got - want).norm(dim=1) / want.norm(dim=1)  # a near tie may pick another expert
    assert 0 < errors.median() < (0.015 if scheme == "16-bit" else FP8_ACTIVATIONS_LIMIT)
