"""Kernel command lines as words, and edits to them. A word is held without its quotes."""

import re
from collections.abc import Iterable, Sequence

from remediate.model.record import Record

TRIAL_KEY = "remediate.trial"
INIT_SEPARATOR = "--"

# Each word with one of these keys adds to the others; for other keys the last value wins.
LISTS = frozenset(
    [
        "acpi_osi",
        "amd_iommu",
        "console",
        "intel_iommu",
        "iommu",
        "memmap",
        "modprobe.blacklist",
        "pci",
        "rd.driver.blacklist",
        "rd.driver.pre",
        "systemd.mask",
        "systemd.wants",
        "video",
    ]
)

Words = tuple[str, ...]

WORD = re.compile(r'(?:[^\s"]|"[^"]*(?:"|\Z))+')


def split(line: str) -> Words:
    return tuple(word.replace('"', "") for word in WORD.findall(line))


def join(words: Iterable[str]) -> str:
    return " ".join(map(_spelling, words))


def _spelling(word: str) -> str:
    if " " not in word:
        return word
    name, equals, value = word.partition("=")
    return f'{name}="{value}"' if equals and " " not in name else f'"{word}"'


def key(word: str) -> str:
    """The kernel does not tell dashes from underscores in a name."""
    return word.partition("=")[0].replace("-", "_")


def for_kernel(words: Sequence[str]) -> Words:
    """Whatever follows `--` is init's."""
    return tuple(words[: words.index(INIT_SEPARATOR)] if INIT_SEPARATOR in words else words)


def values(words: Sequence[str], name: str) -> list[str]:
    return [word.partition("=")[2] for word in for_kernel(words) if key(word) == key(name)]


def in_effect(word: str, words: Sequence[str]) -> bool:
    """Present, and not overridden by a later value."""
    same_key = [other for other in for_kernel(words) if key(other) == key(word)]
    return word in same_key and (key(word) in LISTS or same_key[-1] == word)


def extended(words: Sequence[str], more: Sequence[str]) -> Words:
    own = for_kernel(words)
    return (*own, *more, *words[len(own) :])


class BootArguments(Record):
    """An edit: each added word ends up once, after all others; each removed word nowhere."""

    add: Words = ()
    remove: Words = ()

    def __bool__(self) -> bool:
        return bool(self.add or self.remove)

    @classmethod
    def between(cls, old: Sequence[str], new: Sequence[str]) -> "BootArguments":
        return cls(add=tuple(w for w in new if w not in old), remove=tuple(w for w in old if w not in new))

    def then(self, later: "BootArguments") -> "BootArguments":
        overtaken = {*later.add, *later.remove}
        return BootArguments(
            add=(*(word for word in self.add if word not in overtaken), *later.add),
            remove=tuple(word for word in dict.fromkeys(self.remove + later.remove) if word not in later.add),
        )

    def unmet(self, words: Sequence[str]) -> list[str]:
        missing = [f"{word} is missing" for word in self.add if word not in for_kernel(words)]
        return missing + [f"{word} is still there" for word in self.remove if word in for_kernel(words)]

    def describe(self) -> str:
        parts = (("add", self.add), ("remove", self.remove))
        return "; ".join(f"{verb} {join(words)}" for verb, words in parts if words)
