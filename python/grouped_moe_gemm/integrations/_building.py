"""Builds a transformers model on the meta device, from a checkpoint's configs."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoints._catalogue import Catalogue
from ..checkpoints._config import check_config, check_routing
from ..checkpoints._json import read_json
from . import _experts, _llama4, _versions
from ._hub import GENERATION_CONFIG
from ._plan import is_experts

# Families that name code of their own, with the one in transformers that computes the same.
_SAME_AS = {"kimi_k2": "deepseek_v3"}


class Changes(NamedTuple):
    """What the caller gives in place of config.json, and in place of single settings."""

    config: Any
    overrides: dict[str, Any]

    def check(self) -> None:
        from transformers import PreTrainedConfig

        if not isinstance(self.config, PreTrainedConfig | None):
            raise ValueError(f"config: must be a transformers config or None; got {self.config!r}")
        check_config("overrides", self.overrides)
        if (name := self.overrides.get("experts_implementation", _experts.NAME)) != _experts.NAME:
            raise ValueError(f'experts_implementation: must be "{_experts.NAME}"; got {name!r}')

    def source(self, catalogue: Catalogue) -> str:
        """What an error in the settings names."""
        base = str(catalogue.config_file) if self.config is None else "config"
        return f"{base} with {', '.join(self.overrides)}" if self.overrides else base


@contextmanager
def blaming(file: Path | str) -> Iterator[None]:
    """transformers takes a config's values on trust, so a wrong one may raise anything."""
    import transformers

    try:
        yield
    except (ImportError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        # A KeyError comes from a table of names, such as that of the activations.
        kind = {ValueError: "", KeyError: "it does not know "}.get(type(error))
        cause = f"{type(error).__name__}: " if kind is None else kind
        cause += " ".join(str(error).split())
        raise ValueError(
            f"{file}: cannot be used with transformers {transformers.__version__}: {cause}"
        ) from error


def _unquantized(content: dict[str, Any]) -> dict[str, Any]:
    """A copy without the scheme, which transformers must not act on, and which may be large."""
    return {
        key: _unquantized(value) if isinstance(value, dict) else value
        for key, value in content.items()
        if key != "quantization_config"
    }


def _config(catalogue: Catalogue, name: str, changes: Changes) -> Any:
    """As `AutoConfig` makes it, but with no quantisation."""
    import transformers

    given = catalogue.config if changes.config is None else changes.config.to_dict()
    file, kind = changes.source(catalogue), given.get("model_type")
    names = given.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(one, str) for one in names):
        raise ValueError(
            f"{file}: architectures must be a list of names; got {reprlib.repr(names)}"
        )
    content = _unquantized(given)
    if isinstance(kind, str) and kind in _SAME_AS and kind not in transformers.CONFIG_MAPPING:
        kind = content["model_type"] = _SAME_AS[kind]
    with blaming(file):
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise ValueError(f"model_type must be one that it knows; got {reprlib.repr(kind)}")
        config_class = transformers.CONFIG_MAPPING[kind]
        # transformers has a spelling of its own for infinity.
        content = config_class._decode_special_floats(content)
        config, unknown = config_class.from_dict(
            content, return_unused_kwargs=True, **changes.overrides
        )
        text_config = config.get_text_config()
        for key, value in changes.overrides.items():
            if text_config is not config and hasattr(text_config, key):
                setattr(text_config, key, value)
                unknown.pop(key, None)
        config.name_or_path = text_config.name_or_path = name
        _versions.require_right_version(text_config)
        whole, text = config.to_dict(), text_config.to_dict()
    if unknown:
        raise TypeError(
            f"{', '.join(unknown)}: is neither an option of from_pretrained nor a setting of "
            f"{config_class.__name__}"
        )
    check_config(file, whole)  # now with its defaults
    check_routing(file, text)
    # Building takes time for each layer, and comes before the tensors are matched.
    layers, tensors = text.get("num_hidden_layers"), len(catalogue.names)
    if isinstance(layers, int) and layers > tensors:
        raise ValueError(f"{file}: has {layers} layers, but the files hold {tensors} tensors")
    return config


def _is_model_class(candidate: Any) -> bool:
    from transformers import PreTrainedModel

    return isinstance(candidate, type) and issubclass(candidate, PreTrainedModel)


def empty_model(
    catalogue: Catalogue,
    name: str,
    changes: Changes,
    dtype: torch.dtype | None,
    model_class: Any,
    attention: Any,
) -> Any:
    """Where `dtype`, `model_class` or `attention` is None, the config decides."""
    import transformers
    from transformers import initialization

    if not (
        model_class is None or _is_model_class(model_class) or hasattr(model_class, "from_config")
    ):
        raise ValueError(
            f"model_class: must be a model class or an auto class of transformers; "
            f"got {model_class!r}"
        )
    config = _config(catalogue, name, changes)
    attention = attention or getattr(changes.config, "_attn_implementation", None)
    text_config = config.get_text_config()
    if dtype is None:
        stated = config.dtype or text_config.dtype
        dtype = torch.float16 if stated == torch.float16 else torch.bfloat16
    if model_class is None:
        named = (getattr(transformers, one, None) for one in config.architectures or ())
        model_class = next(filter(_is_model_class, named), transformers.AutoModelForCausalLM)
    if _is_model_class(model_class):
        config = text_config if model_class.config_class is type(text_config) else config
        build = model_class._from_config
    else:
        build = partial(model_class.from_config, trust_remote_code=False)
    options = {} if attention is None else {"attn_implementation": attention}
    try:
        with (
            blaming(changes.source(catalogue)),
            torch.device("meta"),
            initialization.meta_device_safe_creation_ops(),
        ):
            model = build(config, dtype=dtype, **options)
    except ValueError as error:
        if options and "attn_implementation" in str(error.__cause__):
            raise ValueError(f"attn_implementation: {error.__cause__}") from None
        raise
    for text_model in _llama4.text_models(model):
        _llama4.adopt(text_model)
    experts: list[Any] = [module for module in model.modules() if is_experts(module)]
    if not experts:
        raise ValueError(
            f"{catalogue.config_file}: the model must use transformers' experts interface; "
            f"{type(model).__name__} has no such layer"
        )
    for module in (model, *experts):
        module.config._experts_implementation = _experts.NAME
    _versions.apply_time_step_limit(model)
    if model.can_generate():
        model.generation_config = _generation_config(model, catalogue)
        model.generation_config.update(**changes.overrides)
    return model


def _generation_config(model: Any, catalogue: Catalogue) -> Any:
    file = catalogue.config_file.with_name(GENERATION_CONFIG)
    if file.is_file():
        check_config(file, content := read_json(file))
        with blaming(file):
            return model.generation_config_class.from_dict(content)
    # Old checkpoints keep these settings in config.json, and the model's config has dropped them.
    with blaming(catalogue.config_file), suppress(NotImplementedError):
        return model.generation_config_class.from_model_config(_unquantized(catalogue.config))
    return model.generation_config
