"""The model and the work that models.py times."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

PROMPT, WARM_UP, ROUNDS = 128, 4, 5
REPEATS = {"decode": 16, "prefill": 3, "train": 2, "lora": 4}  # calls in a round
FULL_LAYERS, FULL_VOCABULARY = 48, 151936
LORA_RANK = 16


class Cell(NamedTuple):
    part: str
    batch: int
    mode: str
    implementation: str
    base: str = "bf16"  # the format of the frozen experts, for LoRA


def sizes(args: argparse.Namespace) -> dict[str, Any]:
    """Qwen3-30B-A3B's. The vocabulary shrinks with the layers, so that the head keeps its share."""
    names = (
        "hidden_size", "moe_intermediate_size", "num_experts", "num_experts_per_tok",
        "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size",
    )  # fmt: skip
    vocabulary = -(-FULL_VOCABULARY * args.layers // (FULL_LAYERS * 128)) * 128
    values = (64, 32, 8, 2, 2, 1, 32, 128) if args.tiny else (
        2048, 768, 128, 8, 32, 4, 128, vocabulary
    )  # fmt: skip
    return dict(zip(names, values, strict=True))


def tokens_in(cell: Cell, args: argparse.Namespace) -> int:
    return cell.batch if cell.part == "decode" else args.tokens


def copied_bytes(cell: Cell, args: argparse.Namespace) -> int:
    """batched_mm copies an expert for each slot, and training keeps every layer's copies."""
    if cell.implementation != "batched_mm":
        return 0
    size = sizes(args)
    expert = 3 * size["hidden_size"] * size["moe_intermediate_size"] * 2
    layers = args.layers + 1 if cell.part == "train" else 1
    return tokens_in(cell, args) * size["num_experts_per_tok"] * expert * layers


def new_model(args: argparse.Namespace) -> Any:
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    torch.manual_seed(0)
    config = Qwen3MoeConfig(**sizes(args), num_hidden_layers=args.layers, norm_topk_prob=True)
    with torch.device(args.device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def new_lora_model(cell: Cell, args: argparse.Namespace) -> Any:
    """With PEFT's FP32 adapters on both weights of every expert, and nothing else to train."""
    from peft import LoraConfig, get_peft_model

    from grouped_moe_gemm.integrations.transformers import quantize_experts

    model = new_model(args)
    model.set_experts_implementation(cell.implementation)
    if cell.base != "bf16":
        quantize_experts(model, cell.base)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(
        r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=[], target_parameters=targets
    )
    with torch.device(args.device):
        model = get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:  # half as large an update as the weights, so the check sees it
            torch.nn.init.normal_(parameter, std=0.05)
    return model


class Work:
    """One cell, compared with eager experts and warmed up."""

    def __init__(self, model: Any, cell: Cell, args: argparse.Namespace) -> None:
        self.model, self.cell, self.args = model, cell, args
        self.on_gpu = args.device == "cuda"
        self.forward = model.forward
        if cell.mode == "compiled":
            graphs = cell.part == "decode" and self.on_gpu and args.compiler == "inductor"
            self.forward = torch.compile(
                model.forward, fullgraph=True, dynamic=False, backend=args.compiler,
                mode="reduce-overhead" if graphs else None,
            )  # fmt: skip
        self.call, want = getattr(self, "_" + cell.part)()
        self._start()
        got = [self.call().clone() for _ in range(WARM_UP)]
        found = (torch.cat(got, 1) if cell.part == "decode" else got[-1]).float()
        # The median over tokens, since in 16 bits some tokens' routers fall the other way.
        self.error = float(((found - want).norm(dim=-1) / want.norm(dim=-1)).median())
        self.peak = self._peak()  # a CUDA graph allocates only while it is captured
        if self.on_gpu:
            torch.cuda.empty_cache()

    def _start(self) -> None:
        self.model.set_experts_implementation(self.cell.implementation)
        # cuDNN's attention plans for each new length, and the first cell would pay for all.
        torch.backends.cuda.enable_cudnn_sdp(
            (self.cell.part, self.cell.mode) != ("decode", "eager")
        )
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()

    def _peak(self) -> int:
        return torch.cuda.max_memory_allocated() if self.on_gpu else 0

    def _ids(self, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(length)
        shape = self.cell.batch, length
        ids = torch.randint(self.model.config.vocab_size, shape, generator=generator)
        return ids.to(self.args.device)

    def _reference(self, ids: Tensor, last: int) -> Tensor:
        self.model.set_experts_implementation("eager")
        with torch.no_grad():
            return self.model(ids, use_cache=False, logits_to_keep=last).logits.float()

    def _cache(self, prompt: Tensor, length: int) -> Any:
        """Holding `prompt`. Like generate(), it does not run a prompt through batched_mm."""
        from transformers import DynamicCache, StaticCache

        config = self.model.config
        static = self.cell.mode == "compiled"
        cache = StaticCache(config, max_cache_len=length) if static else DynamicCache(config=config)
        self.model.set_experts_implementation(self.cell.implementation.replace("batch", "group"))
        with torch.no_grad():
            self.model(prompt, past_key_values=cache, logits_to_keep=1)
        return cache

    def _decode(self) -> tuple[Callable[[], Tensor], Tensor]:
        ids = self._ids(PROMPT + WARM_UP + ROUNDS * REPEATS["decode"])
        want = self._reference(ids[:, : PROMPT + WARM_UP], WARM_UP)
        cache = self._cache(ids[:, :PROMPT], ids.shape[1])
        steps = iter([step[:, None].clone() for step in ids[:, PROMPT:].T.contiguous()])

        @torch.no_grad()
        def call() -> Tensor:
            return self.forward(next(steps), past_key_values=cache).logits

        return call, want

    def _prefill(self) -> tuple[Callable[[], Tensor], Tensor]:
        ids, last = self._ids(self.args.tokens), min(self.args.tokens, 16)
        static = self._cache(ids[:, :1], ids.shape[1]) if self.cell.mode == "compiled" else None

        @torch.no_grad()
        def call() -> Tensor:
            if static is not None:
                static.reset()
            return self.forward(ids, past_key_values=static, logits_to_keep=last).logits

        return call, self._reference(ids, last)

    def _train(self) -> tuple[Callable[[], Tensor], Tensor]:
        ids, last = self._ids(self.args.tokens), min(self.args.tokens, 16)
        # An update at no rate costs the same, and leaves one model for every cell.
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.0)

        def call() -> Tensor:
            output = self.forward(ids, labels=ids, use_cache=False)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return output.logits.detach()[:, -last:]

        return call, self._reference(ids, last)

    _lora = _train

    def _clock(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def measure(self) -> tuple[float, int]:
        """Tokens a second in the median round, and the peak of allocated bytes. Call it once."""
        self._start()
        repeats, seconds = REPEATS[self.cell.part], []
        for _ in range(ROUNDS):
            start = self._clock()
            for _ in range(repeats):
                self.call()
            seconds.append(self._clock() - start)
        rate = tokens_in(self.cell, self.args) * repeats / statistics.median(seconds)
        peak = max(self.peak, self._peak())
        del self.call  # and its cache, which would count in the next cell's peak
        if self.on_gpu:
            torch.cuda.empty_cache()
        return rate, peak
