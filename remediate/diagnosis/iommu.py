"""Findings about the IOMMU, and what stands in the way of passthrough mode."""

import re
from collections.abc import Iterator, Sequence

from remediate.diagnosis import knowledge
from remediate.diagnosis.evidence import Evidence
from remediate.model import (
    Finding,
    PciDevice,
    Settings,
    Severity,
    Snapshot,
    cmdline,
    iommu_arguments,
)
from remediate.model.advice import RECORD_BASELINE, REPAIR, Parts

FAULT = re.compile(r"IO_PAGE_FAULT|DMAR: .*Request device|arm-smmu.*(event|fault)", re.IGNORECASE)
TRY_PASSTHROUGH = (REPAIR, ", which tries iommu=pt and keeps virtualization working.")
MEND_HOST = (
    "On the host, stop this VM, give its GPUs back to NVIDIA's driver, and repair them there. If they pass, "
    "leave ACS on, and take x-nv-gpudirect-clique out of the VM's settings, as it forces peer access."
)
WORK_AROUND_IN_GUEST = (REPAIR, " on this guest, which tries to do without peer-to-peer.")


def mode(evidence: Evidence) -> Iterator[Finding]:
    snapshot, ids = evidence.snapshot, evidence.settings.gpu_ids
    current, opposed = snapshot.iommu_mode(ids), iommu_arguments.against_passthrough(snapshot.booted)
    faults = gpu_faults(snapshot, ids)
    if snapshot.guest_without_iommu:
        return
    in_vain = evidence.tried_in_vain("iommu-passthrough")
    if faults and current in ("translated", "unknown"):
        finding = translation_faults(faults)
        if in_vain:
            step = "iommu=pt did not cure the node. Mend the other cause first, then ", REPAIR, "."
            finding = finding.as_severity("warning").with_advice(step)
        else:
            # No rung is tried on a node that passes.
            declare = REPAIR.setting(iommu="passthrough"), "; VMs keep working."
            finding = finding.with_advice(_way_on(evidence, TRY_PASSTHROUGH if evidence.failed else declare))
        yield finding
    elif current == "translated" and len(evidence.gpus) > 1 and not in_vain:
        yield from _translated(evidence)
    if opposed:
        yield deliberate_choice(opposed, current)
    elif current == "off" and snapshot.iommu.offered_by_firmware is False:
        wanted = evidence.settings.virtualization is True or snapshot.virtualization.assigned
        yield off_in_firmware(snapshot, evidence.settings).as_severity("warning" if wanted else "note")


