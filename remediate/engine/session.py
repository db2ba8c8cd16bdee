"""One node in one run: its agent, our view of it, and the result so far."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from remediate.agent.protocol import VerifyRequest
from remediate.boot.chains import chain_of, cleanup_of_all
from remediate.diagnosis import scope
from remediate.engine import run_identity, stateless
from remediate.engine.agent_client import AgentClient, NodeError, Transport, Unreachable
from remediate.engine.rollout import Rollout
from remediate.fixes import install_torch
from remediate.model import Cause, Finding, Notes, Refused, Settings, Skipped, Snapshot, Verification
from remediate.model.advice import AGAIN
from remediate.model.cluster import Cluster
from remediate.model.journal import Attempt, JournalEntry, JournalOverview, NewEntry
from remediate.model.live import NodeSample
from remediate.model.report import Outcome, PlannedChange
from remediate.model.steps import Packages, Step
from remediate.model.verification import WayRound
from remediate.planning import verify_policy
from remediate.planning.approval import Approval
from remediate.planning.judge import Case, Purpose, Verdict, judge
from remediate.planning.plan import Goal

RECENT_SECONDS = 10
OUTCOMES: dict[Cause, Outcome] = {"unreachable": "unreachable", "locked": "skipped", "drain": "skipped"}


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


class NodeView:
    """The last snapshot and verification of a node, and how far a measurement of it can be trusted."""

    def __init__(self, read_node: Callable[[], Snapshot]) -> None:
        self.last: Snapshot | None = None  # it may be stale
        self.verification: Verification | None = None  # only while it is current
        self.drivers_on_offer: tuple[str, ...] | None = None  # asked for once, and only where needed
        self.needs_repeat_pass = False
        self.confirmed: Verification | None = None  # the verification, if it has been repeated
        self.wedged_boots: set[str | None] = set()
        self.awaited: set[tuple[str, str | None]] = set()  # what we have waited for, and in which boot
        self._read_node = read_node
        self._probed_at: float | None = None

    def probe(self) -> Snapshot:
        previous, self.last = self.last, self._with_offers(self._read_node())
        self._probed_at = time.monotonic()
        if previous and scope.of_node(previous) != scope.of_node(self.last):
            self.verification = None
        return self.last

    def snapshot(self) -> Snapshot:
        """Return the last snapshot, or probe if the node may have changed since."""
        return self.last if self.last and self._probed_at else self.probe()

    def recent_snapshot(self) -> Snapshot:
        """Return a snapshot that would show a job which has just started."""
        is_recent = self._probed_at and time.monotonic() - self._probed_at < RECENT_SECONDS
        return self.snapshot() if is_recent else self.probe()

    def invalidate(self, keep_verification: bool = False) -> None:
        self._probed_at = None
        if not keep_verification:
            self.verification = None

    def update_journal(self, journal: JournalOverview) -> None:
        if self.last:
            self.last = self.last.model_copy(update={"journal": journal})

    def update_offers(self, releases: tuple[str, ...]) -> None:
        self.drivers_on_offer = releases
        self.last = self._with_offers(self.snapshot())

    def _with_offers(self, snapshot: Snapshot) -> Snapshot:
        if self.drivers_on_offer is None:
            return snapshot
        packages = snapshot.packages.model_copy(update={"on_offer": self.drivers_on_offer})
        return snapshot.model_copy(update={"packages": packages})

    def update_verification(self, verification: Verification | None, confirmed: bool = False) -> None:
        self.verification = verification
        self.confirmed = verification if confirmed else self.confirmed

    def require_repeat_pass(self) -> None:
        """Accept a pass from now on only if it repeats."""
        self.needs_repeat_pass = True


class Node(NamedTuple):
    """A node as a front end hands it to a run."""

    name: str
    transport: Transport
    settings: Settings
    log: Callable[[str], None] = lambda message: None  # for each step that is taken
    warn: Callable[[str], None] = lambda message: None
    simulated: bool = False
    attended: bool = False  # its user sits at it


class NodeSession:
    """One node in one run. Every change to the node, and every note in its journal, goes through here."""

    def __init__(self, node: Node, run_id: str, rollout: Rollout) -> None:
        self.node, self.run_id, self.rollout = node, run_id, rollout
        self.settings = node.settings  # and a deploy's defaults, once it has given them
        self.client = AgentClient(node.transport, run_identity.lease_owner(run_id))
        self.view = NodeView(self._probe)
        self.result = NodeResult()
        self.role: str | None = None
        self.goals: tuple[Goal, ...] = ()  # of all steps in this run
        self.labels: set[str] = set()  # of the site's maintenance, likewise
        self.job: VerifyRequest = {}  # how the user's own job would run, where the checks are to run so
        self.approval: Approval | None = None  # this node's part of p2p_plan
        self.matches_approval = False

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def snapshot(self) -> Snapshot:
        """The node as it is now. It is probed anew if it may have changed."""
        return self.view.snapshot()

    @property
    def journal(self) -> JournalOverview:
        return self.snapshot.journal

    def _probe(self) -> Snapshot:
        return stateless.with_kept(self.name, self.client.probe(self.settings.nvml_timeout), self.settings)

    def log(self, message: str) -> None:
        self.node.log(message)

    def verdict(self, purpose: Purpose = "verify", dry: bool = False) -> Verdict:
        """Ask the judge about the node as we know it now."""
        case = Case(
            snapshot=self.view.last,
            settings=self.settings,
            verification=self.view.verification,
            with_others=self.result.with_others,
            noted=self.result.findings,
            outcome=self.result.outcome,
            incomplete=self.result.incomplete,
            purpose=purpose,
            dry=dry,
            attended=self.node.attended,
            own_settings=self.has_own_settings,
        )
        return judge(case)

    @property
    def has_own_settings(self) -> bool:
        """Whether it was measured as its user's job, with settings that could cause a failure or hide one."""
        snapshot, result = self.view.last, self.view.verification
        return bool(snapshot and result and verify_policy.has_own_settings(self.job, snapshot, result))

    def run_checks_as(self, job: VerifyRequest) -> None:
        self.job = job

    def configure(self, settings: Settings) -> None:
        self.settings = settings

    def approve(self, approval: Approval | None) -> None:
        self.approval = approval

    def confirm_approval(self) -> None:
        """Note that the node is as its plan found it. From now on each change is held to that."""
        self.matches_approval = True

    @property
    def plan_id(self) -> str | None:
        return self.approval.run if self.approval else None

    def never_reboot(self, role: str) -> None:
        """Keep the node up because of what it is to this run, such as "a jump host"."""
        self.role = role

    def add_goal(self, goal: Goal) -> None:
        self.goals += (goal,)

    def stop(self, outcome: Outcome, *findings: Finding) -> None:
        if self.view.last is None and not self.result.incomplete:
            self.rollout.unread.append(self.name)
        self.result.stop(outcome, findings)
        for finding in findings:
            self.log(f"{outcome}: {finding.evidence}")

    def check_interrupt(self) -> None:
        if self.rollout.interrupted:
            raise Skipped("interrupted", "the run was interrupted", AGAIN, " to resume.")

    def check_not_leased_by_another(self) -> None:
        held, ours = self.view.recent_snapshot().lease, run_identity.lease_owner(self.run_id)
        if held and held.owner != ours and not run_identity.has_died(held.owner):
            raise NodeError("locked", f"another controller is changing this node ({held.owner})")

    @contextlib.contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Turn whatever goes wrong into this node's result, so that the other nodes go on."""
        try:
            yield
        except Skipped as skipped:
            under_way = self.view.last and self.view.last.journal.progress and self.result.modified
            interrupted = skipped.finding.cause == "interrupted"
            self.stop("reboot-pending" if under_way and interrupted else "skipped", skipped.finding)
        except Refused as refusal:
            self.stop("refused", refusal.finding)
        except NodeError as error:
            if isinstance(error, Unreachable) or self.result.modified:
                self.view.update_verification(None)
            self.stop(OUTCOMES.get(error.cause, "refused"), error.finding)
        except Exception as error:
            self.view.update_verification(None)
            evidence = f"{type(error).__name__}: {error}"[:600]
            self.stop("refused", Finding.fault("internal-error", evidence, "Report this as a bug."))

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        if self.client.holds_lease:
            yield
            return
        held = self.view.recent_snapshot().lease
        self.client.lease(held.owner if held and run_identity.has_died(held.owner) else None)
        try:
            self.catch_up()
            yield
        finally:
            with contextlib.suppress(NodeError):  # it lapses by itself
                self.client.release()

    def catch_up(self) -> None:
        """Begin under a new lease. Another controller may have been here, or a boot have lost our notes."""
        snapshot = self.view.probe()
        if snapshot.root_in_ram and snapshot.journal != JournalOverview():
            self.record(stateless.lasting(snapshot.journal))

    def apply(self, entry: NewEntry, steps: Sequence[Step], inert: bool = False) -> None:
        entry = entry.model_copy(update={"by": run_identity.operator(), "plan": self.plan_id})
        waits = entry.trial or (entry.needs_boot and not any(isinstance(step, Packages) for step in steps))
        with self._modifying(acts_now=not (waits or inert)):
            self.view.update_journal(self.client.apply(entry, steps, install_torch.secrets(self.settings)))

    def undo(self, entry: JournalEntry) -> None:
        is_scaffolding = self.journal.is_scaffolding(entry)
        cleanup_steps = chain_of(self.snapshot).cleanup_steps(entry) if entry.arguments else ()
        with self._modifying(acts_now=not entry.trial and not entry.arguments and not is_scaffolding):
            self.view.update_journal(self.client.undo(entry.id, cleanup_steps))

    def undo_together(self, entries: Sequence[JournalEntry]) -> None:
        """Undo the newest changes of files at once, in a time that grows only with their number."""
        cleanup_steps = cleanup_of_all(self.snapshot, entries)
        with self._modifying(acts_now=not all(entry.arguments for entry in entries)):
            self.view.update_journal(self.client.undo_together([each.id for each in entries], cleanup_steps))

    def take_over(self) -> None:
        """Remove what another run left to go on after a reboot, as this run's settings now decide."""
        for entry in self.journal.scaffolding_of_others(self.run_id):
            self.undo(entry)

    def record(self, notes: Notes, keep: Sequence[str] = ()) -> None:
        """Store the notes that are set, and mark the changes in `keep` as kept."""
        journal = self.client.record(notes, keep)
        self.view.update_journal(journal)
        last = self.view.last
        if last and (path := stateless.file_of(self.name, stateless.NOTES, last, self.settings)):
            stateless.write(path, stateless.lasting(journal).model_dump_json(exclude_unset=True))

    @contextlib.contextmanager
    def _modifying(self, acts_now: bool) -> Iterator[None]:
        self.result.mark_modified()
        try:
            yield
        finally:
            self.view.invalidate(keep_verification=not acts_now)
