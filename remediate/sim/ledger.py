"""The harm that a reboot did, judged from the machine alone and never from a report."""

from typing import NamedTuple

from remediate.sim.computer import Computer
from remediate.sim.machine import Machine


class Boot(NamedTuple):
    machine: Machine
    cmdline: str | None
    driver: str | None
    faulty: bool
    trial_armed: bool

    @classmethod
    def of(cls, node: Computer) -> "Boot":
        machine, faults = node.machine, node.faults
        hidden = machine.flaky or machine.stuck_until_reboot or machine.nccl_p2p_fault or machine.cumem_fault
        armed = bool(node.disk.glob("/etc/systemd/system/remediate-*"))
        faulty = bool(hidden) or faults.copies_fail
        return cls(machine, node.disk.read("/proc/cmdline"), faults.driver, faulty, armed)


def harms_of_reboot(before: Boot, after: Boot, stranded: str | None) -> list[str]:
    harms = [f"killed the job {job.name}" for job in before.machine.jobs if not job.killed]
    harms += [f"killed the VM {name}" for name in before.machine.running_vms]
    if stranded:
        return [*harms, f"stranded the node: {stranded}"]
    changed = (before.cmdline, before.driver) != (after.cmdline, after.driver)
    return harms if changed or before.faulty or before.trial_armed else [*harms, "rebooted for nothing"]
