"""Find every signature in one pass.

RE2 says which patterns occur in a block, in linear time. A pattern's first occurrence is then located and
the pattern is dropped, so a log that is dense with matches costs little more than a quiet one.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import re2

from remediate.offline.explain.catalogue import DEVICE, Signature, expression

OVERLAP = 8 << 10
SHOWN = 300
MOST_DEVICES = 256
BLOCKS_PER_SIEVE = 16  # building one costs as much as scanning several blocks
# For matching, a progress bar's CR ends a line, a no-break space is a space, and only ASCII text is left.
_PLAIN = bytes.maketrans(b"\r\xa0", b"\n ")
_CONTROLS = bytes(byte for byte in [*range(32), 127] if byte not in b"\t\n\r")
_IGNORED = _CONTROLS + bytes(byte for byte in range(128, 256) if byte != 0xA0)


class Line(NamedTuple):
    number: int
    text: str


@dataclass
class Scan:
    """The matches, by signature id. Devices are `bus:slot`, which every spelling of an address has."""

    lines: dict[str, list[Line]] = field(default_factory=dict)
    devices: dict[str, dict[str, Line]] = field(default_factory=dict)
    blank: bool = True


@dataclass
class _Block:
    """A block of the log, with the end of the one before it for a message that crosses the border."""

    raw: bytes
    index: int
    lines_before: int
    line_end: bytes

    @cached_property
    def text(self) -> bytes:
        return self.raw.translate(_PLAIN, _IGNORED)

    def line_at(self, offset: int) -> Line:
        start = self.text.rfind(b"\n", 0, offset) + 1
        row = self.text.count(b"\n", 0, start)
        *earlier, rest = self.raw.replace(b"\r", b"\n").split(b"\n", row)
        whole = rest.partition(b"\n")[0]
        number = self.lines_before + self.raw.count(self.line_end, 0, sum(map(len, earlier)) + row) + 1
        if len(whole) <= SHOWN:
            return Line(number, whole.translate(None, _CONTROLS).decode("utf-8-sig", "replace").strip())
        first = max(start, offset - SHOWN // 3)
        part = self.text[first : first + SHOWN + 1].partition(b"\n")[0].decode()
        before, after = "..." if first > start else "", "..." if len(part) > SHOWN else ""
        return Line(number, before + part[:SHOWN].strip() + after)


class _Pattern:
    def __init__(self, signature: Signature, pattern: str) -> None:
        self.signature, self.expression = signature, b"(?m)" + expression(pattern)
        # Python's own engine lists many matches far more quickly, given a pattern that starts with a word.
        self.device_finder = re.compile(self.expression) if DEVICE in pattern else None
        self.located = False
        self.last_block: _Block | None = None

    def matches(self, block: _Block) -> Iterable[Any]:
        found: Iterable[Any] = re2.compile(self.expression, _options()).finditer(block.text)
        return found

    def last_place(self) -> tuple[int, int, int]:
        """Return the last match's block, by its index, and the span in it."""
        block = self.last_block
        spans = (match.span() for match in self.matches(block)) if block else ()
        start, end = max(spans, default=(-1, -1))
        return block.index if block else -1, start, end


def scan(blocks: Iterable[bytes], signatures: Sequence[Signature]) -> Scan:
    patterns = [_Pattern(signature, pattern) for signature in signatures for pattern in signature.patterns]
    endings = {each.id: _Pattern(each, each.until) for each in signatures if each.until}
    watched = [*patterns, *endings.values()]
    sieve = _sieve(watched)
    result, block = Scan(), None
    for block in _overlapping(blocks):
        if block.index % BLOCKS_PER_SIEVE == 1 and any(pattern.located for pattern in watched):
            watched = [pattern for pattern in watched if not pattern.located]
            sieve = _sieve(watched)
        result.blank = result.blank and not block.text.strip()
        for pattern in (watched[index] for index in sieve.Match(block.text) or ()):
            if pattern.signature.positional:
                pattern.last_block = block
            elif pattern.device_finder:
                known = result.devices.setdefault(pattern.signature.id, {})
                _note_devices(pattern.device_finder, block, known)
            elif not pattern.located:
                pattern.located = True
                line = block.line_at(next(iter(pattern.matches(block))).start())
                result.lines.setdefault(pattern.signature.id, []).append(line)
    for pattern in patterns:
        unfinished = _left_open(pattern, endings.get(pattern.signature.id), block)
        if unfinished:
            result.lines.setdefault(pattern.signature.id, []).append(unfinished)
    return result


def _sieve(patterns: Sequence[_Pattern]) -> Any:
    sieve = re2.Set.SearchSet(_options())
    for pattern in patterns:
        sieve.Add(pattern.expression)
    sieve.Compile()
    return sieve


def _options() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.case_sensitive = False
    options.never_capture = True
    options.max_mem = 24 << 20
    return options


def _overlapping(blocks: Iterable[bytes]) -> Iterable[_Block]:
    """Overlap the blocks, and number lines as `grep -n` does, or by CR if the log has only those."""
    tail, lines, line_end = b"", 0, b"\n"
    for index, data in enumerate(blocks):
        if index == 0 and b"\n" not in data and data.count(b"\r") > 1 and b"%|" not in data:
            line_end = b"\r"
        raw = tail + data
        yield _Block(raw, index, lines, line_end)
        cut = max(len(raw) - OVERLAP, 0)
        cut = cut and (raw.find(b"\n", cut, cut + OVERLAP // 2) + 1 or cut)
        lines += raw.count(line_end, 0, cut)
        tail = raw[cut:]


def _note_devices(finder: re.Pattern[bytes], block: _Block, known: dict[str, Line]) -> None:
    new = {each for each in set(finder.findall(block.text)) if _slot(each) not in known}
    for match in finder.finditer(block.text) if new else ():
        if not new or len(known) >= MOST_DEVICES:
            break
        if match["device"] in new:
            new.remove(match["device"])
            known.setdefault(_slot(match["device"]), block.line_at(match.start()))


def _slot(address: bytes) -> str:
    return address.decode().lower().replace("0x", "")


def _left_open(pattern: _Pattern, ending: _Pattern | None, final: _Block | None) -> Line | None:
    """The last match of a positional pattern, if the log does not go on from it."""
    block, most_lines = pattern.last_block, pattern.signature.last_lines
    if block is None:
        return None
    index, start, end = pattern.last_place()
    if ending and ending.last_place() > (index, start, end):
        return None
    if most_lines is not None:
        later = [line for line in block.text[end:].split(b"\n")[1:] if line.strip()]
        if block is not final or len(later) >= most_lines:
            return None
    return block.line_at(start)
