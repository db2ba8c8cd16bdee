"""Undo what a node's journal records, then boot and verify what is left."""

from collections.abc import Iterable

from remediate.engine import drain
from remediate.engine.agent_client import NodeError
from remediate.engine.converge import check_reboot_is_possible, taking_turn
from remediate.engine.session import NodeSession
from remediate.model.findings import Finding, Refused
from remediate.model.snapshot import JournalEntry, JournalOverview, Snapshot
from remediate.planning.plan import PlannedChange

ORIGINAL, LAST = "original", "last"
LIVE = ("applying", "provisional", "kept", "undoing")


def runs_in(journal: JournalOverview) -> set[str]:
    """The runs that changed the node. One that was rolled back still counts, so `last` stays put."""
    runs = {entry.run for entry in journal.changes if entry.state != "undone" or entry.was_kept}
    return runs | ({journal.progress["run"]} if journal.progress else set())


def resolve(target: str, fleet: Iterable[JournalOverview]) -> str | None:
    """The one id that `target` means across the fleet. None if nothing was ever changed."""
    journals = list(fleet)
    runs = set().union(*map(runs_in, journals))
    if target == LAST:
        return max(runs, default=None)
    if target != ORIGINAL and target not in runs | {
        entry.id for journal in journals for entry in journal.changes
    }:
        raise Refused(
            "bad-setting",
            f"p2p_rollback_to={target!r} is not `last`, `original`, or an id in any node's journal",
            "List the ids with `deploy/rollback.py --dry`.",
        )
    return target


def selected(snapshot: Snapshot, target: str | None) -> list[JournalEntry]:
    """Newest first. A repair under way goes too, since it was derived from what is being undone."""
    live = snapshot.journal.in_state(*LIVE)
    if not any(target in (ORIGINAL, entry.id, entry.run) for entry in live) and not _stops_repair(
        snapshot, target
    ):
        return []
    return [e for e in reversed(live) if target in (ORIGINAL, e.id, e.run) or e.state != "kept"]


def _stops_repair(snapshot: Snapshot, target: str | None) -> bool:
    progress = snapshot.journal.progress
    return progress is not None and target in (ORIGINAL, progress["run"])


def preview(session: NodeSession, target: str | None) -> None:
    for entry in selected(session.snapshot, target):
        session.plan.append(
            PlannedChange(
                fix=entry.fix,
                summary=f"undo {entry.id}: {entry.summary}",
                declared=True,
                cost="none",
                reboot=_is_booted(entry, session.snapshot),
                actions=tuple(f"restore {path}" for path in entry.paths),
                notes=(),
                files={},
            )
        )


def has_work(session: NodeSession, target: str | None) -> bool:
    snapshot = session.snapshot
    if snapshot.journal.damage:
        raise NodeError("journal-damaged", snapshot.journal.damage)
    awaits_reboot = snapshot.journal.noted_in_boot("rollback", snapshot.boot_id)
    return bool(selected(snapshot, target) or _stops_repair(snapshot, target) or awaits_reboot)


def roll_back(session: NodeSession, target: str | None) -> None:
    with taking_turn(session, "rollback") as turn:
        snapshot = session.snapshot
        entries, progress = selected(snapshot, target), snapshot.journal.progress
        in_abandoned_trial = bool(progress) and (snapshot.trial_id or "").startswith(
            (progress or {}).get("token", "")
        )
        needs_boot = in_abandoned_trial or any(_is_booted(entry, snapshot) for entry in entries)
        if needs_boot:
            check_reboot_is_possible(session)
        # The note comes first, so that an interrupted rollback still knows that it owes a reboot.
        owed = {"boot_id": snapshot.boot_id} if needs_boot else snapshot.journal.rollback
        if entries or progress:
            session.record(progress=None, exhausted=None, rollback=owed)
        for entry in entries:
            session.log(f"undoing: {entry.summary}")
            session.undo(entry)
            session.changes += [] if entry.trial else [entry.model_copy(update={"state": "undone"})]
        session.outcome = "rolled-back"
        if session.snapshot.journal.noted_in_boot("rollback", snapshot.boot_id):
            drain.remember_drain(session)
            if not session.reboot():
                return
        _note_arguments_that_stay(session, entries)
        turn.verdict = "succeeded"
        session.measured()


def _is_booted(entry: JournalEntry, snapshot: Snapshot) -> bool:
    return entry.needs_boot and entry.waits_in_boot != snapshot.boot_id


def _note_arguments_that_stay(session: NodeSession, entries: list[JournalEntry]) -> None:
    snapshot = session.snapshot
    still_wanted = {arg for entry in snapshot.journal.in_state("kept") for arg in entry.arguments.add}
    for entry in entries:
        ours = set(entry.arguments.add) - set(entry.arguments_before) - still_wanted
        remaining = [arg for arg in snapshot.booted if arg in ours]
        if remaining:
            session.add_finding(
                Finding(
                    cause="set-elsewhere",
                    evidence=f"the node still boots with {' '.join(remaining)}: someone else has set it too",
                    next_step="Remove it from the boot loader's settings if it is not wanted.",
                    severity="note",
                )
            )
