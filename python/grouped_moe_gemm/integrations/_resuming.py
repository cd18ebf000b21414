"""Lets `load_state_dict` take the tensors that `save_pretrained` wrote, a shard at a time.

`Trainer` resumes by passing them under their names in the files, and ignores what does not match.
"""

import copy
import re
from typing import Any

import torch
from torch import Tensor

from .._weights.tensor import PackedParameter, is_packed
from ._export import DIVISOR, Layout, projections_of
from ._int4_files import FACTOR, as_in_model

_REMEDY = "Load the checkpoint with from_pretrained"


def take_checkpoint_names(
    model: Any,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """A hook for `load_state_dict`. Experts are copied in place, as a shard may have only some."""
    own = model.state_dict()
    given = {
        name: tensor
        for key, tensor in state.items()
        if key.startswith(prefix)
        and (name := key.removeprefix(prefix)) not in own
        and not is_packed(tensor)
    }
    if not given:
        return
    places, found = _places(model, own, given)
    try:
        values = _checked(places, given)
        others = {name: tensor for name, tensor in given.items() if name not in places}
        converted, used = _converted(model, own, others)
    except ValueError as error:
        errors.append(str(error))
        return
    for name, value in values.items():
        places[name].copy_(value)
    for name in (*values, *used):
        del state[prefix + name]
    state.update({prefix + name: tensor for name, tensor in (found | converted).items()})
    missing += [
        prefix + name for name in places if name not in values and not name.endswith(FACTOR)
    ]


def _places(
    model: Any, own: dict[str, Tensor], given: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The weights of experts that `given` has any of: by the checkpoint's names, and by `own`'s."""
    whole = own | {
        key: weight
        for key, module in projections_of(model).items()
        if isinstance(weight := getattr(module, key.rpartition(".")[2]), PackedParameter)
    }
    layout = Layout(model, whole)
    places: dict[str, Tensor] = {}
    found: dict[str, Tensor] = {}
    for key in whole.keys() & projections_of(model).keys():
        if (tensors := layout.tensors(key)).keys() & given.keys():
            places |= tensors
            found |= {name: whole[name] for name in layout.consumed(key)}
    return places, found


def _checked(places: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """What to copy to each of `places` that `given` has."""
    try:
        given = as_in_model(given, places)
    except ValueError as error:
        raise ValueError(f"{error}. {_REMEDY}") from None
    values: dict[str, Tensor] = {}
    by_address: dict[int, Tensor] = {}
    for name in sorted(places.keys() & given.keys()):
        place, value = places[name], given[name]
        shape = (1,) if name.endswith(DIVISOR) else place.shape
        castable = place.dtype == value.dtype or min(place.itemsize, value.itemsize) > 1
        if value.shape != shape or not castable:
            raise ValueError(
                f"{name}: must be {place.dtype} {list(shape)}, as in the model; "
                f"got {value.dtype} {list(value.shape)}. {_REMEDY}"
            )
        if place.is_meta:
            raise ValueError(f"{name}: needs memory in the model; got a meta tensor. {_REMEDY}")
        values[name] = value = (1 / value.double()).float() if name.endswith(DIVISOR) else value
        first = by_address.setdefault(place.data_ptr(), value)
        if first is not value and not torch.equal(first, value):
            raise ValueError(
                f"{name}: must equal gate's, as the model has one scale for both; "
                f"got another. {_REMEDY}"
            )
    return values


def _converted(
    model: Any, own: dict[str, Tensor], given: dict[str, Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    """What transformers' tables make of `given` for `own`, and the names that they used."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [one for one in transforms if not hasattr(one, "operations")]
    converters = [one for one in transforms if hasattr(one, "operations")]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    paths = "|".join(re.escape(key.rpartition(".")[0]) for key in projections_of(model))
    found, pending, used = {}, {}, []
    for name in sorted(given, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters)
        if target not in own:
            if re.match(rf"({paths})\.(\d|\w+_proj)", target):
                raise ValueError(
                    f"{name}: experts must be in the model's format; got another. {_REMEDY}"
                )
            continue
        used.append(name)
        if pattern is None:
            found[target] = given[name]
            continue
        if target not in pending:
            pending[target] = copy.deepcopy(by_pattern[pattern])
        pending[target].add_tensor(target, name, pattern, given[name].detach)
    for first, converter in pending.items():
        for target, result in converter.convert(first, model=model, config=model.config).items():
            found[target] = result[0] if isinstance(result, list) else result
    return found, used
