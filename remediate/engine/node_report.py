"""A node's row of the report, from what its visit found."""

from collections.abc import Sequence

from remediate.boot.chains import chain_of, next_boot
from remediate.diagnosis import diagnose
from remediate.engine.session import Visit
from remediate.model import cmdline
from remediate.model.findings import SEVERITIES, Finding, Refused
from remediate.model.snapshot import JournalEntry, Snapshot
from remediate.model.verification import Result, Verification
from remediate.report.model import ChangeRecord, NodeReport


def node_result(visit: Visit) -> Result:
    """Copies between three GPUs do not pass a node that should have four."""
    if visit.verification is None or visit.last_snapshot is None:
        return "unverified"
    expected = visit.settings.expected_gpus
    if expected and len(visit.last_snapshot.gpus(visit.settings.gpu_ids)) != expected:
        return "fail"
    return visit.verification.result


def node_report(visit: Visit, mode: str, dry: bool) -> NodeReport:
    snapshot, measured = visit.last_snapshot, visit.verification
    found = (
        diagnose(snapshot, visit.settings, measured) if snapshot and visit.outcome != "unreachable" else []
    )
    findings = _merged(found, visit.findings)
    result = node_result(visit)
    if dry:
        succeeded = snapshot is not None and visit.outcome == "unchanged"
    elif mode == "audit":
        succeeded = not visit.fell_short and not any(finding.severity == "fault" for finding in findings)
    else:
        succeeded = not visit.fell_short and (mode == "rollback" or result == "pass")
    first = visit.first_verification
    report = NodeReport(
        name=visit.name,
        simulated=visit.simulated,
        result=result,
        outcome=visit.outcome,
        succeeded=succeeded and snapshot is not None,
        reboots=visit.reboots,
        findings=findings,
        verification=measured or Verification(result="unverified", summary="not measured"),
        verification_before=first if first is not measured else None,
        changes=_records(visit.changes),
        tried=tuple(visit.tried),
        plan=tuple(visit.plan) if dry else (),
    )
    return report.model_copy(update=_description(snapshot, visit)) if snapshot else report


def _merged(found: Sequence[Finding], noted: Sequence[Finding]) -> tuple[Finding, ...]:
    """What the run met says more than a rule's view of the same cause. Open findings come first."""
    told = {finding.cause for finding in noted if finding.severity != "note"}
    said = {finding.evidence for finding in noted}
    rest = [f for f in found if f.evidence not in said and not (f.cause in told and f.severity != "fault")]
    cured_first = sorted(
        [*noted, *rest],
        key=lambda f: (SEVERITIES.index(f.severity) + f.cured / 2, f.cause == "nothing-helped"),
    )
    return tuple(cured_first)


def _records(entries: Sequence[JournalEntry]) -> tuple[ChangeRecord, ...]:
    return tuple(
        ChangeRecord(**entry.model_dump(include=set(ChangeRecord.model_fields))) for entry in entries
    )


def _description(snapshot: Snapshot, visit: Visit) -> dict[str, object]:
    gpus, entry = snapshot.gpus(visit.settings.gpu_ids), next_boot(snapshot)
    try:
        chain = chain_of(snapshot).name
    except Refused:
        chain = None
    return {
        "board": snapshot.board.title,
        "cpu_vendor": snapshot.cpu.vendor,
        "iommu": "unknown" if visit.outcome == "unreachable" else snapshot.iommu_mode(visit.settings.gpu_ids),
        "history": _records(snapshot.journal.changes),
        "bios": snapshot.board.bios_version,
        "cpu_model": snapshot.cpu.model,
        "distribution": snapshot.distribution.name,
        "kernel": snapshot.kernel,
        "driver": snapshot.driver.loaded,
        "hypervisor": snapshot.hypervisor,
        "boot_chain": chain,
        "cmdline": snapshot.cmdline,
        "next_cmdline": entry and cmdline.join(entry.words),
        "gpus": tuple(gpu.address for gpu in gpus),
        "devices": snapshot.branches_of(gpus),
        "unknown": snapshot.unknown,
    }
