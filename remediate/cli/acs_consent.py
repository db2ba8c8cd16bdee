"""The question that `remediate fix` asks apart: may it clear ACS, before it gives up peer-to-peer?"""

from remediate.cli.changing import ChangingCommand
from remediate.engine.session import NodeSession
from remediate.fixes import declared
from remediate.fixes.base import FixContext
from remediate.planning import goals, most_reboots, plan
from remediate.planning.progress import Progress
from remediate.report import messages
from remediate.report.situation import Message


def may_offer(command: ChangingCommand) -> bool:
    settings, arguments = command.run.session.settings, command.arguments
    is_open = settings.acs == "auto" and settings.virtualization is not False and not settings.acs_override
    # -y never stands for a loss of isolation.
    return is_open and command.console.can_ask and not (arguments.yes or arguments.dry)


def _with_acs(session: NodeSession) -> FixContext:
    return FixContext(session.snapshot, goals.consenting(session.settings), session.view.verification)


def may_cure(session: NodeSession) -> bool:
    measured = session.view.verification
    if not measured or measured.result != "fail" or measured.only_nccl_fails:
        return False
    return bool(plan.propose(declared.acs_ladder(), _with_acs(session)).changes)


def was_allowed(session: NodeSession) -> bool:
    """Whether a repair is under way that was begun with this consent."""
    progress, settings = Progress.within(session.journal), goals.consenting(session.settings)
    if not progress or progress.giving_up or not any(rung.ports for rung in progress.rungs):
        return False
    return goals.covers(progress, [goals.repaired(settings)], settings)


def offer(command: ChangingCommand, *notes: Message) -> None:
    session = command.run.session
    ladder = plan.propose(declared.LADDER, _with_acs(session)).changes
    is_declared = any(change.declared and change.reboot for change in session.result.plan)
    reboots = is_declared + most_reboots.of_goal((), ladder, True, None)
    command.console.say([messages.acs_proposal(reboots), *notes])
    if command.console.agrees("Allow that too?"):
        session.configure(goals.consenting(session.settings))
