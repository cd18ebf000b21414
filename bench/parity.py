"""Checks that each wrapper gives its raw op's bits, and costs at most max(0.75 us, 5%) more.

Both run in an eager loop that CUDA events time. They take turns over many rounds, and the extra
cost is the median of the rounds' differences, so that a drift of the host's speed cancels. With
--single-shot, the wrapper is timed once and then the raw op, as a user's own check would do.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from _checkout import add_backend_options, load_backend
from parity_cases import Pair, bytes_of, pairs

ROUNDS = 41


def allowance_us(raw_us: float) -> float:
    return max(0.75, 0.05 * raw_us)


def loop_us(call: Callable[[], object], iters: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(iters):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / iters


def in_turns(pair: Pair, warmup: int, iters: int) -> tuple[list[float], list[float]]:
    for _ in range(warmup):
        pair.raw()
        pair.wrapper()
    torch.cuda.synchronize()
    raw: list[float] = []
    wrapper: list[float] = []
    turns = [(raw, pair.raw), (wrapper, pair.wrapper)]
    for _ in range(ROUNDS):
        for samples, call in turns:
            samples.append(loop_us(call, iters))
        turns.reverse()
    return raw, wrapper


def single_shot(pair: Pair, warmup: int, iters: int) -> tuple[list[float], list[float]]:
    def once(call: Callable[[], object]) -> list[float]:
        for _ in range(warmup):
            call()
        torch.cuda.synchronize()
        return [loop_us(call, iters)]

    wrapper = once(pair.wrapper)
    return once(pair.raw), wrapper


def judge(pair: Pair, raw: list[float], wrapper: list[float]) -> dict[str, Any]:
    raw_us = statistics.median(raw)
    extra_us = statistics.median(w - r for w, r in zip(wrapper, raw, strict=True))
    equal = bytes_of(pair.raw_out) == bytes_of(pair.wrapper_out)
    return {
        "name": pair.name,
        "raw_us": raw_us,
        "wrapper_us": statistics.median(wrapper),
        "extra_us": extra_us,
        "allowance_us": allowance_us(raw_us),
        "bits_equal": equal,
        "passed": equal and extra_us <= allowance_us(raw_us),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser)
    parser.add_argument("--single-shot", action="store_true", help="time each loop only once")
    parser.add_argument("--warmup", type=int, metavar="N", help="calls before timing")
    parser.add_argument("--iters", type=int, default=100, metavar="N", help="calls in each round")
    parser.add_argument("--json-out", type=Path, metavar="FILE")
    args = parser.parse_args()
    timed, warmup = (single_shot, 20) if args.single_shot else (in_turns, 50)
    warmup = warmup if args.warmup is None else args.warmup
    if warmup < 0 or args.iters < 1:
        parser.error("--warmup must be at least 0, and --iters at least 1")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU, and torch finds none")
    gmg, gpu = load_backend(parser, args), torch.cuda.get_device_name()

    print(f"{gpu}, torch {torch.__version__}, {args.backend} back end")
    print(f"{'in us':46}{'raw':>9}{'wrapper':>9}{'extra':>8}{'allowed':>9}  bits")
    rows = []
    for pair in pairs(gmg, "cuda"):
        rows.append(row := judge(pair, *timed(pair, warmup, args.iters)))
        print(
            f"{row['name']:46}{row['raw_us']:9.2f}{row['wrapper_us']:9.2f}{row['extra_us']:8.2f}"
            f"{row['allowance_us']:9.2f}  {'equal' if row['bits_equal'] else 'DIFFER'}"
            f"  {'ok' if row['passed'] else 'FAILED'}"
        )
    passed = all(row["passed"] for row in rows)
    if args.json_out:
        report = {"gpu": gpu, "backend": args.backend, "passed": passed, "rows": rows}
        args.json_out.parent.mkdir(parents=True, exist_ok=True)
        args.json_out.write_text(json.dumps(report, indent=2) + "\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
