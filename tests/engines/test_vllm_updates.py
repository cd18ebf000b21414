"""The layer stays right when vLLM changes its weights, also under a captured graph."""

import pytest
import torch
from expert_cases import SCHEMES, E
from vllm_layers import DEVICE, IS_OLD, Checkpoint


def replayable(served, hidden):
    """A function that runs the layer on `hidden`'s present values: on a GPU, as a graph."""
    if DEVICE.type == "cpu":
        return lambda: served(hidden)
    graph = torch.cuda.CUDAGraph()
    with served.step(), torch.cuda.graph(graph):
        result = served.model(hidden)
    return lambda: graph.replay() or result


def addresses(served):
    return {name: parameter.data_ptr() for name, parameter in served.model.named_parameters()}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("mode", ["auto", "layerwise"])
def test_a_reload(scheme, mode, monkeypatch):
    if mode == "auto" and IS_OLD:
        pytest.skip("this vLLM always reloads layer by layer")
    if mode == "layerwise" and scheme == "compressed-fp8-tensor":
        pytest.skip("vLLM's own loader compares this scheme's input scales on the meta device")
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first = Checkpoint(scheme)
    served, hidden = first.serve(), first.hidden(8).to(DEVICE)
    run, before = replayable(served, hidden), addresses(served)
    first.check(run(), hidden.cpu())
    for later in (Checkpoint(scheme), Checkpoint(scheme)):
        served.reload(later.tensors)
        assert addresses(served) == before
        later.check(run(), hidden.cpu())
        later.check(served(hidden), hidden.cpu())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts_that_load_balancing_moves(scheme):
    checkpoint = Checkpoint(scheme)
    served, hidden = checkpoint.serve(), checkpoint.hidden(8).to(DEVICE)
    run, order = replayable(served, hidden), torch.arange(E).roll(3)
    for rows in served.runner.routed_experts.get_expert_weights():
        rows = rows.data.view(torch.uint8)
        rows.copy_(rows[order])
    experts = checkpoint.experts
    experts.w13, experts.w2 = experts.w13[order], experts.w2[order]
    checkpoint.check(run(), hidden.cpu())


@pytest.mark.parametrize("scheme", ["16-bit", "fp8-block", "modelopt-nvfp4"])
def test_a_padded_batch_whose_padding_holds_anything(scheme):
    checkpoint = Checkpoint(scheme)
    served, hidden = checkpoint.serve(), checkpoint.hidden(16).to(DEVICE)
    run = replayable(served, hidden)
    for tokens in (9, 15):
        real = checkpoint.hidden(tokens)
        hidden[:tokens], hidden[tokens:] = real, torch.nan
        checkpoint.check(run()[:tokens], real)


@pytest.mark.parametrize("inner_gate", [True, False])
def test_rows_that_vllm_marks_as_padding_visit_no_expert(inner_gate, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")
    checkpoint = Checkpoint()
    served, hidden = checkpoint.serve(inner_gate=inner_gate), checkpoint.hidden(16)
    got = served(hidden, is_padding=torch.arange(32, device=DEVICE) >= 9)
    assert torch.equal(got[:9], served(hidden)[:9]) and not got[9:].any()


@pytest.mark.gpu
def test_scratch_memory_is_in_the_profile_and_is_given_back():
    checkpoint = Checkpoint()
    served, hidden = checkpoint.serve(), checkpoint.hidden(4096).to(DEVICE)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    served(hidden)
    assert torch.cuda.max_memory_allocated() - before > 4 * hidden.nbytes
    assert torch.cuda.memory_allocated() == before


def test_torch_compile_sees_one_operator():
    checkpoint, graphs = Checkpoint("modelopt-nvfp4"), []
    served, hidden = checkpoint.serve(), checkpoint.hidden(8)
    compiled = torch.compile(
        served.model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    with served.step():
        checkpoint.check(compiled(hidden.to(DEVICE, copy=True)), hidden)
    assert "moe_forward" in graphs[0].code and "grouped_moe_gemm" not in graphs[0].code
