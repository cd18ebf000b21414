"""Load balancing: we choose logical experts, and SGLang maps them to replicas and counts them."""

import pytest
import torch
from expert_cases import E
from routing_cases import exact_selection
from sglang_models import DEVICE, OLD, WITH_SHARED, Checkpoint, K, server_fixture, tokens  # noqa: F401

from grouped_moe_gemm import Routing

# isort: split
from sglang.srt.eplb import expert_distribution
from sglang.srt.eplb.expert_location import ExpertLocationMetadata
from sglang.srt.eplb.expert_location_dispatch import ExpertLocationDispatchInfo
from sglang.srt.layers.moe import topk
from sglang.srt.models import qwen3_moe
from sglang.srt.runtime_context import get_resources

# The logical expert that each physical one holds. Experts 3 and 6 have two replicas.
PLACEMENT = torch.tensor([5, 3, 7, 0, 6, 2, 3, 1, 6, 4])


def balanced(algorithm):
    spare = len(PLACEMENT) - E
    return {
        "enable_eplb": True,
        "ep_dispatch_algorithm": algorithm,
        "ep_num_redundant_experts": spare,
    }


def metadata(placement):
    replicas = torch.full((1, E, len(placement)), -1)
    for expert in range(E):
        (found,) = (placement == expert).nonzero().T
        replicas[0, expert, : len(found)] = found
    return ExpertLocationMetadata._init_raw(
        1, placement[None].to(DEVICE), replicas.to(DEVICE), moe_ep_rank=0
    )


@pytest.fixture
def recorded(monkeypatch):
    """The ids that SGLang's recorder is shown."""
    seen, recorder = [], expert_distribution._ExpertDistributionRecorderNoop()
    recorder.on_select_experts = lambda topk_ids: seen.append(topk_ids.cpu())
    monkeypatch.setattr(
        expert_distribution, "get_global_expert_distribution_recorder", lambda: recorder
    )
    monkeypatch.setattr(topk, "get_global_expert_distribution_recorder", lambda: recorder)
    monkeypatch.setattr(topk, "_is_cuda", True)  # 0.5.17 maps no ids on a CPU
    with torch.compiler.set_stance("force_eager"):
        yield seen


def place(monkeypatch, placement=PLACEMENT):
    monkeypatch.setattr(get_resources(), "expert_location_metadata", metadata(placement))


@pytest.mark.parametrize("algorithm", ["static", "dynamic"])
def test_a_block_follows_its_placement(server, monkeypatch, recorded, algorithm):
    checkpoint, routing = Checkpoint.deepseek()
    served, hidden = server.build("deepseek_v3", settings=balanced(algorithm)), tokens(48)
    assert served.outcome == WITH_SHARED
    place(monkeypatch)
    served.load(checkpoint.with_shared().tensors)
    _, logical, clear = exact_selection(checkpoint.logits(hidden), routing)

    order = torch.randperm(len(PLACEMENT))
    for placement in (PLACEMENT, PLACEMENT[order]):
        checkpoint.assert_result(served(hidden), hidden, routing)
        physical = recorded.pop()
        assert not recorded
        assert torch.equal(placement[physical.long()][clear], logical[clear].long())
        for weight in served.block.get_moe_weights():  # as a rebalancing does
            weight.copy_(weight[order])
        get_resources().expert_location_metadata.update(metadata(placement[order]), [0])


def test_two_ranks_add_up_to_the_layer(server, monkeypatch, recorded):
    checkpoint, hidden, total = Checkpoint.random(), tokens(24), 0
    for rank in range(2):
        ranks = {"moe_ep_size": 2, "moe_ep_rank": rank}
        served = server.build(settings=balanced("dynamic"), ranks=ranks)
        place(monkeypatch)
        served.load(checkpoint.tensors)
        info = ExpertLocationDispatchInfo.init_new(0)
        choice = served.block.topk(hidden, None, expert_location_dispatch_info=info)
        total += served.layer(hidden, choice).float()
    checkpoint.assert_result(total, hidden)


@pytest.mark.parametrize("owner", ["qwen3_moe", "own"])
def test_padded_rows_are_masked_and_not_counted(server, monkeypatch, recorded, owner):
    """With our router GEMM, and with the model's logits."""
    if OLD:  # its kernel takes CUDA tensors only, and compiles on first use
        monkeypatch.setattr(
            topk, "mask_topk_ids", lambda ids, count: ids[count:].fill_(-1), raising=False
        )
    monkeypatch.setattr(qwen3_moe.Qwen3MoeDecoderLayer, "__module__", f"sglang.srt.models.{owner}")
    checkpoint, hidden = Checkpoint.random(), tokens(24)
    served = server.build(settings=balanced("static"))
    assert served.outcome == ("top-k and experts" if owner == "own" else "router and experts")
    place(monkeypatch)
    served.load(checkpoint.tensors)
    choice = served.block.topk(
        hidden,
        checkpoint.logits(hidden).float().to(DEVICE),
        num_token_non_padded=torch.tensor(16, dtype=torch.int32, device=DEVICE),
        expert_location_dispatch_info=ExpertLocationDispatchInfo.init_new(0),
    )
    got = served.layer(hidden, choice)
    checkpoint.assert_result(got[:16], hidden[:16], Routing(K))
    assert not got[16:].any()
    assert (recorded[0] >= 0).all(1).tolist() == [True] * 16 + [False] * 8
