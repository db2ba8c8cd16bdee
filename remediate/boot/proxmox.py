"""Proxmox: GRUB as on Debian, or either loader on partitions that `proxmox-boot-tool` fills.

Those partitions are not mounted, so their entries are inferred from the settings. The tool's one-shot
picks a kernel, not arguments, and only a boot that succeeds clears it: there is no trial.
"""

from remediate.boot import argument_text, grub_menu, guard
from remediate.boot.argument_text import KERNEL, Edit
from remediate.boot.base import BootChain, Entry, Fallback
from remediate.boot.debian_grub import DebianGrub
from remediate.boot.loader_entries import CMDLINE, edit_to_undo, version_key
from remediate.boot.systemd_boot import started_by_systemd_boot
from remediate.model import Args, BootArguments, JournalEntry, Refused, Snapshot, cmdline
from remediate.model.steps import Refresh, Step, Write

PARTITIONS = "/etc/kernel/proxmox-boot-uuids"
PIN, NEXT_BOOT_PIN = "/etc/kernel/proxmox-boot-pin", "/etc/kernel/next-boot-pin"
REFRESH = Refresh(argv=("proxmox-boot-tool", "refresh"))
FIRST_LINE = argument_text.spans_of(r"\A(?P<args>[^\n]*)")  # the tool reads no further


def _tool_is_set_up(snapshot: Snapshot) -> bool:
    boot = snapshot.boot
    return "proxmox-boot-tool" in boot.tools and PARTITIONS in (*boot.files, *boot.unreadable)


def _pinned(snapshot: Snapshot, path: str) -> str | None:
    return snapshot.boot.files.get(path, "").partition("\n")[0].strip() or None


def _default_kernel(snapshot: Snapshot) -> str | None:
    return _pinned(snapshot, PIN) or max(snapshot.boot.kernels, key=version_key, default=None)


class ProxmoxGrub(DebianGrub):
    """An installation whose GRUB reads /boot/grub, as on ext4 or XFS."""

    def booted_this_node(self) -> bool:
        return super().booted_this_node() and "proxmox-boot-tool" in self.snapshot.boot.tools

    def foreign_one_shot(self) -> str | None:
        return _pinned(self.snapshot, NEXT_BOOT_PIN) or super().foreign_one_shot()


class ProxmoxToolGrub(ProxmoxGrub):
    name = "proxmox-boot-tool (grub)"

    def booted_this_node(self) -> bool:
        return _tool_is_set_up(self.snapshot) and bool(cmdline.values(self.snapshot.booted, "BOOT_IMAGE"))

    def next_boot(self) -> Entry:
        self._check_settings()
        wanted = grub_menu.words_of(f"{self.settings.linux} {self.settings.linux_default}")
        booted = guard.without_guard(self.snapshot)
        # The generator starts with the root filesystem, `ro`, and on btrfs the subvolume.
        generated = booted[: booted.index("ro") + 1] if "ro" in booted else ()
        following = booted[len(generated) :][:1]
        subvolume = [arg for arg in following if arg.startswith("rootflags=") and arg not in wanted]
        return Entry(kernel=_default_kernel(self.snapshot), args=(*generated, *subvolume, *wanted))

    def configured(self) -> Args:
        return self.next_boot().args

    def fallback(self) -> Fallback:
        return "none"

    def keep(self, arguments: BootArguments) -> tuple[Step, ...]:
        # /boot/grub too: where the tool was set up later, the firmware may still start that one.
        return *super().keep(arguments), REFRESH


class ProxmoxToolSystemdBoot(BootChain):
    name = "proxmox-boot-tool (systemd-boot)"

    def booted_this_node(self) -> bool:
        return _tool_is_set_up(self.snapshot) and started_by_systemd_boot(self.snapshot)

    def check(self) -> None:
        self.next_boot()

    def next_boot(self) -> Entry:
        args = argument_text.args_in(self.files.get(CMDLINE, ""), FIRST_LINE, KERNEL)
        if not cmdline.values(args, "root"):
            # Without the file, the tool copies /proc/cmdline, and no rollback could take an argument out.
            raise Refused(
                "boot-settings",
                f"{CMDLINE} is missing, or has no root= on its first line",
                "Put all the kernel's arguments on that line, and run `proxmox-boot-tool refresh`.",
            )
        return Entry(kernel=_default_kernel(self.snapshot), args=args)

    def fallback(self) -> Fallback:
        return "none"

    def foreign_one_shot(self) -> str | None:
        in_firmware = self.snapshot.boot.loader_variables.get("LoaderEntryOneShot")
        return _pinned(self.snapshot, NEXT_BOOT_PIN) or in_firmware or None

    def keep(self, arguments: BootArguments) -> tuple[Step, ...]:
        return self._write(Edit.making(arguments)), REFRESH

    def cleanup_steps(self, change: JournalEntry) -> tuple[Write, ...]:
        edit = edit_to_undo(change, self.snapshot.journal.changes)
        return (self._write(edit),) if CMDLINE in self.files else ()

    def _write(self, edit: Edit) -> Write:
        text = self.files[CMDLINE]
        content = argument_text.edited(text, FIRST_LINE, KERNEL, edit)
        return Write(path=CMDLINE, content=content, replaces=text, merge="sweep")
