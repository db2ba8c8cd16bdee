"""What a command line asks of the IOMMU."""

from collections.abc import Sequence

from remediate.model import cmdline
from remediate.model.cmdline import Args, BootArguments

SWITCH_OFF = {"iommu": {"off", "soft"}, "amd_iommu": {"off"}, "intel_iommu": {"off"}}
TRANSLATE = {"iommu": {"nopt"}, "amd_iommu": {"force_isolation"}}
PASSTHROUGH_KEY = "iommu.passthrough"


def _options(arg: str, table: dict[str, set[str]]) -> set[str]:
    return table.get(cmdline.key(arg), set()) & set(arg.partition("=")[2].split(","))


def _is_true(value: str) -> bool:
    return value.lower().startswith(("1", "y", "t", "on"))


def switches_off(arg: str) -> bool:
    return bool(_options(arg, SWITCH_OFF))


def switches_intel_on(args: Sequence[str]) -> bool:
    return any("on" in value.split(",") for value in cmdline.values(args, "intel_iommu"))


def demands_translation(arg: str) -> bool:
    if cmdline.key(arg) == PASSTHROUGH_KEY:
        return not _is_true(arg.partition("=")[2])
    return bool(_options(arg, TRANSLATE))


def against_passthrough(args: Sequence[str]) -> Args:
    own = cmdline.for_kernel(args)
    return tuple(dict.fromkeys(arg for arg in own if switches_off(arg) or demands_translation(arg)))


def asks_for_passthrough(args: Sequence[str]) -> bool:
    asked = any("pt" in value.split(",") for value in cmdline.values(args, "iommu"))
    asked = asked or any(map(_is_true, cmdline.values(args, PASSTHROUGH_KEY)))
    return asked and not against_passthrough(args)


def passthrough_edit(cpu_vendor: str, args: Sequence[str]) -> BootArguments:
    opposed = against_passthrough(args)
    add = []
    for arg in opposed:  # the rest of a comma list stays
        dropped = _options(arg, SWITCH_OFF) | _options(arg, TRANSLATE)
        rest = [option for option in arg.partition("=")[2].split(",") if option not in dropped]
        if dropped and rest:
            add.append(f"{cmdline.key(arg)}={','.join(rest)}")
    staying = [arg for arg in args if arg not in opposed] + add
    if cpu_vendor == "intel" and not switches_intel_on(staying):
        add.append("intel_iommu=on")
    add.append(f"{PASSTHROUGH_KEY}=1" if cpu_vendor == "arm" else "iommu=pt")
    return BootArguments(add=tuple(add), remove=opposed)
