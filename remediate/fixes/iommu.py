"""IOMMU passthrough: host devices use physical addresses, and VMs keep their translation."""

from dataclasses import dataclass

from remediate.boot.chains import configured_args, next_boot
from remediate.diagnosis import iommu as diagnosis
from remediate.fixes.base import Change, Fix, FixContext
from remediate.model import Finding, Refused, Snapshot, cmdline, iommu_arguments
from remediate.model.steps import InPassthrough

UNCONFIRMED = Finding.fault(
    "iommu-translated",
    "verification failed under IOMMU translation and passes in passthrough mode. No IOMMU fault "
    "had been logged, so the cause is unconfirmed: the reboot alone may have cured it",
)
SLOWED = Finding.fault("iommu-translated", "peer-to-peer was slow under IOMMU translation")


@dataclass(frozen=True)
class IommuPassthrough(Fix):
    """Put the IOMMU in passthrough mode. Only if `declared` does it override someone's deliberate choice."""

    declared: bool = False

    @property
    def key(self) -> str:
        return f"IommuPassthrough(declared={self.declared!r})"

    def propose(self, context: FixContext) -> Change | None:
        snapshot, ids = context.snapshot, context.settings.gpu_ids
        if not self.declared and (context.settings.iommu != "auto" or not _may_help(context)):
            return None
        refuse_in_guest(snapshot)
        mode = snapshot.iommu_mode(ids)
        entry = next_boot(snapshot)
        lines = (snapshot.booted, entry.args if entry else snapshot.booted, configured_args(snapshot))
        set_everywhere = all(map(iommu_arguments.asks_for_passthrough, lines))
        if mode == "passthrough" and (not self.declared or set_everywhere):
            return None
        every_arg = [arg for line in lines for arg in cmdline.for_kernel(line)]
        opposed = iommu_arguments.against_passthrough(every_arg)
        if not self.declared and opposed:
            raise Refused.over(diagnosis.deliberate_choice(opposed, mode))
        if not self.declared and mode == "off":
            return None
        if obstacle := diagnosis.obstacle_to_passthrough(snapshot, context.settings, opposed):
            raise Refused.over(obstacle)
        edit = iommu_arguments.passthrough_edit(snapshot.cpu.vendor, [*lines[2], *opposed])
        faults = diagnosis.gpu_faults(snapshot, ids)
        is_slow = context.verification and any(pair.too_slow for pair in context.verification.pairs)
        cause = diagnosis.translation_faults(faults) if faults else SLOWED if is_slow else UNCONFIRMED
        return Change(
            fix="iommu-passthrough",
            summary="put the IOMMU in passthrough mode",
            arguments=edit,
            readbacks=(InPassthrough(gpu_ids=ids),),
            notes=("Host devices lose DMA protection. VMs keep theirs, and the IOMMU stays on.",),
            cures=cause if mode == "translated" else None,
            shown_needed=mode == "translated" and bool(faults),
        )


def _may_help(context: FixContext) -> bool:
    """Translation breaks only traffic between devices on PCIe, unless the kernel's log says otherwise."""
    has_peers = context.pcie_p2p_may_be_at_fault or context.evidence.nics_may_be_at_fault
    return has_peers or bool(diagnosis.gpu_faults(context.snapshot, context.settings.gpu_ids))


def refuse_in_guest(snapshot: Snapshot) -> None:
    if snapshot.guest_without_iommu:
        raise Refused.over(diagnosis.host_at_fault(snapshot))
