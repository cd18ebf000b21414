"""Bridges to other libraries, each of which is imported only on use."""

from . import transformers

__all__ = ["transformers"]
