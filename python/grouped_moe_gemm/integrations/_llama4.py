"""Gives Llama 4 the experts interface. Its own code runs every expert on every token."""

from typing import Any

from torch import Tensor, nn

from .._runtime.library import NAMESPACE as NAME
from ._extension import Extension, extend, original_class
from ._plan import is_experts


def text_models(model: nn.Module) -> list[Any]:
    return [one for one in model.modules() if original_class(one).__name__ == "Llama4TextModel"]


def adopt(text_model: Any) -> None:
    """Its blocks then follow the experts implementation that its config names."""
    for block in text_model.modules():
        if original_class(block).__name__ == "Llama4TextMoe":
            extend(block, RoutedBlock)
            block.config = text_model.config
        elif original_class(block).__name__ == "Llama4TextExperts":
            extend(block, RoutedExperts)
            block.config = text_model.config


class RoutedExperts(Extension):
    has_gate = is_concatenated = is_transposed = apply_router_weight_on_input = True
    has_bias = False
    act_fn: Any

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def forward(self, hidden_states: Tensor, *slots: Tensor, **options: Any) -> Tensor:
        """`slots` are the ids and the weights. Llama 4's own block passes none."""
        from ._experts import experts_forward

        if not slots:
            return super().forward(hidden_states)
        ids, weights = slots
        return experts_forward(self, hidden_states, ids, weights, **options)


class RoutedBlock(Extension):
    config: Any
    router: nn.Module
    experts: nn.Module
    shared_expert: nn.Module

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        # An adapter wraps the experts, and transformers' quantisers replace them.
        ours = any(is_experts(one) for one in self.experts.modules())
        if not ours or self.config._experts_implementation != NAME:
            return super().forward(hidden_states)
        hidden = hidden_states.flatten(0, -2)
        scores, logits = self.router(hidden)  # the experts that were not chosen score zero
        weights, ids = scores.topk(getattr(self.router, "top_k", self.top_k))
        return self.shared_expert(hidden) + self.experts(hidden, ids, weights), logits
