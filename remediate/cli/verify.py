"""`remediate verify`: the deploys' verifier, on this machine and with the user's own rights."""

import math
from argparse import Namespace

from remediate.cli import local, output, shell
from remediate.cli.data import settings_from
from remediate.diagnosis import diagnose
from remediate.engine.agent_client import AgentClient
from remediate.model.settings import Settings
from remediate.model.snapshot import Snapshot
from remediate.model.verification import Verification
from remediate.planning import verify_policy


def run(arguments: Namespace) -> int:
    settings = settings_from(
        arguments.data,
        checks=arguments.checks and ",".join(arguments.checks),
        python=arguments.python and shell.named_python(arguments.python),
    )
    client = local.this_machine()
    snapshot = client.probe(settings.nvml_timeout)
    if not settings.gpu_ids and not settings.verify_command:
        settings = settings.model_copy(update={"gpu_ids": shell.visible_gpus(snapshot)})
    verification = _held_to_count(_measure(client, snapshot, settings), settings.expected_gpus)
    if verification.result == "fail":
        snapshot = client.probe(settings.nvml_timeout)  # the failure may have left faults in the kernel's log
    findings = diagnose(snapshot, settings, verification)
    if arguments.json:
        output.print_json({**verification.model_dump(mode="json"), "findings": output.dumped(findings)})
    else:
        from remediate.report import terminal

        console = output.console()
        terminal.show_verification(verification, console)
        terminal.show_findings([finding for finding in findings if finding.severity != "note"], console)
    return 0 if verification.result == "pass" else 1


def _measure(client: AgentClient, snapshot: Snapshot, settings: Settings) -> Verification:
    obstacle = verify_policy.obstacle(snapshot, settings)
    if obstacle:
        return verify_policy.not_run(snapshot, settings, obstacle)
    request = {**verify_policy.request(snapshot, settings), **shell.request_for(settings)}
    request["gpus_present"] = max(request.get("gpus_present", 0), len(snapshot.gpus()))
    for gpu in request.get("gpus", ()):
        if gpu["display"]:
            output.remark(f"warning: {gpu['address']} drives a display, which may freeze if the test hangs")
    return client.fetch(Verification, "verify", request, math.inf)


def _held_to_count(verification: Verification, expected: int | None) -> Verification:
    """Copies between three GPUs do not pass a machine that should have four."""
    if not expected or verification.result != "pass" or verification.gpus_present == expected:
        return verification
    summary = f"there are {verification.gpus_present} GPUs, not {expected}; {verification.summary}"
    return verification.model_copy(update={"result": "fail", "summary": summary})
