"""Every Python example in the README and docs/ runs."""

import re

import pytest
from _source_loader import ROOT

PAGES = {
    page.name: examples
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (examples := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_and_their_assertions_hold(page):
    assert any("assert " in example for example in PAGES[page])
    names = {}
    for example in PAGES[page]:
        exec(compile(example, page, "exec"), names)
