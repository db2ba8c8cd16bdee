"""Bring one node to a goal: find out whether there is work, wait for its turn, and do it."""

import contextlib
import secrets
from collections.abc import Hashable, Iterator, Sequence

from remediate.diagnosis import beyond_the_ladder, diagnose
from remediate.engine import drain
from remediate.engine.agent_client import NodeError, Unreachable
from remediate.engine.rollout import Skipped, Turn
from remediate.engine.session import CHANGE_SECONDS, NodeSession
from remediate.engine.transaction import Transaction, nothing_helped
from remediate.fixes.base import Change, Fix
from remediate.model.findings import Refused
from remediate.model.verification import Verification
from remediate.planning import plan, reboot_policy, verify_policy
from remediate.planning.invariants import Invariants
from remediate.planning.plan import Goal, Proposals
from remediate.planning.progress import Progress
from remediate.planning.search import Attempt

MEASURING_SETTINGS = ("checks", "verify_command", "python", "user", "allow_no_fallback")


def preview(session: NodeSession, goal: Goal) -> None:
    """Fill in the plan without measuring or writing."""
    snapshot, planned = session.snapshot, {change.fix for change in session.plan}
    declared, ladder = _propose(session, goal.declared), _propose(session, goal.ladder)
    for change in (*declared.changes, *plan.by_evidence(ladder.changes)):
        if change.fix not in planned:
            planned.add(change.fix)
            session.plan.append(plan.describe(change, snapshot, declared=change in declared.changes))
    session.add_finding(
        *declared.refusals, *(refusal.model_copy(update={"severity": "note"}) for refusal in ladder.refusals)
    )


def change_is_likely(session: NodeSession, goal: Goal) -> bool:
    """For pyinfra's list of detected changes, which comes before anything may run on the GPUs."""
    suspects = {
        finding.cause
        for finding in diagnose(session.snapshot, session.settings)
        if finding.severity != "note"
    }
    cures = {rung.cures.cause for rung in _propose(session, goal.ladder).changes if rung.cures}
    return bool(
        session.snapshot.journal.progress or suspects & cures or _propose(session, goal.declared).changes
    )


def verify_at_end(session: NodeSession) -> None:
    if session.outcome in ("unreachable", "skipped") or session.last_snapshot is None:
        return
    session.check_interrupt()
    result = drain.measured(session)
    if result.cause == "busy" and session.outcome == "unchanged":
        session.outcome = "skipped"


def has_work(session: NodeSession, goal: Goal) -> bool:
    session.check_interrupt()
    journal = session.snapshot.journal
    if journal.progress or journal.in_state("applying", "undoing", "provisional"):
        return True
    declared = _declared(session, goal)
    if not declared and (not goal.ladder or drain.measured(session).result != "fail"):
        return False
    if _tried_already(session, goal, declared):
        return False
    if declared:
        return True
    rungs = _rungs(session, goal.ladder, drain.measured(session))
    if not rungs.changes:
        obstacles = [refusal for refusal in rungs.refusals if refusal.severity != "note"]
        session.add_finding(*rungs.refusals)
        if obstacles:
            session.stop("refused", obstacles[0])
    return bool(rungs.changes)


def converge(session: NodeSession, goal: Goal) -> None:
    with taking_turn(session, goal.operation) as turn:
        _resume(session, goal, turn)
        # What needs no reboot is settled first, so that it does not wait for one.
        for needs_boot in (False, True):
            if not session.ended:
                declared = [change for change in _declared(session, goal) if change.needs_boot == needs_boot]
                _transact(session, goal, turn, declared, goal.ladder if needs_boot else ())


@contextlib.contextmanager
def taking_turn(session: NodeSession, operation: str) -> Iterator[Turn]:
    """The node's place in the rollout, drained and leased."""
    with session.rollout.turn(session.name, drain.kind_of(session, operation)) as turn:
        try:
            with drain.out_of_service(session), session.leased():
                yield turn
        except NodeError as error:
            if session.modified:
                turn.verdict = "lost" if isinstance(error, Unreachable) else "failed"
            raise


def _propose(session: NodeSession, fixes: Sequence[Fix]) -> Proposals:
    def ask(action: str, arguments: dict[str, object]) -> object:
        return session.client.request(action, arguments, CHANGE_SECONDS)

    return plan.propose(fixes, session.snapshot, session.settings, session.verification, ask)


def _rungs(session: NodeSession, ladder: Sequence[Fix], before: Verification) -> Proposals:
    pointless = before.result == "pass" or beyond_the_ladder(session.snapshot, session.settings, before)
    rungs = _propose(session, () if pointless else ladder)
    none_applies = not before.only_nccl_fails and all(rung.only_for_nccl for rung in rungs.changes)
    return Proposals(refusals=rungs.refusals) if none_applies else rungs


