"""Checks that the installed package is the checkout's: the same sources, API, schemas and bits.

Each back end is described by a process of its own, since operators register once in a process.
The results come from the GPU where there is one, and from the CPU path otherwise.
"""

import argparse
import hashlib
import inspect
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from _checkout import loader
from parity_cases import bytes_of, pairs

Description = dict[str, dict[str, str]]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _members(prefix: str, kind: type) -> dict[str, str]:
    """A class's public methods and properties, the inherited ones too."""
    return {
        prefix + name: str(inspect.signature(member)) if callable(member) else type(member).__name__
        for name, member in inspect.getmembers(kind)
        if not name.startswith("_")
    }


def _signatures(prefix: str, module: Any) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            found |= _signatures(f"{prefix}{name}.", member)
        elif hasattr(member, "_schema"):
            found[prefix + name] = str(member._schema)
        else:
            found[prefix + name] = str(inspect.signature(member))
        if inspect.isclass(member):
            found |= _members(f"{prefix}{name}.", member)
    return found


def describe(gmg: Any) -> Description:
    folder = Path(gmg.__file__).parent
    sources = {
        str(file.relative_to(folder)): _digest(file.read_bytes()) for file in folder.rglob("*.py")
    }
    sources["csrc"] = Path(gmg._C.__file__).with_name(loader.STAMP).read_text()
    bits = {}
    for pair in pairs(gmg, "cuda" if torch.cuda.is_available() else "cpu"):
        pair.raw()
        pair.wrapper()
        bits[pair.name] = _digest(bytes_of(pair.raw_out + pair.wrapper_out))
    return {"sources": sources, "api": _signatures("", gmg), "bits": bits}


def differences(source: Description, installed: Description) -> list[str]:
    headings = {
        "sources": "the install is stale, so run `pip install .` again; it differs in",
        "api": "the API or a schema differs in",
        "bits": "the results differ in",
    }
    found = []
    for part, heading in headings.items():
        names = {name for name, _ in source[part].items() ^ installed[part].items()}
        if names:
            found.append(f"{heading} {', '.join(sorted(names))}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--artifact", type=Path, metavar="DIR", help="a folder that holds the installed package"
    )
    parser.add_argument("--describe", choices=["source", "installed"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.describe:
        print(json.dumps(describe(loader.load_backend(args.describe, args.artifact))))
        return 0

    children = {
        backend: subprocess.Popen(
            [sys.executable, __file__, *sys.argv[1:], "--describe", backend], stdout=subprocess.PIPE
        )
        for backend in ("source", "installed")
    }
    printed = {backend: child.communicate()[0] for backend, child in children.items()}
    problems = [
        f"the {backend} back end did not run; it may be missing or stale"
        for backend, child in children.items()
        if child.returncode
    ] or differences(*(json.loads(text.splitlines()[-1]) for text in printed.values()))
    print("\n".join(problems) or "source and installed agree in sources, API, schemas and bits")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
