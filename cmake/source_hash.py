"""The hash of everything that the extension is built from. As a script, writes it to a file."""

import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def hash_of(root: Path, files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for name in sorted(file.relative_to(root).as_posix() for file in files):
        digest.update(name.encode() + b"\0" + (root / name).read_bytes() + b"\0")
    return digest.hexdigest()


def source_hash(root: Path = ROOT) -> str:
    files = [root / "CMakeLists.txt", *root.glob("cmake/*.cmake"), *root.glob("csrc/**/*.*")]
    return hash_of(root, files)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(source_hash())
