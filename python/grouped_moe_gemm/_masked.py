"""The layer in a masked layout, as DeepEP's low-latency dispatch leaves its rows."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import ops
from ._activations import ActivationLike, activation_arguments
from ._autograd.common import any_autocast, autocast
from ._autograd.no_gradient import without_gradient
from ._layer_checks import result_dtype
from ._routing import check_batch_invariant
from ._runtime.library import any_layout, direct_call, mark_changed, require_tensor
from ._runtime.limits import is_large, require_layer
from ._shared import check_interleavable
from ._weights import Weight, operand_of

_masked, _direct = any_layout(ops.masked_experts_out), direct_call(ops.masked_experts_out)


def masked_experts(
    hidden: Tensor,
    w13: Weight,
    w2: Weight,
    expert_counts: Tensor,
    *,
    activation: ActivationLike = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    quantize_activations: bool | None = False,
    batch_invariant: bool = False,
    hidden_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Row r of expert e is w2[e] @ act(w13[e] @ hidden[e, r] + b13[e]) + b2[e]. It has no gradient.

    Args:
        hidden: [E, rows, H], of which the first `expert_counts[e]` rows of each expert count. The
            others are never read. They stay as they are in `out`, and are zero in a new result.
        expert_counts: int32 or int64 [E]. A count is clamped to the range from 0 to `rows`.
        workspace: uint8 scratch memory of at least `ops.masked_workspace_bytes`.

    The other arguments are those of `fused_experts`.
    """
    options = (
        *activation_arguments(activation), w13_bias, w2_bias, interleaved, False, None,
        quantize_activations,
    )  # fmt: skip
    if interleaved:
        check_interleavable(w13)
    if batch_invariant is not False:
        check_batch_invariant(batch_invariant)
    if out is None and any_autocast():
        hidden, w13, w2 = autocast(hidden, w13, w2)
    dtype = result_dtype(hidden, hidden_scale, out_dtype, out)
    require_tensor("expert_counts", expert_counts)
    args = hidden, *operand_of("w13", w13), *operand_of("w2", w2), expert_counts, *options
    if out is None and is_large(hidden.numel()):
        require_layer(hidden, w13, w2, 1, None)
    result = hidden.new_zeros(hidden.shape, dtype=dtype) if out is None else out
    rest = result, batch_invariant, hidden_scale
    if not is_dynamo_compiling() and _direct(*args, workspace, *rest) is not None:
        if out is not None:
            mark_changed((out,))
    else:
        if workspace is None:
            require_layer(hidden, w13, w2, 1, None)
            # Sizes of the wrong rank count as 0 here, and reach the operator's checks.
            experts, rows, width = (sum(hidden.shape[axis : axis + 1]) for axis in range(3))
            size = ops.masked_workspace_bytes(experts, rows, width, sum(w2.shape[2:3]))
            workspace = hidden.new_empty(size, dtype=torch.uint8)
        _masked(out is not None, *args, workspace, *rest)
    if out is not None:
        return out
    return without_gradient(result, hidden, hidden_scale, w13, w2, w13_bias, w2_bias)
