"""`from_checkpoint(..., in_place=True)` reads its owner's tensors, whatever they hold now."""

import pytest
import torch
from checking import misaligned, strided

import grouped_moe_gemm as gmg

E4M3 = torch.float8_e4m3fn
# A class, its options, and its tensors from the raw arguments.
FORMS = {
    "fp8-tensor": (gmg.Fp8Weight, {"granularity": "tensor"}, lambda w, _, row: (w, row[:, 0])),
    "fp8-channel": (gmg.Fp8Weight, {"granularity": "channel"}, lambda w, _, row: (w, row)),
    "fp8-block": (gmg.Fp8Weight, {"granularity": "block"}, lambda w, s, _: (w, s[:, 0])),
    "nvfp4": (gmg.Nvfp4Weight, {}, lambda w, s, row: (w, s, row[:, 0])),
    "mxfp4": (gmg.Mxfp4Weight, {}, lambda w, s, _: (w, s)),
    "int4": (gmg.Int4Weight, {}, lambda w, s, _: (w, s)),
}
every_form = pytest.mark.parametrize(("kind", "options", "tensors"), FORMS.values(), ids=FORMS)


@every_form
def test_values_that_arrive_later_are_read(kind, options, tensors, device):
    real = kind.quantize(torch.randn(3, 256, 256, device=device), **options)
    values = tensors(*real.raw_arguments)
    owned = [torch.empty_like(tensor) for tensor in values]
    for tensor in owned:
        tensor.view(torch.uint8).fill_(0xFF)  # NaN in every type
    with pytest.raises(ValueError, match="every"):
        kind.from_checkpoint(*owned, **options)

    weight = kind.from_checkpoint(*owned, **options, in_place=True)
    for tensor, later in zip(owned, values, strict=True):
        tensor.copy_(later)
    x = torch.randn(3, 4, 256, device=device).bfloat16()
    assert torch.equal(gmg.moe_group_gemm(x, weight, None), gmg.moe_group_gemm(x, real, None))


@every_form
@pytest.mark.parametrize("view", [strided, misaligned])
def test_a_tensor_that_needs_a_copy_is_refused(kind, options, tensors, view):
    good = tensors(*kind.quantize(torch.randn(3, 256, 256), **options).raw_arguments)
    for place, name in enumerate(("data", "scale", "global_scale")[: len(good)]):
        given = [view(tensor) if i == place else tensor for i, tensor in enumerate(good)]
        with pytest.raises(ValueError, match=f"^{name}: must be contiguous and 16-byte aligned"):
            kind.from_checkpoint(*given, **options, in_place=True)


def test_16_bit_scales_are_refused():
    data, scale = torch.zeros(2, 4, 16, dtype=E4M3), torch.ones(2).bfloat16()
    with pytest.raises(
        ValueError, match=r"scale: dtype must be torch\.float32 to be read in place"
    ):
        gmg.Fp8Weight.from_checkpoint(data, scale, in_place=True)
