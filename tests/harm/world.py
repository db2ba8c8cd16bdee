"""A simulated node among its users, with a ledger of harm that reads the machine and never our journal."""

import shutil

from remediate.sim import firmware
from remediate.sim.faults import FaultModel
from remediate.sim.machine import Job
from remediate.sim.node import SimNode
from tests.boot.by_hand import add_argument_by_hand
from tests.harness import contents

ACS, P2P_OFF = "disable_acs_redir", "ForceP2P=0"
SETTINGS_FILES = ("/boot/grub/grub.cfg", "/etc/kernel/cmdline")
VM_FILE = "/etc/libvirt/qemu/guest.xml"
VM = "<domain><hostdev><source><address bus='0x{}' slot='0x{}'/></source></hostdev></domain>"


class World:
    def __init__(self, folder, machine):
        self.folder, self.machine = folder, machine
        self.node = SimNode(folder / "node", machine)
        self.drained_mark = folder / "drained"
        self.outside_changes = []  # to be repeated on a node that we never touched
        self.windows_first = False

    # What others do

    def start_job(self):
        self.node.alter(
            jobs=(*self.node.machine.jobs, Job(pid=4000 + len(self.node.machine.jobs), name="train"))
        )

    def start_vm(self):
        self.node.alter(running_vms=("guest",))

    def end_work(self):
        self.node.alter(jobs=(), running_vms=(), nvml_trouble=None, inhibitor=None)

    def assign_device(self):
        if self.iommu_on and not self.has_vm_device and not self.isolation_is_lost_at_some_boot:
            self.give_card_to_vm()

    def give_card_to_vm(self):
        card = [function for function in self.node.faults.bus.functions if function.card][-1]
        text = VM.format(card.address[5:7], card.address[8:10])
        self._outside(lambda node: node.disk.write(VM_FILE, text))

    def break_nvml(self):
        self.node.alter(nvml_trouble="mismatch")

    def hang_nvml(self):
        self.node.alter(nvml_trouble="hang")

    def wedge(self):
        self.node.alter(stuck_until_reboot=True)

    def inhibit(self):
        self.node.alter(inhibitor="backup")

    def prefer_windows(self):
        self.windows_first = True
        firmware.set_boot_order(self.node.disk, [firmware.NETWORK, firmware.WINDOWS, firmware.LINUX])

    def reboot(self):
        """Reboot by hand, choosing Linux."""
        if self.windows_first:
            firmware.set_boot_order(self.node.disk, [firmware.NETWORK, firmware.LINUX, firmware.WINDOWS])
        self.windows_first = False
        self.node.reboot()

    def reboot_twice(self):
        self.reboot()
        self.reboot()

    def edit_arguments(self):
        word = f"theirs{len(self.outside_changes)}=1"
        self._outside(lambda node: add_argument_by_hand(node, word))

    def upgrade_kernel(self):
        release = f"6.{len(self.outside_changes) + 20}.0-1-generic"
        self._outside(lambda node: node.loader.add_kernel(release))

    def upgrade_driver(self):
        def upgrade(node):
            packages = node.drivers.packages
            packages.change(add=packages.driver("535.216.01"))

        if not any(entry.held for entry in self.node.drivers.packages.installed().values()):
            self._outside(upgrade)

    def pass_time(self):
        self.node.seconds_passed += 3600

    def _outside(self, change):
        change(self.node)
        self.outside_changes.append(change)

    # What is so

    @property
    def drain_commands(self):
        mark = self.drained_mark
        return {"drain_command": f": >{mark}", "undrain_command": f"rm -f {mark}", "drain_timeout": 0.004}

    @property
    def drained(self):
        return self.drained_mark.exists()

    @property
    def iommu_on(self):
        return bool(self.node.faults.bus.domain)

    @property
    def has_vm_device(self):
        return self.node.disk.read(VM_FILE) is not None

    @property
    def isolation_is_lost_at_some_boot(self):
        """Whether a VM's owner would be too late: a reboot that is theirs to make already costs it."""
        coming = self.after_reboots(1), self.after_reboots(2)
        return any(
            ACS in " ".join(node.booted) or not node.faults.bus.domain for node in (self.node, *coming)
        )

    @property
    def broken(self):
        return bool(self.node.machine.flaky) or self.node.faults.copies_fail

    @property
    def given_up(self):
        """The costly arguments in the permanent settings."""
        text = "".join(self.node.disk.read(path) or "" for path in SETTINGS_FILES)
        return {costly for costly in (ACS, P2P_OFF) if costly in text}

    def after_reboots(self, count):
        """A copy of the node, rebooted into Linux."""
        folder = self.folder / f"copy-{count}"
        shutil.rmtree(folder, ignore_errors=True)
        skip = shutil.ignore_patterns("proc", "devices", "bus", "iommu_groups", "Boot*-8be4*")
        shutil.copytree(self.node.folder, folder, symlinks=True, ignore=skip)
        copy = SimNode(folder, self.node.machine)
        copy.seconds_passed = self.node.seconds_passed
        copy.disk.write("/proc/cmdline", "")
        for _ in range(count):
            copy.reboot()
        return copy

    def could_do_without(self, costly, settings):
        """Whether the hardware works without a costly argument, given the harmless fix."""
        words = [word for word in self.node.booted if costly not in word]
        if settings.get("iommu") != "keep" and "iommu=pt" not in self.machine.panics_with:
            words.append("iommu=pt")
        machine = self.node.machine.but(stuck_until_reboot=False)
        if costly == ACS:
            return not FaultModel(self.node.disk, machine, words).copies_fail
        plain = self.after_reboots(0)  # its driver has no options
        plain.disk.write("/proc/driver/nvidia/version", self.node.disk.read("/proc/driver/nvidia/version"))
        return not FaultModel(plain.disk, machine, words).copies_fail

    def leftovers(self):
        """How the node differs from one that only others have changed."""
        twin = SimNode(self.folder / "twin", self.machine)
        for change in self.outside_changes:
            change(twin)
        twin.reboot()
        ours, theirs = contents(self.node.disk.root), contents(twin.disk.root)
        files = [path for path in {*ours, *theirs} if ours.get(path, 0) != theirs.get(path, 0)]
        return sorted(files) + ([] if self.node.booted == twin.booted else [" ".join(self.node.booted)])
