"""Times the layer's own choice of kernels beside each path and kernel that can be forced.

It fails if the choice takes over 1.05 times as long as the fastest.
"""

import argparse
import re
import sys
from contextlib import suppress
from typing import Any

import torch
from _checkout import add_backend_options, load_backend
from benchmarks.shapes import MODELS
from cliffs import FORMATS, Layer, call_of

LIMIT = 1.05
TOKENS = (1, 3, 6, 12, 24, 48, 100, 200, 400, 800, 1600)


def rivals(format: str) -> list[str]:
    from grouped_moe_gemm._runtime.forcing import registered_kernels

    pattern = re.compile(rf"(single|skinny_tma|gemm_gather)_{format}_bfloat16")
    return ["decode", "prefill", *(k.name for k in registered_kernels() if pattern.match(k.name))]


def compare(gmg: Any, title: str, layer: Layer) -> bool:
    import timing  # which needs Triton

    from grouped_moe_gemm._runtime.forcing import forced_kernel

    call = call_of(gmg, layer)
    call()
    about_us = timing.once_us(call)
    graphs = {"": timing.Graph(call, about_us)}
    for name in rivals(layer.format):
        with suppress(ValueError), forced_kernel(name):  # which refuses what it cannot run
            call()
            if timing.once_us(call) < 1.3 * about_us + 100:
                graphs[name] = timing.Graph(call, about_us)
    times = timing.in_turns(graphs)
    chosen, best = times[""], min(times, key=times.__getitem__)
    passed = chosen <= LIMIT * times[best]
    line = f"{title:36}{chosen:9.1f}{times[best]:9.1f}{chosen / times[best]:7.2f}"
    print(line if passed else f"{line}  {best}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, "source")
    models = ["olmoe", "gemma-4-26b", "deepseek-v3-tp8"]
    parser.add_argument("--models", nargs="+", choices=MODELS, default=models, metavar="MODEL")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:3])
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA GPU, and torch finds none")
    gmg, passed = load_backend(parser, args), True
    print(f"{torch.cuda.get_device_name()}\n{'in us':36}{'chosen':>9}{'fastest':>9}{'ratio':>7}")
    with torch.device("cuda"):
        for model in args.models:
            hidden, width, experts, top_k = MODELS[model].sizes
            for format in args.formats:
                for tokens in args.tokens:
                    layer = Layer(
                        format, tokens, hidden=hidden, width=width, experts=experts, top_k=top_k
                    )
                    passed &= compare(gmg, f"{model}/{format}/{tokens}", layer)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
