"""Answer one request from the controller."""

from __future__ import annotations

import json
import os
import signal
import sys
from typing import Any

from .errors import AgentError
from .system import System

REPLY_MARK = "remediate-reply "


def serve(request: dict[str, Any]) -> None:
    # Neither a lost connection nor Ctrl-C at a local controller may stop a change halfway.
    for number in signal.SIGHUP, signal.SIGINT:
        signal.signal(number, lambda *_: None)
    os.umask(0o022)
    sys.stdout.write(reply_to(System(), request))
    sys.stdout.flush()


def reply_to(system: System, request: dict[str, Any]) -> str:
    """One marked line, which the controller can find among banners and the noise of shell profiles."""
    try:
        reply = {"value": _handle(system, request["action"], request["arguments"])}
    except AgentError as error:
        reply = {"error": str(error), "kind": error.kind}
    except OSError as error:
        reply = {
            "error": f"{error.strerror or error} ({error.filename or request['action']})",
            "kind": "failed",
        }
    return f"\n{REPLY_MARK}{request['nonce']} {json.dumps(reply, separators=(',', ':'))}\n"


def _handle(system: System, action: str, arguments: dict[str, Any]) -> Any:
    # Imports are late because the node compiles each module afresh for every request.
    if action == "probe":
        from .probe import probe

        return probe(system, **arguments)
    if action == "boot_id":
        return system.boot_id()
    if action == "verify":
        from .verifier import verify

        return verify(system, arguments)
    if action == "find_interpreter":
        from .verifier import find_interpreter

        return find_interpreter(system, **arguments)
    if action == "survey_packages":
        from .packages.dry_run import plan_swap

        return plan_swap(system, **arguments)
    if action == "remove_locks":
        from .extension_locks import remove

        return remove(system, **arguments)
    if action == "ask":
        return system.run(**arguments)._asdict()
    if action == "render":
        return system.run_with_overlay(**arguments)._asdict()
    from .mutations import change_node

    return change_node(system, action, **arguments)
