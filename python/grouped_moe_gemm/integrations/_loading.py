"""Loads a transformers model whose MoE blocks run on our layer, straight from its checkpoint."""

import math
import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._weights import FORMATS, Fp8Weight, QuantizedWeight, Weight
from ..checkpoints._catalogue import Catalogue
from ..checkpoints._stacks import Quantizer, read_stack
from . import _experts, _packed, _quantizing
from ._block import fuse_blocks
from ._building import Changes, blaming, empty_model
from ._device_map import DeviceMap, checked_map, inferred_map, usable_device
from ._hub import local_folder
from ._mesh import ExpertMesh
from ._plan import Plan, Step

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    device_map: Any = None,
    max_memory: dict[int | str, int | str] | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    device_mesh: Any = None,
    quantize_activations: bool | None = False,
    model_class: type | None = None,
    config: Any = None,
    ignore_mismatched_sizes: bool = False,
    attn_implementation: str | None = None,
    progress: bool = True,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    **overrides: Any,
) -> Any:
    """The model, in eval mode. Quantised experts stay packed, and other layers are in `dtype`.

    `quantize` is "fp8", "nvfp4", "mxfp4" or "int4", to quantise 16-bit experts as they are read.
    `dtype` is BF16 or FP16, by default the checkpoint's, or BF16. `device` defaults to PyTorch's
    default device, and `model_class` to the architecture that the config names. With a
    `device_mesh`, each rank reads its share of the experts, which become DTensors. The other
    options are as in transformers, and `overrides` are settings of the config.
    """
    if quantize not in (None, *FORMATS):
        raise ValueError(f"quantize: must be None or one of {list(FORMATS)}; got {quantize!r}")
    torch_dtype = overrides.pop("torch_dtype", None)  # transformers' other name for it
    if (dtype := dtype or torch_dtype) not in (None, "auto", *_DTYPES, *_DTYPES.values()):
        raise ValueError(f"dtype: must be torch.bfloat16, torch.float16 or None; got {dtype!r}")
    _quantizing.check_quantize_activations(quantize_activations)
    mesh = None if device_mesh is None else ExpertMesh(device_mesh)
    if device_map is None:
        entries: Any = {"": _one_device(device, device_mesh)}
    elif device is not None or mesh:
        raise ValueError("device_map: must be None where device or device_mesh is given")
    else:
        entries = checked_map(device_map)
    _experts.register()
    (changes := Changes(config, overrides)).check()

    folder = local_folder(
        name_or_folder,
        progress,
        revision=revision,
        cache_dir=cache_dir,
        token=token,
        local_files_only=local_files_only,
    )
    catalogue = Catalogue(folder)
    asked = _DTYPES.get(dtype) if isinstance(dtype, str) else dtype
    model = empty_model(
        catalogue, os.fspath(name_or_folder), changes, asked, model_class, attn_implementation
    )
    plan = Plan(model, catalogue, quantize, mesh is not None, ignore_mismatched_sizes)
    if quantize_activations:
        stored = (one for step in plan.steps if step.projections for one in step.stored)
        formats = [quantize] if quantize else [one.format for one in stored if one.quantized]
        _quantizing.require_fp8_activations(
            any(FORMATS.get(format, Fp8Weight)._fp8_activations for format in formats)
        )
    if mesh:
        mesh.check(plan.experts)
    width = math.gcd(*(plan.shape_of(target)[2] for target in plan.experts))
    quantizer = Quantizer(quantize, width) if quantize else None
    if isinstance(entries, str):
        entries = inferred_map(model, entries, max_memory, _packed_bytes(model, plan, quantizer))
    places = DeviceMap(model, entries, offload_folder)

    with torch.no_grad():
        packed = _load(model, plan, places, mesh, quantizer, progress)
        with blaming(changes.source(catalogue)):
            _finish(model, plan, places)
    _packed.install(model, packed, mesh.sharded if mesh else None)
    _quantizing.set_quantize_activations(model, packed, quantize_activations)
    if not places.needs_hooks and not mesh:
        fuse_blocks(model)
    if device_map is not None:
        places.dispatch(model)
    return model.eval()


def _one_device(device: Any, mesh: Any) -> torch.device:
    found = usable_device("device", mesh.device_type if mesh and device is None else device)
    if mesh and found.type != mesh.device_type:
        raise ValueError(f"device: must be of device_mesh's type, {mesh.device_type}; got {found}")
    return found


def _packed_bytes(model: Any, plan: Plan, quantizer: Quantizer | None) -> dict[str, int]:
    """What each weight that will be packed takes."""
    if quantizer is None:
        return {
            step.target: sum(stored.nbytes for stored in step.stored)
            for step in plan.steps
            if step.projections and step.target in plan.experts and step.stored[0].quantized
        }
    rate = quantizer.bytes_per_value(model.config.dtype)
    return {target: math.ceil(rate * math.prod(plan.shape_of(target))) for target in plan.experts}


