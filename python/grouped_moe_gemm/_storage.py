"""Tensors that lie side by side in one buffer, and that savers still take for separate ones.

safetensors, accelerate and transformers refuse, drop or copy tensors that have one storage.
"""

from typing import Any

from torch import Tensor


def with_own_storage(view: Tensor) -> Tensor:
    """The memory of a contiguous `view`, under a storage that covers just that."""
    start = int(view.storage_offset()) * view.element_size()
    storage: Any = view.untyped_storage()[start : start + view.nbytes]
    storage._whole_buffer = buffer_of(view)
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def buffer_of(tensor: Tensor) -> Any:
    """The storage that `tensor`'s own is a part of, or else its own."""
    storage = tensor.untyped_storage()
    return getattr(storage, "_whole_buffer", storage)
