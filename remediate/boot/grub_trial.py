"""A trial boot under any GRUB that sources custom.cfg.

`grub-reboot` is not used: where GRUB cannot write, its choice repeats for ever. Our script starts
the trial only after it has seen its own flag cleared on disk, so a failed write boots the old entry.
"""

import re
from collections.abc import Sequence
from datetime import datetime, timezone

from remediate.boot import grub_menu
from remediate.boot.base import BootChain, Fallback, Trial, TrialPlan
from remediate.model import Args, Refused, Snapshot, Write
from remediate.model.boot_state import GrubStorage
from remediate.util import templates

FLAG, FLAG_FILE, ESP = "remediate_trial", "remediate.env", "/boot/efi"
WRITABLE_FILESYSTEMS = ("ext2", "fat", "xfs")  # GRUB calls ext3 and ext4 ext2


class GrubChain(BootChain):
    def __init__(self, snapshot: Snapshot, folder: str) -> None:
        super().__init__(snapshot)
        self.boot = snapshot.boot
        self.folder = folder  # GRUB's prefix
        self.custom_path = f"{folder}/custom.cfg"
        self.script = self.files.get(f"{folder}/grub.cfg", "")
        self.writable_folder = next((place for place in (folder, ESP) if self._can_write(place)), None)
        self.flag_path = f"{self.writable_folder or folder}/{FLAG_FILE}"

    def _can_write(self, folder: str) -> bool:
        storage = self.boot.grub_storage.get(folder, GrubStorage())
        findable = folder != ESP or bool(re.fullmatch(r"[0-9A-Fa-f-]+", storage.fs_uuid or ""))
        return storage.abstraction == "" and storage.fs in WRITABLE_FILESYSTEMS and findable

    def fallback(self) -> Fallback:
        if "custom.cfg" not in self.script:
            return "none"
        if self.writable_folder:
            return "one-shot"
        # Secure Boot keeps GRUB from loading the module that reads the clock.
        return "expiring" if self.boot.clock and not self.boot.secure_boot else "none"

    def environment(self) -> dict[str, str]:
        return grub_menu.parse_environment(self.files.get(f"{self.folder}/grubenv", ""))

    def foreign_one_shot(self) -> str | None:
        return self.environment().get("next_entry") or None

    def trial_unused(self, trial_id: str) -> bool:
        return self._flag().get(FLAG) == trial_id

    def trial_expired(self) -> bool:
        deadline = self._flag().get("remediate_deadline", "")
        return deadline.isdigit() and (self.boot.clock or 0) > int(deadline) - 60

    def _flag(self) -> dict[str, str]:
        return grub_menu.parse_environment(self.files.get(self.flag_path, ""))

    def plan_trial(self, trial: Trial, body: Sequence[str], args: Args) -> TrialPlan:
        """Plan a trial of the menu entry whose script is `body`, and which boots with `args`."""
        custom = self.files.get(self.custom_path, "")
        if self.custom_path in self.boot.unreadable:
            evidence = f"{self.custom_path} cannot be read"
            raise Refused("boot-settings", evidence, "Repair or remove that file.")
        flag, moments = {FLAG: trial.id}, []
        if not self.writable_folder:
            flag["remediate_deadline"] = str((self.boot.clock or 0) + trial.valid_seconds)
            moments = _moments(self.boot.clock or 0, trial.valid_seconds)
        script = templates.render(
            "grub-trial.cfg.j2",
            trial=trial.id,
            body=[_guarded(line, trial.guard_args) for line in body if not _has_lasting_effect(line)],
            esp_uuid=self.boot.grub_storage[ESP].fs_uuid if self.writable_folder == ESP else None,
            moments=moments,
        )
        content = custom + ("\n" if custom and not custom.endswith("\n") else "") + script
        cleared = Write(path=self.flag_path, content=grub_menu.environment_block({}))
        return TrialPlan(
            steps=(
                Write(path=self.custom_path, content=content, replaces=custom, merge="lines", mode=0o600),
                Write(path=self.flag_path, content=grub_menu.environment_block(flag), merge="discard"),
            ),
            args=args,
            disarm=None if self.writable_folder else cleared,
        )


def _has_lasting_effect(line: str) -> bool:
    """Whether a line outlasts its boot: by saving the trial as default, or making the menu wait for a key."""
    return line.strip() in ("savedefault", "recordfail", "initrdfail")


def _guarded(line: str, guard_args: Args) -> str:
    if not grub_menu.LINUX.match(line):
        return line
    written = grub_menu.spellings(line)
    end = written.index("--") if "--" in written else len(written)
    return "\t" + " ".join([*written[:end], *map(grub_menu.quote, guard_args), *written[end:]])


def _moments(start: int, seconds: int) -> list[str]:
    """The minutes, or for a long wait the hours, in which the trial may boot, as GRUB's clock spells them."""
    by_hour = seconds > 3600
    step = 3600 if by_hour else 60
    times = (datetime.fromtimestamp(t, timezone.utc) for t in range(start, start + seconds + step, step))
    return [f"{t.year}-{t.month}-{t.day}-{t.hour}" + ("" if by_hour else f"-{t.minute}") for t in times]
