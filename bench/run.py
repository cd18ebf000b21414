"""Checks and times grouped_moe_gemm beside its peers, and writes tables, JSON and plots.

The exit status is 1 if grouped_moe_gemm fails on a row, or if a sweep has a cliff.
docs/reference/benchmarks.md has examples.
"""

import argparse
import sys
import time
from importlib.util import find_spec

from benchmarks import options, tables
from benchmarks.plan import Row
from benchmarks.results import METHOD, OURS, Results, key_of, times_of
from benchmarks.supervisor import OutOfTime, Supervisor, WorkerLost


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def measure(args: argparse.Namespace, rows: list[Row]) -> tuple[Results, bool]:
    """The results, saved after every row, and whether the run ended as it was asked to."""
    results, supervisor, begin = Results(), Supervisor(args), time.monotonic()
    try:
        run = {"date": time.strftime("%Y-%m-%d"), "peers": args.peers, "method": METHOD}
        results.runs.append(supervisor.start() | run)
        args.out.mkdir(parents=True, exist_ok=True)
        _say(f"{results.runs[0]['device']}; peers: {', '.join(args.peers) or 'none'}; times in µs")
        for count, row in enumerate(rows, 1):
            results.rows.append(supervisor.measure(row))
            results.save(args.out / "results.json")
            place = f"[{count}/{len(rows)}, {time.monotonic() - begin:.0f} s]"
            _say(f"{place} {row!s:36} {tables.progress(results.rows[-1])}")
    except OutOfTime:
        _say(f"Out of time after {len(results.rows)} of {len(rows)} rows.")
    except (WorkerLost, KeyboardInterrupt) as reason:
        _say(f"Stopped after {len(results.rows)} of {len(rows)} rows. {reason}")
        return results, False
    finally:
        supervisor.stop()
    return results, True


def report(args: argparse.Namespace, results: Results) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    text = tables.markdown(results)
    (args.out / "results.md").write_text(text, encoding="utf-8")
    if args.plots != "none" and find_spec("matplotlib"):
        from benchmarks import plots

        plots.draw(results, args.out, args.plots)
    elif args.plots != "none":
        _say('No plots without matplotlib: pip install ".[bench]", then draw them with --from.')
    print(text, flush=True)
    _say(f"The results are in {args.out}.")


def main(argv: list[str] | None = None) -> int:
    parser = options.make_parser(__doc__)
    args = options.parse(parser, argv)
    try:
        results, earlier = Results.load(args.saved or []), Results.load(args.skip)
    except ValueError as error:
        parser.error(str(error))
    if args.saved:
        results.rows, finished = [r for r in results.rows if options.wanted(args, key_of(r))], True
        if not results.rows:
            parser.error("no saved row fits these options")
        for outcomes in (record["contenders"] for record in results.rows):
            for name in outcomes.keys() - {OURS, *args.peers}:
                del outcomes[name]
    else:
        if not (rows := options.chosen_rows(args)):
            parser.error("no row fits these options; --help lists each op's formats")
        done = {key_of(record) for record in earlier.rows if OURS in times_of(record)}
        rows = [row for row in rows if row.key not in done]
        if args.list or not rows:
            print("\n".join(map(str, rows)) or "Every row has been measured.")
            return 0
        if (args.out / "results.json").exists():
            parser.error(f"--out: {args.out} already holds results; name another folder")
        results, finished = measure(args, rows)
    if results.rows:
        report(args, results)
    return 0 if finished and results.rows and results.passed() else 1


if __name__ == "__main__":
    sys.exit(main())
