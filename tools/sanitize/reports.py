"""Reads compute-sanitizer's output, and groups its reports by kernel and kind."""

import re
from dataclasses import dataclass, field

MARK = "@@case "  # starts a worker's own lines
_PREFIX = "========="
_NO_REPORT = re.compile(r"COMPUTE-SANITIZER|\w+ SUMMARY")
_FRAME = re.compile(r"(?:\bat|Device Frame:) ?(?:0x\w+ in )?(?:void )?([\w:]*[A-Za-z_]\w*)[<(]")


@dataclass
class Group:
    first: str
    count: int = 0
    targets: dict[str, None] = field(default_factory=dict)  # in the order of their first reports


def kernel_and_kind(lines: list[str]) -> tuple[str, str]:
    """The kernel is the outermost frame, less its template arguments."""
    text = re.sub(r"(<unnamed>|\(anonymous namespace\))::", "", "\n".join(lines))
    frames = _FRAME.findall(text)
    kind = re.split(r" at | of size ", lines[0])[0]
    return frames[-1] if frames else "no kernel", re.sub(r"0x\w+|\d+", "N", kind)[:90]


class ReportReader:
    """Takes one process's lines. A report starts at a line that is not indented."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def feed(self, line: str) -> list[str] | None:
        """The report that this line completes, if any. Other output is passed over."""
        if not line.startswith(_PREFIX):
            return None
        text = line[len(_PREFIX) + 1 :].rstrip()
        if text.startswith(" "):
            if self._lines:
                self._lines.append(text)
            return None
        report = self.finish()
        self._lines = [text] if text and not _NO_REPORT.match(text) else []
        return report

    def finish(self) -> list[str] | None:
        report, self._lines = self._lines, []
        return report or None
