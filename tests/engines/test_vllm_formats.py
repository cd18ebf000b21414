"""vLLM's layer with the plug-in gives the float64 result, in every format and activation."""

import checkpoint_cases as files
import pytest
import torch
from exact_layer import assert_near
from expert_cases import FP8_ACTIVATIONS_LIMIT, SCHEMES, E, H, I
from vllm_layers import (
    DEVICE,
    IS_OLD,
    Checkpoint,
    as_rank,
    calls_of,
    configs,
    engine_config,
    served_block,
    stock,
)

import grouped_moe_gemm as gmg


def _deepseek_mxfp4(name, weight):
    held, values = files.deepseek_mxfp4(name, weight)
    codes, scale = (tensor.view(torch.uint8) for tensor in held.values())
    return {name: codes, f"{name}_scale": scale}, values


ALL = SCHEMES | {
    "mxfp4-beside-fp8": (SCHEMES["fp8-block"][0] | {"store_dtype": "mxfp4"}, _deepseek_mxfp4)
}
TOKENS = (1, 5, 40, 600 if DEVICE.type == "cuda" else 0)
every_scheme = pytest.mark.parametrize("scheme", ALL.values(), ids=ALL)


@every_scheme
def test_each_format(scheme):
    checkpoint = Checkpoint(scheme)
    served = checkpoint.serve()
    assert served.log == [
        "grouped_moe_gemm takes, in model.layers.0.mlp.experts: router and experts"
    ]
    for tokens in TOKENS:
        hidden = checkpoint.hidden(tokens)
        checkpoint.check(served(hidden), hidden)


@pytest.mark.parametrize(
    "scheme",
    [
        "16-bit", "fp8-block", "compressed-fp8-channel", "modelopt-nvfp4", "compressed-mxfp4",
        "int4-gptq", "int4-awq",
    ],
)  # fmt: skip
def test_fp16_activations(scheme):
    checkpoint = Checkpoint(scheme, torch.float16)
    served = checkpoint.serve()
    assert "router and experts" in served.log[0]
    for tokens in TOKENS:
        hidden = checkpoint.hidden(tokens)
        checkpoint.check(served(hidden), hidden)


@every_scheme
def test_only_fp8_checkpoints_may_quantise_activations(scheme):
    served = Checkpoint(scheme).serve()
    layer = served.runner.routed_experts
    is_fp8 = isinstance(layer.quant_method.weights(layer)[0], gmg.Fp8Weight)
    assert layer.quant_method.options(layer)["quantize_activations"] is (None if is_fp8 else False)


@pytest.mark.parametrize("scheme", ["16-bit", "compressed-fp8-channel", "modelopt-nvfp4"])
@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "gelu_tanh"}, "gelu_tanh"),
        ({"activation": "gelu"}, "gelu"),
        ({"swiglu_limit": 0.5}, gmg.SwiGLU(0.5)),
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": 0.7,
                "swiglu_alpha": 1.5,
                "swiglu_beta": 1.0,
            },
            gmg.SwiGLU(0.7, 1.5, 1),
        ),
    ],
    ids=["gelu_tanh", "gelu", "clamped", "uninterleaved"],
)
def test_gated_activations(scheme, options, activation):
    checkpoint = Checkpoint(scheme)
    hidden = checkpoint.hidden(9)
    checkpoint.check(checkpoint.serve(**options)(hidden), hidden, activation=activation)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "swiglustep"}, gmg.SwiGLUStep(7)),
        ({"activation": "swiglustep", "swiglu_limit": 3.0}, gmg.SwiGLUStep(3)),
        ({"activation": "situ", "activation_situ_beta": 2.0}, gmg.SiTU(2)),
        (
            {"activation": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
            gmg.SiTU(2, 3),
        ),
    ],
    ids=["step", "step-3", "situ", "situ-linear"],
)
def test_activations_that_bound_large_values(options, activation):
    if IS_OLD and len(options) > 1:
        pytest.skip("this vLLM has no such activation")
    checkpoint = Checkpoint()
    hidden = 8 * checkpoint.hidden(9)
    checkpoint.check(checkpoint.serve(**options)(hidden), hidden, activation=activation)


@pytest.mark.parametrize(
    ("scheme", "activation"),
    [
        (scheme, "relu2")
        for scheme in ("16-bit", "modelopt-fp8", "modelopt-nvfp4", "compressed-nvfp4", "int4-awq")
    ]
    + [("16-bit", f"{name}_no_mul") for name in ("silu", "gelu", "gelu_tanh")],
)
def test_experts_without_a_gate(scheme, activation):
    checkpoint = Checkpoint(scheme, names=("up_proj", "down_proj"))
    absent = "absent" if IS_OLD else None
    served = checkpoint.serve(
        activation=f"{activation.removesuffix('_no_mul')}_no_mul",
        ckpt_names=("up_proj", "down_proj", absent),
    )
    hidden = checkpoint.hidden(9)
    checkpoint.check(served(hidden), hidden, activation=activation)


