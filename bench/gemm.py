"""Times the grouped GEMMs and `quantize_fp8` at training sizes, and prints Markdown tables.

Group sizes are uneven, as a trained router's are. A sample of each result's rows is checked.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from _checkout import add_backend_options, load_backend
from decode import _row, _table, _weight
from torch import Tensor

SHAPES = {  # rows, K, N, groups
    "llama4-up": (16640, 5120, 8192, 16),
    "llama4-down": (16640, 8192, 5120, 16),
    "qwen3-30b-up": (65536, 2048, 1536, 128),
    "qwen3-30b-down": (65536, 768, 2048, 128),
    "deepseek-v3-ep8-up": (4096, 7168, 4096, 32),
}
TOLERANCE = 0.01


@dataclass
class Work:
    """Our call, torch's if it has one, and the largest error in a sample of our result's rows."""

    ours: Callable[[], Tensor]
    torchs: Callable[[], Tensor] | None
    error: Callable[[Tensor], float]


def _error(got: Tensor, want: Tensor) -> float:
    return float(((got.double() - want).norm(dim=-1) / want.norm(dim=-1)).max())


def _sizes(rows: int, shares: Tensor) -> list[int]:
    ends = (shares.cumsum(0) / shares.sum() * rows).round().long()
    return ends.diff(prepend=ends.new_zeros(1)).tolist()


def _offsets(sizes: list[int]) -> Tensor:
    return torch.tensor(list(accumulate(sizes)), dtype=torch.int32)


def _sample(sizes: list[int]) -> list[tuple[int, slice]]:
    """The first, middle and last of the groups that have rows, each with its rows."""
    ends = list(accumulate(sizes))
    busy = [(g, slice(ends[g] - size, ends[g])) for g, size in enumerate(sizes) if size]
    return [busy[0], busy[len(busy) // 2], busy[-1]]


def _row_error(
    sizes: list[int], x: Callable[[list[int]], Tensor], w: Callable[[int], Tensor], got: Tensor
) -> float:
    """`x(rows)` and `w(group)` [N, K] give the operands' values."""
    rows = [(g, [s.start, (s.start + s.stop) // 2, s.stop - 1]) for g, s in _sample(sizes)]
    return _error(
        torch.cat([got[r] for _, r in rows]),
        torch.cat([x(r).double() @ w(g).double().T for g, r in rows]),
    )


@dataclass
class Problem:
    gmg: Any
    rows: int
    k: int
    n: int
    groups: int

    def __post_init__(self) -> None:
        torch.manual_seed(0)
        self.shares = (0.4 * torch.randn(self.groups, device="cpu").double()).exp()
        self.sizes = _sizes(self.rows, self.shares)
        self.offs = _offsets(self.sizes)
        self.x = torch.randn(self.rows, self.k, dtype=torch.bfloat16)
        self.gradient = torch.randn(self.rows, self.n, dtype=torch.bfloat16)
        self.w = _weight(self.gmg, "bf16", self.groups, self.n, self.k)[0]

    def _plain(self, x: Tensor, w: Tensor, sizes: list[int]) -> Work:
        args = x, w.mT, _offsets(sizes)
        return Work(
            partial(self.gmg.grouped_mm, *args),
            partial(torch._grouped_mm, *args) if x.dtype == torch.bfloat16 else None,
            partial(_row_error, sizes, x.__getitem__, w.__getitem__),
        )

    def forward(self, dtype: torch.dtype) -> Work:
        return self._plain(self.x.to(dtype), self.w.to(dtype), self.sizes)

    def one_large_group(self) -> Work:
        shares = self.shares.clone()
        shares[0] = shares[1:].sum()
        return self._plain(self.x, self.w, _sizes(self.rows, shares))

    def empty_groups(self) -> Work:
        shares = self.shares.clone()
        shares[1::2] = 0
        return self._plain(self.x, self.w, _sizes(self.rows, shares))

    def input_gradient(self) -> Work:
        return self._plain(self.gradient, self.w.mT, self.sizes)

    def weight_gradient(self) -> Work:
        args, some = (self.gradient.T, self.x, self.offs), [0, self.n // 2, self.n - 1]

        def error(got: Tensor) -> float:
            sample = _sample(self.sizes)
            want = [self.gradient[s][:, some].double().T @ self.x[s].double() for _, s in sample]
            return _error(torch.cat([got[g, some] for g, _ in sample]), torch.cat(want))

        return Work(partial(self.gmg.grouped_mm, *args), partial(torch._grouped_mm, *args), error)

    @cached_property
    def _fp8_weight(self) -> tuple[Tensor, Tensor]:
        return self.gmg.quantize_fp8(self.w)

    def fp8_rows(self, fast: bool) -> Work:
        (x, x_scale), (w, w_scale) = self.gmg.quantize_fp8(self.x), self._fp8_weight
        args = x, w.mT, x_scale, w_scale, self.offs
        options: Any = {"out_dtype": torch.bfloat16, "use_fast_accum": fast}
        return Work(
            partial(self.gmg.scaled_grouped_mm, *args, **options),
            partial(torch._scaled_grouped_mm, *args, **options),
            partial(
                _row_error,
                self.sizes,
                lambda r: _fp8_rows(x, r) * x_scale[r, None],
                lambda g: w[g].float() * w_scale[g, :, None],
            ),
        )

    def fp8_blocks(self) -> Work:
        (x, x_scale), w = self.gmg.quantize_fp8(self.x, 128), self._fp8_weight[0]
        w_scale = (torch.rand(self.groups, self.n // 128, self.k // 128) + 0.5) * 1e-4
        return Work(
            partial(self.gmg.scaled_grouped_mm, x, w.mT, x_scale, w_scale.mT, self.offs),
            None,
            partial(
                _row_error,
                self.sizes,
                lambda r: _fp8_rows(x, r) * x_scale[r].repeat_interleave(128, 1),
                lambda g: w[g].float() * torch.kron(w_scale[g], torch.ones(128, 128)),
            ),
        )

    def quantised_weight(self, format: str) -> Work:
        from grouped_moe_gemm._operand import Operand

        weight = _weight(self.gmg, format, self.groups, self.n, self.k)[0]
        args = self.x, weight, torch.tensor(self.sizes, dtype=torch.int32)
        return Work(
            partial(self.gmg.moe_group_gemm, *args, quantize_activations=False),
            None,
            partial(
                _row_error, self.sizes, self.x.__getitem__, Operand(*weight.raw_arguments).expert
            ),
        )


def _fp8_rows(data: Tensor, rows: list[int]) -> Tensor:
    return torch.stack([data[row].float() for row in rows])


CASES: dict[str, tuple[str, Callable[[Problem], Work]]] = {
    "bf16": ("BF16", lambda p: p.forward(torch.bfloat16)),
    "fp16": ("FP16", lambda p: p.forward(torch.float16)),
    "dgrad": ("Input gradient", Problem.input_gradient),
    "wgrad": ("Weight gradient", Problem.weight_gradient),
    "fp8-fast": ("FP8 row-wise, fast accumulation", lambda p: p.fp8_rows(True)),
    "fp8": ("FP8 row-wise", lambda p: p.fp8_rows(False)),
    "fp8-block": ("FP8 block", Problem.fp8_blocks),
    "skewed": ("BF16, half of the rows in one group", Problem.one_large_group),
    "sparse": ("BF16, half of the groups empty", Problem.empty_groups),
    "w-fp8": ("`moe_group_gemm`, FP8 weights", lambda p: p.quantised_weight("fp8")),
    "w-nvfp4": ("`moe_group_gemm`, NVFP4 weights", lambda p: p.quantised_weight("nvfp4")),
    "w-mxfp4": ("`moe_group_gemm`, MXFP4 weights", lambda p: p.quantised_weight("mxfp4")),
}


def _shape(name: str, dry_run: bool) -> tuple[int, int, int, int]:
    rows, k, n, groups = SHAPES[name]
    return (rows // 128, 256, 128, groups // 4) if dry_run else (rows, k, n, groups)


def _verdict(error: float, limit: float) -> str:
    return "" if error <= limit else f" WRONG: error {error:.1e}"


def time_products(gmg: Any, args: argparse.Namespace, timing: Any) -> list[str]:
    cells: dict[str, list[str]] = {case: [] for case in args.cases}
    for shape in args.shapes:
        problem = Problem(gmg, *_shape(shape, args.dry_run))
        for case in args.cases:
            work = CASES[case][1](problem)
            verdict = _verdict(work.error(work.ours()), TOLERANCE)
            cell = f"{timing.cold_us(work.ours):,.0f}"
            if work.torchs and not args.ours_only:
                cell += f" ({timing.cold_us(work.torchs):,.0f})"
            cells[case].append(cell + verdict)
            del work
            # Each timed graph leaves its results' memory behind, in a pool of its own.
            if torch.cuda.is_available() and torch.cuda.memory_reserved() > 32 << 30:
                torch.cuda.empty_cache()
    _table("Grouped GEMM (torch's)", args.shapes)
    for case in args.cases:
        _row(CASES[case][0], cells[case])
    return [cell for row in cells.values() for cell in row]


def time_quantize(gmg: Any, args: argparse.Namespace, timing: Any) -> list[str]:
    """The floor is the time to read as many bytes as the call reads and writes."""
    shapes, printed = [_shape(name, args.dry_run)[:2] for name in args.shapes], []
    inputs = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    floors = [timing.floor_us(0, 3 * x.numel()) for x in inputs]
    _table("`quantize_fp8` of BF16 (floor)", [f"{rows} x {k}" for rows, k in shapes])
    for name, block in (("Row-wise", None), ("Blocks of 128", 128)):
        cells = []
        for x, floor in zip(inputs, floors, strict=True):
            data, scales = out = gmg.quantize_fp8(x, block)
            values = data[-8:].float().view(*scales[-8:].shape, -1) * scales[-8:, ..., None]
            verdict = _verdict(_error(values.flatten(1), x[-8:].double()), 0.04)
            us = timing.cold_us(partial(gmg.quantize_fp8, x, block, out=out))
            cells.append(f"{us:,.0f} ({floor:,.0f}){verdict}")
        _row(name, cells)
        printed += cells
    return printed


def main() -> int:
    parts = {"gemm": time_products, "quantize": time_quantize}
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, default="installed")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--ours-only", action="store_true", help="do not time torch's operators")
    parser.add_argument(
        "--dry-run", action="store_true", help="check small shapes on the CPU, and time nothing"
    )
    args = parser.parse_args()
    if not args.dry_run and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU, and torch finds none")
    gmg = load_backend(parser, args)
    timer: Any = SimpleNamespace(cold_us=lambda call: 0, floor_us=lambda flops, size: 0)
    if not args.dry_run:
        import timing

        timer = timing
        torch.set_default_device("cuda")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in us")
    cells = [cell for part in args.parts for cell in parts[part](gmg, args, timer)]
    return int(any("WRONG" in cell for cell in cells))


if __name__ == "__main__":
    sys.exit(main())
