"""`grouped_mm` and the layer, for weights that are DTensors sharded by expert.

A DTensor argument stands for the whole tensor, and a plain one is this rank's own. DTensor is slow
to import, so this module is imported on first use.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._gemm.grouped import grouped_mm
from .._lora import LoRA
from .._moe import fused_experts, fused_moe
from .._routing import Routing, arguments_of, dsv3_router_gemm, route, select_experts
from .._runtime.library import require_tensor
from .._shared import SharedExpert
from .._weights.sharded import distributed, held_range
from .._weights.tensor import PackedParameter
from ._parallel import expert_parallel

Placements = Sequence[Placement]


class Layout:
    """Where a call's experts and tokens lie on the mesh of `weight`."""

    def __init__(self, name: str, weight: DTensor, tokens_name: str, tokens: Tensor) -> None:
        self.name, self.weight, self.mesh = name, weight, weight.device_mesh
        axes = [axis for axis, one in enumerate(weight.placements) if one != Replicate()]
        if weight.dim() != 3 or [weight.placements[axis] for axis in axes] not in ([], [Shard(0)]):
            raise ValueError(
                f"{name}: a DTensor must have three axes, and be sharded by expert on at most one "
                f"axis of its mesh; got {_described(weight)}"
            )
        # The mesh's axis across which ranks hold different experts.
        self.axis = next((axis for axis in axes if self.mesh.size(axis) > 1), None)
        self.replicated: Placements = [Replicate()] * self.mesh.ndim
        self.tokens: Placements = [Shard(0)] * self.mesh.ndim
        if isinstance(tokens, DTensor):
            self._require_mesh(tokens_name, tokens)
            leading = [Shard(dim) for dim in range(tokens.dim() - 1)]
            self.tokens = [one if one in leading else Replicate() for one in tokens.placements]

    def _require_mesh(self, name: str, value: DTensor) -> None:
        if value.device_mesh != self.mesh:
            raise ValueError(
                f"{name}: must be on the mesh of {self.name}, {self.mesh}; got {value.device_mesh}"
            )

    @property
    def sums(self) -> Placements:
        """Of the gradient of a tensor that every rank has: partial wherever tokens differ."""
        return [one if one == Replicate() else Partial() for one in self.tokens]

    def local(
        self, name: str, value: Any, placements: Placements, gradient: Placements | None = None
    ) -> Any:
        if not isinstance(value, DTensor):
            return value
        self._require_mesh(name, value)
        if tuple(placements) != value.placements:
            value = value.redistribute(placements=placements)
        local = value.to_local(grad_placements=gradient)
        if isinstance(local, PackedParameter):
            return local.quantized
        return local.wait() if hasattr(local, "wait") else local

    def whole(self, name: str, value: Any) -> Any:
        return self.local(name, value, self.replicated, self.sums)

    def by_token(self, name: str, value: Any) -> Any:
        return self.local(name, value, self.tokens)

    def by_expert(self, name: str, value: Any, or_replicated: bool = False) -> Any:
        """This rank's experts of a weight, a bias or an adapter."""
        if value is None:
            return None
        like = self.weight.placements
        allowed = [like, tuple(self.replicated)] if or_replicated else [like]
        if (
            not isinstance(value, DTensor)
            or value.placements not in allowed
            or value.shape[:1] != self.weight.shape[:1]
        ):
            other = ", or replicated" if or_replicated else ""
            raise ValueError(
                f"{name}: must be a DTensor of {self.weight.shape[0]} experts with the placements "
                f"of {self.name}, {like}{other}; got {_described(value)}"
            )
        gradient = [
            s if one == Replicate() else one for one, s in zip(like, self.sums, strict=True)
        ]
        return self.local(name, value, like, gradient)

    def result(self, local: Tensor, tokens: Tensor) -> Tensor:
        """A DTensor if `tokens` is one."""
        if not isinstance(tokens, DTensor):
            return local
        return distributed(local, self.mesh, self.tokens, (*tokens.shape[:-1], local.shape[-1]))


def _described(value: object) -> str:
    if isinstance(value, DTensor):
        return f"shape {list(value.shape)} with {value.placements}"
    return f"a {type(value).__name__}"


def _require_plain(tokens: Tensor, **buffers: Tensor | None) -> None:
    for name, buffer in buffers.items():
        if isinstance(buffer, DTensor):
            raise ValueError(f"{name}: must be a plain tensor; got a DTensor")
    if buffers["out"] is not None and isinstance(tokens, DTensor):
        raise ValueError("out: must be None where the result is a DTensor; got a tensor")


