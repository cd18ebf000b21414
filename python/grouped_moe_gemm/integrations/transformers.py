"""Runs and trains transformers' MoE models on our kernels. It imports transformers only on use."""

from ._experts import register

__all__ = ["register"]
