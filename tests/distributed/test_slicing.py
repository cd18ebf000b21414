"""Ranks' parts of weights hold exactly the whole's values, and their results add up to its."""

from itertools import chain

import pytest
import torch
from checking import assert_same_bits
from exact_layer import assert_near
from weight_cases import FORMATS, every_format, random_int4, random_weight

import grouped_moe_gemm as gmg
from grouped_moe_gemm.distributed import (
    local_experts,
    slice_experts,
    slice_intermediate,
    slice_shared_expert,
)

E, H = 3, 160


def weight_of(format, n, k, device="cpu", experts=E):
    """A format may also be INT4's group and whether it has zero points."""
    if isinstance(format, tuple):
        return random_int4(experts, n, k, device, format[0], zero_points=format[1]).given
    return random_weight(format, experts, n, k, device).given


def values(weight):
    return weight if torch.is_tensor(weight) else weight.dequantize(torch.float32)


def storages(weight):
    parts = [weight] if torch.is_tensor(weight) else weight.raw_arguments
    return {part.untyped_storage().data_ptr() for part in parts if part is not None} - {0}


def assert_is_part(part, whole, want):
    assert type(part) is type(whole) and part.shape == want.shape
    assert getattr(part, "granularity", None) == getattr(whole, "granularity", None)
    assert torch.equal(values(part), want)
    assert not storages(part) & storages(whole)
    if torch.is_tensor(whole) and min(part.shape) > 1:
        assert part.is_contiguous() if whole.is_contiguous() else part.mT.is_contiguous()


def shards_of(w13, w2, ranks, **options):
    return [slice_intermediate(w13, w2, rank=r, world_size=ranks, **options) for r in range(ranks)]


def test_ranks_hold_consecutive_runs_with_the_spare_experts_first():
    def held(experts, ranks):
        return [list(local_experts(experts, rank=r, world_size=ranks)) for r in range(ranks)]

    assert held(6, 4) == [[0, 1], [2, 3], [4], [5]]
    assert held(2, 3) == [[0], [1], []]
    assert held(4, 2) == [[0, 1], [2, 3]]


@every_format
@pytest.mark.parametrize("experts", [range(1, 4), range(5), range(5, 5), [4, 0, 1, 1]], ids=str)
def test_sliced_experts_are_copies_of_the_same_values(format, experts, device):
    halves = [weight_of(format, 48, H, device, experts=5) for _ in range(2)]
    for whole in (halves[0], gmg.concat_gate_up(*halves)):
        assert_is_part(slice_experts(whole, experts), whole, values(whole)[list(experts)])


def test_a_slice_of_concatenated_weights_still_cannot_be_interleaved():
    w13 = gmg.concat_gate_up(weight_of("nvfp4", 64, H), weight_of("nvfp4", 64, H))
    w2 = weight_of("nvfp4", H, 64)
    shard = shards_of(slice_experts(w13, range(E)), w2, 2)[1]
    with pytest.raises(ValueError, match="interleaved: a result of concat_gate_up"):
        shards_of(shard.w13, shard.w2, 2, interleaved=True)


def check_shards(first, second, layout, i, ranks, device):
    n = i if layout == "relu2" else 2 * i
    if layout == "concatenated":
        w13 = gmg.concat_gate_up(*[weight_of(first, i, H, device) for _ in range(2)])
    else:
        w13 = weight_of(first, n, H, device)
    w2, interleaved = weight_of(second, H, i, device), layout == "interleaved"
    biases = {"w13_bias": torch.randn(E, n).to(device), "w2_bias": torch.randn(E, H).to(device)}
    shards = shards_of(w13, w2, ranks, interleaved=interleaved, **biases)

    assert list(chain(*[shard.columns for shard in shards])) == list(range(i))
    assert [shard.w2_bias is None for shard in shards] == [False] + [True] * (ranks - 1)
    assert_same_bits(shards[0].w2_bias, biases["w2_bias"])
    for shard in shards:
        rows = columns = list(shard.columns)
        if interleaved:
            rows = [2 * column + half for column in columns for half in (0, 1)]
        elif layout != "relu2":
            rows = columns + [i + column for column in columns]
        assert_is_part(shard.w13, w13, values(w13)[:, rows])
        assert_is_part(shard.w2, w2, values(w2)[..., columns])
        assert torch.equal(shard.w13_bias, biases["w13_bias"][:, rows])

    hidden = torch.randn(6, H).to(device, torch.bfloat16)
    slots = torch.rand(6, 2).to(device), torch.randint(E, (6, 2)).to(device)
    options = {"interleaved": interleaved, "activation": "relu2" if layout == "relu2" else "silu"}
    parts = [
        gmg.fused_experts(
            hidden, s.w13, s.w2, *slots, w13_bias=s.w13_bias, w2_bias=s.w2_bias, **options
        )
        for s in shards
        if s.columns
    ]
    want = gmg.fused_experts(hidden, w13, w2, *slots, **biases, **options)
    assert_near(sum(part.float() for part in parts), want, 0.01)


@every_format
@pytest.mark.parametrize("layout", ["halves", "concatenated", "interleaved", "relu2"])
@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_shards_are_exact_and_add_up(format, layout, ranks, device):
    i = 384 if (format, layout) == ("fp8", "halves") and ranks > 1 else 352
    check_shards(format, format, layout, i, ranks, device)


