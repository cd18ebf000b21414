LAYOUT_REFUSAL: str

class TileKernel:
    name: str
    tokens: int
    weight_rows: int
    splits: int

def force_kernel(name: str) -> None: ...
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

class ExpertKernel:
    name: str
    persistent: bool
    tokens: int
    weight_rows: int

class RouterKernel:
    name: str

def expert_kernels() -> list[ExpertKernel]: ...
def router_kernels() -> list[RouterKernel]: ...

class TokenKernel:
    name: str

class GemmKernel:
    name: str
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
