"""Which controller may change this node. A lease outlasts a reboot, and lapses unless renewed."""

from __future__ import annotations

import json
from typing import Any

from .errors import Locked
from .journal import FOLDER
from .system import System

PATH = FOLDER + "/lease.json"
RETURN_SECONDS = 300  # how long a rebooted node waits for its controller


def holder(system: System) -> dict[str, Any] | None:
    """The lease in force, with its `seconds_left`."""
    try:
        lease: dict[str, Any] = json.loads(system.text(PATH) or "")
        age = system.now() - lease["renewed"]
        left = lease["seconds"] - abs(age)  # a clock that went back must not stretch it
        if lease["boot_id"] != system.boot_id():
            left = min(left, RETURN_SECONDS - float((system.value("/proc/uptime") or "0").split()[0]))
        return {**lease, "seconds_left": left} if left > 0 else None
    except (ValueError, KeyError, TypeError):
        return None


def take(system: System, owner: str, seconds: float, from_dead_owner: str | None = None) -> None:
    lease = holder(system)
    if lease and lease.get("owner") not in (owner, from_dead_owner):
        raise Locked(
            f"another controller is changing this node ({lease.get('owner')}); "
            f"if it has died, its lease lapses in {lease['seconds_left']:.0f} s"
        )
    lease = {"owner": owner, "renewed": system.now(), "seconds": seconds, "boot_id": system.boot_id()}
    system.write(PATH, json.dumps(lease).encode())


def renew(system: System, owner: str, seconds: float) -> None:
    """Extend our lease. Fail if another controller has been here, since our view is then stale."""
    if json.dumps(owner) not in (system.text(PATH) or ""):
        raise Locked("another controller took this node over while we were away")
    take(system, owner, seconds)


def release(system: System, owner: str) -> None:
    if json.dumps(owner) in (system.text(PATH) or ""):
        system.remove(PATH)
