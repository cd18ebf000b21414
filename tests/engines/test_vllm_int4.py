"""INT4 through each of vLLM's methods, and FP8 activations for 4-bit weights."""

import int4_schemes as int4
import pytest
import torch
from expert_cases import FP8_ACTIVATIONS_LIMIT, SCHEMES, E, H
from vllm_blocks import BlockCheckpoint
from vllm_layers import (
    DEVICE,
    IS_OLD,
    Checkpoint,
    addresses,
    as_rank,
    choose_reload_mode,
    configs,
    engine_config,
    from_file,
    reload,
    replayable,
    served_block,
)

_W4A16 = f"CompressedTensorsWNA16{'Marlin' if IS_OLD else ''}MoEMethod"
_W4A8 = int4.compressed(128, activations=int4.FP8_ROWS)
# The scheme, the method that vLLM chooses, and whether the user asks for moe_wna16.
CASES = {
    "zero-points": (int4.compressed(64, symmetric=False), _W4A16, False),
    "rows-zero-points": (int4.compressed(None, symmetric=False), _W4A16, False),
    "static-order": (int4.compressed(128, actorder="weight"), _W4A16, False),
    "gptq-v2": (int4.gptq(32, format="gptq_v2"), "AutoGPTQMoEMethod", False),
    "gptq-rows": (int4.gptq(-1, desc_act=True), "AutoGPTQMoEMethod", False),
    "wna16-gptq": (int4.gptq(), "MoeWNA16Method", True),
    "wna16-gptq-zero-points": (int4.gptq(64, False), "MoeWNA16Method", True),
    "wna16-gptq-v2-zero-points": (int4.gptq(64, False, "gptq_v2"), "MoeWNA16Method", True),
    "wna16-awq": (int4.awq(128), "MoeWNA16Method", True),
}
if IS_OLD:  # 0.36 refuses it on Hopper
    CASES["rows"] = int4.compressed(None), _W4A16, False
every_case = pytest.mark.parametrize(("scheme", "method", "wna16"), CASES.values(), ids=CASES)
MANY = 600 if DEVICE.type == "cuda" else 40


def quantizes(served):
    layer = served.runner.routed_experts
    chosen = layer.quant_method.options(layer)["quantize_activations"]
    assert served.log[0].endswith(" [W4A8]") == bool(chosen)
    return chosen


def test_these_checkpoints_are_packed_as_other_libraries_pack_them():
    from compressed_tensors.compressors import pack_to_int32
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack

    codes = torch.randint(16, (16, 32))
    signed = (codes - 8).to(torch.int8)
    assert torch.equal(int4.words(codes), pack_to_int32(signed, 4))
    assert torch.equal(int4.words(codes.T).T, pack_to_int32(signed, 4, packed_dim=0))
    assert torch.equal(int4.words(codes).T, gptq_pack(codes.T, 4, 32, 16))
    assert torch.equal(int4.awq_words(codes), awq_pack(codes, 4, 16, 32))


@every_case
def test_each_method_loads_and_reloads_one_copy(scheme, method, wna16):
    first, later = Checkpoint(scheme), Checkpoint(scheme)
    served = first.serve({"method": "moe_wna16" if wna16 else None})
    layer = served.runner.routed_experts
    assert served.log[0].endswith("router and experts")
    assert type(layer.quant_method).__name__ == method and layer.quant_method.supports_eplb
    read = [part for w in layer.quant_method.weights(layer) for part in w.raw_arguments[:2]]
    held = [p for name, p in layer.named_parameters() if p.dim() and "bias" not in name]
    assert {p.data_ptr() for p in held} == {part.data_ptr() for part in read}
    many, few = first.hidden(MANY), first.hidden(8).to(DEVICE)
    first.check(served(many), many)
    run, before = replayable(served, few), addresses(served)
    served.reload(later.tensors)
    assert addresses(served) == before
    later.check(run(), few.cpu())


@every_case
@pytest.mark.parametrize("by", ["tensor", "expert"])
def test_two_ranks_add_up(scheme, method, wna16, by):
    checkpoint = Checkpoint(scheme)
    hidden, total = checkpoint.hidden(24), 0
    engine_config()
    for rank in range(2):
        parallel = configs.ParallelConfig(enable_expert_parallel=by == "expert")
        parts = {"parallel_config": parallel, "method": "moe_wna16" if wna16 else None}
        with as_rank(rank, 2):
            total += checkpoint.serve(parts)(hidden).float()
    checkpoint.check(total, hidden)


@pytest.mark.parametrize("case", ["zero-points", "rows-zero-points", "gptq-rows"])
def test_two_ranks_of_a_shared_expert_add_up(case):
    checkpoint, parts = BlockCheckpoint(scheme=CASES[case][0]), []
    hidden = checkpoint.hidden(24)
    assert checkpoint.build().log[0].endswith("(with the shared expert)")
    for rank in range(2):
        with as_rank(rank, 2, lambda part: parts.append(part.float()) or part):
            checkpoint.serve()(hidden)
    checkpoint.check(sum(parts), hidden)


def test_a_hidden_size_that_marlin_does_not_take():
    checkpoint = Checkpoint(int4.compressed(32), sizes=(E, 96, 160))
    served, hidden = (
        checkpoint.serve(hidden_size=160, intermediate_size=96),
        checkpoint.hidden(MANY),
    )
    assert type(served.runner.routed_experts.quant_method).__name__.endswith("WNA16MoEMethod")
    assert served.log[0].endswith("router and experts")
    checkpoint.check(served(hidden), hidden)