def _load(
    model: Any,
    plan: Plan,
    places: DeviceMap,
    mesh: ExpertMesh | None,
    quantizer: Quantizer | None,
    progress: bool,
) -> dict[str, QuantizedWeight]:
    """Fills the model's tensors, and returns the weights that stay packed."""
    from tqdm.auto import tqdm

    packed = {}
    total = sum(stored.nbytes for step in plan.steps for stored in step.stored)
    with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, disable=not progress) as bar:
        for step in plan.steps:
            bar.set_postfix_str(step.stored[0].data.file.name, refresh=False)
            values = _values(model, plan, step, places.device(step.target), mesh, quantizer)
            for target in list(values):
                value = places.kept(target, values.pop(target))
                if isinstance(value, Tensor):
                    if mesh and target.removesuffix("_bias") in plan.experts:
                        value = mesh.sharded(value)
                    _assign(model, target, value)._is_hf_initialized = True
                else:
                    packed[target] = value
            bar.update(sum(stored.nbytes for stored in step.stored))
    if mesh:
        packed = {target: mesh.in_one_form(weight) for target, weight in packed.items()}
    return packed | {name: packed[kept] for name, kept in plan.tied.items() if kept in packed}


def _values(
    model: Any,
    plan: Plan,
    step: Step,
    device: torch.device,
    mesh: ExpertMesh | None,
    quantize: Quantizer | None,
) -> dict[str, Weight]:
    def held(target: str) -> range:
        count = len(plan.state[target])
        return mesh.share(count) if mesh else range(count)

    dtype = plan.dtype_of(step.target, model.config.dtype)
    if step.projections:
        name = step.target.removesuffix("_bias")
        read = partial(
            read_stack, step.projections, held(name), device, dtype,
            interleaved=plan.is_interleaved(name),
        )  # fmt: skip
        if name != step.target:
            bias: Any = read()
            return {step.target: bias[..., 0]}
        weight = read(quantize, name.endswith("gate_up_proj") and not plan.is_interleaved(name))
        if isinstance(weight, Tensor) and plan.experts[name].is_transposed:
            weight = weight.mT.contiguous()
        return {name: weight}

    def as_asked(target: str, value: Tensor) -> Weight:
        if mesh and target.removesuffix("_bias") in plan.experts:
            value = value[held(target).start : held(target).stop].clone()
        if not quantize or target not in plan.experts:
            return value
        source, module = step.stored[0].data, plan.experts[target]
        return _quantizing.quantized_stack(quantize, source, target, module, value, device)

    if step.converter is None:
        converted = {step.target: step.stored[0].expanded(device, dtype)}
    else:
        converted = _converted(model, plan, step, device, dtype)
    return {target: as_asked(target, value) for target, value in converted.items()}


def _converted(
    model: Any, plan: Plan, step: Step, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Runs transformers' converter, which joins, splits or transposes tensors."""
    first = step.stored[0].data
    for stored, pattern in step.sources:
        value = stored.expanded(device, dtype)
        step.converter.add_tensor(
            step.target, stored.data.key, pattern, partial(Tensor.detach, value)
        )
    del value
    try:
        results = step.converter.convert(step.target, model=model, config=model.config)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError, KeyError) as error:
        raise first.error(
            f"its shape or its companions do not fit {step.target}: {error}"
        ) from error
    values = {}
    for target, result in results.items():
        value = result[0] if isinstance(result, list) else result
        if value.shape != (shape := plan.state[target].shape):
            raise first.error(
                f"must give {target} the shape {list(shape)}; gives {list(value.shape)}"
            )
        values[target] = value.contiguous()
    return values


def _assign(model: nn.Module, target: str, value: Tensor) -> Any:
    path, _, name = target.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(getattr(module, name), nn.Parameter):
        value = nn.Parameter(value, requires_grad=value.is_floating_point())
    setattr(module, name, value)
    return value


def _finish(model: Any, plan: Plan, places: DeviceMap) -> None:
    """Makes what no checkpoint holds, in the order of transformers' own loader."""
    for parameter in model.parameters():
        if parameter.is_meta:  # packed or tied, so there is nothing to initialise
            parameter._is_hf_initialized = True
    tied = model.all_tied_weights_keys
    fresh = plan.absent - tied.keys() - set(tied.values())
    for name in (*fresh, *(name for name, _ in model.named_non_persistent_buffers(True, False))):
        like = model.get_parameter_or_buffer(name)
        _assign(model, name, torch.empty_like(like, device=places.device(name)))
    model.initialize_weights()
    for name, buffer in model.named_non_persistent_buffers(True, False):
        if name.endswith("inv_freq") and not buffer.is_meta and not buffer.isfinite().all():
            raise ValueError(f"its rotary embedding's parameters must give a finite {name}")
    model.tie_weights(missing_keys=set(plan.absent), recompute_mapping=False)
    model._weight_conversions = plan.transforms  # so that saving restores the checkpoint's names
