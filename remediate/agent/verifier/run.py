"""One verification, from the request to the `verification` object."""

from __future__ import annotations

import shlex
from typing import Any, Sequence

from .. import bundle
from ..causes import Cause
from ..errors import AgentError
from ..protocol import Gpu, VerifyRequest
from ..system import System
from . import events, interpreter, plan, site_command, supervisor, verdict

# With the time that the worker spends on other pairs afterwards, a hang is reported within 20 s.
STALL_SECONDS = 10.0
STARTUP_SECONDS = 300.0
SITE_COMMAND_SECONDS = 600.0


def verify(system: System, request: VerifyRequest) -> dict[str, Any]:
    """Run the checks of `request`, whose keys docs/verification.md lists."""
    began = system.now()
    gpus = request.get("gpus") or []
    present = max(request.get("gpus_present") or 0, len(gpus))
    command = request.get("site_command")
    if command:
        seconds = request.get("site_command_seconds") or SITE_COMMAND_SECONDS
        result = site_command.run(system, command, seconds, len(gpus))
        account = system.account(system.uid)
        result.update(gpus_present=present, user=account.name if account else None)
        result["gpus"] = [
            {"index": index, "name": gpu.get("name", ""), "address": gpu["address"], "uuid": gpu.get("uuid")}
            for index, gpu in enumerate(gpus)
        ]
    else:
        result = _verify_with_torch(system, request, gpus, present)
    return {**result, "seconds": round(system.now() - began, 2)}


def _verify_with_torch(
    system: System, request: VerifyRequest, gpus: list[Gpu], present: int
) -> dict[str, Any]:
    checks = _checks(request.get("checks") or plan.CHECKS)

    def not_run(cause: Cause, text: str) -> dict[str, Any]:
        transcript = supervisor.Transcript()
        transcript.obstacles.append((cause, text))
        return verdict.judge(transcript, checks, gpus, present)

    if len(gpus) == 1:
        return not_run("too-few-gpus", "there is only one GPU to test")
    try:
        chosen = interpreter.choose(
            system,
            request.get("python"),
            request.get("user"),
            request.get("cwd"),
            bool(request.get("trusted")),
        )
    except AgentError as error:
        return {**not_run("check-not-run", str(error)), "next_step": "Correct p2p_user, or leave it unset."}
    if chosen is None:
        named = request.get("python")
        named = named[0] if isinstance(named, list) and named else named
        return not_run("no-torch", f"{named} was not found" if named else "no Python with torch was found")

    env = {name: str(value) for name, value in (request.get("env") or {}).items()}
    job: events.Job = {
        "checks": checks,
        "gpus": gpus,
        "env": env,
        "stall_seconds": request.get("stall_seconds") or STALL_SECONDS,
        "startup_seconds": request.get("startup_seconds") or STARTUP_SECONDS,
    }
    try:
        child = system.spawn(
            chosen.command(bundle.BOOTSTRAP),
            chosen.account,
            {**chosen.env, **env},
            bundle.program(events.WORKER_ENTRY, job),
            chosen.cwd,
        )
    except OSError as error:
        result = not_run("no-torch", f"{chosen.argv[0]} would not start: {error.strerror}")
    else:
        transcript = supervisor.follow(child, job["startup_seconds"], job["stall_seconds"])
        result = verdict.judge(transcript, checks, gpus, present)
    result["warnings"] = [*chosen.warnings, *result["warnings"]]
    return {**result, "runner": shlex.join(chosen.argv), "user": chosen.account.name}


def _checks(names: Sequence[str]) -> list[str]:
    for name in names:
        if name not in plan.CHECKS:
            raise AgentError(f"there is no check named {name!r}; choose from {', '.join(plan.CHECKS)}")
    return [name for name in plan.CHECKS if name in names]
