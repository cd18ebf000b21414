"""Prints a hash of each kernel's machine code, with its instructions and registers. Needs no GPU.

The hash leaves out the kernel's name, so a renamed kernel keeps it. The second hash also leaves out
where its parameters lie. Needs the packages nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm.

python tools/sass_hash.py [MODULE] > sass.txt
"""

import argparse
import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import _source_loader


def _dump(module: Path, option: str) -> str:
    tools = Path(str(metadata.distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin")))
    environment = os.environ | {"NVDISASM_PATH": str(tools)}
    command = [str(tools / "cuobjdump"), option, str(module)]
    return subprocess.check_output(command, text=True, env=environment)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def describe(module: Path) -> Iterator[str]:
    usage = _dump(module, "--dump-resource-usage")
    registers = iter(re.findall(r"Function \S+:\s+REG:(\d+)", usage))
    for function in _dump(module, "--dump-sass").split("Function : ")[1:]:
        instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", function)
        code = "\n".join(instructions)
        placeless = re.sub(r"c\[0x0\]\[[^]]*\]", "c[]", code)
        sizes = f"{len(instructions):6} {next(registers):>3}"
        yield f"{_hash(code)} {_hash(placeless)} {sizes} {function.split()[0]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("module", type=Path, nargs="?", help="by default the checkout's build")
    module = parser.parse_args().module or _source_loader.build() / _source_loader.MODULE
    print(*sorted(describe(module)), sep="\n")


if __name__ == "__main__":
    main()
