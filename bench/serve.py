"""Times vLLM with the installed package's plug-in off and on, and prints a Markdown table.

The exit status is 1 if an engine fails, if the plug-in takes nothing, or if the logprobs disagree.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from serving import seeded

Record = dict[str, Any]
ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "INFO",  # the weights' memory and the plug-in's share are read there
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that a whole batch arrives before its first step
    "VLLM_NO_USAGE_STATS": "1",
}


class EngineFailed(Exception):
    pass


def run_engine(plugin: bool, options: list[str], args: argparse.Namespace) -> Record:
    paths = str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")
    variables = {"GMG_SERVE": str(int(plugin)), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with tempfile.TemporaryDirectory() as folder:
        result, log_file = Path(folder, "result.json"), Path(folder, "log")
        work = result, str(args.prefill), ",".join(map(str, args.batches))
        with log_file.open("w") as file:
            done = subprocess.run(
                [sys.executable, "-u", "-m", "serving.engine", *work, *options, *args.options],
                env=os.environ | ENVIRONMENT | variables,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        log = log_file.read_text(errors="replace")
        if not result.exists():
            state = "on" if plugin else "off"
            raise EngineFailed(
                f"{log}\nWith the plug-in {state}, vLLM ended with {done.returncode}"
            )
        return json.loads(result.read_text()) | read_log(log)


def read_log(log: str) -> Record:
    weights = re.search(r"Model loading took ([\d.]+) GiB", log)
    return {
        "weights_gib": float(weights[1]) if weights else torch.nan,
        "log": list(dict.fromkeys(re.findall(r"grouped_moe_gemm takes.*", log))),
    }


def logprob_error(off: Record, on: Record) -> float:
    """The worst phase's median distance, as a fraction of the logprobs' standard deviation.

    It is a median because rounding lets a near tie pick another expert. Any NaN gives NaN.
    """
    want, got = ({k: torch.tensor(v) for k, v in run["logprobs"].items()} for run in (off, on))
    distances = torch.stack([(got[phase] - want[phase]).abs().median() for phase in want])
    return (distances.max() / want["prefill"].std()).item()


def fault(on: Record, tolerance: float) -> str | None:
    if not any(re.search(r" in \S.*?: (router and |top-k and )?experts", s) for s in on["log"]):
        return "the plug-in took nothing" if on["log"] else "vLLM loaded no plug-in of ours"
    if not on["logprob_error"] <= tolerance:
        return f"the logprobs differ by {on['logprob_error']:.3f}, more than {tolerance}"
    return None


def header(batches: list[int]) -> list[list[str]]:
    times = [*(f"Batch {size}, ms" for size in batches), "Prefill, tokens/s"]
    head = ["Model", "Plug-in", *times, "Weights, GiB", "Logprob error"]
    return [head, ["---"] * 2 + ["--:"] * (len(head) - 2)]


def rows(name: str, off: Record, on: Record) -> list[list[str]]:
    def times(run: Record) -> list[str]:
        steps = (f"{ms:.2f}" for ms in run["decode_ms"].values())
        return [*steps, f"{run['prefill_tokens_per_s']:,.0f}"]

    gains = [off["decode_ms"][size] / ms for size, ms in on["decode_ms"].items()]
    gains.append(on["prefill_tokens_per_s"] / off["prefill_tokens_per_s"])
    ours = [f"{cell} ({gain:.2f}x)" for cell, gain in zip(times(on), gains, strict=True)]
    return [
        [name, "off", *times(off), f"{off['weights_gib']:.2f}", ""],
        [name, "on", *ours, f"{on['weights_gib']:.2f}", f"{on['logprob_error']:.3f}"],
    ]


def show(table: list[list[str]]) -> None:
    """At once, so that a run that is cut short keeps what it has measured."""
    print("\n".join(f"| {' | '.join(row)} |" for row in table), flush=True)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, add_either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_either("--model", metavar="PATH_OR_NAME", help="your own model, for the seeded one")
    add_either("--format", nargs="+", choices=list(seeded.FORMATS), help="default: all")
    add("--layers", type=int, help=f"of the seeded model (default: {seeded.LAYERS})")
    add("--shared", type=int, metavar="WIDTH", help="gives that model a gated shared expert")
    add("--batches", nargs="+", type=int, default=[1, 8, 64], help="sizes to decode")
    add("--prefill", type=int, default=8192, metavar="TOKENS", help="the prompt's length")
    add("--tolerance", type=float, default=0.15, help="the largest logprob error that passes")
    add("options", nargs="*", metavar="-- OPTION", help="vLLM's options, as for `vllm serve`")
    args = parser.parse_args(argv)
    if args.model and (args.layers, args.shared) != (None, None):
        parser.error("--layers and --shared are for the seeded model, and do not go with --model")
    if args.shared is not None and (args.shared < 1 or args.shared % 128):
        parser.error("--shared must be a positive multiple of 128, the size of FP8's blocks")
    args.layers = seeded.LAYERS if args.layers is None else args.layers
    args.batches = sorted(set(args.batches))
    if min(args.layers, *args.batches) < 1 or args.prefill < 16:
        parser.error("--layers and --batches must be at least 1, and --prefill at least 16")
    if not find_spec("vllm"):
        parser.error("vLLM is not installed; run this in its environment, after `pip install .`")
    return args


def main(argv: list[str] | None = None) -> int:
    args, notes, faults = parse(argv), [], []
    show(header(args.batches))
    for name in [args.model] if args.model else args.format or seeded.FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            options = [f"--model={name}"]
            if not args.model:
                model = seeded.write_config(Path(folder), name, args.layers, args.shared or 0)
                options = [f"--model={model}", *seeded.OPTIONS]
            try:
                off, on = (run_engine(plugin, options, args) for plugin in (False, True))
            except EngineFailed as error:
                faults.append(f"{name}: {error}")
                continue
        on["logprob_error"] = logprob_error(off, on)
        show(rows(name, off, on))
        notes += [f"{name}: {line}" for line in on["log"]]
        if found := fault(on, args.tolerance):
            faults.append(f"{name}: {found}")
    print("", *notes, sep="\n", flush=True)
    for found in faults:
        print(f"FAILED {found}", file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
