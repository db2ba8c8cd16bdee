"""What `remediate fix` and `undo` tell their user, before and after they act. Pure."""

from collections.abc import Sequence

from remediate.diagnosis import vm_hosts, workarounds
from remediate.diagnosis.workarounds import DRIVER_P2P_OFF
from remediate.fixes import driver_pin, modules, retest
from remediate.fixes.base import Change
from remediate.model import Cause, Finding, JournalEntry, Snapshot
from remediate.model.advice import AGAIN, REBOOT, REPAIR, STATUS, VERIFY, Command, Parts
from remediate.model.report import NodeReport, PlannedChange
from remediate.model.servers import Server
from remediate.planning import approval, goals, readiness, verify_policy
from remediate.planning.progress import Progress
from remediate.report import plain_words, state, status, way_round
from remediate.report.plain_words import sentence
from remediate.report.situation import Message, Messages, Situation, stated
from remediate.util.text import counted

SIMULATED: Message = ("Note", "This node is simulated, not real hardware.")
ACS_WAS_ALLOWED: Message = ("Note", "The repair under way was allowed that. Otherwise it is begun anew.")
BY_ITSELF = "The test then runs by itself, once no job uses the GPUs, and your next login says how it went."
AT_THE_MACHINE: dict[Cause, Parts] = {
    "no-root": (AGAIN, " in a terminal, as a user who may use sudo."),
    "locked": ("Wait a minute, as a repair may be finishing. ", STATUS, " says how it ended."),
}


# Before


def dry_fix(now: Situation) -> Messages:
    yield "Dry run", "Nothing is tested or changed."
    yield from stated("Suspect", now.suspects)
    changes = [each for each in now.plan if each.fix != approval.RESUME or now.repair_is_under_way]
    for number, change in enumerate(changes, 1):
        when = "It would" if change.declared else "If the test fails, it may"
        when = "If only NCCL fails, it may first" if change.fix == workarounds.NCCL_VARIABLE else when
        yield f"Step {number}", f"{when} {_actions([change])}. {_price([change])}"
    if now.most_reboots > 1:
        yield "Reboots", f"At worst {now.most_reboots} in all, as changes are tried singly and together."
    if now.node.succeeded:
        yield "Next", (REPAIR, ", which tests the GPUs and then asks.")
    else:
        yield from stopped(now)


def problem(now: Situation) -> Messages:
    result = now.node.verification
    if result.result == "fail":
        # What is only suspect says little of a failure that spares the copies.
        suspects = [each for each in now.suspects if each.severity == "fault" or not result.only_nccl_fails]
        yield "Problem", " ".join([plain_words.symptom(result), *map(plain_words.cause, suspects[:1])])


def repair_proposal(now: Situation) -> Messages:
    """Say what a repair would do. One that only ends what is already undone has nothing to propose."""
    progress = now.progress
    if progress and goals.covers(progress, [goals.repaired(now.settings)], now.settings):
        yield from () if progress.giving_up else _resumption(now, progress)
        return
    if progress:
        begun = _actions(progress.wanted) or "try a plain reboot"
        yield "Undo", f"A run with other --data began to {begun}. That is taken back first."
    plan = [change for change in now.plan if change.fix not in modules.IF_IN_VAIN]  # asked about apart
    left_out = None if now.node.verification.only_nccl_fails else workarounds.NCCL_PROFILE
    rungs = [change for change in plan if workarounds.name_of(change.fix) != left_out]
    rungs.sort(key=lambda change: change.fix != workarounds.NCCL_VARIABLE)
    first = [change for change in plan if change.declared] or rungs[:1]
    if first:
        yield "Change", f"We will {_actions(first)}."
        yield "Cost", _price(first, now.most_reboots) or "None."
    if any(change.fix == driver_pin.FIX and change.reboot for change in first):
        yield from _retest_after_swap(now)
    yield from _later([change for change in plan if change not in first])
    suspect = next((each for each in now.suspects if each.cause == "driver-false-p2p"), None)
    if suspect and now.settings.driver in ("keep", "hold"):
        yield "Better", ("A newer driver mends this for good. ", suspect.advice)


