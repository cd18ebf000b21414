"""One-layer models, built and loaded by SGLang's own code in this process, with the plug-in on."""

import json
import logging
import os
import pkgutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import checkpoint_cases as files
import pytest
import torch
from exact_layer import assert_near, exact_experts
from expert_cases import LIMIT, NAMES, SCHEMES, E, Experts, H, I
from routing_cases import exact_selection

pytest.importorskip("sglang")

from sglang.srt import models, runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import dp_attention
from sglang.srt.layers.moe import utils as moe
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, marlin_utils, moe_wna16
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.layers.rotary_embedding import base as rotary
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import deepseek_v2, glm4_moe, glm4_moe_lite
from sglang.srt.plugins.hook_registry import HookRegistry

from grouped_moe_gemm import Routing, SwiGLU
from grouped_moe_gemm.integrations import sglang as plugin
from grouped_moe_gemm.integrations._serving import eligibility

# SGLang chooses its code by the machine, and not by a tensor's device.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OLD = version("sglang").startswith("0.")
K = 2
_COMMON = {
    "hidden_size": H, "intermediate_size": I, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "vocab_size": 128, "max_position_embeddings": 256,
    "hidden_act": "silu", "rms_norm_eps": 1e-6, "num_experts_per_tok": K,
}  # fmt: skip
_QWEN = {"num_experts": E, "moe_intermediate_size": I, "norm_topk_prob": True}
_DEEPSEEK = {
    "n_routed_experts": E, "moe_intermediate_size": I, "n_shared_experts": 1,
    "first_k_dense_replace": 0, "moe_layer_freq": 1, "n_group": 4, "topk_group": 2,
    "topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True,
    "routed_scaling_factor": 2.5, "q_lora_rank": None, "kv_lora_rank": 512,
    "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
}  # fmt: skip
_FULL_ATTENTION = {"head_dim": 128, "full_attention_interval": 1, "layer_types": ["full_attention"]}
_MINIMAX = {
    "num_local_experts": E, "scoring_func": "sigmoid", "use_routing_bias": True, "head_dim": 128,
    "rotary_dim": 64,
}  # fmt: skip
_YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}
# A model type's architecture, and its own fields of config.json.
FAMILIES = {
    "qwen3_moe": ("Qwen3MoeForCausalLM", _QWEN),
    "qwen2_moe": ("Qwen2MoeForCausalLM", _QWEN | {"shared_expert_intermediate_size": 0}),
    "qwen3_next": ("Qwen3NextForCausalLM", _QWEN | _FULL_ATTENTION),
    "olmoe": ("OlmoeForCausalLM", {"num_experts": E}),
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": E}),
    "gpt_oss": ("GptOssForCausalLM", {"num_local_experts": E, "swiglu_limit": 7.0}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _DEEPSEEK | {"rope_scaling": _YARN}),
    "glm4_moe": ("Glm4MoeForCausalLM", _DEEPSEEK | {"head_dim": 128}),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", _DEEPSEEK | {"mlp_layer_types": ["sparse"]}),
    "minimax_m2": ("MiniMaxM2ForCausalLM", _MINIMAX),
}
# SGLang would import its hundreds of other models too, which takes longer than the tests.
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(
    {module.name for module in pkgutil.iter_modules(models.__path__)} - {*FAMILIES, "deepseek_v2"}
)
GPT_OSS = {"activation": SwiGLU(7, 1.702, 1), "interleaved": True}
_SETTINGS = {"device": DEVICE, "attention_backend": "triton", "disable_shared_experts_fusion": True}
WHOLE, WITH_SHARED = "router and experts", "router and experts (with the shared expert)"
DETERMINISTIC = {"enable_deterministic_inference": True}
CAPTURED = {"enable_return_routed_experts": True}  # settings under which SGLang keeps its routers
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "kv_a_proj_with_mqa", "kv_b_proj")
_DENSE = ["lm_head", *(f"model.layers.0.self_attn.{name}" for name in _ATTENTION)]
_DENSE += [f"model.layers.0.mlp.shared_experts.{name}" for name in (*NAMES, "gate_up_proj")]


