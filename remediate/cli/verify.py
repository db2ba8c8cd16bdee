"""`remediate verify`: the deploys' verifier, on this machine and with the user's own rights."""

import json
import sys
from argparse import Namespace

from remediate.cli import output
from remediate.cli.data import machine_of, settings_from
from remediate.diagnosis import vm_hosts
from remediate.engine.steps.verify import Verify
from remediate.local import shell
from remediate.local.console import Console
from remediate.local.run import LocalRun
from remediate.model import Settings
from remediate.model.advice import REPAIR, Parts
from remediate.report import messages, plain_words, standing, status, verification_page, way_round
from remediate.report.advice import Commands
from remediate.report.messages import SIMULATED
from remediate.report.situation import Situation

FAULT_IS_OPEN = "The checks pass, but the machine should take no jobs while a fault is open."
OWN_SETTINGS = "They ran with your NCCL_ variables, ~/.nccl.conf or LD_PRELOAD. Jobs without those may fail."


def run(arguments: Namespace) -> int:
    settings = settings_from(
        arguments.data,
        checks=arguments.checks and ",".join(arguments.checks),
        python=arguments.python and shell.named_python(arguments.python),
    )
    machine = machine_of(arguments)
    commands = machine.commands(["verify"], [*arguments.data, *_as_data(arguments, settings)])
    remarks = Console(sys.stderr, commands)
    local = LocalRun(machine, machine.as_user(), settings, warn=remarks.warn)
    if local.probe(local.session):
        local.test_as_job_of_this_shell(machine.python_for(settings))
    if not remarks.accepts(local.risks_of_testing(), arguments.yes):
        return 1
    local.take([Verify(drains=False)])
    report, now = local.report(), local.situation()
    if arguments.json:
        (verification,) = commands.spell_all([status.as_judged(now.node)])
        verdict = {
            "ready": now.node.ready,
            "simulated": now.node.simulated,
            "ways": output.ways(now.evidence),
            "findings": output.dumped(commands.spell_all(now.node.findings)),
        }
        output.print_json({**verification.model_dump(mode="json"), **verdict})
    else:
        _show(now, local.session.has_own_settings, commands)
    return report.exit_status


def _show(now: Situation, has_own_settings: bool, commands: Commands) -> None:
    node, console = now.node, output.console()
    verification, next_step = status.as_judged(node), commands.spell(_next_step(now))
    remarks = []
    if node.result == "pass":
        remarks += [FAULT_IS_OPEN] * (not node.succeeded) + [OWN_SETTINGS] * has_own_settings
        remarks += [each.evidence for each in now.suspects if each.cause == "no-torch"]
    if node.result == "fail":
        remarks += [plain_words.cause(each) for each in now.suspects[:1] if each.cause in plain_words.CAUSES]
    if now.evidence:
        verification_page.show_state(now.evidence, console)
    verification_page.show_measurements(verification, console)
    in_verdict = verification.cause, verification.summary  # it says why nothing was tested
    others = [each for each in node.findings if (each.cause, each.evidence) != in_verdict]
    verification_page.show_findings(commands.spell_all(others), next_step, console)
    remarks += [str(SIMULATED[1])] * node.simulated
    verification_page.show_verdict(verification, remarks, next_step, console)


def _next_step(now: Situation) -> Parts:
    obstacle, result = now.obstacle, now.node.verification
    if result.result == "fail" and now.snapshot:
        if unfinished := now.found("repair-unfinished"):
            if now.pending and now.pending.needs_reboot:
                return standing.to_finish(now.snapshot, now.pending, now.settings)
            return unfinished[0].advice
        if obstacle and obstacle.cause == "acs" and not now.snapshot.journal.repairs:
            return REPAIR, ", which tries the cheaper cures first."
    knows_more = obstacle and (not result.advice or obstacle.cause in (result.cause, *vm_hosts.CAUSES))
    advice = (obstacle and knows_more and messages.what_to_do(now, obstacle)) or result.advice
    return advice or (way_round.after_pass(now) if now.node.succeeded else (REPAIR, "."))


def _as_data(arguments: Namespace, settings: Settings) -> list[str]:
    """Spell our own options as settings, which `fix` takes too."""
    data = [f"p2p_checks={','.join(settings.checks or ())}"] if arguments.checks else []
    python = settings.python if isinstance(settings.python, str) else json.dumps(settings.python)
    return data + ([f"p2p_python={python}"] if arguments.python else [])
