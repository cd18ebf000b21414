"""What the routing and expert functions refuse, and which views they take."""

from dataclasses import replace

import pytest
import torch
from call_cases import (
    CALLS,
    SHARED,
    arguments,
    assert_same_results,
    call,
    each,
    every_call,
    parts,
    raw_arguments,
    raw_op,
)
from checking import misaligned, strided
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from weight_cases import random_weight

import grouped_moe_gemm as gmg


def tensor_names(given):
    return [name for name, value in given.items() if torch.is_tensor(value)]


def assert_refused(function, given, named, **changes):
    out = each(torch.zeros_like, call(function, given))
    with pytest.raises(ValueError, match=rf"^{named}: "):
        call(function, given | {"out": out}, **changes)
    assert not any(part.any() for part in parts(out))


def rule(**changes):
    return lambda routing: replace(routing, **changes)


def vector(name, change):
    return lambda routing: replace(routing, **{name: change(getattr(routing, name))})


BAD_ROUTING = [
    ("routing", lambda _: 2, "routing"),
    ("routing", rule(top_k=5), "top_k"),
    ("routing", rule(num_groups=3), "num_groups"),
    ("routing", rule(num_groups=4), "top_k"),
    ("routing", vector("selection_bias", lambda t: t[:3]), "selection_bias"),
    ("routing", vector("logit_bias", Tensor.double), "logit_bias"),
    ("routing", vector("scale", lambda t: t[None]), "expert_scale"),
]
BAD_LAYER = [
    ("hidden", Tensor.float),
    ("hidden", lambda t: t[0, 0]),
    ("w13", Tensor.half),
    ("w13", lambda t: t[0]),
    ("w13", lambda t: t[:, :-1]),
    ("w13", lambda t: t[..., :-8]),
    ("w13", lambda t: None),
    ("w2", lambda t: t[:3]),
    ("w2", lambda t: t[0]),
    ("w2", lambda t: t.mT),
    ("w2", lambda t: [t]),
    ("w13_bias", lambda t: t[:, :64]),
    ("w2_bias", Tensor.half),
    ("expert_map", lambda t: t[None]),
    ("activation", lambda _: "relu"),
    ("activation", lambda _: torch.nn.SiLU()),
    ("activation", lambda _: "relu2", "w2"),
    ("quantize_activations", lambda _: True),
]
BAD = {
    "dsv3_router_gemm": [
        ("hidden_states", Tensor.float),
        ("router_weights", Tensor.half),
        ("router_weights", lambda t: t[:, :-1]),
        ("router_weights", lambda t: t[None]),
        ("out_dtype", lambda _: torch.float32, "out"),
    ],
    "select_experts": [
        *BAD_ROUTING,
        ("logits", lambda t: t[0, 0]),
        ("logits", lambda t: t.new_zeros(5, 4097)),
    ],
    "route": [*BAD_ROUTING, ("logits_out", lambda _: torch.zeros(5, 4).half(), "logits")],
    "moe_group_gemm": [
        ("input", lambda t: t[0]),
        ("input", lambda t: t[:, :-1]),
        ("input", lambda t: t[None]),
        ("weight", lambda t: t.to(torch.float8_e4m3fn)),
        ("weight", lambda t: t[:1].expand(4097, -1, -1)),
        ("expert_counts", lambda t: t[:3]),
        ("expert_counts", lambda t: None),
        ("quantize_activations", lambda _: True),
    ],
    "fused_experts": [
        *BAD_LAYER,
        ("topk_ids", lambda t: t[:4]),
        ("topk_ids", lambda t: t[:, :0]),
        ("topk_ids", lambda t: t.repeat(1, 17)),
        ("topk_weights", lambda t: t[:, :1]),
        ("topk_weights", Tensor.half),
    ],
    "fused_moe": [*BAD_LAYER, *BAD_ROUTING, ("expert_map", lambda t: t[:3])],
    "masked_experts": [
        *(bad for bad in BAD_LAYER if bad[0] != "expert_map"),
        ("hidden", lambda t: t[:3]),
        ("hidden", lambda t: t.flatten(0, 1)),
        ("expert_counts", lambda t: t[:3]),
        ("expert_counts", lambda t: t[:, None]),
        ("expert_counts", Tensor.tolist),
        ("out_dtype", lambda _: torch.float16, "out"),
    ],
}
BAD_SHARED = [
    ("shared_w13", lambda t: t[:, :-1]),
    ("shared_w13", lambda t: t[..., :-8]),
    ("shared_w13", lambda t: t[:, :32], "shared_w2"),
    ("shared_w2", lambda t: t.mT),
    ("shared_w2", Tensor.float),
    ("shared_gate", lambda t: t[None]),
    ("shared_gate", lambda t: t[:-1]),
    ("shared_gate", Tensor.half),
    ("batch_invariant", lambda _: "yes"),
]
BAD_FP8 = [
    ("hidden", Tensor.bfloat16),
    ("hidden", lambda t: t.view(torch.float8_e5m2)),
    ("hidden", lambda t: (t, t)),
    ("hidden_scale", lambda t: None),
    ("hidden_scale", lambda t: 0.5),
    ("hidden_scale", lambda t: t[..., 0]),
    ("hidden_scale", lambda t: t[1:]),
    ("hidden_scale", lambda t: t.mT),
    ("w13", Tensor.half),
    ("out_dtype", lambda _: torch.float16, "out"),
]
for function in CALLS:
    if "+" in function:
        name, _, extra = function.partition("+")
        BAD[function] = BAD_FP8 if extra == "fp8" else BAD[name] + BAD_SHARED


