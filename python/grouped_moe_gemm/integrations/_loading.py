"""Loads a transformers model whose experts run on our layer, straight from its checkpoint."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._weights import Fp8Weight, QuantizedWeight, Weight
from ..checkpoints._scheme import CONFIG
from ..checkpoints._stacks import QUANTIZERS, quantized, read_stack, stack
from ..checkpoints._stored import Catalogue
from . import _experts, _packed
from ._hub import GENERATION_CONFIG, local_folder
from ._plan import Plan, Step, is_experts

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

    `quantize` is "nvfp4" or "fp8", to quantise 16-bit experts as they are read. `dtype` is BF16 or
    FP16, by default the checkpoint's, or BF16. `device` defaults to PyTorch's default device, and
    `model_class` to the architecture that the config names. The last four options are the Hub's.
    """
    if quantize not in (None, *QUANTIZERS):
        raise ValueError(f'quantize: must be None, "nvfp4" or "fp8"; got {quantize!r}')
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
    model = _empty_model(folder, name_or_folder, dtype, model_class, attn_implementation)
    plan = Plan(model, catalogue, quantize)
    if quantize_activations and quantize != "fp8":
        stored = (one for step in plan.steps if step.projections for one in step.stored)
        if not any(one.data.dtype == "F8_E4M3" for one in stored):
            raise ValueError("quantize_activations: True needs FP8 experts; this model has none")

    with torch.no_grad():
        packed = _load(model, plan, device, quantize, progress)
        _finish(model, plan, device)
    for target, weight in packed.items():
        _packed.install(plan.experts[target], target.rpartition(".")[2], weight)
    for target, module in plan.experts.items():
        # True is refused by a layer that has no FP8 weight, as some of a mixed checkpoint's do not.
        if quantize_activations is False or isinstance(packed.get(target), Fp8Weight):
            module.quantize_activations = quantize_activations
    _packed.refuse_saving(model)
    if model.can_generate():
        model.generation_config = _generation_config(folder)
    return model.eval()


def _empty_model(
    folder: Path, name: str | os.PathLike[str], dtype: Any, model_class: Any, attention: str | None
) -> Any:
    """The model on the meta device, with no quantisation in its config."""
    import transformers
    from transformers import initialization

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG}: {error}") from error
    text_config = config.get_text_config()
    for part in (config, text_config):
        vars(part).pop("quantization_config", None)
        part.name_or_path = os.fspath(name)
    if dtype in (None, "auto"):
        stated = config.dtype or text_config.dtype
        dtype = torch.float16 if stated == torch.float16 else torch.bfloat16

    if model_class is None:
        named = (getattr(transformers, one, None) for one in config.architectures or ())
        model_class = next(filter(None, named), transformers.AutoModelForCausalLM)
    if transformers.PreTrainedModel in getattr(model_class, "__mro__", ()):
        config = text_config if model_class.config_class is type(text_config) else config
        build = model_class._from_config
    elif hasattr(model_class, "from_config"):
        build = partial(model_class.from_config, trust_remote_code=False)
    else:
        raise ValueError(
            f"model_class: must be a model class or an auto class of transformers; "
            f"got {model_class!r}"
        )
    options = {} if attention is None else {"attn_implementation": attention}
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        model = build(config, dtype=_DTYPES.get(dtype, dtype), **options)
    experts: list[Any] = [module for module in model.modules() if is_experts(module)]
    if not experts:
        raise ValueError(
            f"{folder / CONFIG}: the model must use transformers' experts interface; "
            f"{type(model).__name__} has no such layer"
        )
    for module in (model, *experts):
        module.config._experts_implementation = _experts.NAME
    return model


def _load(
    model: Any, plan: Plan, device: torch.device, quantize: str | None, progress: bool
) -> dict[str, QuantizedWeight]:
    """Fills the model's tensors, and returns the weights that stay packed."""
    from tqdm.auto import tqdm

    packed = {}
    total = sum(stored.nbytes for step in plan.steps for stored in step.stored)
    with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, disable=not progress) as bar:
        for step in plan.steps:
            bar.set_postfix_str(step.stored[0].data.file.name, refresh=False)
            for target, value in _values(model, plan, step, device, quantize).items():
                if isinstance(value, Tensor):
                    _assign(model, target, value)._is_hf_initialized = True
                else:
                    packed[target] = value
            bar.update(sum(stored.nbytes for stored in step.stored))
    return packed


def _values(
    model: Any, plan: Plan, step: Step, device: torch.device, quantize: str | None
) -> dict[str, Weight]:
    def halves(target: str) -> bool:
        return target.endswith("gate_up_proj") and plan.experts[target].is_concatenated

    dtype = plan.dtype_of(step.target, model.config.dtype)
    if step.projections:
        experts = range(len(plan.state[step.target]))
        weight = read_stack(step.projections, experts, device, dtype, quantize, halves(step.target))
        if isinstance(weight, Tensor) and plan.experts[step.target].is_transposed:
            weight = weight.mT.contiguous()
        return {step.target: weight}
    if step.converter is None:
        return {step.target: step.stored[0].expanded(device, dtype)}

    def as_asked(target: str, value: Tensor) -> Weight:
        if not quantize or target not in plan.experts:
            return value
        rows = value.mT if plan.experts[target].is_transposed else value
        return stack(
            lambda e: quantized([rows[e : e + 1]], quantize, halves(target)),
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
    model.tie_weights(missing_keys=set(plan.absent), recompute_mapping=False)
    model._weight_conversions = plan.transforms  # so that saving restores the checkpoint's names


def _generation_config(folder: Path) -> Any:
    from transformers import GenerationConfig

    if (folder / GENERATION_CONFIG).is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_pretrained(
        folder, config_file_name=CONFIG, _from_model_config=True
    )
