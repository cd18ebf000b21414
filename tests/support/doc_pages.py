"""Reads the README and docs/: their fenced blocks, commands, links and headings."""

import re
import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from _source_loader import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_FENCED = re.compile(r"^([ >]*)(`{3,}|~{3,}) *([^\n]*)\n(.*?)(?:^[ >]*\2 *$|\Z)", re.M | re.S)


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language=None):
    source, found = read(page), []
    for match in _FENCED.finditer(source):
        indent, _, kind, text = match.groups()
        line = source.count("\n", 0, match.start()) + 1
        found.append(Block(page, line, kind.strip(), re.sub(f"(?m)^{indent}", "", text)))
    return [block for block in found if language in (None, block.language)]


def prose(page):
    return _FENCED.sub("", read(page))


def statements(block):
    """A text block's entries, without comments. One goes on while a bracket is open."""
    found, entry = [], ""
    for line in block.text.splitlines():
        entry = f"{entry} {line.partition('  #')[0].strip()}".strip()
        if entry and entry.count("(") <= entry.count(")"):
            found.append(entry)
            entry = ""
    return [*found, entry] if entry else found


def commands(script):
    """Each command of a shell script, as a tuple of words."""
    parts = re.split(r"\n|&&", script.replace("\\\n", " "))
    return [words for part in parts if (words := tuple(shlex.split(part, comments=True)))]


def inline_commands(page):
    spans = re.findall(r"`([^`]+)`", prose(page))
    starts = r"(\w+=\S+\s+)*(python|pip|torchrun)\s"
    return [c for span in spans if re.match(starts, span) for c in commands(" ".join(span.split()))]


def anchors(page):
    """As GitHub makes them from headings: a repeated one gains -1, -2 and so on."""
    seen, found = Counter(), set()
    for heading in re.findall(r"^#+ +(.*?) *$", prose(page), re.M):
        words = re.sub(r"\]\([^)]*\)", "", heading).lower()
        slug = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


def links(page):
    """The relative ones, as (what is written, the file, the anchor)."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    found = []
    for link in re.findall(r"(?:\]\(|^\[[^\]\n]+\]: +)([^)\s]+)", text, re.M):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            found.append((link, (page.parent / path).resolve() if path else page, anchor))
    return found


def broken_links(page):
    return [
        link
        for link, file, anchor in links(page)
        if not file.exists() or (anchor and (file.suffix != ".md" or anchor not in anchors(file)))
    ]
