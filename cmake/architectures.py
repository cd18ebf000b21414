"""The GPUs to compile for. As a script, prints them for CMake: `native;...|ptx;...`.

They are those of TORCH_CUDA_ARCH_LIST, else this machine's, else Hopper with PTX for the rest.
"""

import os
import re
import subprocess
import sys
from collections.abc import Collection
from typing import NamedTuple

OLDEST, HOPPER = 80, 90
VARIABLE = "TORCH_CUDA_ARCH_LIST"
# As torch's own build reads them.
NAMED = {
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}
TOO_OLD = (
    "Kepler",
    "Kepler+Tesla",
    "Maxwell",
    "Maxwell+Tegra",
    "Pascal",
    "Volta",
    "Volta+Tegra",
    "Turing",
)


class Architectures(NamedTuple):
    """Compute capabilities, such as 86."""

    native: list[int]
    ptx: list[int]


def parse(text: str) -> Architectures:
    """GPUs before Ampere are passed over, since containers set one list for all packages."""
    native, ptx = set(), set()
    for word in text.replace(";", " ").replace(",", " ").split():
        for entry in [] if word in TOO_OLD else NAMED.get(word, word).split():
            found = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
            if not found:
                raise ValueError(
                    f"{VARIABLE}: entries must be like 8.6, 9.0+PTX or Ampere; got {entry!r}"
                )
            if (capability := int(found[1] + found[2])) >= OLDEST:
                native.add(capability)
                ptx |= {capability} if found[3] else set()
    if not native:
        raise ValueError(f"{VARIABLE}: must name a GPU of capability 8.0 or later; got {text!r}")
    return Architectures(sorted(native), sorted(ptx))


def ask_gpus(field: str) -> list[str]:
    """Each GPU's number for one of nvidia-smi's fields."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return re.findall(r"^\s*(\d+(?:\.\d+)+)\s*$", listed.stdout, re.M)


def visible_gpus() -> list[int]:
    return [int(capability.replace(".", "")) for capability in ask_gpus("compute_cap")]


def choose(listed: str, gpus: Collection[int], known: Collection[int]) -> Architectures:
    """`known` is what nvcc compiles for. A GPU that is newer than nvcc gets PTX."""
    if listed.strip():
        wanted = parse(listed)
        if unknown := [capability for capability in wanted.native if capability not in known]:
            raise ValueError(
                f"{VARIABLE}: this nvcc cannot compile for {unknown[0] / 10}; got {listed!r}"
            )
        return wanted
    served = {capability for capability in gpus if capability >= OLDEST}
    if not served:
        return Architectures([HOPPER], [OLDEST])
    return Architectures(sorted(served & set(known)), [OLDEST] if served - set(known) else [])


def main(nvcc: str, *also_native: str) -> None:
    codes = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=True)
    known = [int(number) for number in re.findall(r"sm_(\d+)", codes.stdout)]
    listed = os.environ.get(VARIABLE, "")
    try:
        native, ptx = choose(listed, [] if listed.strip() else visible_gpus(), known)
    except ValueError as error:
        sys.exit(str(error))
    native = sorted({*native, *map(int, also_native)})
    print(";".join(map(str, native)), ";".join(map(str, ptx)), sep="|", end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
