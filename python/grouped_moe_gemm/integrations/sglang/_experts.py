"""A layer's experts: whether we compute them exactly, and the call that does."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatcher,
    StandardDispatchOutput,
)
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat
from torch import Tensor, nn

from ..._activations import ActivationLike, SiTU, SwiGLU, SwiGLUStep
from ..._moe import fused_experts
from ..._shared import SharedExpert
from ..._weights import Weight
from .._serving import eligibility
from .._serving.eligibility import Unsupported, require, require_inherited
from .._serving.int4 import Int4Layout
from .._serving.layouts import PROJECTIONS, Mxfp4Layout, Nvfp4Layout
from .._serving.precision import quantize_activations
from ._formats import adapt_parameters, is_repacked_by_stock, layout_of, require_readable
from ._settings import server_settings

_SITU_BETA = 4.0  # SGLang's default
_PRECISIONS = {"fp8": True, "bf16": False}
# An operator takes no objects, so a compiled graph names them by their ids.
_by_id: "WeakValueDictionary[int, Experts]" = WeakValueDictionary()


class Experts:
    """Making one changes nothing, and may raise `Unsupported`."""

    _stock_layer, _stock_dispatcher = FusedMoE, StandardDispatcher

    def __init__(self, layer: FusedMoE, topk: TopK) -> None:
        config, method = layer.moe_runner_config, layer.quant_method
        require(type(layer) is self._stock_layer, f"the layer is a {type(layer).__name__}")
        require_inherited(layer, type(layer), ("forward", "forward_impl", "run_moe_core"))
        require_inherited(method, type(method), ("apply", "process_weights_after_loading"))
        dispatcher = type(layer.dispatcher)
        require(dispatcher is self._stock_dispatcher, f"the dispatcher is a {dispatcher.__name__}")
        require(not config.no_combine, "the slots are not summed")
        require(isinstance(topk, TopK), "the block has a top-k of its own")
        self.layer, self.topk, self.layout, self.id = layer, topk, layout_of(layer), id(self)
        data = getattr(layer, f"w13_{self.layout.data}")
        eligibility.require_hopper(data.device)
        slots = layer.top_k or topk.topk_config.top_k  # some models tell only their top-k
        eligibility.require_within_limits(config.params_dtype, layer.num_experts, slots)

        self.activation, interleaved = _activation(config)
        require_readable(layer, self.layout, interleaved)
        require(
            not isinstance(self.activation, SwiGLUStep)
            or not isinstance(self.layout, Nvfp4Layout | Mxfp4Layout | Int4Layout),
            "SGLang's 4-bit kernels clamp before SiLU or not at all, and its others after",
        )
        settings = server_settings()
        self.batch_invariant = bool(settings["enable_deterministic_inference"])
        precision = settings["flashinfer_mxfp4_moe_precision"]
        chosen = _PRECISIONS.get(precision) if isinstance(self.layout, Mxfp4Layout) else None
        self.quantizes = quantize_activations(self.layout, layer.quant_config, chosen)
        # What holds the routed experts' parameters, and what reads the shared expert's.
        self.routed: nn.Module = layer
        self.shared: Callable[[], SharedExpert] | None = None

        # The stock runners multiply by the factor, unless the model has it in the top-k's weights.
        in_topk = layer.should_fuse_routed_scaling_factor_in_topk
        factor = config.routed_scaling_factor
        self.factor = 1.0 if in_topk or factor is None else float(factor)
        on_input = config.apply_router_weight_on_input
        require(
            not on_input or (self.factor == 1 and not layer.with_bias),
            "routing weights scale the input, beside a factor or biases",
        )
        self._options: dict[str, Any] = {"apply_router_weight_on_input": True} if on_input else {}
        self._options |= {
            "activation": self.activation,
            "interleaved": interleaved,
            "batch_invariant": self.batch_invariant,
            "quantize_activations": self.quantizes,
        }

    def take_over(self) -> None:
        """The method keeps its class, which SGLang's weight loaders and models test."""
        adapt_parameters(self.layer, self.layout)
        method = self.layer.quant_method
        method.process_weights_after_loading, method.apply = self._prepare, self._apply
        self.topk.topk_config.output_format = TopKOutputFormat.STANDARD  # not triton_kernel's own
        self.layer.keeps_checkpoint_layout = is_repacked_by_stock(self.layout)
        _by_id[self.id] = self

    def weights(self) -> tuple[Weight, Weight]:
        return self.layout.read(self.routed, "w13"), self.layout.read(self.routed, "w2")

    def options(self) -> dict[str, Any]:
        biases = {f"{p}_bias": getattr(self.routed, f"{p}_weight_bias", None) for p in PROJECTIONS}
        return self._options | biases | ({"shared": self.shared()} if self.shared else {})

    def compute(self, hidden: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        if self.factor != 1:
            topk_weights = topk_weights.float() * self.factor
        return fused_experts(hidden, *self.weights(), topk_weights, topk_ids, **self.options())

    def _prepare(self, layer: FusedMoE) -> None:
        for projection in PROJECTIONS:
            self.layout.prepare(layer, projection)

    def _apply(
        self, layer: FusedMoE, dispatch_output: StandardDispatchOutput
    ) -> StandardCombineInput:
        """The dispatcher has made the ids local, and -1 for other ranks' experts."""
        topk = dispatch_output.topk_output
        inputs = dispatch_output.hidden_states, topk.topk_weights, topk.topk_ids
        if torch.compiler.is_compiling():
            return StandardCombineInput(_compute(*inputs, self.id))
        return StandardCombineInput(self.compute(*inputs))


@torch.library.custom_op("grouped_moe_gemm_sglang::experts", mutates_args=())
def _compute(hidden: Tensor, topk_weights: Tensor, topk_ids: Tensor, experts: int) -> Tensor:
    return _by_id[experts].compute(hidden, topk_weights, topk_ids)


_compute.register_fake(lambda hidden, *_: hidden.new_empty(hidden.shape))


def _activation(config: MoeRunnerConfig) -> tuple[ActivationLike, bool]:
    """Ours, and whether gate's and up's rows are interleaved."""
    beta = getattr(config, "gemm1_beta", None)
    given = config.gemm1_alpha, beta, config.gemm1_clamp_limit, config.swiglu_limit
    match config.activation, config.is_gated, given:
        case "silu", True, (None, None, None, limit):
            return SwiGLU(limit), False
        case "silu", True, (alpha, None | 1, limit, None) if None not in (alpha, limit):
            return SwiGLU(limit, alpha, 1.0), config.gate_up_interleaved
        case "silu", True, (None, None, limit, None):  # Step-3.5
            return SwiGLUStep(limit), False
        case "situ", True, (beta, None, linear_beta, None):
            return SiTU(_SITU_BETA if beta is None else beta, linear_beta), False
        case ("gelu" | "gelu_tanh", True, _) | ("relu2", False, _) if given == (None,) * 4:
            return config.activation, False
        case "silu" | "gelu", False, (None, None, None, None):
            return f"{config.activation}_no_mul", False
    gate = "" if config.is_gated else " without a gate"
    detail = f", with alpha, beta and limits {given}" if any(given) else ""
    raise Unsupported(f"the activation is {config.activation}{gate}{detail}")
