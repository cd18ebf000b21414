"""Starts one vLLM engine, and writes its logprobs and times to a JSON file.

python -m serving.engine RESULT PREFILL_TOKENS BATCH,BATCH,... [VLLM_OPTIONS]
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader
from vllm.utils.argparse_utils import FlexibleArgumentParser

from .seeded import fill

CONTEXT, WARM_UP, STEPS, PREFILLS = 256, 6, 64, 5
CHECKED_PREFILL, CHECKED_REQUESTS = 1024, 32


@register_model_loader("seeded")  # also in vLLM's workers, which import the main module
class SeededLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        for name, parameter in model.named_parameters():
            # vLLM 0.26 holds INT4 as [K, N], and the plug-in as [N, K].
            transposed = getattr(parameter, "is_transposed", False) and parameter.dim() == 3
            fill(name, parameter.data.mT if transposed else parameter.data)


def greedy(tokens: int, **options: Any) -> Any:
    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
    )


def prompts(llm: Any, count: int, length: int) -> list[list[int]]:
    """Random tokens, but none from the ends of the vocabulary, where the special ones are."""
    size, seeded = llm.model_config.get_vocab_size(), random.Random(count * length)
    return [seeded.choices(range(size // 8, size * 3 // 4), k=length) for _ in range(count)]


def generate(llm: Any, batch: list[list[int]], sampling: Any) -> list[Any]:
    return llm.generate([{"prompt_token_ids": ids} for ids in batch], sampling, use_tqdm=False)


def prefill_logprobs(llm: Any, tokens: int) -> list[float]:
    (result,) = generate(llm, prompts(llm, 1, tokens), greedy(1, prompt_logprobs=0))
    steps = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return [step[token].logprob for token, step in steps]


def decode_logprobs(llm: Any, size: int) -> Iterator[float]:
    """Each request must repeat one token. Its second logprob, taken before the mask, is decoded."""
    rounds = -(-CHECKED_REQUESTS // size)
    requests = prompts(llm, rounds * size, 9)
    for batch in (requests[first::rounds] for first in range(rounds)):
        forced = [greedy(2, logprobs=0, allowed_token_ids=ids[-1:]) for ids in batch]
        results = generate(llm, [ids[:-1] for ids in batch], forced)
        for ids, result in zip(batch, results, strict=True):
            yield result.outputs[0].logprobs[1][ids[-1]].logprob


def decode_ms(llm: Any, size: int) -> float:
    """The median wall time of the engine's steps in which all requests decode."""
    engine, times = llm.llm_engine, []
    for index, ids in enumerate(prompts(llm, size, CONTEXT)):
        engine.add_request(f"{size}-{index}", {"prompt_token_ids": ids}, greedy(WARM_UP + STEPS))
    while engine.has_unfinished_requests():
        start = time.perf_counter()
        if len(engine.step()) == size:
            times.append(time.perf_counter() - start)
    if len(times) <= WARM_UP:
        sys.exit(f"vLLM did not decode {size} requests together; choose smaller --batches")
    return 1e3 * statistics.median(times[WARM_UP:])


def prefill_rate(llm: Any, tokens: int) -> float:
    batch, times = prompts(llm, 1, tokens), []
    for _ in range(1 + PREFILLS):
        start = time.perf_counter()
        generate(llm, batch, greedy(1))
        times.append(time.perf_counter() - start)
    return tokens / statistics.median(times[1:])


def main(result: str, prefill: str, batches: str, *options: str) -> None:
    tokens, sizes = int(prefill), [int(size) for size in batches.split(",")]
    longest = max(tokens + 16, CONTEXT + WARM_UP + STEPS)
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vLLM", usage="see its --help"))
    parser.set_defaults(
        max_model_len=longest,
        max_num_batched_tokens=max(tokens, *sizes),
        max_num_seqs=max(sizes),
        cudagraph_capture_sizes=sizes,
        enable_prefix_caching=False,
        disable_log_stats=True,
    )
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(parser.parse_args(list(options))))
    logprobs = {"prefill": prefill_logprobs(llm, min(tokens, CHECKED_PREFILL))}
    logprobs |= {f"batch {size}": list(decode_logprobs(llm, size)) for size in sizes}
    measured = {
        "logprobs": logprobs,
        "decode_ms": {size: decode_ms(llm, size) for size in sizes},
        "prefill_tokens_per_s": prefill_rate(llm, tokens),
    }
    Path(result).write_text(json.dumps(measured))


if __name__ == "__main__":
    main(*sys.argv[1:])
