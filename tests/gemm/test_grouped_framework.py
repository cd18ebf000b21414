"""The grouped GEMMs among PyTorch's compiler, graphs, streams and allocator."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from checking import assert_rows_close, assert_same_bits, captured
from grouped_cases import ORDERS, Case, both_functions, every_form
from torch.utils.checkpoint import checkpoint
from weight_cases import E4M3, random_weight

import grouped_moe_gemm as gmg


@pytest.fixture
def compiled():
    yield lambda f, backend="aot_eager": torch.compile(
        f, fullgraph=True, dynamic=True, backend=backend
    )
    torch.compiler.reset()


def result_and_gradients(function, case):
    inputs = [
        x.requires_grad_() for x in (case.a, case.b, case.options.get("bias")) if x is not None
    ]
    result = function(*case.args, **case.options)
    return result, *torch.autograd.grad(result, inputs, torch.full_like(result, 0.5))


def assert_trains_alike(graph, function, case):
    for got, want in zip(*(result_and_gradients(f, case) for f in (graph, function)), strict=True):
        assert_same_bits(got, want)


@every_form
def test_one_compiled_graph_gives_eagers_bits_forward_and_backward(form, compiled, device):
    graph = compiled(gmg.grouped_mm)
    for sizes, stance in [((19, 0, 30), "default"), ((7, 150, 0, 4), "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            case = Case.small(form, device, sizes=sizes, bias=torch.float32)
            assert_trains_alike(graph, gmg.grouped_mm, case)


def test_a_checkpointed_block_compiles_under_autocast(compiled, device):
    def block(a, b, offs):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(lambda *x: gmg.grouped_mm(*x).relu(), a, b, offs, use_reentrant=False)

    case = Case.small("m", device)
    assert_trains_alike(compiled(block), block, replace(case, a=case.a.float(), b=case.b.float()))


def test_inductor_keeps_the_operands_orders(compiled):
    case = Case.small("m", "cpu")
    assert_trains_alike(compiled(gmg.grouped_mm, "inductor"), gmg.grouped_mm, case)


@pytest.mark.parametrize("block", [None, 128])
def test_quantising_and_the_scaled_product_compile(block, compiled, device):
    def product(x, b, scale_b, offs, out):
        a, scale_a = gmg.quantize_fp8(x, block)
        gmg.scaled_grouped_mm(a, b, scale_a, scale_b, offs, out=out)
        return gmg.scaled_grouped_mm(a, b, scale_a, scale_b, offs)

    graph = compiled(product)
    for sizes, stance in [((19, 0, 30), "default"), ((7, 150, 0), "fail_on_recompile")]:
        case = Case.small("m", device, E4M3, sizes, blocks=block is not None)
        given = case.a.half(), case.b, case.scales[1], case.offs
        out, eager_out = (given[0].new_zeros(case.shape) for _ in range(2))
        with torch.compiler.set_stance(stance):
            assert_same_bits(graph(*given, out), product(*given, eager_out))
        assert_same_bits(out, eager_out)


def test_a_compiled_group_gemm_quantises_when_eager_does(compiled, device):
    weight, graph = random_weight("fp8", 2, 136, 160, device).given, compiled(gmg.moe_group_gemm)
    for rows in (9, 300):
        x, counts = torch.randn(rows, 160, device=device), torch.tensor([4, rows], device=device)
        given = x.bfloat16(), weight, counts
        assert_same_bits(graph(*given), gmg.moe_group_gemm(*given))


@both_functions
def test_the_schema_and_fake_kernel_are_true(dtype, device):
    case = Case.small("m", device, dtype, bias=torch.float32)
    op = getattr(gmg.ops, f"{case.function.__name__}_out")
    # torch's test of a schema cannot compare FP8 tensors.
    tests = ["test_faketensor", "test_aot_dispatch_dynamic"] + ["test_schema"] * (dtype != E4M3)
    results = torch.library.opcheck(op, case.raw_arguments(case.run()), test_utils=tests)
    assert set(results.values()) == {"SUCCESS"}


@both_functions
@every_form
def test_meta_tensors_give_the_results_shape(dtype, form):
    case = Case.small(form, "meta", dtype, out_dtype=torch.float32)
    assert (case.run().shape, case.run().dtype) == (case.shape, torch.float32)


def large(form, dtype, device="cuda", **options):
    return Case.small(form, device, dtype, (300, 0, 141, 40), bias=torch.float32, **options)


@both_functions
@every_form
def test_a_new_thread_may_make_the_first_call(dtype, form, device):
    case = large(form, dtype, device)
    with ThreadPoolExecutor(1) as pool:
        case.assert_right(pool.submit(case.run).result())


@pytest.mark.gpu
@both_functions
@pytest.mark.parametrize("form", ["m", "n", "k"])
def test_graph_replays_follow_new_inputs_and_offsets(dtype, form):
    case, got, want = large(form, dtype), [], []
    graph, result = captured(case.run)
    for _ in range(100):
        case.a.copy_(torch.randn(case.a.shape, device="cuda"))
        case.offs.random_(-50, 550)
        graph.replay()
        got.append(result.clone()), want.append(case.run())
    assert torch.equal(torch.stack(got), torch.stack(want))


@pytest.mark.gpu
def test_a_training_step_does_not_synchronise():
    case = large("m", torch.float16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result_and_gradients(gmg.grouped_mm, case)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@both_functions
@pytest.mark.parametrize("form", ["m", "k"])
def test_two_streams_at_once_give_the_serial_bits_every_time(dtype, form):
    streams = [(torch.cuda.Stream(), large(form, dtype), []) for _ in range(2)]
    torch.cuda.synchronize()
    for turn in range(125):
        for stream, case, results in streams:
            with torch.cuda.stream(stream):
                if turn == 0:  # the queues fill meanwhile, so that the calls overlap
                    torch.cuda._sleep(5_000_000)
                results.append(case.run())
    torch.cuda.synchronize()
    for _, case, results in streams:
        assert (torch.stack(results) == case.run()).all()


@pytest.mark.gpu
@both_functions
def test_values_written_just_before_the_call_are_used(dtype):
    case = large("m", dtype)
    want = case.run()
    for tensor in (*case.args, case.options["bias"]):
        bits = tensor.view(torch.uint8) if tensor.dtype == E4M3 else tensor
        values = bits.clone()
        bits.zero_()
        torch.cuda._sleep(1_000_000)
        torch.mul(values, 1, out=bits)
        assert_same_bits(case.run(), want)


@pytest.mark.gpu
def test_products_in_a_chain_each_read_the_last_ones_result():
    """In a graph the kernels follow each other closely."""
    case = Case.of_groups("m", [900, 300, 700], 0, 512, 512, "cuda", spare=0)
    weights = [case.b / 23, case.b.mT / 23] * 3

    def chain(between):
        x = case.a
        for weight in weights:
            x = gmg.grouped_mm(x, weight, case.offs)
            between()
        return x

    want = chain(torch.cuda.synchronize)
    graph, result = captured(lambda: chain(lambda: None))
    for _ in range(5):
        graph.replay()
        assert_rows_close(result, want, 0)


@pytest.mark.parametrize("form", ["m", "k"])
def test_ragged_groups_of_small_integers_are_exact_every_time(form, device):
    sizes = torch.randint(200 if device == "cuda" else 9, (256,)).tolist()
    case = Case.of_groups(form, sizes, 72, 72, 128, device, torch.float16, lines="aligned")
    case.a.random_(-2, 3), case.b.random_(-2, 3)
    exact, runs = case.exact()[0].half(), range(1000 if device == "cuda" else 2)
    assert sum((case.run() != exact).sum() for _ in runs) == 0


@pytest.mark.gpu
@every_form
@pytest.mark.parametrize("lines", ["aligned", "odd"])
def test_a_call_allocates_its_result_and_nothing_else(form, lines):
    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    cases = [large(form, torch.bfloat16, orders=orders, lines=lines) for orders in ORDERS]
    cases += [large(form, E4M3, lines=lines, blocks=blocks) for blocks in {False, form == "m"}]
    for case in cases:
        before = allocations()
        case.run(out=case.run())
        assert allocations() == before + 1, case
