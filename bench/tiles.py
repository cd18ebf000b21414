"""Times the NVFP4 tile GEMM beside its floor, and prints a Markdown table.

Tiles are sorted by expert, and use as many experts as they can.
"""

import argparse
import sys
from typing import Any

import torch
from _checkout import add_backend_options, load_backend

SHAPES = ((1024, 2048), (2048, 512))


def cell(gmg: Any, tiles: int, tile_rows: int, n: int, k: int, experts: int) -> str:
    import timing

    rows, used = tiles * tile_rows, min(tiles, experts)
    x, x_scale, _ = gmg.quantize_nvfp4(torch.randn(rows, k, dtype=torch.bfloat16))
    w, w_scale, alpha = gmg.quantize_nvfp4(torch.randn(used, n, k, dtype=torch.bfloat16))
    ids = (torch.arange(tiles) * used // tiles).int()
    out = torch.empty(rows, n, dtype=torch.bfloat16)
    time = timing.cold_us(
        lambda: gmg.grouped_nvfp4_gemm_bf16(
            x, w, x_scale, w_scale, alpha, ids, tile_rows=tile_rows, out=out
        )
    )
    floor = timing.floor_us(2 * rows * n * k, (rows + used * n) * k * 9 // 16 + out.nbytes)
    return f"{time:,.1f} ({floor:,.1f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, default="installed")
    parser.add_argument(
        "--tiles", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64, 256, 1024, 4096]
    )
    parser.add_argument("--experts", type=int, default=256)
    args = parser.parse_args()
    if min(*args.tiles, args.experts) < 1:
        parser.error("--tiles and --experts must be at least 1")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU, and torch finds none")
    gmg = load_backend(parser, args)
    torch.set_default_device("cuda")
    columns = [(tile_rows, n, k) for tile_rows in (64, 16) for n, k in SHAPES]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; us (floor)\n")
    print("| Tiles |", " | ".join(f"{r} rows, N {n}, K {k}" for r, n, k in columns), "|")
    print("|--:" * (len(columns) + 1) + "|")
    for tiles in args.tiles:
        cells = (cell(gmg, tiles, *column, args.experts) for column in columns)
        print(f"| {tiles:,} |", " | ".join(cells), "|", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
