"""vLLM's real MoE layer, built, loaded and called as its engine does, but in this process.

Without a GPU, vLLM is told that the CPU is an H100, so that it makes the same choices as there.
"""

import importlib
import json
import logging
import os
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from expert_cases import FP8_ACTIVATIONS_LIMIT, LIMIT, SCHEMES, E, Experts, H, I

pytest.importorskip("vllm")

from vllm import ModelRegistry
from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import DummyModelLoader, reload
from vllm.model_executor.model_loader import utils as loading
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

import grouped_moe_gemm as gmg
from grouped_moe_gemm.integrations import vllm as plugin
from grouped_moe_gemm.integrations._serving import eligibility

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IS_OLD = version("vllm").startswith("0.26.")
make_layer = fused_moe.FusedMoE if IS_OLD else fused_moe.FusedMoEFactory
real_require_hopper = eligibility.require_hopper
PREFIX = "model.layers.0.mlp"
_MODULES = {"Qwen3MoeForCausalLM": "qwen3_moe", "GptOssForCausalLM": "gpt_oss"}


def _pose_as_h100():
    platform = type(current_platform)
    platform._enum, platform.device_type, platform.device_name = PlatformEnum.CUDA, "cpu", "cpu"
    platform.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    platform.get_device_name = classmethod(lambda *_, **__: "H100")
    platform.num_compute_units = classmethod(lambda *_, **__: 132)
    platform.supported_dtypes = [torch.bfloat16, torch.float16, torch.float32]
    platform.supports_fp8 = classmethod(lambda _: True)
    for question in (
        "scaled_mm_supports_fp8",
        "scaled_mm_supports_block_fp8",
        "group_gemm_supported",
    ):
        setattr(torch.ops._C, f"cutlass_{question}", lambda capability: True)
    torch.ops._C.cutlass_scaled_mm_supports_fp4 = lambda capability: False
    torch.ops._C.silu_and_mul = None  # an MLP looks it up when it is built
    fused_moe.runner.shared_experts.aux_stream = lambda: None
    # These ask the driver about the GPU.
    os.environ["VLLM_DISABLED_KERNELS"] = "HummingNvFp4LinearKernel,HummingMxFp4LinearKernel"
    eligibility.require_hopper = lambda device: None


@cache
def _start():
    plugin.register()
    for name, module in _MODULES.items():  # or vLLM starts a process to inspect each
        model = getattr(importlib.import_module(f"vllm.model_executor.models.{module}"), name)
        ModelRegistry.register_model(name, model)
    if DEVICE.type == "cpu":
        _pose_as_h100()
    init_workspace_manager(DEVICE)
    with configs.set_current_vllm_config(configs.VllmConfig()):
        store = Path(tempfile.mkdtemp(), "store").as_uri()
        parallel_state.init_distributed_environment(1, 0, store, 0, "gloo")
        parallel_state.initialize_model_parallel(backend="gloo")


def engine_config(quantization=None, dtype=torch.bfloat16, model=(), method=None, **parts):
    """`model` overrides config.json, `method` is --quantization, and `parts` are `VllmConfig`'s."""
    _start()
    entries = {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": E,
        "hidden_size": H, "num_hidden_layers": 1, "num_attention_heads": 4,
        "num_key_value_heads": 4, "max_position_embeddings": 64,
    } | dict(model) | ({"quantization_config": quantization} if quantization else {})  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(entries))
        model = configs.ModelConfig(
            folder, dtype=dtype, quantization=method, skip_tokenizer_init=True, enforce_eager=True
        )
        return configs.VllmConfig(model_config=model, **parts)


@contextmanager
def as_rank(rank, size, all_reduce=lambda part: part):
    """One rank of a larger group. Its part of a sum stays as it is, for the test to add."""
    with ExitStack() as stack:
        for group in (parallel_state.get_tp_group(), parallel_state.get_ep_group()):
            values = {"world_size": size, "rank_in_group": rank, "all_reduce": all_reduce}
            stack.enter_context(patch.multiple(group, **values))
        yield


@contextmanager
def stock():
    """Layers that are built inside stay vLLM's."""
    with patch.object(eligibility, "require_hopper", side_effect=eligibility.Unsupported("asked")):
        yield


@contextmanager
def logged():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    with patch.multiple(plugin.logger, handlers=[handler], level=logging.INFO, _cache={}):
        yield lines


class Block(torch.nn.Module):
    """A model of one MoE block. `inner_gate` False passes logits to the layer, as Mixtral does."""

    def __init__(self, vllm_config, gate=None, inner_gate=True, **options):
        super().__init__()
        options = {"num_experts": E, "top_k": 2, "hidden_size": H, "intermediate_size": I} | options
        sizes = options["hidden_size"], options["num_experts"]
        self.gate = (
            gate() if gate else ReplicatedLinear(*sizes, bias=False, prefix=f"{PREFIX}.gate")
        )
        self.inner_gate = inner_gate
        self.experts = make_layer(
            quant_config=vllm_config.quant_config,
            prefix=f"{PREFIX}.experts",
            gate=self.gate if inner_gate else None,
            **options,
        )

    def load_weights(self, tensors):
        for name, tensor in tensors:
            if name.startswith("gate."):
                parameter = getattr(self.gate, name.removeprefix("gate."))
                parameter.weight_loader(parameter, tensor)
            else:
                list(self.experts.load_weights([(name, tensor)]))

    def forward(self, hidden):
        logits = hidden if self.inner_gate else self.gate(hidden)[0]
        return self.experts(hidden_states=hidden, router_logits=logits)


