"""The requests that change a node. Each holds the lease, and runs alone."""

from __future__ import annotations

from typing import Any

from . import gate, lease
from .errors import AgentError
from .guard import REACHED
from .journal import FOLDER, NOTES, Journal
from .system import System


def change_node(system: System, action: str, owner: str, lease_seconds: float, **details: Any) -> Any:
    if action == "lease":
        Journal(system)  # refuse a damaged one before anything is written
        system.make_folder(FOLDER)
    with system.exclusively(FOLDER):
        if action == "release":
            return lease.release(system, owner)
        if action == "lease":
            lease.take(system, owner, lease_seconds, details.get("from_dead_owner"))
        else:
            lease.renew(system, owner, lease_seconds)
        _call_off_guard(system)
        return _act(Journal(system), action, details)


def _act(journal: Journal, action: str, details: dict[str, Any]) -> Any:
    if action == "apply":
        gate.apply(journal, details["change"])
    elif action == "undo":
        gate.undo(journal, details["id"], details["cleanup_steps"])
    elif action == "record":
        for change_id in details["keep"]:
            journal.change(change_id).update(state="kept", was_kept=True)
        journal.body.update({note: details["notes"][note] for note in NOTES if note in details["notes"]})
        journal.save()
    elif action == "reboot":
        # A request that is sent twice must not reboot twice.
        if journal.system.boot_id() == details["boot_id"]:
            journal.system.reboot()
    elif action not in ("lease", "renew"):
        raise AgentError(f"unknown request {action!r}")
    return journal.overview()


def _call_off_guard(system: System) -> None:
    if "remediate.trial=" in (system.text("/proc/cmdline") or "") and not system.exists(REACHED):
        system.write(REACHED, b"")
