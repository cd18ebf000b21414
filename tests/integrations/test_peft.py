"""PEFT's `target_parameters` on our experts: the layer's `lora`, with PEFT's results and files."""

import copy
import pickle

import pytest
import torch
from model_cases import OURS, VOCABULARY, experts_in, small_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grouped_moe_gemm.integrations import _experts
from grouped_moe_gemm.integrations.transformers import from_pretrained, quantize_experts, register

peft = pytest.importorskip("peft")
from peft.tuners.lora.layer import ParamWrapper  # noqa: E402

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
# No matrix is square, so that a transposed adapter cannot pass.
SIZES = {"intermediate_size": 96, "moe_intermediate_size": 96}


@pytest.fixture(autouse=True)
def ranks(monkeypatch):
    """For each call of the layer, the ranks of its two adapters. None stands for no `lora`."""
    register()
    seen, layer = [], _experts.fused_experts

    def recording(*args, lora, **options):
        seen.append(lora and tuple(0 if a is None else a.shape[1] for a in (lora.a13, lora.a2)))
        return layer(*args, lora=lora, **options)

    monkeypatch.setattr(_experts, "fused_experts", recording)
    return seen


def base(family="qwen3_moe", device="cpu", implementation=OURS, dtype=torch.float16):
    """Its one MoE layer has the same weights whatever the implementation."""
    torch.manual_seed(0)
    changes = {"num_hidden_layers": 1} | SIZES
    if family == "nemotron_h":
        changes = {"num_hidden_layers": 2, "layers_block_type": ["attention", "moe"]} | SIZES
    model = small_model(family, "cpu", "eager", dtype, **changes)
    if family == "llama4_text":
        for parameter in model.model.layers[0].feed_forward.experts.parameters():
            torch.nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)
    if implementation == OURS:
        model.set_experts_implementation(OURS)
    return model.to(device)


def config(targets=BOTH, **options):
    return peft.LoraConfig(target_modules=[], target_parameters=targets, **{"r": 4} | options)


def filled(model):
    """With adapters that matter about as much as the weights."""
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.copy_(0.12 * torch.randn(parameter.shape, generator=generator))
    return model


def adapted(model, *args, **options):
    return filled(peft.get_peft_model(model, config(*args, **options)))


def twins(device, *args, family="qwen3_moe", **options):
    return [adapted(base(family, device, name), *args, **options) for name in (OURS, "eager")]


def step(model):
    """The logits, and the gradients of what trains."""
    ids = torch.randint(VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(2))
    ids = ids.to(model.device)
    model.zero_grad()
    output = model(input_ids=ids, labels=ids, use_cache=False)
    if output.loss.requires_grad:
        (64 * output.loss).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": output.logits.detach()} | gradients


def assert_near(got, want, limit=0.02):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert (got[name] - tensor).float().norm() < limit * tensor.float().norm(), name


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text", "nemotron_h"])
@pytest.mark.parametrize("trainer", [OURS, "eager"])
def test_an_adapter_file_serves_both_implementations(family, trainer, device, ranks, tmp_path):
    targets = ["experts.up_proj", BOTH[1]] if family == "nemotron_h" else BOTH
    model = adapted(base(family, device, trainer), targets)
    model.save_pretrained(tmp_path)
    other = base(family, device, "eager" if trainer == OURS else OURS)
    plain = step(other)["logits"]
    other = peft.PeftModel.from_pretrained(other, tmp_path, is_trainable=True)
    ranks.clear()
    want = step(model)
    assert_near(step(other), want)
    assert ranks == [(4, 4)] and len(want) == 5
    assert (plain - want["logits"]).norm() > 0.1 * plain.norm()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"targets": BOTH[:1]}, (4, 0)),
        ({"targets": BOTH[1:]}, (0, 4)),
        ({"r": 9, "use_rslora": True}, (9, 9)),
        ({"rank_pattern": {"down_proj": 3}, "alpha_pattern": {"gate_up_proj": 2}}, (4, 3)),
        ({"r": 256}, (256, 256)),
        ({"rank_pattern": {"down_proj": 257}}, (4, 0)),
        ({"rank_pattern": {"gate_up_proj": 257}}, (0, 4)),
        ({"family": "gpt_oss", "targets": [*BOTH, "experts.down_proj_bias"]}, (4, 4)),
    ],
    ids=str,
)
def test_pefts_options_keep_their_meaning(options, expected, device, ranks):
    ours, stock = twins(device, **options)
    assert_near(step(ours), step(stock))
    assert ranks == [expected]


