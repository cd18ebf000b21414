"""scikit-build-core's build back end, which also fetches nvcc if needed, and keeps the build."""

import importlib
import os
import sys
from typing import Any

import kept_build
import toolkit

Settings = dict[str, str | list[str]] | None


def __getattr__(hook: str) -> Any:
    """Every hook that is not defined here is scikit-build-core's own."""
    return getattr(importlib.import_module("scikit_build_core.build"), hook)


def _with_nvcc(hook: str, config_settings: Settings) -> list[str]:
    requirements = __getattr__(hook)(config_settings)
    try:
        toolkit.find_nvcc()
    except toolkit.Fetchable:
        return [*requirements, *toolkit.REQUIREMENTS]
    except toolkit.NoToolkit as error:
        sys.exit(str(error))
    return requirements


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return _with_nvcc("get_requires_for_build_wheel", config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return _with_nvcc("get_requires_for_build_editable", config_settings)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    """A build with settings of its own is not the one that the tests would make."""
    build = __getattr__("build_wheel")
    custom = config_settings or any(name.startswith("SKBUILD_") for name in os.environ)
    if custom or not os.access(kept_build.ROOT, os.W_OK):
        return build(wheel_directory, config_settings, metadata_directory)
    kept_build.clear()
    wheel = build(wheel_directory, {"build-dir": str(kept_build.FOLDER)}, metadata_directory)
    kept_build.finish()
    return wheel
