"""What no change may take from a node. Devices go by their paths, as a change may renumber the buses."""

from collections.abc import Sequence

from remediate.model import Record, Snapshot


class Invariants(Record):
    gpus: int
    gpus_in_nvml: int
    driver_loaded: bool
    iommu_on: bool
    interrupt_remapping: bool
    passthrough_groups: dict[str, tuple[str, ...]]

    @classmethod
    def of(cls, snapshot: Snapshot, gpu_ids: Sequence[str]) -> "Invariants":
        return cls(
            gpus=len(snapshot.gpus(gpu_ids)),
            gpus_in_nvml=len(snapshot.nvml.gpus),
            driver_loaded=snapshot.driver.loaded is not None,
            iommu_on=bool(snapshot.iommu.units),
            interrupt_remapping=bool(snapshot.iommu.interrupt_remapping),
            passthrough_groups={
                path: _group_at(snapshot, path)
                for path in (snapshot.tree.path(snapshot.tree.devices[a]) for a in snapshot.passed_through())
                # Virtual functions are made after boot, and may not be there yet.
                if (device := snapshot.tree.at(path))
                and device.iommu_group is not None
                and not device.virtual_function
            },
        )

    def loss(self, snapshot: Snapshot, gpu_ids: Sequence[str], groups_may_split: bool) -> str | None:
        now = Invariants.of(snapshot, gpu_ids)
        if now.gpus < self.gpus:
            return f"only {now.gpus} of {self.gpus} GPUs are left"
        if self.driver_loaded and not now.driver_loaded:
            return "the NVIDIA driver no longer loads"
        # A VM that starts at boot takes its GPUs from the driver.
        if now.gpus_in_nvml < min(self.gpus_in_nvml, len(snapshot.host_gpus())):
            return f"the driver sees only {now.gpus_in_nvml} of {self.gpus_in_nvml} GPUs"
        if self.iommu_on and not now.iommu_on:
            return "the IOMMU is off"
        if self.interrupt_remapping and not now.interrupt_remapping:
            return "interrupt remapping is off, and VFIO needs it"
        for path, members in self.passthrough_groups.items():
            group = _group_at(snapshot, path)
            if group != members and not (groups_may_split and group and set(group) < set(members)):
                return f"the IOMMU group of the passed-through device at {path} has changed"
        return None


def _group_at(snapshot: Snapshot, path: str) -> tuple[str, ...]:
    device = snapshot.tree.at(path)
    if device is None or device.iommu_group is None:
        return ()
    members = snapshot.tree.groups()[device.iommu_group]
    return tuple(sorted(snapshot.tree.path(member) for member in members if not member.virtual_function))
