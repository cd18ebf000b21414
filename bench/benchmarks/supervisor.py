"""Runs rows in a worker process, so that a crash, a hang or a lost GPU costs only one entry."""

import os
import subprocess
import sys
import time
from argparse import Namespace
from collections import defaultdict
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from .plan import Row
from .results import OURS, Record, new_record


class WorkerLost(Exception):
    pass


class OutOfTime(Exception):
    pass


class Supervisor:
    def __init__(self, args: Namespace) -> None:
        self._args, self._deadline = args, time.monotonic() + args.seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = "inputs"
        # Who ended a worker, and how, by op, shape and format. They get no second try there.
        self._barred: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)

    def start(self) -> dict[str, Any]:
        """Returns the worker's description of the device and the software."""
        self._connection, theirs = Pipe()
        path = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
                stdout=sys.__stderr__,  # the peers' chatter stays out of the tables
                pass_fds=[theirs.fileno()],
            )
        return self._ask(self._args, patience=float("inf"))  # it may have to build the checkout

    def stop(self) -> int | None:
        """Returns the worker's exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        self._connection.close()
        return process.wait()

    def _ask(self, request: object, patience: float) -> Any:
        try:
            self._connection.send(request)
            while self._connection.poll(min(patience, self._deadline - time.monotonic(), 1e6)):
                kind, content = self._connection.recv()
                if kind == "done":
                    return content
                if kind == "lost":
                    raise WorkerLost(content)
                self._turn = content
        except (EOFError, ConnectionError):
            raise WorkerLost(f"the process ended with status {self.stop()}") from None
        if time.monotonic() >= self._deadline:
            raise OutOfTime
        raise WorkerLost(f"no answer in {patience:g} s")

    def measure(self, row: Row) -> Record:
        """The row is measured again without whoever ends the worker."""
        barred, record = self._barred[row.key[:3]], None
        while record is None:
            if time.monotonic() >= self._deadline:
                raise OutOfTime
            if self._process is None:
                self.start()
            self._turn = "inputs"
            contenders = [name for name in (OURS, *self._args.peers) if name not in barred]
            try:
                record = self._ask((row, contenders), self._args.patience)
            except WorkerLost as loss:
                self.stop()
                if self._turn in contenders:
                    barred[self._turn] = f"{loss} (at {row}; not tried again on these weights)"
                else:
                    record = new_record(row)
                    record["contenders"][OURS] = {"failed": f"setting the row up: {loss}"}
        record["contenders"] |= {name: {"failed": why} for name, why in barred.items()}
        return record
