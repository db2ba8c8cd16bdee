"""Bring one node to a goal: find out whether there is work, wait for its turn, and do it."""

import contextlib
import secrets
from collections.abc import Hashable, Iterator, Sequence

from remediate.diagnosis import beyond_the_ladder, diagnose
from remediate.engine import drain
from remediate.engine.agent_client import NodeError, Unreachable
from remediate.engine.rollout import Skipped, Turn
from remediate.engine.session import CHANGE_SECONDS, Visit
from remediate.engine.transaction import Transaction, nothing_helped
from remediate.fixes.base import Change, Fix
from remediate.model.findings import Refused
from remediate.model.verification import Verification
from remediate.planning import plan, reboot_policy, verify_policy
from remediate.planning.invariants import Reference
from remediate.planning.plan import Goal, Proposals
from remediate.planning.progress import Progress
from remediate.planning.search import Attempt

MEASURING_SETTINGS = ("checks", "verify_command", "python", "user", "allow_no_fallback")


def preview(visit: Visit, goal: Goal) -> None:
    """Fill in the plan without measuring or writing."""
    snapshot, planned = visit.snapshot, {change.fix for change in visit.plan}
    declared, ladder = _propose(visit, goal.declared), _propose(visit, goal.ladder)
    for change in (*declared.changes, *plan.by_evidence(ladder.changes)):
        if change.fix not in planned:
            planned.add(change.fix)
            visit.plan.append(plan.describe(change, snapshot, declared=change in declared.changes))
    visit.note(
        *declared.refusals, *(refusal.model_copy(update={"severity": "note"}) for refusal in ladder.refusals)
    )


def change_is_likely(visit: Visit, goal: Goal) -> bool:
    """For pyinfra's list of detected changes, which comes before anything may run on the GPUs."""
    suspects = {
        finding.cause for finding in diagnose(visit.snapshot, visit.settings) if finding.severity != "note"
    }
    cures = {rung.cures.cause for rung in _propose(visit, goal.ladder).changes if rung.cures}
    return bool(visit.snapshot.journal.progress or suspects & cures or _propose(visit, goal.declared).changes)


def verify_at_end(visit: Visit) -> None:
    if visit.outcome in ("unreachable", "skipped") or visit.last_snapshot is None:
        return
    visit.check_interrupt()
    result = drain.measured(visit)
    if result.cause == "busy" and visit.outcome == "unchanged":
        visit.outcome = "skipped"


def has_work(visit: Visit, goal: Goal) -> bool:
    visit.check_interrupt()
    journal = visit.snapshot.journal
    if journal.progress or journal.in_state("applying", "undoing", "provisional"):
        return True
    declared = _declared(visit, goal)
    if not declared and (not goal.ladder or drain.measured(visit).result != "fail"):
        return False
    if _tried_already(visit, goal, declared):
        return False
    if declared:
        return True
    rungs = _rungs(visit, goal.ladder, drain.measured(visit))
    if not rungs.changes:
        obstacles = [refusal for refusal in rungs.refusals if refusal.severity != "note"]
        visit.note(*rungs.refusals)
        if obstacles:
            visit.stop("refused", obstacles[0])
    return bool(rungs.changes)


def converge(visit: Visit, goal: Goal) -> None:
    with taking_turn(visit, goal.operation) as turn:
        _resume(visit, goal, turn)
        # What needs no reboot is settled first, so that it does not wait for one.
        for needs_boot in (False, True):
            if not visit.ended:
                declared = [change for change in _declared(visit, goal) if change.needs_boot == needs_boot]
                _transact(visit, goal, turn, declared, goal.ladder if needs_boot else ())


@contextlib.contextmanager
def taking_turn(visit: Visit, operation: str) -> Iterator[Turn]:
    """The node's place in the rollout, drained and leased."""
    with visit.rollout.turn(visit.name, drain.kind_of(visit, operation)) as turn:
        try:
            with drain.out_of_service(visit), visit.leased():
                yield turn
        except NodeError as error:
            if visit.touched:
                turn.verdict = "lost" if isinstance(error, Unreachable) else "failed"
            raise


def _propose(visit: Visit, fixes: Sequence[Fix]) -> Proposals:
    def ask(action: str, arguments: dict[str, object]) -> object:
        return visit.node.request(action, arguments, CHANGE_SECONDS)

    return plan.propose(fixes, visit.snapshot, visit.settings, visit.verification, ask)


def _rungs(visit: Visit, ladder: Sequence[Fix], before: Verification) -> Proposals:
    pointless = before.result == "pass" or beyond_the_ladder(visit.snapshot, visit.settings, before)
    rungs = _propose(visit, () if pointless else ladder)
    none_applies = not before.only_nccl_fails and all(rung.only_for_nccl for rung in rungs.changes)
    return Proposals(refusals=rungs.refusals) if none_applies else rungs


