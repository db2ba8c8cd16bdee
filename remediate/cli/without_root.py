"""`remediate fix` without root: test, find a way round, and write a text for the administrator."""

import dataclasses
import io
from pathlib import Path

from remediate.cli.changing import ChangingCommand
from remediate.engine.steps.verify import TestStopgap, Verify
from remediate.fixes import declared
from remediate.local.console import Console
from remediate.local.run import LocalRun
from remediate.model import Settings, Snapshot
from remediate.model.advice import Parts
from remediate.offline.dry_run import plan_offline
from remediate.report import administrator, files, messages, state, way_round
from remediate.report.situation import Messages, Situation
from remediate.util.text import timestamp

LESS_IS_SEEN = (
    "Without root, nothing can be repaired, and the PCIe settings and the kernel's log may go unread."
)


def fix(command: ChangingCommand, settings: Settings) -> int:
    machine, console, refusals = command.machine, command.console, command.run.session.result.findings
    command.run = run = LocalRun(
        machine, machine.as_user(), settings, console.log, console.warn, deploy="remediate fix"
    )
    if run.probe(run.session):
        run.test_as_job_of_this_shell(machine.python_for(settings))
    if not console.accepts(run.risks_of_testing(), command.arguments.yes):
        return 1
    if declared.all_of(settings) or command.arguments.baseline:  # no test can stand in for those
        run.session.stop("refused", *refusals)
    else:
        run.take([Verify(drains=False), TestStopgap(tries_one_variable=True)])
    return command.conclude(lambda now: _ending(command, now))


def _ending(command: ChangingCommand, now: Situation) -> Messages:
    if now.incomplete:
        yield from messages.stopped(now)
    elif now.node.result == "fail" and now.snapshot:
        yield from (*state.now(now.evidence), *messages.problem(now), *way_round.meanwhile(now))
        yield "Stopped", "A repair takes root, or a user who may use sudo."
        yield from _for_administrator(command, now, now.snapshot)
    else:
        said = list(messages.after_fix(now, has_proposed=False))
        yield from (*said[:-2], ("Note", LESS_IS_SEEN), *said[-2:])


def _for_administrator(command: ChangingCommand, now: Situation, snapshot: Snapshot) -> Messages:
    _, changes = plan_offline(snapshot, now.settings, from_lspci=False)
    changes.sort(key=lambda change: change.reboot == now.node.verification.only_nccl_fails)
    request = [*administrator.request(now, changes, timestamp()), *messages.caveats(now.node)]
    text = io.StringIO()
    # The user's own path to us is none that root should run.
    Console(text, dataclasses.replace(command.commands, program="remediate")).say(request)
    what: Parts = f"the file {administrator.FILE}, from this folder"
    try:
        files.replace(Path(administrator.FILE), text.getvalue())
    except OSError:
        yield from request
        what = "the lines above, from Request on"
    yield "Next", ("Send your administrator ", what, ".")
