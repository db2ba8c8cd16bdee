"""A simulated node's state in one boot, as the agent's `System` reaches it."""

import shlex
import time
from collections.abc import Callable

from remediate.sim.disk import Disk
from remediate.sim.drivers import Drivers
from remediate.sim.faults import FaultModel
from remediate.sim.loaders.base import Loader
from remediate.sim.loaders.registry import LOADERS
from remediate.sim.machine import Machine


class Computer:
    """A disk and a machine. `before_action` hears of each write and command, and may raise to fail it."""

    def __init__(self, disk: Disk, machine: Machine) -> None:
        self.disk, self.machine = disk, machine
        self.before_action: Callable[[str, str], None] = lambda kind, subject: None
        self.reboot_asked = False
        self.seconds_passed = 0.0  # beyond the controller's clock

    @property
    def loader(self) -> Loader:
        return LOADERS[self.machine.loader](self.disk, self.machine, self.now)

    @property
    def drivers(self) -> Drivers:
        return Drivers(self.disk, self.machine)

    @property
    def faults(self) -> FaultModel:
        return FaultModel(self.disk, self.machine, self.booted)

    @property
    def booted(self) -> list[str]:
        return kernel_args_in(self.disk.read("/proc/cmdline") or "")

    def now(self) -> float:
        return time.time() + self.seconds_passed


def kernel_args_in(cmdline: str) -> list[str]:
    lexer = shlex.shlex(cmdline, posix=True)
    lexer.whitespace_split, lexer.quotes, lexer.escape, lexer.commenters = True, '"', "", ""
    words = list(lexer)
    return words[: words.index("--")] if "--" in words else words
