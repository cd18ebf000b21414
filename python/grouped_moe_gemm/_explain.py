"""Asks the planner what a call would launch, and why."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from . import _C, _masked, _moe
from ._activations import activation_arguments
from ._autograd.common import any_autocast
from ._gemm import experts, grouped, scaled
from ._layer_checks import new_result, result_dtype
from ._precision import narrowed, new_blocks
from ._quantize import new_fp8
from ._routing import arguments_of
from ._runtime.arguments import WEIGHTS, Block, Rule
from ._runtime.library import _operator, check_but_layouts, pack_one, refused_layout, require_tensor
from ._shared import block_of, check_interleavable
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
class Launch:
    """One kernel launch. With `pdl` it may start before the previous kernel has ended."""

    kernel: str
    blocks: tuple[int, int, int]
    threads: int
    shared_bytes: int
    cluster: int
    pdl: bool

    def __str__(self) -> str:
        parts = [f"{math.prod(self.blocks):,} x {self.threads} threads"]
        parts += [f"{self.shared_bytes:,} shared bytes"] * (self.shared_bytes > 0)
        parts += [f"clusters of {self.cluster}"] * (self.cluster > 1) + ["PDL"] * self.pdl
        return f"{self.kernel}: {', '.join(parts)}"


@dataclass(frozen=True)
class Explanation:
    """What `explain` found.

    `steps` is the wrapper's work before the raw op, and `launches` are that op's. For a GEMM,
    `candidates` are the kernels that can run it, best first.
    """

    problem: str
    gpu: str
    steps: tuple[str, ...]
    candidates: tuple[Candidate, ...]
    launches: tuple[Launch, ...] = ()

    @property
    def kernel(self) -> str | None:
        """The kernel of a GEMM. None for a layer, and where there is no work."""
        return self.candidates[0].kernel if self.candidates else None

    def __str__(self) -> str:
        lines = [f"Problem: {self.problem}", f"GPU: {self.gpu}"]
        lines += [f"First: {step}" for step in self.steps]
        if self.launches and not self.candidates:
            return "\n".join([*lines, "Launches:", *(f"  {launch}" for launch in self.launches)])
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


def plan_of(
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
            (plan,) = _C.explain(partial(op, *starmap(_with_address, enumerate(args))))
            break
        except ValueError as error:
            refused = refused_layout(error)
            if refused is None:
                raise
        repack(args, names.index(refused))
        steps.append(f"{refused} is copied, since the kernels do not take its layout")
    problem, gpu, candidates, launches = plan
    return Explanation(
        problem,
        gpu,
        tuple(steps),
        (*starmap(Candidate, candidates),),
        (*starmap(Launch, launches),),
    )


def _conversions(names: Sequence[str], given: Sequence[Any], cast: Sequence[Any]) -> list[str]:
    changes = zip(names, given, cast, strict=True)
    cause = "autocast" if any_autocast() else "the wrapper"
    return [
        f"{cause} converts {name} to {new.dtype}" for name, old, new in changes if new is not old
    ]


def _plan_grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Explanation:
    grouped.check_accumulate(accumulate, out)
    steps = []
    if out is None:
        given = a, b, bias
        a, b, bias = grouped.autocast(*given)
        steps = _conversions(("a", "b", "bias"), given, (a, b, bias))
        out = grouped.new_result(a, b, offs, grouped.result_dtype(a, out_dtype))
    elif out_dtype is not None:
        grouped.require_out_dtype(out, out_dtype)
    return plan_of("grouped_mm_out", (a, b, offs, bias, out, accumulate), steps)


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
    return plan_of("scaled_grouped_mm_out", args, repack=scaled.repack)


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
        return plan_of("moe_group_gemm_out", (input, *rest))
    block = experts.checked_block(input, weight, out)
    runs = "each row" if block is None else f"each {block} values"
    if experts.multiplies_in_fp8(raw):
        step = f"input is quantised to FP8, with a scale for {runs}"
        return plan_of("_moe_group_gemm_fp8_out", (*new_fp8(input, block), *rest), [step])
    step = f"input is rounded through FP8, with a scale for {runs}, and multiplied in 16 bits"
    return plan_of("moe_group_gemm_out", (input.new_empty(input.shape), *rest), [step])


def _plan_layer(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Explanation:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    given, name = call.arguments, f"{function.__name__}_out"
    block = block_of(
        given.get("shared"), given["batch_invariant"], given["interleaved"], given.get("lora")
    )
    operands, precision = ("hidden", "w13", "w2", *Block._fields), given.get("precision")
    before = given["hidden"], given["w13"], given["w2"]
    scale, out = given.get("hidden_scale"), given["out"]
    *three, cast, _ = narrowed(*before, block, precision, out is None, scale)
    steps = _conversions(operands, (*before, *block), (*three, *cast))
    given |= zip(operands, (*three, *cast), strict=True)
    dtype = result_dtype(given["hidden"], scale, given.get("out_dtype"), out)
    if out is None:
        given["out"] = new_result(given["hidden"], dtype)
    if given["interleaved"]:
        check_interleavable(given["w13"])
    given = {"apply_router_weight_on_input": False, "expert_map": None} | given
    for key in ("w13", "w2"):
        parts = key, f"{key}_scale", f"{key}_row_scale"
        given |= zip(parts, operand_of(key, given[key]), strict=True)
    fields = "activation", "limit", "alpha", "up_offset"
    given |= zip(fields, activation_arguments(given["activation"]), strict=True)
    if "routing" in given:
        given |= zip(Rule._fields, arguments_of(given["routing"]), strict=True)
    names = [argument.name for argument in _operator(name)._schema.arguments]
    if precision:  # the call checks its arguments before it quantises them
        placed = (_with_address(index, given[key]) for index, key in enumerate(names))
        check_but_layouts(_operator(f"_validate_{name}"), *placed)
        given["quantize_activations"] = True
        for key in (key for key in WEIGHTS if given[key] is not None):
            given[key], given[f"{key}_scale"] = new_blocks(given[key])
            steps.append(f"{key} is quantised to FP8, with a scale for each 128 by 128 values")
    return plan_of(name, [given[key] for key in names], steps)


_PLANNERS: dict[Callable[..., Tensor], Callable[..., Explanation]] = {
    grouped.grouped_mm: _plan_grouped_mm,
    scaled.scaled_grouped_mm: _plan_scaled_grouped_mm,
    experts.moe_group_gemm: _plan_moe_group_gemm,
    _moe.fused_experts: partial(_plan_layer, _moe.fused_experts),
    _masked.masked_experts: partial(_plan_layer, _masked.masked_experts),
    _moe.fused_moe: partial(_plan_layer, _moe.fused_moe),
}


def explain(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says what `function(*args, **kwargs)` would launch without gradients. It multiplies nothing.

    `function` is `grouped_mm`, `scaled_grouped_mm`, `moe_group_gemm`, `fused_experts`,
    `masked_experts` or `fused_moe`. The answer is for the tensors' GPU, or for an H100 if they are
    CPU or meta tensors.
    """
    if not callable(function) or function not in _PLANNERS:
        names = ", ".join(known.__name__ for known in _PLANNERS)
        raise ValueError(f"function: must be one of {names}; got {function!r}")
    with torch.no_grad():
        return _PLANNERS[function](*args, **kwargs)
