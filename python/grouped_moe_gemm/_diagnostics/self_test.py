"""A small call of each function, beside the same result from plain PyTorch on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._gemm.experts import moe_group_gemm
from .._gemm.grouped import grouped_mm
from .._gemm.scaled import scaled_grouped_mm
from .._gemm.tiles import grouped_nvfp4_gemm_bf16
from .._masked import masked_experts
from .._moe import fused_experts, fused_moe
from .._quantize import quantize_fp8, quantize_nvfp4
from .._routing import Routing, dsv3_router_gemm, route, select_experts
from .._shared import SharedExpert
from .._weights import FORMATS
from .._weights.nvfp4 import dequantize_nvfp4
from .._weights.swizzle import unswizzle

Results = list[tuple[Tensor, Tensor]]  # what came, and its reference
_H, _I, _EXPERTS, _TOP_K = 256, 128, 4, 2
_COUNTS = (3, 0, 150, 39)
_FORMATS: dict[str, Any] = {"BF16": None} | {name.upper(): one for name, one in FORMATS.items()}


class Case(NamedTuple):
    name: str
    run: Callable[[torch.device], Results]
    limit: float = 0.01

    def error(self, device: torch.device) -> float:
        """The largest relative L2 error among the results, or NaN."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            results = self.run(device)
        pairs = [(got.detach().cpu().double(), want.detach().double()) for got, want in results]
        return float(torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max())


def _rows(count: int) -> Tensor:
    return torch.randn(count, _H).bfloat16()


def _matrices(*shape: int) -> Tensor:
    return (torch.randn(shape) / shape[-1] ** 0.5).bfloat16()


def _weight(format: str, n: int, k: int) -> tuple[Any, Tensor]:
    """A weight, and its values."""
    values = _matrices(_EXPERTS, n, k)
    if _FORMATS[format] is None:
        return values, values.double()
    weight = _FORMATS[format].quantize(values)
    return weight, weight.dequantize(torch.float64)


def _by_groups(x: Tensor, weights: Tensor) -> Tensor:
    return torch.cat([rows @ w.T for rows, w in zip(x.split(_COUNTS), weights, strict=True)])


def _with_gradients(
    ours: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    inputs: list[Tensor],
    device: torch.device,
) -> Results:
    given = [x.detach().to(device).requires_grad_() for x in inputs]
    exact = [x.double().requires_grad_() for x in inputs]
    got, want = ours(*given), plain(*exact)
    gradient = torch.randn(want.shape).bfloat16()
    found = torch.autograd.grad(got, given, gradient.to(device))
    wanted = torch.autograd.grad(want, exact, gradient.double())
    return [(got, want), *zip(found, wanted, strict=True)]


def _grouped_mm(device: torch.device) -> Results:
    offs = torch.tensor(_COUNTS).cumsum(0).to(device)
    inputs = [_rows(sum(_COUNTS)), _matrices(_EXPERTS, _I, _H)]
    return _with_gradients(lambda a, w: grouped_mm(a, w.mT, offs), _by_groups, inputs, device)


def _scaled_grouped_mm(device: torch.device) -> Results:
    a, scale_a = quantize_fp8(_rows(sum(_COUNTS)))
    w, scale_w = quantize_fp8(_matrices(_EXPERTS, _I, _H))
    given = a, w.mT, scale_a, scale_w, torch.tensor(_COUNTS).cumsum(0)
    want = _by_groups(a.double() * scale_a[:, None], w.double() * scale_w[..., None])
    return [(scaled_grouped_mm(*(x.to(device) for x in given)), want)]


def _group_gemm(device: torch.device) -> Results:
    x, counts = _rows(sum(_COUNTS)), torch.tensor(_COUNTS)
    return [
        (
            moe_group_gemm(x.to(device), weight.to(device), counts.to(device)),
            _by_groups(x.double(), values),
        )
        for weight, values in (_weight(format, _I, _H) for format in _FORMATS)
    ]


def _nvfp4_values(codes: Tensor, scales: Tensor, overall: Tensor) -> Tensor:
    linear = unswizzle(scales.cpu(), codes.shape[-2], _H)
    return dequantize_nvfp4(codes.cpu(), linear).double() * overall.cpu()[..., None, None]


def _tiles(device: torch.device) -> Results:
    x, w = quantize_nvfp4(_rows(128)), quantize_nvfp4(_matrices(_EXPERTS, _I, _H))
    ids = torch.tensor([3, 1], dtype=torch.int32)
    given = x[0], w[0], x[1], w[1], x[2] * w[2], ids
    got = grouped_nvfp4_gemm_bf16(*(part.to(device) for part in given), tile_rows=64)
    want = _nvfp4_values(*x).view(2, 64, _H) @ _nvfp4_values(*w)[ids].mT
    return [(got, want.flatten(0, 1))]


def _quantize_fp8(device: torch.device) -> Results:
    x = _rows(40)
    data, scales = quantize_fp8(x.to(device))
    return [(data.cpu().double() * scales.cpu()[:, None], x)]


def _quantize_nvfp4(device: torch.device) -> Results:
    x = _rows(40)
    return [(_nvfp4_values(*quantize_nvfp4(x.to(device))), x)]


