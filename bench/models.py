"""Times a random model of Qwen3-30B-A3B's shape with our experts and with transformers' own.

It prints a Markdown table. Each cell's logits are first compared with those of eager experts. The
exit status is 1 if any disagree, or if a cell of ours fails. On a GPU it is 1 too unless our LoRA
step is twice as fast as PEFT's on grouped_mm, and on NVFP4 experts takes under half of its memory.

Cells compile side by side in processes of their own, each with a copy of the model, and are then
timed one at a time while the others wait.
"""

import argparse
import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from _checkout import add_backend_options, load_backend, loader
from model_work import Cell, Work, copied_bytes, new_lora_model, new_model

OURS = "grouped_moe_gemm"
CHOICES = {
    "parts": ["decode", "prefill", "train", "lora"],
    "modes": ["eager", "compiled"],
    "implementations": [OURS, "grouped_mm", "batched_mm"],
}
LORA_CELLS = (
    Cell("lora", 1, "eager", "grouped_mm"),
    Cell("lora", 1, "eager", OURS),
    Cell("lora", 1, "eager", OURS, "nvfp4"),
)
LORA_SPEED_UP, LORA_MEMORY = 2.0, 0.5
ERROR_LIMIT = 0.1
GIB = 2**30
Result = tuple[float, int, float] | str  # tokens a second, peak bytes and error, or why not


def _reason(error: Exception) -> str:
    traceback.print_exception(error)
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:100]}".replace("|", "/")


def run_job(cells: list[Cell], args: argparse.Namespace) -> Iterator[Result]:
    """Compiles, says so, and then gives each cell's result."""
    from grouped_moe_gemm.integrations.transformers import register

    register()
    model = new_model(args)

    def prepare(cell: Cell) -> Work | str:
        try:
            return Work(model, cell, args)
        except Exception as error:
            model.zero_grad()
            return _reason(error)

    ready = {cell: prepare(cell) for cell in cells if cell.mode == "compiled"}
    yield "ready"
    for cell in cells:
        work = ready.pop(cell, None) or prepare(cell)
        try:
            result = work if isinstance(work, str) else (*work.measure(), work.error)
        except Exception as error:
            result = _reason(error)
        del work
        yield result


def run_lora(cell: Cell, args: argparse.Namespace) -> Result:
    """On a model of its own, which is gone before the next one is built."""
    from grouped_moe_gemm.integrations.transformers import register

    register()
    try:
        work = Work(new_lora_model(cell, args), cell, args)
        result: Result = (*work.measure(), work.error)
        del work
    except Exception as error:
        result = _reason(error)
    gc.collect()
    return result


def judge_lora(results: list[Any], args: argparse.Namespace) -> bool:
    """Prints how `LORA_CELLS` compare. Only a GPU has targets."""
    if any(isinstance(one, str) or not one[2] < ERROR_LIMIT for one in results):
        return False
    if args.device != "cuda":
        return True
    (rate, peak, _), met = results[0], []
    print(f"\nA LoRA step by PEFT on grouped_mm: {1e3 * args.tokens / rate:.1f} ms")
    for cell, (our_rate, our_peak, _) in zip(LORA_CELLS[1:], results[1:], strict=True):
        speed_up, share = our_rate / rate, our_peak / peak
        if cell.base == "bf16":
            target, meets = f"at least {LORA_SPEED_UP:g} times as fast", speed_up >= LORA_SPEED_UP
        else:
            target, meets = f"under {LORA_MEMORY:.0%} of the memory", share < LORA_MEMORY
        print(
            f"Ours on {cell.base}: {1e3 * args.tokens / our_rate:.1f} ms, {speed_up:.2f} times as "
            f"fast, in {share:.0%} of the memory. {'Met' if meets else 'MISSED'}: {target}"
        )
        met.append(meets)
    return all(met)


def _serve(pipe: Any, cells: list[Cell], args: argparse.Namespace) -> None:
    loader.load_backend(args.backend, args.artifact)
    job = run_job(cells, args)
    pipe.send(next(job))
    pipe.recv()
    for result in job:
        pipe.send(result)
    pipe.poll(None)  # until it is closed: an exit would disturb the next process's times


def _receive(pipe: Any, process: Any, deadline: float) -> Result:
    try:
        if pipe.poll(max(0, deadline - time.monotonic())):
            return pipe.recv()
    except (EOFError, OSError):
        return "failed: its process ended"
    process.kill()
    return "failed: no answer within --timeout"