def _declared(session: NodeSession, goal: Goal) -> tuple[Change, ...]:
    proposals = _propose(session, goal.declared)
    if proposals.refusals:
        session.add_finding(*proposals.refusals)
        raise Refused.over(proposals.refusals[0])
    return proposals.changes


def _tried_already(session: NodeSession, goal: Goal, declared: Sequence[Change]) -> bool:
    """So that running a deploy again does not reboot an incurable node again."""
    note = session.snapshot.journal.noted_in_boot("exhausted", session.snapshot.boot_id)
    if (
        session.settings.retry
        or not note
        or note.get("key") != goal.fingerprint(session.settings, *MEASURING_SETTINGS)
    ):
        return False
    session.tried = [Attempt.model_validate(attempt) for attempt in note["attempts"]]
    session.stop("unchanged", nothing_helped(session.tried, declared))
    return True


def _resume(session: NodeSession, goal: Goal, turn: Turn) -> None:
    stored = session.snapshot.journal.progress
    if not stored:
        for entry in reversed(session.snapshot.journal.in_state("applying", "provisional", "undoing")):
            session.log(f"undoing what an interrupted run left: {entry.summary}")
            session.undo(entry)
        return
    progress = Progress.model_validate(stored)
    session.first_verification = progress.before
    session.tried = list(progress.attempts)
    transaction = Transaction(session, progress)
    if progress.operation == goal.operation and progress.fingerprint != goal.fingerprint(session.settings):
        if not goal.ladder and not _propose(session, goal.declared).changes:
            return  # it belongs to another operation of the same kind in this deploy
        session.log("the settings have changed since this repair began; undoing it first")
        transaction.abandon()
        transaction.run()
        if session.outcome == "rolled-back":
            session.outcome, session.ended, session.incomplete = "unchanged", False, False
        return
    session.log(f"resuming run {progress.run}")
    _finish(transaction, turn, None)


def _transact(
    session: NodeSession, goal: Goal, turn: Turn, declared: Sequence[Change], ladder: Sequence[Fix]
) -> None:
    if not declared and not ladder:
        return
    before, settings = session.measured(), session.settings
    if not declared and before.result != "fail":
        return
    rungs = _rungs(session, ladder, before)
    if not declared and not rungs.changes:
        session.add_finding(*rungs.refusals)
        return
    if any(change.needs_boot for change in (*declared, *rungs.changes)):
        check_reboot_is_possible(session)
    own = {change.fix for change in declared}
    symptoms = _symptoms(session, before, (*declared, *rungs.changes))
    proven = turn.group.proven.get(symptoms)
    baseline = Attempt(
        fixes=(), verdict=before.result, only_nccl_fails=before.only_nccl_fails, detail=before.summary
    )
    progress = Progress(
        run=session.run_id,
        token=secrets.token_hex(3),
        operation=goal.operation,
        fingerprint=goal.fingerprint(settings),
        retry_key=goal.fingerprint(settings, *MEASURING_SETTINGS),
        first_boot=session.snapshot.boot_id,
        declared=tuple(declared),
        rungs=plan.by_evidence([rung for rung in rungs.changes if rung.fix not in own]),
        rule_out_reboot=goal.rule_out_reboot,
        proven=None if proven is None else tuple(proven),
        reference=Invariants.of(session.snapshot, settings.gpu_ids),
        before=before,
        findings=tuple(diagnose(session.snapshot, settings, before)),
        refusals=rungs.refusals,
        attempts=() if declared else (baseline,),
    )
    transaction = Transaction(session, progress)
    transaction.begin()
    _finish(transaction, turn, symptoms)


def check_reboot_is_possible(session: NodeSession) -> None:
    """Before anything is staged, rather than halfway."""
    snapshot = session.recent_snapshot()
    in_use = verify_policy.busy(snapshot, session.settings)
    if in_use:
        raise Skipped(in_use)
    loss = None if session.reboot_left_to_user() else reboot_policy.would_lose(snapshot, session.settings)
    if loss:
        raise Skipped(loss) if loss.cause == "busy" else Refused.over(loss)


def _finish(transaction: Transaction, turn: Turn, symptoms: Hashable) -> None:
    kept = transaction.run()
    if kept is not None:
        turn.verdict = "succeeded" if kept else "failed"
    if kept and symptoms:
        turn.group.proven[symptoms] = frozenset(transaction.progress.candidate.fixes)


def _symptoms(session: NodeSession, result: Verification, changes: Sequence[Change]) -> Hashable:
    snapshot = session.snapshot
    return (
        result.result,
        frozenset(
            (check.name, check.status) for check in result.checks if check.name in result.checks_failed
        ),
        snapshot.iommu_mode(session.settings.gpu_ids),
        snapshot.driver.loaded,
        frozenset(change.fix for change in changes),
    )
