"""One valid call of each routing and expert function, with every optional tensor in use."""

import pytest
import torch
from block_cases import fp8_rows
from checking import assert_same_bits
from layer_cases import Layer
from routing_cases import random_routing

import grouped_moe_gemm as gmg
from grouped_moe_gemm._runtime.arguments import NO_LORA, Block

H, INTERMEDIATE, SHARED_WIDTH, EXPERTS, TOP_K = 96, 64, 32, 4, 2
FUNCTIONS = [
    "dsv3_router_gemm", "select_experts", "route", "moe_group_gemm", "fused_experts", "fused_moe",
]  # fmt: skip
# After the "+" comes what the plain call lacks. A shared expert's tensors are arguments like any.
BLOCK_CALLS = [
    "fused_experts+shared", "fused_moe+shared", "fused_experts+fp8", "masked_experts",
    "masked_experts+fp8",
]  # fmt: skip
CALLS = FUNCTIONS + BLOCK_CALLS
SHARED = "shared_w13", "shared_w2", "shared_gate"
every_function = pytest.mark.parametrize("function", FUNCTIONS)
every_call = pytest.mark.parametrize("function", CALLS)


def name_of(function):
    return function.partition("+")[0]


def has_gradients(function):
    return function in FUNCTIONS[:3] or (function.startswith("fused") and "fp8" not in function)


def raw_op(function):
    return getattr(gmg.ops, f"{name_of(function)}_out")


def arguments(function, device, tokens=5, format="dense"):
    """With a shared expert come batch invariance and an FP32 router."""
    given = _plain_arguments(name_of(function), device, tokens, format)
    if function.endswith("+fp8"):
        data, scale, _ = fp8_rows(torch.randn(given["hidden"].shape).bfloat16())
        given |= {"hidden": data.to(device), "hidden_scale": scale.to(device)}
    if function.endswith("+shared"):
        weights = Layer.random(format, H, SHARED_WIDTH, 1, device).weights
        given |= zip(SHARED, (*weights, (torch.randn(H) / 8).to(device)), strict=True)
        given["batch_invariant"] = True
        if "router_weight" in given:
            given["router_weight"] = given["router_weight"].float()
    return given


def _plain_arguments(function, device, tokens, format):
    expert_map = torch.tensor([2, 0, 3, 1], device=device)
    layer = Layer.random(
        format, H, INTERMEDIATE, EXPERTS, device, bias=torch.float32, expert_map=expert_map
    )
    (hidden, weights, ids), router, (w13, w2) = (
        layer.inputs(tokens, TOP_K),
        layer.router(),
        layer.weights,
    )
    routing = random_routing(EXPERTS, TOP_K, device, selection_bias=..., logit_bias=..., scale=...)
    counts = torch.tensor([1, 0, tokens // 2, tokens // 4], device=device)
    routed = {"hidden": hidden, "router_weight": router, "routing": routing}
    experts = {"w13": w13, "w2": w2} | layer.options
    if function == "masked_experts":
        del experts["expert_map"]
        counts = torch.tensor([tokens, 0, tokens // 2, tokens], device=device)
        return {"hidden": layer.hidden(EXPERTS, tokens), "expert_counts": counts} | experts
    return {
        "dsv3_router_gemm": {"hidden_states": hidden, "router_weights": router},
        "select_experts": {"logits": torch.randn(tokens, EXPERTS).to(device), "routing": routing},
        "route": routed,
        "moe_group_gemm": {"input": hidden, "weight": w13, "expert_counts": counts},
        "fused_experts": {"hidden": hidden, "topk_weights": weights, "topk_ids": ids} | experts,
        "fused_moe": routed | experts,
    }[function]


def keywords(given):
    rest = {name: value for name, value in given.items() if name not in SHARED}
    if "shared_w13" in given:
        rest["shared"] = gmg.SharedExpert(*(given[name] for name in SHARED))
    return rest


def call(function, given, **more):
    return getattr(gmg, name_of(function))(**keywords(given | more))


def parts(result):
    return result if isinstance(result, tuple) else (result,)


def each(change, result):
    return tuple(map(change, result)) if isinstance(result, tuple) else change(result)


def assert_same_results(got, want):
    for part, wanted in zip(parts(got), parts(want), strict=True):
        assert_same_bits(part, wanted)


def raw_arguments(function, given, out):
    """The same call, for the function's raw op."""
    routing = given["routing"].raw_arguments if "routing" in given else ()

    def weight(name):
        return (
            (given[name], None, None) if torch.is_tensor(given[name]) else given[name].raw_arguments
        )

    if function == "dsv3_router_gemm":
        return *given.values(), out
    if function == "select_experts":
        return given["logits"], *routing, *out
    if function == "moe_group_gemm":
        return given["input"], *weight("weight"), given["expert_counts"], out
    hidden = given["hidden"]
    if function == "route":
        logits = hidden.new_zeros(len(hidden), EXPERTS, dtype=torch.float32)
        return hidden, given["router_weight"], *routing, logits, *out
    weights, scale = (*weight("w13"), *weight("w2")), given.get("hidden_scale")
    size = gmg.ops.moe_workspace_bytes(len(hidden), TOP_K, H, INTERMEDIATE, EXPERTS, SHARED_WIDTH)
    if function.startswith("masked"):
        size = gmg.ops.masked_workspace_bytes(*hidden.shape, INTERMEDIATE)
    options = (
        0, torch.inf, 1.0, 0.0, given["w13_bias"], given["w2_bias"], False, False,
        given.get("expert_map"), False, hidden.new_zeros(size, dtype=torch.uint8), out,
    )  # fmt: skip
    if function.startswith("masked"):
        return hidden, *weights, given["expert_counts"], *options, False, scale
    if "shared_w13" in given:
        options += *weight("shared_w13"), *weight("shared_w2"), given["shared_gate"], True
        options += NO_LORA
    if function.startswith("fused_moe"):
        return hidden, given["router_weight"], *weights, *routing, *options
    if function != "fused_experts":
        options += (None,) if scale is None else (*Block(), scale)
    return hidden, *weights, given["topk_weights"], given["topk_ids"], *options
