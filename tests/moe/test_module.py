"""`MoE`, the layer as a module."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from checking import assert_same_bits
from exact_layer import assert_near
from routing_cases import random_routing
from torch import nn
from torch.nn.utils import parametrize

import grouped_moe_gemm as gmg

VECTORS = {"scale": ..., "selection_bias": ..., "logit_bias": ...}


def module(device, routing=None, **options):
    routing = routing or random_routing(6, 2, "cpu", **VECTORS)
    return gmg.MoE(64, 48, 6, routing, device=device, dtype=torch.bfloat16, **options)


def hidden(device, *tokens):
    return torch.randn(*tokens, 64).to(device, torch.bfloat16)


@pytest.mark.parametrize("activation", ["silu", "relu2", gmg.SwiGLU(7, 1.702, 1)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_it_is_fused_moe_on_its_parameters(activation, bias, device):
    routing = random_routing(6, 2, device, scoring="sigmoid", num_groups=3, top_groups=2, **VECTORS)
    layer, x = module(device, routing, activation=activation, bias=bias), hidden(device, 2, 9)
    names = ["router_weight", "w13", "w2", *(["w13_bias", "w2_bias"] if bias else [])]
    assert [name for name, _ in layer.named_parameters()] == names
    for name in names[3:]:
        nn.init.normal_(getattr(layer, name))
    given = dict(layer.named_parameters())
    want = gmg.fused_moe(x, routing=routing, activation=activation, **given)
    y, logits = layer(x, return_router_logits=True)
    assert_same_bits(layer(x), want)
    assert_same_bits(y, want)
    assert_same_bits(logits, gmg.dsv3_router_gemm(x, layer.router_weight, torch.float32))


def test_it_starts_as_linear_layers_would():
    layer = gmg.MoE(256, 64, 8, gmg.Routing(2), bias=True)
    for weight in (layer.router_weight, layer.w13, layer.w2):
        assert abs(weight.std() / nn.Linear(weight.shape[-1], 256).weight.std() - 1) < 0.05
    assert not layer.w13_bias.any() and not layer.w2_bias.any()
    assert "num_experts=8, top_k=2" in repr(layer)


def test_the_state_dict_is_plain_tensors_and_restores_the_routing_too(device):
    first, second, file = module(device, bias=True), module(device, bias=True), io.BytesIO()
    assert {"expert_scale", "selection_bias", "logit_bias"} < first.state_dict().keys()
    assert {type(value) for value in first.state_dict().values()} == {torch.Tensor}
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file, weights_only=True))
    x = hidden(device, 20)
    assert_same_bits(second(x), first(x))
    assert_same_bits(copy.deepcopy(first)(x), first(x))


def test_the_routings_tensors_follow_to_and_are_each_layers_own(device):
    routing = random_routing(6, 2, "cpu", **VECTORS)
    first, second = module("cpu", routing).to(device, torch.float16), module("cpu", routing)
    for tensor in (first.routing.scale, first.routing.selection_bias, first.routing.logit_bias):
        assert (tensor.device.type, tensor.dtype) == (device, torch.float32)
    assert first(hidden(device, 3).half()).isfinite().all()
    second.selection_bias.zero_()
    assert routing.selection_bias.any() and not second.routing.selection_bias.any()


CASTS = {
    "bfloat16": nn.Module.bfloat16,
    "half": nn.Module.half,
    "to": lambda model: model.to(torch.float16),
    "there_and_back": lambda model: model.double().bfloat16().float(),
}


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter], ids=["buffer", "parameter"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_cast_never_rounds_the_routings_tensors(cast, kind, dtype, device):
    values = torch.tensor([7.001, 7.002, 1e-9, 1e6, -0.3, 0], device=device).to(dtype)
    layer = module(device, gmg.Routing(2, **{name: kind(values.clone()) for name in VECTORS}))
    if kind is nn.Parameter:
        layer.logit_bias.grad = values.clone()
    CASTS[cast](nn.Sequential(layer))
    assert layer.w13.dtype == CASTS[cast](nn.Linear(1, 1)).weight.dtype
    for tensor in (layer.expert_scale, layer.selection_bias, layer.logit_bias):
        assert torch.equal(tensor.float(), values.float())
    if kind is nn.Parameter:
        assert torch.equal(layer.logit_bias.grad.float(), values.float())
        assert layer.logit_bias.grad.dtype == layer.logit_bias.dtype


def test_the_routing_keeps_its_values_when_only_parameters_start_on_meta(device):
    accelerate = pytest.importorskip("accelerate")
    routing = random_routing(6, 2, device, **VECTORS)
    with accelerate.init_empty_weights(include_buffers=False):
        layer = module(device, routing)
    assert all(parameter.is_meta for parameter in layer.parameters())
    real, x = module(device, routing), hidden(device, 5)
    layer.load_state_dict(dict(real.named_parameters()), strict=False, assign=True)
    assert_same_bits(layer(x), real(x))


@pytest.mark.parametrize("home", ["cpu", "same"])
def test_a_parameter_in_the_routing_trains(home, device):
    scale = nn.Parameter(torch.ones(6, device=device if home == "same" else home))
    layer = module(device, gmg.Routing(2, scale=scale))
    assert (layer.expert_scale is scale) == (scale.device.type == device)
    layer(hidden(device, 40)).square().sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert (layer.routing.scale < 1).all()


@pytest.mark.parametrize("how", ["reset", "assign"])
def test_it_can_be_made_on_the_meta_device(how, device):
    routing = random_routing(6, 2, "cpu", **VECTORS)
    layer, x = module("meta", routing), hidden(device, 5)
    assert all(tensor.is_meta for tensor in layer.state_dict().values())
    assert layer(x.to("meta"), return_router_logits=True)[1].shape == (5, 6)
    if how == "reset":
        torch.manual_seed(1)
        layer.to_empty(device=device).reset_parameters()
    torch.manual_seed(1)
    real = module(device, routing)
    if how == "assign":
        layer.load_state_dict(real.state_dict(), assign=True)
    assert_same_bits(layer(x), real(x))


def test_routing_tensors_that_never_had_values_start_neutral():
    with torch.device("meta"):
        layer = module(None, gmg.Routing(2, scale=torch.ones(6), selection_bias=torch.ones(6)))
    layer.to_empty(device="cpu").reset_parameters()
    assert (layer.expert_scale == 1).all() and (layer.selection_bias == 0).all()


def test_a_loss_on_the_logits_reaches_the_router_eager_and_compiled(device):
    layer, x = module(device), hidden(device, 30).requires_grad_()
    graph = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    leaves = x, layer.router_weight
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    want = torch.autograd.grad((exact[0] @ exact[1].T).logsumexp(-1).sum(), exact)
    for run in (layer, graph):
        _, logits = run(x, return_router_logits=True)
        got = torch.autograd.grad(logits.logsumexp(-1).sum(), leaves)
        for found, wanted in zip(got, want, strict=True):
            assert_near(found, wanted, 0.01)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("named", "changes"),
    [
        ("hidden_size", {"hidden_size": 0}),
        ("num_experts", {"num_experts": 4.0}),
        ("routing", {"routing": 2}),
        ("activation", {"activation": "relu"}),
        ("top_k", {"routing": gmg.Routing(5)}),
        ("num_groups", {"routing": gmg.Routing(1, num_groups=3)}),
        ("logit_bias", {"routing": gmg.Routing(1, logit_bias=torch.zeros(3))}),
        ("expert_scale", {"routing": gmg.Routing(1, scale=torch.ones(4, requires_grad=True))}),
    ],
)
def test_a_bad_argument_is_named(named, changes):
    good = {"hidden_size": 8, "intermediate_size": 8, "num_experts": 4, "routing": gmg.Routing(2)}
    with pytest.raises(ValueError, match=rf"^{named}: "):
        gmg.MoE(**good | changes)


def plain_twin(layer, x):
    """Every expert on every token, in FP32."""
    logits = x @ layer.router_weight.T
    best, ids = logits.topk(2)
    shares = torch.zeros_like(logits).scatter(1, ids, best.softmax(-1))
    gate, up = (x @ layer.w13.mT + layer.w13_bias[:, None]).chunk(2, -1)
    each = (F.silu(gate) * up) @ layer.w2.mT + layer.w2_bias[:, None]
    return (each * shares.T[..., None]).sum(0), logits


def test_200_steps_follow_the_loss_curve_of_a_plain_pytorch_twin(device):
    layer = gmg.MoE(32, 32, 4, gmg.Routing(2), bias=True).to(device)
    batches = torch.randn(200, 192, 32).to(device)
    mixing = torch.randn(2, 32, 32).to(device) / 32**0.5
    targets = (batches @ mixing[0]).tanh() @ mixing[1]

    def ours(model, x):
        with torch.autocast(device, torch.bfloat16):
            return model(x, return_router_logits=True)

    def curve(forward):
        model, losses = copy.deepcopy(layer), []
        optimizer = torch.optim.Adam(model.parameters(), 5e-3)
        for x, target in zip(batches, targets, strict=True):
            y, logits = forward(model, x)
            loss = F.mse_loss(y.float(), target) + 0.01 * logits.softmax(-1).mean(0).square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).view(20, 10).mean(1)

    got, want = curve(ours), curve(plain_twin)
    assert want[-1] < want[0] / 3
    torch.testing.assert_close(got, want, rtol=0.04, atol=0)


@pytest.mark.parametrize("name", ["w2", "logit_bias"])
def test_a_parametrization_applies_eager_and_compiled(name, device):
    layer, x = module(device), hidden(device, 5)
    changed = copy.deepcopy(layer)
    with torch.no_grad():
        getattr(changed, name).relu_()
        parametrize.register_parametrization(layer, name, nn.ReLU())
        for call in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
            assert_same_bits(call(x), changed(x))
