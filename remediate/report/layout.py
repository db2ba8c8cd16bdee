"""Lines of terminal output, wrapped to fit. All text passes through here, and stays data."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from remediate.report.details import Entry
from remediate.util.text import printable

STYLES = {"bad": "bold red", "warn": "yellow", "good": "green", "plain": ""}
NARROWEST, WIDEST = 40, 120
LABEL_WIDTH = len("  likely cause  ")
LONGEST_ENTRY = 3000
_MARKER = re.compile(r"(\d+\.|-|\||note:) ")

Piece = tuple[str, str]  # text, and its style


class Layout:
    def __init__(self, console: Console) -> None:
        self.console = console
        self.width = max(NARROWEST, min(console.width, WIDEST))
        self._text = Text()

    def safe(self, text: str, keep_newlines: bool = False) -> str:
        encoding = self.console.encoding
        return printable(text, keep_newlines).encode(encoding, "backslashreplace").decode(encoding)

    def line(self, *pieces: Piece) -> None:
        for text, style in pieces:
            self._text.append(self.safe(text), style or None)
        self._text.append("\n")

    def paragraph(self, text: str, style: str = "", indent: int = 0, hang: int = 0) -> None:
        for index, line in enumerate(wrapped(self.safe(text), self.width - indent, hang)):
            self.line((" " * (indent + hang if index else indent), ""), (line, style))

    def entries(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            label = f"  {entry.label}".ljust(LABEL_WIDTH) + " " * (0, 3, 5)[entry.depth]
            marker = _MARKER.match(entry.text)
            hang = marker.end() if marker else 0
            cut = " ... (the JSON report has the rest)" if len(entry.text) > LONGEST_ENTRY else ""
            text = self.safe(entry.text[:LONGEST_ENTRY].rstrip() + cut, keep_newlines=True)
            for line in wrapped(text, self.width - len(label), hang):
                self.line((label, STYLES[entry.tone]), (line, ""))
                label, hang = " " * (len(label) + hang), 0

    def columns(self, cells: Sequence[Piece], widths: Sequence[int]) -> None:
        pieces: list[Piece] = []
        for (text, style), width in zip(cells, widths, strict=True):
            pieces += [(text, style), (" " * (width - cell_len(text) + 2), "")]
        while pieces and not pieces[-1][0].strip():
            pieces.pop()
        self.line(*pieces)

    def print(self) -> None:
        self.console.print(self._text, soft_wrap=True, end="")


def wrapped(text: str, width: int, hang: int = 0) -> Iterator[str]:
    """Wrap text, with lines after the first shorter by `hang`. A word is split only if no line holds it."""
    room, rest = width, width - hang
    for paragraph in text.split("\n"):
        line = ""
        for word in re.findall(r" *[^ ]+", paragraph):
            for part in [word] if cell_len(word.lstrip()) <= rest else _parts(word, rest):
                if line and cell_len(line + part) > room:
                    yield line
                    line, room = "", rest
                    part = part.lstrip()
                line += part if cell_len(part) <= room else part.lstrip()
        yield line
        room = rest


def _parts(word: str, width: int) -> list[str]:
    """Split a long word, best after the separators in a list of ports or a range of names."""
    return [chunk for part in re.findall(r"[^,;]*[,;]|[^,;]+", word) for chunk in chop_cells(part, width)]