def _translated(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.pcie_peers_may_be_at_fault and not (evidence.failed and evidence.nics_may_be_at_fault):
        return
    problem = "the IOMMU translates the GPUs' DMA, under which NVIDIA does not support PCIe P2P"
    has_passed_so = evidence.baseline and evidence.baseline.traits.get("IOMMU mode") == "translated"
    if evidence.failed:
        yield Finding.warning("iommu-translated", problem, _way_on(evidence, TRY_PASSTHROUGH))
    elif evidence.passed or has_passed_so:
        yield Finding.note("iommu-translated", problem, "Nothing, while verification passes.")
    else:
        or_record = " If the GPUs pass as they are, ", RECORD_BASELINE, " to record that."
        yield Finding.warning("iommu-translated", problem, _way_on(evidence, TRY_PASSTHROUGH), or_record)


def _way_on(evidence: Evidence, usual: Parts) -> Parts:
    """Advise on reaching passthrough mode, where the `usual` repair would not bring it."""
    snapshot, settings = evidence.snapshot, evidence.settings
    opposed = iommu_arguments.against_passthrough(snapshot.booted)
    if obstacle := obstacle_to_passthrough(snapshot, settings, opposed):
        return f"iommu=pt cannot be had, as {obstacle.evidence}. ", obstacle.advice
    if snapshot.root_in_ram:
        usual = "Add iommu=pt to the kernel's arguments in its image, and reboot it."
    elif usual == TRY_PASSTHROUGH and (opposed or settings.iommu == "keep"):
        usual = REPAIR.setting(iommu="passthrough" if opposed else "auto"), *TRY_PASSTHROUGH[1:]
    if settings.iommu == "keep":
        return "p2p_iommu=keep forbids iommu=pt. Only if you may lift that: ", usual
    return usual


def obstacle_to_passthrough(snapshot: Snapshot, settings: Settings, opposed: Sequence[str]) -> Finding | None:
    """Say why passthrough mode would do harm, or nothing. `opposed` are the arguments against it."""
    current = snapshot.iommu_mode(settings.gpu_ids)
    release = tuple(map(int, re.findall(r"\d+", snapshot.kernel or "")[:2]))
    if snapshot.cpu.sev_snp:
        return Finding.fault(
            "iommu-translated",
            "this host runs SEV-SNP guests, and passthrough mode would turn SEV-SNP off",
            ("If it needs no SEV-SNP, disable that in the firmware and ", REPAIR, "."),
        )
    if snapshot.cpu.model == "NVIDIA Grace" and release < (6, 11):
        return Finding.fault(
            "iommu-translated",
            f"on Grace with kernel {snapshot.kernel}, passthrough mode keeps CUDA from starting",
            "Move to kernel 6.11 or later.",
        )
    if snapshot.cpu.vendor == "unknown":
        return Finding.fault(
            "iommu-translated",
            "the CPU's vendor is unknown, and the arguments depend on it",
            "Name the right ones in p2p_kernel_args.",
        )
    if current == "off" and snapshot.iommu.offered_by_firmware is False:
        return off_in_firmware(snapshot, settings)
    if current == "translated" and not opposed and iommu_arguments.asks_for_passthrough(snapshot.booted):
        return Finding.fault(
            "iommu-translated",
            "the kernel translates for a GPU although it booted in passthrough mode, as it does for "
            "external devices and under memory encryption",
            "Connect the GPU to an internal slot, or turn memory encryption off in the firmware.",
        )
    return None


def guest(evidence: Evidence) -> Iterator[Finding]:
    snapshot = evidence.snapshot
    if evidence.failed and snapshot.guest_without_iommu:
        tried = snapshot.exhausted is not None or not evidence.settings.workarounds
        step = MEND_HOST if tried else (WORK_AROUND_IN_GUEST, f" For full speed: {MEND_HOST}")
        yield host_at_fault(snapshot).with_advice(step)
    elif evidence.failed and snapshot.hypervisor:
        problem = f"this is a guest of {snapshot.hypervisor}, and only its host can change the real ports"
        yield Finding.warning("guest-p2p", problem, f"If nothing helps here: {MEND_HOST}")


def nic_faults(evidence: Evidence) -> Iterator[Finding]:
    severity: Severity = "warning" if evidence.tried_in_vain("iommu-passthrough") else "fault"
    step = REPAIR.setting(gpu_nic="true"), ", which tries iommu=pt."
    for nic in evidence.snapshot.rdma_nics():
        if nic.iommu_mode in ("translated", "unknown") and (faults := _faults_of(evidence.snapshot, [nic])):
            problem = f"the IOMMU blocked the DMA of the RDMA card {nic.address}: {faults[-1]}"
            yield Finding.graded(severity, "iommu-translated", problem, _way_on(evidence, step))


def gpu_faults(snapshot: Snapshot, ids: Sequence[str]) -> list[str]:
    return _faults_of(snapshot, snapshot.host_gpus(ids))


def _faults_of(snapshot: Snapshot, devices: Sequence[PciDevice]) -> list[str]:
    """Find the IOMMU faults that name a device. Kernels may omit the domain, or write the bus with 0x."""
    names = [device.address[-7:] for device in devices]
    lines = (line for line in snapshot.kernel_log if FAULT.search(line))
    return [line for line in lines if any(name in line.replace("0x", "") for name in names)]


def translation_faults(faults: Sequence[str]) -> Finding:
    problem = f"the IOMMU blocked a GPU's DMA, so past training may have used corrupt data: {faults[-1]}"
    return Finding.fault("iommu-translated", problem, TRY_PASSTHROUGH)


def deliberate_choice(args: Sequence[str], current: str) -> Finding:
    is_off = current == "off"
    effect = "turns the IOMMU off, and device passthrough with it" if is_off else "asks for no passthrough"
    problem = f"{cmdline.join(args)} {effect}; that is someone's deliberate choice, so it is left"
    step = REPAIR.setting(iommu="passthrough"), " to replace it with passthrough mode."
    return Finding.warning("iommu-off" if is_off else "iommu-translated", problem, step)


def host_at_fault(snapshot: Snapshot) -> Finding:
    problem = f"this is a guest of {snapshot.hypervisor} with no IOMMU, so its host routes peer traffic"
    return Finding.fault("guest-p2p", problem, MEND_HOST)


def off_in_firmware(snapshot: Snapshot, settings: Settings) -> Finding:
    problem = "the firmware offers no IOMMU, so no device can be passed through to a VM"
    return Finding.fault("iommu-off", problem, knowledge.how_to_enable("iommu", snapshot, settings))
