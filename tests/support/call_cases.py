"""One valid call of each routing and expert function, with every optional tensor in use."""

import pytest
import torch
from checking import assert_same_bits
from layer_cases import Layer
from routing_cases import random_routing

import grouped_moe_gemm as gmg

H, INTERMEDIATE, EXPERTS, TOP_K = 96, 64, 4, 2
FUNCTIONS = [
    "dsv3_router_gemm", "select_experts", "route", "moe_group_gemm", "fused_experts", "fused_moe",
]  # fmt: skip
every_function = pytest.mark.parametrize("function", FUNCTIONS)


def arguments(function, device, tokens=5, format="dense"):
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
    return {
        "dsv3_router_gemm": {"hidden_states": hidden, "router_weights": router},
        "select_experts": {"logits": torch.randn(tokens, EXPERTS).to(device), "routing": routing},
        "route": routed,
        "moe_group_gemm": {"input": hidden, "weight": w13, "expert_counts": counts},
        "fused_experts": {"hidden": hidden, "topk_weights": weights, "topk_ids": ids} | experts,
        "fused_moe": routed | experts,
    }[function]


def call(function, given, **more):
    return getattr(gmg, function)(**given | more)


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
    size = gmg.ops.moe_workspace_bytes(len(hidden), TOP_K, H, INTERMEDIATE, EXPERTS)
    weights = *weight("w13"), *weight("w2")
    options = (
        0, torch.inf, 1.0, 0.0, given["w13_bias"], given["w2_bias"], False, False,
        given["expert_map"], False, hidden.new_zeros(size, dtype=torch.uint8), out,
    )  # fmt: skip
    if function == "fused_moe":
        return hidden, given["router_weight"], *weights, *routing, *options
    return hidden, *weights, given["topk_weights"], given["topk_ids"], *options
