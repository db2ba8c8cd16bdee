"""What one entry of lspci's text says about its function."""

import re
import struct
from typing import Any, NamedTuple

from remediate.agent.probe.pci import EXPRESS, parse_config
from remediate.model.pci import GB_PER_S_PER_LANE, Acs, Bar, Link, PciDevice
from remediate.offline.lspci.entries import Entry

UNKNOWN_ID = "????"
# For text without -nn: the classes and vendors that decide something.
CLASSES = {
    "VGA compatible controller": "0300",
    "3D controller": "0302",
    "Display controller": "0380",
    "Host bridge": "0600",
    "ISA bridge": "0601",
    "PCI bridge": "0604",
    "Bridge": "0680",
    "Ethernet controller": "0200",
    "Infiniband controller": "0207",
    "Non-Volatile memory controller": "0108",
    "Audio device": "0403",
    "IOMMU": "0806",
}
VENDORS = {
    "nvidia": "10de",
    "intel": "8086",
    "advanced micro devices, inc. [amd/ati]": "1002",
    "advanced micro devices": "1022",
    "mellanox": "15b3",
    "microsoft": "1414",
    "vmware": "15ad",
    "xensource": "5853",
    "red hat, inc. qemu": "1b36",
    "red hat, inc. virtio": "1af4",
}
PORTS = {
    "Root Port": "root",
    "Upstream Port": "upstream",
    "Downstream Port": "downstream",
    "Endpoint": "endpoint",
    "Legacy Endpoint": "endpoint",
    "Root Complex Integrated Endpoint": "endpoint",
    "PCI-Express to PCI/PCI-X Bridge": "to-pci",
    "PCI/PCI-X Bridge": "to-pci",
}
ACS_BITS = ("SrcValid", "TransBlk", "ReqRedir", "CmpltRedir", "UpstreamFwd", "EgressCtrl", "DirectTrans")
HEADER_BYTES = 64
_TITLE = re.compile(
    r"(?P<kind>.*?)(?: \[(?P<code>[0-9a-f]{4})\])?(?:: (?P<name>.*?))?(?: \((?:rev|prog-if) .*)?"
)
_REGION = re.compile(
    r"(?:Region ([0-5]): )?(?:\[virtual\] )?(?:Memory|I/O ports) at (\S+)(?:.*\[size=(\d+)([KMGT]?)\])?"
)


class Function(NamedTuple):
    device: PciDevice
    buses: range  # those behind a bridge; the first is directly below it


def read(entry: Entry) -> Function:
    fields = {"address": entry.address, **_identity(entry), **_from_lines(entry)}
    numbers = entry.find(r"Bus: primary=\w+, secondary=([0-9a-f]{2}), subordinate=([0-9a-f]{2})")
    buses = range(int(numbers[1], 16), int(numbers[2], 16) + 1) if numbers else range(0)
    config = entry.config
    if config[:2] == b"\xff\xff":
        fields["responds"] = False
    elif len(config) >= HEADER_BYTES:
        fields.update(_from_config(config, fields))
        if config[0x0E] & 0x7F == 1:
            buses = range(config[0x19], config[0x1A] + 1)
    if buses:
        fields["class_code"] = fields["class_code"] or "060400"
    return Function(PciDevice(**fields), buses)


def _identity(entry: Entry) -> dict[str, Any]:
    title = _TITLE.fullmatch(entry.title)
    assert title, "every part of the pattern is optional"
    name, kind = title["name"] or "", title["kind"].removeprefix("Class ")
    code = title["code"] or (kind if re.fullmatch("[0-9a-f]{4}", kind) else CLASSES.get(kind, ""))
    interface = re.search(r"\(prog-if ([0-9a-f]{2})", entry.title)
    ids = re.search(r"(?:^|\[|Device )([0-9a-f]{4}:[0-9a-f]{4})\]?$", name)
    vendor = next((number for start, number in VENDORS.items() if name.lower().startswith(start)), UNKNOWN_ID)
    model = re.search(r"\bDevice ([0-9a-f]{4})$", name)
    return {
        "id": ids[1] if ids else f"{vendor}:{model[1] if model else UNKNOWN_ID}",
        "class_code": code and code + (interface[1] if interface else "00"),
        "name": re.sub(r" ?\[?[0-9a-f]{4}:[0-9a-f]{4}\]?$", "", name)[:200] or None,
        "responds": "(rev ff)" not in entry.title and not entry.find("!!! Unknown header type 7f"),
        "virtual_function": "Virtual Function" in name,
    }