@every_call
def test_a_bad_argument_is_named_and_nothing_is_written(function, device):
    given = arguments(function, device)
    for name, change, *named in BAD[function]:
        assert_refused(function, given, *named or [name], **{name: change(given.get(name))})
    for name in tensor_names(given):
        assert_refused(function, given, name, **{name: given[name].double()})


@pytest.mark.parametrize("function", ["fused_experts+shared", "fused_moe+shared"])
def test_training_refuses_before_it_routes_or_gates(function, device):
    class NoLaunch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op.namespace != "grouped_moe_gemm" or "_validate_" in op.name(), op
            return op(*args, **kwargs or {})

    given = arguments(function, device)
    given["shared_gate"].requires_grad_()
    for name, change, *named in BAD[function]:
        bad = change(given.get(name))
        with NoLaunch(), pytest.raises(ValueError, match=rf"^{(named or [name])[0]}: "):
            call(function, given, **{name: bad})


@pytest.mark.parametrize("value", [1, None, "yes"])
@pytest.mark.parametrize("function", ["dsv3_router_gemm", "route", *CALLS[4:]])
def test_batch_invariant_is_a_bool_everywhere(function, value):
    assert_refused(function, arguments(function, "cpu"), "batch_invariant", batch_invariant=value)


@every_call
def test_a_tensor_on_another_device_is_refused(function, device):
    given = arguments(function, device)
    for name in tensor_names(given)[1:] or ["logits"]:
        elsewhere = given[name].to("meta" if device == "cpu" else "cpu")
        with pytest.raises(ValueError, match="must be on the device of"):
            call(function, given, **{name: elsewhere})


@every_call
def test_none_for_a_required_tensor_is_named(function):
    given = arguments(function, "cpu")
    for name in set(tensor_names(given)) - {"w13_bias", "w2_bias", "expert_map", SHARED[2]}:
        with pytest.raises(ValueError, match=rf"^{name.removeprefix('shared_')}: "):
            call(function, given, **{name: None})


@every_call
def test_a_wrong_output_is_refused(function, device):
    given = arguments(function, device)
    good = call(function, given)
    first, last = ("topk_weights", "topk_ids") if isinstance(good, tuple) else ("out", "out")
    assert_refused(function, given, first, out=each(Tensor.double, good))
    assert_refused(function, given, first, out=each(lambda t: t[1:], good))
    assert_refused(function, given, last, out=each(lambda t: t[:1].expand(t.shape), good))


@pytest.mark.parametrize("function", CALLS[4:])
def test_a_bad_workspace_or_an_overlap_is_refused(function, device):
    given = arguments(function, device)
    workspace = torch.zeros(1 << 16, dtype=torch.uint8, device=device)
    for bad in (
        workspace[:1000],
        workspace.float(),
        workspace[None],
        given["w2"].view(torch.uint8).view(-1),
    ):
        assert_refused(function, given, "workspace", workspace=bad)
    inside = workspace.view(torch.bfloat16)[: given["hidden"].numel()].view_as(given["hidden"])
    assert_refused(function, given, "out", out=inside, workspace=workspace)
    assert_refused(
        function, given, "out", out=given["w13"].view(-1)[: inside.numel()].view_as(inside)
    )
    assert_refused(function, given, "out", out=given["hidden"])