def sharded_grouped_mm(
    a: Tensor, b: Any, offs: Tensor | None, bias: Tensor | None, **options: Any
) -> Tensor:
    require_tensor("a", a)
    _require_plain(a, out=options["out"])
    layout = Layout("b", b, "a", a)
    mesh, groups = layout.mesh, b.shape[0]
    if isinstance(a, DTensor):
        layout.tokens = b.placements if a.dim() == 3 else layout.replicated
    elif isinstance(offs, DTensor):
        raise ValueError("offs: must be a plain tensor, as a is; got a DTensor")
    options["bias"], local = layout.by_expert("bias", bias), layout.by_expert("b", b)
    ends = layout.whole("offs", offs)
    if not isinstance(a, DTensor) or a.dim() != 2 or layout.axis is None:
        if isinstance(a, DTensor) and a.dim() == 3 and (offs is not None or a.shape[0] != groups):
            raise ValueError(
                f"a: a DTensor must be [M, K] with offs, or [{groups}, M, K] without; "
                f"got {list(a.shape)}"
            )
        return layout.result(grouped_mm(layout.by_token("a", a), local, ends, **options), a)

    require_tensor("offs", ends)
    if ends.shape != (groups,):
        raise ValueError(f"offs: shape must be [G] = [{groups}]; got {list(ends.shape)}")
    terms = [Partial() if axis == layout.axis else Replicate() for axis in range(mesh.ndim)]
    rows = layout.local("a", a, layout.replicated, terms)
    product = _own_groups(rows, local, ends, held_range(b), options)
    return distributed(product, mesh, terms, product.shape)


def _own_groups(a: Tensor, b: Tensor, offs: Tensor, held: range, options: dict[str, Any]) -> Tensor:
    """The product's rows for the groups `held`, and zeros for the others'.

    Only the device knows where these rows start, so they are rotated to the top and back.
    """
    count = len(a)
    edges = torch.cat([offs.new_zeros(1), offs]).clamp(0, count).cummax(0).values
    start, rows = edges[held.start], torch.arange(count, device=a.device)
    ends = edges[held.start + 1 : held.stop + 1] - start
    product = grouped_mm(a.index_select(0, (rows + start) % count), b, ends, **options)
    return product.index_select(0, (rows - start) % count)


class _Experts:
    """This rank's weights and options for one call of the layer."""

    def __init__(self, hidden: Tensor, w13: Any, w2: Any, options: dict[str, Any]) -> None:
        require_tensor("hidden", hidden)
        _require_plain(hidden, out=options.get("out"), workspace=options.get("workspace"))
        self.layout = layout = Layout("w13", w13, "hidden", hidden)
        self.count = w13.shape[0]
        if layout.axis is not None and self.count % (ranks := layout.mesh.size(layout.axis)):
            raise ValueError(
                f"w13: a DTensor's experts must divide among its {ranks} ranks; got {self.count}"
            )
        self.weights = layout.by_expert("w13", w13), layout.by_expert("w2", w2)
        takers = {
            "w13_bias": layout.by_expert,
            "w2_bias": layout.by_expert,
            "expert_map": layout.whole,
            "hidden_scale": layout.by_token,
            "shared": self._shared,
            "lora": self._lora,
        }
        self.options = {n: takers[n](n, one) if n in takers else one for n, one in options.items()}
        self.hidden = layout.by_token("hidden", hidden)

    def _shared(self, name: str, shared: Any) -> Any:
        if not isinstance(shared, SharedExpert):
            return shared
        return SharedExpert(
            *[self.layout.whole(f"{name}_{field}", one) for field, one in vars(shared).items()]
        )

    def _lora(self, name: str, lora: Any) -> Any:
        if not isinstance(lora, LoRA):
            return lora
        own = {
            field: self.layout.by_expert(
                f"{name}_{field}", getattr(lora, field), or_replicated=True
            )
            for field in ("a13", "b13", "a2", "b2")
        }
        return replace(lora, **own)

    def run(self, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        layout, arguments = self.layout, (self.hidden, *self.weights, topk_weights, topk_ids)
        if layout.axis is None:
            return fused_experts(*arguments, **self.options)
        return expert_parallel(
            *arguments,
            num_experts=self.count,
            tokens="replicated" if layout.tokens[layout.axis] == Replicate() else "sharded",
            group=layout.mesh.get_group(layout.axis),
            **self.options,
        )


def sharded_experts(
    hidden: Tensor, w13: Any, w2: Any, topk_weights: Tensor, topk_ids: Tensor, **options: Any
) -> Tensor:
    """`fused_experts`."""
    experts = _Experts(hidden, w13, w2, options)
    layout = experts.layout
    slots = layout.by_token("topk_weights", topk_weights), layout.by_token("topk_ids", topk_ids)
    return layout.result(experts.run(*slots), hidden)


def sharded_moe(
    hidden: Tensor,
    router_weight: Tensor,
    w13: Any,
    w2: Any,
    routing: Routing,
    with_logits: bool = False,
    **options: Any,
) -> Any:
    """`fused_moe`, and `with_logits` its FP32 logits."""
    arguments_of(routing)
    experts = _Experts(hidden, w13, w2, options)
    layout, invariant = experts.layout, options["batch_invariant"]
    vectors = "scale", "selection_bias", "logit_bias"
    routing = replace(routing, **{n: layout.whole(n, getattr(routing, n)) for n in vectors})
    router = experts.hidden, layout.whole("router_weight", router_weight)
    if with_logits:
        logits = dsv3_router_gemm(*router, torch.float32, batch_invariant=invariant)
        result = experts.run(*select_experts(logits, routing))
        return layout.result(result, hidden), layout.result(logits, hidden)
    if layout.axis is None:
        result = fused_moe(*router, *experts.weights, routing, **experts.options)
    else:
        result = experts.run(*route(*router, routing, batch_invariant=invariant))
    return layout.result(result, hidden)
