"""Each checkpoint format through SGLang's loaders and layers, against float64."""

import checkpoint_cases as files
import pytest
import torch
from expert_cases import FP8_ACTIVATIONS_LIMIT, LIMIT, SCHEMES, E, I
from sglang_models import OLD, Checkpoint, build_scheme, loader, server_fixture, tokens  # noqa: F401

from grouped_moe_gemm.integrations.sglang import _routers

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
# gpt-oss's sizes are no multiples of the stock kernels' tiles, and neither are these.
ODD = {"hidden_size": 320, "intermediate_size": 160}
GPT_OSS_BACKENDS = [(True, None), (False, None)] + (
    [(True, "triton_kernel"), (False, "triton_kernel")] if OLD else [(True, "marlin")]
)


def addresses(served):
    return {name: parameter.data_ptr() for name, parameter in served.layer.named_parameters()}


@every_scheme
def test_a_checkpoint_gives_its_exact_result(server, scheme):
    checkpoint = Checkpoint.random(scheme)
    served = build_scheme(server, scheme).load(checkpoint.tensors)
    assert served.log == "grouped_moe_gemm takes, in model.layers.0.mlp.experts: router and experts"
    for count in (0, 1, 24, 600):
        hidden = tokens(count)
        limit = FP8_ACTIVATIONS_LIMIT if "fp8" in scheme and count > 24 else LIMIT
        checkpoint.assert_result(served(hidden), hidden, limit=limit)


@every_scheme
def test_only_fp8_checkpoints_may_quantise_activations(server, scheme, monkeypatch):
    served = build_scheme(server, scheme)
    monkeypatch.setattr(_routers, "fused_moe", lambda *_, **options: options)
    options = served.given_logits(tokens(1), torch.zeros(1, E))
    assert options["quantize_activations"] is (None if "fp8" in scheme else False)


def test_compressed_mxfp4_in_the_method_of_gpt_oss(server):
    """Most models get that method, and some of them rename the codes for it."""
    checkpoint, hidden = Checkpoint.random("compressed-mxfp4"), tokens(9)
    served = server.build("qwen3_moe", SCHEMES["compressed-mxfp4"][0])
    assert type(served.layer.quant_method).__name__ == "Mxfp4MoEMethod"
    served.load({name.removesuffix("_packed"): t for name, t in checkpoint.tensors.items()})
    checkpoint.assert_result(served(hidden), hidden)


def test_fp16(server):
    checkpoint, hidden = Checkpoint.random(dtype=torch.float16), tokens(9, dtype=torch.float16)
    served = server.build(dtype=torch.float16).load(checkpoint.tensors)
    checkpoint.assert_result(served(hidden), hidden)


@pytest.mark.parametrize(("mxfp4", "backend"), GPT_OSS_BACKENDS)
def test_gpt_oss_has_biases_and_interleaved_rows_and_no_padding(server, mxfp4, backend):
    checkpoint = Checkpoint.gpt_oss(mxfp4, *ODD.values())
    served = server.build("gpt_oss", files.MXFP4 if mxfp4 else None, default_backend=backend, **ODD)
    assert served.outcome == "router and experts"
    served.load(checkpoint.tensors)
    assert served.layer.w13_weight.numel() == E * 320 * 320 // (2 if mxfp4 else 1)
    for count in (1, 24, 300):
        hidden = tokens(count, 320)
        checkpoint.assert_result(served(hidden), hidden)


@every_scheme
def test_the_layer_holds_one_copy(server, scheme):
    checkpoint = Checkpoint.random(scheme)
    served = build_scheme(server, scheme).load(checkpoint.tensors)
    held = sum(tensor.nbytes for tensor in served.layer.state_dict().values())
    stored = sum(tensor.nbytes for tensor in checkpoint.experts.tensors.values())
    if scheme == "int4-awq":  # a zero point takes 16 bits, like the scale beside it
        stored += 3 * sum(t.nbytes for name, t in checkpoint.tensors.items() if "qzeros" in name)
    assert held <= 1.01 * stored


@every_scheme
@pytest.mark.parametrize("how", ["load", "update"])
def test_new_weights_land_in_place(server, scheme, how):
    served = build_scheme(server, scheme).load(Checkpoint.random(scheme).tensors)
    hidden, before, second = tokens(8), addresses(served), Checkpoint.random(scheme)
    served(hidden)
    getattr(served, how)(second.tensors)
    assert addresses(served) == before
    second.assert_result(served(hidden), hidden)


@every_scheme
def test_moved_experts_take_all_their_values_along(server, scheme):
    """The load balancer moves the rows of what `get_moe_weights` returns."""
    checkpoint, hidden, order = Checkpoint.random(scheme), tokens(8), torch.randperm(E)
    served = build_scheme(server, scheme)
    moved = [*served.block.get_moe_weights(), served.block.gate.weight]
    served.load(checkpoint.tensors)(hidden)
    for tensor in moved:
        tensor.copy_(tensor.double()[order])
    checkpoint.assert_result(served(hidden), hidden)


@pytest.mark.parametrize("scheme", [*SCHEMES, "gpt-oss"])
def test_dummy_weights_load(server, scheme):
    served = (
        server.build("gpt_oss", files.MXFP4)
        if scheme == "gpt-oss"
        else build_scheme(server, scheme)
    )
    if scheme == "compressed-mxfp4":  # SGLang leaves these bytes as allocated, perhaps as NaN
        for scale in (served.layer.w13_weight_scale, served.layer.w2_weight_scale):
            scale.fill_(120)
    loader.initialize_dummy_weights(served.model)
    served.layer.quant_method.process_weights_after_loading(served.layer)
    assert served(tokens(8)).isfinite().all()


@every_scheme
@pytest.mark.parametrize("kind", ["tp", "ep"])
def test_two_ranks_add_up_to_the_layer(server, scheme, kind):
    checkpoint, hidden, total = Checkpoint.random(scheme), tokens(24), 0
    for rank in range(2):
        ranks = {f"moe_{kind}_size": 2, f"moe_{kind}_rank": rank}
        served = build_scheme(server, scheme, ranks=ranks).load(checkpoint.tensors)
        assert bool(served.log) == (rank == 0)
        layer = served.layer
        assert layer.num_local_experts * layer.intermediate_size_per_partition == E * I // 2
        total += served.given_logits(hidden, checkpoint.logits(hidden)).float()
    checkpoint.assert_result(total, hidden)


@pytest.mark.parametrize(("mxfp4", "kind"), [(True, "tp"), (True, "ep"), (False, "tp")])
def test_two_ranks_of_gpt_oss_add_up_to_the_layer(server, mxfp4, kind):
    """Five blocks of MXFP4 go to two ranks, and the second bias counts once."""
    checkpoint, hidden, total = Checkpoint.gpt_oss(mxfp4, *ODD.values()), tokens(24, 320), 0
    for rank in range(2):
        ranks = {f"moe_{kind}_size": 2, f"moe_{kind}_rank": rank}
        served = server.build("gpt_oss", files.MXFP4 if mxfp4 else None, ranks=ranks, **ODD)
        served.load({name: tensor.clone() for name, tensor in checkpoint.tensors.items()})
        total += served.given_logits(hidden, checkpoint.logits(hidden)).float()
    checkpoint.assert_result(total, hidden)
