"""What a machine's GPUs do now, in its owner's words. Pure."""

from collections.abc import Iterable, Mapping

from remediate.diagnosis import speedups
from remediate.diagnosis.evidence import Evidence
from remediate.diagnosis.speedups import Way
from remediate.model import Finding
from remediate.report.plain_words import sentence
from remediate.report.situation import Messages
from remediate.util.text import counted, listed

WAYS: dict[Way, str] = {
    "nvlink": "over NVLink",
    "pcie": "directly over PCIe",
    "memory": "through main memory",
}
COPY_CHECKS = {"copy", "driver_copy", "strided_copy"}


def summary(evidence: Evidence, speeds: Mapping[str, float] | None = None) -> str:
    """Say which way copies take, and how fast. `speeds` stand in where nothing was measured now."""
    ways = speedups.ways(evidence)
    if not ways:
        return _without_pairs(evidence)
    parts = []
    for way, paths in ways.items():
        slowest, fastest = paths.gb_per_s or (speeds or {}).get(way), paths.best_gb_per_s
        share = f" for {counted(paths.pairs, 'pair')}" if len(ways) > 1 else ""
        up_to = f" to {fastest:.1f}" if slowest and fastest and fastest > 1.2 * slowest else ""
        parts.append(WAYS[way] + share + (f", at {slowest:.1f}{up_to} GB/s" if slowest else ""))
    result = evidence.verification
    fails = result and result.checks_failed & COPY_CHECKS and not result.is_only_slow
    is_measured = speeds or any(paths.gb_per_s for paths in ways.values())
    verb = "go" if is_measured and not fails else "are set to go"
    why = f" {sentence(speedups.why_not_direct(evidence))}" if "memory" in ways else ""
    return f"Copies between the GPUs {verb} {'; and '.join(parts)}{', but fail' if fails else ''}.{why}"


def _without_pairs(evidence: Evidence) -> str:
    snapshot = evidence.snapshot
    lent = [gpu for gpu in snapshot.gpus(evidence.settings.gpu_ids) if gpu not in evidence.gpus]
    names = {name for gpu in lent for name in (gpu.address, gpu.slot)}
    owners = sorted({claim.owner for claim in snapshot.virtualization.assigned if claim.device in names})
    if lent and len(evidence.gpus) < 2:
        own = counted(len(evidence.gpus), "GPU") if evidence.gpus else "no GPU"
        return f"The host has {own} of its own, and {len(lent)} for {listed(owners) or 'VMs'}."
    return ""


def now(evidence: Evidence | None) -> Messages:
    if said := evidence and summary(evidence):
        yield "Now", said


def faster(findings: Iterable[Finding]) -> Messages:
    steps = [finding for finding in findings if finding.cause == "faster"]
    for number, step in enumerate(steps, 1):
        yield "" if number > 1 else "Faster", (f"{number}. {sentence(step.evidence)} ", step.advice)


def of_guests(findings: Iterable[Finding]) -> Messages:
    """Say what stands between a host's VMs and peer-to-peer."""
    for finding in (each for each in findings if each.cause == "vm-p2p"):
        yield "VM", (f"{sentence(finding.evidence)} ", finding.advice)
