"""The layer stays right when vLLM changes its weights, also under a captured graph."""

import pytest
import torch
from expert_cases import SCHEMES, E
from vllm_layers import (
    DEVICE,
    Checkpoint,
    addresses,
    calls_of,
    choose_reload_mode,
    fused_moe,
    replayable,
)

import grouped_moe_gemm as gmg


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("mode", ["auto", "layerwise"])
def test_a_reload(scheme, mode, monkeypatch):
    choose_reload_mode(mode, scheme, monkeypatch)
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


def map_and_record(topk_ids, logical_to_physical_map, logical_replica_count, expert_load_view, **_):
    """Stands in for vLLM's Triton kernel on the CPU."""
    ids = topk_ids.long()
    replica = torch.arange(len(ids))[:, None] % logical_replica_count[ids]
    physical = logical_to_physical_map[ids, replica]
    expert_load_view += physical.flatten().bincount(minlength=len(expert_load_view))
    return physical.to(topk_ids.dtype)


@pytest.mark.parametrize("inner_gate", [True, False])
def test_load_balancing_maps_and_counts_our_routers_choice(inner_gate, monkeypatch):
    if DEVICE.type == "cpu":
        name = "eplb_map_to_physical_and_record"
        monkeypatch.setattr(fused_moe.router.base_router, name, map_and_record, raising=False)
    checkpoint, groups = Checkpoint(), {"num_expert_group": 4, "topk_group": 2}
    served = checkpoint.serve(
        inner_gate=inner_gate, enable_eplb=True, num_redundant_experts=2, use_grouped_topk=True,
        **groups,
    )  # fmt: skip
    assert ("router and experts" if inner_gate else "top-k and experts") in served.log[0]

    # Experts 0 and 1 were loaded twice. Then each copy moves three places on.
    for rows in served.runner.routed_experts.get_expert_weights():
        rows.data.copy_(rows.data.roll(3, 0))
    places = torch.tensor([[e + 3, e + E + 3] for e in range(E)], device=DEVICE) % (E + 2)
    places[2:, 1] = -1
    load = torch.zeros(1, E + 2, dtype=torch.int32, device=DEVICE)
    served.runner.set_eplb_state(0, load, places[None], (places >= 0).sum(1)[None])
    state = served.runner.router.eplb_state
    state.should_record_tensor = torch.tensor(True, device=DEVICE)
    state.num_unpadded_tokens_tensors = [torch.tensor(40, dtype=torch.int32, device=DEVICE)]

    hidden, routing = checkpoint.hidden(40), gmg.Routing(2, num_groups=4, top_groups=2)
    with calls_of("_runner", "fused_experts") as calls:
        got = served(hidden)
    with served.step():
        logits = None if inner_gate else served.model.gate(hidden.to(DEVICE))[0].cpu()
    checkpoint.check(got, hidden, routing, logits)
    ids = calls.fused_experts.call_args.args[4]
    assert load[0].tolist() == ids.flatten().bincount(minlength=E + 2).tolist()
    assert load[0, places[:2]].all(), "a replica got no token"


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
