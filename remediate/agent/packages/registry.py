"""The package managers, by name."""

from __future__ import annotations

from ..system import System
from .apt import Apt
from .dnf import Dnf
from .manager import Manager


def manager_for(system: System, name: str, scratch_in: str | None = None) -> Manager:
    return Apt(system, name, scratch_in) if name == "apt" else Dnf(system, name, scratch_in)