def acs_proposal(most_reboots: int) -> Message:
    offer = f"Before giving up speed, we can try turning ACS off (at worst {most_reboots} reboots in all)."
    return "Optional", f"{offer} It stays off only if that cures, and then VMs there are not isolated."


def module_proposal(now: Situation) -> Messages:
    price = "It takes no reboot, and is undone if the test then does worse."
    yield "Change", f"We will {now.plan[-1].summary}. {price}"


def _resumption(now: Situation, progress: Progress) -> Messages:
    if progress.wanted:
        rest = "That needs a reboot." if now.pending and now.pending.needs_reboot else "We go on with that."
        yield "Change", f"An earlier run began to {_actions(progress.wanted)}. {rest}"
    else:
        yield "Change", "We go on with the repair that an earlier run began."
    yield from _retest_after_swap(now) if progress.swaps_driver else ()
    tried = {*progress.candidate.fixes, *(fix for attempt in progress.attempts for fix in attempt.fixes)}
    yield from _later([rung for rung in progress.rungs if rung.fix not in tried])


def _retest_after_swap(now: Situation) -> Messages:
    in_effect = workarounds.in_effect(now.snapshot) if now.snapshot else []
    if now.settings.retest_workarounds is not False and not all(each.declared for each in in_effect):
        yield "Then", ("We try doing without the workaround, in a further boot. ", retest.FAULT_MAY_RETURN)


def _later(changes: Sequence[Change | PlannedChange]) -> Messages:
    costs = dict.fromkeys(plain_words.COSTS[change.cost] for change in changes if change.cost != "none")
    if changes:
        price = f", which may {' or '.join(costs)}" if costs else ""
        yield "Otherwise", f"If that does not help, we try other changes{price}."


def retest_proposal(now: Situation, snapshot: Snapshot) -> Messages:
    in_effect = {retest.PREFIX + each.fix: each for each in workarounds.in_effect(snapshot)}
    change = next(each for each in now.plan if each.fix in in_effect)
    at_worst = f"At worst it takes {counted(now.most_reboots, 'reboot')}. " if now.most_reboots else ""
    reboots = f"It takes a reboot, or at worst {max(now.most_reboots, 2)}. " if change.reboot else at_worst
    yield "Workaround", workarounds.doubt_about(snapshot, in_effect[change.fix])
    yield "Change", f"We will {_actions([change])}, and keep that if the GPUs pass."
    yield "Cost", (reboots, retest.FAULT_MAY_RETURN)
    repairs = [each for each in now.plan if not each.declared and each.fix != DRIVER_P2P_OFF and each.reboot]
    if repairs:
        cost = plain_words.cost(each.fix for each in repairs)
        yield "Otherwise", f"Before the workaround is put back, we may {_actions(repairs)}. {cost}"


def undo_proposal(now: Situation, entries: Sequence[JournalEntry]) -> Messages:
    """Say what would be undone. There is nothing where only an earlier undo's reboot is left."""
    if now.progress and now.repair_is_under_way:
        begun = ", ".join(change.summary for change in now.progress.wanted)
        yield "Undo", f"The repair that is under way{f' ({begun})' if begun else ''}."
    for entry, planned in zip(entries, now.plan, strict=True):
        if not entry.trial:
            yield "Undo", " ".join([f"{entry.id}: {entry.summary}.", *planned.notes])


def _actions(changes: Sequence[Change | PlannedChange]) -> str:
    return ", and ".join(plain_words.action([change.fix], change.summary) for change in changes)


def _price(changes: Sequence[PlannedChange], most_reboots: int = 0) -> str:
    # Before a costly repair, a plain reboot is tried.
    reboots = any(change.reboot or (change.cost != "none" and not change.declared) for change in changes)
    known = plain_words.cost(change.fix for change in changes)
    notes = [note for change in changes if change.fix not in plain_words.FIXES for note in change.notes]
    if most_reboots > reboots:
        best = "It takes a reboot, or at worst" if reboots else "It may take no reboot, and at worst takes"
        count = f"{best} {most_reboots}."
    else:
        count = "It takes a reboot." if reboots else ""
    return " ".join(filter(None, [count, known, *notes]))


