"""`compat.moe_ffn_forward_grouped`, over experts that are separate `nn.Linear` modules."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from checking import assert_same_bits
from exact_layer import assert_near
from torch import nn
from training_cases import GRADIENT_LIMIT, LIMIT
from weight_cases import both_dtypes

import grouped_moe_gemm as gmg
from grouped_moe_gemm._storage import buffer_of
from grouped_moe_gemm.compat import available, moe_ffn_forward_grouped

H, INTERMEDIATE, EXPERTS = 64, 48, 4
MIXTRAL, QWEN = ("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj")


class Expert(nn.Module):
    def __init__(self, names, bias, activation):
        super().__init__()
        self.names, self.act_fn = names, activation
        for name, sizes in zip(names, [(H, INTERMEDIATE)] * 2 + [(INTERMEDIATE, H)], strict=True):
            self.add_module(name, nn.Linear(*sizes, bias=bias))

    def forward(self, x):
        gate, up, down = (getattr(self, name) for name in self.names)
        return down(self.act_fn(gate(x)) * up(x))


class Block(nn.Module):
    def __init__(self, names=MIXTRAL, bias=False, activation=F.silu):
        super().__init__()
        self.gate = nn.Linear(H, EXPERTS, bias=bias)
        self.experts = nn.ModuleList(Expert(names, bias, activation) for _ in range(EXPERTS))

    def forward(self, hidden):
        return moe_ffn_forward_grouped(hidden, self.gate, self.experts, 2)

    def loop(self, hidden, ids):
        x = hidden.view(-1, H)
        logits = self.gate(x)
        shares = torch.zeros_like(logits).scatter(1, ids, logits.gather(1, ids).softmax(-1))
        y = sum(expert(x) * shares[:, e, None] for e, expert in enumerate(self.experts))
        return y.view(hidden.shape), logits


def block_on(device, dtype=torch.bfloat16, **options):
    return Block(**options).to(device, dtype)


def hidden(device, dtype=torch.bfloat16, tokens=40):
    return torch.randn(2, tokens, H).to(device, dtype)


def check(block, x, run=None, limit=LIMIT):
    """Both results, and the gradients that they give, against the modules' own loop in float64."""
    twin, x, exact_x = copy.deepcopy(block).double(), x.detach(), x.detach().double()
    block.zero_grad(), twin.zero_grad()
    y, logits = (block if run is None else run)(x.requires_grad_())
    assert (y.dtype, logits.dtype) == (x.dtype, torch.float32)
    ids = gmg.select_experts(logits.detach(), gmg.Routing(2))[1].long()
    want = twin.loop(exact_x.requires_grad_(), ids)
    assert_near(y, want[0], limit), assert_near(logits, want[1], limit)
    dys = torch.randn_like(y), torch.randn_like(logits) / 10
    torch.autograd.backward((y, logits), dys)
    torch.autograd.backward(want, [dy.double() for dy in dys])
    assert_near(x.grad, exact_x.grad, GRADIENT_LIMIT, "hidden")
    for (name, got), wanted in zip(block.named_parameters(), twin.parameters(), strict=True):
        if got.requires_grad:
            assert_near(got.grad, wanted.grad, GRADIENT_LIMIT, name)
        else:
            assert got.grad is None


def storages(tensors):
    return {buffer_of(tensor).data_ptr() for tensor in tensors}


def test_it_is_available_where_the_tests_run():
    assert available() is True


@both_dtypes
@pytest.mark.parametrize("names", [MIXTRAL, QWEN], ids=["mixtral", "qwen"])
@pytest.mark.parametrize("bias", [False, True])
def test_results_and_gradients_are_the_loops(names, bias, dtype, device):
    block = block_on(device, dtype, names=names, bias=bias)
    for tokens in (10, 0, 150):
        check(block, hidden(device, dtype, tokens))


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU("tanh")], ids=str)
def test_the_experts_activation_is_followed(activation, device):
    check(block_on(device, activation=activation), hidden(device))


def test_transformers_mlps_serve_as_experts(device):
    transformers = pytest.importorskip("transformers")
    from transformers.models.llama.modeling_llama import LlamaMLP

    for name in ("silu", "gelu_pytorch_tanh"):
        config = transformers.LlamaConfig(hidden_size=H, intermediate_size=48, hidden_act=name)
        block = Block()
        block.experts = nn.ModuleList(LlamaMLP(config) for _ in range(EXPERTS))
        check(block.to(device, torch.bfloat16), hidden(device))


