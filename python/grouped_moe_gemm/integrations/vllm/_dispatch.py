"""Our experts behind DeepEP, in vLLM's modular kernel. vLLM dispatches and combines the rows."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from ..._masked import masked_experts
from ..._moe import fused_experts
from ..._weights.fp8 import E4M3, FP8_BLOCK
from .._serving.eligibility import require
from .._serving.layouts import Fp8Layout, Layout


def is_dispatched(moe: FusedMoEConfig) -> bool:
    """Whether DeepEP brings the layer's rows. Any other dispatcher raises `Unsupported`."""
    parallel = moe.moe_parallel_config
    backend = parallel.all2all_backend
    if parallel.dp_size == parallel.pcp_size == parallel.sp_size == 1 and backend != "passthrough":
        return False
    require(
        (parallel.use_deepep_ht_kernels or parallel.use_deepep_ll_kernels)
        and parallel.pcp_size == 1,
        "a dispatcher other than DeepEP's high-throughput or low-latency one moves the tokens",
    )
    padded = all2all_utils.maybe_roundup_layer_hidden_size(moe.hidden_dim, moe.in_dtype, parallel)
    require(padded == moe.hidden_dim, f"DeepEP pads the hidden size to {padded}")
    return True


def modular_kernel(layer: RoutedExperts, layout: Layout) -> mk.FusedMoEKernel:
    """As with vLLM's own experts, rows travel in FP8 only for weights with block scales."""
    moe, rows = layer.moe_config, FusedMoEQuantConfig.make()
    if isinstance(layout, Fp8Layout) and layout.granularity == "block":
        rows = FusedMoEQuantConfig.make(E4M3, block_shape=[FP8_BLOCK, FP8_BLOCK])
    dispatcher = all2all_utils.maybe_make_prepare_finalize(
        moe, rows, layer._expert_routing_tables()
    )
    experts: _Experts
    if dispatcher.activation_format == mk.FusedMoEActivationFormat.BatchedExperts:
        sizes = dispatcher.max_num_tokens_per_rank(), dispatcher.num_dispatchers()
        experts = _BatchedExperts(layer, rows, *sizes)
    else:
        experts = _StandardExperts(layer, rows)
    return mk.FusedMoEKernel(dispatcher, experts)


def _always(*_: Any) -> bool:
    return True


class _Experts(mk.FusedMoEExpertsModular):
    # vLLM asks these only of the classes that it chooses among. `expert_plan` has decided.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_always)
    _supports_quant_scheme = _supports_activation = staticmethod(_always)
    _supports_parallel_config = staticmethod(_always)

    def __init__(self, layer: RoutedExperts, rows: FusedMoEQuantConfig, *sizes: int) -> None:
        super().__init__(layer.moe_config, rows, *sizes)
        self.layer = layer

    def arguments(self, output: Tensor, scale: Tensor | None) -> dict[str, Any]:
        layer, method = self.layer, self.layer.quant_method
        options = method.options(layer)
        # The dispatcher has applied weights that belong on the input.
        del options["apply_router_weight_on_input"], options["expert_map"]
        w13, w2 = method.weights(layer)
        given = {"hidden_scale": scale, "out_dtype": output.dtype, "out": output}
        return options | given | {"w13": w13, "w2": w2}


class _StandardExperts(_Experts):
    """The high-throughput layout: [tokens, H], with each token's ids and weights."""

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, m: int, n: int, k: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        """vLLM provides only the result."""
        return (0,), (0,), (m, k)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        rest: dict[str, Any] = self.arguments(output, a1q_scale) | {"expert_map": expert_map}
        fused_experts(hidden_states, topk_weights=weights, topk_ids=topk_ids, **rest)


class _BatchedExperts(_Experts):
    """The low-latency layout: [experts, rows, H]. The dispatcher weighs and sums the results."""

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, m: int, n: int, k: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.layer.local_num_experts, m, k)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        expert_tokens_meta: mk.ExpertTokensMetadata,
        **_: Any,
    ) -> None:
        counts = expert_tokens_meta.expert_num_tokens
        masked_experts(hidden_states, expert_counts=counts, **self.arguments(output, a1q_scale))
