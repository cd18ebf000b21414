"""Runs a real SGLang engine, and saves the logprobs of its prompts and of what it generates.

python sglang_engine.py MODEL_FOLDER RESULT.json
"""

import json
import sys
from pathlib import Path

PROMPTS = [[(7 * token + length) % 128 for token in range(length)] for length in (5, 23, 100)]

if __name__ == "__main__":  # SGLang's other processes import this file too
    import sglang

    folder, result = sys.argv[1:]
    engine = sglang.Engine(
        model_path=folder, host="127.0.0.1", log_level="info",
        skip_tokenizer_init=True, grammar_backend="none", attention_backend="triton",
        sampling_backend="pytorch", max_total_tokens=2048, max_running_requests=4,
        cuda_graph_bs_decode=[4], cuda_graph_backend_prefill="disabled", disable_radix_cache=True,
        disable_overlap_schedule=True,
    )  # fmt: skip
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    try:  # three requests decode in a graph of four
        answers = engine.generate(
            input_ids=PROMPTS, sampling_params=sampling, return_logprob=True, logprob_start_len=0
        )
    finally:
        engine.shutdown()
    kinds = ("input_token_logprobs", "output_token_logprobs")
    logprobs = [[answer["meta_info"][kind] for kind in kinds] for answer in answers]
    Path(result).write_text(json.dumps(logprobs))