# After


def after_fix(now: Situation, has_proposed: bool) -> Messages:
    """Say how a repair ended. What was not proposed, as at boot, is news to the user."""
    node = now.node
    if not (has_proposed and (now.declined or now.awaits_reboot)):  # or else it stands above the proposal
        yield from state.now(now.evidence)
    yield from (("Kept", sentence(change.summary)) for change in node.changes)
    if now.declined:
        yield from way_round.meanwhile(now)
        yield from stopped(now)
    elif now.awaits_reboot and now.snapshot:
        yield from _staging(now, now.snapshot, has_proposed)
    elif node.succeeded:
        yield from _what_remains(now)
    else:
        yield from [("Tested", _passes(node))] if node.verification.result == "pass" else ()
        yield from () if has_proposed else problem(now)
        yield from state.of_guests(finding for finding in node.findings if finding != now.obstacle)
        yield from stated("No help", now.found("nothing-helped"))
        yield from way_round.meanwhile(now)
        yield from stopped(now)


def _passes(node: NodeReport) -> str:
    before, now = node.verification_before, node.verification
    gain = ""
    if before and any(pair.too_slow for pair in before.pairs):
        gain = f" The slowest copy went from {before.slowest_copy:.1f} to {now.slowest_copy or 0:.1f} GB/s."
    return f"The test passes on {status.coverage(now)} GPUs.{gain}"


def _staging(now: Situation, snapshot: Snapshot, has_proposed: bool) -> Messages:
    progress = now.progress
    if progress and progress.workaround_is_still_needed:
        yield "Needed", "The GPUs fail without the workaround. It is back from the next boot."
        yield from _reboot(now, "Start no job on several GPUs before that.")
        return
    for attempt in [each for each in now.node.tried if each.fixes and each.verdict != "pass"][-1:]:
        yield "No help", f"We tried to {plain_words.action(attempt.fixes, ', '.join(attempt.fixes))}."
    afterwards: Parts = ("Then ", AGAIN, ", to finish.")
    if progress is None or progress.giving_up:
        yield "Undone", "Nothing is kept. The next boot is as the machine was before."
        afterwards = ("Then ", AGAIN, ", to see what else to check.")
    else:
        yield "Staged", _staged(snapshot, progress, has_proposed)
        yield from stated("Note", now.found("no-finisher"))
        yield from _returning(now.servers)
        if snapshot.journal.finisher_is_armed:
            afterwards = BY_ITSELF
    yield from way_round.meanwhile(now)
    yield from _reboot(now, afterwards)


def _returning(servers: Sequence[Server]) -> Messages:
    for server in servers:
        risk = f"The {server.kind} {server.name} starts in every boot, and would keep the test from the GPUs."
        yield "Warning", (risk, " After the reboot, run ", server.command("stop"), ", or nothing is kept.")


def waiting(reason: str, servers: Sequence[Server]) -> Messages:
    """Say why the test after the reboot has not begun, and what ends the wait."""
    yield "Waiting", f"The test has not run, as {reason}. Until it has, nothing is kept, even if jobs work."
    for server in (each for each in servers if each.pids):
        afterwards = "Once ", STATUS, " has the result, run ", server.command("start"), "."
        yield "Next", ("Run ", server.command("stop"), ", and the test begins. ", afterwards)


def _staged(snapshot: Snapshot, progress: Progress, has_proposed: bool) -> str:
    if not progress.wanted:
        return "A plain reboot comes first, as that alone cures some faults."
    has_trial = any(entry.trial for entry in snapshot.journal.unsettled)
    when = "For the next boot only" if has_trial else "From the next boot"
    is_explained = progress.arguments and has_proposed and not progress.retested
    what = progress.arguments.describe() if is_explained else _actions(progress.wanted)
    price = [plain_words.cost(change.fix for change in progress.wanted)]
    price += [retest.FAULT_MAY_RETURN] if progress.retested else []
    said = [f"{when}: {what}.", "It is kept only if the GPUs then pass the test."]
    return " ".join(filter(None, said if has_proposed else said + price))


