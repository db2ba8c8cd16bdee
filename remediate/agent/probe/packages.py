"""The packages that make up the NVIDIA driver."""

from __future__ import annotations

from typing import Any

from ..packages.installed import driver_family, lock_file, managers
from ..system import System


def read(system: System, snapshot: dict[str, Any]) -> dict[str, Any]:
    # Where there are two managers, the one that installed the driver counts.
    present = managers(system)
    listings = ((manager, driver_family(system, manager)) for manager in present)
    manager, installed = next((pair for pair in listings if pair[1]), (next(iter(present), None), []))
    state: dict[str, Any] = {"manager": manager, "installed": [package._asdict() for package in installed]}
    if manager in ("dnf", "dnf5"):
        state["lock_file"] = lock_file(system, manager)
    return {"packages": state}
