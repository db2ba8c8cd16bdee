"""The step that takes a site's own steps, such as a firmware update, inside our drain."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gevent

from remediate.agent.process import ERROR_TAIL
from remediate.agent.secrecy import masked_output
from remediate.diagnosis.unfinished import how_to_finish
from remediate.engine import drain, measuring, plans, reboot
from remediate.engine.agent_client import LONG_SECONDS, SHORT_SECONDS, CommandResult
from remediate.engine.schedulers import RENEW_SECONDS
from remediate.engine.session import NodeSession
from remediate.engine.steps.base import Step
from remediate.model import Finding, Notes, Refused, Skipped
from remediate.model.advice import AGAIN
from remediate.model.journal import MaintenanceNote
from remediate.model.report import PlannedChange
from remediate.planning import readiness
from remediate.planning.canaries import hardware_kind
from remediate.planning.invariants import Invariants
from remediate.planning.plan import digest
from remediate.util.text import listed, natural
from remediate.verdict.transcripts import CANNOT_RUN

SiteStep = str | Callable[[], object]  # a command for root's shell on the node, or a function to call here
FIX = "maintenance"
ADVICE = "Nothing of it is undone. Mend the node or the steps, then run its deploy again."


@dataclass(frozen=True)
class Maintain(Step):
    """Drains a node, takes the steps, reboots it and verifies it, once for each `name`."""

    name: str
    steps: tuple[SiteStep, ...]
    reboots: bool = False
    unless: str | None = None  # a command that succeeds on a node that does not need it

    changes_node = drains = True

    @property
    def operation(self) -> str:
        return f"maintenance {self.name}"

    @property
    def _planned(self) -> PlannedChange:
        actions = tuple(map(_in_words, self.steps))
        condition = f", unless `{self.unless}` succeeds" if self.unless else ""
        return PlannedChange(
            fix=FIX,
            summary=f"the site's maintenance {self.name}{condition}",
            declared=True,
            reboot=self.reboots,
            actions=actions,
            notes=("No rollback undoes this.",),
            values=(digest([self.name, actions, self.reboots, self.unless, *map(_source, self.steps)]),),
        )

    def _is_begun(self, session: NodeSession) -> bool:
        """Whether the last probe found this maintenance unfinished."""
        note = session.view.last and session.view.last.journal.maintenance
        return bool(note and note.name == self.name)

    def account_for_earlier(self, session: NodeSession) -> None:
        if self._is_begun(session):
            session.rollout.commit(session.name, drain.kind_of(session, self.operation))

    def preview(self, session: NodeSession) -> None:
        if self.is_likely(session):
            session.result.add_to_plan(self._planned)
            session.result.foresee_reboots(self.reboots)

    def is_likely(self, session: NodeSession) -> bool:
        return self.name not in session.journal.maintained

    def find_work(self, session: NodeSession) -> bool:
        if not self.is_likely(session) or not self.unless or self._is_begun(session):
            return self.is_likely(session)
        done = session.client.run_command(["sh", "-c", self.unless], SHORT_SECONDS)
        if done.status is None or done.status in CANNOT_RUN:
            evidence = f"`{self.unless}` cannot tell whether the node needs it: {_failure(done, self.unless)}"
            raise Refused("bad-setting", evidence, "Correct `unless` in the deploy.")
        return done.status != 0

    def do(self, session: NodeSession) -> None:
        plans.require(session, [self._planned])
        if lost := self._lost_nodes(session):
            raise Skipped(lost.cause, lost.evidence, lost.advice)
        with drain.taking_turn(session, self.operation) as turn:
            note = session.journal.maintenance
            if not self.is_likely(session):  # another controller was quicker
                return
            if not (note and note.name == self.name and note.has_run):
                note = self._begin(session, note)
                turn.verdict = "failed"  # unless the node passes
                if not all(_take(session, step) for step in self.steps):
                    return
                session.record(Notes(maintenance=note.model_copy(update={"has_run": True})))
            if not reboot.reboot(session):
                turn.verdict = "undecided"
                return
            reboot.wait_for_operator(session)
            turn.verdict = "succeeded" if self._passes(session) else "failed"

    def conclude(self, sessions: Sequence[NodeSession]) -> dict[str, Any]:
        """Say in a dry run what would hold the real one back."""
        for session in sessions:
            is_planned = any(each.fix == FIX for each in session.result.plan)
            if is_planned and session.result.outcome == "unchanged" and (lost := self._lost_nodes(session)):
                session.result.add_findings(lost)
        return {}

    def _lost_nodes(self, session: NodeSession) -> Finding | None:
        """Begin on no further node while these steps may be why another does not answer."""
        if not session.rollout.unread or self._is_begun(session):
            return None
        unread = listed(sorted(session.rollout.unread, key=natural), 5)
        evidence = f"{unread} cannot be read, and may not have survived these steps, so they are not begun"
        advice = "Find out why. If the steps are not to blame, leave that out with --exclude."
        return Finding.warning("rollout-stopped", evidence, advice)

    def _begin(self, session: NodeSession, earlier: MaintenanceNote | None) -> MaintenanceNote:
        """Record the intent. What an earlier maintenance still owes passes on to this one."""
        snapshot = session.snapshot
        now = Invariants.of(snapshot, session.settings.gpu_ids)
        if snapshot.journal.progress or snapshot.journal.unsettled:
            advice = how_to_finish(snapshot.journal.progress, session.settings)
            raise Skipped("repair-unfinished", "a repair is under way, which comes first", advice)
        if earlier and earlier.name != self.name and readiness.is_halfway(snapshot, session.settings):
            advice = (
                "Finish that. To give it up for this one, ",
                AGAIN.setting(acknowledged="maintenance"),
                " once.",
            )
            raise Skipped(
                "maintenance", f"the maintenance {earlier.name} is unfinished, and comes first", advice
            )
        note = MaintenanceNote(
            name=self.name,
            boot_id=snapshot.boot_id,
            needs_reboot=self.reboots or snapshot.maintenance_owes_reboot,
            invariants=earlier.invariants if earlier else now.model_dump(),
            kind=hardware_kind(snapshot, session.settings),
        )
        reboot.check_libraries_are_free(session)
        if note.needs_reboot:
            reboot.check_possible(session)
        session.record(Notes(maintenance=note))
        self.account_for_earlier(session)
        session.result.mark_modified()
        session.result.set_outcome("changed")
        return note

    def _passes(self, session: NodeSession) -> bool:
        session.view.require_repeat_pass()
        result = measuring.current(session)
        measuring.record_failures(session)
        if not session.verdict().is_fit:
            evidence = f"the node cannot take jobs after the maintenance {self.name} ({result.summary})"
            session.stop(session.result.outcome, Finding.warning("maintenance", evidence, ADVICE))
            return False
        done = (*session.journal.maintained, self.name)
        session.record(Notes(maintenance=None, maintained=done))
        session.result.set_outcome("changed")
        return True


def _in_words(step: SiteStep) -> str:
    return f"run {step}" if isinstance(step, str) else f"call {getattr(step, '__name__', 'a function')}"


def _source(step: SiteStep) -> str:
    """Return a command, or a function's own code as far as Python has it."""
    with contextlib.suppress(OSError, TypeError):
        return step if isinstance(step, str) else inspect.getsource(step)
    return ""


