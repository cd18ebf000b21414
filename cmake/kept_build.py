"""The wheel's build stays in the checkout, so that the tests need not compile the kernels again.

As a script, prints its folder if it was made with the settings that hold now.
"""

import os
import re
import shutil
import subprocess
import sys

import architectures
from source_hash import ROOT, hash_of

FOLDER = ROOT / "build" / f"wheel-{sys.implementation.cache_tag}"


def _settings() -> str:
    """What a build depends on, apart from the sources that its stamp covers."""
    variables = [os.environ.get(name, "") for name in (architectures.VARIABLE, "GMG_STRICT")]
    mock = hash_of(ROOT, ROOT.glob("tests/mock_cuda/*"))
    return repr([*variables, architectures.visible_gpus(), mock])


def _has_hopper() -> bool:
    return (FOLDER / "CMakeFiles" / "hopper.dir").exists()


def clear() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)


def finish() -> None:
    """Links the tests' mock while pip's tools are still there. Its failure spoils no install."""
    if _has_hopper():
        cmake = re.findall(r"CMAKE_COMMAND:INTERNAL=(.*)", (FOLDER / "CMakeCache.txt").read_text())
        subprocess.run([*cmake, "--build", FOLDER, "--target", "mock"], check=False)
    # The tests add Hopper's kernels to a build without them, but not its code for the others.
    if _has_hopper() or architectures.HOPPER not in architectures.visible_gpus():
        (FOLDER / "settings").write_text(_settings())


if __name__ == "__main__":
    if (FOLDER / "settings").exists() and (FOLDER / "settings").read_text() == _settings():
        print(FOLDER, end="")