def test_experts_need_only_indexing_and_their_number(device):
    block, x = block_on(device), hidden(device)

    class Container:
        num_experts = EXPERTS

        def __getitem__(self, index):
            return block.experts[index]

    assert_same_bits(moe_ffn_forward_grouped(x, block.gate, Container(), 2)[0], block(x)[0])


def test_fp32_input_is_left_to_the_callers_loop(device):
    assert block_on(device, torch.float32)(hidden(device, torch.float32)) == (None, None)


def test_the_first_call_keeps_the_parameters_and_later_ones_copy_nothing(device):
    block, x = block_on(device, bias=True), hidden(device)
    parameters, before = list(block.experts.parameters()), copy.deepcopy(block.state_dict())
    with torch.inference_mode():
        want, _ = block(x)
    assert all(a is b for a, b in zip(parameters, block.experts.parameters(), strict=True))
    assert all(torch.equal(value, before[name]) for name, value in block.state_dict().items())
    addresses = [parameter.data_ptr() for parameter in parameters]
    assert len(storages(parameters)) == 4

    y, _ = block(x)
    y.sum().backward()
    assert_same_bits(y, want)
    assert [parameter.data_ptr() for parameter in parameters] == addresses
    assert len(storages(parameter.grad for parameter in parameters)) == 4


@pytest.mark.parametrize("saver", ["save_file", "save_model", "accelerate", "state", "torch"])
def test_every_saver_keeps_every_stacked_parameter(saver, device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    block, file = block_on(device, bias=True), tmp_path / "model.safetensors"
    want = copy.deepcopy(block.state_dict())
    block(hidden(device))
    if saver == "save_file":
        safetensors.save_file(dict(block.named_parameters()), file)
    elif saver == "save_model":
        safetensors.save_model(block, file)
    elif saver == "torch":
        torch.save(block.state_dict(), file)
    else:
        accelerator = pytest.importorskip("accelerate").Accelerator()
        if saver == "state":
            accelerator.save(block.state_dict(), file, safe_serialization=True)
        else:
            accelerator.save_model(block, tmp_path)
    content = file.read_bytes()
    got = torch.load(io.BytesIO(content)) if saver == "torch" else safetensors.load(content)
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)


def test_a_saved_parameter_does_not_bring_its_whole_stack(device):
    block, x = block_on(device), hidden(device)
    before = len(pickle.dumps(block))
    want, _ = block(x)
    assert len(pickle.dumps(block)) < 1.1 * before
    assert_same_bits(pickle.loads(pickle.dumps(block))(x)[0], want)


def test_parameters_that_their_owner_has_stacked_stay_in_place(device):
    block = block_on(device)
    downs = [expert.w2.weight for expert in block.experts]
    stack = torch.stack([downs[0], *downs]).detach()
    for weight, view in zip(downs, stack[1:], strict=True):
        weight.data = view
    check(block, hidden(device))
    assert downs[0].data_ptr() == stack[1].data_ptr()


