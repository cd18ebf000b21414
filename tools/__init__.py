"""Checks that developers run on the kernels."""