def test_active_adapters_add_up(device, ranks):
    models = twins(device)
    for model in models:
        model.add_adapter("second", config(r=3, lora_alpha=2))
        filled(model)
    for active in (["default", "second"], ["second"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_near(*map(step, models))
    assert ranks == [(7, 7), (3, 3)]


def test_disabling_merging_and_unmerging(device, ranks):
    model, plain = adapted(base(device=device)), base(device=device)
    want = step(model)
    with model.disable_adapter():
        assert torch.equal(step(model)["logits"], step(plain)["logits"])
    model.merge_adapter()
    assert_near(step(model), {"logits": want["logits"]})
    model.unmerge_adapter()
    assert_near(step(model), want)
    assert_near(step(model.merge_and_unload()), {"logits": want["logits"]})
    assert ranks == [(4, 4), None, None, None, (4, 4), None]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device, ranks):
    model = adapted(base(device=device)).train()
    want = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_near(step(model), want, 1e-3)
    assert ranks == 3 * [(4, 4)]


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_has_adapters_of_its_own(copied, family, device, ranks):
    model = adapted(quantize_experts(base(family, device), "nvfp4"))
    want, other = step(model), copied(model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.zero_()
    assert_near(step(other), want, 1e-3)
    assert ranks == 2 * [(4, 4)]


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_the_implementation_may_change_after_wrapping(family, device, ranks):
    model = adapted(base(family, device, "eager"))
    want = step(model)
    assert {type(one) for one in model.modules() if isinstance(one, ParamWrapper)} == {ParamWrapper}
    for name in (OURS, "eager"):
        model.set_experts_implementation(name)
        assert_near(step(model), want)
    assert ranks == [(4, 4)]


def test_transformers_own_add_adapter(device, ranks):
    models = [base(device=device, implementation=name) for name in (OURS, "eager")]
    for model in models:
        model.add_adapter(config())
    assert_near(*(step(filled(model)) for model in models))
    assert ranks == [(4, 4)]


def test_packed_experts_may_be_offloaded(ranks, tmp_path):
    pytest.importorskip("accelerate")
    model = base()
    model.save_pretrained(tmp_path / "base")
    adapted(model).save_pretrained(tmp_path / "adapter")
    away = {"device_map": {"": "cpu", "model.layers.0.mlp": "disk"}, "offload_folder": tmp_path}
    results = []
    for options in (away, {"device": "cpu"}):
        model = from_pretrained(tmp_path / "base", "nvfp4", progress=False, **options)
        results.append(step(peft.PeftModel.from_pretrained(model, tmp_path / "adapter")))
    assert_near(*results, 1e-3)
    assert ranks == 2 * [(4, 4)]


def test_an_fp32_model_under_autocast(device, ranks):
    ours, stock = (adapted(base("qwen3_moe", device, n, torch.float32)) for n in (OURS, "eager"))
    with torch.autocast(torch.device(device).type, torch.float16):
        got = step(ours)
    assert_near(got, step(stock))
    assert ranks == [(4, 4)]


def test_peft_adds_the_update_on_the_unfused_path(device, ranks):
    ours, stock = twins(device, family="phimoe")
    assert_near(step(ours), step(stock))
    assert not ranks


def test_peft_adds_the_update_beside_fp8_activations(device, ranks):
    models = [quantize_experts(base(device=device), "fp8") for _ in range(2)]
    experts_in(models[0])[0].quantize_activations = True
    assert_near(*(step(adapted(model, BOTH[1:])) for model in models), 0.15)
    assert ranks == [None, (0, 4)]


@pytest.mark.parametrize("on_class", [False, True])
def test_peft_adds_the_update_for_another_forward(on_class, device, ranks):
    model = base(device=device)
    (experts,) = experts_in(model)
    kind = type(experts)

    def forward(self, hidden, ids, weights):
        return kind.forward(self, hidden, ids, weights)

    if on_class:
        experts.__class__ = type("Own", (kind,), {"forward": forward})
    else:
        experts.forward = forward.__get__(experts)
    assert_near(step(adapted(model)), step(adapted(base(device=device, implementation="eager"))))
    assert ranks == [None]


def test_it_compiles_as_one_graph(device, monkeypatch):
    monkeypatch.undo()
    model = adapted(base(device=device))
    want = step(model)
    model.get_base_model().model.layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    assert_near(step(model), want, 2e-3)


class Largest(TorchDispatchMode):
    """The most elements of any new tensor, but for scratch bytes."""

    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for one in [] if operator.is_view else tree_leaves(result):
            if isinstance(one, torch.Tensor) and one.dtype != torch.uint8:
                self.elements = max(self.elements, one.numel())
        return result


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("format", [None, "nvfp4", "mxfp4", "fp8", "int4"])
def test_no_tensor_of_a_weights_size_is_made(family, format, device):
    ours, stock = base(family, device), base(family, device, "eager")
    size = experts_in(ours)[0].down_proj.numel()
    if format:
        for name, parameter in quantize_experts(ours, format).named_parameters():
            if hasattr(parameter, "quantized"):
                stock.get_parameter(name).data = parameter.dequantize()
    ours, stock = adapted(ours), adapted(stock)
    with Largest() as by_us:
        got = step(ours)
    with Largest() as by_peft:
        want = step(stock)
    assert by_us.elements < size / 2 and by_peft.elements >= size
    assert_near(got, want)
