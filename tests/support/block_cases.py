"""Layers with a shared expert, FP8 input or a masked layout, and their results in float64."""

from dataclasses import dataclass

import torch
from checking import poisoned, poisoned_bytes
from exact_layer import assert_near, exact_experts, exact_values
from layer_cases import Layer
from training_cases import in_float64, layer_of, limit_of, named

import grouped_moe_gemm as gmg

_SHARED_OPTIONS = ("activation", "interleaved")


def fp8_rows(hidden, by_row=False):
    """(E4M3 values, their scales, what those stand for in float64)."""
    data, scale = gmg.quantize_fp8(hidden, None if by_row else 128)
    scale = scale[..., None] if by_row else scale
    spread = scale if by_row else scale.repeat_interleave(128, -1)[..., : hidden.shape[-1]]
    return data, scale, data.double() * spread


@dataclass
class Block:
    layer: Layer
    alone: Layer  # the shared expert
    gate: torch.Tensor | None

    @classmethod
    def random(cls, format, h, i, experts, device, dtype=torch.bfloat16, *, shared_format=None,
               width=None, gate=torch.float32, **options):  # fmt: skip
        """`gate` is a dtype or None. By default the shared expert is like the others."""
        layer = layer_of(format, h, i, experts, device, dtype, **options)
        own = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        width = i if width is None else width
        alone = layer_of(shared_format or format, h, width, 1, device, dtype, **own)
        return cls(layer, alone, gate and (torch.randn(h) / h**0.5).to(device, gate))

    @property
    def shared(self):
        return gmg.SharedExpert(*self.alone.weights, self.gate)

    @property
    def limit(self):
        quantizes = self.layer.options["quantize_activations"] is not False
        return max(limit_of(self.layer), 0.1 if quantizes else 0)

    def exact_shared(self, x, w13=None, w2=None, gate=None):
        """The arguments stand in for the block's own, in float64."""
        alone, gate = self.alone, self.gate if gate is None else gate
        w13 = exact_values(alone.w13, alone.device) if w13 is None else w13
        w2 = exact_values(alone.w2, alone.device) if w2 is None else w2
        weights = x.new_ones(*x.shape[:-1], 1)
        if gate is not None:
            weights = (x @ gate.double()).sigmoid()[..., None]
        return exact_experts(x, w13, w2, weights, torch.zeros_like(weights).int(), **alone.options)[
            0
        ]

    def exact(self, hidden, weights, ids):
        given = in_float64(self.layer, named(self.layer, hidden, weights, ids))
        return exact_experts(**given)[0] + self.exact_shared(given["hidden"])

    def guarded(self, call, hidden, top_k, router_rows=0):
        """The result on poisoned memory, with the least workspace that is promised."""
        (_, h, i), width = self.layer.w2.given.shape, self.alone.w2.given.shape[2]
        size = gmg.ops.moe_workspace_bytes(
            hidden.shape[:-1].numel(), top_k, h, i, router_rows, width
        )
        out, assert_out_guards = poisoned(hidden.shape, self.layer.dtype, hidden.device)
        workspace, assert_workspace_guards = poisoned_bytes(size, hidden.device)
        assert call(shared=self.shared, out=out, workspace=workspace) is out
        assert_out_guards(), assert_workspace_guards()
        return out

    def check_experts(self, hidden, weights, ids):
        out = self.guarded(
            lambda **more: self.layer.experts(hidden, weights, ids, **more), hidden, ids.shape[-1]
        )
        assert_near(out, self.exact(hidden, weights, ids), self.limit)
        return out

    def check_moe(self, hidden, router, routing):
        out = self.guarded(
            lambda **more: self.layer.moe(hidden, router, routing, **more),
            hidden,
            routing.top_k,
            len(router),
        )
        assert torch.equal(out, self.check_experts(hidden, *gmg.route(hidden, router, routing)))
        return out
