"""The groups of arguments that several raw ops share, by name and in the ops' order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    """The arguments of `fused_experts_out`, less its buffers."""

    hidden: Tensor
    w13: Tensor
    w13_scale: Tensor | None
    w13_row_scale: Tensor | None
    w2: Tensor
    w2_scale: Tensor | None
    w2_row_scale: Tensor | None
    topk_weights: Tensor
    topk_ids: Tensor
    activation: int
    limit: float
    alpha: float
    up_offset: float
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    interleaved: bool
    apply_router_weight_on_input: bool
    expert_map: Tensor | None
    quantize_activations: bool | None

    @property
    def activation_parameters(self) -> tuple[float, float, float]:
        return self.limit, self.alpha, self.up_offset


ADAPTERS = "lora_a13", "lora_b13", "lora_a2", "lora_b2"
# In the order of the backward op's results.
DIFFERENTIABLE = "hidden", "w13", "w2", "topk_weights", "w13_bias", "w2_bias", *ADAPTERS
# Those that may stand for an FP32 tensor, which then gets an FP32 gradient.
WEIGHTS = "w13", "w2", "shared_w13", "shared_w2", *ADAPTERS


class Block(NamedTuple):
    """What the layer's raw ops take after their results."""

    shared_w13: Tensor | None = None
    shared_w13_scale: Tensor | None = None
    shared_w13_row_scale: Tensor | None = None
    shared_w2: Tensor | None = None
    shared_w2_scale: Tensor | None = None
    shared_w2_row_scale: Tensor | None = None
    shared_gate: Tensor | None = None
    batch_invariant: bool = False
    lora_a13: Tensor | None = None
    lora_b13: Tensor | None = None
    lora_a2: Tensor | None = None
    lora_b2: Tensor | None = None
    lora_scale: float = 1.0


SHARED_W13, SHARED_W2, SHARED_GATE, BATCH_INVARIANT = (
    Block._fields.index(name)
    for name in ("shared_w13", "shared_w2", "shared_gate", "batch_invariant")
)
LORA = slice(BATCH_INVARIANT + 1, len(Block._fields))
NO_LORA: tuple[Any, ...] = tuple(Block())[LORA]


def lora_ranks(lora: Sequence[Any]) -> list[int]:
    """Of w13's adapter and of w2's, from the `LORA` of a `Block`. An absent axis counts as 0."""
    return [0 if a is None else sum(a.shape[1:2]) for a in lora[0:4:2]]


def shared_layer(layer: Layer, block: Any, weights: Tensor) -> Layer:
    """The shared expert as a layer of one expert, whose `weights` are [..., 1]."""
    return Layer._make((
        layer.hidden, *block[:SHARED_GATE], weights, torch.zeros_like(weights, dtype=torch.int32),
        layer.activation, *layer.activation_parameters, None, None, layer.interleaved, False, None,
        False,
    ))  # fmt: skip


class Rule(NamedTuple):
    """A `Routing`, as its `raw_arguments`."""

    top_k: int
    scoring: int
    renormalize: bool
    scale: float
    expert_scale: Tensor | None
    num_groups: int
    top_groups: int
    selection_bias: Tensor | None
    logit_bias: Tensor | None


EXPERT_SCALE, LOGIT_BIAS = map(Rule._fields.index, ("expert_scale", "logit_bias"))
