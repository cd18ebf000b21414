"""Forked workers that run numbered cases. One that dies or hangs is reported and replaced."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

START_SECONDS = 120


class Outcome(NamedTuple):
    number: int
    failure: str | None
    seconds: float


# From a case's number to (its failure or None, whether the process can go on).
Runner = Callable[[int], tuple[str | None, bool]]


def _serve(start: Callable[[], Runner], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()
    run, usable = start(), True
    pipe.send((None, True))
    while usable:
        failure, usable = run(pipe.recv())
        pipe.send((failure, usable))
    os._exit(0)


class _Worker:
    def __init__(self, start: Callable[[], Runner]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(start, theirs, self.pipe), daemon=True)
        self.process.start()
        theirs.close()
        self.number: int | None = None
        self.since = time.monotonic()

    def answer(self, ready: bool, patience: float) -> tuple[str | None, bool] | None:
        """None while it is still at work."""
        if not ready:
            limit = START_SECONDS if self.number is None else patience
            late = time.monotonic() - self.since > limit
            return (f"the worker hung: no answer in {limit:g} s", False) if late else None
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            return f"the worker died, with exit code {self.process.exitcode}", False


def outcomes(
    start: Callable[[], Runner], numbers: Iterable[int], jobs: int, seconds: float, patience: float
) -> Iterator[Outcome]:
    """`start` runs once in each worker. No case begins after `seconds`, or outlasts `patience`."""
    left, deadline = list(numbers)[::-1], time.monotonic() + seconds
    workers = [_Worker(start) for _ in range(min(jobs, len(left)))]
    try:
        while workers:
            ready = wait([worker.pipe for worker in workers], 0.2)
            for worker in list(workers):
                if (answer := worker.answer(worker.pipe in ready, patience)) is None:
                    continue
                (failure, usable), now = answer, time.monotonic()
                if worker.number is not None:
                    yield Outcome(worker.number, failure, now - worker.since)
                elif failure:
                    raise RuntimeError(f"before its first case, {failure}")
                more = left and now < deadline
                if more and usable:
                    worker.number, worker.since = left.pop(), now
                    worker.pipe.send(worker.number)
                    continue
                worker.process.kill()
                workers.remove(worker)
                if more:
                    workers.append(_Worker(start))
    finally:
        for worker in workers:
            worker.process.kill()
