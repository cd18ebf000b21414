"""The kinds of case, and the case that a seed and a number stand for."""

import random
import traceback
from collections.abc import Callable
from contextlib import suppress

from . import gemms, layers, masked, quantizers, routing
from .memory import ArenaFull, Memory
from .trial import Trial

Kind = Callable[[Trial], None]
SHARES: dict[Kind, int] = {
    layers.fused_experts: 20,
    layers.fused_moe: 12,
    layers.fused_experts_gradients: 10,
    layers.fused_moe_gradients: 3,
    masked.masked_experts: 10,
    gemms.grouped_mm: 10,
    gemms.grouped_mm_gradients: 4,
    gemms.scaled_grouped_mm: 9,
    gemms.moe_group_gemm: 12,
    gemms.tile_gemm: 4,
    routing.router_gemm: 3,
    routing.router_gemm_gradients: 1,
    routing.select_experts: 3,
    routing.select_experts_gradients: 2,
    routing.route: 2,
    routing.route_gradients: 1,
    quantizers.quantize_fp8: 2,
    quantizers.quantize_nvfp4: 2,
    quantizers.swizzle_scales: 1,
}


def kind_of(seed: int, number: int) -> Kind:
    return random.Random(f"kind {seed} {number}").choices(list(SHARES), list(SHARES.values()))[0]


def attempt(kind: Kind, trial: Trial) -> str | None:
    """What went wrong, with the case's description, or None."""
    try:
        kind(trial)
    except ArenaFull:
        raise
    except AssertionError as error:
        return f"{error}\n{trial}"
    except Exception:
        return f"{traceback.format_exc(limit=-3).rstrip()}\n{trial}"
    return None


def run_case(memory: Memory, seed: int, number: int) -> str | None:
    while True:
        with suppress(ArenaFull):
            return attempt(kind_of(seed, number), Trial(memory, f"{seed} {number}"))
