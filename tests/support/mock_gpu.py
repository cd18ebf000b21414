"""The checkout's extension on the mock CUDA runtime of mock_cuda/, where "meta" stands for a GPU.

Every check, plan and launcher runs as it would there, but no kernel does. Operators register once,
so this needs a process of its own.
"""

import ctypes
import re
import subprocess
from contextlib import contextmanager
from importlib import metadata
from unittest.mock import patch

import _source_loader
import torch

MOCK = "tests/mock_cuda"


def build():
    """Returns the folder of the linked module, or None if the build was made elsewhere."""
    kept, folder = _source_loader.kept_build(), _source_loader.build()
    if kept and (kept / MOCK / _source_loader.MODULE).exists():
        return kept / MOCK
    if not (folder / "build.ninja").exists():
        return None
    _source_loader._run("cmake", "--build", folder, "--target", "mock")
    return folder / MOCK


@contextmanager
def _meta_for_cuda():
    """The operators that are written in Python get their CUDA kernels for meta tensors."""
    impl = torch.library.Library.impl

    def on_meta(library, name, kernel, key="", **options):
        impl(library, name, kernel, "Meta" if key == "CUDA" else key, **options)

    with (
        patch.object(torch.library.Library, "impl", on_meta),
        patch.object(torch.library, "register_fake"),
    ):
        yield


def _static_shared_bytes(module):
    """By kernel, for its newest GPU. From Hopper on, 1 KiB of it does not count for the limit."""
    tool = metadata.distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin/cuobjdump")
    command = [tool, "--dump-resource-usage", module]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"Function (\S+):\s+REG:\d+ STACK:\d+ SHARED:(\d+)", usage)
    return {kernel: max(int(size) - 1024, 0) for kernel, size in found}


class MockGpus:
    """Imports the package. Kernels go by their mangled names."""

    def __init__(self, folder):
        self._runtime = ctypes.CDLL(str(folder / _source_loader.MODULE))
        self._runtime.mock_add_gpu(90, 132, 227 << 10)  # the import plans a call
        with _meta_for_cuda():
            self._extension = _source_loader._import_from(_source_loader.PACKAGE, folder)._C
        self._runtime.mock_kernels.restype = ctypes.c_char_p
        self._runtime.mock_take_trace.restype = ctypes.c_char_p
        self.kernels = self._runtime.mock_kernels().decode().split()
        static_bytes = _static_shared_bytes(self._extension.__file__)
        for kernel in self.kernels:
            self._runtime.mock_set_static_bytes(kernel.encode(), static_bytes[kernel])

    def use(self, capability, sms, shared_kib):
        self._runtime.mock_add_gpu(capability, sms, shared_kib << 10)
        self._extension.describe_gpu("a mock GPU", capability, sms)  # for `has_hopper_kernels`

    def take_trace(self):
        """A line for each TMA descriptor and each launch since the last call."""
        return self._runtime.mock_take_trace().decode().splitlines()

    def take_launches(self):
        """Those launches, as (kernel, blocks, threads, shared bytes, cluster, PDL)."""
        lines = [line.split()[1:] for line in self.take_trace() if line.startswith("launch")]
        return [
            (kernel, tuple(map(int, blocks.split(","))), *map(int, rest))
            for kernel, blocks, *rest in lines
        ]
