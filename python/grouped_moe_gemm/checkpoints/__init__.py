"""Reads one layer's experts from a safetensors checkpoint, in the form that the layer takes."""

from ._reader import Checkpoint, Experts

__all__ = ["Checkpoint", "Experts"]
