"""What the finisher does in its boot: wait until it is safe, go on with the repair, tell, and leave."""

import contextlib
import io
import os

from remediate.agent import finisher_files
from remediate.agent.probe.boot import CAME_UP
from remediate.diagnosis.general import RECOVER_JOURNAL
from remediate.engine.agent_client import NodeError
from remediate.engine.reboot import STARTUP_SECONDS
from remediate.engine.session import NodeSession
from remediate.engine.steps.base import Step
from remediate.engine.steps.baseline import RecordBaseline
from remediate.engine.steps.retest import Retest
from remediate.engine.steps.verify import TestStopgap, Verify
from remediate.finisher import runtime
from remediate.finisher.config import FinisherConfig
from remediate.finisher.steps import CHECK, Resume, disarm
from remediate.local.console import Console
from remediate.local.machine import Machine
from remediate.local.run import LocalRun
from remediate.model import Snapshot
from remediate.model.advice import AGAIN
from remediate.planning import goals, history, verify_policy
from remediate.planning.progress import Progress
from remediate.report import messages
from remediate.report.situation import Message
from remediate.report.standing import lost_trial

POLL_SECONDS = 30
HEADING = "remediate, on the repair of the GPUs:\n"
# A boot that finds it follows one that went down under the test, which is then not repeated.
TESTING = f"{finisher_files.FOLDER}/testing"
TO_FINISH: Message = "Next", (AGAIN, ", to finish.")


def main(arguments: list[str]) -> int:
    config = FinisherConfig.load(Machine())
    if arguments == [CHECK]:
        return 0 if config.settings else 1
    os.environ["SUDO_USER"] = config.user  # whose torch is looked for first
    print(finish(Machine(), config), end="", flush=True)
    return 0


def finish(machine: Machine, config: FinisherConfig) -> str:
    """Carry on the run that left us. Return what the next login is told."""
    told = ""
    while True:
        said = io.StringIO()
        console = Console(said, config.commands)
        run = LocalRun(machine, machine.as_root(), config.settings, warn=console.warn, run_id=config.run)
        session, reason, stays = run.session, None, False
        try:
            session.client.wait_for_startup(STARTUP_SECONDS)
            snapshot = session.view.probe()
            if not _is_ours(machine, snapshot, run.id):
                return ""
            ending = _why_it_cannot_go_on(machine, snapshot)
            if not ending and _awaits_reboot(snapshot):  # the unit was started before its boot
                return ""
            console.say(ending)
            if not ending and snapshot.journal.progress:
                reason = _reason_to_wait(machine, session) or _go_on(machine, config, run, console)
            if reason:
                said = io.StringIO()
                Console(said, config.commands).say(messages.waiting(reason, run.servers()))
            stays = session.result.outcome == "reboot-pending" and _awaits_reboot(session.snapshot)
        except Exception as error:  # nobody is there to read a traceback
            reason = None
            console.say([("Stopped", str(error)), TO_FINISH])
        news = said.getvalue() and HEADING + said.getvalue()
        if news != told:
            told = news
            with contextlib.suppress(NodeError):
                session.client.announce(told, config.user)
        if not reason:
            if not stays:
                _leave(machine, session)
            return told
        if not machine.wait(POLL_SECONDS):
            return told


def _is_ours(machine: Machine, snapshot: Snapshot, run_id: str) -> bool:
    """False once another run has taken the repair over, and removed us or put its own finisher here."""
    others = snapshot.journal.scaffolding_of_others(run_id)
    return not others and machine.system().exists(finisher_files.FOLDER)


def _awaits_reboot(snapshot: Snapshot) -> bool:
    pending = history.pending(snapshot)
    return bool(pending and pending.needs_reboot and pending.finishes_by_itself)


def _why_it_cannot_go_on(machine: Machine, snapshot: Snapshot) -> list[Message]:
    journal, lost = snapshot.journal, history.lost_trial(snapshot)
    if journal.damage:
        return [("Stopped", f"Nothing was tested or kept: {journal.damage}."), ("Next", RECOVER_JOURNAL)]
    if not journal.finisher:
        return [("Stopped", "Nothing was tested or kept, as the journal is gone."), ("Next", (AGAIN, "."))]
    if lost:
        return [lost_trial(lost), TO_FINISH]
    if machine.system().exists(TESTING):
        return [("Stopped", "The machine went down during the test, so that is not repeated."), TO_FINISH]
    return []


def _reason_to_wait(machine: Machine, session: NodeSession) -> str | None:
    snapshot, settings = session.snapshot, session.settings
    # Our lease would call the guard off, and we would keep arguments that cut the machine off.
    if snapshot.in_trial_of_repair and snapshot.boot.trial_record != CAME_UP:
        return "the network is not as it was before the reboot"
    if snapshot.lease:
        return "another run is at work"
    python = settings.python[0] if isinstance(settings.python, tuple) else settings.python
    is_path = python and "/" in python and not (settings.verify_command or settings.image)
    if is_path and _is_missing(machine.locate(str(python))):
        return f"{python} is not there; it may be in a home that is unlocked at login"
    busy = verify_policy.busy(snapshot, settings)
    return busy.evidence if busy else None


def _is_missing(path: str) -> bool:
    try:
        with contextlib.suppress(PermissionError):  # root may not see into a home on NFS
            os.stat(path)
    except FileNotFoundError:
        return True
    return False


def _go_on(machine: Machine, config: FinisherConfig, run: LocalRun, console: Console) -> str | None:
    """Go on with the repair. Return why it has to be done again, if a job or another run came between."""
    runtime.refuse_users_code(config.settings)  # files may have changed hands since we were left here
    machine.system().write(TESTING, b"")
    run.take(_steps(config, run.session.snapshot))
    machine.system().remove(TESTING)
    now = run.situation()
    console.say([*messages.after_fix(now, has_proposed=False), *messages.caveats(now.node)])
    came_between = (each.evidence for each in now.node.findings if each.cause in ("busy", "locked"))
    return next(came_between, None) if now.node.outcome == "skipped" and now.progress else None


def _steps(config: FinisherConfig, snapshot: Snapshot) -> list[Step]:
    """Nobody is there to ask, so these begin no change that the user has not agreed to."""
    goal, progress = goals.repaired(config.settings), Progress.within(snapshot.journal)
    retest = [Retest(goal)] if progress and progress.swaps_driver else []  # the swap's proposal said so
    baseline = [RecordBaseline()] if config.with_baseline else []
    return [Resume(goal), *retest, *baseline, Verify(), TestStopgap()]


def _leave(machine: Machine, session: NodeSession) -> None:
    """Remove the finisher. This comes last, since it deletes the code that is running."""
    try:
        # A lease would call the guard off, so none is taken where the journal has nothing to undo.
        if session.journal.finisher:
            with session.leased():
                disarm(session)
            return
    except NodeError as error:
        if error.cause == "locked":  # that run takes the repair over, or else the next boot tries again
            return
    finisher_files.sweep(machine.system())  # which needs neither a journal nor room on the disk
