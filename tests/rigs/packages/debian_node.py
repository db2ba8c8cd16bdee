"""A simulated node whose tree is a real Debian, with NVIDIA's real packages and real DKMS and kmod.

Only the compiler's work is stubbed, by prepare.sh. Its programs can neither load a module nor reboot.
"""

import subprocess

from remediate.sim.drivers import Drivers
from tests.rigs.confinement import confined
from tests.rigs.packages import roots
from tests.rigs.packages.node import APT, RealToolsNode

ENTER = """
root=$1; shift
mount --rbind /proc "$root/proc"
mount --rbind /dev "$root/dev"
mount --bind "$root/../cmdline" "$root/proc/cmdline"
chroot "$root" "$@"
"""
VERSIONS = {"bookworm": "12", "trixie": "13"}


class InstalledDrivers(Drivers):
    def __init__(self, node):
        super().__init__(node.disk, node.machine)
        self.node = node

    def module_for(self, kernel):
        """Follow modprobe to the file that it would load."""
        # Not by /usr/sbin/modprobe, an absolute link that would lead out of the tree.
        name = self.node.module_name() if self.disk.at("/usr/bin/kmod").exists() else None
        return name and self.node.must("modinfo", "-k", kernel, "-F", "version", name).strip()


class DebianNode(RealToolsNode):
    def __init__(self, folder, machine, suite, packages, repositories=()):
        self.suite = suite
        machine = machine.but(distribution=("debian", "", VERSIONS[suite]), kernel=roots.KERNEL)
        super().__init__(folder, machine, None, packages, repositories)
        self.real_tools = (*APT, "dkms", "modinfo", "modprobe")
        self.alter(module_name=self.module_name())

    @property
    def drivers(self):
        return InstalledDrivers(self)

    def _lay_out(self):
        subprocess.run(
            ["cp", "-a", "--remove-destination", f"{roots.with_dkms(self.suite)}/.", self.disk.root],
            check=True,
        )
        self.sources = self.disk.read("/etc/apt/sources.list")

    def offer(self, *repositories):
        """Take the suite's own source, and those of "security" if that is named."""
        security = self.sources.replace(f"debian/ {self.suite} ", f"debian-security/ {self.suite}-security ")
        self.disk.write("/etc/apt/sources.list", self.sources + (security if repositories else ""))

    def install(self, *packages):
        super().install("--no-install-recommends", *packages)

    def command(self, argv):
        (self.folder / "cmdline").write_text(self.disk.read("/proc/cmdline"))
        quiet = ("env", "DEBIAN_FRONTEND=noninteractive")
        return confined("sh", "-ec", ENTER, "sh", self.disk.root, *quiet, *argv)

    def module_name(self):
        rule = self.run("modprobe", "--dry-run", "--verbose", "nvidia").stdout.split()
        return rule[rule.index("-i") + 1] if "-i" in rule else None
