"""NVFP4 inputs and references, written from the format's definition and not from the package."""

from dataclasses import dataclass, replace

import torch

CODES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
SCALES = torch.tensor(
    [b * 2**-9 if b < 8 else (8 + b % 8) * 2 ** (b // 8 - 10) for b in range(128)]
).double()


def scale_offsets(rows, k):
    """Where each of the [rows, k/16] scales lies in a swizzled buffer, and that buffer's size."""
    r, b = torch.arange(rows, device="cpu")[:, None], torch.arange(k // 16, device="cpu")
    atoms = -(-k // 64)
    at = (r // 128 * atoms + b // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + b % 4
    return at, -(-rows // 128) * atoms * 512


def swizzled(linear, padding=0xFF):
    """By default the padding holds NaN, which no result may depend on."""
    *stack, rows, blocks = linear.shape
    at, size = scale_offsets(rows, 16 * blocks)
    flat = linear.new_full((*stack, size), padding)
    flat[..., at.flatten().to(linear.device)] = linear.flatten(-2)
    return flat


def e4m3(scale_bytes):
    return SCALES.to(scale_bytes.device)[scale_bytes.int() & 0x7F]


def code_values(packed):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return CODES.to(packed.device)[codes.int()]


def values(packed, linear_scales):
    """float64 [..., K]."""
    return code_values(packed) * e4m3(linear_scales).repeat_interleave(16, -1)


def random_bytes(*shape, device, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=device)


@dataclass
class TileCase:
    tile_rows: int
    input: torch.Tensor
    weight: torch.Tensor
    input_linear: torch.Tensor
    weight_linear: torch.Tensor
    alpha: torch.Tensor
    tile_expert: torch.Tensor

    @classmethod
    def random(cls, tile_rows, n, k, tiles, experts, device):
        return cls(
            tile_rows,
            random_bytes(tiles * tile_rows, k // 2, device=device),
            random_bytes(experts, n, k // 2, device=device),
            random_bytes(tiles * tile_rows, k // 16, device=device, low=32, high=80),
            random_bytes(experts, n, k // 16, device=device, low=32, high=80),
            torch.rand(experts, device=device) + 0.5,
            torch.randint(max(experts, 1), (tiles,), dtype=torch.int32, device=device),
        )

    def with_experts(self, ids):
        return replace(self, tile_expert=self.tile_expert.new_tensor(ids))

    @property
    def out_shape(self):
        return len(self.input), self.weight.shape[1]

    def arguments(self):
        """For the public function, by name."""
        return {
            "input": self.input,
            "weight": self.weight,
            "input_scale": swizzled(self.input_linear),
            "weight_scale": swizzled(self.weight_linear),
            "alpha": self.alpha,
            "tile_expert": self.tile_expert,
            "tile_rows": self.tile_rows,
        }

    def exact(self):
        """float64, with zeros for skipped tiles."""
        x = values(self.input, self.input_linear)
        out = x.new_zeros(self.out_shape)
        row_expert = self.tile_expert.repeat_interleave(self.tile_rows)
        for e in set(self.tile_expert.tolist()) & set(range(len(self.weight))):
            w = values(self.weight[e], self.weight_linear[e])
            out[row_expert == e] = x[row_expert == e] @ w.T * self.alpha[e].double()
        return out