def from_file(tensors):
    """From 0.36 on, vLLM drops GPTQ's g_idx before a model sees it."""
    return [item for item in tensors.items() if IS_OLD or not item[0].endswith(".g_idx")]


class Served:
    """`build(vllm_config)` makes a model that has `load_weights`. `log` is the plug-in's."""

    def __init__(self, config, build):
        class Model:
            def __new__(cls, vllm_config, prefix):
                return build(vllm_config)

            def __init__(self, vllm_config, prefix): ...

        self.config = config
        with self.engine(), DEVICE, logged() as self.log:
            self.model = loading.initialize_model(config, model_class=Model)

    @contextmanager
    def engine(self):
        dtype = self.config.model_config.dtype
        with (
            configs.set_current_vllm_config(self.config),
            set_default_torch_dtype(dtype),
            torch.no_grad(),
        ):
            yield

    @property
    def runner(self):
        (runner,) = (m for m in self.model.modules() if isinstance(m, fused_moe.MoERunner))
        return runner

    def load(self, tensors=None):
        """None loads dummy weights."""
        model, model_config = self.model, self.config.model_config
        with self.engine():
            if tensors is None:
                loader = DummyModelLoader(configs.LoadConfig(load_format="dummy"))
                loader.load_weights(model, model_config)
            else:
                model.load_weights((name, tensor.clone()) for name, tensor in from_file(tensors))
            loading.process_weights_after_loading(model, model_config, DEVICE)
        return self

    def reload(self, tensors):
        model, model_config = self.model, self.config.model_config
        with self.engine():
            if not IS_OLD:  # in place, where it can
                reload.start_reload(model)
                model.load_weights(from_file(tensors))
                reload.finish_reload(model, model_config, DEVICE)
            else:
                reload.initialize_layerwise_reload(model)
                model.load_weights(tensors.items())
                reload.finalize_layerwise_reload(model, model_config)

    @contextmanager
    def step(self, **context):
        with torch.no_grad(), set_forward_context(None, self.config, **context):
            yield

    def __call__(self, hidden, **context):
        with self.step(**context):
            return self.model(hidden.to(DEVICE, copy=True))


def replayable(served, hidden):
    """A function that runs the layer on `hidden`'s present values: on a GPU, as a graph."""
    if DEVICE.type == "cpu":
        return lambda: served(hidden)
    graph = torch.cuda.CUDAGraph()
    with served.step(), torch.cuda.graph(graph):
        result = served.model(hidden)
    return lambda: graph.replay() or result


def addresses(served):
    return {name: parameter.data_ptr() for name, parameter in served.model.named_parameters()}


@contextmanager
def calls_of(module, *names):
    """Yields a mock whose `mock_calls` are those of these functions of the plug-in's module."""
    module, calls = importlib.import_module(f"{plugin.__name__}.{module}"), Mock()
    with ExitStack() as stack:
        for name in names:
            getattr(calls, name).side_effect = getattr(module, name)
            stack.enter_context(patch.object(module, name, getattr(calls, name)))
        yield calls


def served_block(config, **options):
    return Served(config, lambda vllm_config: Block(vllm_config, **options))


class Checkpoint:
    """Random experts and a router for a `Block`."""

    def __init__(self, scheme="16-bit", dtype=torch.bfloat16, **sizes_and_names):
        self.quantization, encode = SCHEMES[scheme] if isinstance(scheme, str) else scheme
        self.experts = Experts.random(encode, dtype, **sizes_and_names)
        self.gate = (torch.randn(self.experts.w13[:, 0].shape) / 16).to(dtype)
        self.tensors = self.experts.tensors | {"gate.weight": self.gate}

    def serve(self, parts=(), **options):
        config = engine_config(self.quantization, self.gate.dtype, **dict(parts))
        return served_block(config, **options).load(self.tensors)

    def hidden(self, tokens):
        return torch.randn(tokens, self.gate.shape[1]).to(self.gate.dtype)

    def check(self, got, hidden, routing=None, logits=None, **options):
        """From about 64 rows an expert on, FP8 checkpoints have FP8 activations on the GPU."""
        is_fp8 = any(
            t.dtype == torch.float8_e4m3fn and "scale" not in n for n, t in self.tensors.items()
        )
        limit = FP8_ACTIVATIONS_LIMIT if is_fp8 and len(hidden) > 128 else LIMIT
        logits = hidden.double() @ self.gate.double().T if logits is None else logits
        options = {"limit": limit} | options
        self.experts.assert_result(got, hidden, logits, routing or gmg.Routing(2), **options)


def choose_reload_mode(mode, scheme, monkeypatch):
    if mode == "auto" and IS_OLD:
        pytest.skip("this vLLM always reloads layer by layer")
    if mode == "layerwise" and scheme == "compressed-fp8-tensor":
        pytest.skip("vLLM's own loader compares this scheme's input scales on the meta device")
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
