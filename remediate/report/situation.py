"""How a machine and its run stand: all that the commands may tell their user. Pure."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from remediate.diagnosis.evidence import Evidence
from remediate.model import Cause, Finding, Settings, Snapshot
from remediate.model.advice import Parts
from remediate.model.report import NodeReport, PlannedChange
from remediate.model.servers import Server
from remediate.model.verification import WayRound
from remediate.planning import history, verify_policy
from remediate.planning.history import Pending
from remediate.planning.judge import ABOUT_US, OF_THE_RUN
from remediate.planning.progress import Progress
from remediate.report import status
from remediate.report.plain_words import sentence

Message = tuple[str, Parts]  # a label, and what is said under it
Messages = Iterator[Message]


@dataclass(frozen=True)
class Situation:
    """How the machine and its run stand: all that the commands may tell their user."""

    node: NodeReport
    obstacle: Finding | None
    snapshot: Snapshot | None
    settings: Settings
    plan: Sequence[PlannedChange]
    incomplete: bool
    declined: bool
    way_round: WayRound
    most_reboots: int
    awaits_reboot: bool
    risk_of_reboot: Finding | None
    servers: Sequence[Server] = ()
    first_gpu: str = "0"  # of those that the user's jobs may use

    @property
    def evidence(self) -> Evidence | None:
        return Evidence(self.snapshot, self.settings, self.node.verification) if self.snapshot else None

    @property
    def progress(self) -> Progress | None:
        return Progress.within(self.snapshot.journal) if self.snapshot else None

    @property
    def pending(self) -> Pending | None:
        return history.pending(self.snapshot) if self.snapshot else None

    @property
    def programs(self) -> list[str]:
        """What the GPUs are used with, likeliest first."""
        snapshot, result = self.snapshot, self.node.verification
        return verify_policy.programs(snapshot, self.settings, result) if snapshot else []

    @property
    def repair_is_under_way(self) -> bool:
        """False for one that has given up, of which only the journal's note is left."""
        return bool(self.progress and self.pending and self.pending.is_repair)

    @property
    def will_reboot(self) -> bool:
        return self.awaits_reboot and self.settings.reboot and not self.risk_of_reboot

    @property
    def suspects(self) -> list[Finding]:
        serious = (each for each in status.open_findings(self.node) if each.severity != "note")
        return [each for each in serious if each.cause not in (*OF_THE_RUN, *ABOUT_US, "root-in-ram")]

    def found(self, cause: Cause) -> list[Finding]:
        return [each for each in self.node.findings if each.cause == cause]


def stated(label: str, findings: Iterable[Finding]) -> Messages:
    return ((label, sentence(finding.evidence)) for finding in findings)
