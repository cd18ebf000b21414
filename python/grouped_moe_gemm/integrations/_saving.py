"""Turns a model's state dict into the tensors of a standard checkpoint."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.library import packed
from .._storage import with_own_storage
from .._weights.state import parts_of, pop_parts
from .._weights.tensor import PackedParameter, local_of, require_parts
from ._export import DIVISOR, Layout, projections_of
from ._int4_files import as_in_files


def _divisor(scale: Tensor) -> Tensor:
    """One whose reciprocal rounds to `scale`. It is FP32 unless no FP32 number will do."""
    scale = scale[:1].cpu()
    exact = 1 / torch.where(scale == 0, 1, scale).double()  # a zero scale is only over zeros
    return exact.float() if (1 / exact.float() == scale) | (scale == 0) else exact


def _savable(name: str, tensor: Tensor) -> Tensor:
    """Not a view, which transformers would clone. Copies go to the CPU, as a GPU may be full."""
    if name.endswith(DIVISOR):
        return _divisor(tensor)
    return with_own_storage(tensor) if tensor.is_contiguous() else packed(tensor).cpu()


def _joined(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """`state`, with each packed weight whole."""
    state = dict(state)
    if sharded := [key for key, one in state.items() if hasattr(one, "placements")]:
        raise ValueError(
            f"state_dict: must be given for a sharded model, from torch's get_model_state_dict "
            f"with full_state_dict=True; got a DTensor for {sharded[0]}"
        )
    for key in projections_of(model):
        if parts := pop_parts(state, key):
            own = local_of(weight := model.get_parameter(key))
            if parts.keys() != own.parts.keys():
                raise ValueError(
                    f"state_dict: {key} must have the parts {list(own.parts)}; got {list(parts)}"
                )
            require_parts(f"state_dict: {key}", own, parts_of(weight), parts)
            state[key] = own.with_parts(parts)
    return state


def checkpoint_of(
    model: Any, state: dict[str, Any], original: bool
) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The tensors to write for `state`, and their `quantization_config` if any are packed."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    state = _joined(model, state)
    layout = Layout(model, state, original)
    experts: dict[str, Tensor] = {}
    rest = {key: one for key, one in state.items() if key not in model._keys_to_ignore_on_save}
    for key in [key for key, one in rest.items() if isinstance(one, PackedParameter)]:
        source = model.all_tied_weights_keys.get(key)
        if source not in state or model.get_parameter(source) is not model.get_parameter(key):
            experts |= as_in_files(layout.tensors(key))
        for name in layout.consumed(key):
            del rest[name]
    matrices = {name for name, one in rest.items() if one.dim() == 2}
    rest = remove_tied_weights_from_state_dict(rest, model)
    matrices -= rest.keys()  # a tied head has no tensor, but must be listed as unquantised
    if original:
        rest = revert_weight_conversion(model, rest)
    matrices |= {name for name, one in rest.items() if one.dim() == 2}
    tensors = {name: _savable(name, one) for name, one in (rest | experts).items()}
    return tensors, layout.config(matrices) if experts else None