@pytest.mark.parametrize("mode", ["auto", "layerwise"])
def test_a_reload_whose_zero_points_come_last(mode, monkeypatch):
    """vLLM drops what arrives for a layer after it has counted all its values."""
    choose_reload_mode(mode, "int4-awq", monkeypatch)
    served, later = Checkpoint("int4-awq").serve(), Checkpoint("int4-awq")
    served.reload(dict(sorted(later.tensors.items(), key=lambda item: "qzeros" in item[0])))
    hidden = later.hidden(8)
    later.check(served(hidden), hidden)


@pytest.mark.skipif(IS_OLD, reason="this vLLM has no load plans")
@pytest.mark.parametrize("scheme", ["int4-compressed", "int4-gptq", "int4-awq"])
def test_an_update_through_a_load_plan(scheme):
    from vllm.distributed.weight_transfer.base import ParamMeta
    from vllm.model_executor.model_loader.reload.plan import load_planned, plan_loads

    served, later = Checkpoint(scheme).serve(), Checkpoint(scheme)
    model, tensors = served.model, [(n, t.to(DEVICE)) for n, t in from_file(later.tensors)]
    with served.engine():
        reload.start_reload(model)
        plan = plan_loads(model, [ParamMeta(n, t.dtype, tuple(t.shape)) for n, t in tensors])
        load_planned(model, plan, tensors)
        reload.finish_reload(model, served.config.model_config, DEVICE)
    hidden = later.hidden(8)
    later.check(served(hidden), hidden)


@pytest.mark.skipif(IS_OLD, reason="this vLLM loads no biases for GPTQ")
def test_gptqs_biases_count_only_if_the_checkpoint_has_them():
    checkpoint, bias = Checkpoint("int4-gptq"), torch.randn(E, H).bfloat16()
    layer = checkpoint.serve().runner.routed_experts
    assert layer.quant_method.options(layer)["w2_bias"] is None
    checkpoint.tensors |= {f"{e}.down_proj.bias": bias[e] for e in range(E)}
    hidden = checkpoint.hidden(8)
    checkpoint.check(checkpoint.serve()(hidden), hidden, w2_bias=bias)


@pytest.mark.parametrize(
    ("scheme", "width", "reason"),
    [
        (int4.compressed(128, num_bits=8), 256, "the weights are integers of 8 bits"),
        (int4.gptq(bits=8), 256, "the weights are integers of 8 bits"),
        (int4.compressed(256), 256, "INT4 has groups of 256"),
        (int4.awq(128), 192, "this rank's size 192 splits INT4's groups of 128"),
        (int4.gptq(format="bitblas"), 256, "GPTQ's checkpoint_format is bitblas"),
        (int4.gptq(desc_act=True), 256, "desc_act permutes"),
        (int4.compressed(128, actorder="group"), 256, "actorder permutes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_stays(scheme, width, reason):
    if "permutes" in reason and not IS_OLD:
        pytest.skip("this vLLM refuses such a checkpoint")
    served = served_block(engine_config(scheme[0]), intermediate_size=width)
    assert f"nothing, since {reason}" in served.log[0]
    assert type(served.runner.routed_experts.quant_method).__module__.startswith("vllm.")


def _mxfp4_for_fp8():
    config, encode = SCHEMES["compressed-mxfp4"]
    group = config["config_groups"]["group_0"] | {"input_activations": int4.FP8_ROWS}
    return config | {"config_groups": {"group_0": group}}, encode


@pytest.mark.parametrize("scheme", [_W4A8, _mxfp4_for_fp8()], ids=["int4", "mxfp4"])
def test_a_checkpoint_that_asks_for_fp8_activations(scheme, monkeypatch):
    checkpoint = Checkpoint(scheme)
    served, hidden = checkpoint.serve(), checkpoint.hidden(MANY)
    assert quantizes(served) is True
    checkpoint.check(rounded := served(hidden), hidden, limit=FP8_ACTIVATIONS_LIMIT)
    monkeypatch.setenv("GMG_SERVE_W4A8", "0")
    served = checkpoint.serve()
    assert quantizes(served) is False
    checkpoint.check(exact := served(hidden), hidden)
    assert not torch.equal(rounded, exact)


def test_a_shared_expert_of_such_a_checkpoint():
    checkpoint = BlockCheckpoint(scheme=_W4A8)
    served, hidden = checkpoint.serve(), checkpoint.hidden(MANY)
    assert served.log[0].endswith("(with the shared expert) [W4A8]")
    checkpoint.check(served(hidden), hidden, FP8_ACTIVATIONS_LIMIT)


@pytest.mark.parametrize(
    ("scheme", "option"),
    [
        ("int4-awq", True),
        ("compressed-mxfp4", True),
        ("fp8-block", None),
        ("modelopt-nvfp4", False),
    ],
)
@pytest.mark.parametrize("plain_shared", [False, True])
def test_our_variable_is_for_int4_and_mxfp4(scheme, option, plain_shared, monkeypatch):
    monkeypatch.setenv("GMG_SERVE_W4A8", "1")
    checkpoint = BlockCheckpoint(scheme=scheme, plain_shared=plain_shared)
    served, hidden = checkpoint.serve(), checkpoint.hidden(MANY)
    assert quantizes(served) is option and "(with the shared expert)" in served.log[0]
    checkpoint.check(served(hidden), hidden, FP8_ACTIVATIONS_LIMIT if option else None)


def test_vllms_own_switch():
    from vllm.config.quantization import QuantizationConfigArgs

    def chosen(scheme, activation):
        config = engine_config(scheme[0])
        options = QuantizationConfigArgs(moe={"activation": activation})
        config.model_config.quantization_config = options
        return quantizes(served_block(config))

    assert chosen(SCHEMES["int4-compressed"], "fp8_per_token") is True
    assert chosen(_W4A8, None) is IS_OLD  # where null means that nothing was chosen
