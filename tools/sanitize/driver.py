"""Shares worker processes out among compute-sanitizer's tools, and sums up their reports."""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .reports import MARK, Group, ReportReader, kernel_and_kind

OURS, BARRIERS = ("--kernel-name", "kns=gmg"), ("--num-cuda-barriers", "128")
COMMON = [("--print-limit", "0"), ("--show-backtrace", "device"), ("--report-api-errors", "no")]
# initcheck has no filter: it must see PyTorch's kernels write what ours then read.
OPTIONS = {
    "racecheck": [OURS, BARRIERS],
    "memcheck": [OURS, ("--padding", "1024")],
    "initcheck": [("--check-api-memory-access", "no")],
    "synccheck": [OURS, BARRIERS],
}
COSTS = {"racecheck": 2}  # guesses, by which the processes are shared out
CASES_WORTH_A_START, START_SECONDS, PROGRESS_SECONDS = 25, 120, 10


@dataclass
class Tool:
    name: str
    launcher: list[str]
    claims: Path
    plan: list[tuple[str, bool]] | None = None  # each case's target, and whether it is registered
    began: int = 0
    ended: set[int] = field(default_factory=set)
    groups: dict[tuple[str, str], Group] = field(default_factory=dict)
    processes: int = 0
    closed: bool = False  # a process ran no case, so neither would another

    def need(self) -> float:
        """How much one more process would help; 0 if it would not."""
        left = 1000 if self.plan is None else len(self.plan) - self.began
        if self.closed or left <= CASES_WORTH_A_START * self.processes:
            return 0
        return left * COSTS.get(self.name, 1) / (self.processes + 0.01)

    def add(self, key: tuple[str, str], text: str, number: int | None) -> None:
        group = self.groups.setdefault(key, Group(text))
        group.count += 1
        if self.plan and number is not None:
            group.targets[self.plan[number][0]] = None

    @property
    def complete(self) -> bool:
        return bool(self.plan) and len(self.ended) == len(self.plan or ())


class Process:
    """One worker under one tool."""

    def __init__(self, tool: Tool, command: list[str], lock: threading.Lock) -> None:
        self.tool, self.lock = tool, lock
        self.child = subprocess.Popen(
            [*tool.launcher, *command, "--claims", str(tool.claims)],
            env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            text=True, errors="replace", start_new_session=True,
        )  # fmt: skip
        self.number: int | None = None
        self.started, self.in_case, self.since = False, False, time.monotonic()
        self.tail: deque[str] = deque(maxlen=20)

    def _on_event(self, text: str) -> None:
        event, self.since = json.JSONDecoder().raw_decode(text)[0], time.monotonic()
        if "plan" in event:
            self.tool.plan, self.started = event["plan"], True
        elif "began" in event:
            self.number, self.in_case = event["began"], True
            self.tool.began += 1
        else:
            self.in_case = False
            self.tool.ended.add(event["ended"])
            if event["failure"]:
                self._add("failed case", event["failure"])

    def _add(self, kind: str, text: str) -> None:
        known = self.tool.plan and self.number is not None
        target = self.tool.plan[self.number][0] if known else "no kernel"  # type: ignore[index]
        self.tool.add((target, kind), text, None)

    def _on_report(self, lines: list[str] | None) -> None:
        if lines:
            self.tool.add(kernel_and_kind(lines), "\n".join(lines), self.number)

    def _read(self) -> None:
        reader = ReportReader()
        for line in self.child.stdout or ():
            self.tail.append(line)
            output, mark, event = line.partition(MARK)
            with self.lock:
                self._on_report(reader.feed(output))
                if mark:
                    self._on_event(event)
        with self.lock:
            self._on_report(reader.finish())

    def watch(self, patience: float, stop: threading.Event) -> None:
        reading, hung = threading.Thread(target=self._read, daemon=True), False
        reading.start()
        while reading.is_alive() and not hung and not stop.is_set():
            reading.join(0.2)
            hung = time.monotonic() - self.since > (patience if self.started else START_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()
        reading.join(2)
        with self.lock:
            if not stop.is_set() and (self.in_case or not self.started):
                self._add("hung" if hung else "process died", "".join(self.tail))
            self.tool.closed |= self.number is None


def launcher_of(parser: argparse.ArgumentParser, args: argparse.Namespace, tool: str) -> list[str]:
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    if not (program := shutil.which("compute-sanitizer", path=path)):
        parser.error("compute-sanitizer is neither on the PATH nor in /usr/local/cuda/bin")
    known = subprocess.run([program, "--help"], capture_output=True, text=True)
    pairs = [pair for pair in COMMON + OPTIONS[tool] if pair[0] in known.stdout + known.stderr]
    extra = shlex.split(args.extra)
    options = [word for pair in pairs if pair[0] not in extra for word in pair]
    return [program, "--tool", tool, *options, *extra]


def run(tools: list[Tool], script: str, args: argparse.Namespace) -> None:
    command = [sys.executable, script, "--backend", args.backend, "--match", args.match]
    command += ["--artifact", str(args.artifact)] if args.artifact else []
    command += ["--dry-run"] if args.dry_run else []
    lock, stop, began = threading.Lock(), threading.Event(), time.monotonic()

    def job() -> None:
        while not stop.is_set():
            with lock:
                tool = max(tools, key=Tool.need)
                if tool.need() == 0:
                    return
                tool.processes += 1
            Process(tool, command, lock).watch(args.patience, stop)
            with lock:
                tool.processes -= 1

    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = [pool.submit(job) for _ in range(args.jobs)]
        try:
            while (left := began + args.seconds - time.monotonic()) > 0:
                if not wait(jobs, min(left, PROGRESS_SECONDS)).not_done:
                    break
                counts = ", ".join(f"{tool.name} {len(tool.ended)}" for tool in tools)
                print(f"{time.monotonic() - began:.0f} s: cases done: {counts}", flush=True)
        finally:
            stop.set()
    for finished in jobs:
        finished.result()


def some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def print_table(tools: list[Tool], out: Path | None) -> None:
    print(f"\n{'tool':<11}{'registered kernels':>19}{'cases':>12}{'reports':>9}")
    for tool in tools:
        plan = tool.plan or []
        ran, kernels = {plan[n][0] for n in tool.ended}, {name for name, kept in plan if kept}
        counts = f"{len(kernels & ran)} of {len(kernels)}", f"{len(tool.ended)} of {len(plan)}"
        reports = sum(group.count for group in tool.groups.values())
        print(f"{tool.name:<11}{counts[0]:>19}{counts[1]:>12}{reports:>9}")
        if missed := sorted({name for name, _ in plan} - ran):
            print(f"  not run: {some(missed)}")
        for index, ((kernel, kind), group) in enumerate(tool.groups.items()):
            targets = list(group.targets)
            print(f"  {group.count} x {kernel}: {kind}" + f"; near {some(targets)}" * bool(targets))
            if out:
                name = re.sub(r"\W+", "_", f"{tool.name} {index} {kernel}")[:100]
                text = f"{group.first}\n\n{group.count} in all, near: {', '.join(targets)}\n"
                (out / f"{name}.txt").write_text(text)
            else:
                print(*(f"      {line[:200]}" for line in group.first.splitlines()[-6:]), sep="\n")
