"""The files and names that docs/dev/internals.md puts in backticks exist."""

import re

from _source_loader import ROOT

PAGE = (ROOT / "docs/dev/internals.md").read_text()
QUOTED = set(re.findall(r"`([^`\n]+)`", PAGE))
PACKAGE = ROOT / "python/grouped_moe_gemm"


def words(*files):
    """Those outside C++ comments, where an old name can outlive its code."""
    code = re.sub(r"// .*", "", "\n".join(file.read_text() for file in files))
    return set(re.findall(r"\w+", code))


def is_path(text):
    return "/" in text or text.endswith((".py", ".txt"))


def test_every_path_exists():
    paths = set(filter(is_path, QUOTED))
    assert any(path.startswith("csrc/") for path in paths)
    assert not {p for p in paths if not (ROOT / p).exists() and not (PACKAGE / p).exists()}


def test_every_name_is_in_the_code():
    known = words(
        *ROOT.glob("csrc/**/*.*"),
        *PACKAGE.rglob("*.py"),
        *(ROOT / text for text in QUOTED if is_path(text) and (ROOT / text).is_file()),
    )
    names = {name for text in QUOTED if not is_path(text) for name in re.findall(r"\w+", text)}
    assert not names - known


def test_a_name_is_in_the_file_that_the_page_gives_for_it():
    pairs = re.findall(r"`(\w+)`\s+in\s+`([\w/]+/\w+\.\w+)`", PAGE)
    assert pairs
    assert not [(name, path) for name, path in pairs if name not in words(ROOT / path)]
