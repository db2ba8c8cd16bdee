"""Findings about ACS, which sends peer traffic to the IOMMU."""

from collections.abc import Iterator

from remediate.diagnosis.evidence import Evidence
from remediate.diagnosis.readbacks import garbled_acs, unmet
from remediate.model import (
    Finding,
    Severity,
    acs_topology,
    cmdline,
)
from remediate.model.advice import REPAIR, ROLL_BACK
from remediate.model.pci import addresses

TRY_ACS = (REPAIR.setting(acs="try"), "; if it cures, that costs isolation.")


def redirect(evidence: Evidence) -> Iterator[Finding]:
    tree = evidence.snapshot.tree
    if evidence.snapshot.guest_without_iommu or evidence.passed or not evidence.pcie_peers_may_be_at_fault:
        return
    on_switches = acs_topology.redirecting(acs_topology.ports_between(tree, evidence.gpus, "switch"))
    # Root ports redirect on every node that has an IOMMU, so they are suspects only after a failure.
    up_to_roots = acs_topology.redirecting(acs_topology.ports_between(tree, evidence.gpus, "root"))
    ports = on_switches or (up_to_roots if evidence.failed else [])
    if ports and not evidence.tried_in_vain("acs-switch" if on_switches else "acs-root"):
        # A node has a baseline because it passed, and a port that has changed since is drift.
        severity: Severity = "note" if evidence.baseline and not evidence.failed else "warning"
        problem = f"ACS redirects traffic between the GPUs at {addresses(ports)}"
        when = "If no cheaper cure helps, " if evidence.failed else "If verification fails, "
        yield Finding.graded(severity, "acs", problem, when, TRY_ACS)


def garbled(evidence: Evidence) -> Iterator[Finding]:
    if finding := garbled_acs(evidence.snapshot):
        yield finding


def override(evidence: Evidence) -> Iterator[Finding]:
    for value in cmdline.values(evidence.snapshot.booted, "pcie_acs_override")[-1:]:
        yield Finding.graded(
            "note" if value == evidence.settings.acs_override else "warning",
            "acs-override",
            f"pcie_acs_override={value} only makes the kernel pretend that devices are isolated; "
            "it clears no ACS bit and cannot fix peer-to-peer",
            "Remove it unless a VM needs the groups split.",
        )


def changed(evidence: Evidence) -> Iterator[Finding]:
    """Report a port that we cleared and that redirects again, or has new devices below it."""
    if garbled_acs(evidence.snapshot):  # undoing and repeating the change would not help
        return
    for change in evidence.snapshot.journal.in_state("kept"):
        for readback in change.readbacks:
            if readback.kind == "redirect-cleared" and (shown := unmet(readback, evidence.snapshot)):
                problem = f"since change {change.id} cleared ACS redirect, {shown}"
                step = ROLL_BACK.setting(rollback_to=change.id), ", then repair the node anew."
                yield Finding.fault("acs-changed", problem, step)
