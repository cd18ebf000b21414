"""Cases of the quantisers. On a GPU they must also give the CPU path's bits."""

import torch
import torch.nn.functional as F
from nvfp4_cases import CODES, SCALES, code_values, e4m3, random_bytes, scale_offsets, swizzled
from torch import Tensor
from weight_cases import DTYPES, E4M3, fp8_values

import grouped_moe_gemm as gmg

from .compare import assert_bits, assert_elements
from .trial import Trial

TINY = torch.finfo(torch.float32).tiny


def _values(t: Trial, *shape: int) -> Tensor:
    x = torch.randn(shape) * torch.randn(*shape[:-1], 1).exp()
    if t.chance("hostile", 0.3):
        hostile = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])
        x = torch.where(torch.rand(shape) < 0.01, hostile[torch.randint(4, shape)], x)
        x[torch.rand(shape[:-1]) < 0.1] = 0
    return x.to(t.pick("dtype", [torch.float32, *DTYPES]))


def _assert_nearest(name: str, chosen: Tensor, wanted: Tensor, grid: Tensor) -> None:
    """For the finite ones of `wanted`. `grid` holds the magnitudes, rising."""
    finite = wanted.isfinite()
    chosen, wanted = chosen[finite], wanted[finite]
    above = torch.bucketize(wanted.abs(), grid).clamp(1, len(grid) - 1)
    least = torch.minimum(*((grid[i] - wanted.abs()).abs() for i in (above - 1, above)))
    assert_elements(name, chosen, wanted, least + 1e-6 * wanted.abs())


def quantize_fp8(t: Trial) -> None:
    k = t.size("k", t.random.choice([300, 1100, 8000]))
    rows, block = t.note("rows", t.draw(60000 // k // 3)), t.pick("block", [None, 128, 128, 1, 24])
    x, run = _values(t, rows, k), min(block or k, k)
    runs = F.pad(x.float(), (0, -k % run)).unflatten(-1, (-(-k // run), run))
    scale = (runs.abs().nan_to_num(0, 0).amax(-1) / 448).clamp_min(TINY)
    want_scales, placed, out = scale if block else scale[:, 0], t.put("x", x), None
    if t.chance("out", 0.6):
        out = t.out("data", x.shape, E4M3), t.out("scales", want_scales.shape, torch.float32)
    data, scales = t.run(lambda: gmg.quantize_fp8(placed, block, out=out))
    assert_bits("scales", scales, want_scales)
    wanted = x.double() / scale.repeat_interleave(run, -1)[:, :k]
    _assert_nearest("data", fp8_values(data), wanted, SCALES[:127])
    if t.on_gpu:
        assert_bits("data", data, gmg.quantize_fp8(x, block)[0])


def quantize_nvfp4(t: Trial) -> None:
    stack, k = t.pick("stack", [(), (), (1,), (3,)]), t.size("k", 520, step=16)
    rows = t.note("rows", 1 + t.draw(min(300, 30000 // k)))
    x, given = _values(t, *stack, rows, k), t.pick("global_scale", [None, None, 0.37, 1e-3])
    placed = t.put("x", x)
    packed, scales, overall = got = t.run(lambda: gmg.quantize_nvfp4(placed, given))
    found = (x.float().abs().nan_to_num(0, 0).amax((-2, -1)) / 2688).clamp_min(TINY)
    assert_bits("global scale", overall, found if given is None else torch.full(stack, given))
    linear = scales[..., scale_offsets(rows, k)[0]]
    assert_bits("scales' padding", scales, swizzled(linear, padding=0))
    factor, largest = overall.double()[..., None, None], x.double().unflatten(-1, (-1, 16)).abs()
    largest = largest.amax(-1)
    _assert_nearest("scales", e4m3(linear), largest / (6 * factor), SCALES[:127])
    unit = (e4m3(linear) * factor).masked_fill(largest.isnan(), torch.nan)
    _assert_nearest("codes", code_values(packed), x / unit.repeat_interleave(16, -1), CODES[:8])
    if t.on_gpu:
        names = "codes", "scales", "global scale"
        for name, one, wanted in zip(names, got, gmg.quantize_nvfp4(x, given), strict=True):
            assert_bits(name, one, wanted)


def swizzle_scales(t: Trial) -> None:
    shape = *t.pick("stack", [(), (2,), (2, 3)]), t.size("rows", 300), t.size("blocks", 20)
    linear = random_bytes(*shape, device="cpu")
    placed = t.put("linear", linear)
    (got,) = t.run(lambda: [gmg.swizzle_scales(placed)])
    assert_bits("result", got, swizzled(linear, padding=0))
