"""`pcie_acs_override=`, from a patch that some kernels carry. It splits IOMMU groups, and cannot fix P2P."""

from dataclasses import dataclass

from remediate.boot.chains import configured_args
from remediate.fixes.base import Change, Fix, FixContext
from remediate.model import BootArguments, Refused, acs_topology, cmdline
from remediate.model.readback import GroupsSplit

KEY = "pcie_acs_override"
RISK = (
    "The kernel will treat devices as isolated although the hardware does not isolate them: "
    "a VM that gets one can reach the others' memory. This does nothing for peer-to-peer."
)


@dataclass(frozen=True)
class AcsOverride(Fix):
    value: str

    def propose(self, context: FixContext) -> Change | None:
        snapshot, arg = context.snapshot, f"{KEY}={self.value}"
        configured = configured_args(snapshot)
        if cmdline.in_effect(arg, snapshot.booted) and cmdline.in_effect(arg, configured):
            return None
        if not snapshot.iommu.units:
            raise Refused(
                "acs-override",
                "the IOMMU is off, so there are no groups to split",
                "Set p2p_iommu=passthrough first.",
            )
        others = tuple(other for other in configured if cmdline.key(other) == KEY and other != arg)
        # A new value may split the same groups as the old one, but only on a kernel that honoured that.
        has_old_value = cmdline.values(snapshot.booted, KEY)
        already_split = has_old_value and acs_topology.shows_pretended_isolation(snapshot.tree)
        return Change(
            fix="acs-override",
            summary=f"split IOMMU groups with {arg}",
            arguments=BootArguments(add=(arg,), remove=others),
            readbacks=() if already_split else (GroupsSplit(groups_before=len(snapshot.tree.groups())),),
            cost="isolation",
            notes=(RISK,),
        )
