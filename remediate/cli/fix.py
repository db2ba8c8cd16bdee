"""`remediate fix`: what deploy/fix_p2p.py does, on this machine, in plain words, and after asking."""

import shlex
from argparse import Namespace

from remediate.cli import acs_consent, without_root
from remediate.cli.changing import ChangingCommand
from remediate.cli.data import settings_from
from remediate.engine import run_identity
from remediate.engine.session import NodeSession
from remediate.engine.steps import sequences
from remediate.engine.steps.base import Step
from remediate.engine.steps.modules import LoadModule
from remediate.engine.steps.retest import Retest
from remediate.engine.steps.verify import TestStopgap, Verify
from remediate.finisher.config import FinisherConfig
from remediate.finisher.steps import ArmFinisher, Resume
from remediate.local.run import LocalRun
from remediate.model.advice import AGAIN
from remediate.planning import goals
from remediate.planning.progress import Progress
from remediate.report import messages, state

IN_A_TERMINAL = "Next", ("The GPUs pass as they are. To try that, ", AGAIN, " in a terminal, or with -y.")
WHY_ROOT = (
    "It takes root to read the PCIe settings and the kernel's log, and to make a repair, which you are asked "
    "about first. If you have no sudo, just press Enter: the GPUs are then tested without it."
)


def run(arguments: Namespace) -> int:
    settings = settings_from(arguments.data, reboot=arguments.reboot or None)
    proposed: list[Step] = []

    def ask(step: Step) -> bool:
        proposed.append(step)
        return _agrees_to(step, command)

    operands = ["--baseline"] if arguments.baseline else []
    command = ChangingCommand(arguments, settings, ask, WHY_ROOT, operands)
    local, session = command.run, command.run.session
    if local.probe(session):
        if not command.console.accepts(local.risks_of_testing(), arguments.yes):
            return 1
        if not (settings.python or settings.image):
            _keep_interpreter(session)
        elif not arguments.dry and not _can_take_over(local):
            return command.conclude(messages.stopped) or 1
        if acs_consent.may_offer(command) and acs_consent.was_allowed(session):  # consent lasts for one run
            acs_consent.offer(command, messages.ACS_WAS_ALLOWED)
    elif not arguments.dry and any(each.cause == "no-root" for each in session.result.findings):
        return without_root.fix(command, settings)
    config = FinisherConfig(
        run=local.id, user=run_identity.user(), commands=command.commands, with_baseline=arguments.baseline
    )
    steps = sequences.fix(session.settings, arguments.baseline)
    # What an earlier run began is a question apart, so that a yes to it starts nothing new.
    resume = Resume(goals.repaired(session.settings))
    local.take([resume, *steps, ArmFinisher(command.machine, config), TestStopgap()])
    if arguments.dry:
        return command.conclude(messages.dry_fix)
    return command.conclude(lambda now: messages.after_fix(now, bool(proposed)))


def _agrees_to(step: Step, command: ChangingCommand) -> bool:
    now, session = command.run.situation(), command.run.session
    if isinstance(step, LoadModule):
        return command.agrees_to(messages.module_proposal(now))
    if isinstance(step, Retest):
        proposal = messages.retest_proposal(now, session.snapshot)
        if command.arguments.yes or command.console.can_ask:
            return command.agrees_to(proposal)
        command.console.say([*proposal, IN_A_TERMINAL])
        return False
    command.console.say([*state.now(now.evidence), *messages.problem(now)])
    agreed = command.agrees_to(messages.repair_proposal(now))
    # Ask now, since the finisher climbs the ladder with nobody there.
    if agreed and not now.progress and acs_consent.may_offer(command) and acs_consent.may_cure(session):
        acs_consent.offer(command)
    return agreed


def _keep_interpreter(session: NodeSession) -> None:
    """Judge a repair with the torch that saw the failure. After a reboot its environment is seldom active."""
    progress = Progress.within(session.journal)
    if progress and progress.before.image:
        session.configure(session.settings.model_copy(update={"image": progress.before.image}))
    elif progress and progress.before.torch_version and progress.before.checks_run:
        python = tuple(shlex.split(progress.before.runner))
        session.configure(session.settings.model_copy(update={"python": python}))


def _can_take_over(run: LocalRun) -> bool:
    """Try a newly named image or Python before a repair under way is left to it, and to the next boot."""
    progress = Progress.within(run.session.journal)
    settings = run.session.settings
    if not progress or (settings.image and settings.image == progress.before.image):
        return True
    run.take([Verify(drains=False)])
    return run.situation().node.verification.cause not in ("no-image", "no-engine", "no-torch")
