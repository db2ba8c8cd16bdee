"""GRUB as RHEL, its rebuilds and Fedora set it up: an entry for each kernel, read by `blscfg`.

The files are those that `grubby --update-kernel=ALL` edits. grubby itself is not run: it writes in
place, and adding one `pci=` or `console=` argument drops all the others.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from remediate.boot import argument_text, grub_menu, grub_settings
from remediate.boot.argument_text import GRUB, LINES, Edit
from remediate.boot.base import Entry, Trial, TrialPlan
from remediate.boot.grub_settings import SETTINGS
from remediate.boot.grub_trial import GrubChain
from remediate.boot.loader_entries import CMDLINE, VENDOR_CMDLINE, EntryChain, LoaderEntry, version_key
from remediate.model import Args, BootArguments, Refused, Snapshot, Write, cmdline

FOLDER, ENTRIES = "/boot/grub2", "/boot/loader/entries/"
BLSCFG = re.compile(r"(?m)^[ \t]*blscfg[ \t]*$")
VARIABLE = re.compile(r"(?<!\\)\$(\w+)")


class GrubBls(GrubChain, EntryChain):
    name = "grub-bls"
    syntax = GRUB

    def __init__(self, snapshot: Snapshot) -> None:
        files = snapshot.boot.files
        # Under UEFI, RHEL 8 has the menu on the ESP. Later releases have only a stub there.
        menus = (path for path in files if snapshot.boot.uefi and re.match(r"/boot/efi/.*/grub\.cfg$", path))
        on_esp = sorted(
            (path.removesuffix("/grub.cfg") for path in menus if BLSCFG.search(files[path])),
            key=lambda folder: (
                not folder.endswith(f"/{snapshot.distribution.id}"),
                folder.endswith("/BOOT"),
            ),
        )
        super().__init__(snapshot, next(iter(on_esp), FOLDER))
        self.environment_path = f"{self.folder}/grubenv"

    def booted_this_node(self) -> bool:
        hidden = FOLDER in self.snapshot.boot.unreadable  # only root may look into it
        started_by_grub = bool(cmdline.values(self.snapshot.booted, "BOOT_IMAGE"))
        return started_by_grub and (hidden or bool(BLSCFG.search(self.script)))

    @cached_property
    def entries(self) -> Sequence[LoaderEntry]:
        found = (LoaderEntry(path, text) for path, text in self.files.items() if path.startswith(ENTRIES))
        return sorted(
            (entry for entry in found if entry.value("linux")),
            key=lambda entry: version_key(_identity(entry)),
            reverse=True,
        )

    @cached_property
    def _variables(self) -> dict[str, str]:
        """GRUB's variables. Those in grub.cfg win over grubenv's, except for kernelopts."""
        in_script = dict(re.findall(r'(?m)^[ \t]*set (\w+)="(.*)"[ \t]*$', self.script))
        stored = grub_settings.kernelopts(self.files.get(self.environment_path, ""))
        return {**self.environment(), **in_script, **({"kernelopts": stored} if stored else {})}

    def _expanded(self, text: str) -> str:
        return VARIABLE.sub(lambda match: self._variables.get(match.group(1), ""), text)

    def _options(self, entry: LoaderEntry) -> str:
        return self._expanded(next(iter(entry.values("options")), "$default_kernelopts"))

    def args_of(self, entry: LoaderEntry) -> Args:
        return grub_menu.words_of(self._options(entry))

    def _default(self) -> LoaderEntry:
        self.refuse_unreadable()
        menu = "".join(
            f"menuentry {grub_menu.quote(e.value('title') or e.name)} --id {_identity(e)} {{\n}}\n"
            for e in self.entries
        )
        script = BLSCFG.sub(lambda _: menu, self.script, 1)
        chosen = grub_menu.default_entry(script, self.environment())
        default = next((each for each in self.own_entries if chosen and _identity(each) == chosen.id), None)
        if default is None:
            raise Refused(
                "boot-settings",
                f"GRUB's default entry, {chosen and chosen.title!r}, is none of this system's in {ENTRIES}",
                "Make one of those the default with `grubby --set-default`.",
            )
        return default

    def check(self) -> None:
        settings = self.snapshot.boot.grub_settings
        if settings and (settings.error or "\r" in settings.linux):
            raise _bad_settings(f"the shell cannot read {SETTINGS} ({settings.error or 'CRLF line endings'})")
        default = self._default()
        if len(default.values("options")) > 1 or not grub_menu.reads_whole(self._options(default)):
            stray = "a bare `;` or `#`, an open quote or a second line"
            raise _bad_settings(f"{stray} cuts the options of {default.path} short")
        if self._uses_kernelopts and not self.files.get(self.environment_path, "").startswith("# GRUB"):
            raise _bad_settings(f"{self.environment_path} is missing or damaged")

    def next_boot(self) -> Entry:
        default = self._default()
        return Entry(kernel=self.kernel_of(default), args=self.args_of(default))

    @property
    def _uses_kernelopts(self) -> bool:
        return any(map(_refers_to_kernelopts, self.own_entries))

    @property
    def _is_release_8(self) -> bool:
        """Whether this is RHEL 8, where new entries say $kernelopts and /etc/kernel/cmdline is not read."""
        major = (self.snapshot.distribution.version or "").partition(".")[0]
        return major == "8" and "kernelopts" in self._variables

    def configured(self) -> Args:
        entry = self.next_boot().args
        text = "$kernelopts" if self._is_release_8 else {**self.files, **self.missing_settings()}[CMDLINE]
        wanted = argument_text.args_in(self._expanded(text), LINES, GRUB)
        by_tuned = grub_menu.words_of(self._expanded("$tuned_params"))
        return cmdline.extended(wanted, [arg for arg in by_tuned if arg in entry and arg not in wanted])

    def missing_settings(self) -> dict[str, str]:
        if self._is_release_8 or CMDLINE in self.files:
            return {}
        # As written, so that tuned's variable stays a variable.
        options = self._default().value("options").replace("$kernelopts", self._expanded("$kernelopts"))
        return {CMDLINE: self.files.get(VENDOR_CMDLINE, options + "\n")}

    def edited_settings(self, files: Mapping[str, str], edit: Edit) -> dict[str, str]:
        # In this order: grub2-mkconfig overwrites an /etc/kernel/cmdline that is older than the settings.
        edited = {SETTINGS: grub_settings.edited_settings(files[SETTINGS], edit)} if SETTINGS in files else {}
        edited.update(super().edited_settings(files, edit))
        block = files.get(self.environment_path, "")
        if block and (self._uses_kernelopts or grub_settings.kernelopts(block)):
            fallback = self._expanded("$kernelopts")
            edited[self.environment_path] = grub_settings.edited_environment(block, edit, fallback)
        return edited

    def edited_entry(self, entry: LoaderEntry, edit: Edit) -> str:
        if _refers_to_kernelopts(entry):
            written = argument_text.args_in(entry.value("options"), LINES, GRUB)
            # The variable carries the edit, unless a word of the entry's own would override it.
            edit = Edit(edit.drop, tuple(arg for arg in edit.append if cmdline.values(written, arg)))
        return super().edited_entry(entry, edit)

    def keep(self, arguments: BootArguments) -> tuple[Write, ...]:
        for arg in arguments.add:
            if re.search(r"[$`&\\'\"]", arg):
                raise Refused(
                    "boot-settings",
                    f"{arg} would not reach the kernel intact: GRUB or grubby alter $ ` & ' and \\",
                    "Leave that argument out.",
                )
        steps = super().keep(arguments)
        unmet = arguments.unmet(self._after(steps).next_boot().args)
        if unmet:
            raise Refused(
                "boot-settings",
                f"{self._default().path} takes arguments from a variable, such as tuned's: {unmet[0]}",
                "Change them where they are set, for example in the tuned profile, and run this again.",
            )
        return steps

    def _after(self, steps: Sequence[Write]) -> "GrubBls":
        files = {**self.files, **{step.path: step.content for step in steps}}
        boot = self.snapshot.boot.model_copy(update={"files": files})
        return GrubBls(self.snapshot.model_copy(update={"boot": boot}))

    def trial(self, trial: Trial, rendered: str) -> TrialPlan:
        kept, running = self._after(self.keep(trial.arguments)), self.running_entry(self._default())
        body = self._script(running, kept._options(kept._default()))
        plan = self.plan_trial(trial, body, kept.next_boot().args)
        return plan.model_copy(update={"steps": (*self.shield_from_trial(), *plan.steps)})

    def _script(self, entry: LoaderEntry, options: str) -> list[str]:
        """Write the GRUB script that `blscfg` makes of an entry."""
        image = entry.value("linux")
        beside = image.rpartition("/")[0]
        early = [f"{beside}/{name}" for name in self._expanded("$early_initrd").split()]
        initrds = early + self._expanded(" ".join(entry.values("initrd"))).split()
        shared_tree = self._expanded("$devicetree")
        tree = self._expanded(entry.value("devicetree")) or (shared_tree and f"{beside}/{shared_tree}")
        lines = ["load_video", "set gfxpayload=keep", "insmod gzio", f"linux ($root){image} {options}"]
        lines += ["initrd " + " ".join(f"($root){path}" for path in initrds)] if initrds else []
        lines += [f"devicetree ($root){tree}"] if tree else []
        return [f"\t{line}" for line in lines]


def _identity(entry: LoaderEntry) -> str:
    return entry.name.removesuffix(".conf")


def _refers_to_kernelopts(entry: LoaderEntry) -> bool:
    return "kernelopts" in VARIABLE.findall(entry.value("options"))


def _bad_settings(evidence: str) -> Refused:
    next_step = "Correct that, check `grubby --info=DEFAULT`, and run this again."
    return Refused("boot-settings", evidence, next_step)
