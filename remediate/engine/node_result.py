"""What a run has done to one node, and has to report of it."""

from collections.abc import Iterable, Sequence

from remediate.model import Cause, Finding, Verification
from remediate.model.cluster import Cluster
from remediate.model.journal import Attempt, JournalEntry
from remediate.model.live import NodeSample
from remediate.model.report import Outcome, PlannedChange
from remediate.model.verification import WayRound


class NodeResult:
    """What a run has done to one node, and met there, so far."""

    def __init__(self) -> None:
        self.outcome: Outcome = "unchanged"
        self.incomplete = False  # something that was asked for did not happen, so later operations stay away
        self.declined = False  # by the user, to whom we then say that nothing was changed
        self.modified = False  # we have written to the node, or rebooted it
        self.drained = False  # by us
        self.reboots = 0
        self.findings: tuple[Finding, ...] = ()
        self.tried: tuple[Attempt, ...] = ()
        self.plan: tuple[PlannedChange, ...] = ()
        self.most_reboots = 0  # that the plan may take
        self.changes: tuple[JournalEntry, ...] = ()  # kept or undone by this run
        self.first_verification: Verification | None = None
        self.with_others: Verification | None = None  # of collectives with other nodes
        self.cluster: Cluster | None = None  # of all the nodes that were paired
        self.way_round = WayRound()
        self.sample = NodeSample()  # of its running jobs

    def stop(self, outcome: Outcome, findings: Iterable[Finding]) -> None:
        """End short of the goal. A refusal does not hide what was changed before it."""
        if self.outcome == "unchanged" or outcome not in ("refused", "skipped"):
            self.outcome = outcome
        self.incomplete = True
        self.add_findings(*findings)

    def decline(self) -> None:
        self.declined = True
        self.stop("skipped", ())

    def set_outcome(self, outcome: Outcome) -> None:
        """Set the outcome without stopping. A later repair does not hide a workaround."""
        if (self.outcome, outcome) != ("workaround", "repaired"):
            self.outcome = outcome

    def add_findings(self, *findings: Finding) -> None:
        self.findings += tuple(finding for finding in findings if finding not in self.findings)

    def remove_findings(self, cause: Cause) -> None:
        self.findings = tuple(finding for finding in self.findings if finding.cause != cause)

    def add_to_plan(self, *changes: PlannedChange) -> None:
        self.plan += changes

    def foresee_reboots(self, count: int) -> None:
        self.most_reboots += count

    def add_changes(self, *entries: JournalEntry) -> None:
        known = {(entry.id, entry.state) for entry in self.changes}
        self.changes += tuple(entry for entry in entries if (entry.id, entry.state) not in known)

    def set_tried(self, attempts: Sequence[Attempt]) -> None:
        self.tried = tuple(attempts)

    def set_first_verification(self, verification: Verification) -> None:
        self.first_verification = verification

    def set_with_others(self, verification: Verification) -> None:
        self.with_others = verification

    def set_cluster(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def set_way_round(self, way_round: WayRound) -> None:
        self.way_round = way_round

    def set_sample(self, sample: NodeSample) -> None:
        self.sample = sample

    @property
    def passes_with_others(self) -> bool:
        return self.with_others is not None and self.with_others.result == "pass"

    @property
    def fails_with_others(self) -> bool:
        return self.with_others is not None and self.with_others.result == "fail"

    def set_drained(self, drained: bool) -> None:
        self.drained = drained

    def mark_modified(self) -> None:
        self.modified = True

    def count_reboot(self) -> None:
        self.reboots += 1
