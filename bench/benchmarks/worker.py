"""The process that uses the device. It measures the rows that come over a connection."""

import os
import platform
import subprocess
import sys
import traceback
from argparse import Namespace
from multiprocessing.connection import Connection
from typing import Any

import torch
from _checkout import loader

from . import peers
from .measuring import measure
from .results import describe


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=10).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"


def environment(args: Namespace) -> dict[str, Any]:
    gmg = loader.load_backend(args.backend, args.artifact)
    found: dict[str, Any] = {"device": f"CPU ({platform.machine()})", "kernels": "CPU"}
    versions = {"Python": platform.python_version()}
    if args.device == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError(
                "torch finds no CUDA GPU; --device cpu runs small shapes without one"
            )
        hopper = gmg._C.runs_hopper_kernels(True, torch.cuda.current_device())
        found["device"] = torch.cuda.get_device_name()
        found["kernels"] = "Hopper" if hopper else "portable"
        versions |= {"driver": _driver(), "CUDA": str(torch.version.cuda)}
    versions |= peers.versions(args.peers) | {"torch": str(torch.__version__)}
    return found | {"versions": versions | {"grouped_moe_gemm": gmg.__version__}}


def serve(connection: Connection) -> None:
    """Any failure that reaches this function ends the process, and the next row gets a new one."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # the weights' scales are not powers of 2
    args = connection.recv()
    try:
        connection.send(("done", environment(args)))
    except Exception as failure:
        connection.send(("lost", describe(failure)))
        return
    try:
        while True:
            row, contenders = connection.recv()
            record = measure(row, contenders, args.device, lambda n: connection.send(("turn", n)))
            connection.send(("done", record))
    except (EOFError, ConnectionError):
        return
    except Exception as failure:
        traceback.print_exc(limit=-6)
        connection.send(("lost", describe(failure)))


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    serve(Connection(int(sys.argv[1])))
