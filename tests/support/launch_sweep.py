"""Runs the calls of launch_cases.py on mock GPUs, and prints what they launched as JSON.

python tests/support/launch_sweep.py [CASES FOR EACH GPU]
"""

import json
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import mock_gpu
import torch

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


def unexplained(gpus, cases):
    """Layers of which `explain` does not list the launches that the call then makes."""
    from launch_cases import Draw, TooLarge, layer_call

    import grouped_moe_gemm as gmg

    for number in range(cases):
        draw = Draw(f"explained {number}")
        with suppress(TooLarge), torch.no_grad():
            function, args, options = layer_call(draw)
            told = gmg.explain(function, *args, **options).launches
            function(*args, **options)
            made = [launch[1:] for launch in gpus.take_launches()]
            if made != [astuple(launch)[1:] for launch in told]:
                yield f"{draw.choices}: explained {told}, launched {made}"


def sweep(gpus, name, cases):
    launched, failures = Counter(), []
    for call, failure in calls(gpus, name, cases):
        failures += [f"{call}: {failure}"] if failure else []
        launched.update(kernel for kernel, *_ in gpus.take_launches())
    return {"launched": launched, "failures": failures, "unexplained": [*unexplained(gpus, 100)]}


if __name__ == "__main__":
    gpus, cases = mock_gpu.MockGpus(mock_gpu.build()), int(sys.argv[1]) if sys.argv[1:] else 2000
    results = {name: sweep(gpus, name, cases) for name in GPUS}
    json.dump({"compiled": gpus.kernels, "gpus": results}, sys.stdout, indent=1)
