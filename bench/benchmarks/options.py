"""The command line, and the rows that it asks for."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

from _checkout import add_backend_options

from . import plan
from .peers import ON_REQUEST, PEERS, default_peers, provider
from .plan import OPS, PRESETS, Key, Row
from .shapes import MATRICES, MODELS, Matrix, Model


def _positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"must be above 0; got {text}")
        return value

    return number


def _sizes(text: str, form: str) -> tuple[str, list[int]]:
    parts = text.split(",")
    if len(parts) != len(form.split(",")) or not all(p.isdecimal() and int(p) for p in parts):
        raise argparse.ArgumentTypeError(f"must be {form}, each above 0; got {text}")
    return "x".join(parts), [int(part) for part in parts]


def _model(text: str) -> Model:
    name, (hidden, intermediate, experts, top_k) = _sizes(text, "H,I,E,K")
    if top_k > experts:
        raise argparse.ArgumentTypeError(f"K must be at most E; got {text}")
    return Model(name, hidden, intermediate, experts, top_k)


def _matrix(text: str) -> Matrix:
    if text in MATRICES:
        return MATRICES[text]
    name, sizes = _sizes(text, "a known name or K,N,GROUPS")
    return Matrix(name, *sizes)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    ops = "\n".join(f"  {name:11}{op.title}: {' '.join(op.formats)}" for name, op in OPS.items())
    parser = argparse.ArgumentParser(
        description=description,
        epilog=f"ops and their formats:\n{ops}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument_group("rows (with --preset or --from, these narrow it)").add_argument
    formats = list(dict.fromkeys(format for op in OPS.values() for format in op.formats))
    add("--ops", nargs="+", choices=[*OPS, "all"], metavar="OP", help="default: layer")
    add("--model", nargs="+", choices=MODELS, default=[], metavar="NAME", help=", ".join(MODELS))
    add(
        "--shape", nargs="+", type=_model, default=[], metavar="H,I,E,K", help="a layer of your own"
    )
    add("--matrix", nargs="+", type=_matrix, default=[], metavar="K,N,GROUPS",
        help="for the GEMMs; or a name such as qwen3-30b-up")  # fmt: skip
    add("--formats", nargs="+", choices=formats, default=[], metavar="FORMAT", help="see below")
    add("--tokens", "--rows", "--tiles", nargs="+", type=_positive(int), default=[], metavar="N")

    add = parser.add_argument
    source = parser.add_mutually_exclusive_group().add_argument
    source("--preset", nargs="+", choices=PRESETS, help="a fixed list of rows")
    source("--from", dest="saved", nargs="+", type=Path, metavar="JSON",
           help="measure nothing: merge these results, and draw them again")  # fmt: skip
    add("--skip", nargs="+", type=Path, default=[], metavar="JSON",
        help="leave out the rows on which these results have a time of ours")  # fmt: skip
    add("--list", action="store_true", help="print the rows, and measure nothing")
    add("--peers", nargs="*", choices=PEERS,
        help=f"default: those installed, but for {' and '.join(ON_REQUEST)}")  # fmt: skip
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--seconds", type=_positive(float), default=float("inf"), help="stop measuring after this")
    add("--patience", type=_positive(float), default=900, metavar="SECONDS",
        help="the longest that one contender may take on a row (default: 900)")  # fmt: skip
    add("--out", type=Path, default=Path("build/bench", time.strftime("%Y%m%d-%H%M%S")),
        metavar="DIR", help="default: a new folder under build/bench")  # fmt: skip
    add("--plots", choices=["png", "svg", "none"], default="png")
    add_backend_options(parser, default="installed")
    return parser


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    args = parser.parse_args(argv)
    args.shapes = [*(MODELS[name] for name in args.model), *args.shape, *args.matrix]
    if args.ops and "all" in args.ops:
        args.ops = list(OPS)
    if args.artifact and args.backend != "installed":
        parser.error("--artifact goes with --backend installed")
    if args.peers is None:
        args.peers = list(PEERS) if args.saved else default_peers(args.device)
    args.peers = list(dict.fromkeys(args.peers))
    if not args.saved and (missing := [peer for peer in args.peers if not provider(peer)]):
        parser.error(f"--peers: not installed: {', '.join(missing)}")
    return args


def wanted(args: argparse.Namespace, key: Key) -> bool:
    """Whether the options keep this row of a preset or of saved results."""
    shapes = [part.name for s in args.shapes for part in (s, *getattr(s, "matrices", ()))]
    filters = args.ops, shapes, args.formats, args.tokens
    return all(not kept or value in kept for value, kept in zip(key, filters, strict=True))


def chosen_rows(args: argparse.Namespace) -> list[Row]:
    if args.preset:
        rows = [row for name in args.preset for row in PRESETS[name] if wanted(args, row.key)]
    else:
        ops = args.ops or ["gemm" if args.matrix else "layer"]
        rows = [row for op in ops for row in plan.rows(op, args.shapes, args.formats, args.tokens)]
    for note in dict.fromkeys(f"{'/'.join(r.key[:3])}: {r.obstacle}" for r in rows if r.obstacle):
        print(f"Left out {note}", file=sys.stderr)
    return [row for row in dict.fromkeys(rows) if not row.obstacle]
