"""Checks an entry of a `text` block: a signature, an error message or a formula."""

import inspect
import re
from functools import partial, reduce
from pathlib import Path

import pytest
import torch
from checkpoint_cases import separate_layer, write
from doc_pages import PAGES, blocks, statements

import grouped_moe_gemm as gmg
from grouped_moe_gemm._diagnostics.check_mode import checked_values
from grouped_moe_gemm.checkpoints import Checkpoint

# How the entries start that no code here can run, since they are mathematics.
NOT_CODE = (
    "out[token] = Σ",
    "e = tile_expert[r // tile_rows]",
    "out[r, n] = bf16(",
)
ENTRIES = [entry for page in PAGES for block in blocks(page, "text") for entry in statements(block)]

_CALL = re.compile(r"([\w.]+)\((.*?)\)(?: +->.*)?")
_RUN = re.compile(r"(\w+) = \((.*)\)")  # a name for several arguments of a raw op
_RUNS = {match[1]: match[2] for entry in ENTRIES if (match := _RUN.fullmatch(entry))}


def _named(name):
    """What a page means by `name`. A leading dot is a method of `Checkpoint`."""
    if name == "layer":
        return partial(gmg.MoE.forward, None)
    if name.startswith("."):
        return partial(getattr(Checkpoint, name[1:]), None)
    for module in (gmg, gmg.distributed, gmg.checkpoints):
        if name.partition(".")[0] in module.__all__:
            return reduce(getattr, name.split("."), module)
    return None


def _forms(parameters):
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


def _function(function, listed):
    real = list(inspect.signature(function).parameters.values())
    stub = eval(f"lambda {listed}: None", {"torch": torch})
    shown = list(inspect.signature(stub).parameters.values())
    if shown[-1].kind == shown[-1].VAR_KEYWORD:  # which stands for all the other keywords
        shown.pop()
        assert {p.kind for p in real[len(shown) :]} <= {real[0].KEYWORD_ONLY, real[0].VAR_KEYWORD}
        real = real[: len(shown)]
    assert _forms(shown) == _forms(real)


def _raw_op(op, listed):
    def spelled_out(match):
        name = match[1].removeprefix("routing.")
        return _RUNS.get(name, f"{name}, {name}_scale, {name}_row_scale")

    real = [
        f"{argument.name}={argument.default_value}"
        if argument.has_default_value()
        else argument.name
        for argument in op._schema.arguments
    ]
    assert re.sub(r"\*([\w.]+)", spelled_out, listed).split(", ") == real


def _run_of_arguments(name):
    """The raw ops that use it check its contents."""
    assert any(re.search(rf"\*(routing\.)?{name}\b", entry) for entry in ENTRIES)


def _layers(entry):
    name = "model.layers.3.mlp.experts"
    assert list(Checkpoint(write(Path("layers"), separate_layer(name))).layers) == [name]


def _swizzle(formula):
    r, b = torch.arange(200)[:, None], torch.arange(12)
    linear = torch.randint(1, 127, (200, 12), dtype=torch.uint8)
    places = eval(formula.replace("·", "*"), {"r": r, "b": b, "C": 3})
    assert torch.equal(gmg.swizzle_scales(linear)[places], linear)


def _odd_n():
    codes, scales, _ = gmg.quantize_nvfp4(torch.randn(16, 64))
    weight, weight_scales, alpha = gmg.quantize_nvfp4(torch.randn(1, 68, 64))
    experts = torch.zeros(1, dtype=torch.int32)
    gmg.grouped_nvfp4_gemm_bf16(codes, weight, scales, weight_scales, alpha, experts, tile_rows=16)


def _stray_id():
    hidden, w13, w2 = (torch.ones(s).bfloat16() for s in ((4, 32), (4, 64, 32), (4, 32, 32)))
    ids = torch.tensor([[0, 1], [0, 1], [0, 1], [0, 99]])
    with checked_values():
        gmg.fused_experts(hidden, w13, w2, torch.ones(4, 2), ids)


def _misshapen_expert():
    layer = "model.layers.1.mlp.experts"
    tensors = separate_layer(layer, sizes=(4, 32, 64))
    tensors[f"{layer}.3.up_proj.weight"] = tensors[f"{layer}.3.up_proj.weight"][:16]
    Checkpoint(write(Path("qwen"), tensors, shards=3)).read_experts(0)


def _message(provoke, message):
    with pytest.raises(ValueError) as raised:
        provoke()
    assert str(raised.value) == message


_BY_START = {
    ".layers": _layers,
    "((r // 128)": _swizzle,
    "weight: N must": partial(_message, _odd_n),
    "topk_ids: must": partial(_message, _stray_id),
    "qwen/model-": partial(_message, _misshapen_expert),
}


def check_of(entry):
    """A function that checks the entry, or None for an unknown one. It may write files."""
    for start, check in _BY_START.items():
        if entry.startswith(start):
            return partial(check, entry)
    if run := _RUN.fullmatch(entry):
        return partial(_run_of_arguments, run[1])
    if (call := _CALL.fullmatch(entry)) and (target := _named(call[1])):
        return partial(_raw_op if hasattr(target, "_schema") else _function, target, call[2])
    return None
