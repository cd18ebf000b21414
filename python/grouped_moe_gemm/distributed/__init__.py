"""The MoE layer over several processes: expert parallelism and tensor parallelism."""

from ._parallel import expert_parallel, tensor_parallel
from ._placement import local_experts
from ._slicing import TensorShard, slice_experts, slice_intermediate, slice_shared_expert

__all__ = [
    "TensorShard",
    "expert_parallel",
    "local_experts",
    "slice_experts",
    "slice_intermediate",
    "slice_shared_expert",
    "tensor_parallel",
]
