"""Loads a transformers model whose MoE blocks run on our layer, straight from its checkpoint."""

import math
import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._weights import FORMATS, Fp8Weight, QuantizedWeight, Weight, takes_fp8_activations
from ..checkpoints._catalogue import Catalogue
from ..checkpoints._stacks import Quantizer, read_stack, stack
from . import _experts, _packed
from ._block import fuse_blocks
from ._building import blaming, empty_model
from ._hub import local_folder
from ._plan import Plan, Step

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    quantize_activations: bool | None = False,
    model_class: type | None = None,
    attn_implementation: str | None = None,
    progress: bool = True,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> Any:
    """The model, in eval mode. Quantised experts stay packed, and other layers are in `dtype`.

    `quantize` is "fp8", "nvfp4", "mxfp4" or "int4", to quantise 16-bit experts as they are read.
    `dtype` is BF16 or FP16, by default the checkpoint's, or BF16. `device` defaults to PyTorch's
    default device, and `model_class` to the architecture that the config names. The last four
    options are the Hub's.
    """
    if quantize not in (None, *FORMATS):
        raise ValueError(f"quantize: must be None or one of {list(FORMATS)}; got {quantize!r}")
    if dtype not in (None, "auto", *_DTYPES, *_DTYPES.values()):
        raise ValueError(f"dtype: must be torch.bfloat16, torch.float16 or None; got {dtype!r}")
    if quantize_activations is not None and not isinstance(quantize_activations, bool):
        raise ValueError(
            f"quantize_activations: must be None, True or False; got {quantize_activations!r}"
        )
    try:
        device = torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"device: must be one usable device; got {device!r} ({error})") from None

    _experts.register()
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
        catalogue, os.fspath(name_or_folder), asked, model_class, attn_implementation
    )
    plan = Plan(model, catalogue, quantize)
    if quantize_activations and not (quantize and FORMATS[quantize]._fp8_activations):
        stored = (one for step in plan.steps if step.projections for one in step.stored)
        if not any(
            one.quantized and FORMATS.get(one.format, Fp8Weight)._fp8_activations for one in stored
        ):
            raise ValueError(
                "quantize_activations: True needs FP8, MXFP4 or INT4 experts; this model has none"
            )

    with torch.no_grad():
        packed = _load(model, plan, device, quantize, progress)
        with blaming(catalogue.config_file):
            _finish(model, plan, device)
    _packed.install(model, packed)
    for target, module in plan.experts.items():
        # True is refused by a layer with no weight that takes it, as a mixed checkpoint may have.
        if quantize_activations is False or takes_fp8_activations(packed.get(target)):
            module.quantize_activations = quantize_activations
    fuse_blocks(model)
    return model.eval()


def _load(
    model: Any, plan: Plan, device: torch.device, quantize: str | None, progress: bool
) -> dict[str, QuantizedWeight]:
    """Fills the model's tensors, and returns the weights that stay packed."""
    from tqdm.auto import tqdm

    packed = {}
    width = math.gcd(*(plan.shape_of(target)[2] for target in plan.experts))
    quantizer = Quantizer(quantize, width) if quantize else None
    total = sum(stored.nbytes for step in plan.steps for stored in step.stored)
    with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, disable=not progress) as bar:
        for step in plan.steps:
            bar.set_postfix_str(step.stored[0].data.file.name, refresh=False)
            for target, value in _values(model, plan, step, device, quantizer).items():
                if isinstance(value, Tensor):
                    _assign(model, target, value)._is_hf_initialized = True
                else:
                    packed[target] = value
            bar.update(sum(stored.nbytes for stored in step.stored))
    return packed | {name: packed[kept] for name, kept in plan.tied.items() if kept in packed}


def _values(
    model: Any, plan: Plan, step: Step, device: torch.device, quantize: Quantizer | None
) -> dict[str, Weight]:
    def halves(target: str) -> bool:
        return target.endswith("gate_up_proj") and plan.experts[target].is_concatenated

    dtype = plan.dtype_of(step.target, model.config.dtype)
    if step.projections:
        name = step.target.removesuffix("_bias")
        read = partial(
            read_stack, step.projections, range(len(plan.state[name])), device, dtype,
            interleaved=plan.is_interleaved(name),
        )  # fmt: skip
        if name != step.target:
            bias: Any = read()
            return {step.target: bias[..., 0]}
        weight = read(quantize, halves(name))
        if isinstance(weight, Tensor) and plan.experts[name].is_transposed:
            weight = weight.mT.contiguous()
        return {name: weight}
    if step.converter is None:
        return {step.target: step.stored[0].expanded(device, dtype)}

    def as_asked(target: str, value: Tensor) -> Weight:
        if not quantize or target not in plan.experts:
            return value
        rows = value.mT if plan.experts[target].is_transposed else value
        return stack(
            lambda e: quantize(step.stored[0].data, rows[e : e + 1], halves(target), dtype),
            range(len(rows)),
            device,
        )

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


def _finish(model: Any, plan: Plan, device: torch.device) -> None:
    """Makes what no checkpoint holds, in the order of transformers' own loader."""
    for parameter in model.parameters():
        if parameter.is_meta:  # packed or tied, so there is nothing to initialise
            parameter._is_hf_initialized = True
    tied = model.all_tied_weights_keys
    fresh = plan.absent - tied.keys() - set(tied.values())
    for name in (*fresh, *(name for name, _ in model.named_non_persistent_buffers(True, False))):
        _assign(model, name, torch.empty_like(model.get_parameter_or_buffer(name), device=device))
    model.initialize_weights()
    for name, buffer in model.named_non_persistent_buffers(True, False):
        if name.endswith("inv_freq") and not buffer.is_meta and not buffer.isfinite().all():
            raise ValueError(f"its rotary embedding's parameters must give a finite {name}")
    model.tie_weights(missing_keys=set(plan.absent), recompute_mapping=False)
    model._weight_conversions = plan.transforms  # so that saving restores the checkpoint's names
