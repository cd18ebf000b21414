"""Gradients of the whole layer, among the compiler, checkpointing, autocast and CUDA graphs."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from call_cases import FUNCTIONS, arguments, assert_same_results, call, parts
from checking import assert_same_bits, dirty_allocator, relative_error
from exact_layer import assert_near, exact_experts, exact_weights
from routing_cases import MODELS
from test_moe_arguments import BAD, tensor_names
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from training_cases import GRADIENT_LIMIT, in_float64, layer_of, named, trained

import grouped_moe_gemm as gmg

WITH_GRADIENTS = [function for function in FUNCTIONS if function != "moe_group_gemm"]
every_function = pytest.mark.parametrize("function", WITH_GRADIENTS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def leaves_of(given):
    """Makes every tensor that can have a gradient require one."""
    vectors = (given["routing"].scale, given["routing"].logit_bias) if "routing" in given else ()
    tensors = (t for t in (*given.values(), *vectors) if torch.is_tensor(t))
    return [t.requires_grad_() for t in tensors if t.is_floating_point()]


def step(run, given):
    """The results of `run(given)` and all gradients."""
    leaves, results = leaves_of(given), parts(run(given))
    first = results[0]
    dy = torch.arange(first.numel(), device=first.device).cos().view(first.shape).to(first.dtype)
    for leaf in leaves:
        leaf.grad = None
    dirty_allocator(first.device)
    first.backward(dy)
    return *(result.detach() for result in results), *(leaf.grad for leaf in leaves)


def assert_same_step(got, want):
    assert all(gradient is not None for gradient in got)
    assert_same_results(got, want)


@pytest.mark.parametrize("name", ["mixtral", "deepseek-v3", "llama-4", "gemma-4", "nemotron-3"])
@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_fused_moes_gradients_are_those_of_the_float64_loop(name, format, device):
    model = MODELS[name]
    expert_map = torch.arange(model.experts, device=device) % 7
    layer = layer_of(format, 96, 64, 6, device, expert_map=expert_map, **model.options)
    for tokens in (0, 24, 300):
        hidden, routing = layer.hidden(tokens), model.routing(device)
        given = named(layer, hidden, None, None) | {"router_weight": layer.router(model.experts)}
        del given["topk_weights"], given["topk_ids"]
        leaves, dy = trained(given, ("hidden", "router_weight", "w13", "w2")), layer.hidden(tokens)
        y = gmg.fused_moe(routing=routing, **given | leaves)
        assert_same_bits(y, gmg.fused_moe(routing=routing, **given))

        _, ids = gmg.route(hidden, given["router_weight"], routing)
        exact = in_float64(layer, given) | {"router_weight": given["router_weight"].double()}
        exact |= (exact_leaves := trained(exact, leaves))
        logits = exact["hidden"] @ exact.pop("router_weight").T
        scale = routing.scale.double() if torch.is_tensor(routing.scale) else None
        weights = exact_weights(logits, ids, routing, scale)
        want, _ = exact_experts(topk_weights=weights, topk_ids=ids, **exact)
        wanted = torch.autograd.grad(want, list(exact_leaves.values()), dy.double())
        y.backward(dy)
        for (argument, leaf), gradient in zip(leaves.items(), wanted, strict=True):
            assert_near(leaf.grad, gradient, GRADIENT_LIMIT, argument)


@every_function
def test_one_compiled_graph_gives_eagers_gradients_at_any_size(function, device):
    eager = partial(call, function)
    graph = torch.compile(lambda g: eager(g), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(5, "default"), (150, "fail_on_recompile"), (0, "default")]:
        given = arguments(function, device, tokens)
        with torch.compiler.set_stance(stance):
            assert_same_step(step(graph, given), step(eager, given))


@pytest.mark.parametrize(("format", "backend"), [("transposed", "inductor"), ("fp8", "aot_eager")])
def test_a_compiled_step_with_options_and_checkpointing(format, backend, device):
    def layer(given):
        return gmg.fused_moe(**given, activation=gmg.SwiGLU(1.3, 1.702, 1))

    def checkpointed(given):
        return checkpoint(
            lambda x: layer(given | {"hidden": x}), given["hidden"], use_reentrant=False
        )

    given = arguments("fused_moe", device, 20, format)
    given["workspace"] = torch.empty(1 << 20, dtype=torch.uint8, device=device)
    graph = torch.compile(checkpointed, fullgraph=True, dynamic=True, backend=backend)
    assert_same_step(step(graph, given), step(layer, given))


def test_the_workspaces_size_puts_no_guard_on_the_number_of_tokens():
    given = arguments("fused_moe", "cpu")
    graph = torch.compile(gmg.fused_moe, fullgraph=True, dynamic=True, backend="aot_eager")
    graph(**given)
    for tokens in (1500, 33000):
        given["hidden"] = torch.randn(tokens, 96).bfloat16()
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_bits(graph(**given), gmg.fused_moe(**given))


@every_function
@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_activation_checkpointing_changes_no_bits(function, kind, device):
    saved = [torch.ops.grouped_moe_gemm._fused_experts_saving.default]
    selective = {"context_fn": partial(create_selective_checkpoint_contexts, saved)}

    def checkpointed(given):
        name = next(iter(given))
        return checkpoint(
            lambda first: call(function, given | {name: first}),
            given[name],
            use_reentrant=kind == "reentrant",
            **(selective if kind == "selective" else {}),
        )

    for tokens in (0, 130):
        given = arguments(function, device, tokens)
        assert_same_step(step(checkpointed, given), step(partial(call, function), given))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "nvfp4"])
@pytest.mark.parametrize("tokens", [4, 600])
def test_a_graph_of_forward_and_backward_follows_other_routing(format, tokens):
    given = arguments("fused_moe", "cuda", tokens, format)
    leaves, dy = leaves_of(given), torch.randn_like(given["hidden"])

    def both():
        y = gmg.fused_moe(**given)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both()
    for _ in range(6):
        with torch.no_grad():
            given["hidden"].normal_(), dy.normal_(), given["expert_map"].random_(-1, 5)
        graph.replay()
        assert_same_results(results, both())


@pytest.mark.parametrize("function", [f for f in WITH_GRADIENTS if f != "select_experts"])
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_autocast_casts_fp32_inputs_and_their_gradients_come_back_in_fp32(
    function, compiles, device
):
    given = arguments(function, device)
    wide = {n: t.float() for n, t in given.items() if getattr(t, "dtype", 0) == torch.bfloat16}
    for name in given.keys() & {"router_weight", "router_weights"}:  # which autocast leaves alone
        given[name] = given[name].float()

    def under_autocast(given):
        with torch.autocast(device, torch.bfloat16):
            return call(function, given)

    run = torch.compile(under_autocast, fullgraph=True, backend="aot_eager", disable=not compiles)
    want = step(partial(call, function), given)
    with torch.no_grad():
        assert_same_bits(parts(run(given | wide))[0], want[0])
    for got, wanted in zip(step(run, given | wide), want, strict=True):
        # An FP32 weight gradient has another kernel, whose sums may round the other way.
        assert relative_error(got.to(wanted.dtype), wanted) < 1e-3
    assert all(leaf.grad.dtype == torch.float32 for leaf in wide.values())


@every_function
def test_double_backward_is_refused(function, device):
    given = arguments(function, device)
    leaves = leaves_of(given)
    with pytest.raises(NotImplementedError, match=r"^create_graph: .*no double backward"):
        torch.autograd.grad(parts(call(function, given))[0].sum(), leaves, create_graph=True)


@every_function
def test_a_change_to_an_input_before_backward_is_noticed(function, device):
    given = arguments(function, device)
    for leaf in leaves_of(given):
        loss = parts(call(function, given))[0].sum()
        leaf.detach().mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@every_function
def test_a_result_may_change_in_place_and_out_stays_outside_autograd(function, device):
    given = arguments(function, device)
    want = step(lambda g: parts(call(function, g))[0] * 2, given)
    assert_same_step(step(lambda g: parts(call(function, g))[0].mul_(2), given), want)
    with torch.no_grad():
        out = call(function, given)
    assert not parts(call(function, given, out=out))[0].requires_grad


@every_function
def test_meta_tensors_give_the_gradients_shapes(function):
    got, want = (step(partial(call, function), arguments(function, d)) for d in ("meta", "cpu"))
    assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in want]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.finished = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.namespace == "grouped_moe_gemm" and not op._opname.startswith("_validate_"):
            self.finished.append((op, args))
        return result


@every_function
def test_with_gradients_on_a_bad_argument_is_named_before_anything_runs(function, device):
    given = arguments(function, device)
    leaves_of(given)
    cases = [case for case in BAD[function] if case[0] != "out_dtype"]
    cases += [(name, torch.Tensor.double) for name in tensor_names(given)]
    if function.startswith("fused"):
        cases += [
            ("workspace", lambda _: torch.zeros(8, device=device)),
            ("hidden", lambda _: None),
        ]
    for name, change, *blamed in cases:
        bad = change(given.get(name))
        with Recorder() as recorder, pytest.raises(ValueError, match=rf"^{[*blamed, name][0]}: "):
            call(function, given, **{name: bad})
        assert not recorder.finished
    for name in tensor_names(given)[1:]:
        with pytest.raises(ValueError, match="must be on the device of"):
            call(function, given, **{name: given[name].to("meta" if device == "cpu" else "cpu")})


@every_function
def test_the_schemas_and_fake_kernels_of_forward_and_backward_are_true(function, device):
    given = arguments(function, device, format="transposed")
    with Recorder() as recorder:
        step(partial(call, function), given)
    assert len(recorder.finished) == (4 if function == "fused_moe" else 2)
    for op, args in recorder.finished:
        args = [arg.detach() if torch.is_tensor(arg) else arg for arg in args]
        results = torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("function", ["fused_experts", "fused_moe"])
def test_a_callers_workspace_serves_if_it_is_large_enough(function, device):
    given = arguments(function, device, 130)
    want = step(partial(call, function), given)
    for size in (0, 1000, 1 << 22):
        workspace = torch.zeros(size, dtype=torch.uint8, device=device)
        with Recorder() as recorder:
            assert_same_step(step(partial(call, function, workspace=workspace), given), want)
        used = any(arg is workspace for _, args in recorder.finished for arg in args)
        assert used == (size > 1000)


def test_only_the_preactivation_and_the_choice_are_saved(device):
    given, saved = arguments("fused_moe", device, 300), {}
    given["routing"] = replace(given["routing"], selection_bias=None)
    inputs = {t.data_ptr() for t in (*leaves_of(given), given["expert_map"])}

    def pack(tensor):
        saved[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        gmg.fused_moe(**given)
    sizes = sorted(size for address, size in saved.items() if address not in inputs)
    assert sizes == [600 * 4, 600 * 4, 600 * 128 * 2]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "mib"), [("qwen3.5", 128.6), ("qwen3", 192.6), ("mixtral", 896.4)]
)
def test_memory_held_for_backward_at_8192_tokens(name, mib):
    m = MODELS[name]
    torch.cuda.empty_cache()  # a reused block would count with its whole size
    like = {"dtype": torch.bfloat16, "device": "cuda"}
    layer = gmg.MoE(m.hidden, m.intermediate, m.experts, gmg.Routing(m.top_k), **like)
    hidden = torch.randn(8192, m.hidden, requires_grad=True, **like)
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    y = layer(hidden)
    held = torch.cuda.memory_stats()["requested_bytes.all.current"] - before - y.nbytes
    assert held <= mib * 2**20
    y.backward(y.detach())
    assert all(leaf.grad.isfinite().all() for leaf in (hidden, *layer.parameters()))
