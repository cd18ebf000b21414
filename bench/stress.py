"""Runs seeded random cases of every operation against float64 references, between guard bands."""

import argparse
import math
import sys

import torch
from _checkout import add_backend_options, load_backend

from tools.stress.driver import run_cases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, default="source")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this")
    parser.add_argument("--patience", type=float, default=30, help="seconds until a case has hung")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="run these cases")
    args = parser.parse_args()
    if args.jobs < 1 or args.cases < 1:
        parser.error("--jobs and --cases must be positive")

    # The workers are forked, so all is imported here and nothing may touch CUDA.
    torch.set_num_threads(1)
    load_backend(parser, args)
    return run_cases(args)


if __name__ == "__main__":
    sys.exit(main())
