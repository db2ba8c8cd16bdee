"""Cut pasted text into one entry for each PCI function. Indentation and blank lines are not relied on."""

import re
from dataclasses import dataclass, field

_HOP = r"[0-9a-f]{2}\.[0-7]"
# With -PP the address is the end of a path.
_HEADING = re.compile(
    rf"(?:(?P<domain>[0-9a-f]{{4,8}}):)?(?:[0-9a-f]{{2}}:{_HOP}/)*(?P<place>[0-9a-f]{{2}}:{_HOP})"
    r" (?P<title>.+)",
    re.IGNORECASE,
)
_HEX_ROW = re.compile(r"([0-9a-f]{1,2}0):((?: [0-9a-f]{2}){16})", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MARGIN = re.compile(r"^[>|`\s\ufeff]*")  # of a quoted reply
_OTHER_FORMS = (
    (re.compile(r"(?m)^\W*\[[0-9a-f]{4}:[0-9a-f]{2}\]-"), "is the tree of `lspci -t`"),
    (re.compile(rf'(?m)^(Slot:\s|\S*{_HOP} ")'), "is the machine-readable form of `lspci -m`"),
    (re.compile(rf"(?m)^\S*{_HOP}/{_HOP}\b"), "has the paths of `lspci -P`, which leave bus numbers out"),
)
LINE_LIMIT = 1000
COMMAND = "`sudo lspci -vvvnn`"


@dataclass
class Entry:
    address: str
    title: str
    lines: list[str] = field(default_factory=list)
    rows: dict[int, bytes] = field(default_factory=dict)

    @property
    def config(self) -> bytes:
        """Configuration space, as far as -x shows it without a gap."""
        config = b""
        while len(config) in self.rows:
            config += self.rows[len(config)]
        return config

    def find(self, pattern: str) -> re.Match[str] | None:
        """The first line that starts with `pattern`."""
        return next(filter(None, map(re.compile(pattern).match, self.lines)), None)


def split(text: str, name: str) -> list[Entry]:
    """Split the text into entries, in order. A function that is listed twice has two."""
    entries: list[Entry] = []
    uncoloured = (_COLOUR.sub("", raw[:LINE_LIMIT]) for raw in text.splitlines())
    lines = [_MARGIN.sub("", " ".join(line.split())) for line in uncoloured]
    for line in lines:
        heading, row = _HEADING.fullmatch(line), _HEX_ROW.fullmatch(line)
        if heading and not heading["title"].startswith('"'):
            address = f"{int(heading['domain'] or '0', 16):04x}:{heading['place'].lower()}"
            entries.append(Entry(address, heading["title"]))
        elif entries and row:
            entries[-1].rows[int(row[1], 16)] = bytes.fromhex(row[2])
        elif entries and line:
            entries[-1].lines.append(line)
    form = _other_form("\n".join(lines), bool(entries))
    if form:
        raise ValueError(f"{name} {form}; save the output of {COMMAND} instead")
    return entries


def _other_form(text: str, has_entries: bool) -> str | None:
    for pattern, form in _OTHER_FORMS[-1:] if has_entries else _OTHER_FORMS:
        if pattern.search(text):
            return form
    if has_entries:
        return None
    if "ACSCtl" in text:
        return "shows ACS lines without the devices that they belong to"
    return "is neither a snapshot nor lspci's text: no line starts with a PCI address"
