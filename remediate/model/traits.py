"""All that bears on P2P, under names that a finding can use. Baselines store these names."""

from collections.abc import Mapping, Sequence

from remediate.model import acs_topology
from remediate.model.pci import PciDevice, PciTree
from remediate.model.snapshot import Snapshot

GPU_COUNT, NCCL_CONF = "GPU count", "/etc/nccl.conf"
GPU, NVLINKS, RDMA_CARD, GPUDIRECT = "GPU", "NVLink count", "RDMA card", "GPUDirect RDMA"


def of_gpus(snapshot: Snapshot, gpu_ids: Sequence[str]) -> dict[str, str]:
    tree, gpus = snapshot.tree, snapshot.gpus(gpu_ids)
    settings = snapshot.nccl.files.get(NCCL_CONF, "").splitlines()
    found = {
        "BIOS": snapshot.board.bios_version,
        "kernel": snapshot.kernel,
        "driver": snapshot.driver.loaded,
        "driver options": snapshot.driver.registry_dwords,
        "IOMMU mode": snapshot.iommu_mode(gpu_ids),
        GPU_COUNT: str(len(gpus)),
        NCCL_CONF: " ".join(line for line in settings if line and line[0] != "#"),
    }
    for gpu in gpus:
        found[named(GPU, tree, gpu)] = gpu.id
        found.update(_of_link(tree, gpu, tree.above(gpu)))
    return {name: value or "none" for name, value in found.items()}


def of_fabric(snapshot: Snapshot, gpu_ids: Sequence[str]) -> dict[str, str]:
    """Describe NVLinks and RDMA cards. A count that cannot be read is left out."""
    tree, gpus = snapshot.tree, snapshot.host_gpus(gpu_ids)
    found: dict[str, str | None] = {}
    counts = {named(NVLINKS, tree, gpu): snapshot.nvlinks_of(gpu) for gpu in gpus}
    found.update({name: str(count) for name, count in counts.items() if count is not None})
    to_gpus = acs_topology.ports_to_nics(tree, gpus, snapshot.rdma_nics(), "switch")
    for nic in snapshot.rdma_nics():
        found[named(RDMA_CARD, tree, nic)] = nic.id
        found.update(_of_link(tree, nic, [port for port in tree.above(nic) if port in to_gpus]))
        device = snapshot.rdma_device(nic)
        for port in device.ports if device else ():
            speed = f" at {port.gbit_per_s:g} Gb/s" if port.is_active and port.gbit_per_s else ""
            found[named(f"RDMA port {port.number}", tree, nic)] = f"{port.link_layer} {port.state}{speed}"
            # NCCL_IB_GID_INDEX names one by its place, which moves when an address comes or goes.
            gids = ", ".join(map(str, port.routable_gids[:1]))
            found[named(f"first RoCE v2 GID of port {port.number}", tree, nic)] = gids
    if snapshot.rdma_nics():
        found[GPUDIRECT] = snapshot.gpudirect_through
    return {name: value or "none" for name, value in found.items()}


def named(trait: str, tree: PciTree, device: PciDevice) -> str:
    return f"{trait} at {tree.path(device)}"


def kind_of(name: str) -> str:
    """Return a trait's name without its device."""
    return name.partition(" at ")[0]


def devices_in(found: Mapping[str, str], kind: str) -> dict[str, str]:
    """Pick the ids of the GPUs or the RDMA cards out of traits, by their paths."""
    prefix = f"{kind} at "
    return {name.removeprefix(prefix): value for name, value in found.items() if name.startswith(prefix)}


def active_rdma_ports(found: Mapping[str, str]) -> int:
    return sum(name.startswith("RDMA port") and "ACTIVE" in value.split() for name, value in found.items())


def _of_link(tree: PciTree, device: PciDevice, ports: Sequence[PciDevice]) -> dict[str, str | None]:
    # Speed is left out, because an idle GPU lowers it.
    found = {named("link width", tree, device): f"x{device.link.width}" if device.link else None}
    for port in ports:
        if port.acs:
            found[named("ACS redirect", tree, port)] = "on" if port.acs.redirects else "off"
    return found
