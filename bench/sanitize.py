"""Runs compute-sanitizer's tools over every kernel, with PyTorch's caching allocator off."""

import argparse
import math
import shlex
import sys
import tempfile
from pathlib import Path

from _checkout import add_backend_options, load_backend, loader

from tools.sanitize.driver import OPTIONS, Tool, launcher_of, print_table, run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, default="source")
    parser.add_argument("--tools", nargs="+", choices=list(OPTIONS), default=list(OPTIONS))
    parser.add_argument("--jobs", type=int, default=4, help="processes at a time")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this")
    parser.add_argument("--patience", type=float, default=45, help="seconds until a case has hung")
    parser.add_argument("--match", default="", help="only kernels whose names hold this")
    parser.add_argument("--extra", default="", help="more options for compute-sanitizer")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for each group's first report")
    parser.add_argument("--dry-run", action="store_true", help="on the CPU, with no sanitizer")
    parser.add_argument("--claims", type=Path, help=argparse.SUPPRESS)  # makes this a worker
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be positive")
    if args.claims:
        load_backend(parser, args)
        from tools.sanitize.aimed_worker import work

        work("cpu" if args.dry_run else "cuda", args.claims, args.match)
        return 0

    launchers: dict[str, list[str]] = {"dry run": []}
    if not args.dry_run:
        launchers = {tool: launcher_of(parser, args, tool) for tool in args.tools}
        print(*map(shlex.join, launchers.values()), sep="\n", flush=True)
    if args.backend == "source":
        loader.build()
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        tools = [Tool(n, c, Path(tempfile.mkdtemp(dir=folder))) for n, c in launchers.items()]
        run(tools, __file__, args)
    print_table(tools, args.out)
    return int(not all(tool.complete and not tool.groups for tool in tools))


if __name__ == "__main__":
    sys.exit(main())
