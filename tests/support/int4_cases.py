"""INT4 codes in each writer's layout, by code that shares nothing with the package."""

import torch


def random_codes(shape, group, dtype=torch.bfloat16, symmetric=False, size=0.01):
    """Codes [..., N, K] from 0 to 15, and for each group a scale and the code that means zero."""
    groups = (*shape[:-1], shape[-1] // group)
    zeros = torch.full(groups, 8) if symmetric else torch.randint(16, groups)
    return torch.randint(16, shape), ((0.5 + torch.rand(groups)) * size).to(dtype), zeros


def values_of(codes, scale, zeros):
    group = codes.shape[-1] // max(scale.shape[-1], 1)
    return (codes - zeros.repeat_interleave(group, -1)) * scale.float().repeat_interleave(group, -1)


def words(codes, order=range(8)):
    """Along the last axis. A word's nibble i is code `order[i]` of its eight."""
    return sum(codes[..., code::8] << 4 * place for place, code in enumerate(order)).int()


def gptq_tensors(codes, scale, zeros, v2=False):
    """qweight, scales, qzeros and g_idx."""
    k = codes.shape[-1]
    g_idx = (torch.arange(k) * scale.shape[-1] // max(k, 1)).int().repeat(*codes.shape[:-2], 1)
    return words(codes).mT, scale.mT, words(zeros.mT - (0 if v2 else 1)), g_idx


def awq_tensors(codes, scale, zeros):
    """qweight, scales and qzeros."""
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return words(codes.mT, order), scale.mT, words(zeros.mT, order)
