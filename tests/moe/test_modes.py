"""Selective checkpointing, `torch.func` and forward mode give the right result or raise."""

from functools import partial

import pytest
import torch
from call_cases import assert_same_results
from checking import assert_same_bits
from mode_cases import ALL, RAW, WITH_GRADIENTS, WITH_OUT, WITHOUT_GRADIENTS, grouped_mm, randn
from test_linear_experts import block_on
from torch import func
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

POLICIES = {
    "ours": lambda _, op, *args, **kwargs: op.namespace == "grouped_moe_gemm",
    "everything": lambda *args, **kwargs: True,
    "nothing": lambda *args, **kwargs: False,
}
no_forward_mode = partial(pytest.raises, NotImplementedError, match="no forward-mode")
no_gradient = partial(pytest.raises, NotImplementedError, match="no gradients")
no_double_backward = partial(pytest.raises, NotImplementedError, match="no double backward")


def among(*tables):
    return pytest.mark.parametrize("name", [name for table in tables for name in table])


@pytest.fixture
def compiled():
    yield partial(torch.compile, backend="aot_eager")
    torch.compiler.reset()


def loss_of(function):
    """Its backward pass reads the function's result."""
    return lambda *inputs: function(*inputs).float().sin().sum()


def gradients(loss, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(loss(*leaves), leaves)


def func_grad(loss, inputs):
    return func.grad(loss, tuple(range(len(inputs))))


def selective(loss, policy):
    contexts = partial(create_selective_checkpoint_contexts, POLICIES[policy])
    return lambda *inputs: checkpoint(loss, *inputs, use_reentrant=False, context_fn=contexts)


def frozen(name, device):
    """A loss in which the function's inputs need no gradient, but its result is needed for one."""
    function, inputs = ALL[name](device)
    return loss_of(lambda gain: function(*inputs).float() * gain), [
        torch.tensor(0.75, device=device)
    ]


@pytest.fixture
def new_tensors_hold_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def check_selective(name, loss, inputs, policy):
    try:
        got = gradients(selective(loss, policy), inputs)
    except RuntimeError as error:  # torch may refuse any write to a tensor that it has saved
        assert policy == "everything" and name.endswith("out") and "mutated" in str(error)
    else:
        assert_same_results(got, gradients(loss, inputs))


@among(WITH_GRADIENTS)
@pytest.mark.parametrize("policy", POLICIES)
def test_selective_checkpointing_changes_no_gradient(name, policy, device, new_tensors_hold_nan):
    function, inputs = ALL[name](device)
    check_selective(name, loss_of(function), inputs, policy)


@among(ALL)
@pytest.mark.parametrize("policy", POLICIES)
def test_recomputation_repeats_a_call_without_gradients(name, policy, device, new_tensors_hold_nan):
    check_selective(name, *frozen(name, device), policy)


@pytest.mark.parametrize("name", ["grouped_mm", "fused_moe", "fused_moe+shared"])
def test_a_saved_product_is_not_computed_again(name):
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op.namespace != "grouped_moe_gemm" or "_validate_" in op.name()
            return op(*args, **kwargs or {})

    function, inputs = ALL[name]("cpu")
    gain = torch.ones((), requires_grad=True)
    leaves = [x.requires_grad_() for x in inputs]
    loss = selective(loss_of(lambda gain: function(*leaves) * gain), "ours")(gain)
    with Refusing():
        assert torch.autograd.grad(loss, gain)[0] != 0


@among(["grouped_mm", "fused_moe", "fused_moe+shared", "scaled_grouped_mm", "route-out"])
@pytest.mark.parametrize("policy", POLICIES)
def test_selective_checkpointing_compiles(name, policy, compiled):
    function, inputs = ALL[name]("cpu")
    cases = [frozen(name, "cpu")] + [(loss_of(function), inputs)] * (name in WITH_GRADIENTS)
    for loss, inputs in cases:
        graph = compiled(selective(loss, policy), fullgraph=True)
        assert_same_results(gradients(graph, inputs), gradients(loss, inputs))


@among(WITH_GRADIENTS)
def test_grad_and_vjp_give_autograds_bits(name, device):
    function, inputs = ALL[name](device)
    loss = loss_of(function)
    want = gradients(loss, inputs)
    assert_same_results(func_grad(loss, inputs)(*inputs), want)
    assert_same_bits(func.grad(loss)(*inputs), want[0])
    value, backward = func.vjp(loss, *inputs)
    for _ in range(2):
        assert_same_results(backward(torch.ones_like(value)), want)


@among(ALL)
def test_grad_passes_by_a_call_that_it_does_not_follow(name, device):
    loss, inputs = frozen(name, device)
    assert_same_results(func_grad(loss, inputs)(*inputs), gradients(loss, inputs))


@among(WITH_GRADIENTS)
def test_an_outer_grad_sees_a_call_that_the_inner_one_does_not_follow(name):
    function, (first, *rest) = ALL[name]("cpu")

    def through_inner_grad(x):
        return func.grad(lambda gain: loss_of(function)(x * 1, *rest) * gain)(torch.ones(()))

    (want,) = gradients(lambda x: loss_of(function)(x, *rest), [first])
    assert_same_bits(func.grad(through_inner_grad)(first), want)
    assert_same_bits(gradients(through_inner_grad, [first])[0], want)


@among(WITH_GRADIENTS)
def test_vmap_gives_each_samples_result_and_gradient(name, device):
    function, (first, *rest) = ALL[name](device)
    loss, samples = loss_of(lambda x: function(x, *rest)), torch.stack([first, -first])
    if name == "logits_out":  # one buffer cannot take every sample's
        with pytest.raises(RuntimeError, match="Batching rule"):
            func.vmap(loss)(samples)
        return
    got = func.vmap(lambda x: function(x, *rest))(samples)
    assert_same_bits(got, torch.stack([function(x, *rest) for x in samples]))
    want = torch.stack([gradients(loss, [x])[0] for x in samples])
    torch.testing.assert_close(func.vmap(func.grad(loss))(samples), want)


@among(WITH_GRADIENTS)
def test_jacrev_gives_autograds_jacobian(name):
    function, (first, *rest) = ALL[name]("cpu")

    def some(x):
        return function(x, *rest).flatten()[:3]

    assert_same_bits(func.jacrev(some)(first), torch.autograd.functional.jacobian(some, first))


@among(WITHOUT_GRADIENTS, WITH_OUT, RAW)
def test_a_missing_gradient_raises_instead_of_being_zero(name):
    function, (first, *rest) = ALL[name]("cpu")

    def loss(x):
        return function(x, *rest).sum() + x.sum()

    with no_gradient():
        func.grad(loss)(first)
    with no_gradient():
        func.grad(lambda x: func.grad(lambda gain: loss(x * 1) * gain)(torch.ones(())))(first)
    with pytest.raises(RuntimeError, match="Batching rule"):
        func.vmap(loss)(torch.stack([first, first]))
    if name in WITHOUT_GRADIENTS:
        with no_gradient():
            gradients(loss, [first])
    detached = func.grad(lambda x: function(x, *rest).detach().sum() + x.sum())(first)
    assert (detached == 1).all()


@among(ALL)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_raises_instead_of_dropping_a_tangent(name, grad_mode):
    function, inputs = ALL[name]("cpu")
    for i, x in enumerate(inputs):

        def of_one(x, i=i):
            return function(*inputs[:i], x, *inputs[i + 1 :])

        with grad_mode(), no_forward_mode():
            func.jvp(of_one, (x,), (x,))
        if name not in RAW:
            with grad_mode(), forward_ad.dual_level(), no_forward_mode():
                of_one(forward_ad.make_dual(x, x))


@among(ALL)
def test_forward_mode_passes_by_a_call_without_tangents(name):
    loss, (gain,) = frozen(name, "cpu")
    (want,), one = gradients(loss, [gain]), torch.ones(())
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(gain, one))).tangent
    for got in (tangent, func.jacfwd(loss)(gain)):
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@among(WITH_GRADIENTS)
def test_second_derivatives_that_we_lack_raise(name):
    function, (first, *rest) = ALL[name]("cpu")

    def loss(x):  # linear in the result, so that only our backward pass depends on x
        return function(x, *rest).sum()

    with no_forward_mode():
        func.hessian(loss)(first)
    leaf = first.detach().requires_grad_()
    result = function(leaf, *rest)
    with forward_ad.dual_level(), no_forward_mode():
        ones = torch.ones_like(result)
        torch.autograd.grad(result, leaf, forward_ad.make_dual(ones, ones))
    if name not in ("grouped_mm", "grouped_mm_of_a_view", "unfused"):
        with no_double_backward():
            func.grad(lambda x: func.grad(loss)(x).sum())(first)
        with no_double_backward():
            func.grad(loss)(leaf).sum().backward()


