from collections.abc import Callable
from typing import Any

LAYOUT_REFUSAL: str
NATIVE_ARCHITECTURES: list[int]
PTX_ARCHITECTURES: list[int]
PATHS: tuple[str, ...]

class Kernel:
    name: str
    needs_hopper: bool
    tokens: int
    weight_rows: int

class SkinnyKernel(Kernel): ...
class SingleKernel(Kernel): ...

class RouterKernel(Kernel):
    fp32_weight: bool

class TileKernel(Kernel):
    splits: int

class GemmKernel(Kernel):
    dtype: str
    format: str
    promotes: bool
    fuses: bool
    takes_strips: bool
    splits_k: bool
    serves_backward_only: bool
    dequantizes: bool
    unswapped: bool

def gemm_kernels() -> list[GemmKernel]: ...
def skinny_kernels() -> list[SkinnyKernel]: ...
def single_kernels() -> list[SingleKernel]: ...
def router_kernels() -> list[RouterKernel]: ...
def tile_kernels() -> list[TileKernel]: ...
def direct(name: str, watchers: list[Callable[[], object]], /) -> Callable[..., Any]: ...
def explain(
    calls: Callable[[], object], /
) -> list[tuple[str, str, list[tuple[Any, ...]], list[tuple[Any, ...]]]]: ...
def set_wrapped(wrapped: bool, /) -> None: ...
def force_kernel(name: str, /) -> bool: ...
def force_portable(forced: bool, /) -> bool: ...
def portable_forced() -> bool: ...
def runs_hopper_kernels(cuda: bool, index: int, /) -> bool: ...
def driver_version() -> int: ...
def refusal(
    name: str,
    capability: int,
    native: list[int],
    ptx: list[int],
    driver: int = 0,
    toolkit: int = ...,
) -> str: ...
def describe_gpu(name: str, capability: int, sms: int, /) -> None: ...
def forget_described_gpu() -> None: ...
def saving_workspace_bytes(
    tokens: int, top_k: int, hidden_size: int, intermediate_size: int, local_experts: int, /
) -> int: ...
def backward_workspace_bytes(
    slots: int,
    hidden_size: int,
    intermediate_size: int,
    w13_rows: int,
    local_experts: int,
    ranks: int,
    fp8: bool,
    quantized: bool,
    expands: bool,
    /,
) -> int: ...