def _declared(visit: Visit, goal: Goal) -> tuple[Change, ...]:
    proposals = _propose(visit, goal.declared)
    if proposals.refusals:
        visit.note(*proposals.refusals)
        raise Refused.over(proposals.refusals[0])
    return proposals.changes


def _tried_already(visit: Visit, goal: Goal, declared: Sequence[Change]) -> bool:
    """So that running a deploy again does not reboot an incurable node again."""
    note = visit.snapshot.journal.noted_in_boot("exhausted", visit.snapshot.boot_id)
    if (
        visit.settings.retry
        or not note
        or note.get("key") != goal.fingerprint(visit.settings, *MEASURING_SETTINGS)
    ):
        return False
    visit.tried = [Attempt.model_validate(attempt) for attempt in note["attempts"]]
    visit.stop("unchanged", nothing_helped(visit.tried, declared))
    return True


def _resume(visit: Visit, goal: Goal, turn: Turn) -> None:
    stored = visit.snapshot.journal.progress
    if not stored:
        for entry in reversed(visit.snapshot.journal.in_state("applying", "provisional", "undoing")):
            visit.say(f"undoing what an interrupted run left: {entry.summary}")
            visit.undo(entry)
        return
    progress = Progress.model_validate(stored)
    visit.first_verification = progress.before
    visit.tried = list(progress.attempts)
    transaction = Transaction(visit, progress)
    if progress.operation == goal.operation and progress.fingerprint != goal.fingerprint(visit.settings):
        if not goal.ladder and not _propose(visit, goal.declared).changes:
            return  # it belongs to another operation of the same kind in this deploy
        visit.say("the settings have changed since this repair began; undoing it first")
        transaction.abandon()
        transaction.run()
        if visit.outcome == "rolled-back":
            visit.outcome, visit.ended, visit.fell_short = "unchanged", False, False
        return
    visit.say(f"resuming run {progress.run}")
    _finish(transaction, turn, None)


def _transact(
    visit: Visit, goal: Goal, turn: Turn, declared: Sequence[Change], ladder: Sequence[Fix]
) -> None:
    if not declared and not ladder:
        return
    before, settings = visit.measured(), visit.settings
    if not declared and before.result != "fail":
        return
    rungs = _rungs(visit, ladder, before)
    if not declared and not rungs.changes:
        visit.note(*rungs.refusals)
        return
    if any(change.needs_boot for change in (*declared, *rungs.changes)):
        check_reboot_is_possible(visit)
    own = {change.fix for change in declared}
    symptoms = _symptoms(visit, before, (*declared, *rungs.changes))
    proven = turn.group.proven.get(symptoms)
    baseline = Attempt(
        fixes=(), verdict=before.result, only_nccl_fails=before.only_nccl_fails, detail=before.summary
    )
    progress = Progress(
        run=visit.run_id,
        token=secrets.token_hex(3),
        operation=goal.operation,
        fingerprint=goal.fingerprint(settings),
        retry_key=goal.fingerprint(settings, *MEASURING_SETTINGS),
        first_boot=visit.snapshot.boot_id,
        declared=tuple(declared),
        rungs=plan.by_evidence([rung for rung in rungs.changes if rung.fix not in own]),
        rule_out_reboot=goal.rule_out_reboot,
        proven=None if proven is None else tuple(proven),
        reference=Reference.of(visit.snapshot, settings.gpu_ids),
        before=before,
        findings=tuple(diagnose(visit.snapshot, settings, before)),
        refusals=rungs.refusals,
        attempts=() if declared else (baseline,),
    )
    transaction = Transaction(visit, progress)
    transaction.begin()
    _finish(transaction, turn, symptoms)


def check_reboot_is_possible(visit: Visit) -> None:
    """Before anything is staged, rather than halfway."""
    snapshot = visit.recent_snapshot()
    in_use = verify_policy.busy(snapshot, visit.settings)
    if in_use:
        raise Skipped(in_use)
    loss = None if visit.reboot_left_to_user() else reboot_policy.would_lose(snapshot, visit.settings)
    if loss:
        raise Skipped(loss) if loss.cause == "busy" else Refused.over(loss)


def _finish(transaction: Transaction, turn: Turn, symptoms: Hashable) -> None:
    kept = transaction.run()
    if kept is not None:
        turn.verdict = "succeeded" if kept else "failed"
    if kept and symptoms:
        turn.group.proven[symptoms] = frozenset(transaction.progress.candidate.fixes)


def _symptoms(visit: Visit, result: Verification, changes: Sequence[Change]) -> Hashable:
    snapshot = visit.snapshot
    return (
        result.result,
        frozenset(
            (check.name, check.status) for check in result.checks if check.name in result.checks_failed
        ),
        snapshot.iommu_mode(visit.settings.gpu_ids),
        snapshot.driver.loaded,
        frozenset(change.fix for change in changes),
    )