def write_config(
    folder, family, quantization=None, dtype=torch.bfloat16, plain_shared=True, **fields
):
    """The routed experts are quantised. So is a shared one: Qwen's, or without `plain_shared`."""
    architecture, own = FAMILIES[family]
    config = {"model_type": family, "architectures": [architecture], **_COMMON, **own, **fields}
    config["dtype"] = str(dtype).removeprefix("torch.")
    if quantization:
        names = [name for name in _DENSE if plain_shared or "shared" not in name]
        dense = dict.fromkeys(("ignore", "ignored_layers", "modules_to_not_convert"), names)
        config["quantization_config"] = quantization | dense
    Path(folder, "config.json").write_text(json.dumps(config))


@cache
def _start():
    """What a scheduler's process does first."""
    plugin.register()
    HookRegistry.apply_hooks()
    if not OLD:
        place = runtime_context.SpawnRanks(world_rank=0)
        runtime_context.publish(runtime_context.get_server_args(), role="test", ranks=place)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        store = f"file://{tempfile.mkdtemp()}/store"
        parallel_state.init_distributed_environment(1, 0, store, 0, "gloo")
        parallel_state.initialize_model_parallel(backend="gloo")


@dataclass
class Served:
    model: torch.nn.Module
    log: str

    @property
    def block(self):
        layer = self.model.model.layers[0]
        return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe

    @property
    def layer(self):
        return self.block.experts

    @property
    def outcome(self):
        return self.log.partition(": ")[2]

    def update(self, tensors):
        """As `update_weights_from_tensor` does. Names start within the block."""
        (name,) = (name for name, module in self.model.named_modules() if module is self.block)
        self.model.load_weights([(f"{name}.{k}", v.to(DEVICE)) for k, v in tensors.items()])

    def load(self, tensors):
        self.update(tensors)
        self.layer.quant_method.process_weights_after_loading(self.layer)
        return self

    def __call__(self, hidden, *more):
        """Off CUDA, some of the blocks expect kernels that leave routed_scaling_factor out."""
        with (
            mock.patch.object(deepseek_v2, "_is_cuda", True),
            mock.patch.object(glm4_moe, "_is_cuda", True),
            mock.patch.object(glm4_moe_lite, "_is_cuda", True),
        ):
            return self.block(hidden, *more)

    def given_logits(self, hidden, logits):
        """The top-k and the experts alone. A router of SGLang's would round its logits."""
        with torch.compiler.set_stance("force_eager"):  # which saves time
            topk = self.block.topk(hidden, logits.float().to(DEVICE))
            return self.layer(hidden.clone(), topk)  # SGLang's kernels write over their input


class Server:
    """Builds models under settings that last until the next one is built, or the test ends."""

    def __init__(self, folder, stack, caplog):
        self._folder, self._stack, self._caplog = folder, stack, caplog

    def build(
        self, family="qwen3_moe", quantization=None, *, stock=False, settings=None, ranks=None,
        default_backend=None, method=None, **fields,
    ):  # fmt: skip
        """`default_backend` is one that SGLang has put in the place of "auto".

        `method` is the user's --quantization.
        """
        self._stack.close()
        write_config(self._folder, family, quantization, **fields)
        self._configure(settings or {}, default_backend)
        config, load = ModelConfig(str(self._folder), quantization=method), LoadConfig()
        arguments = runtime_context.get_server_args()
        dp_attention.initialize_dp_attention(*([arguments, config] if OLD else [arguments]))
        self._stack.enter_context(
            mock.patch.dict(runtime_context.get_parallel()._overrides, ranks or {})
        )
        build = loader._initialize_model.__wrapped__ if stock else loader._initialize_model
        self._caplog.clear()
        with set_default_torch_dtype(config.dtype), torch.device(DEVICE):
            model = build(config, load, loader._get_quantization_config(config, load))
        lines = [r.getMessage() for r in self._caplog.records if r.name == plugin.logger.name]
        assert len(lines) <= 1
        return Served(model, "".join(lines))

    def _configure(self, settings, default_backend):
        settings = _SETTINGS | settings
        chosen = "moe_runner_backend" in settings
        if default_backend:
            settings["moe_runner_backend"] = default_backend
        if not OLD:
            settings["_moe_runner_backend_explicitly_set"] = chosen
        context = runtime_context.get_context()
        arguments = self._stack.enter_context(context.override_server_args(**settings))
        if OLD and chosen:  # there an override counts as SGLang's own decision
            arguments._resolved_overrides.clear()
        _start()
        moe.initialize_moe_config(*([arguments] if OLD else []))


