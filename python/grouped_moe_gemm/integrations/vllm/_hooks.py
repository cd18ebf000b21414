"""The places where vLLM's code is wrapped. All of them run only while a model is built."""

from functools import partial, wraps
from typing import Any

from torch import nn
from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import utils as loading

from ... import __version__
from .._serving.eligibility import SWITCH, Unsupported
from . import _runner, logger
from ._blocks import adopt_blocks
from ._experts import expert_plan
from ._method import take_over


def install() -> None:
    stock_method = RoutedExperts._get_quant_method
    stock_runner = MoERunner.__init__
    stock_record = loading.record_metadata_for_reloading  # the last step of building any model
    variables = envs.environment_variables

    @wraps(stock_method)
    def get_method(layer: RoutedExperts, *args: Any, **kwargs: Any) -> Any:
        method = stock_method(layer, *args, **kwargs)
        try:
            take_over(method, expert_plan(layer, method))
        except Unsupported as reason:
            _runner.declined[layer] = str(reason)
        except Exception as error:
            logger.debug("The checks of %s failed", layer.layer_name, exc_info=True)
            _runner.declined[layer] = f"our checks failed with {error!r}"
        return method

    @wraps(stock_runner)
    def build_runner(runner: MoERunner, *args: Any, **kwargs: Any) -> None:
        stock_runner(runner, *args, **kwargs)
        _runner.attach(runner)

    @wraps(stock_record)
    def record(model: nn.Module) -> None:
        adopt_blocks(model)
        stock_record(model)
        _runner.log_changes()

    RoutedExperts._get_quant_method = get_method
    MoERunner.__init__ = build_runner
    loading.record_metadata_for_reloading = record
    # This table is hashed into the compile cache's key. We pad MXFP4 less than vLLM does, and
    # move work into the layer's operator, so a graph that was compiled without us does not fit.
    variables[SWITCH] = partial(str, __version__)
