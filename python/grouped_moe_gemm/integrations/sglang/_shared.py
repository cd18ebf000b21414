"""A block's shared expert, in the two forms in which SGLang holds it, as part of our call."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from ..._activations import SwiGLU
from ..._shared import SharedExpert
from .._serving.eligibility import require, require_inherited
from .._serving.layouts import LINEAR, PROJECTIONS
from ._experts import Experts
from ._formats import adapt_linear, linear_layout_of, require_sizes
from ._routers import Rule
from ._settings import uses_deepep

_MLPS = ("DeepseekV2MLP", "Glm4MoeLiteMLP", "Glm4MoeMLP", "Qwen2MoeMLP")


class _View:
    def __init__(self, parameter: Callable[[str], Tensor]) -> None:
        self._parameter = parameter

    def __getattr__(self, name: str) -> Tensor:
        return self._parameter(name)


def _as_layer(parameter: Callable[[str], Tensor]) -> nn.Module:
    """Stands for a layer before a `Layout`. Its parameters are views, made as they are read."""
    return cast(nn.Module, _View(parameter))


def shared_mlp_of(block: nn.Module) -> Any:
    return getattr(block, "shared_experts", getattr(block, "shared_expert", None))


def _require_plain_gate(block: nn.Module) -> None:
    if (gate := getattr(block, "shared_expert_gate", None)) is not None:
        require_inherited(gate, nn.Linear, ("forward",))
        require(gate.bias is None, "the shared expert's gate has a bias")


def _gate(block: nn.Module) -> Tensor | None:
    gate = getattr(block, "shared_expert_gate", None)
    return None if gate is None else gate.weight.data[0]


class SharedMlp:
    """A shared expert that is two linear layers. Making one may raise `Unsupported`.

    The block adds this rank's shard of it to the routed experts' result, before any sum over
    ranks. So do we.
    """

    def __init__(self, block: Any, experts: Experts) -> None:
        self.block, self.experts, mlp = block, experts, shared_mlp_of(block)
        require(not uses_deepep(), "its tokens stay on their rank")
        require(not getattr(block, "_shared_expert_tp1", False), "each rank has all of it")
        require(type(mlp).__name__ in _MLPS, f"it is a {type(mlp).__name__}")
        require_inherited(mlp, type(mlp), ("forward",))
        require(mlp.gate_up_proj is not None, "gate and up are separate layers")
        require(
            experts.activation == SwiGLU(getattr(mlp, "swiglu_limit", None)),
            "its activation is not the routed experts'",
        )
        _require_plain_gate(block)
        self._linears = [(one, linear_layout_of(one)) for one in (mlp.gate_up_proj, mlp.down_proj)]
        for _, layout in self._linears:
            require_sizes(layout, experts.layer, mlp.down_proj.input_size_per_partition)

    def take_over(self) -> None:
        for linear, layout in self._linears:
            adapt_linear(linear, layout)
            method = linear.quant_method = copy(linear.quant_method)  # other layers may share it
            method.process_weights_after_loading = partial(layout.prepare, projection=LINEAR)
        # Without a second stream, the block takes the path on which this result may be None.
        self.block._forward_shared_experts, self.block.alt_stream = self._skip, None
        self.experts.shared = self._read

    def _read(self) -> SharedExpert:
        w13, w2 = (layout.read(linear, LINEAR) for linear, layout in self._linears)
        return SharedExpert(w13, w2, _gate(self.block))

    def _skip(self, *args: Any, **kwargs: Any) -> None:
        return None


class SharedSlot:
    """A shared expert that is the layer's last expert. Making one may raise `Unsupported`.

    SGLang gives it a slot whose weight is its gate, or cancels routed_scaling_factor.
    """

    def __init__(self, block: Any, rule: Rule) -> None:
        self.block, self.experts, self._count = block, rule.experts, rule.count
        layer, config = rule.experts.layer, rule.topk.topk_config
        self._appended = config.top_k == rule.top_k  # by the block, and not by the top-k
        require(
            not rule.shows_ids
            and layer.num_fused_shared_experts == 1
            and rule.count % 4 == 0  # or its FP32 scales would start off a 16-byte boundary
            and config.fused_shared_experts_scaling_factor in (None, 1)
            # Without renormalisation, SGLang's kernels differ in the slot's weight.
            and (self._appended or config.renormalize)
            and self._appended == hasattr(block, "_append_shared_to_topk_output"),
            "shared experts take slots",
        )
        _require_plain_gate(block)
        self._last = self._rows(slice(rule.count, None))

    def take_over(self) -> None:
        self.experts.routed, self.experts.shared = self._rows(slice(self._count)), self._read
        if self._appended:
            self.block._append_shared_to_topk_output = self._append_nothing

    def _rows(self, rows: slice) -> nn.Module:
        return _as_layer(lambda name: getattr(self.experts.layer, name).data[rows])

    def _read(self) -> SharedExpert:
        w13, w2 = (self.experts.layout.read(self._last, p) for p in PROJECTIONS)
        return SharedExpert(w13, w2, _gate(self.block))

    def _append_nothing(self, topk_output: Any, hidden_states: Tensor) -> Any:
        return topk_output
