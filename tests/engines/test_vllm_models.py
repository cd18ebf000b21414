"""Whole models in a real vLLM, with the plug-in on and off.

Both are measured against transformers' FP32 model of the same weights. Stock vLLM's distance from
it is vLLM's own rounding, and ours may be `SLACK` times that. The engines start together, so run
this file in one pytest process.
"""

import copy
from contextlib import ExitStack
from importlib import metadata
from importlib.util import find_spec

import checkpoint_cases as files
import pytest
import served_models as models
import torch
from served_models import FAMILIES
from vllm_engines import COMPILED, PHASES, VOCABULARY, Offline, Server

SLACK = 1.5
OPTIONS = {"deepseek_v3": {"attention_backend": "TRITON_MLA"}, "gpt_oss": COMPILED, "mixtral": {}}
TAKEN = {
    "deepseek_v3": "model.layers.{1-2}.mlp.experts: router and experts (with the shared expert)",
    "gpt_oss": "model.layers.{0-1}.mlp.experts: top-k and experts, on vLLM's logits",
    "mixtral": "model.layers.{0-1}.block_sparse_moe.experts: top-k and experts, on vLLM's logits",
}
RELOADED = ["deepseek_v3", "mixtral"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@pytest.fixture(scope="module")
def exact(folder):
    torch.manual_seed(0)
    return {family: models.write(family, folder / family) for family in FAMILIES}


@pytest.fixture(scope="module")
def exact_reloaded(folder):
    torch.manual_seed(1)
    return {family: models.write(family, folder / f"{family}-other") for family in RELOADED}


@pytest.fixture(scope="module")
def installed(pytestconfig):
    if not find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    plugins = metadata.entry_points(group="vllm.general_plugins", name="grouped_moe_gemm")
    if not plugins or pytestconfig.getoption("--backend") != "installed":
        pytest.skip("vLLM loads the installed package: install it, and pass --backend installed")


@pytest.fixture(scope="module")
def engines(installed, folder, exact, exact_reloaded):
    scheme = files.MODELOPT | {"ignore": ["lm_head", "*self_attn*"]}
    dummy = files.write(folder / "nvfp4", {}, exact["mixtral"].config.to_dict(), scheme)
    with ExitStack() as stack:
        running = {}

        def launch(name, kind, *arguments, **options):
            running[name] = kind(folder / name, *arguments, **options)
            stack.callback(running[name].stop)

        launch("server", Server, folder / "mixtral")
        launch("dummy", Offline, True, dummy, load_format="dummy", dtype="bfloat16")
        for family, options in OPTIONS.items():
            other = family in RELOADED and folder / f"{family}-other"
            launch(f"{family}-stock", Offline, False, folder / family, **options)
            launch(f"{family}-ours", Offline, True, folder / family, other, **options)
        for name in running.keys() - {"server", "gpt_oss-ours"}:
            running[name].start()
        # Ours then finds stock vLLM's compiled graph in the cache, as after a user installs us.
        stock = running["gpt_oss-stock"]
        stock.wait_for(lambda: "torch.compile took" in stock.log())
        running["gpt_oss-ours"].start()
        yield running


@pytest.fixture(scope="module")
def rounding(engines, exact):
    def of(family):
        errors = worst_errors(exact[family], engines[f"{family}-stock"].answer())
        assert max(errors.values()) < FAMILIES[family].ceiling, f"stock vLLM is off by {errors}"
        return errors

    return of


def worst_errors(model, answer):
    return {phase: max(models.error(model, *each) for each in answer[phase]) for phase in PHASES}


def assert_within(rounding, model, answer):
    errors = worst_errors(model, answer)
    report = {phase: f"ours {errors[phase]:.4f}, stock {rounding[phase]:.4f}" for phase in PHASES}
    print(report)
    assert all(errors[phase] <= SLACK * rounding[phase] for phase in PHASES), report


def taken(engine):
    """What the plug-in's log lines say."""
    parts = (line.partition("grouped_moe_gemm takes, in ") for line in engine.log().splitlines())
    return [layers for _, found, layers in parts if found]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_stock_vllms_within_its_rounding(family, engines, exact, rounding):
    ours, stock = engines[f"{family}-ours"], engines[f"{family}-stock"]
    assert_within(rounding(family), exact[family], ours.answer())
    ((_, got),), ((_, want),) = ours.answer()["prefill"], stock.answer()["prefill"]
    assert 0 < models.distance(got, want) <= 2 * rounding(family)["prefill"]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_one_log_line_names_the_layers_taken(family, engines):
    ours, stock = engines[f"{family}-ours"], engines[f"{family}-stock"]
    for engine in (ours, stock):
        assert engine.answered(), engine.tail()
    assert (taken(ours), taken(stock)) == ([TAKEN[family]], [])


@pytest.mark.gpu
def test_stock_vllms_compiled_graph_is_not_reused(engines, folder):
    """Marlin pads the hidden size and we do not, so the two graphs differ in their shapes."""
    assert engines["gpt_oss-ours"].answered(), engines["gpt_oss-ours"].tail()
    assert "'MARLIN' Mxfp4 MoE backend" in engines["gpt_oss-stock"].log()
    assert len(list(folder.glob("cache/torch_compile_cache/torch_aot_compile/*/rank_*/model"))) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", RELOADED)
def test_captured_graphs_read_reloaded_weights(family, engines, exact_reloaded, rounding):
    answer = engines[f"{family}-ours"].answer("reloaded")
    assert_within(rounding(family), exact_reloaded[family], answer)


@pytest.mark.gpu
def test_vllm_serve_answers_a_client(engines, exact, rounding):
    assert_within(rounding("mixtral"), exact["mixtral"], engines["server"].answer())
    assert taken(engines["server"]) == [TAKEN["mixtral"]]


@pytest.mark.gpu
def test_dummy_nvfp4_weights_load_and_run(engines):
    answer = engines["dummy"].answer()
    assert all(rows.isfinite().all() for phase in PHASES for _, rows in answer[phase])
    assert taken(engines["dummy"]) == [TAKEN["mixtral"]]


def wrong_scale(experts):
    experts.down_proj.mul_(1.5)


def gate_for_up(experts):
    weight = experts.gate_up_proj
    if experts.is_concatenated:
        weight.copy_(weight.roll(weight.shape[1] // 2, 1))
    else:
        weight.copy_(weight.unflatten(-1, (-1, 2)).flip(-1).flatten(-2))


def no_bias(experts):
    experts.gate_up_proj_bias.zero_()


@pytest.mark.parametrize(
    ("family", "fault"),
    [(family, fault) for family in FAMILIES for fault in (wrong_scale, gate_for_up)]
    + [("gpt_oss", no_bias)],
)
@torch.no_grad()
def test_wrong_experts_would_exceed_the_largest_tolerance(family, fault, exact):
    wrong, tokens = copy.deepcopy(exact[family]), torch.randint(VOCABULARY, (32,)).tolist()
    for experts in files.experts_of(wrong).values():
        fault(experts)
    error = models.error(exact[family], tokens, models.logprobs(wrong, tokens))
    assert error > 1.5 * SLACK * FAMILIES[family].ceiling
