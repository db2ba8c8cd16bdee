"""The agent's `System` on a simulated node. It starts no program of the node's: each tool is a model."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from remediate.agent.bundle import BOOTSTRAP
from remediate.agent.probe.boot import READ_GRUB_SETTINGS
from remediate.agent.process import Account, Completed
from remediate.agent.system import NOT_FOUND, READ_LIMIT, System
from remediate.agent.verifier.installations import OWN_PREFIX
from remediate.sim import docker, health_timer, kernel
from remediate.sim.computer import Computer
from remediate.sim.gpus import start_worker
from remediate.sim.loaders.base import Tool
from remediate.sim.machine import Job
from remediate.sim.nvml import reading_of

ROOT = Account("root", 0, 0, "/root")
NOBODY = Account("nobody", 65534, 65534, "/nonexistent")
TRANSIENT_UNITS = "/run/systemd/transient"
WEDGED_PID = 6006
SECONDS_TO_START_A_GPU = 3.75


class SimSystem(System):
    """Keeps files in the node's folder, takes the time from its clock, and runs models of its tools."""

    def __init__(self, node: Computer) -> None:
        super().__init__(str(node.disk.root))
        self.node = node
        self.uid = 0
        self.loader = node.loader
        self._has_run_a_check = False
        self.tools: dict[str, Tool] = {
            "dmesg": lambda *_: Completed(0, node.disk.read(kernel.KERNEL_LOG) or ""),
            "systemctl": self._systemctl,
            "systemd-run": self._systemd_run,
            "busctl": self._list_inhibitors,
            "zfs": lambda *_: Completed(0, "rpool\tnone\n"),  # its key's location: it is not encrypted
            "dma-check": self._dma_check,
            "update-bios": self._update_bios,
            "true": lambda *_: Completed(0),
            "false": lambda *_: Completed(1),
            "sh": self._shell,
            **node.drivers.tools(),
            **self.loader.tools(),
        }
        if node.machine.images:
            self.tools["docker"] = lambda arguments, _: docker.client(node.machine, arguments)
        for name in node.machine.missing_tools:
            del self.tools[name]

    def locate(self, path: str) -> str:
        return self.node.disk.locate(path)

    def read(self, path: str, limit: int = READ_LIMIT) -> bytes:
        if path == "/sys/class/rtc/rtc0/since_epoch":
            return b"%d\n" % self.now()
        if self._has_run_a_check and "/current_link_" in path:  # which has woken the GPUs
            card = next((f.card for f in self.node.faults.gpus if f.address in path), None)
            if card:
                return f"{card.lanes if path.endswith('width') else card.speed}\n".encode()
        return super().read(path, limit)

    def stat(self, path: str, follow: bool = True) -> os.stat_result | None:
        """Report everything as root's, whoever runs the lab and whatever their umask."""
        info = super().stat(path, follow)
        return info and os.stat_result((info[0] & ~0o022, *info[1:4], 0, 0, *info[6:]))

    def which(self, name: str, path: str | None = None) -> str | None:
        return f"/usr/bin/{name}" if name in self.tools or self.exists(f"/usr/bin/{name}") else None

    def has_venv(self) -> bool:
        return self.node.machine.has_venv

    def accounts(self) -> list[Account]:
        return [ROOT]

    def account(self, who: str | int) -> Account | None:
        return next((each for each in (ROOT, NOBODY) if who in (each.name, each.uid)), None)

    def environment(self) -> dict[str, str]:
        return {"HOME": ROOT.home}

    def interpreter(self) -> str:
        return "/usr/bin/python3"

    def ipv4_addresses(self) -> dict[str, str]:
        return self.node.machine.network.addresses(self.node.disk)

    def now(self) -> float:
        return self.node.now()

    def sleep(self, seconds: float) -> None:
        self.node.seconds_passed += seconds
        self.node.start_what_is_due()

    def write(self, path: str, data: bytes, mode: int = 0o644, owner: list[int] | None = None) -> None:
        self.node.before_action("write", path)
        super().write(path, data, mode)

    def remove(self, path: str) -> None:
        if self.exists(path):
            self.node.before_action("remove", path)
            super().remove(path)

    def flush(self, descriptor: int) -> None:
        """Leave flushing to the machine that runs the lab."""

    def may_reboot(self) -> bool:
        """True, since its `systemctl` is a model."""
        return True

    def sync(self) -> None:
        """Leave syncing to the machine that runs the lab."""

    def each_in_time(
        self, work: Callable[[Any], Any], items: Sequence[Any], seconds: float, account: Account | None = None
    ) -> list[Any]:
        """Nothing hangs here, so the controller need not fork."""
        return list(map(work, items))

    def spawn(
        self,
        argv: list[str],
        account: Account | None = None,
        env: dict[str, str] | None = None,
        stdin: str = "",
        cwd: str = "/",
    ) -> Any:
        if not argv[-1].endswith(BOOTSTRAP):
            raise FileNotFoundError(2, "No such file or directory", argv[0])
        has_trigger = (env or {}).get(self.node.machine.wedges_with or "")
        wedges = has_trigger and not self.node.machine.stuck_until_reboot
        if wedges:
            worker = Job(pid=WEDGED_PID, name="python", killed=True)
            self.node.alter(stuck_until_reboot=True, jobs=(*self.node.machine.jobs, worker))
        faults, in_container = self.node.faults_of_a_check(), any(word.endswith("/docker") for word in argv)
        if in_container:
            faults.machine = docker.as_seen_inside(faults.machine, argv)
        env, self._has_run_a_check = dict(env or {}), True
        is_out_of_reach = faults.machine.repository.by_operator and not in_container
        if is_out_of_reach and "libcuda.so.1" not in env.pop("LD_PRELOAD", ""):
            faults.driver = None
        return start_worker(stdin, env, faults.rig(env, in_container), unkillable=bool(wedges))

    def run(
        self,
        argv: list[str],
        timeout: float = 30,
        account: Account | None = None,
        env: dict[str, str] | None = None,
        stdin: str = "",
    ) -> Completed:
        if any(word.startswith(OWN_PREFIX) for word in argv):
            return self._own_environment(argv)
        if health_timer.concerns(argv):
            return health_timer.run(self.node, argv)
        tool = self.tools.get(os.path.basename(argv[0]))
        if tool is None:
            return Completed(NOT_FOUND, "", f"{argv[0]}: command not found")
        try:
            self.node.before_action("run", " ".join(argv))
        except OSError as error:
            return Completed(1, "", str(error))
        self.loader.process_environment = {"LC_ALL": "C", **(env or {})}
        return tool(list(argv[1:]), stdin)

    def run_with_overlay(
        self, argv: list[str], folder: str, files: dict[str, str], timeout: float, env: dict[str, str]
    ) -> Completed:
        disk = self.node.disk
        new_folders = {os.path.dirname(path) for path in files if not disk.at(os.path.dirname(path)).exists()}
        try:
            for path, content in files.items():
                disk.write(path, content)
            return self.run(argv, env=env)
        finally:
            for path in (*files, *new_folders):
                disk.remove(path)

    def nvml(self, timeout: float, library: str | None) -> dict[str, Any]:
        faults = self.node.faults
        seconds = 0 if self.node.machine.persistence_mode else SECONDS_TO_START_A_GPU * len(faults.gpus)
        self.node.seconds_passed += min(seconds, timeout)
        if seconds > timeout:
            return {"state": "hang", "error": "NVML gave no answer", "gpus": []}
        if faults.machine.repository.by_operator and not library:
            faults.driver = None
        return reading_of(faults, self.node.checks)

    def _systemctl(self, arguments: list[str], stdin: str) -> Completed:
        if arguments[0] == "is-system-running":
            return Completed(1, "starting\n") if self.node.is_starting else Completed(0, "running\n")
        if arguments[-1] == "reboot":
            heeded = self.node.machine.systemd_version >= 257 and "--ignore-inhibitors" not in arguments
            if self.node.machine.inhibitor and heeded:
                return Completed(1, "", "Call to Reboot failed: Access denied due to active block inhibitor")
            self.node.before_action("reboot", "")
            self.node.reboot_asked = True
        elif arguments[0] == "kill":
            self.node.disk.remove(f"{TRANSIENT_UNITS}/{arguments[-1]}")
        elif arguments[-1] == "nvidia-fabricmanager":
            if arguments[0] == "start":
                self.node.drivers.start_fabric_manager(self.node.faults.driver)
            return Completed(0) if self.node.drivers.fabric_manager_runs else Completed(3, "failed\n")
        return Completed(0)

    def _systemd_run(self, arguments: list[str], stdin: str) -> Completed:
        unit = next(each.removeprefix("--unit=") for each in arguments if each.startswith("--unit="))
        self.node.disk.write(f"{TRANSIENT_UNITS}/{unit}", arguments[-1])
        return Completed(0)

    def _list_inhibitors(self, arguments: list[str], stdin: str) -> Completed:
        """Model logind's ListInhibitors, with the delay that unattended-upgrades always has on Ubuntu."""
        rows = ['"shutdown" "Unattended Upgrades Shutdown" "Stop ongoing upgrades" "delay" 0 811']
        if self.node.machine.inhibitor:
            rows.append(f'"shutdown:sleep" "{self.node.machine.inhibitor}" "Work in progress" "block" 0 812')
        return Completed(0, f"a(ssssuu) {len(rows)} {' '.join(rows)}\n")

    def _dma_check(self, arguments: list[str], stdin: str) -> Completed:
        """A site's own check, for `p2p_verify_command`: far quicker than torch."""
        faults = self.node.faults_of_a_check()
        if faults.driver and not faults.cuda_starts:
            return Completed(1, "", "CUDA would not start\n")
        broken = faults.copies_fail
        return Completed(int(broken), f"peer DMA {'corrupt' if broken else 'intact'}\n")

    def _update_bios(self, arguments: list[str], stdin: str) -> Completed:
        """A site's own step, for `p2p.maintained`. The new version shows from the next boot."""
        self.node.alter(bios=f"{self.node.machine.bios}.1")
        return Completed(0)

    def _own_environment(self, argv: list[str]) -> Completed:
        """Model venv, pip and rm on the environment that p2p_install_torch makes."""
        if "venv" in argv:
            self.node.disk.write(f"{OWN_PREFIX}/bin/python", "")
        elif "pip" in argv:
            self.node.install_torch(f"{OWN_PREFIX}/lib/python3.11/site-packages")
        elif argv[-2:] == [OWN_PREFIX, os.path.dirname(OWN_PREFIX)]:
            self.node.disk.remove(argv[-1])
        return Completed(0)

    def _shell(self, arguments: list[str], stdin: str) -> Completed:
        script, loader = arguments[-1], self.node.loader
        if script == READ_GRUB_SETTINGS:
            return loader.read_settings(then=script.strip().splitlines()[-1])
        return self.run(script.split())
