"""Prints every TMA descriptor and launch of seeded random calls on mock GPUs. Needs no GPU.

Compare its output before and after a change, to see whether any call's plan has changed. It does
not show the kernels' arguments.

python tools/launch_trace.py [--cases N] > trace.txt
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from launch_sweep import GPUS, calls
from mock_gpu import MockGpus, build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=2000, help="calls on each GPU")
    cases, gpus = parser.parse_args().cases, MockGpus(build())
    for name in GPUS:
        for call, failure in calls(gpus, name, cases):
            print(f"call {name}: {call}: {failure or 'served'}", *gpus.take_trace(), sep="\n")


if __name__ == "__main__":
    main()
