"""`remediate plan`: what `deploy/fix_p2p.py --dry` would say, from a file instead of a node."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field

from remediate.cli import output
from remediate.cli.data import settings_from
from remediate.diagnosis import diagnose
from remediate.fixes import declared
from remediate.fixes.acs import AcsDirect
from remediate.fixes.base import Change, Fix, FixContext
from remediate.fixes.driver_p2p import DriverP2POff
from remediate.fixes.iommu import IommuPassthrough
from remediate.fixes.nccl import BestNcclProfile
from remediate.model.findings import SEVERITIES, Finding, Refused
from remediate.model.settings import Settings
from remediate.model.snapshot import Snapshot
from remediate.offline import files, lspci
from remediate.planning import plan

# As in deploy/fix_p2p.py.
LADDER = (IommuPassthrough(), AcsDirect("switch"), AcsDirect("root"), BestNcclProfile(), DriverP2POff())
SEE_MORE = "On the node, `sudo remediate snapshot` shows the rest, and `remediate verify` measures it."


def run(arguments: Namespace) -> int:
    settings = settings_from(arguments.data)
    text, name = files.read_text(arguments.file), files.name_of(arguments.file)
    from_lspci = not files.is_json(text)
    snapshot = lspci.parse(text, name) if from_lspci else files.parse_snapshot(text, name)
    findings, changes = OfflinePlan(snapshot, settings, from_lspci).work_out()
    selected = snapshot.gpus(settings.gpu_ids)
    gpus, devices = [gpu.address for gpu in selected], snapshot.branches_of(selected or snapshot.devices)
    if arguments.json:
        result = {
            "findings": output.dumped(findings),
            "plan": output.dumped(changes),
            "source": "lspci" if from_lspci else "snapshot",
            "board": snapshot.board.title,
            "cpu_vendor": snapshot.cpu.vendor,
            "iommu": "unknown" if from_lspci else snapshot.iommu_mode(settings.gpu_ids),
            "gpus": gpus,
            "devices": output.dumped(devices),
            "unknown": snapshot.unknown,
        }
        output.print_json(result)
    else:
        from remediate.report import terminal

        console = output.console()
        terminal.show_findings(findings, console)
        console.print()
        terminal.show_tree(devices, gpus, console)
        console.print()
        terminal.show_plan(changes, console)
    return 0


def _in_case(refusal: Finding) -> Finding:
    """Nothing was measured, so a rung that cannot be tried may never be needed."""
    return refusal.model_copy(
        update={"severity": "note", "next_step": f"If verification fails: {refusal.next_step}"}
    )


@dataclass
class OfflinePlan:
    """Unlike a deploy, it shows a change that the boot chain would refuse: one can make it by hand."""

    snapshot: Snapshot
    settings: Settings
    from_lspci: bool
    findings: list[Finding] = field(default_factory=list)

    def work_out(self) -> tuple[list[Finding], list[plan.PlannedChange]]:
        self.findings = [self._with_next_step(found) for found in diagnose(self.snapshot, self.settings)]
        self._note_too_few_gpus()
        wanted = self._changes(declared.all_of(self.settings), are_declared=True)
        changes: dict[str, Change] = {}
        for change in (*wanted, *plan.by_evidence(self._changes(LADDER, are_declared=False))):
            changes.setdefault(change.fix, change)
        planned = [self._described(change, change in wanted) for change in changes.values()]
        return sorted(dict.fromkeys(self.findings), key=lambda f: SEVERITIES.index(f.severity)), planned

    def _with_next_step(self, finding: Finding) -> Finding:
        unseen = self.from_lspci and finding.cause == "not-read"
        return finding.model_copy(update={"next_step": SEE_MORE}) if unseen else finding

    def _note_too_few_gpus(self) -> None:
        count = len(self.snapshot.host_gpus(self.settings.gpu_ids))
        if count < 2:
            self.findings.append(
                Finding(
                    cause="too-few-gpus",
                    evidence=f"peer-to-peer needs two GPUs, and the file shows {count} that the host can use",
                    next_step="Check that the file is whole; p2p_gpu_ids can select other devices.",
                    severity="note",
                )
            )

    def _changes(self, fixes: Sequence[Fix], are_declared: bool) -> list[Change]:
        changes = []
        for fix in fixes:
            try:
                if fix.query(self.snapshot, self.settings):
                    raise Refused(
                        "needs-the-node",
                        "a declared change to its packages cannot be planned without asking the node",
                        "Run the deploy with --dry.",
                        "note",
                    )
                change = fix.propose(FixContext(self.snapshot, self.settings))
                changes += [change] if change else []
                if change and change.arguments and not self.from_lspci:
                    plan.usable_chain(self.snapshot, self.settings).keep(change.arguments)
            except Refused as refusal:
                self.findings.append(refusal.finding if are_declared else _in_case(refusal.finding))
        return changes

    def _described(self, change: Change, is_declared: bool) -> plan.PlannedChange:
        described = plan.describe(change, self.snapshot, is_declared)
        # That no boot chain was recognised says nothing of a node known only from lspci.
        return described.model_copy(update={"notes": change.notes}) if self.from_lspci else described
