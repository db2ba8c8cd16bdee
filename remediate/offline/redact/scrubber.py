"""Rewrite free text so that it keeps its shape and its known words, and nothing else.

Each other word gets a stand-in, the same one everywhere, so that what was equal stays equal.
"""

import re
from collections.abc import Iterable

from remediate.offline.redact.vocabulary import IMPERSONAL, known_words

_HEX = "[0-9a-f]"
_PRIVATE_KEY = (
    r"[\w.-]*(?:password|passwd|passphrase|secret|token|credential|username|hostname|serial_?n|proxy|url|addr\b"
    r"|initiator|nfsroot|netroot|netconsole|cryptkey|luks\.key|bootif|comm_id)[\w.-]*|\b(?:ip|ds|name|user|pass)"
)
_PRIVATE = (
    rf"(?:{_PRIVATE_KEY})=[\"']?(?P<value>(?<=\")[^\"\n]+|(?<=')[^'\n]+|[^\s\"'\\]+)",
    r"\b[a-z][a-z+]*://(?P<url>[^\s\"'\\]+)",
    r"(?P<mail>[\w.+-]+@[\w-]+(?:\.[a-z][\w-]*)+)",
    r"serial (?:number|no)\b\W*(?P<serial>\w\S*)",
    # A project's folder names say as much as its owner's.
    r"(?<![\w.-])/(?P<home>(?:home|users|root(?!/boot))(?:/[^\s\"':\\]+?)??)"
    r"(?=(?:/\.[\w.]+|/torch_extensions/\S*)?(?:[\s\"':\\]|\Z))",
)
_IDENTIFIERS = (
    rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    rf"{_HEX}{{2}}(?:[:-]{_HEX}{{2}}){{5,}}",  # MAC addresses and PCIe serial numbers
    r"(?<![0-9]\.)(?:\d{1,3}\.){3}\d{1,3}(?![0-9]|\.[0-9])",
    rf"(?:{_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}|(?:{_HEX}{{1,4}}:){{1,6}}:(?:{_HEX}{{1,4}}:?){{0,6}}",
    r"(?-i:[0-9A-F]{4}-[0-9A-F]{4})",  # a FAT volume's
)
_HARDWARE = (
    rf"(?:{_HEX}{{4,8}}:)?{_HEX}{{2}}:{_HEX}{{2}}(?:\.[0-7](?:/{_HEX}{{2}}\.[0-7])*)?(?!:{_HEX})",
    rf"{_HEX}{{4}}:{_HEX}{{4}}",
    rf"0x{_HEX}{{1,12}}",
    r"(?:en|ib|wl)(?:[posfdu]\d{1,5}|np\d){1,6}",  # an interface, named for its slot
    r"(?-i:(?:RM|Rm|Enable|Force|Peer)[A-Z]\w+)(?==)",  # a key of the driver's registry
    r"(?-i:(?:NCCL|CUDA|GRUB)_[A-Z0-9_]+)(?= *=)",
)
_ALONE = r"(?<![^\W_])(?:{})(?![^\W_])"
_PASSWORD = re.compile(r"(\W*(?:set\s+)?\w*(?:password|superusers)\w*[\s=]+)(\S.*?)(\s*)", re.IGNORECASE)
_LANDMARK = re.compile(r"\s*(### (BEGIN|END) |# GRUB Environment|#+\s*$|#.*\bremediate\b)")
LONGEST_NUMBER = 6
LONGEST_WORD = 2000


class Scrubber:
    def __init__(self, names: Iterable[str]) -> None:
        """`names` are of the machine, its users and its VMs. They go even where they are known words."""
        self._numbers: dict[str, int] = {}
        personal = {name for name in names if re.search(r"[^\W\d]", name) and name.lower() not in IMPERSONAL}
        # Device-mapper doubles the hyphens in a volume group's name.
        spellings = [re.escape(name).replace(r"\-", "-+") for name in sorted(personal, key=len, reverse=True)]
        kinds = {
            "private": "|".join(_PRIVATE),
            "identifier": _ALONE.format("|".join(_IDENTIFIERS)),
            "name": _ALONE.format("|".join(spellings) or "(?!)"),
            "hardware": _ALONE.format("|".join(_HARDWARE)),
            "word": r"[^\W_]+",
        }
        self._pattern = re.compile("|".join(f"(?P<{k}>{v})" for k, v in kinds.items()), re.IGNORECASE)

    def stand_in(self, text: str) -> str:
        return f"redacted{self._number(text):03}"

    def _number(self, text: str) -> int:
        return self._numbers.setdefault(text, len(self._numbers) + 1)

    def text(self, text: str) -> str:
        bounded = re.sub(rf"\S{{{LONGEST_WORD},}}", lambda match: self.stand_in(match[0]), text)
        return self._pattern.sub(self._replace, re.sub("[\ud800-\udfff]", "\ufffd", bounded))

    def file(self, text: str) -> str:
        """Scrub a file, keeping its line numbers. Comments and passwords go whole, known words or not."""
        return "\n".join(map(self._line, text.split("\n")))

    def _line(self, line: str) -> str:
        password = _PASSWORD.fullmatch(line)
        if password:
            return self.text(password[1]) + self.stand_in(password[2]) + password[3]
        if line.lstrip().startswith("#") and not _LANDMARK.match(line):
            return line[: line.index("#") + 1] + ("\r" if line.endswith("\r") else "")
        return self.text(line)

    def _replace(self, match: re.Match[str]) -> str:
        found = match[0]
        if match["private"]:
            part = next(name for name in ("value", "url", "mail", "serial", "home") if match[name])
            return self.text(found[: match.start(part) - match.start()]) + self.stand_in(match[part])
        if match["identifier"] and re.fullmatch(r"\w{4}-\w{4}", found):
            return f"0000-{self._number(found):04}"  # a rule checks its form
        if match["hardware"] or (match["word"] and _is_known(found)):
            return found
        return self._for_word(found) if match["word"] else self.stand_in(found)

    def _for_word(self, word: str) -> str:
        """Make a word's stand-in. A number stays a number, and mgmt0 still begins with mgmt's stand-in."""
        if word.isdigit():
            return f"9{self._number(word):07}"
        parts = re.fullmatch(r"(enx|wlx)(.+)()|()([a-z]+)([0-9]{1,2})", word)
        pieces = [part for part in parts.groups() if part is not None] if parts else ["", word, ""]
        before, secret, after = pieces
        return before + (self.stand_in(secret).upper() if word.isupper() else self.stand_in(secret)) + after


def _is_known(word: str) -> bool:
    """Whether it is a known word, a short number, or a few of them joined, as in ttyS1 and amd64."""
    parts = re.findall(r"[0-9]+|[^0-9]+", word.lower())
    if len(parts) > 4 or re.fullmatch(r"(?=.*[0-9])[0-9a-f]{7,}", word.lower()):
        return False
    digits = sum(len(part) for part in parts if part.isdigit())
    known = all(part.isdigit() or len(part) == 1 or part in known_words() for part in parts)
    return known and word.isascii() and digits <= LONGEST_NUMBER + 1 - (len(parts) == 1)