def _choice(logits: Tensor) -> tuple[Tensor, Tensor]:
    best, ids = logits.topk(_TOP_K)
    return best.softmax(-1), ids


def _router_gemm(device: torch.device) -> Results:
    x, router = _rows(5), _matrices(16, _H)
    return [(dsv3_router_gemm(x.to(device), router.to(device)), x.double() @ router.double().T)]


def _select(device: torch.device) -> Results:
    logits = torch.randn(5, 16)
    got = select_experts(logits.to(device), Routing(_TOP_K))
    return list(zip(got, _choice(logits), strict=True))


def _route(device: torch.device) -> Results:
    x, router = _rows(5), _matrices(16, _H)
    got = route(x.to(device), router.to(device), Routing(_TOP_K))
    return list(zip(got, _choice(x.double() @ router.double().T), strict=True))


def _each_expert(x: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
    gate, up = (x @ w13.mT).chunk(2, -1)
    return (F.silu(gate) * up) @ w2.mT


def _plain_experts(x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    shares = x.new_zeros(len(x), _EXPERTS).scatter(1, ids, weights.double())
    return (_each_expert(x, w13, w2) * shares.T[..., None]).sum(0)


def _experts(format: str, quantize: bool, device: torch.device) -> Results:
    """One token, a few and many each have kernels of their own."""
    (w13, values13), (w2, values2), results = (
        _weight(format, 2 * _I, _H),
        _weight(format, _H, _I),
        [],
    )
    for tokens in (1, 5, 192):
        x, (weights, ids) = _rows(tokens), _choice(torch.randn(tokens, _EXPERTS))
        given = [part.to(device) for part in (x, w13, w2, weights, ids)]
        got = fused_experts(*given, quantize_activations=quantize)
        results.append((got, _plain_experts(x.double(), values13, values2, weights, ids)))
    return results


def _moe(device: torch.device) -> Results:
    def plain(x: Tensor, router: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
        return _plain_experts(x, w13, w2, *_choice(x @ router.T))

    ours = partial(fused_moe, routing=Routing(_TOP_K))
    weights = _matrices(_EXPERTS, 2 * _I, _H), _matrices(_EXPERTS, _H, _I)
    inputs = [_rows(24), _matrices(_EXPERTS, _H), *weights]
    results = _with_gradients(ours, plain, inputs, device)
    return [*results, (ours(*(x.to(device) for x in inputs)), results[0][1])]


def _block(device: torch.device) -> Results:
    def ours(x: Tensor, router: Tensor, w13: Tensor, w2: Tensor, *shared: Tensor) -> Tensor:
        return fused_moe(x, router, w13, w2, Routing(_TOP_K), shared=SharedExpert(*shared))

    def plain(x: Tensor, router: Tensor, w13: Tensor, w2: Tensor, *shared: Tensor) -> Tensor:
        term = _each_expert(x, *shared[:2])[0] * (x @ shared[2]).sigmoid()[:, None]
        return _plain_experts(x, w13, w2, *_choice(x @ router.T)) + term

    inputs = [_rows(24), _matrices(_EXPERTS, _H).float()]
    for experts in (_EXPERTS, 1):
        inputs += _matrices(experts, 2 * _I, _H), _matrices(experts, _H, _I)
    inputs.append(_matrices(_H))
    results = _with_gradients(ours, plain, inputs, device)
    return [*results, (ours(*(x.to(device) for x in inputs)), results[0][1])]


def _masked(device: torch.device) -> Results:
    (w13, values13), (w2, values2) = _weight("FP8", 2 * _I, _H), _weight("FP8", _H, _I)
    counts, rows = torch.tensor(_COUNTS), max(_COUNTS)
    x, scale = quantize_fp8(_rows(_EXPERTS * rows).view(_EXPERTS, rows, _H))
    given = [part.to(device) for part in (x, w13, w2, counts)]
    got = masked_experts(*given, hidden_scale=scale[..., None].to(device))
    live = torch.arange(rows) < counts[:, None]
    return [(got, _each_expert(x.double() * (scale * live)[..., None], values13, values2))]


# The larger limits allow for rounding to FP8 or FP4, which those references leave out.
CASES = [
    Case("grouped_mm, with gradients", _grouped_mm),
    Case("scaled_grouped_mm", _scaled_grouped_mm),
    Case("moe_group_gemm, each format", _group_gemm),
    Case("grouped_nvfp4_gemm_bf16", _tiles),
    Case("quantize_fp8", _quantize_fp8, 0.04),
    Case("quantize_nvfp4", _quantize_nvfp4, 0.12),
    Case("dsv3_router_gemm", _router_gemm),
    Case("select_experts", _select),
    Case("route", _route),
    *(Case(f"fused_experts, {format}", partial(_experts, format, False)) for format in _FORMATS),
    *(
        Case(f"fused_experts, {format} by FP8", partial(_experts, format, True), 0.08)
        for format, kind in _FORMATS.items()
        if kind is not None and kind._fp8_activations
    ),
    Case("fused_moe, with gradients", _moe, 0.02),
    Case("fused_moe, with a shared expert and an FP32 router", _block, 0.02),
    Case("masked_experts, with FP8 input", _masked),
]
