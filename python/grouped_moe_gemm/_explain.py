"""Asks the planner which kernel a call would run, and why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from . import _C
from ._gemm import experts, grouped, scaled
from ._quantize import new_fp8
from ._runtime.library import _operator, pack_one, refused_layout, require_tensor
from ._weights import Fp8Weight, Weight, operand_of

_RUNNERS_UP = 3
_META_BYTES = 1 << 44


@dataclass(frozen=True)
class Candidate:
    """A kernel that can run the problem. `microseconds` is the cost model's estimate."""

    kernel: str
    microseconds: float
    detail: str


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. `steps` is the work before the kernel; `candidates` are best first."""

    problem: str
    gpu: str
    steps: tuple[str, ...]
    candidates: tuple[Candidate, ...]

    @property
    def kernel(self) -> str | None:
        """The kernel that runs, or None where there is no work."""
        return self.candidates[0].kernel if self.candidates else None

    def __str__(self) -> str:
        lines = [f"Problem: {self.problem}", f"GPU: {self.gpu}"]
        lines += [f"First: {step}" for step in self.steps]
        if not self.candidates:
            return "\n".join([*lines, "Kernel: none, since there is no work"])
        count, shown = len(self.candidates), self.candidates[: 1 + _RUNNERS_UP]
        if count == 1:
            reason = "the only one that can run this"
        elif all(shown[0].microseconds <= c.microseconds for c in self.candidates):
            reason = f"the least estimated time of the {count} that can run this"
        else:
            reason = "so that the bits are those of a contiguous copy of the weights"
        lines.append(f"Kernel: {self.kernel}, {reason}")
        width = max(len(c.kernel) for c in shown)
        lines += [f"  {c.kernel:{width}} {c.microseconds:9,.1f} us  {c.detail}" for c in shown]
        return "\n".join(lines)


def _with_address(index: int, argument: Any) -> Any:
    """Moves a meta tensor to an address of its own, since the planner takes null for absent."""
    if not isinstance(argument, Tensor) or not argument.is_meta:
        return argument
    span = _META_BYTES // argument.element_size()
    first = (index + 1) * span + argument.storage_offset()
    return argument.new_empty(first + span).as_strided(argument.shape, argument.stride(), first)


def _plan(
    name: str,
    given: Sequence[Any],
    steps: Sequence[str] = (),
    repack: Callable[[list[Any], int], None] = pack_one,
) -> Explanation:
    """Plans the raw op `name`, with a copy for each layout that it refuses, as its wrapper does."""
    op = _operator(f"_plan_{name}")
    names, args, steps = [argument.name for argument in op._schema.arguments], [*given], [*steps]
    while True:
        try:
            op(*starmap(_with_address, enumerate(args)))
            break
        except ValueError as error:
            refused = refused_layout(error)
            if refused is None:
                raise
        repack(args, names.index(refused))
        steps.append(f"{refused} is copied, since the kernels do not take its layout")
    plan = _C.last_plan()
    candidates = tuple(Candidate(c.kernel, c.microseconds, c.detail) for c in plan.candidates)
    return Explanation(plan.problem, plan.gpu, tuple(steps), candidates)


def _plan_grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Explanation:
    steps = []
    if out is None:
        given = a, b, bias
        a, b, bias = grouped.autocast(*given)
        for name, before, after in zip(("a", "b", "bias"), given, (a, b, bias), strict=True):
            if after is not None and after is not before:
                steps.append(f"autocast converts {name} to {after.dtype}")
        out = grouped.new_result(a, b, offs, grouped.result_dtype(a, out_dtype))
    elif out_dtype is not None:
        grouped.require_out_dtype(out, out_dtype)
    return _plan("grouped_mm_out", (a, b, offs, bias, out), steps)


def _plan_scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = torch.bfloat16,
    use_fast_accum: bool = False,
    out: Tensor | None = None,
) -> Explanation:
    if out is None:
        out = grouped.new_result(a, b, offs, scaled.result_dtype(out_dtype))
    elif out_dtype is not torch.bfloat16 and out_dtype is not None:
        grouped.require_out_dtype(out, out_dtype)
    args = a, b, scale_a, scale_b, offs, bias, use_fast_accum, out
    return _plan("scaled_grouped_mm_out", args, repack=scaled.repack)


def _plan_moe_group_gemm(
    input: Tensor,
    weight: Weight,
    expert_counts: Tensor | None,
    *,
    quantize_activations: bool | None = False,
    out: Tensor | None = None,
) -> Explanation:
    raw = operand_of("weight", weight)
    require_tensor("input", input)
    out = experts.new_result(input, raw[0]) if out is None else out
    rest = *raw, expert_counts, out
    if quantize_activations is None and isinstance(weight, Fp8Weight):
        quantize_activations = experts.fp8_is_faster(input, weight)
    if not quantize_activations:
        return _plan("moe_group_gemm_out", (input, *rest))
    block = experts.activation_block(input, weight, out)
    runs = "each row" if block is None else f"each {block} values"
    if experts.multiplies_in_fp8(raw):
        step = f"input is quantised to FP8, with a scale for {runs}"
        return _plan("_moe_group_gemm_fp8_out", (*new_fp8(input, block), *rest), [step])
    step = f"input is rounded through FP8, with a scale for {runs}, and multiplied in 16 bits"
    return _plan("moe_group_gemm_out", (input.new_empty(input.shape), *rest), [step])


_PLANNERS: dict[Callable[..., Tensor], Callable[..., Explanation]] = {
    grouped.grouped_mm: _plan_grouped_mm,
    scaled.scaled_grouped_mm: _plan_scaled_grouped_mm,
    experts.moe_group_gemm: _plan_moe_group_gemm,
}


def explain(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which kernel `function(*args, **kwargs)` would run, and why. It multiplies nothing.

    `function` is `grouped_mm`, `scaled_grouped_mm` or `moe_group_gemm`. The answer is for the
    tensors' GPU, or for an H100 if they are CPU or meta tensors.
    """
    if not callable(function) or function not in _PLANNERS:
        raise ValueError(
            f"function: must be grouped_mm, scaled_grouped_mm or moe_group_gemm; got {function!r}"
        )
    with torch.no_grad():
        return _PLANNERS[function](*args, **kwargs)
