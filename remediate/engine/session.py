"""One node in one run: its agent, our view of it, and the result so far."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from remediate.agent.protocol import VerifyRequest
from remediate.boot.chains import chain_of, cleanup_of_all
from remediate.engine import run_identity, stateless
from remediate.engine.agent_client import AgentClient, NodeError, Transport, Unreachable
from remediate.engine.node_result import NodeResult
from remediate.engine.node_view import NodeView
from remediate.engine.rollout import Rollout
from remediate.fixes import install_torch
from remediate.model import Cause, Finding, Notes, Refused, Settings, Skipped, Snapshot
from remediate.model.advice import AGAIN
from remediate.model.journal import JournalEntry, JournalOverview, NewEntry
from remediate.model.report import Outcome
from remediate.model.steps import Packages, Step
from remediate.planning import verify_policy
from remediate.planning.approval import Approval
from remediate.planning.judge import Case, Purpose, Verdict, judge
from remediate.planning.plan import Goal

OUTCOMES: dict[Cause, Outcome] = {"unreachable": "unreachable", "locked": "skipped", "drain": "skipped"}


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
