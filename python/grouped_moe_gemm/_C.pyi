LAYOUT_REFUSAL: str
NATIVE_ARCHITECTURES: list[int]
PTX_ARCHITECTURES: list[int]

class _Kernel:
    name: str
    needs_hopper: bool

class FusedKernel(_Kernel): ...

class TileKernel(_Kernel):
    tokens: int
    weight_rows: int
    splits: int

def force_kernel(name: str) -> None: ...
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
def fused_kernels() -> list[FusedKernel]: ...
def saving_workspace_bytes(
    tokens: int, top_k: int, hidden_size: int, intermediate_size: int, local_experts: int, /
) -> int: ...
def backward_workspace_bytes(
    tokens: int,
    top_k: int,
    hidden_size: int,
    intermediate_size: int,
    w13_rows: int,
    local_experts: int,
    quantized: bool,
    /,
) -> int: ...
def tile_kernels() -> list[TileKernel]: ...
def select_tile_kernel(
    tiles: int, tile_rows: int, n: int, k: int, experts: int, sms: int = 132
) -> TileKernel: ...

class ExpertKernel(_Kernel):
    persistent: bool
    tokens: int
    weight_rows: int

class RouterKernel(_Kernel): ...

def expert_kernels() -> list[ExpertKernel]: ...
def router_kernels() -> list[RouterKernel]: ...

class TokenKernel(_Kernel): ...

class GemmKernel(_Kernel):
    tokens: int
    weight_rows: int
    dtype: str
    promotes: bool
    rows_first: bool
    source: str

def token_kernels() -> list[TokenKernel]: ...
def gemm_kernels() -> list[GemmKernel]: ...

class Candidate:
    kernel: str
    microseconds: float
    detail: str

class Plan:
    problem: str
    gpu: str
    candidates: list[Candidate]

def last_plan() -> Plan: ...
