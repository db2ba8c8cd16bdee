"""Runs once in a trial boot, and reboots a node that the trial has cut off."""

from __future__ import annotations

from typing import TypedDict

from .probe import activity, network
from .system import System

REACHED = "/run/remediate-trial-reached"
PATIENCE_SECONDS = 30


class Orders(TypedDict):
    seconds: float  # how long to wait
    lifeline: network.ManagementNetwork  # as it was before the trial
    disarm: str | None  # a flag file that the boot loader cannot clear itself
    disarmed: str  # what to write there


def main(orders: Orders) -> None:
    print(watch(System(), orders), flush=True)


def watch(system: System, orders: Orders) -> str:
    """Wait, reboot the node if it is cut off, and say what was decided."""
    waited = 0
    while True:
        # Retried, as /boot may not be mounted yet.
        disarmed = not orders["disarm"] or _disarm(system, orders["disarm"], orders["disarmed"])
        if disarmed or waited >= orders["seconds"]:
            break
        system.sleep(1)
        waited += 1
    system.sleep(orders["seconds"] - waited)
    while True:
        if system.exists(REACHED):
            return "The controller reached this trial boot."
        if network.still_works(system, orders["lifeline"]):
            return "The network works, so this trial boot stays up."
        if not activity.in_use(system):
            system.reboot()
            return "This trial boot has no network: rebooting into the previous arguments."
        system.sleep(PATIENCE_SECONDS)


def _disarm(system: System, path: str, content: str) -> bool:
    try:
        if system.exists(path):
            system.write(path, content.encode())
            return True
    except OSError:
        pass
    return False
