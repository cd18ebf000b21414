"""Times the MoE layer at prefill sizes and in training, and prints Markdown tables.

Weights are random bytes, and experts are unevenly popular, as a trained router's are. The exit
status is 1 if the sweep finds a cliff.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

import torch
import torch.nn.functional as F
from _checkout import add_backend_options, load_backend
from decode import FORMATS, MODELS, Layer, _row, _table
from torch import Tensor, nn

Call = Callable[[], object]
Clock = Callable[[Call], float]

SWEEP = [
    1,
    2,
    4,
    8,
    16,
    17,
    32,
    64,
    65,
    96,
    128,
    129,
    256,
    512,
    1024,
    2048,
    4096,
    8192,
    16384,
    32768,
]
SWEPT = [
    ("qwen3.5-35b", "bf16"),
    ("qwen3.5-35b", "fp8"),
    ("qwen3.5-35b", "nvfp4"),
    ("mixtral", "fp8"),
]
TRAINED = ("qwen3.5-35b", "qwen3-30b", "mixtral")
# A time may exceed what another batch's implies by this factor, and by the cost of one more launch.
MARGIN, MARGIN_US = 1.15, 3.0


def cliffs(times: dict[int, float]) -> Iterator[str]:
    for few, many in combinations(sorted(times), 2):
        if times[few] > MARGIN * times[many] + MARGIN_US:
            yield f"{few} tokens take {times[few]:.1f} us, and {many} only {times[many]:.1f}"
        elif times[many] > MARGIN * times[few] * many / few + MARGIN_US:
            yield f"{many} tokens take {times[many]:.1f} us, and {few} only {times[few]:.1f}"


def eager_us(call: Call) -> float:
    """Wall-clock time, host included, for calls that no graph can hold. The median of five."""
    samples = []
    for _ in range(7):
        time.sleep(0.02)  # as in timing.cold_us, for the card's power limit
        begin = time.perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        samples.append((time.perf_counter() - begin) * 1e6)
    return sorted(samples[2:])[2]


def saved_mib(forward: Callable[[], Tensor], inputs: list[Any]) -> float:
    """What autograd holds for backward, beyond the inputs."""
    parts = (p for x in inputs for p in getattr(x, "raw_arguments", [x]) if torch.is_tensor(p))
    given, saved = {part.untyped_storage().data_ptr() for part in parts}, {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return sum(size for address, size in saved.items() if address not in given) / 2**20


def step_of(forward: Callable[[], Tensor], leaves: list[Tensor]) -> Call:
    """Forward and backward. The first leaf is the input."""
    dy = torch.randn_like(leaves[0])
    return lambda: torch.autograd.grad(forward(), leaves, dy, allow_unused=True)


def _layer(gmg: Any, args: argparse.Namespace, model: str, format: str, tokens: int) -> Layer:
    torch.cuda.empty_cache()  # earlier graphs' memory cannot be freed during a capture
    with torch.device(args.device):  # only here, since a default device intercepts every call
        return Layer(gmg, model, format, tokens)


def time_layers(gmg: Any, args: argparse.Namespace, clock: Clock) -> bool:
    _table("Layer, by tokens", args.tokens)
    for model in args.models:
        for format in args.formats:
            layer = _layer(gmg, args, model, format, max(args.tokens))
            _row(f"{model}, {format}", [f"{clock(layer.call(t)):,.0f}" for t in args.tokens])
            del layer
    return True


def time_sweep(gmg: Any, args: argparse.Namespace, clock: Clock) -> bool:
    columns = {}
    for model, format in SWEPT:
        if model in args.models and format in args.formats:
            layer = _layer(gmg, args, model, format, max(args.sweep))
            columns[f"{model}, {format}"] = {t: clock(layer.call(t)) for t in args.sweep}
            del layer
    _table("Tokens", list(columns))
    for tokens in args.sweep:
        _row(f"{tokens:,}", [f"{times[tokens]:,.1f}" for times in columns.values()])
    found = [f"{name}: {cliff}" for name, times in columns.items() for cliff in cliffs(times)]
    print("", *(f"Cliff in {cliff}" for cliff in found), sep="\n")
    return not found


def time_training(gmg: Any, args: argparse.Namespace, clock: Clock) -> bool:
    tokens = max(args.tokens)
    _table(f"Training, {tokens:,} tokens", ["Forward and backward", "Saved MiB"])
    for model in (model for model in TRAINED if model in args.models):
        for format in (format for format in ("bf16", "fp8", "nvfp4") if format in args.formats):
            layer = _layer(gmg, args, model, format, tokens)
            inputs = [layer.hidden, layer.router, layer.w13, layer.w2]
            leaves = [x.requires_grad_() for x in inputs if torch.is_tensor(x)]
            forward = layer.call(tokens)
            cells = [f"{clock(step_of(forward, leaves)):,.0f}", f"{saved_mib(forward, inputs):.1f}"]
            _row(f"{model}, {format if format == 'bf16' else f'frozen {format}'}", cells)
            del layer, inputs, leaves, forward
    return True


def _linear(weight: Tensor) -> nn.Linear:
    module = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    module.weight = nn.Parameter(weight.detach().clone())
    return module


def _loop(hidden: Tensor, gate: nn.Linear, experts: Any, top_k: int) -> Tensor:
    x = hidden.flatten(0, 1)
    best, ids = gate(x).float().topk(top_k)
    weights, y = best.softmax(-1).to(x.dtype), torch.zeros_like(x)
    for index, expert in enumerate(experts):
        token, place = (ids == index).nonzero(as_tuple=True)
        rows = x[token]
        result = expert.w2(F.silu(expert.w1(rows)) * expert.w3(rows))
        y.index_add_(0, token, result * weights[token, place, None])
    return y.view(hidden.shape)


def time_linear_experts(gmg: Any, args: argparse.Namespace, clock: Clock) -> bool:
    """All run eagerly, since the loop waits for the device."""
    layer = _layer(gmg, args, "mixtral", "bf16", max(args.tokens))
    gate, k = _linear(layer.router), layer.top_k
    experts = nn.ModuleList(
        nn.ModuleDict(dict(zip(("w1", "w3", "w2"), map(_linear, (*w13.chunk(2), w2)), strict=True)))
        for w13, w2 in zip(layer.w13, layer.w2, strict=True)
    )
    x = layer.hidden.view(8, -1, layer.hidden.shape[-1]).requires_grad_()
    separate = [x, gate.weight, *experts.parameters()]
    stacked = [x, *(weight.requires_grad_() for weight in (layer.router, layer.w13, layer.w2))]
    grouped = gmg.compat.moe_ffn_forward_grouped
    _table(f"mixtral, {list(x.shape)}, autograd on", ["Forward", "Forward and backward"])
    for name, forward, leaves in (
        ("moe_ffn_forward_grouped", lambda: grouped(x, gate, experts, k)[0], separate),
        ("fused_moe", lambda: gmg.fused_moe(*stacked, gmg.Routing(k)), stacked),
        ("Per-expert loop", lambda: _loop(x, gate, experts, k), separate),
    ):
        _row(name, [f"{eager_us(call):,.0f}" for call in (forward, step_of(forward, leaves))])
    return True


PARTS = {
    "layer": time_layers,
    "sweep": time_sweep,
    "train": time_training,
    "linear": time_linear_experts,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, default="installed")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16", *FORMATS[2:]])
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[512, 8192], help="training takes the largest"
    )
    parser.add_argument("--sweep", type=int, nargs="+", default=SWEEP, metavar="TOKENS")
    parser.set_defaults(device="cuda")
    args = parser.parse_args()
    if min(*args.tokens, *args.sweep) < 1:
        parser.error("--tokens and --sweep must be at least 1")
    if "linear" in args.parts and max(args.tokens) % 8:
        parser.error("the largest of --tokens must be a multiple of 8, for the part 'linear'")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU, and torch finds none")
    import timing

    gmg = load_backend(parser, args)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in us")
    passed = [PARTS[part](gmg, args, timing.cold_us) for part in args.parts]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
