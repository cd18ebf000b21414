"""Whole vLLM engines in processes of their own, each asked for the logprobs of the same prompts.

An answer maps each of `PHASES` to (tokens, logprobs at the last positions) for each request.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection
from unittest import mock

import torch

VOCABULARY, STEPS, TIMEOUT = 256, 32, 240
# Requests, and the tokens of each. Batches of 3 and 13 are padded to the graphs for 4 and 16.
PHASES = {"prefill": (1, 300), "decode-1": (1, 24), "decode-3": (3, 24), "decode-13": (13, 24)}
_GRAPHS = {"cudagraph_capture_sizes": [1, 4, 16, 32]}
COMPILED = {"compilation_config": _GRAPHS}
_OPTIONS = {
    "enable_prefix_caching": False,
    "max_logprobs": VOCABULARY,
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 16,
    # Given its cache's size, vLLM measures no free memory, which the other engines would disturb.
    "kv_cache_memory_bytes": 2**26,
    "gpu_memory_utilization": 0.01,
    "compilation_config": _GRAPHS | {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_PLUGINS": "grouped_moe_gemm",
    "VLLM_LOGGING_LEVEL": "INFO",
    "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "1",
    # These two would first compile their kernels.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}


def _ask(generate):
    """`generate` takes prompts and sampling options, and gives each (tokens, rows of logprobs)."""
    generator, answer = torch.Generator().manual_seed(0), {}
    for phase, shape in PHASES.items():
        prompts = torch.randint(VOCABULARY, shape, generator=generator).tolist()
        sampling = {"max_tokens": STEPS, "logprobs": VOCABULARY}
        if phase == "prefill":
            sampling = {"max_tokens": 1, "prompt_logprobs": VOCABULARY}
        results = generate(prompts, sampling | {"temperature": 1, "ignore_eos": True})
        answer[phase] = [(tokens, torch.tensor(rows)) for tokens, rows in results]
    return answer


class _Process:
    def __init__(self, arguments, log, ours, **variables):
        self._log = log
        variables |= {"GMG_SERVE": str(int(ours)), "VLLM_CACHE_ROOT": str(log.parent / "cache")}
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | _ENVIRONMENT | variables,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.deadline = time.monotonic() + TIMEOUT

    def log(self):
        return self._log.read_text(errors="replace")

    def tail(self):
        lines = [line[:300] for line in self.log().splitlines()[-40:]]
        return "\n".join([f"The end of {self._log}:", *lines])

    def wait_for(self, condition):
        """Whether it came to hold before the process ended or ran out of time."""
        while self.process.poll() is None and time.monotonic() < self.deadline and not condition():
            time.sleep(0.2)
        return condition()

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.stdin.close()
        self.process.wait()


class Offline(_Process):
    """`vllm.LLM`. It imports vLLM at once, and builds the engine after `start`."""

    def __init__(self, stem, ours, model, reload=None, **options):
        self.stem = stem
        options = json.dumps(_OPTIONS | options | {"model": str(model)})
        arguments = __file__, stem, options, *filter(None, [reload])
        super().__init__(
            arguments, stem.with_suffix(".log"), ours, VLLM_ENABLE_V1_MULTIPROCESSING="0"
        )

    def start(self):
        self.process.stdin.close()

    def answered(self, weights="first"):
        return self.wait_for(self.stem.with_suffix(f".{weights}").exists)

    def answer(self, weights="first"):
        assert self.answered(weights), self.tail()
        return torch.load(self.stem.with_suffix(f".{weights}"))


class Server(_Process):
    """`vllm serve`, and its client."""

    def __init__(self, stem, model):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        arguments = ["-m", "vllm.entrypoints.cli.main", "serve", model]
        for name, value in (_OPTIONS | {"port": self.port}).items():
            flag = name.replace("_", "-")
            switch = f"--{flag}" if value else f"--no-{flag}"
            arguments += [switch] if isinstance(value, bool) else [f"--{flag}", json.dumps(value)]
        super().__init__([*arguments, "--host", "127.0.0.1"], stem.with_suffix(".log"), ours=True)

    def _generate(self, prompts, sampling):
        request = {"prompt": prompts, "return_token_ids": True, "return_tokens_as_token_ids": True}
        client = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        body = json.dumps(request | sampling)
        client.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        with client.getresponse() as response:
            assert response.status == 200, f"{self.tail()}\n{response.read()}"
            choices = json.load(response)["choices"]
        for prompt, choice in zip(prompts, choices, strict=True):
            ids = range(VOCABULARY)
            if choice["prompt_logprobs"]:
                rows = choice["prompt_logprobs"][1:]
                yield prompt, [[row[str(i)]["logprob"] for i in ids] for row in rows]
            else:
                rows = choice["logprobs"]["top_logprobs"]
                yield (
                    prompt + choice["token_ids"],
                    [[r[f"token_id:{i}"] for i in ids] for r in rows],
                )

    def answer(self):
        assert self.wait_for(lambda: "Application startup complete" in self.log()), self.tail()
        return _ask(self._generate)


def _run_offline(stem, options, reload=None):
    # Without these vLLM picks Marlin for MXFP4. The plug-in would stand aside if we named it.
    for module in ("flashinfer", "triton_kernels", "vllm.third_party.triton_kernels"):
        sys.modules[module] = None
    from vllm import LLM, ModelRegistry, SamplingParams
    from vllm.plugins import load_general_plugins

    options = json.loads(options)
    load_general_plugins()
    with open(f"{options['model']}/config.json") as file:
        (name,) = json.load(file)["architectures"]
    # Given the class, vLLM starts no second interpreter to inspect it.
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    sys.stdin.read()
    llm = LLM(**options, skip_tokenizer_init=True)

    def generate(prompts, sampling):
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        graph = torch.cuda.CUDAGraph
        with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
            results = llm.generate(requests, SamplingParams(**sampling), use_tqdm=False)
        assert replay.call_count >= sampling["max_tokens"] - 1, "a decode step ran without a graph"
        for prompt, result in zip(prompts, results, strict=True):
            (output,) = result.outputs
            tokens = prompt + list(output.token_ids) if output.logprobs else prompt
            rows = output.logprobs or result.prompt_logprobs[1:]
            yield tokens, [[row[i].logprob for i in range(VOCABULARY)] for row in rows]

    def save(weights):
        torch.save(_ask(generate), f"{stem}.partial")
        os.rename(f"{stem}.partial", f"{stem}.{weights}")

    save("first")
    if reload:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": reload})
        save("reloaded")


if __name__ == "__main__":
    _run_offline(*sys.argv[1:])