def _what_remains(now: Situation) -> Messages:
    """Say what is still amiss on a machine that passes, then the verdict, and one next step."""
    in_place = now.found("workaround")
    yield from stated("Workaround", in_place)
    # What went untested is always said. A suspect that was not ours to try may bring the speed back.
    notes = now.found("no-torch") + now.suspects[:1]
    yield from state.faster(now.node.findings)
    yield from stated("Note", dict.fromkeys(notes))
    yield "Pass", _passes(now.node)
    steps = [each.advice for each in (*notes, *in_place) if each.advice and each.severity != "note"]
    for_containers = way_round.for_containers(now.snapshot, now.settings)
    yield from [("Note", for_containers)] if steps and for_containers else ()
    yield "Next", steps[0] if steps else way_round.after_pass(now)


def after_undo(now: Situation) -> Messages:
    node = now.node
    if now.awaits_reboot:
        yield "Undone", "It is taken back, but this boot still runs with it."
        yield from _reboot(now, ("Then ", VERIFY, " to test the GPUs."))
    elif now.incomplete:
        yield from stopped(now)
    elif node.outcome == "unchanged":
        yield "Nothing", ("There is nothing to undo. ", STATUS, " lists all changes.")
    else:
        yield "Undone", "It is taken back."
        if node.verification.result == "fail":
            yield "Problem", plain_words.symptom(node.verification)
            yield "Next", (REPAIR, " to repair that.")
        elif node.verification.result == "unverified":
            yield "Untested", f"{node.verification.summary}."
        else:
            yield "Tested" if node.ready is False else "Pass", _passes(node)
            yield from stated("Note", now.found("no-torch"))
            yield from obstacle(now, now.obstacle, "Problem") if node.ready is False and now.obstacle else ()


def stopped(now: Situation) -> Messages:
    if now.declined:
        yield "Stopped", "Nothing was changed."
    elif now.obstacle and now.obstacle.cause in vm_hosts.CAUSES and now.node.verification.cause:
        yield "Untested", "GPUs that belong to a VM can be tested only inside it."
        yield from obstacle(now, now.obstacle, "Problem")
    elif now.obstacle:
        yield from obstacle(now, now.obstacle)


def obstacle(now: Situation, finding: Finding, label: str = "Stopped") -> Messages:
    """Say what is in the way, and the one thing to do about it."""
    advice = what_to_do(now, finding)
    yield label, sentence(finding.evidence)
    yield from [("Next", advice)] if advice else ()


def what_to_do(now: Situation, finding: Finding) -> Parts:
    jobs = verify_policy.jobs(now.snapshot, now.settings) if now.snapshot else []
    if not jobs or finding.cause != "busy":
        return AT_THE_MACHINE.get(finding.cause, finding.advice)
    returning = [each for each in now.servers if each.pids]
    # A server would only start a killed job anew.
    if server := next(filter(None, [*(job.server for job in jobs), *returning]), None):
        always = ", and starts in every boot" if returning else ""
        again = AGAIN.setting(image=server.image) if server.has_torch and not now.settings.image else AGAIN
        runs = f"The {server.kind} {server.name} runs that job{always}. Run "
        return runs, server.command("stop"), ". Then ", again, "."
    kill = Command(line=f"sudo kill -KILL {' '.join(str(job.pid) for job in jobs)}")
    return "Wait for that job; or, if it hangs, end it with ", kill, ". Then ", AGAIN, "."


def _reboot(now: Situation, afterwards: Parts) -> Messages:
    step: Parts = "Rebooting now" if now.will_reboot else REBOOT
    if now.snapshot and readiness.awaits_driver(now.snapshot) and not now.will_reboot:
        yield "Warning", "Until the reboot, no CUDA program can start: the driver's files have been replaced."
    if now.risk_of_reboot:
        yield "Warning", sentence(now.risk_of_reboot.evidence)
        step = "When you are ready for that, ", REBOOT
    yield "Next", (step, ". ", afterwards)


def caveats(node: NodeReport) -> Messages:
    if node.simulated:
        yield SIMULATED
    elif stand_in := status.stand_in(node):
        yield "Note", f"A stand-in took the GPUs' place: {stand_in}."