@pytest.mark.parametrize("layout", ["concatenated", "interleaved"])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("group", "i"), [(64, 320), (128, 384), (128, 128), (None, 72)])
def test_int4_is_cut_between_groups_or_within_a_whole_row(group, i, zero_points, layout, device):
    check_shards((32, zero_points), (group, zero_points), layout, i, 4, device)


@pytest.mark.parametrize("second", FORMATS)
@pytest.mark.parametrize("first", ["dense", "fp8"])
def test_cuts_suit_the_formats_of_both_weights(first, second):
    check_shards(first, second, "interleaved", 224, 3, "cpu")


@pytest.mark.parametrize(("format", "i"), [("dense", 21), ("fp8_channel", 17), ("nvfp4", 48)])
def test_the_last_shard_takes_an_odd_end(format, i):
    check_shards(format, format, "concatenated", i, 4, "cpu")


@pytest.mark.parametrize(
    ("format", "i", "sizes"),
    [
        ("dense", 1408, [176] * 8),
        ("fp8_channel", 1408, [176] * 8),
        ("fp8", 704, [256, 256, 128, 64]),
        ("fp8", 256, [128, 128, 0]),
        ("nvfp4", 704, [192, 192, 160, 160]),
        ("int4", 704, [192, 192, 160, 160]),
        ("mxfp4", 2880, [384] * 2 + [352] * 6),
    ],
)
def test_shards_are_as_even_as_their_blocks_allow(format, i, sizes):
    w13 = gmg.concat_gate_up(weight_of(format, i, 32), weight_of(format, i, 32))
    shards = shards_of(w13, weight_of(format, 32, i), len(sizes))
    assert [len(shard.columns) for shard in shards] == sizes


@every_format
@pytest.mark.parametrize(
    ("activation", "interleaved"), [("situ", False), ("gelu", True), ("silu_no_mul", False)]
)
def test_slices_of_a_shared_expert_add_up(format, activation, interleaved, device):
    n = 384 if activation == "silu_no_mul" else 768
    weights = weight_of(format, n, H, device, 1), weight_of(format, H, 384, device, 1)
    whole = gmg.SharedExpert(*weights, torch.randn(H).to(device) / H**0.5)
    hidden = torch.randn(6, H).to(device, torch.bfloat16)
    empty = torch.ones(6, 1, device=device), torch.full((6, 1), -1, device=device)

    def result(shared):
        options = {"activation": activation, "interleaved": interleaved, "shared": shared}
        return gmg.fused_experts(hidden, *weights, *empty, **options).float()

    total = 0
    for rank, shard in enumerate(shards_of(*weights, 2, interleaved=interleaved)):
        part = slice_shared_expert(whole, interleaved=interleaved, rank=rank, world_size=2)
        assert_is_part(part.w13, whole.w13, values(shard.w13))
        assert_is_part(part.w2, whole.w2, values(shard.w2))
        assert_is_part(part.gate, whole.gate, whole.gate)
        total += result(part)
    assert_near(total, result(whole), 0.01)


def test_gradients_of_slices_reach_the_whole():
    w13, w2 = torch.randn(E, 48, 8, requires_grad=True), torch.randn(E, 8, 24, requires_grad=True)
    total = sum(s.w13.sum() + 2 * s.w2.sum() for s in shards_of(w13, w2, 2))
    (total + slice_experts(w13, [1]).sum()).backward()
    assert (w13.grad == torch.tensor([1, 2, 1])[:, None, None]).all() and (w2.grad == 2).all()


W13, W2 = torch.zeros(E, 32, 8), torch.zeros(E, 8, 16)
REFUSED = {
    "num_experts: must be an integer": lambda: local_experts(-1, rank=0, world_size=1),
    "rank: must be given together": lambda: local_experts(4, rank=0),
    "rank: must be less than world_size, 2; got 2": lambda: local_experts(4, rank=2, world_size=2),
    "rank: must be an integer": lambda: local_experts(4, rank=-1, world_size=2),
    "world_size: must be an integer": lambda: local_experts(4, rank=0, world_size=0),
    "group: must be None where": lambda: local_experts(4, group=object(), rank=0, world_size=1),
    "weight: must be a tensor or a quantised weight": lambda: slice_experts(None, [0]),
    "weight: shape must be": lambda: slice_experts(torch.tensor(1), []),
    "experts: must be a range or a list; got int": lambda: slice_experts(W13, 1),
    "experts: must be integers in [0, 3); got 3": lambda: slice_experts(W13, range(4)),
    "experts: must be integers in [0, 3); got -1": lambda: slice_experts(W13, [-1]),
    "w13: must have three axes": lambda: shards_of(W13[0], W2, 2),
    "w2: shape must be [E, H, I]": lambda: shards_of(W13, W2.mT, 2),
    "w13: must have 2I = 32 rows": lambda: shards_of(W13[:, :16], W2, 2, interleaved=True),
    "w13_bias: shape must be [3, 32]": lambda: shards_of(W13, W2, 2, w13_bias=torch.zeros(E, 16)),
    "w2_bias: must be a tensor": lambda: shards_of(W13, W2, 2, w2_bias=1.0),
    "shared: must be a SharedExpert; got tuple": lambda: slice_shared_expert((W13, W2)),
    "w13: where gate and up share one grid": lambda: shards_of(
        weight_of("fp8", 384, 8), weight_of("fp8", 8, 192), 2
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused_by_name(message):
    with pytest.raises(ValueError) as caught:
        REFUSED[message]()
    assert str(caught.value).startswith(message)