def test_grouped_mm_has_gradients_of_gradients(device):
    function, (_, b, bias) = grouped_mm(device)
    a = b.view(-1)[:160].view(5, 32)

    def loss(b):
        return func.grad(loss_of(function))(a, b, bias).float().square().sum()

    leaves = [x.detach().requires_grad_() for x in (a, b)]
    (first,) = torch.autograd.grad(loss_of(function)(*leaves, bias), leaves[0], create_graph=True)
    (want,) = torch.autograd.grad(first.float().square().sum(), leaves[1])
    assert_same_bits(func.grad(loss)(b), want)


def test_separate_experts_have_gradients_through_functional_call(device):
    block, hidden = block_on(device), randn(device, 5, 64)
    parameters = dict(block.named_parameters())
    got = func.grad(loss_of(lambda p: func.functional_call(block, p, hidden)[0]))(parameters)
    want = torch.autograd.grad(loss_of(lambda: block(hidden)[0])(), list(parameters.values()))
    assert_same_results(tuple(got.values()), want)


@among(ALL)
def test_functionalize_raises(name):
    function, inputs = ALL[name]("cpu")
    with pytest.raises(RuntimeError, match=r"(?i)functionaliz"):
        func.functionalize(function)(*inputs)


@among(["grouped_mm", "fused_moe", "moe_group_gemm", "route-out"])
def test_compiled_transforms_do_as_eager_ones(name, compiled):
    function, inputs = ALL[name]("cpu")
    loss = loss_of(function)
    graph = compiled(func_grad(loss, inputs))
    if name in WITH_GRADIENTS:
        assert_same_results(graph(*inputs), gradients(loss, inputs))
    else:
        with no_gradient():
            graph(*inputs)
    with no_forward_mode():
        compiled(lambda *inputs: func.jvp(loss, inputs, inputs))(*inputs)
    with forward_ad.dual_level(), no_forward_mode():
        compiled(loss)(*[forward_ad.make_dual(x, x) for x in inputs])
