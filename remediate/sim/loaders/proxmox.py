"""Proxmox. `proxmox-boot-tool` fills partitions that are never left mounted: here, folders in /dev."""

from remediate.agent.process import Completed
from remediate.sim.loaders import grub_script, systemd_boot
from remediate.sim.loaders.base import ESP_UUID, ROOT_ARGUMENT, Boot, Tool
from remediate.sim.loaders.grub import DebianGrub

PARTITIONS, CMDLINE = "/etc/kernel/proxmox-boot-uuids", "/etc/kernel/cmdline"
MIRROR_UUID = "7A3D-0B52"
FIRST_PARTITION = f"/dev/disk/by-uuid/{ESP_UUID}"


class Proxmox(DebianGrub):
    """Proxmox on plain GRUB: the tool is installed, but has no partitions to fill."""

    def tools(self) -> dict[str, Tool]:
        return {**super().tools(), "proxmox-boot-tool": self.boot_tool}

    def boot_tool(self, arguments: list[str], stdin: str) -> Completed:
        if arguments != ["refresh"]:
            return Completed(1, "", "USAGE: proxmox-boot-tool <commands> [ARGS]")
        uuids = (self.disk.read(PARTITIONS) or "").split()
        results = (self.fill(f"/dev/disk/by-uuid/{uuid}") for uuid in uuids)
        return next((result for result in results if not result.ok), Completed(0))

    def fill(self, partition: str) -> Completed:
        menu = self.mkconfig([], "")
        if menu.ok:
            self.disk.write(f"{partition}/grub/grub.cfg", menu.stdout)
        return menu


class ProxmoxToolGrub(Proxmox):
    """Proxmox with GRUB on the tool's partitions. /boot/grub/grub.cfg is generated, but never read."""

    def install(self) -> None:
        super().install()
        self.disk.write(PARTITIONS, f"{ESP_UUID}\n{MIRROR_UUID}\n")

    def update_grub(self) -> None:
        super().update_grub()
        self.boot_tool(["refresh"], "")

    def boot(self) -> Boot:
        loader = grub_script.Grub(self.disk, f"{FIRST_PARTITION}/grub", lambda path: True, self.clock())
        return loader.boot(f"{FIRST_PARTITION}/grub/grub.cfg")

    def mounts(self) -> dict[str, str]:
        return {"/": "zfs"}


class ProxmoxToolSystemdBoot(ProxmoxToolGrub):
    def install(self) -> None:
        super().install()
        self.disk.write(CMDLINE, f"{ROOT_ARGUMENT} {self.machine.arguments}\n")

    def _first_line(self, path: str) -> str:
        return (self.disk.read(path) or "").partition("\n")[0]

    def fill(self, partition: str) -> Completed:
        if self.disk.read(CMDLINE) is None:
            options = " ".join(w for w in self._first_line("/proc/cmdline").split() if "initrd=" not in w)
        elif "root=" in self._first_line(CMDLINE):
            options = self._first_line(CMDLINE)
        else:
            return Completed(1, "", f"No root= parameter in {CMDLINE} found!")
        for release in self.releases():
            folder = f"/EFI/proxmox/{release}"
            self.disk.write(f"{partition}{folder}/vmlinuz-{release}", release)
            self.disk.write(
                f"{partition}/loader/entries/proxmox-{release}.conf",
                f"title    Proxmox Virtual Environment\nversion  {release}\noptions  {options}\n"
                f"linux    {folder}/vmlinuz-{release}\ninitrd   {folder}/initrd.img-{release}\n",
            )
        pinned = self._first_line("/etc/kernel/next-boot-pin")
        pinned = pinned or self._first_line("/etc/kernel/proxmox-boot-pin")
        default = f"{pinned}.conf" if pinned else "*"
        self.disk.write(f"{partition}/loader/loader.conf", f"default proxmox-{default}\n")
        return Completed(0)

    def boot(self) -> Boot:
        return systemd_boot.start(self.disk, FIRST_PARTITION)
