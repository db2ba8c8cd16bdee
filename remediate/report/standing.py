"""What `remediate status` says: the state now, what we changed, and the way on. Pure."""

from remediate.diagnosis import speedups, workarounds
from remediate.diagnosis.evidence import Evidence
from remediate.diagnosis.unfinished import how_to_finish
from remediate.diagnosis.workarounds import DRIVER_P2P_OFF, NCCL_PROFILE
from remediate.fixes import retest
from remediate.model import JournalEntry, Settings, Snapshot
from remediate.model.advice import REBOOT, REPAIR, ROLL_BACK, Parts
from remediate.model.journal import Measured
from remediate.planning import history
from remediate.planning.history import Pending
from remediate.planning.judge import OF_THE_RUN, Case, judge
from remediate.planning.progress import Progress
from remediate.report import plain_words
from remediate.report.plain_words import sentence
from remediate.report.situation import Message, Messages
from remediate.report.state import faster, of_guests, summary
from remediate.report.way_round import for_containers

MOST_EARLIER = 4  # of changes that have ended, and of attempts
NAMED = "{0.summary} ({0.fix}; id {0.id})"  # a change


def measured(snapshot: Snapshot) -> Measured | None:
    """Return the speeds of the last repair, unless something was changed or undone since."""
    note = snapshot.journal.measured
    last = next((entry for entry in reversed(snapshot.journal.changes) if not entry.trial), None)
    is_current = note and last and last.id == note.last_change and last.state == "kept"
    return note if is_current and not snapshot.journal.failures else None


def story(snapshot: Snapshot, changes: list[JournalEntry], settings: Settings) -> Messages:
    evidence, note = Evidence(snapshot, settings, None), measured(snapshot)
    if said := summary(evidence, note.gb_per_s if note else None):
        has_speed = note and note.gb_per_s.keys() & speedups.ways(evidence).keys()
        yield "Now", f"{said} That speed is from {note.time[:10]}." if note and has_speed else said
    ended = [entry for entry in changes if entry.state == "undone" or _was_dropped(snapshot, entry)]
    yield from _of_changes(snapshot, [entry for entry in reversed(changes) if entry not in ended])
    for entry in ended[::-1][:MOST_EARLIER]:
        yield "Undone" if entry.state == "undone" else "Dropped", NAMED.format(entry)
    in_vain = history.tried_in_vain(snapshot.journal)
    tried = {each.name: (repair, each) for repair, each in in_vain if each.verdict != "unverified"}
    for repair, attempt in list(tried.values())[-MOST_EARLIER:]:
        yield "Tried", f"{attempt.name}, which was no cure by itself; {_when(repair.time, repair.by)}"
    if pending := history.pending(snapshot):
        yield "Pending", plain_words.action(pending.fixes, pending.summary)
        yield from [lost_trial(pending.lost)] if pending.lost else ()
        progress = Progress.within(snapshot.journal)
        yield from [("Warning", retest.FAULT_MAY_RETURN)] if progress and progress.retested else ()
        yield "Next", to_finish(snapshot, pending, settings)
        return
    if reminder := for_containers(snapshot, settings):
        yield "Note", reminder
    if "journal" in snapshot.unknown:
        yield "Unread", "Only root may read what remediate has changed on this machine."
    elif history.gave_up(snapshot):
        yield "No help", "The last repair found no cure, and was undone."
    elif not changes:
        yield "Nothing", "remediate has changed nothing on this machine."
    yield from _way_on(evidence, note)


def _way_on(evidence: Evidence, note: Measured | None) -> Messages:
    snapshot = evidence.snapshot
    findings = judge(Case(snapshot, evidence.settings, purpose="health", attended=True)).findings
    faults = [each for each in findings if each.severity == "fault" and each.cause not in OF_THE_RUN]
    in_place = [each for each in workarounds.in_effect(snapshot) if not each.declared]
    yield from () if faults or in_place else faster(speedups.speedups(evidence))
    yield from of_guests(findings)
    for fault in faults[:MOST_EARLIER]:
        yield "Failed" if fault.cause == "failed-before" else "Fault", sentence(fault.evidence)
    if faults:
        yield "Next", faults[0].advice or (REPAIR, ".")
    elif any(workarounds.reason_to_retest(snapshot, each) for each in in_place):
        yield "Next", ("For full speed, ", REPAIR, ", which offers a test without the workaround.")
    elif in_place and note and note.way_back:
        yield "Next", ("For full speed: ", note.way_back)
    elif in_place:
        yield "Next", f"For full speed, mend the fault behind the workaround. {workarounds.UNTIL_RETESTED}"
    elif not note and speedups.ways(evidence):
        yield "Note", "Nothing was tested just now. The commands verify and fix do that, and give the speed."


def _was_dropped(snapshot: Snapshot, entry: JournalEntry) -> bool:
    """Whether it is only a workaround, which a later change has ended."""
    kept = snapshot.journal.in_state("kept")
    later = {fix for each in kept[kept.index(entry) + 1 :] for fix in each.fixes} if entry in kept else set()
    return all(retest.PREFIX + workarounds.name_of(fix) in later for fix in entry.fixes)


def _when(time: str, by: str) -> str:
    return time.replace("T", " ").replace("Z", " UTC") + (f", by {by}" if by else "")


def _of_changes(snapshot: Snapshot, changes: list[JournalEntry]) -> Messages:
    in_effect = {each.entry.id: each for each in workarounds.in_effect(snapshot)}
    for entry in changes:
        workaround = in_effect.get(entry.id)
        yield "Workaround" if workaround else "Changed", NAMED.format(entry)
        yield "  when", _when(entry.time, entry.by)
        if entry.fix.startswith(retest.PREFIX):
            yield "  why", "the GPUs pass without the workaround"
        elif entry.cured is not None:
            yield "  why", entry.cured or "it was asked for"
        ended = [fix for fix in (DRIVER_P2P_OFF, NCCL_PROFILE) if not workaround or workaround.fix != fix]
        if cost := plain_words.cost(fix for fix in entry.fixes if fix not in ended):
            yield "  cost", cost
        if reason := workaround and workarounds.reason_to_retest(snapshot, workaround):
            yield "  since", f"It may no longer be needed: {reason}."
        yield "  undo", ROLL_BACK.setting(rollback_to=entry.id)


def to_finish(snapshot: Snapshot, pending: Pending, settings: Settings) -> Parts:
    if not pending.is_repair:
        return REBOOT, "."
    if pending.finishes_by_itself and pending.needs_reboot:
        return REBOOT, ". The repair then finishes by itself, once the GPUs are free."
    by_itself = "It finishes by itself once the GPUs are free. If not, " if pending.finishes_by_itself else ""
    finish = how_to_finish(snapshot.journal.progress, settings)
    return (REBOOT, ". Then ") if pending.needs_reboot else by_itself, finish


def lost_trial(why: str) -> Message:
    return "Lost", f"The repair was staged for one boot, but {why}. It is not in effect now."
