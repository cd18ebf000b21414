"""Comparisons and traps that the tests share. Importing this does not import the package."""

import torch

GUARD = 256


def relative_error(got, want, dim=None):
    """Relative L2 error, whole or along `dim`; a zero reference admits only zero."""
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    error = (got - want).norm(dim=dim)
    return torch.where(error == 0, 0.0, error / want.norm(dim=dim))


def assert_rows_close(got, want, limit=0.004):
    """Row by row, so that one wrong row cannot hide in a large result."""
    assert got.shape == want.shape
    errors = relative_error(got, want, dim=-1)
    wrong = ~(errors <= limit)
    assert not wrong.any(), f"rows {wrong.nonzero()[:8].tolist()} have errors {errors[wrong][:8]}"


def assert_same_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    got, want = (t.detach().cpu().reshape(-1).contiguous().view(torch.uint8) for t in (got, want))
    assert torch.equal(got, want)


def poisoned(shape, dtype, device):
    """A tensor of NaN, and a function that asserts that nothing was written around it."""
    size = torch.Size(shape).numel()
    whole = torch.full((size + 2 * GUARD,), torch.nan, dtype=dtype, device=device)

    def assert_guards_intact():
        assert torch.cat([whole[:GUARD], whole[GUARD + size :]]).cpu().isnan().all()

    return whole[GUARD : GUARD + size].view(shape), assert_guards_intact


def poisoned_bytes(size, device):
    """Scratch memory full of 0xFF, which reads as NaN and as -1, and the check of its guards."""
    whole = torch.full((size + 2 * GUARD,), 0xFF, dtype=torch.uint8, device=device)

    def assert_guards_intact():
        assert (torch.cat([whole[:GUARD], whole[GUARD + size :]]).cpu() == 0xFF).all()

    return whole[GUARD : GUARD + size], assert_guards_intact


def dirty_allocator(device):
    """Leaves NaN in the blocks that the next allocations will get."""
    for size in (1 << 8, 1 << 12, 1 << 16, 1 << 20):
        blocks = [torch.full((size,), -1, dtype=torch.int32, device=device) for _ in range(4)]
        del blocks


def _bytes_or_self(tensor):
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def misaligned(tensor):
    """The same values, one element off 16-byte alignment."""
    plain = _bytes_or_self(tensor)
    return plain.new_empty(plain.numel() + 1)[1:].view(plain.shape).copy_(plain).view(tensor.dtype)


def strided(tensor, dim=-1):
    """The same values, with a gap after each index of `dim`."""
    plain = _bytes_or_self(tensor)
    dim %= plain.dim()
    return (
        torch.stack([plain, torch.ones_like(plain)], dim + 1).select(dim + 1, 0).view(tensor.dtype)
    )


def captured(call):
    """A CUDA graph of `call`, and the result that its replays write."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result
