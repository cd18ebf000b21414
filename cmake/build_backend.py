"""scikit-build-core's build back end, which also asks for nvcc where there is no CUDA toolkit."""

import importlib
from typing import Any

import toolkit

Settings = dict[str, str | list[str]] | None


def __getattr__(hook: str) -> Any:
    """Every hook that is not defined here is scikit-build-core's own."""
    return getattr(importlib.import_module("scikit_build_core.build"), hook)


def _with_nvcc(hook: str, config_settings: Settings) -> list[str]:
    nvcc = [] if toolkit.has_toolkit() else toolkit.REQUIREMENTS
    return [*__getattr__(hook)(config_settings), *nvcc]


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return _with_nvcc("get_requires_for_build_wheel", config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return _with_nvcc("get_requires_for_build_editable", config_settings)
