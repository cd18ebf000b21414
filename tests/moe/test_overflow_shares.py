"""The router's and the experts' shares of an FP16 `hidden`'s gradient pass 65,504, and cancel."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from checking import assert_same_bits, captured, dirty_allocator
from exact_layer import assert_near, exact_experts, exact_weights
from torch.utils.checkpoint import checkpoint
from training_cases import GRADIENT_LIMIT, OPTIONS, layer_of

import grouped_moe_gemm as gmg

FP16, ROUTING, LOUD = torch.float16, gmg.Routing(2), slice(3, None, 50)


class Case(NamedTuple):
    given: dict
    hidden: torch.Tensor
    dy: torch.Tensor
    want: torch.Tensor

    def layer(self, hidden):
        return gmg.fused_moe(hidden, routing=ROUTING, **self.given)

    def gradient(self, layer=None):
        leaf = self.hidden.detach().requires_grad_()
        return torch.autograd.grad((layer or self.layer)(leaf), leaf, self.dy)[0]

    def check(self, got):
        assert got.dtype == FP16
        assert_near(got[LOUD], self.want[LOUD], GRADIENT_LIMIT)
        assert_near(got[4:50], self.want[4:50], GRADIENT_LIMIT, "quiet tokens")


def cancelling(device, tokens=9, format=None, **options):
    """Column 0 of `hidden` is zero, so that of the weights shapes the shares and nothing else.

    In that column, the `LOUD` tokens get 160,000 from the experts and -120,000 from the router.
    """
    layer = layer_of("dense", 64, 32, 5, device, FP16, **options)
    experts = len(layer.options.get("expert_map", range(5)))
    hidden, router, dy = layer.hidden(tokens), layer.router(experts), layer.hidden(tokens) / 16
    hidden[:, 0] = 0
    w13, w2 = layer.weights
    w13[..., 0] = 64
    exact_w13 = w13.double()
    if format is not None:
        w13 = format.quantize(w13)
        exact_w13 = w13.dequantize(torch.float32).double()

    def gradients():
        """The experts' share, and the gradient of the logits."""
        _, ids = gmg.route(hidden, router, ROUTING)
        x, logits = hidden.double(), hidden.double() @ router.double().T
        weights = exact_weights(logits.requires_grad_(), ids, ROUTING)
        y, _ = exact_experts(
            x.requires_grad_(), exact_w13, w2.double(), weights, ids, **layer.options
        )
        return torch.autograd.grad(y, (x, logits), dy.double())

    # The loud tokens copy one whose shares are not themselves small differences of large terms.
    share, for_logits = gradients()
    best = (share[:, 0].abs() * for_logits.norm(dim=1)).argmax()
    hidden[LOUD], dy[LOUD] = hidden[best].clone(), dy[best].double() * 160_000 / share[best, 0]
    share, for_logits = gradients()
    router[:, 0] = for_logits[3] * -120_000 / for_logits[3].square().sum()
    want = share + for_logits @ router.double()
    assert share[LOUD, 0].min() > 150_000 and want.abs().max() < 60_000
    return Case({"router_weight": router, "w13": w13, "w2": w2} | layer.options, hidden, dy, want)


@pytest.mark.parametrize("option", ["plain", "gelu_mapped", "relu2", "on_input"])
@pytest.mark.parametrize("tokens", [9, 400])
def test_the_shares_meet_in_fp32(tokens, option, device):
    case = cancelling(device, tokens, **OPTIONS[option])
    dirty_allocator(device)
    case.check(case.gradient())


def test_through_quantised_experts_and_with_batch_axes(device):
    case = cancelling(device, format=gmg.Fp8Weight)
    case.check(case.gradient(lambda x: case.layer(x.view(3, 3, 64)).flatten(0, 1)))


@pytest.mark.parametrize("with_logits", [False, True])
def test_in_the_module_under_autocast(with_logits, device):
    case, module = cancelling(device), gmg.MoE(64, 32, 5, ROUTING, device=device)
    module.load_state_dict({name: case.given[name] for name in module.state_dict()})

    def layer(hidden):
        with torch.autocast(device, FP16):
            results = module(hidden.float(), return_router_logits=with_logits)
        return results[0] if with_logits else results

    case.check(case.gradient(layer))


def test_a_loss_on_the_logits_may_cancel_the_experts_share(device):
    case, module = cancelling(device), gmg.MoE(64, 32, 5, ROUTING, device=device, dtype=FP16)
    module.load_state_dict({name: case.given[name] for name in module.state_dict()})
    leaf, router = case.hidden.requires_grad_(), case.given["router_weight"].double()
    # Twice the dy gives 80,000 in all, and the logits take 60,000 away.
    for_logits = torch.zeros(9, 5, device=device)
    for_logits[3] = router[:, 0] * -60_000 / router[:, 0].square().sum()
    results = module(leaf, return_router_logits=True)
    (got,) = torch.autograd.grad(results, leaf, (2 * case.dy, for_logits))
    assert_near(got, 2 * case.want + for_logits.double() @ router, GRADIENT_LIMIT)


def test_compiled_checkpointed_and_transformed(device):
    case = cancelling(device)
    case.check(want := case.gradient())
    compiled = torch.compile(case.layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(case.gradient(compiled), want)
    torch.compiler.reset()
    assert_same_bits(case.gradient(partial(checkpoint, case.layer, use_reentrant=False)), want)
    assert_same_bits(torch.func.vjp(case.layer, case.hidden)[1](case.dy)[0], want)


def test_what_is_not_finite_or_does_not_fit_shows_in_its_own_row(device):
    case = cancelling(device)
    want = case.gradient()
    case.hidden[0, 5], case.dy[1, 5] = torch.nan, torch.inf
    case.hidden[2], case.dy[2] = case.hidden[3], case.dy[3] * 2
    got = case.gradient()
    assert not got[:2].isfinite().any() and got[2, 0] == torch.inf
    case.check(got)
    assert_same_bits(got[4:], want[4:])


def test_no_tokens(device):
    case = cancelling(device)
    assert case._replace(hidden=case.hidden[:0], dy=case.dy[:0]).gradient().shape == (0, 64)


@pytest.mark.gpu
def test_a_graph_finds_the_tokens_of_each_replay():
    case = cancelling("cuda")
    quiet = case._replace(dy=case.dy / 256)
    graph, got = captured(quiet.gradient)
    quiet.dy.copy_(case.dy)
    graph.replay()
    case.check(got)
