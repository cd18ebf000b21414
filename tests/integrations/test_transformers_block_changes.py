"""A block runs transformers' code whenever one call of ours would compute something else."""

import copy

import pytest
import torch
import torch.distributed as dist
from checking import assert_same_bits, relative_error
from model_cases import HIDDEN, Operators, blocks_in, is_fused, loaded_model, own_forward
from torch import nn
from torch.nn.utils import parametrize

from grouped_moe_gemm.integrations._block import fuse_blocks
from grouped_moe_gemm.integrations.transformers import from_pretrained

HIDDEN_STATES = torch.randn(2, 12, HIDDEN, generator=torch.Generator().manual_seed(0)).half()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    loaded_model(folder := tmp_path_factory.mktemp("qwen"), "qwen2_moe")
    return folder


def load(folder):
    return from_pretrained(folder, dtype=torch.float16, device="cpu", progress=False)


@pytest.fixture
def block(folder):
    return blocks_in(load(folder))[0]


@torch.no_grad()
def assert_own_code_runs(block, hidden=HIDDEN_STATES):
    torch.manual_seed(1)
    with Operators() as seen:
        got = block(hidden.clone())
    assert "topk" in seen.names and "fused_moe_out" not in seen.names
    torch.manual_seed(1)
    torch.testing.assert_close(got, own_forward(block, hidden.clone()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "path",
    ["gate", "experts", "shared_expert", "shared_expert.up_proj", "shared_expert_gate"],
)
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_runs_for_as_long_as_it_is_there(kind, path, block):
    calls = []
    register = getattr(block.get_submodule(path), f"register_{kind}_hook")
    with register(lambda *_: calls.append(1)):
        assert not is_fused(block)
        block(HIDDEN_STATES.clone().requires_grad_()).sum().backward()
    assert calls == [1] and is_fused(block)


def test_a_hook_on_all_modules_sees_the_router(block):
    called = []
    with nn.modules.module.register_module_forward_hook(lambda one, *_: called.append(one)):
        block(HIDDEN_STATES)
    assert block.gate in called and is_fused(block)


def test_a_hook_on_gpt_osss_block_gets_the_routing_weights(tmp_path):
    block, results = blocks_in(loaded_model(tmp_path, "gpt_oss"))[0], []
    assert block(HIDDEN_STATES)[1] is None
    block.register_forward_hook(lambda _, __, result: results.append(result))
    block(HIDDEN_STATES)
    assert results[0][1].shape == (24, 2)


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


CHANGES = {
    "top_k": lambda b: setattr(b.gate, "top_k", 3),
    "renormalize": lambda b: setattr(b.gate, "norm_topk_prob", True),
    "activation": lambda b: setattr(b.experts, "act_fn", nn.GELU()),
    "shared activation": lambda b: setattr(b.shared_expert, "act_fn", nn.GELU()),
    "bias": lambda b: setattr(b.shared_expert_gate, "bias", nn.Parameter(torch.ones(1).half())),
    "wrapper": lambda b: setattr(b, "shared_expert", nn.Sequential(b.shared_expert, Doubled())),
    "forward": lambda b: setattr(b.shared_expert, "forward", torch.sin),
    "parametrization": lambda b: parametrize.register_parametrization(b.gate, "weight", Doubled()),
    "implementation": lambda b: setattr(b.experts.config, "_experts_implementation", "eager"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_followed(change, block):
    CHANGES[change](block)
    assert_own_code_runs(block)


def test_a_later_change_to_a_class_is_followed(block, monkeypatch):
    monkeypatch.setattr(type(block.shared_expert), "forward", lambda _, x: x)
    assert_own_code_runs(block)


def test_an_fp32_input_is_not_rounded_for_the_router(block):
    with torch.autocast("cpu", torch.float16):
        assert_own_code_runs(block.float(), HIDDEN_STATES.float())


def test_jitter_is_applied_in_training_and_the_check_draws_no_random_numbers(tmp_path):
    noisy = blocks_in(loaded_model(tmp_path, "mixtral", router_jitter_noise=0.01))[0]
    assert is_fused(noisy)
    assert_own_code_runs(noisy.train())
    noisy.jitter_noise, state = 0.0123, torch.get_rng_state()
    fuse_blocks(noisy)
    assert is_fused(noisy.eval()) and torch.equal(torch.get_rng_state(), state)


def weights_changed(change):
    return lambda self, x, own: (lambda a, b, c: (a, change(b), c))(*own(self, x))


@pytest.mark.parametrize(
    ("path", "forward", "same"),
    [
        ("gate", weights_changed(lambda w: 1.5 * w), True),
        ("gate", weights_changed(lambda w: w / w.sum(-1, keepdim=True)), True),
        ("gate", weights_changed(lambda w: w**1.01), False),
        ("gate", weights_changed(torch.Tensor.detach), False),
        ("gate", lambda self, x, own: own(self, x.clamp(-20, 20)), False),
        ("shared_expert", lambda self, x, own: 1.01 * own(self, x), False),
        ("shared_expert", lambda self, x, own: own(self, x.abs()), False),
        ("shared_expert", lambda self, x, own: own(self, x) * self.config.vocab_size / 96, False),
    ],
)
def test_code_is_judged_by_what_it_computes(path, forward, same, block, folder, monkeypatch):
    kind = type(block.get_submodule(path))
    own = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: forward(self, x, own))
    block = blocks_in(load(folder))[0]
    assert is_fused(block) == same
    errors = relative_error(block(HIDDEN_STATES), own_forward(block, HIDDEN_STATES), -1)
    assert errors.median() < 0.003


@pytest.mark.parametrize(
    ("modules", "parameters", "stays"),
    [
        (["q_proj"], None, True),
        (r".*shared_expert\.\w+_proj", None, False),
        (["shared_expert_gate"], None, False),
        ([], ["mlp.gate.weight"], False),
        ([], ["experts.down_proj"], False),
    ],
)
def test_adapters_train_wherever_they_are(modules, parameters, stays, folder):
    peft = pytest.importorskip("peft")
    block, ids = blocks_in(model := load(folder))[0], torch.arange(3, 27).view(2, 12)
    lora = peft.LoraConfig(
        r=2, target_modules=modules, target_parameters=parameters, init_lora_weights=False
    )
    tuned = peft.get_peft_model(model, lora)
    assert is_fused(block) == stays
    out = tuned(ids, labels=ids)
    out.loss.backward()
    assert all(p.grad.any() for p in tuned.parameters() if p.requires_grad)
    merged = tuned.merge_and_unload()
    assert is_fused(block)
    assert relative_error(merged(ids).logits, out.logits, -1).median() < 0.01


def test_an_offloaded_block_gets_its_weights(block):
    accelerate = pytest.importorskip("accelerate")
    want = own_forward(block, HIDDEN_STATES)
    accelerate.cpu_offload(block, torch.device("cpu"))
    assert block.gate.weight.is_meta
    assert_same_bits(block(HIDDEN_STATES), want)


def test_sharding_is_followed(block):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    want, split = block(HIDDEN_STATES), copy.deepcopy(block)
    own = own_forward(block, HIDDEN_STATES)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        parallelize_module(split, mesh, {"shared_expert.up_proj": ColwiseParallel()})
        assert not is_fused(split)
        assert_same_bits(split(HIDDEN_STATES), own)
        fully_shard(block, mesh=mesh)  # which gathers the parameters before the block's call
        (got := block(HIDDEN_STATES)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert_same_bits(got, want)
    assert all(p.grad.to_local().any() for p in block.parameters())