def run_together(jobs: list[list[Cell]], args: argparse.Namespace) -> Iterator[tuple[Cell, Result]]:
    if args.jobs == 1:
        torch.compiler.reset()
        job = run_job(jobs[0], args)
        next(job)
        yield from zip(jobs[0], job, strict=True)
        return
    # Left alone, each process would start a compiler on every core.
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(-(-3 * cores // (2 * len(jobs)))))
    context, workers = multiprocessing.get_context("spawn"), []
    for cells in jobs:
        pipe, other_end = context.Pipe()
        process = context.Process(target=_serve, args=(other_end, cells, args))
        process.start()
        other_end.close()
        workers.append((pipe, process))
    try:
        deadline = time.monotonic() + args.timeout
        states = [_receive(*worker, deadline) for worker in workers]
        for cells, (pipe, process), state in zip(jobs, workers, states, strict=True):
            if state == "ready":
                pipe.send("go")
            for cell in cells:
                deadline = time.monotonic() + args.timeout
                yield cell, _receive(pipe, process, deadline) if state == "ready" else state
    finally:
        for pipe, _ in workers:
            pipe.close()
        for _, process in workers:
            process.join(5)
            process.kill()


def _print_row(cell: Cell, result: Result, args: argparse.Namespace) -> None:
    size = f"batch {cell.batch}" if cell.part == "decode" else f"{args.tokens} tokens"
    if cell.part == "lora":
        size += f", {cell.base}"
    if isinstance(result, str):
        figures = f"{result} | |"
    else:
        rate, peak, error = result
        memory = f"{peak / GIB:.2f}" if args.device == "cuda" else "n/a"
        verdict = "" if error < ERROR_LIMIT else " DISAGREES"
        figures = f"{rate:,.0f} | {memory} | {error:.4f}{verdict}"
    print(f"| {cell.part}, {size} | {cell.mode} | {cell.implementation} | {figures} |", flush=True)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, default="source")
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32], help="for decoding")
    parser.add_argument("--tokens", type=int, default=4096, help="for prefill and training")
    parser.add_argument("--jobs", type=int, default=8, help="processes at once; 1 starts none")
    parser.add_argument("--timeout", type=float, default=300, help="seconds to wait for a process")
    parser.add_argument(
        "--copies-gib", type=float, default=32, help="skip batched_mm where it would copy more"
    )
    parser.add_argument("--compiler", default="inductor", help="torch.compile's back end")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a toy's sizes, for a dry run")
    args = parser.parse_args(argv)
    if min(args.layers, args.jobs, args.tokens - 1, *args.batches) < 1:
        parser.error("--layers, --jobs and --batches must be at least 1, and --tokens at least 2")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; for a dry run, pass --device cpu --tiny")
    load_backend(parser, args)
    return args


def _job_of(cell: Cell) -> tuple[str, ...]:
    return () if cell.mode == "eager" else (cell.part, cell.implementation)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    cells = [
        Cell(part, batch, mode, implementation)
        for mode in args.modes
        for part in args.parts
        if part != "lora"
        for implementation in args.implementations
        for batch in (args.batches if part == "decode" else [1])
    ]
    print("| Work | Mode | Experts | Tokens a second | Peak GiB | Error of logits |")
    print("|---|---|---|--:|--:|--:|", flush=True)
    lora = []
    for cell in LORA_CELLS if "lora" in args.parts else ():  # while nothing else holds memory
        lora.append(run_lora(cell, args))
        _print_row(cell, lora[-1], args)
    too_large = [cell for cell in cells if copied_bytes(cell, args) > args.copies_gib * GIB]
    for cell in too_large:
        _print_row(cell, f"skipped: would copy {copied_bytes(cell, args) / GIB:,.0f} GiB", args)
    fitting = [cell for cell in cells if cell not in too_large]
    jobs, sound = [list(job) for _, job in groupby(fitting, _job_of)], True
    for first in range(0, len(jobs), args.jobs):
        for cell, result in run_together(jobs[first : first + args.jobs], args):
            _print_row(cell, result, args)
            failed = isinstance(result, str)
            sound &= cell.implementation != OURS if failed else float(result[2]) < ERROR_LIMIT
    if lora:
        sound &= judge_lora(lora, args)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
