"""GRUB as Debian, Ubuntu and Proxmox set it up: shell settings, from which grub.cfg is generated.

Each change is a drop-in of its own, so the administrator's files are never edited.
"""

import re
import shlex

from remediate.boot import grub_menu
from remediate.boot.base import Entry, Rendering, Trial, TrialPlan
from remediate.boot.grub_trial import GrubChain
from remediate.model import Args, BootArguments, Refused, Snapshot, cmdline
from remediate.model.boot_state import GrubSettings
from remediate.model.steps import Generate, Step, Write
from remediate.util import templates

SETTINGS, DROP_INS, MENU = "/etc/default/grub", "/etc/default/grub.d/", "/boot/grub/grub.cfg"
STRAY_CHARACTERS = {
    "\r": "CRLF line endings",
    "\ufeff": "a byte-order mark",
    "[\u201c\u201d\u2018\u2019]": "typographic quotes",
    "\u00a0": "a no-break space",
    "[\u2013\u2014]": "a typographic dash",
}
# What the generator adds by itself, whatever the settings say.
GENERATED_KEYS = ("root", "ro", "rw", "rootflags", "boot", "panic", "vt.handoff")


class DebianGrub(GrubChain):
    name = "grub"

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot, "/boot/grub")
        self.settings = snapshot.boot.grub_settings or GrubSettings(error="they were not read")

    def booted_this_node(self) -> bool:
        family = {self.snapshot.distribution.id, *self.snapshot.distribution.like}
        # Only GRUB and its kin pass BOOT_IMAGE; files alone may be left from another life.
        started_by_grub = any(cmdline.key(arg) == "BOOT_IMAGE" for arg in self.snapshot.booted)
        has_menu = MENU in (*self.files, *self.boot.unreadable)
        installed = has_menu and "grub-mkconfig" in self.boot.tools
        return started_by_grub and installed and bool(family & {"debian", "ubuntu"})

    def check(self) -> None:
        self._check_settings()
        self.next_boot()

    def _check_settings(self) -> None:
        variables = {
            "GRUB_CMDLINE_LINUX": self.settings.linux,
            "GRUB_CMDLINE_LINUX_DEFAULT": self.settings.linux_default,
        }
        for pattern, stray in STRAY_CHARACTERS.items():
            if self.settings.error or re.search(pattern, "".join(variables.values())):
                self._refuse_stray(pattern, stray)
        if self.settings.error:
            raise _bad_settings(f"the shell cannot read GRUB's settings ({self.settings.error})")
        for name, value in variables.items():
            if "\n" in value:
                raise _bad_settings(f"{name} has a newline in it, which cuts the kernel's command line short")
            if not grub_menu.reads_whole(value):
                stray = "a bare `;` or `#`, or an unclosed quote"
                raise _bad_settings(f"{name} has {stray}, which cuts it short")

    def _refuse_stray(self, pattern: str, stray: str) -> None:
        for path, text in self.files.items():
            if path == SETTINGS or path.startswith(DROP_INS):
                for number, line in enumerate(text.split("\n"), 1):
                    if re.search(pattern, line) and not line.lstrip().startswith("#"):
                        raise _bad_settings(f"{path} has {stray} on line {number}")

    def next_boot(self) -> Entry:
        entry = self._default(self.files.get(MENU, ""))
        return Entry(kernel=entry.kernel, args=entry.args)

    def _default(self, script: str) -> grub_menu.MenuItem:
        entry = grub_menu.default_entry(script, self.environment())
        if entry is None:
            evidence = f"{MENU} is unreadable or has no entries"
            raise Refused("boot-settings", evidence, "Run `sudo update-grub`.")
        if not entry.image:
            raise Refused(
                "boot-settings",
                f"GRUB's default entry, {entry.title!r}, is not Linux, so a reboot would not come back",
                "Make this system the default with GRUB_DEFAULT or `grub-set-default`.",
            )
        return entry

    def configured(self) -> Args:
        self._check_settings()
        wanted = grub_menu.words_of(f"{self.settings.linux} {self.settings.linux_default}")
        entry = self.next_boot().args
        return (*(arg for arg in entry if cmdline.key(arg) in GENERATED_KEYS and arg not in wanted), *wanted)

    def rendering(self, arguments: BootArguments) -> Rendering | None:
        drop_in = self._drop_in(arguments)
        files = {drop_in.path: drop_in.content or ""}
        return Rendering(argv=("grub-mkconfig",), folder="/etc/default", files=files)

    def trial(self, trial: Trial, rendered: str) -> TrialPlan:
        default = self._default(rendered)
        unmet = trial.arguments.unmet(default.args)
        if unmet:
            raise Refused(
                "boot-settings",
                f"GRUB's default entry, {default.title!r}, does not follow {SETTINGS}: {unmet[0]}",
                "Edit that entry by hand, or make a generated entry the default.",
            )
        alike = (e for e in (default, *grub_menu.parse_menu(rendered).entries()) if e.args == default.args)
        # An image without a version, such as /vmlinuz, is taken to be the running one.
        entry = next((e for e in alike if e.kernel in (self.snapshot.kernel, None)), None)
        if entry is None:
            raise Refused(
                "boot-settings",
                f"the running kernel, {self.snapshot.kernel}, is no longer in GRUB's menu",
                "Reboot into an installed kernel, then run this again.",
            )
        return self.plan_trial(trial, entry.body, entry.args)

    def keep(self, arguments: BootArguments) -> tuple[Step, ...]:
        # Not update-grub, which overwrites the menu in place: a full disk or a power cut would truncate it.
        check = ("grub-script-check",)
        menu = Generate(path=MENU, argv=("grub-mkconfig",), check=check, must_contain=("menuentry ",))
        return self._drop_in(arguments), menu

    def _drop_in(self, arguments: BootArguments) -> Write:
        written = grub_menu.spellings(f"{self.settings.linux} {self.settings.linux_default}")
        leaving = arguments.add + arguments.remove
        # Added words are taken out first, so that they stand once even if someone adds them too.
        spellings = [arg for arg in written if grub_menu.meaning(arg) in leaving]
        spellings += map(grub_menu.quote, leaving)
        content = templates.render(
            "grub-arguments.cfg.j2",
            drop=[shlex.quote(spelling) for spelling in dict.fromkeys(spellings)],
            add=shlex.quote(" ".join(map(grub_menu.quote, arguments.add))) if arguments.add else None,
            in_front=cmdline.INIT_SEPARATOR in written,
        )
        return Write(path=self._drop_in_path(), content=content, replaces="")

    def _drop_in_path(self) -> str:
        """A name that sorts after every other, since vendors' drop-ins overwrite the variables."""
        names = [path[len(DROP_INS) :] for path in self.files if path.startswith(DROP_INS)]
        numbers = [int(found) for name in names for found in re.findall(r"^z+-remediate-(\d+)\.cfg$", name)]
        name = f"zz-remediate-{max(numbers, default=0) + 1:03}.cfg"
        while any(name < other < "{" for other in names):
            name = "z" + name
        return DROP_INS + name


def _bad_settings(evidence: str) -> Refused:
    next_step = "Correct that, check that `sudo update-grub` succeeds, and run this again."
    return Refused("boot-settings", evidence, next_step)