def test_options_that_contradict_the_weights_are_refused(device):
    given = arguments("fused_moe", device) | {"w13_bias": None}
    half = random_weight("nvfp4", 4, 64, 96, device).given
    joined = gmg.concat_gate_up(half, half).to(device)
    assert_refused("fused_moe", given, "interleaved", w13=joined, interleaved=True)
    assert_refused(
        "fused_moe", given, "interleaved", w13=half, activation="relu2", interleaved=True
    )
    wider = {"router_weight": given["router_weight"].repeat(2, 1), "routing": gmg.Routing(2)}
    assert_refused("fused_moe", given, "router_weight", **wider, expert_map=None)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *(("Routing", "top_k", value) for value in (0, 2.0, None)),
        ("Routing", "scoring", "tanh"),
        ("Routing", "num_groups", 0),
        ("Routing", "top_groups", 2),
        *(("Routing", "scale", value) for value in (torch.nan, None)),
        ("Routing", "selection_bias", [0.0]),
        ("Routing", "logit_bias", 1.0),
        *(("SwiGLU", "limit", value) for value in (0, torch.nan, "7")),
        ("SwiGLU", "alpha", torch.inf),
        ("SwiGLU", "up_offset", None),
        *(("SiTU", "beta", value) for value in (0, torch.inf, None)),
        *(("SiTU", "linear_beta", value) for value in (-1, torch.nan)),
        *(("SwiGLUStep", "limit", value) for value in (0, torch.inf, None)),
    ],
    ids=str,
)
def test_a_bad_rule_is_refused_when_it_is_made(kind, name, value):
    with pytest.raises(ValueError, match=rf"^{name}: "):
        getattr(gmg, kind)(**({"top_k": 2} if kind == "Routing" else {}) | {name: value})


VIEWS = {
    "misaligned": misaligned,
    "strided": strided,
    "spaced": lambda t: strided(t, 0),
    "padded": lambda t: torch.cat([t, t[..., :1]], -1)[..., :-1],
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda t: t[:1].expand(t.shape),
}


@every_call
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_of_an_input_gives_the_bits_of_its_contiguous_copy(function, view, device):
    def changed(given, change):
        new = {name: change(given[name]) for name in tensor_names(given)}
        if routing := given.get("routing"):
            vectors = ("scale", "selection_bias", "logit_bias")
            new["routing"] = replace(routing, **{v: change(getattr(routing, v)) for v in vectors})
        return new

    for tokens in (1, 5):
        views = changed(arguments(function, device, tokens), VIEWS[view])
        copies = changed(views, lambda t: t.clone(memory_format=torch.contiguous_format))
        want = call(function, changed(copies, Tensor.clone))
        assert_same_results(call(function, views), want)
        assert all(torch.equal(views[n].double(), copies[n].double()) for n in tensor_names(views))


@every_call
@pytest.mark.parametrize("view", ["misaligned", "strided", "transposed"])
def test_any_view_may_be_the_output(function, view, device):
    for tokens in (1, 5):
        given = arguments(function, device, tokens)
        want = call(function, given)
        out = each(lambda t: VIEWS[view](torch.zeros_like(t)), want)
        more = {}
        if function in CALLS[4:]:
            more["workspace"] = VIEWS[view](torch.zeros(1 << 15, dtype=torch.uint8, device=device))
        call(function, given, out=out, **more)
        assert_same_results(out, want)


@every_call
def test_a_raw_op_gives_the_wrappers_bits_and_refuses_what_the_wrapper_copies(function, device):
    given = arguments(function, device, format="mxfp4")
    want, op = call(function, given), raw_op(function)
    out = each(torch.zeros_like, want)
    first, *rest = raw_arguments(function, given, out)
    op(first, *rest)
    assert_same_results(out, want)
    with pytest.raises(ValueError, match="must be contiguous"):
        op(strided(first), *rest)
