"""Times pairs of calls that do the same useful work, one awkward and one plain.

It fails if an awkward call takes over 1.2 times as long. With --plans it needs no GPU: it lists the
pairs of layers for which an H100 would take different families of GEMM kernels, and times nothing.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from itertools import product
from typing import Any

import torch
from _checkout import add_backend_options, load_backend
from torch import Tensor

LIMIT = 1.2
FORMATS = ("dense", "fp8", "nvfp4", "mxfp4", "int4")
FAMILY = re.compile(r"\b(single|skinny_tma|skinny_portable|gemm)_")


@dataclass(frozen=True)
class Layer:
    format: str
    tokens: int
    dtype: torch.dtype = torch.bfloat16
    hidden: int = 2048
    width: int = 512
    experts: int = 128
    busy: int | None = None  # the experts that tokens choose among; all by default
    padding: int = 0  # further tokens, whose ids are -1
    top_k: int = 8
    ranks: int = 1  # each has as many experts, and as many of each token's slots
    scale_dtype: torch.dtype | None = None  # INT4's; the activations' by default
    zero_points: bool = False
    room: int = (
        0  # if not 0, `tokens` are each expert's rows in a masked layout with room for these
    )


def pairs() -> Iterator[tuple[str, Layer, Layer]]:
    """A name, the awkward call and the plain one."""
    for format in FORMATS:
        masked = Layer(format, 24, experts=32, room=24)
        yield f"masked/{format}/24", replace(masked, room=2048), masked
        if format in ("fp8", "nvfp4"):
            narrow = Layer(format, 8192, hidden=4096, width=192)
            yield f"width/{format}/8192", replace(narrow, width=176), narrow
    for format, tokens in product(FORMATS, (1, 12, 128, 256, 4096)):
        plain, name = Layer(format, tokens), f"{format}/{tokens}"
        yield f"fp16/{name}", replace(plain, dtype=torch.float16), plain
        if format != "mxfp4":  # whose scale groups are 32 wide
            # INT4 has such sizes only with a scale for each row.
            any_k = replace(plain, format="int4-row") if format == "int4" else plain
            yield f"width/{name}", replace(any_k, width=176), replace(any_k, width=192)
            yield f"hidden/{name}", replace(any_k, hidden=2032), any_k
        if format == "int4":
            yield f"scales/{name}", replace(plain, scale_dtype=torch.float16), plain
            yield f"zeros/{name}", replace(plain, zero_points=True), plain
        yield f"skew/{name}", replace(plain, experts=256, busy=8), replace(plain, experts=8)
        yield f"padding/{name}", replace(plain, padding=max(500, tokens)), plain
        yield f"remote/{name}", replace(plain, top_k=2, ranks=4), replace(plain, top_k=2)


def call_of(gmg: Any, layer: Layer) -> partial[Tensor]:
    """With tensors on the default device."""
    # Imported here, since it needs the package.
    from benchmarks.ours import weight_of
    from benchmarks.weights import random_weights

    def weight(n: int, k: int) -> Any:
        dense = "fp16" if layer.dtype == torch.float16 else "bf16"
        format = dense if layer.format == "dense" else layer.format
        w = random_weights(format, layer.experts, n, k)
        if not format.startswith("int4"):
            return weight_of(w)
        zeros = torch.randint(-8, 8, w.scale.shape, dtype=torch.int8) if layer.zero_points else None
        return gmg.Int4Weight.from_checkpoint(
            w.data, w.scale.to(layer.scale_dtype or layer.dtype), zeros
        )

    w13, w2 = weight(2 * layer.width, layer.hidden), weight(layer.hidden, layer.width)
    if layer.room:
        hidden = torch.randn(layer.experts, layer.room, layer.hidden, dtype=layer.dtype)
        counts = torch.full((layer.experts,), layer.tokens)
        return partial(gmg.masked_experts, hidden, w13, w2, counts, out=torch.empty_like(hidden))
    torch.manual_seed(layer.tokens)  # so that both calls of a pair visit as many experts
    scores = torch.rand(layer.tokens, layer.busy or layer.experts)
    ids: Tensor = scores.topk(layer.top_k).indices.int()
    ids = torch.cat([ids + rank * layer.experts for rank in range(layer.ranks)], 1)
    ids = torch.nn.functional.pad(ids, (0, 0, 0, layer.padding), value=-1)
    expert_map = torch.arange(layer.ranks * layer.experts) if layer.ranks > 1 else None
    hidden, weights = torch.randn(len(ids), layer.hidden, dtype=layer.dtype), torch.rand(ids.shape)
    return partial(gmg.fused_experts, hidden, w13, w2, weights, ids, expert_map=expert_map)


def compare_times(gmg: Any, name: str, layers: tuple[Layer, Layer]) -> bool:
    import timing  # which needs Triton

    calls = [call_of(gmg, layer) for layer in layers]
    about_us = max(timing.cold_us(call, 300) for call in calls)
    graphs = {str(i): timing.Graph(call, about_us) for i, call in enumerate(calls)}
    awkward, plain = timing.in_turns(graphs).values()
    passed = awkward <= LIMIT * plain
    print(
        f"{name:24}{awkward:10.1f}{plain:10.1f}{awkward / plain:7.2f}{'' if passed else '  CLIFF'}"
    )
    return passed


def compare_plans(gmg: Any, name: str, layers: tuple[Layer, Layer]) -> bool:
    calls = [call_of(gmg, layer) for layer in layers]
    plans = [gmg.explain(call.func, *call.args, **call.keywords) for call in calls]
    awkward, plain = (
        " + ".join(dict.fromkeys(FAMILY.findall(" ".join(x.kernel for x in plan.launches))))
        for plan in plans
    )
    if awkward != plain:
        print(f"{name:24}{awkward}, in place of {plain}")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, "source")
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'skew/nvfp4/*'")
    parser.add_argument("--plans", action="store_true", help="compare kernels, and not times")
    args = parser.parse_args()
    chosen = [pair for pair in pairs() if any(fnmatch(pair[0], p) for p in args.patterns)]
    if not chosen:
        parser.error("no pair matches; a name is like skew/nvfp4/256")
    if not args.plans and not torch.cuda.is_available():
        parser.error("timing needs a CUDA GPU, and torch finds none")
    gmg, compare = load_backend(parser, args), compare_plans if args.plans else compare_times
    if not args.plans:
        print(
            f"{torch.cuda.get_device_name()}\n{'in us':24}{'awkward':>10}{'plain':>10}{'ratio':>7}"
        )
    torch.manual_seed(0)
    with torch.device("meta" if args.plans else "cuda"):
        passed = [compare(gmg, name, (awkward, plain)) for name, awkward, plain in chosen]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