def _from_lines(entry: Entry) -> dict[str, Any]:
    driver = entry.find(r"Kernel driver in use: (\S+)")
    group = entry.find(r"(?:Flags: .*)?IOMMU group:? (\d{1,9})\b")
    express = entry.find(r"Capabilities: \[\w+\] Express (?:\(v\d\) )?(.*?)(?: \(Slot.*|,.*)?$")
    # A single -v names the capability and leaves its registers out.
    acs, has_acs = _acs(entry), entry.find(r"Capabilities: .*Access Control Services") is not None
    # Only an entry that no filter has thinned out can show that there is no such capability.
    verbose = entry.find(r"Capabilities: \[") and entry.find("Control: |Flags: ")
    whole = verbose and not entry.find(".*<access denied>")
    return {
        "driver": driver and driver[1],
        "iommu_group": group and int(group[1]),
        "port": PORTS.get(express[1], "other") if express else "conventional" if whole else None,
        "acs": acs,
        "acs_known": acs is not None or (bool(whole) and not has_acs),
        "link": _link(entry),
        "bars": _bars(entry),
    }


def _acs(entry: Entry) -> Acs | None:
    text = " ".join(entry.lines)  # a narrow terminal wraps these lines

    def register(label: str) -> int | None:
        flags = re.search(label + ":" + "".join(rf" ?{name}([+-])" for name in ACS_BITS), text)
        return flags and sum(1 << bit for bit, sign in enumerate(flags.groups()) if sign == "+")

    capability, control = register("ACSCap"), register("ACSCtl")
    # `grep ACSCtl` drops the capability, of which the control bits show a part.
    return None if control is None else Acs(capability=capability or control, control=control)


def _link(entry: Entry) -> Link | None:
    figures = r":.*?Speed (\d+(?:\.\d+)?)GT/s.*?Width x(\d+)"
    now, most = entry.find(f"LnkSta{figures}"), entry.find(f"LnkCap{figures}")
    if not now or not most or not int(now[2]) or not int(most[2]):
        return None
    return Link(speed=float(now[1]), width=int(now[2]), max_speed=float(most[1]), max_width=int(most[2]))


def _bars(entry: Entry) -> tuple[Bar, ...]:
    bars = dict.fromkeys(range(6), Bar(start=0, size=0))
    count = 0
    for line in entry.lines:
        if line.startswith("Capabilities:"):  # SR-IOV lists regions of its own
            break
        region = _REGION.match(line)
        if region and region[3]:
            start = int(region[2], 16) if re.fullmatch("[0-9a-f]+", region[2]) else 0  # or <unassigned>
            size = int(region[3]) << 10 * " KMGT".index(region[4] or " ")
            bars[int(region[1] or count)] = Bar(start=start, size=size)
            count += 1
    return tuple(bars.values()) if count else ()


def _from_config(config: bytes, from_text: dict[str, Any]) -> dict[str, Any]:
    """Read fields from the configuration bytes, which outrank the text where there are enough."""
    fields: dict[str, Any] = {
        "id": "{:04x}:{:04x}".format(*struct.unpack_from("<HH", config)),
        "class_code": config[0x0B:0x08:-1].hex(),
    }
    if len(config) >= 0x100:
        parsed = parse_config(config)
        fields.update(parsed if parsed["acs_known"] else {"port": parsed["port"]})
        fields["link"] = from_text["link"] or _link_in(config)
    return fields


def _link_in(config: bytes) -> Link | None:
    offset, seen = config[0x34] & 0xFC, set()
    while 0x40 <= offset <= 0x100 - 0x14 and offset not in seen and config[offset] != EXPRESS:
        seen.add(offset)
        offset = config[offset + 1] & 0xFC
    if not 0x40 <= offset <= 0x100 - 0x14 or config[offset] != EXPRESS:
        return None
    speeds = dict(enumerate(GB_PER_S_PER_LANE, 1))
    most, _, now = struct.unpack_from("<IHH", config, offset + 0x0C)
    width, max_width = now >> 4 & 0x3F, most >> 4 & 0x3F
    if not (width and max_width and now & 0xF in speeds and most & 0xF in speeds):
        return None
    return Link(speed=speeds[now & 0xF], width=width, max_speed=speeds[most & 0xF], max_width=max_width)
