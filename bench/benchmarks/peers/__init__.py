"""The peers. `with_<name>.py` has a function for each op that the peer can run.

Such an adapter takes the case and returns the call to time, or None if the peer has no kernel for
it. One that has several ways returns `Forms`. Repacking and padding stay outside the timed call.
"""

from importlib import metadata
from importlib.util import find_spec

# The modules of which a peer needs one.
PEERS = {
    "torch": ("torch",),
    "loop": ("torch",),
    "vllm": ("vllm",),
    "deepgemm": ("deep_gemm", "vllm"),
    "humming": ("humming",),
    "sonic": ("sonicmoe",),
    "triton_kernels": ("triton_kernels", "vllm"),
    "marlin": ("vllm",),
    "colonels": ("flashinfer",),
}
ON_REQUEST = ("marlin", "colonels")  # they compile for minutes
_DISTRIBUTIONS = {
    "humming": "humming-kernels",
    "sonicmoe": "sonic-moe",
    "flashinfer": "flashinfer-python",
}


def provider(peer: str) -> str | None:
    """The installed module that holds the peer."""
    return next((module for module in PEERS[peer] if find_spec(module)), None)


def default_peers(device: str) -> list[str]:
    if device == "cpu":
        return ["torch", "loop"]
    return [peer for peer in PEERS if peer not in ON_REQUEST and provider(peer)]


def versions(peers: list[str]) -> dict[str, str]:
    """Of the packages that hold these peers."""
    found = {}
    for module in filter(None, map(provider, peers)):
        name = _DISTRIBUTIONS.get(module, module)
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "unknown"
    return found
