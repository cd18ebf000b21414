"""Runs the calls of launch_cases.py on mock GPUs, and prints what they launched as JSON.

python tests/support/launch_sweep.py [CASES FOR EACH GPU]
"""

import json
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import mock_gpu

# The compute capability, the SMs, and the KiB of shared memory that a block can have.
GPUS = {
    "A100": (80, 108, 163),
    "A2": (86, 10, 99),
    "RTX 4090": (89, 128, 99),
    "H100": (90, 132, 227),
    "H20": (90, 78, 227),
    "a seventh of an H100": (90, 16, 227),
    "B200": (100, 148, 227),
    "RTX 5090": (120, 170, 99),
}


def calls(gpus, name, cases):
    """Makes the calls on one GPU. After each, yields its description and its error, if any."""
    from launch_cases import CASES, Draw, TooLarge  # which imports the package

    gpus.use(*GPUS[name])
    for number in range(cases):
        case, draw, failure = CASES[number % len(CASES)], Draw(f"{name} {number}"), None
        try:
            case(draw)
        except TooLarge:
            pass
        except (ValueError, RuntimeError) as error:
            failure = error
        yield f"{case.__name__} with {draw.choices}", failure


def sweep(gpus, name, cases):
    launched, failures = Counter(), []
    for call, failure in calls(gpus, name, cases):
        failures += [f"{call}: {failure}"] if failure else []
        launched.update(kernel for kernel, *_ in gpus.take_launches())
    return {"launched": launched, "failures": failures}


if __name__ == "__main__":
    gpus, cases = mock_gpu.MockGpus(mock_gpu.build()), int(sys.argv[1]) if sys.argv[1:] else 2000
    results = {name: sweep(gpus, name, cases) for name in GPUS}
    json.dump({"compiled": gpus.kernels, "gpus": results}, sys.stdout, indent=1)
