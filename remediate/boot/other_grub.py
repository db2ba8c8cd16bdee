"""A GRUB that we do not edit, as on Arch Linux or openSUSE. Its menu still tells what boots next."""

from remediate.boot import grub_menu
from remediate.boot.base import Entry
from remediate.model import Refused, Snapshot, cmdline


def next_boot(snapshot: Snapshot) -> Entry | None:
    """Return None if it cannot be told, and raise Refused if it is not Linux."""
    files = snapshot.boot.files
    folders = [folder for folder in ("/boot/grub", "/boot/grub2") if f"{folder}/grub.cfg" in files]
    if len(folders) != 1 or not cmdline.values(snapshot.booted, "BOOT_IMAGE"):
        return None
    script = files[f"{folders[0]}/grub.cfg"]
    environment = grub_menu.parse_environment(files.get(f"{folders[0]}/grubenv", ""))
    entry = grub_menu.default_entry(script, environment)
    if entry is None or environment.get("next_entry") or "blscfg" in script:
        return None
    if not entry.image:
        raise Refused("boot-settings", f"GRUB's default entry, {entry.title!r}, is not Linux", "")
    return Entry(kernel=entry.kernel, args=entry.args)
