"""How INT4 codes are packed into words, by us and compressed-tensors, by GPTQ and by AWQ."""

import torch
from torch import Tensor

from .checks import FLOATS, check_tensor

WORD = 8  # codes; each is stored plus 8
_ONES = 0x11111111

Converted = tuple[Tensor, Tensor, Tensor | None]  # as `Int4Weight.from_checkpoint` takes them


def unpack_nibbles(words: Tensor) -> Tensor:
    """int32 [..., n] to uint8 [..., 8n], from each word's lowest bits on."""
    pairs = words.contiguous().flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(*words.shape[:-1], WORD * words.shape[-1])


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """The inverse of `unpack_nibbles`, from any integer type."""
    flat = nibbles.to(torch.uint8).flatten()
    words = (flat[0::2] | flat[1::2] << 4).view(torch.int32)
    return words.view(*nibbles.shape[:-1], nibbles.shape[-1] // WORD)


def unpack_gptq_zeros(words: Tensor, v2: bool) -> Tensor:
    """The codes that stand for zero.

    The first format's writers subtract 1 from all of a word's zero points at once, so a zero point
    of 0 is stored as 15 and borrows from the next. None of them writes a 16.
    """
    return unpack_nibbles(words if v2 else words + _ONES)


def unpack_awq(words: Tensor) -> Tensor:
    """As `unpack_nibbles`, for words that hold four even columns and then the odd ones."""
    return unpack_nibbles(words).unflatten(-1, (-1, 2, WORD // 2)).mT.flatten(-3)


def from_gptq(
    qweight: Tensor, scales: Tensor, qzeros: Tensor | None, g_idx: Tensor | None, v2: bool
) -> Converted:
    check_tensor("qweight", qweight, (torch.int32,))
    experts, words, n = qweight.shape
    groups = _check_groups(qweight, scales, qzeros, n)
    if g_idx is not None:
        check_tensor("g_idx", g_idx, (torch.int32, torch.int64), like=qweight)
        if g_idx.shape != (shape := (experts, WORD * words)):
            raise ValueError(
                f"g_idx: shape must be [E, K] = {list(shape)}; got {list(g_idx.shape)}"
            )
        in_order = torch.arange(shape[1], device=g_idx.device) * groups // max(shape[1], 1)
        if not g_idx.is_meta and (g_idx != in_order).any():
            raise ValueError("g_idx: must be in order; got a permutation of K, from desc_act")
    zeros = None if qzeros is None else unpack_gptq_zeros(qzeros, v2)
    return qweight.mT.contiguous(), scales.mT.contiguous(), _zero_points(zeros)


def from_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Converted:
    check_tensor("qweight", qweight, (torch.int32,))
    experts, k, words = qweight.shape
    if k % WORD:
        raise ValueError(f"qweight: K must be a multiple of {WORD}; got K = {k}")
    check_tensor("qzeros", qzeros, (torch.int32,), like=qweight)
    _check_groups(qweight, scales, qzeros, WORD * words)
    data = qweight.new_empty((experts, WORD * words, k // WORD))
    for expert in range(experts):
        data[expert] = pack_nibbles(unpack_awq(qweight[expert]).T)
    return data, scales.mT.contiguous(), _zero_points(unpack_awq(qzeros))


def _check_groups(qweight: Tensor, scales: Tensor, qzeros: Tensor | None, n: int) -> int:
    """Returns the number of groups."""
    check_tensor("scales", scales, FLOATS, like=qweight)
    if scales.dim() != 3 or scales.shape[::2] != (len(qweight), n):
        raise ValueError(
            f"scales: shape must be [E, groups, N] = [{len(qweight)}, groups, {n}]; "
            f"got {list(scales.shape)}"
        )
    if qzeros is not None:
        check_tensor("qzeros", qzeros, (torch.int32,), like=qweight)
        if n % WORD or qzeros.shape != (*scales.shape[:2], n // WORD):
            raise ValueError(
                f"qzeros: shape must be [E, groups, N/8] for scales {list(scales.shape)}; "
                f"got {list(qzeros.shape)}"
            )
    return scales.shape[1]


def _zero_points(codes: Tensor | None) -> Tensor | None:
    """From the codes [E, groups, N] that stand for zero. None if the weight is symmetric."""
    if codes is None or (not codes.is_meta and (codes == 8).all()):
        return None
    return (codes.to(torch.int8) - 8).mT.contiguous()
