"""Runs the cases in worker processes, and prints their failures and a summary."""

import argparse
import gc
import importlib
import shlex
import sys
import textwrap
import time
from collections import defaultdict
from functools import partial

import torch

from .memory import GuardedMemory
from .pool import Outcome, Runner, outcomes

PROGRESS_SECONDS, MOST_SHOWN = 5, 100


def start_worker(device: str, seed: int) -> Runner:
    from .cases import run_case

    memory = GuardedMemory(device)

    def run(number: int) -> tuple[str | None, bool]:
        failure = run_case(memory, seed, number)
        try:
            if failure and device != "cpu":
                torch.cuda.synchronize(device)
        except RuntimeError:  # a fault on the GPU lasts as long as the process
            return failure, False
        return failure, True

    return run


def repeating_command(args: argparse.Namespace, number: int) -> str:
    artifact = ["--artifact", str(args.artifact)] if args.artifact else []
    options = ["--device", args.device, "--seed", str(args.seed), "--only", str(number)]
    return shlex.join(["python", sys.argv[0], "--backend", args.backend, *artifact, *options])


def print_summary(by_kind: dict[str, list[Outcome]]) -> None:
    print(f"\n{'kind':<26}{'cases':>7}{'failed':>8}{'ms each':>9}  first failures")
    for kind, done in sorted(by_kind.items()):
        failed = sorted(outcome.number for outcome in done if outcome.failure)
        mean = 1000 * sum(outcome.seconds for outcome in done) / len(done)
        print(f"{kind:<26}{len(done):>7}{len(failed):>8}{mean:>9.0f} ", *failed[:5])


def run_cases(args: argparse.Namespace) -> int:
    """Returns the exit status. A back end must be loaded, and CUDA untouched."""
    importlib.import_module("torch.fx.experimental.symbolic_shapes")  # autograd's first call does
    from .cases import kind_of

    gc.freeze()
    numbers, start = args.only or range(args.cases), partial(start_worker, args.device, args.seed)
    by_kind: dict[str, list[Outcome]] = defaultdict(list)
    began = shown = time.monotonic()
    done, failed, stopped = 0, 0, False
    try:
        for outcome in outcomes(start, numbers, args.jobs, args.seconds, args.patience):
            kind = kind_of(args.seed, outcome.number).__name__
            by_kind[kind].append(outcome)
            done, failed = done + 1, failed + bool(outcome.failure)
            if outcome.failure and failed <= MOST_SHOWN:
                text = f"{outcome.failure}\n{repeating_command(args, outcome.number)}"
                print(f"FAILED {outcome.number}, {kind}\n{textwrap.indent(text, '  ')}", flush=True)
            if time.monotonic() - shown > PROGRESS_SECONDS:
                shown = time.monotonic()
                print(f"{shown - began:.0f} s: {done} cases, {failed} failed", flush=True)
    except (KeyboardInterrupt, RuntimeError) as error:
        stopped = True
        print(f"stopped: {error!r}")
    print_summary(by_kind)
    print(
        f"{done} of {len(numbers)} cases ran on {args.device} with seed {args.seed} "
        f"in {time.monotonic() - began:.0f} s; {failed} failed"
    )
    return int(failed > 0 or stopped or done == 0)
