"""Quantised formats in plain PyTorch. Nothing here calls an operator."""
