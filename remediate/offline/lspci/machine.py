"""From the functions to the machine: its tree, its CPU's vendor, and whether it is a guest."""

from collections.abc import Sequence
from typing import Literal

from remediate.model.pci import PciDevice, PciTree, addresses
from remediate.model.snapshot import Cpu, Iommu, Snapshot
from remediate.offline.lspci import entries, function
from remediate.offline.lspci.function import UNKNOWN_ID, Function

CPU_VENDORS: dict[str, Literal["amd", "intel"]] = {"1022": "amd", "1d94": "amd", "8086": "intel"}
# Devices that only a hypervisor offers.
HYPERVISORS = {
    "1414": "Hyper-V",
    "1b36": "QEMU",
    "15ad": "VMware",
    "5853": "Xen",
    "8086:1237": "a hypervisor",
}
NEVER_SHOWN = (
    "kernel arguments, boot loader, driver version, kernel log, NCCL settings, and stopped VMs' devices"
)


def parse(text: str, name: str = "the text") -> Snapshot:
    """Make a snapshot of lspci's text. Raises ValueError for other text, or for several machines."""
    functions: dict[str, Function] = {}
    for entry in entries.split(text, name):
        found = function.read(entry)
        functions[entry.address] = _merged(functions.get(entry.address, found), found, name)
    devices = _linked([functions[address] for address in sorted(functions)])
    grouped = any(device.iommu_group is not None for device in devices)
    return Snapshot(
        devices=devices,
        cpu=_cpu(devices),
        hypervisor=_hypervisor(devices),
        iommu=Iommu(units=("unnamed",) if grouped else ()),
        unknown=_not_shown(devices, list(functions.values()), grouped),
    )


def _merged(first: Function, second: Function, name: str) -> Function:
    """Merge a plain listing with a verbose one. Listings of two machines, or two boots, are refused."""
    old, new = first.device, second.device
    told = [
        {field: value for field, value in device if value and not (field == "id" and UNKNOWN_ID in value)}
        for device in (old, new)
    ]
    for field in "id", "acs", "driver":
        if field in told[0] and field in told[1] and told[0][field] != told[1][field]:
            raise ValueError(
                f"{name} lists {old.address} twice, with different details ({field}); "
                "give one machine's output at a time"
            )
    either = {"iommu_group": new.iommu_group if old.iommu_group is None else old.iommu_group}
    return Function(old.model_copy(update={**told[0], **told[1], **either}), first.buses or second.buses)


def _bus(device: PciDevice) -> tuple[str, int]:
    domain, bus, _ = device.address.split(":")
    return domain, int(bus, 16)


def _linked(functions: Sequence[Function]) -> tuple[PciDevice, ...]:
    # A bridge that was never set up reads zero for the buses behind it.
    bridges = [each for each in functions if each.buses and each.buses[0] > _bus(each.device)[1]]
    above = {(_bus(bridge.device)[0], bridge.buses[0]): bridge.device.address for bridge in bridges}
    with_bridges = {_bus(each.device) for each in functions if each.device.is_bridge}
    with_endpoints = {_bus(each.device) for each in functions} - with_bridges
    for bridge in bridges:
        # Virtual functions spill over from their card's bus into the next ones.
        domain = _bus(bridge.device)[0]
        if (domain, bridge.buses[0]) in with_endpoints:
            for bus in bridge.buses:
                above.setdefault((domain, bus), bridge.device.address)
    return tuple(f.device.model_copy(update={"parent": above.get(_bus(f.device))}) for f in functions)


def _cpu(devices: Sequence[PciDevice]) -> Cpu:
    own = (d for d in devices if d.class_code.startswith("0600") or d.port == "root")
    return Cpu(vendor=next((CPU_VENDORS[d.id[:4]] for d in own if d.id[:4] in CPU_VENDORS), "unknown"))


def _hypervisor(devices: Sequence[PciDevice]) -> str | None:
    # Cloud servers have Microsoft's cards on bare metal too, where real root ports lead to them.
    ids = {key for d in devices if not d.parent for key in (d.id, d.id[:4])}
    ids.update("8086:1237" for d in devices if "440FX" in (d.name or ""))
    return next((name for key, name in HYPERVISORS.items() if key in ids), None)


def _not_shown(devices: Sequence[PciDevice], functions: Sequence[Function], grouped: bool) -> dict[str, str]:
    tree, unknown = PciTree(devices), {}
    gpus = [device for device in devices if device.is_nvidia_gpu]
    ports = {port.address: port for gpu in gpus for port in tree.above(gpu)}
    unplaced = [each for each in functions if each.device.is_bridge and not each.buses]
    tops = [(gpu, (tree.above(gpu) or [gpu])[0]) for gpu in gpus]
    loose = [gpu for gpu, top in tops if _bus(gpu)[1] and top.port not in ("root", None, "to-pci")]
    loose = loose or [gpu for gpu in gpus if _bus(gpu)[1] and not gpu.parent]
    if loose or (unplaced and not gpus):
        which = addresses(loose) or "each device"
        unknown["tree"] = f"the text does not show all the bridges above {which}; that takes the whole of -vv"
    unread = [port for port in ports.values() if not port.acs_known and port.port != "upstream"]
    if unread or not any(device.acs_known for device in devices):
        unknown["acs"] = (
            "the text has no ACS registers for the GPUs' ports; lspci shows them to root, with -vv"
        )
    elif loose and not ports:
        unknown["acs"] = "the ports above the GPUs are not known"
    unknown["iommu"] = (
        "the groups show that it is on, but lspci cannot tell translation from passthrough"
        if grouped
        else "the text names no IOMMU group: the IOMMU is off, -v was left out, or lspci is older than 3.7"
    )
    unknown["software"] = f"lspci never shows {NEVER_SHOWN}"
    return unknown
