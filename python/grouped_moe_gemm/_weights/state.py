"""Packed parameters in a module's state dict, which holds their parts as plain tensors."""

from typing import Any

from torch import Tensor, nn

from .._runtime.library import packed
from .tensor import PARTS, PackedParameter, is_packed, local_of


def register_packed(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Makes a packed `parameter`, or a DTensor of one, `module`'s parameter `name`."""
    module.register_parameter(name, parameter)
    if _save_parts not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_save_parts)
        module.register_load_state_dict_pre_hook(_load_parts)


def _packed_in(module: nn.Module, prefix: str) -> dict[str, Any]:
    named = module.named_parameters(recurse=False, remove_duplicate=False)
    return {prefix + name: one for name, one in named if is_packed(one)}


def parts_of(weight: Any) -> dict[str, Tensor]:
    """They are DTensors if `weight` is one."""
    if isinstance(weight, PackedParameter):
        return weight.parts
    from .sharded import sharded_parts

    return sharded_parts(weight)


def pop_parts(state: dict[str, Any], key: str) -> dict[str, Tensor]:
    """Takes the parts of the parameter `key` out of a state dict."""
    return {name: state.pop(f"{key}.{name}") for name in PARTS if f"{key}.{name}" in state}


def _save_parts(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key, parameter in _packed_in(module, prefix).items():
        del state[key]
        parts = parts_of(parameter)
        if not isinstance(parameter, PackedParameter):
            # torch.distributed.checkpoint follows each key as a path of attributes.
            vars(parameter).update(dict.fromkeys(parts))
        state.update({f"{key}.{name}": part.detach() for name, part in parts.items()})


def _load_parts(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Joins the parts for torch to copy or assign. A shard may hold only some of them."""
    for key, parameter in _packed_in(module, prefix).items():
        own, parts, whole = local_of(parameter), pop_parts(state, key), state.get(key)
        state[key] = parameter
        try:
            if own is not parameter:
                from .sharded import local_parts, sharded_like

                parts = local_parts(key, parameter, parts)
            if whole is not None:
                # torch.distributed.checkpoint adds the model's own parameter beside the parts.
                parts = (local_of(whole).parts if is_packed(whole) else {"values": whole}) | parts
            own.check_parts(key, parts)
        except ValueError as error:
            errors.append(str(error))
            continue
        missing += [f"{key}.{name}" for name in own.parts if name not in parts]
        if metadata.get("assign_to_params_buffers"):
            parts = {name: packed(part) for name, part in parts.items()}
        loaded = own.with_parts(parts)
        state[key] = loaded if own is parameter else sharded_like(parameter, loaded)
