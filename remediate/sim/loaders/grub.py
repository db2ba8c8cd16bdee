"""GRUB as Ubuntu sets it up."""

from remediate.agent.process import Completed
from remediate.sim.loaders import grub_script
from remediate.sim.loaders.base import ESP_UUID, ROOT_ARGUMENT, Boot, Loader, Tool

HEADER = """if [ -s $prefix/grubenv ]; then
  load_env
fi
if [ "${{next_entry}}" ] ; then
   set default="${{next_entry}}"
   set next_entry=
   save_env next_entry
   set boot_once=true
else
   set default="{default}"
fi
function savedefault {{
  if [ -z "${{boot_once}}" ]; then
    saved_entry="${{chosen}}"
    save_env saved_entry
  fi
}}
"""
FOOTER = """if [ -f  ${config_directory}/custom.cfg ]; then
  source ${config_directory}/custom.cfg
fi
"""
VARIABLES = ("GRUB_DEFAULT", "GRUB_SAVEDEFAULT", "GRUB_CMDLINE_LINUX", "GRUB_CMDLINE_LINUX_DEFAULT")


class Grub(Loader):
    """What every distribution's GRUB can do with the disks."""

    def can_write(self, path: str) -> bool:
        return self.machine.boot_storage == "plain" or path.startswith("/boot/efi")

    def probe(self, arguments: list[str], stdin: str) -> Completed:
        target, folder = arguments
        on_esp = folder == "/boot/efi"
        answers = {
            "abstraction": "" if self.can_write(folder) else "lvm",
            "fs": "fat" if on_esp else "ext2",
            "fs_uuid": ESP_UUID,
        }
        return Completed(0, answers[target.removeprefix("--target=")] + "\n")


class DebianGrub(Grub):
    def install(self) -> None:
        settings = f'GRUB_DEFAULT=0\nGRUB_CMDLINE_LINUX_DEFAULT="{self.machine.arguments}"\n'
        settings += 'GRUB_CMDLINE_LINUX=""\n'
        self.disk.write("/etc/default/grub", settings)
        self.disk.write("/boot/grub/grubenv", grub_script.env_block({}))

    def add_kernel(self, release: str) -> None:
        self.disk.write(f"/boot/vmlinuz-{release}", release)
        self.update_grub()

    def update_grub(self) -> None:
        menu = self.mkconfig([], "")
        if menu.ok:
            self.disk.write("/boot/grub/grub.cfg", menu.stdout)

    def boot(self) -> Boot:
        loader = grub_script.Grub(self.disk, "/boot/grub", self.can_write, self.clock())
        return loader.boot("/boot/grub/grub.cfg")

    def tools(self) -> dict[str, Tool]:
        return {"grub-mkconfig": self.mkconfig, "grub-script-check": script_check, "grub-probe": self.probe}

    def mkconfig(self, arguments: list[str], stdin: str) -> Completed:
        read = self.read_settings("printf '%s\\0' " + " ".join(f'"${name}"' for name in VARIABLES))
        if not read.ok:
            return read
        default, remember, linux, linux_default = read.stdout.split("\0")[:4]
        releases = self.releases()

        def entry(release: str, kind: str) -> str:
            words = f"recovery {linux}" if kind == "recovery" else f"{linux} {linux_default} $vt_handoff"
            identity = "gnulinux-simple" if kind == "simple" else f"gnulinux-{release}-{kind}"
            saving = "\tsavedefault\n" if remember == "true" and kind != "recovery" else ""
            return (
                f"menuentry 'Ubuntu ({identity})' --class ubuntu $menuentry_id_option '{identity}' {{\n"
                f"{saving}\tlinux\t/vmlinuz-{release} {ROOT_ARGUMENT} ro {words}\n"
                f"\tinitrd\t/initrd.img-{release}\n}}\n"
            )

        advanced = "".join(entry(release, kind) for release in releases for kind in ("advanced", "recovery"))
        return Completed(
            0,
            HEADER.format(default="${saved_entry}" if default == "saved" else default or "0")
            + entry(releases[0], "simple")
            + f"submenu 'Advanced options' $menuentry_id_option 'gnulinux-advanced' {{\n{advanced}}}\n"
            + FOOTER,
        )


def script_check(arguments: list[str], stdin: str) -> Completed:
    try:
        grub_script.parse(stdin)
    except grub_script.ScriptError as error:
        return Completed(1, "", f"syntax error: {error}")
    return Completed(0)