@pytest.mark.gpu
def test_a_step_allocates_the_weights_gradients_and_no_second_copy():
    gate, experts = nn.Linear(1024, 8, bias=False), nn.ModuleList()
    for _ in range(8):
        experts.append(nn.ModuleDict({name: nn.Linear(1024, 1024, bias=False) for name in MIXTRAL}))
    gate.to("cuda", torch.bfloat16), experts.to("cuda", torch.bfloat16)
    x = torch.randn(1, 32, 1024, dtype=torch.bfloat16, device="cuda")
    moe_ffn_forward_grouped(x, gate, experts, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y, _ = moe_ffn_forward_grouped(x, gate, experts, 2)
    assert torch.cuda.max_memory_allocated() - before < 8 << 20
    y.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < (48 + 8) << 20


def test_gradients_accumulate_over_calls(device):
    block, x = block_on(device), hidden(device)
    block(x)[0].sum().backward()
    once = [parameter.grad.clone() for parameter in block.parameters()]
    block(x)[0].sum().backward()
    assert all(torch.equal(p.grad, 2 * g) for p, g in zip(block.parameters(), once, strict=True))


def optimiser_step(block):
    torch.optim.AdamW(block.parameters(), 0.03).step()


def replace_one(block):
    weight = block.experts[2].w3.weight
    block.experts[2].w3.weight = nn.Parameter(-weight.detach())


CHANGES = {
    "optimiser": optimiser_step,
    "load": lambda b: b.load_state_dict(Block().state_dict()),
    "assign": lambda b: b.load_state_dict(block_on(b.gate.weight.device).state_dict(), assign=True),
    "to": lambda b: b.half(),
    "replace": replace_one,
    "swap": lambda b: b.experts.insert(0, b.experts.pop(3)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_parameters_takes_effect(change, device):
    block, x = block_on(device), hidden(device)
    check(block, x)
    before, _ = block(x)
    CHANGES[change](block)
    x = x.to(block.gate.weight.dtype)
    check(block, x)
    assert not torch.equal(block(x)[0].float(), before.float())
    assert len(storages(block.experts.parameters())) == 2


@pytest.mark.parametrize("frozen", ["experts.1.", "w2", "experts", "gate", "weight"])
def test_frozen_parameters_get_no_gradient(frozen, device):
    block = block_on(device, bias=True)
    for name, parameter in block.named_parameters():
        parameter.requires_grad_(frozen not in name)
    check(block, hidden(device))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_change_between_forward_and_backward_is_noticed(frozen, device):
    block = block_on(device).requires_grad_(not frozen)
    y, _ = block(hidden(device).requires_grad_())
    with torch.no_grad():
        block.experts[3].w3.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_fp32_parameters_train_under_autocast(device):
    block = block_on(device, bias=True).float()

    def run(x):
        with torch.autocast(device, torch.bfloat16):
            return block(x)

    check(block, hidden(device), run)


@pytest.mark.parametrize("how", ["checkpoint", "offload", "compile"])
def test_among_checkpointing_offloading_and_the_compiler(how, device):
    block = block_on(device, bias=True)

    def offloaded(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return block(x)

    run = {
        "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False),
        "offload": offloaded,
        "compile": torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager"),
    }[how]
    for tokens in (20, 33):
        check(block, hidden(device, tokens=tokens), run)
        block(hidden(device))
    torch.compiler.reset()


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x[..., : self.out_features]


@pytest.mark.parametrize("kind", ["fp32", "adapted"])
def test_a_gate_that_our_gemm_cannot_stand_in_for_is_called(kind, device):
    block = block_on(device)
    block.gate = nn.Linear(H, EXPERTS) if kind == "fp32" else Adapted(H, EXPERTS).bfloat16()
    check(block.to(device), hidden(device), limit=0.02)


def on_expert(name, value):
    return lambda block: setattr(block.experts[1], name, value)


REFUSED = {
    "plain nn.Linear": on_expert("w1", Adapted(H, INTERMEDIATE, bias=False).bfloat16()),
    "or hooks": lambda b: b.experts[0].w2.register_forward_hook(lambda *_: None),
    "no hooks": lambda b: b.experts[0].register_forward_pre_hook(lambda *_: None),
    "must be SiLU": on_expert("act_fn", nn.GELU()),
    "one activation": on_expert("act_fn", nn.GELU("tanh")),
    "only its projections": on_expert("dropout", nn.Dropout(0.1)),
    "all present": on_expert("w3", nn.Linear(H, INTERMEDIATE).bfloat16()),
    r"got torch.bfloat16 \[32, 64\]": on_expert("w3", nn.Linear(H, 32, bias=False).bfloat16()),
    "hidden's dtype": lambda b: b.float(),
    "tied": lambda b: setattr(b.experts[1].w1, "weight", b.experts[0].w1.weight),
    "w1, w3 and w2": lambda b: b.experts.insert(0, nn.Identity()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_experts_that_the_layer_would_not_reproduce_are_refused(reason):
    block = block_on("cpu")
    REFUSED[reason](block)
    with pytest.raises(ValueError, match=rf"^experts: .*{reason}"):
        block(hidden("cpu"))


def test_other_bad_arguments_are_named_and_move_nothing():
    block = block_on("cpu")
    good = {"hidden": hidden("cpu"), "gate": block.gate, "experts": block.experts, "top_k": 2}
    for name, value in [
        ("hidden", None), ("hidden", good["hidden"].double()), ("gate", None),
        ("gate", nn.Linear(H, 5).bfloat16()), ("experts", []), ("experts", None), ("top_k", 5),
        ("top_k", 0),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match=rf"^{name}: "):
            moe_ffn_forward_grouped(**good | {name: value})
    assert len(storages(block.experts.parameters())) == 3 * EXPERTS
