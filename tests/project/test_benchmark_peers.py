"""What the benchmarks put around a peer's kernels, with plain torch in the kernels' place."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from _source_loader import ROOT

sys.path.insert(0, str(ROOT / "bench"))

from benchmarks import clocks, measuring, peers, plan
from benchmarks.cases import CASES
from benchmarks.formulas import expert_loop
from benchmarks.peers import glue, with_torch
from benchmarks.shapes import Model
from benchmarks.weights import random_weights

ODD = Model("odd", 160, 96, 8, 2)


def plain_experts(operands):
    def expert(e, rows, share):
        if operands.expert_map is not None and (e := int(operands.expert_map[e])) < 0:
            return torch.zeros_like(rows)
        gate, up = F.linear(rows, operands.w13.expert(e)).chunk(2, -1)
        return F.linear(F.silu(gate) * up, operands.w2.expert(e)) * share

    return lambda share, ids: expert_loop(operands.x.float(), share, ids, expert)


@pytest.fixture(autouse=True)
def torch_routes(monkeypatch):
    def route(x, router, top_k):
        top, ids = F.linear(x.float(), router.float()).topk(top_k)
        return top.softmax(-1), ids

    monkeypatch.setattr(glue, "softmax_route", lambda *arguments: partial(route, *arguments))


@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8-row", "nvfp4", "mxfp4", "int4-g32"])
def test_weights_know_their_shape_in_values(format):
    assert random_weights(format, 3, 32, 64).shape == (3, 32, 64)


def test_a_padded_layer_has_whole_tiles_and_the_same_result():
    case, seen = CASES["layer"](ODD, "mxfp4", 7), []
    call = glue.as_padded_layer(lambda o: seen.append(o) or plain_experts(o), case, 256, 128)
    assert (seen[0].w13.shape, seen[0].w2.shape) == ((8, 256, 256), (8, 256, 128))
    assert case.check(call.unpad(call()), ours=False) < 1e-5


def test_a_rank_gets_global_ids_and_their_map():
    case, seen = CASES["rank"](ODD, "nvfp4", 40), []
    call = glue.as_rank(lambda o: seen.append(o) or plain_experts(o), case)
    assert (seen[0].local_experts, seen[0].all_experts) == (8, 64)
    assert case.check(call(), ours=False) < 1e-5


def test_a_peer_without_a_kernel_or_the_models_routing_stays_out():
    assert glue.as_layer(lambda o: None, CASES["layer"](ODD, "bf16", 2)) is None
    sigmoid = CASES["layer"](Model("sigmoid", 160, 96, 8, 2, "sigmoid"), "mxfp4", 2)
    assert glue.as_padded_layer(plain_experts, sigmoid, 256, 128) is None


def outcome_of(forms, monkeypatch):
    """`forms` maps a name to a factor on the right result and a made-up time, or to None."""

    class Form(SimpleNamespace):
        def __call__(self):
            return self.result

    def layer(case):
        return {n: f and Form(result=f[0] * case.expected, us=f[1]) for n, f in forms.items()}

    monkeypatch.setattr(with_torch, "layer", layer)
    monkeypatch.setattr(clocks, "eager_us", lambda call, device: call.us)
    record = measuring.measure(plan.Row("layer", ODD, "bf16", 3), ["torch"], "cpu", print)
    return record["contenders"].get("torch")


def test_a_peers_fastest_form_counts(monkeypatch):
    got = outcome_of({"a": (1, 5.0), "b": (1.01, 3.0), "c": None, "d": (1, 4.0)}, monkeypatch)
    assert (got["form"], got["us"], got["error"]) == ("b", 3.0, 0.01)
    assert outcome_of({"a": None}, monkeypatch) is None


def test_one_wrong_form_fails_its_peer(monkeypatch):
    got = outcome_of({"a": (1, 5.0), "b": (2, 3.0)}, monkeypatch)
    assert list(got) == ["failed"] and "relative error" in got["failed"]


def test_every_peer_has_its_adapters_a_style_and_a_line_in_the_docs():
    plots = pytest.importorskip("benchmarks.plots")
    page = (ROOT / "docs" / "reference" / "benchmarks.md").read_text()
    files = {path.stem for path in (ROOT / "bench" / "benchmarks" / "peers").glob("with_*.py")}
    assert files == {f"with_{peer}" for peer in peers.PEERS}
    assert all(peer in plots._STYLES and f"| `{peer}` |" in page for peer in peers.PEERS)