def test_nvfp4_of_a_width_that_is_no_multiple_of_32():
    checkpoint = Checkpoint("modelopt-nvfp4", sizes=(E, 48, H))
    served, hidden = checkpoint.serve(intermediate_size=48), checkpoint.hidden(TOKENS[-1] or 9)
    assert "router and experts" in served.log[0]
    checkpoint.check(served(hidden), hidden)


@pytest.mark.parametrize(
    "padding", [None, torch.zeros(40, dtype=torch.bool)], ids=["whole", "steps"]
)
def test_batch_invariance(padding, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")
    checkpoint = Checkpoint()
    served, hidden = checkpoint.serve(), checkpoint.hidden(40)
    with calls_of("_runner", "fused_moe", "route", "fused_experts") as calls:
        got = served(hidden, is_padding=None if padding is None else padding.to(DEVICE))
    invariant = [call.kwargs["batch_invariant"] for call in calls.mock_calls]
    assert invariant == [True] * (1 if padding is None else 2)
    checkpoint.check(got, hidden)
    assert torch.equal(served(hidden[7:8]), got[7:8])


@every_scheme
@pytest.mark.parametrize("by", ["tensor", "expert"])
def test_the_shards_of_two_ranks_add_up(scheme, by):
    checkpoint = Checkpoint(scheme)
    hidden, parts = checkpoint.hidden(24), []
    engine_config()
    for rank in range(2):
        parallel = configs.ParallelConfig(enable_expert_parallel=by == "expert")
        with as_rank(rank, 2):
            served = checkpoint.serve({"parallel_config": parallel})
            parts.append(served(hidden).float())
        layer = served.runner.routed_experts
        shape = (E // 2, H, I) if by == "expert" else (E, H, I // 2)
        assert layer.quant_method.weights(layer)[1].shape == shape
        assert len(served.log) == (rank == 0)
    checkpoint.check(parts[0] + parts[1], hidden)


@every_scheme
def test_loading_keeps_the_parameters_and_copies_none(scheme):
    checkpoint = Checkpoint(scheme)
    served = served_block(engine_config(checkpoint.quantization))
    layer = served.runner.routed_experts
    before = {name: parameter.data_ptr() for name, parameter in layer.named_parameters()}
    served.load(checkpoint.tensors)
    after = dict(layer.named_parameters())
    assert {name: after[name].data_ptr() for name in before} == before
    assert all(after[name].numel() <= 2 * E for name in after.keys() - before.keys())
    for weight in layer.quant_method.weights(layer):
        for part in getattr(weight, "raw_arguments", [weight]):
            assert part is None or part.data_ptr() in {p.data_ptr() for p in after.values()}


@every_scheme
def test_dummy_weights_load_and_run(scheme):
    served = served_block(engine_config(scheme[0]))
    for name, parameter in served.model.named_parameters():
        if parameter.dtype == torch.uint8:  # the loader leaves these as memory held them
            parameter.data.random_(*((120, 128) if "scale" in name else (0, 256)))
    served.load()
    assert "router and experts" in served.log[0]
    assert served(torch.randn(5, H).bfloat16()).isfinite().all()


def test_negative_nvfp4_scales_keep_their_meaning():
    checkpoint = Checkpoint("modelopt-nvfp4")
    for name in ("2.up_proj.weight", "5.down_proj.weight"):
        flipped = torch.randint(2, checkpoint.tensors[f"{name}_scale"].shape, dtype=torch.uint8)
        checkpoint.tensors[f"{name}_scale"].view(torch.uint8).bitwise_xor_(flipped * 0x80)
        checkpoint.tensors[name].bitwise_xor_((flipped * 0x88).repeat_interleave(8, 1))
    hidden = checkpoint.hidden(40)
    checkpoint.check(checkpoint.serve()(hidden), hidden)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["16-bit", "fp8-block", "compressed-fp8-channel", "int4-gptq"])
def test_vllms_own_kernels_agree(scheme):
    checkpoint = Checkpoint(scheme)
    hidden, ours = checkpoint.hidden(40), checkpoint.serve(inner_gate=False)
    with stock():
        theirs = checkpoint.serve(inner_gate=False)
    assert "nothing" in theirs.log[0] and "top-k and experts" in ours.log[0]
    got, want = ours(hidden), theirs(hidden)
    assert not torch.equal(got, want)
    assert_near(got, want, FP8_ACTIVATIONS_LIMIT if "fp8" in scheme else 0.012)
