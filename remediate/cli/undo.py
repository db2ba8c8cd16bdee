"""`remediate undo`: what deploy/rollback.py does, on this machine and after asking."""

from argparse import Namespace

from remediate.cli.changing import ChangingCommand
from remediate.cli.data import settings_from
from remediate.engine.steps import sequences
from remediate.local.machine import FOR_JOURNAL
from remediate.local.run import LocalRun
from remediate.model import Refused
from remediate.planning import undo_scope
from remediate.report import messages
from remediate.report.situation import Messages, Situation


def run(arguments: Namespace) -> int:
    def proposal(now: Situation) -> Messages:
        return messages.undo_proposal(now, undo_scope.selected(now.snapshot, target) if now.snapshot else ())

    def dry_run(now: Situation) -> Messages:
        yield from proposal(now)
        yield from [("Dry run", "Nothing was changed.")] if now.node.succeeded else messages.stopped(now)

    settings = settings_from(arguments.data, reboot=arguments.reboot or None, rollback_to=arguments.what)
    operands = [arguments.what] if arguments.what else []
    command = ChangingCommand(
        arguments, settings, lambda _: command.agrees_to(proposal(local.situation())), FOR_JOURNAL, operands
    )
    local: LocalRun = command.run
    target = _resolve(local, settings.rollback_to)
    if target and local.last_run:  # advice to repeat this names the run, as `last` may be another by then
        command.console.commands = command.machine.commands([arguments.command, target], arguments.data)
    undo, verify = sequences.undo(target)
    has_work = local.is_likely(local.session, undo)
    for risk in local.risks_of_testing() if has_work else ():  # before the question
        command.console.warn(risk)
    local.take([undo, verify] if has_work else [undo])
    return command.conclude(dry_run if arguments.dry and has_work else messages.after_undo)


def _resolve(local: LocalRun, name: str) -> str | None:
    if not local.probe(local.session) or local.session.journal.damage:
        return None
    try:
        return local.rollback_target(name)
    except Refused:
        unknown = f"no change here has the id or name {name!r}"
        raise ValueError(f"{unknown}; `remediate status` lists them") from None
