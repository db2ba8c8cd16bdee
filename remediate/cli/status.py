"""`remediate status`: what we have changed on this machine, and what is pending. It tests nothing."""

import sys
from argparse import Namespace

from remediate.cli import output
from remediate.cli.data import machine_of, settings_from
from remediate.diagnosis import workarounds
from remediate.diagnosis.evidence import Evidence
from remediate.diagnosis.general import RECOVER_JOURNAL
from remediate.engine.agent_client import AgentClient, NodeError
from remediate.local.console import Console
from remediate.model.advice import render
from remediate.planning import history
from remediate.report import plain_words, standing
from remediate.report.messages import SIMULATED

STORED = {"id", "run", "time", "fix", "summary", "state", "paths", "cured", "by"}


def run(arguments: Namespace) -> int:
    settings, machine = settings_from(arguments.data), machine_of(arguments)
    commands = machine.commands(["status"], arguments.data)
    try:
        snapshot = AgentClient(machine.with_journal()).probe(settings.nvml_timeout)
    except NodeError as error:
        if error.cause != "no-root" or arguments.json:
            raise ValueError(f"the record of changes cannot be read: {error}") from None
        snapshot = AgentClient(machine.as_user()).probe(settings.nvml_timeout)
    if snapshot.journal.damage:
        raise ValueError(f"{snapshot.journal.damage}. {render(commands.spell(RECOVER_JOURNAL))}")
    changes = [entry for entry in snapshot.journal.changes if entry.was_kept or entry.state == "kept"]
    if not arguments.json:
        story = standing.story(snapshot, changes, settings)
        Console(sys.stdout, commands).say([*story, *[SIMULATED] * machine.simulated])
        return 0
    pending, measured = history.pending(snapshot), standing.measured(snapshot)
    result = {
        "changes": [entry.model_dump(mode="json", include=STORED) for entry in changes],
        "pending": pending and pending.model_dump(mode="json"),
        "workarounds": [
            {
                "id": each.entry.id,
                "fix": each.fix,
                "cost": plain_words.cost([each.fix]),
                "retest": workarounds.reason_to_retest(snapshot, each),
            }
            for each in workarounds.in_effect(snapshot)
        ],
        "repairs": output.dumped(snapshot.journal.repairs),
        "failures": snapshot.journal.model_dump(mode="json")["failures"],
        "ways": output.ways(Evidence(snapshot, settings, None)),
        "measured": measured and measured.model_dump(mode="json"),
        "simulated": machine.simulated,
    }
    output.print_json(result)
    return 0
