"""Every example in the README and docs/ is run or checked, and every link leads somewhere."""

import doc_commands
import doc_texts
import pytest
import torch
from doc_pages import (
    PAGES,
    blocks,
    broken_links,
    commands,
    inline_commands,
    links,
    statements,
)
from huggingface_hub import constants
from model_cases import save_chat_model

HUB_NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"


def page_commands(page):
    fenced = [words for block in blocks(page, "sh") for words in commands(block.text)]
    return fenced + inline_commands(page)


def unchecked(page):
    """What the page shows and no test here covers."""
    known = "python", "sh", "text"
    found = [f"{b}: a block of {b.language!r}" for b in blocks(page) if b.language not in known]
    found += [" ".join(words) for words in page_commands(page) if not doc_commands.check_of(words)]
    return found + [
        f"{block}: {entry}"
        for block in blocks(page, "text")
        for entry in statements(block)
        if not entry.startswith(doc_texts.NOT_CODE) and not doc_texts.check_of(entry)
    ]


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    cache, commit = tmp_path_factory.mktemp("hub"), 40 * "a"
    repository = cache / f"models--{HUB_NAME.replace('/', '--')}"
    save_chat_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return cache


@pytest.fixture
def readers_machine(hub_cache, tmp_path, monkeypatch):
    """A folder with a reader's own file, and an offline Hub with a tiny model under HUB_NAME."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("w10 w11 w12 w13")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the examples are tiny, and on a busy machine threads slow them
    yield
    torch.set_num_threads(threads)


@each_page([page for page in PAGES if blocks(page, "python")])
def test_a_pages_examples_run_and_their_assertions_hold(page, readers_machine):
    examples, names = blocks(page, "python"), {}
    assert any("assert " in example.text for example in examples)
    for example in examples:
        exec(compile("\n" * example.line + example.text, page, "exec"), names)


@pytest.mark.parametrize(
    "words",
    sorted({w for page in PAGES for w in page_commands(page) if doc_commands.check_of(w)}),
    ids=" ".join,
)
def test_a_command_works(words, readers_machine, pytestconfig):
    doc_commands.check_of(words)(pytestconfig.getoption("--backend"))


@pytest.mark.parametrize(
    "entry",
    [
        e
        for e in doc_texts.ENTRIES
        if not e.startswith(doc_texts.NOT_CODE) and doc_texts.check_of(e)
    ],
    ids=lambda entry: entry[:32],
)
def test_a_signature_message_or_formula_is_the_codes(entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    doc_texts.check_of(entry)()


@each_page(PAGES)
def test_a_page_has_no_example_that_no_test_covers(page):
    assert not unchecked(page), "use a python block, or extend doc_commands.py or doc_texts.py"


def test_each_exception_is_still_on_a_page():
    for start in doc_texts.NOT_CODE:
        assert sum(entry.startswith(start) for entry in doc_texts.ENTRIES) == 1, start


@each_page(PAGES)
def test_a_pages_links_and_anchors_resolve(page):
    assert not broken_links(page)


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    assert not set(pages) - {file for _, file, _ in links(readme)}


@pytest.mark.parametrize(
    "text",
    [
        "```\nx = 1\n```",
        "~~~py\nx = 1\n~~~",
        "- A list\n\n  ```text\n  model = from_pretrained(name)\n  ```",
        "```text\ngrouped_mm(a, b)\nimport torch\n```",
        "```sh\npip install . && python bench/absent.py\n```",
        "Run `python bench/absent.py`.",
    ],
)
def test_an_uncovered_example_is_noticed(text, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    assert len(unchecked(page)) == 1


@pytest.mark.parametrize(
    "entry",
    ["quantize_fp8(x, block=128, *, out=None)", "ops.grouped_mm_out(a, b, bias, offs, out)"],
)
def test_a_wrong_signature_is_noticed(entry):
    with pytest.raises(AssertionError):
        doc_texts.check_of(entry)()


@pytest.mark.parametrize(
    "command", ["python bench/parity.py --fast", "pip install .[absent]", "GMG_ABSENT=1 pytest"]
)
def test_a_wrong_command_is_noticed(command, pytestconfig):
    with pytest.raises(AssertionError):
        doc_commands.check_of(*commands(command))(pytestconfig.getoption("--backend"))


def test_a_broken_link_is_noticed(tmp_path):
    good = "[a](#the-out-option) [b](page.md#the-out-option-1) `c[0](x)` [d](https://example.com)"
    bad = "[e](absent.md) [f](#in-a-block)\n\n[g]: page.md#absent"
    headings = "# The `out=` option\n## The `out=` option\n```sh\n# In a block\n```"
    (page := tmp_path / "page.md").write_text(f"{headings}\n{good}\n{bad}\n")
    assert broken_links(page) == ["absent.md", "#in-a-block", "page.md#absent"]
