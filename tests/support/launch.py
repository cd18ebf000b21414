"""Runs a script in a process of its own, with the back end that is under test.

python tests/support/launch.py source|installed SCRIPT [ARGUMENTS]
"""

import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import _source_loader

if __name__ == "__main__":
    _source_loader.load_backend(sys.argv[1])
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
