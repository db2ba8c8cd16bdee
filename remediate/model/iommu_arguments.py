"""What a command line asks of the IOMMU."""

from collections.abc import Sequence

from remediate.model import cmdline
from remediate.model.cmdline import BootArguments, Words

SWITCH_OFF = {"iommu": {"off", "soft"}, "amd_iommu": {"off"}, "intel_iommu": {"off"}}
TRANSLATE = {"iommu": {"nopt"}, "amd_iommu": {"force_isolation"}}
PASSTHROUGH_KEY = "iommu.passthrough"


def _options(word: str, table: dict[str, set[str]]) -> set[str]:
    return table.get(cmdline.key(word), set()) & set(word.partition("=")[2].split(","))


def _is_true(value: str) -> bool:
    return value.lower().startswith(("1", "y", "t", "on"))


def switches_off(word: str) -> bool:
    return bool(_options(word, SWITCH_OFF))


def demands_translation(word: str) -> bool:
    if cmdline.key(word) == PASSTHROUGH_KEY:
        return not _is_true(word.partition("=")[2])
    return bool(_options(word, TRANSLATE))


def against_passthrough(words: Sequence[str]) -> Words:
    own = cmdline.for_kernel(words)
    return tuple(dict.fromkeys(word for word in own if switches_off(word) or demands_translation(word)))


def asks_for_passthrough(words: Sequence[str]) -> bool:
    asked = any("pt" in value.split(",") for value in cmdline.values(words, "iommu"))
    asked = asked or any(map(_is_true, cmdline.values(words, PASSTHROUGH_KEY)))
    return asked and not against_passthrough(words)


def passthrough_edit(cpu_vendor: str, words: Sequence[str]) -> BootArguments:
    opposed = against_passthrough(words)
    add = []
    for word in opposed:  # the rest of a comma list stays
        dropped = _options(word, SWITCH_OFF) | _options(word, TRANSLATE)
        rest = [option for option in word.partition("=")[2].split(",") if option not in dropped]
        if dropped and rest:
            add.append(f"{cmdline.key(word)}={','.join(rest)}")
    staying = [word for word in words if word not in opposed] + add
    if cpu_vendor == "intel" and not any(
        "on" in v.split(",") for v in cmdline.values(staying, "intel_iommu")
    ):
        add.append("intel_iommu=on")
    add.append(f"{PASSTHROUGH_KEY}=1" if cpu_vendor == "arm" else "iommu=pt")
    return BootArguments(add=tuple(add), remove=opposed)
