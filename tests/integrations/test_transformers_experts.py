"""transformers' experts modules, one at a time, against their own eager code in FP32."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from checking import assert_same_bits, captured, relative_error
from model_cases import (
    EXPERTS,
    OURS,
    experts_classes,
    routed_tokens,
    small_experts,
    with_gradients,
)

import grouped_moe_gemm as gmg
from grouped_moe_gemm.integrations._activation import activation_of
from grouped_moe_gemm.integrations.transformers import register

GPT_OSS = "gpt_oss", "GptOssExperts"
both_paths = pytest.mark.parametrize("act", ["silu", "mish"], ids=["fused", "unfused"])


@pytest.fixture(autouse=True)
def registered():
    register()


def run(experts, hidden, ids, weights):
    return with_gradients(experts(hidden, ids, weights), [hidden, weights, *experts.parameters()])


def run_eager(experts, hidden, ids, weights):
    experts = copy.deepcopy(experts).float().cpu()
    experts.config._experts_implementation = "eager"
    hidden, weights = (x.detach().float().cpu().requires_grad_() for x in (hidden, weights))
    return run(experts, hidden, ids.cpu(), weights)


def assert_close(got, want, limit=0.015):
    errors = [float(relative_error(*pair)) for pair in zip(got, want, strict=True)]
    assert all(error < limit for error in errors), errors


def told(experts):
    return activation_of(experts, experts.has_gate, not experts.is_concatenated)


@pytest.mark.parametrize(("folder", "name"), experts_classes())
def test_every_family_gives_eagers_results_and_gradients(folder, name, device):
    experts = small_experts(folder, name, device).half()
    inputs = routed_tokens(24, device, torch.float16)
    # The first product is exact, so no rounding moves it across a clamp, where the gradient jumps.
    inputs[0].data.round_()
    for parameter in experts.parameters():
        parameter.data.mul_(32).round_().div_(32)
    want = run_eager(experts, *inputs)
    with torch.no_grad():
        assert relative_error(experts(*inputs), want[0]) < 0.002
    assert_close(run(experts, *inputs), want, 0.004)


def test_the_sweep_finds_the_families():
    assert len(experts_classes()) >= 54 and GPT_OSS in experts_classes()


@pytest.mark.parametrize(
    ("family", "changes", "activation"),
    [
        ((), {}, "silu"),
        ((), {"hidden_act": "swish"}, "silu"),
        ((), {"hidden_act": "gelu_new"}, "gelu_tanh"),
        ((), {"hidden_act": "quick_gelu"}, gmg.SwiGLU(alpha=1.702)),
        ((), {"hidden_act": "gelu"}, "gelu"),
        ((), {"hidden_act": "gelu_10"}, None),
        ((), {"hidden_act": "mish"}, None),
        ((), {"hidden_act": "relu2"}, None),
        ((), {"hidden_act": "prelu"}, None),
        (GPT_OSS, {"swiglu_limit": 7.0}, gmg.SwiGLU(7, 1.702, 1)),
        (("deepseek_v4", "DeepseekV4Experts"), {"swiglu_limit": 10}, gmg.SwiGLU(10)),
        (("gemma4", "Gemma4TextExperts"), {}, "gelu_tanh"),
        (("lfm2_moe", "Lfm2MoeExperts"), {}, "silu"),
        (("nemotron_h", "NemotronHExperts"), {}, "relu2"),
        (("nemotron_h", "NemotronHExperts"), {"mlp_hidden_act": "silu"}, "silu_no_mul"),
        (("nemotron_h", "NemotronHExperts"), {"mlp_hidden_act": "gelu"}, "gelu_no_mul"),
        (("nemotron_h", "NemotronHExperts"), {"mlp_hidden_act": "gelu_new"}, "gelu_tanh_no_mul"),
        (("nemotron_h", "NemotronHExperts"), {"mlp_hidden_act": "relu"}, None),
    ],
)
def test_the_activation_is_told_from_what_it_computes(family, changes, activation):
    experts = small_experts(*family, **changes)
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        assert told(experts) == activation


def test_a_changed_activation_is_followed():
    experts = small_experts(*GPT_OSS, swiglu_limit=7.0)
    assert told(experts).limit == 7
    experts.limit = 300.0
    assert told(experts).limit == 300
    experts._apply_gate = lambda x: F.silu(x[:, ::2]) * x[:, 1::2]
    assert told(experts) == "silu"
    experts._apply_gate = lambda x: F.silu(x[:, 1::2]) * x[:, ::2]
    assert told(experts) is None
    experts._apply_gate = lambda x: F.silu(x[:, ::2]).clamp(max=7) * x[:, 1::2].clamp(-7, 7)
    assert told(experts) == "swiglustep"


def softened(x, bound):
    return bound * (x / bound).tanh()


@pytest.mark.parametrize(
    ("function", "activation"),
    [
        (lambda g, u: F.silu(g).clamp(max=1.3) * u.clamp(-1.3, 1.3), gmg.SwiGLUStep(1.3)),
        (lambda g, u: F.silu(g).clamp(max=3) * u.clamp(-5, 5), None),
        (lambda g, u: F.silu(g).clamp(max=3) * u, None),
        (lambda g, u: g.tanh() * g.sigmoid() * u, "situ"),
        (lambda g, u: softened(g, 4) * g.sigmoid() * u, gmg.SiTU(4)),
        (lambda g, u: softened(g, 4) * g.sigmoid() * softened(u, 25), gmg.SiTU(4, 25)),
        (lambda g, u: F.silu(softened(g, 4)) * softened(u, 25), None),
    ],
)
def test_an_activations_bounds_are_found(function, activation):
    experts = small_experts()
    experts._apply_gate = lambda x: function(*x.chunk(2, -1))
    assert told(experts) == activation


def test_an_activations_own_parameter_gets_its_gradient(device):
    experts = small_experts(device=device, hidden_act="prelu").half()
    inputs = routed_tokens(24, device, torch.float16)
    got = run(experts, *inputs)
    assert len(got) == 6
    assert_close(got, run_eager(experts, *inputs), 0.05)


@both_paths
@pytest.mark.parametrize("tokens", [1, 300])
def test_remote_slots_add_nothing(act, tokens, device):
    experts = small_experts(device=device, hidden_act=act).bfloat16()
    hidden, ids, weights = routed_tokens(tokens, device)
    remote = torch.zeros_like(ids, dtype=torch.bool)
    remote[::2, 0] = remote[1::5] = True
    want = run_eager(experts, hidden, ids, weights.masked_fill(remote, 0))
    want[2] = want[2].masked_fill(remote.cpu(), 0)
    for sentinel in (EXPERTS, -1):
        assert_close(run(experts, hidden, ids.masked_fill(remote, sentinel), weights), want, 0.03)


@both_paths
def test_no_tokens_give_no_rows_and_zero_gradients(act, device):
    experts = small_experts(device=device, hidden_act=act).bfloat16()
    result, _, _, *gradients = run(experts, *routed_tokens(0, device))
    assert result.shape == (0, 64) and not any(gradient.any() for gradient in gradients)


@both_paths
@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_autocast_takes_any_floats_and_returns_the_inputs_type(act, stored, device):
    experts = small_experts(device=device, hidden_act=act).to(stored)
    inputs = routed_tokens(24, device, stored)
    with torch.autocast(device, torch.bfloat16):
        result = experts(*inputs)
    got = with_gradients(result, [inputs[0], inputs[2], *experts.parameters()])
    assert {tensor.dtype for tensor in got} == {stored}
    assert_close(got, run_eager(experts, *inputs))


def test_fp32_experts_get_unrounded_gradients_under_autocast(device):
    experts = small_experts(device=device).float()
    with torch.autocast(device, torch.bfloat16):
        experts(*routed_tokens(24, device, torch.float32)).sum().backward()
    for weight in experts.parameters():
        assert (weight.grad != weight.grad.bfloat16()).any()


class Int4Of32:
    @staticmethod
    def quantize(values):
        return gmg.Int4Weight.quantize(values, 32)


def quantized(experts, format):
    """A module that holds its projections quantised, and one that holds their values."""
    packed, expanded = copy.deepcopy(experts).bfloat16(), copy.deepcopy(experts)
    for name in ("gate_up_proj", "down_proj"):
        values = getattr(expanded, name).data
        values = values.mT if experts.is_transposed else values
        weight = format.quantize(values.contiguous())
        values.copy_(weight.dequantize(torch.float32))
        delattr(packed, name)
        setattr(packed, name, SimpleNamespace(quantized=weight))
    return packed, expanded


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("format", [gmg.Fp8Weight, gmg.Nvfp4Weight, gmg.Mxfp4Weight, Int4Of32])
def test_gradients_pass_through_quantised_experts(format, fused, device):
    experts = small_experts(*GPT_OSS, device, swiglu_limit=7.0)
    if not fused:
        experts._apply_gate = lambda x: F.mish(x[:, ::2]) * x[:, 1::2]
    packed, expanded = quantized(experts, format)
    assert (told(packed) is not None) == fused
    inputs = routed_tokens(24, device)
    result, hidden, weights, _, w13_bias, _, w2_bias = run_eager(expanded, *inputs)
    assert_close(run(packed, *inputs), [result, hidden, weights, w13_bias, w2_bias])


@both_paths
def test_quantize_activations_is_passed_on(act, device):
    experts = small_experts(device=device, hidden_act=act)
    packed, expanded = quantized(experts, gmg.Fp8Weight)
    inputs = routed_tokens(24, device)
    want = run_eager(expanded, *inputs)[0]
    packed.quantize_activations = False
    assert relative_error(packed(*inputs), want) < 0.01
    packed.quantize_activations = True
    assert 0.02 < relative_error(packed(*inputs), want) < 0.08
    experts.quantize_activations = True
    with pytest.raises(ValueError, match="quantize_activations: "):
        experts.bfloat16()(*inputs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_compiled_function_serves_layers_with_different_limits(dynamic, device):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda experts, *inputs: experts(*inputs), fullgraph=True, dynamic=dynamic, backend="eager"
    )
    inputs = routed_tokens(5, device)
    for limit in (0.5 + dynamic, 0.75 + dynamic):  # which no earlier call has probed
        experts = small_experts(*GPT_OSS, device).bfloat16()
        experts.limit = limit
        with torch.no_grad():
            assert_same_bits(compiled(experts, *inputs), experts(*inputs))


@both_paths
@pytest.mark.parametrize("format", [None, gmg.Nvfp4Weight])
def test_both_passes_compile_whole(act, format, device):
    torch.compiler.reset()
    experts = small_experts(device=device, hidden_act=act)
    experts = quantized(experts, format)[0] if format else experts.bfloat16()
    inputs = routed_tokens(5, device)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_close(run(compiled, *inputs), run(experts, *inputs))


@pytest.mark.gpu
@both_paths
@pytest.mark.parametrize("format", [None, gmg.Nvfp4Weight])
def test_a_graph_holds_both_passes_and_replays_with_other_routing(act, format):
    experts = small_experts(device="cuda", hidden_act=act)
    experts = quantized(experts, format)[0] if format else experts.bfloat16()
    hidden, ids, weights = routed_tokens(24, "cuda")

    def step():
        x = hidden.detach().requires_grad_()
        result = experts(x, ids, weights.detach())
        return result.detach(), *torch.autograd.grad(result, x, hidden.detach())

    experts.requires_grad_(False)
    step()
    graph, replayed = captured(step)
    ids.copy_((ids + 3) % EXPERTS)
    graph.replay()
    for got, want in zip(replayed, step(), strict=True):
        assert_same_bits(got, want)


@both_paths
def test_bad_input_is_named(act, device):
    experts = small_experts(device=device, hidden_act=act)
    hidden, ids, weights = routed_tokens(4, device)
    with pytest.raises(ValueError, match=r"hidden_states: .*torch.autocast; got torch.float32"):
        experts(hidden.float(), ids, weights)
    with pytest.raises(ValueError, match=r"gate_up_proj: .*bfloat16; got torch.float32"):
        experts(hidden, ids, weights)
    experts.bfloat16()
    for arguments, message in (
        ((hidden, ids.tolist(), weights), "top_k_index: must be a tensor; got list"),
        ((hidden, ids.float(), weights), r"(top_k_index|topk_ids): dtype"),
        ((hidden, ids, weights[:, :1]), r"top_?k_(weights|ids): shape"),
        ((hidden[:3], ids, weights), r"(top_k_index|topk_ids|topk_weights): shape"),
        ((hidden[:, :32], ids, weights), r"(hidden_states|w13|w2): .*shape"),
    ):
        with pytest.raises(ValueError, match=message):
            experts(*arguments)


def test_transformers_own_fp8_experts_are_pointed_to_our_loader():
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

    with pytest.raises(ValueError, match=r"integrations\.transformers\.from_pretrained"):
        ALL_FP8_EXPERTS_FUNCTIONS[OURS](small_experts(), *routed_tokens(1, "cpu"))


def test_the_extra_is_imported_only_on_use_and_its_absence_is_explained(launch, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "from grouped_moe_gemm.integrations.transformers import register\n"
        "print(sorted({'transformers', 'safetensors', 'torch._dynamo'} & set(sys.modules)))\n"
        "sys.modules['transformers'] = None\n"
        "register()\n"
    )
    done = subprocess.run([sys.executable, *launch, script], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr
    assert 'pip install "grouped_moe_gemm[transformers]"' in done.stderr
