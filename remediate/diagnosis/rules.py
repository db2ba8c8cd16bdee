"""Every rule, in the order in which causes of equal severity are likely."""

from collections.abc import Callable, Iterable

from remediate.diagnosis import (
    acs,
    drivers,
    extension_locks,
    failures,
    firmware,
    general,
    gpu_errors,
    hardware,
    iommu,
    job,
    links,
    nccl_settings,
    rdma,
    specification,
    speed,
    vm_hosts,
    workarounds,
)
from remediate.diagnosis.evidence import Evidence
from remediate.model import Settings, Snapshot, Verification
from remediate.model.findings import Cause, Finding, gravest_first

Rule = Callable[[Evidence], Iterable[Finding]]

RULES: tuple[Rule, ...] = (
    firmware.above_4g,
    hardware.missing,
    hardware.lost_since_baseline,
    hardware.lost_ports,
    drivers.not_loaded,
    job.cuda_compat,
    drivers.mismatch,
    links.fabric_manager,
    links.refused_peers,
    drivers.hmm,
    nccl_settings.socket_interface,
    nccl_settings.named_files,
    job.old_nccl,
    firmware.small_bar,
    drivers.false_p2p,
    drivers.forced_p2p,
    iommu.mode,
    iommu.nic_faults,
    acs.garbled,
    acs.redirect,
    rdma.redirect,
    rdma.measured,
    job.shm,
    job.memlock,
    job.open_files,
    job.infiniband_devices,
    drivers.wedged,
    gpu_errors.reported,
    gpu_errors.growing_counts,
    specification.unmet,
    failures.of_extra_checks,
    links.lost_nvlinks,
    links.degraded_pcie,
    speed.slower_than_host,
    speed.of_nccl,
    rdma.missing,
    rdma.ports,
    rdma.no_gpudirect,
    nccl_settings.overridden_settings,
    nccl_settings.misread_settings,
    nccl_settings.p2p_off,
    nccl_settings.hidden_from_pods,
    acs.override,
    acs.changed,
    lambda evidence: extension_locks.describe(evidence.snapshot.extension_locks),
    drivers.next_module,
    drivers.not_held,
    drivers.slow_start,
    workarounds.reminders,
    general.journal,
    general.next_boot_differs,
    vm_hosts.guests,
    vm_hosts.hosting,
    general.unread,
)
# As faults, these explain NCCL's failing, and no kernel argument or profile mends them.
BEYOND_THE_LADDER: tuple[Cause, ...] = ("fabric-manager", "socket-interface", "nccl-conf", "nccl-too-old")
BEYOND_IT_FOR_NICS: tuple[Cause, ...] = ("network", "gpudirect-rdma")


def diagnose(
    snapshot: Snapshot, settings: Settings, verification: Verification | None = None
) -> list[Finding]:
    """Apply every rule, and return the findings, likeliest first."""
    evidence = Evidence(snapshot, settings, verification)
    findings = of_machine(evidence)
    return gravest_first(findings + of_result(evidence, findings))


def of_machine(evidence: Evidence) -> list[Finding]:
    """Find what is wrong with the machine itself."""
    findings = [finding for rule in RULES for finding in rule(evidence)]
    if not _settling(evidence, findings):
        findings += iommu.guest(evidence)
        findings += hardware.failing(evidence, findings)
    return findings


def of_result(evidence: Evidence, found: list[Finding]) -> list[Finding]:
    """Account for a result that the machine's findings leave open."""
    return general.unexplained(evidence, found) or job.not_the_node(evidence, found)


def beyond_the_ladder(snapshot: Snapshot, settings: Settings, verification: Verification) -> bool:
    """Whether the failure has a known cause on which every rung's reboot would be wasted."""
    return _settling(Evidence(snapshot, settings, verification), diagnose(snapshot, settings, verification))


def _settling(evidence: Evidence, findings: list[Finding]) -> bool:
    result = evidence.measured
    if any(links.refused_peers(evidence)):  # NCCL stops at that, unless we gave up NVLink for all GPUs
        return True
    is_mismatched = any(each.severity == "fault" and each.cause == "driver-mismatch" for each in findings)
    if is_mismatched and not drivers.reboot_mends_mismatch(evidence.snapshot):  # CUDA cannot even start
        return True
    if not (result.only_nccl_fails or result.only_nic_fails):
        return False
    causes = BEYOND_THE_LADDER if result.only_nccl_fails else BEYOND_IT_FOR_NICS
    return any(finding.severity == "fault" and finding.cause in causes for finding in findings)
