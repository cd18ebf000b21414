"""Times the MoE layer and `hgemm` at decode sizes, and prints Markdown tables.

Weights are random bytes, and experts are unevenly popular, as a trained router's are.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from _checkout import add_backend_options, load_backend
from torch import Tensor

MODELS = {  # H, I, E, k
    "qwen3.5-35b": (2048, 512, 256, 8),
    "qwen3-30b": (2048, 768, 128, 8),
    "deepseek-v3-tp8": (7168, 256, 256, 8),
    "mixtral": (4096, 14336, 8, 2),
    "gpt-oss": (2880, 2880, 128, 4),
}
FORMATS = ("bf16", "fp16", "fp8", "nvfp4", "mxfp4")


def _bytes(low: int, high: int, *shape: int) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8)


def _weight(gmg: Any, format: str, experts: int, n: int, k: int) -> tuple[Any, int]:
    """A weight of about unit gain, and one expert's bytes."""
    if format in ("bf16", "fp16"):
        dtype = torch.bfloat16 if format == "bf16" else torch.float16
        return torch.empty(experts, n, k, dtype=dtype).normal_(std=k**-0.5), 2 * n * k
    if format == "fp8":
        data = (_bytes(0, 256, experts, n, k) & 0xBF).view(torch.float8_e4m3fn)
        scale = torch.full((experts, -(-n // 128), -(-k // 128)), k**-0.5)
        return gmg.Fp8Weight.from_checkpoint(data, scale, granularity="block"), n * k
    codes = _bytes(0, 256, experts, n, k // 2)
    if format == "mxfp4":
        scale = _bytes(118, 122, experts, n, k // 32)
        return gmg.Mxfp4Weight.from_checkpoint(codes, scale), n * k * 17 // 32
    scale, factor = _bytes(0x30, 0x40, experts, n, k // 16), torch.full((experts,), k**-0.5 / 3)
    return gmg.Nvfp4Weight.from_checkpoint(codes, scale, factor), n * k * 9 // 16


@dataclass
class Layer:
    gmg: Any
    model: str
    format: str
    most_tokens: int = 64

    def __post_init__(self) -> None:
        h, i, experts, self.top_k = MODELS[self.model]
        dtype = torch.float16 if self.format == "fp16" else torch.bfloat16
        torch.manual_seed(0)
        self.router = (torch.randn(experts, h) * h**-0.5).to(dtype)
        popularity = (0.4 * torch.randn(experts)).exp()
        chosen = popularity.expand(self.most_tokens, -1).multinomial(self.top_k)
        lean = torch.zeros(len(chosen), experts).scatter_(1, chosen, 10.0) @ self.router.float()
        self.hidden = (torch.randn_like(lean) + lean).to(dtype)
        self.w13, first = _weight(self.gmg, self.format, experts, 2 * i, h)
        self.w2, second = _weight(self.gmg, self.format, experts, h, i)
        self.expert_bytes = first + second
        self.options = {}
        if self.model == "gpt-oss":
            self.options = {
                "activation": self.gmg.SwiGLU(7, 1.702, 1),
                "interleaved": True,
                "w13_bias": torch.randn(experts, 2 * i, dtype=dtype),
                "w2_bias": torch.randn(experts, h, dtype=dtype),
            }

    def call(self, tokens: int, routing: Any = None) -> Callable[[], Tensor]:
        x = self.hidden if tokens == self.most_tokens else self.hidden[:tokens]
        routing = routing or self.gmg.Routing(self.top_k)
        return lambda: self.gmg.fused_moe(
            x, self.router, self.w13, self.w2, routing, **self.options
        )

    def touched_bytes(self, tokens: int) -> int:
        _, ids = self.gmg.route(self.hidden[:tokens], self.router, self.gmg.Routing(self.top_k))
        return len(ids.unique()) * self.expert_bytes + self.router.nbytes


def _table(heading: str, columns: list[Any]) -> None:
    print(f"\n| {heading} |", " | ".join(map(str, columns)), "|")
    print("|---" + "|--:" * len(columns) + "|")


def _row(name: str, cells: list[str]) -> None:
    print(f"| {name} |", " | ".join(cells), "|", flush=True)


def time_layers(gmg: Any, args: argparse.Namespace, timing: Any) -> None:
    _table("Layer, by tokens (floor)", args.tokens)
    for model in args.models:
        for format in args.formats:
            layer = Layer(gmg, model, format)
            times = [
                (
                    timing.cold_us(layer.call(tokens)),
                    timing.floor_us(0, layer.touched_bytes(tokens)),
                )
                for tokens in args.tokens
            ]
            _row(f"{model}, {format}", [f"{us:,.1f} ({floor:,.1f})" for us, floor in times])
            del layer


def time_routing(gmg: Any, args: argparse.Namespace, timing: Any) -> None:
    """Every expert is chosen alike under both rules, so that only selection's cost differs."""
    layer = Layer(gmg, "deepseek-v3-tp8", "nvfp4")
    layer.hidden = layer.hidden[:1].repeat(64, 1)
    grouped = gmg.Routing(
        8, "sigmoid", scale=2.5, num_groups=8, top_groups=4, selection_bias=torch.zeros(256)
    )
    _table("deepseek-v3-tp8, nvfp4, equal tokens", args.tokens)
    for name, routing in (("softmax", None), ("grouped sigmoid", grouped)):
        _row(name, [f"{timing.cold_us(layer.call(tokens, routing)):.1f}" for tokens in args.tokens])


def time_hgemm(gmg: Any, args: argparse.Namespace, timing: Any) -> None:
    rows, b = [1, 4, 8, 32], torch.randn(3584, 9472, dtype=torch.float16)
    _table("FP16, K 3584, N 9472, by rows", rows)
    for name, product in (("hgemm", gmg.compat.hgemm), ("torch.mm", torch.mm)):
        inputs = (torch.randn(m, 3584, dtype=torch.float16) for m in rows)
        _row(name, [f"{timing.cold_us(lambda a=a, f=product: f(a, b)):.1f}" for a in inputs])


def time_host(gmg: Any, args: argparse.Namespace, timing: Any) -> None:
    """The wall-clock time to queue a call, with its allocations, while the queue has room."""
    layer, cells = Layer(gmg, "qwen3.5-35b", "nvfp4"), []
    torch.set_default_device(None)  # it would intercept every call
    for tokens in args.tokens:
        call, samples = layer.call(tokens), []
        for _ in range(9):
            torch.cuda.synchronize()
            begin = time.perf_counter()
            for _ in range(50):
                call()
            samples.append((time.perf_counter() - begin) * 1e6 / 50)
        cells.append(f"{sorted(samples)[4]:.1f}")
    torch.set_default_device("cuda")
    _table("Host time, by tokens", args.tokens)
    _row("fused_moe", cells)


def main() -> int:
    parts = {"layer": time_layers, "routing": time_routing, "hgemm": time_hgemm, "host": time_host}
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, default="installed")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64], help="from 1 to 64")
    args = parser.parse_args()
    if not all(1 <= tokens <= 64 for tokens in args.tokens):
        parser.error("--tokens must be from 1 to 64")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU, and torch finds none")
    import timing

    gmg = load_backend(parser, args)
    torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in us")
    for part in args.parts:
        parts[part](gmg, args, timing)
    return 0


if __name__ == "__main__":
    sys.exit(main())