def _pretend_hopper(monkeypatch):
    """The few places where building a model, or dispatching to its experts, asks for a GPU."""
    monkeypatch.setattr(eligibility, "require_hopper", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(standard, "get_device", lambda: "cpu")
    monkeypatch.setattr(rotary, "_is_cpu", True)
    for module in (marlin_utils, moe_wna16):
        monkeypatch.setattr(module, "get_device_capability", lambda: (9, 0))
    for module in (marlin_utils, awq):
        monkeypatch.setattr(module, "_is_cuda", True, raising=False)
    monkeypatch.setitem(QUANTIZATION_METHODS, "mxfp4", Mxfp4Config)


@pytest.fixture(name="server")
def server_fixture(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, plugin.logger.name)
    # Without FlashInfer's kernel, which compiles on first use, SGLang takes one in Triton.
    monkeypatch.setattr("sglang.srt.layers.moe.topk.fused_topk_deepseek", None, raising=False)
    if DEVICE == "cpu":
        _pretend_hopper(monkeypatch)
    with ExitStack() as stack, torch.no_grad():
        yield Server(tmp_path, stack, caplog)


def _pair(scheme):
    return SCHEMES[scheme] if isinstance(scheme, str) else scheme


@dataclass
class Checkpoint:
    """A block's tensors, and what they compute."""

    tensors: dict
    experts: Experts
    router: torch.Tensor
    options: dict
    logit_bias: torch.Tensor | None = None
    shared: Experts | None = None
    shared_gate: torch.Tensor | None = None

    @classmethod
    def random(cls, scheme="16-bit", dtype=torch.bfloat16, count=E, names=None):
        """`names` are those of gate, up and down, if they are not the usual ones."""
        more = {"names": names} if names else {}
        experts = Experts.random(_pair(scheme)[1], dtype, (count, I, H), **more)
        router = (torch.randn(E, H) / 16).to(dtype)
        tensors = {f"experts.{name}": tensor for name, tensor in experts.tensors.items()}
        return cls(tensors | {"gate.weight": router}, experts, router, {})

    @classmethod
    def deepseek(cls, scheme="16-bit"):
        """Returns the checkpoint, whose shared expert is zero, and the rule of its config."""
        checkpoint, bias = cls.random(scheme), torch.randn(E) / 8
        checkpoint.tensors["gate.e_score_correction_bias"] = bias
        for name in NAMES:
            checkpoint.tensors[f"shared_experts.{name}.weight"] = torch.zeros(I, H).bfloat16()
        return checkpoint, Routing(K, "sigmoid", True, 2.5, 4, 2, bias)

    @classmethod
    def gpt_oss(cls, mxfp4, hidden=H, width=I):
        shapes = {"gate_up_proj": (hidden, 2 * width), "down_proj": (width, hidden)}
        plain = {f"experts.{k}": (torch.randn(E, *v) / 8).bfloat16() for k, v in shapes.items()}
        tensors, values = files.encoded(plain, {"proj$": files.gpt_oss_mxfp4} if mxfp4 else {})
        biases = {f"{k}_bias": torch.randn(E, v.shape[2]).bfloat16() for k, v in plain.items()}
        router, bias = (torch.randn(E, hidden) / 16).bfloat16(), torch.randn(E).bfloat16()
        return cls(
            tensors | biases | {"router.weight": router, "router.bias": bias},
            Experts({}, *(weight.mT.double() for weight in values.values())),
            router,
            GPT_OSS | dict(zip(("w13_bias", "w2_bias"), biases.values(), strict=True)),
            bias,
        )

    def with_shared(self, scheme="16-bit", width=I, gated=False):
        """Qwen's has a gate, and another name."""
        self.shared = Experts.random(_pair(scheme)[1], sizes=(1, width, H))
        prefix = "shared_expert" if gated else "shared_experts"
        self.tensors |= {prefix + name[1:]: tensor for name, tensor in self.shared.tensors.items()}
        if gated:
            self.shared_gate = (torch.randn(1, H) / 8).bfloat16()
            self.tensors["shared_expert_gate.weight"] = self.shared_gate
        return self

    def logits(self, hidden):
        logits = hidden.cpu().double() @ self.router.double().T
        return logits if self.logit_bias is None else logits + self.logit_bias

    def assert_result(self, got, hidden, routing=None, logits=None, **more):
        logits = self.logits(hidden) if logits is None else logits
        routing, options = routing or Routing(K), self.options | more
        if self.shared is None:
            self.experts.assert_result(got, hidden, logits, routing, **options)
            return
        x, limit = hidden.cpu().double(), options.pop("limit", LIMIT)
        weights, ids, clear = exact_selection(logits, routing)
        routed, _ = exact_experts(x, self.experts.w13, self.experts.w2, weights, ids, **options)
        gates = torch.ones(len(x), 1)
        if self.shared_gate is not None:
            gates = (x @ self.shared_gate.double().T).sigmoid()
        first = torch.zeros(len(x), 1)
        shared, _ = exact_experts(x, self.shared.w13, self.shared.w2, gates, first, **options)
        assert (~clear).sum() <= len(clear) // 8
        assert_near(got.cpu()[clear], (routed + shared)[clear], limit)


def tokens(count, hidden=H, dtype=torch.bfloat16):
    return torch.randn(count, hidden).to(DEVICE, dtype)


def build_scheme(server, scheme, family="qwen3_moe", **options):
    """Skips the test if this release has no such method for Hopper."""
    if OLD and scheme in ("compressed-nvfp4", "compressed-nvfp4-a16", "compressed-mxfp4"):
        pytest.skip("SGLang 0.5.17 does not load this on Hopper")
    if scheme == "modelopt-nvfp4" and DEVICE == "cpu":  # what "auto" means on Hopper
        options["default_backend"] = "marlin"
    layer = FusedMoE
    if scheme == "compressed-mxfp4":  # as Granite asks; other models expect other names
        layer = partial(FusedMoE, serves_fused_mxfp4=False)
    with mock.patch(f"sglang.srt.models.{family}.get_moe_impl_class", return_value=layer):
        return server.build(family, _pair(scheme)[0], **options)


def fuse_shared_slot(monkeypatch, **layout):
    """Returns the settings under which SGLang makes the shared expert its layer's last expert."""
    if not OLD:  # there the scheduler decides, before it builds the model
        config = moe.SharedExpertsConfig(num_fused_shared_experts=1, **layout)
        monkeypatch.setattr(moe, "default_shared_experts_config", lambda _: config)
    return {"enforce_shared_experts_fusion": True, "disable_shared_experts_fusion": False}


def with_arguments(monkeypatch, part, **arguments):
    """Makes Qwen3-MoE build its "topk" or its "experts" as another model would."""

    def build(*args, **given):
        return {"experts": FusedMoE, "topk": TopK}[part](*args, **given | arguments)

    if part == "experts":
        monkeypatch.setattr("sglang.srt.models.qwen3_moe.get_moe_impl_class", lambda *_: build)
    else:
        monkeypatch.setattr("sglang.srt.models.qwen3_moe.TopK", build)