def _take(session: NodeSession, step: SiteStep) -> bool:
    session.check_interrupt()
    session.log(_in_words(step))
    try:
        if isinstance(step, str):
            failure = _failure(session.client.run_command(["sh", "-c", step], LONG_SECONDS, alone=True), step)
        else:
            failure = _call(session, step)
    finally:
        session.view.invalidate()
    if failure:
        evidence = f"the step to {_in_words(step)} failed: {failure}"
        session.stop("changed", Finding.fault("maintenance", evidence, ADVICE))
    return not failure


def _failure(done: CommandResult, command: str) -> str | None:
    said = masked_output((done.stderr or done.stdout)[-ERROR_TAIL:], command).strip()[-300:]
    ending = "it timed out" if done.status is None else f"exit status {done.status}"
    return None if done.status == 0 else f"{said} ({ending})".strip()


def _call(session: NodeSession, function: Callable[[], object]) -> str | None:
    """Call a site's function, and keep our lease meanwhile."""

    def keep_lease() -> None:
        while True:
            gevent.sleep(RENEW_SECONDS)
            session.client.renew()

    keeper = gevent.spawn(keep_lease)
    try:
        function()
    except Exception as error:
        # The errors of pyinfra's operations say nothing themselves.
        is_logged = type(error).__module__.startswith("pyinfra")
        return "see pyinfra's error above" if is_logged else f"{type(error).__name__}: {error}"[:300]
    finally:
        keeper.kill()
    return None
