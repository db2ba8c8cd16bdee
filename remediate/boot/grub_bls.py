"""GRUB as RHEL, its rebuilds and Fedora set it up: an entry for each kernel, read by `blscfg`.

The files are those that `grubby --update-kernel=ALL` edits. grubby itself is not run: it writes in
place, and adding one `pci=` or `console=` argument drops all the others.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from remediate.boot import argument_text
from remediate.boot.argument_text import GRUB, LINES, Edit, Span, Syntax
from remediate.boot.base import Entry, RefusedSettings, Trial, TrialPlan, with_writes
from remediate.boot.grub import blscfg, environment, words
from remediate.boot.grub.interpreter import Undecidable
from remediate.boot.grub.menu import Choice
from remediate.boot.grub_chain import GrubChain, GrubFolder, started_by_grub
from remediate.boot.loader_entries import CMDLINE, VENDOR_CMDLINE, EntryChain, LoaderEntry
from remediate.model import Args, BootArguments, Snapshot, Write, cmdline
from remediate.model.advice import AGAIN

FOLDER, ENTRIES, VENDORS = "/boot/grub2", "/boot/loader/entries/", "/boot/efi/EFI/"
BLSCFG = re.compile(r"(?m)^[ \t]*blscfg[ \t]*$")
# Other distributions name their folder on the ESP by their id.
VENDOR_FOLDERS = {"rhel": "redhat", "ol": "redhat"}
CORRECT = ("Correct that, check `grubby --info=DEFAULT`, and ", AGAIN, ".")
SETTINGS = "/etc/default/grub"  # edited in place, as this GRUB reads no drop-ins
_ASSIGNMENT = re.compile(
    r"""(?m)^[ \t]*(?:export[ \t]+)?GRUB_CMDLINE_LINUX(?P<default>_DEFAULT)?="""
    r"""(?P<value>(?:"(?:[^"\\]|\\[\s\S])*"|'[^']*'|\\.|[^\s;"'\\])*)"""
)
_DOUBLE_QUOTED = re.compile(r'"(?:[^"\\]|\\[\s\S])*"')
# GRUB's words inside the shell's double quotes.
_IN_SHELL = Syntax(
    re.compile(r"""(?:\$\([^)]*\)|\$\{[^}]*\}|\\"(?:[^\\]|\\[^"])*\\"|'[^']*'|\\.|[^\s\\])+"""),
    lambda spelling: words.meaning(re.sub(r'\\([$`"\\])', r"\1", spelling)),
    words.quote,
)
_IN_ENVIRONMENT = GRUB._replace(meaning=lambda spelling: words.meaning(spelling.replace("\\\\", "\\")))
_KERNELOPTS = argument_text.spans_of(r"^kernelopts=(?P<args>.*)")


def _menu_folder(snapshot: Snapshot) -> str:
    """Under UEFI, RHEL 8 has its menu on the ESP. Later releases have a stub there, which leads to /boot."""
    boot, distribution = snapshot.boot, snapshot.distribution.id or ""
    menus = {
        path.removeprefix(VENDORS).removesuffix("/grub.cfg"): bool(BLSCFG.search(text))
        for path, text in boot.files.items()
        if boot.uefi and path.startswith(VENDORS) and path.endswith("/grub.cfg")
    }
    # Where a system was converted, its former self has left a folder. BOOT only hands over, if it can.
    started = re.findall(r"(?i)\\EFI\\(?!BOOT\\)([^\\]+)\\", boot.firmware_file or "")
    clues = [name.lower() for name in (*started, VENDOR_FOLDERS.get(distribution, distribution))]
    clues += [name.lower() for name in menus if not menus[name] and name != "BOOT"]
    ranked = [name for clue in clues for name in menus if name.lower() == clue]
    own = next(iter(ranked + sorted(menus, key=lambda name: name == "BOOT")), None)
    return VENDORS + own if own and menus[own] else FOLDER


class GrubBls(GrubChain, EntryChain):
    """Edits each kernel's entry and the settings for later ones. A trial goes through custom.cfg."""

    name = "grub-bls"
    syntax = GRUB

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        files = tuple((entry.id, entry.text) for entry in self._entry_files())
        self.folder = GrubFolder(snapshot, _menu_folder(snapshot), files)
        self.environment_path = f"{self.folder.path}/grubenv"

    def booted_this_node(self) -> bool:
        hidden = FOLDER in self.snapshot.boot.unreadable  # only root may look into it
        return started_by_grub(self.snapshot) and (hidden or bool(BLSCFG.search(self.folder.script)))

    def _entry_files(self) -> list[LoaderEntry]:
        return [LoaderEntry(path, text) for path, text in self.files.items() if path.startswith(ENTRIES)]

    @cached_property
    def entries(self) -> Sequence[LoaderEntry]:
        return [entry for entry in self._entry_files() if entry.value("linux")]

    @cached_property
    def _variables(self) -> dict[str, str]:
        with contextlib.suppress(Undecidable):  # that refuses a change, but must not stop a rollback
            return self.folder.setup.variables()
        return self.folder.stored()

    def _expanded(self, text: str) -> str:
        return blscfg.expanded(text, self._variables)

    def _options(self, entry: LoaderEntry) -> str:
        return blscfg.options_of(blscfg.keys_of(entry.text), self._variables)

    def args_of(self, entry: LoaderEntry) -> Args:
        return words.words_of(self._options(entry))

    def _default(self) -> LoaderEntry:
        return self._chosen()[1]

    def _chosen(self) -> tuple[Choice, LoaderEntry]:
        self.refuse_unreadable()
        chosen = self.folder.default()
        default = next((each for each in self.own_entries if chosen and each.id == chosen.entry.id), None)
        if chosen is None or default is None:
            title = chosen and chosen.entry.title
            raise RefusedSettings(
                f"GRUB's default entry, {title!r}, is none of this system's in {ENTRIES}",
                "Make one of those the default with `grubby --set-default`.",
            )
        _refuse_nameless_files(default)
        return chosen, default

    def check(self) -> None:
        settings = self.snapshot.boot.grub_settings
        if settings and (settings.error or "\r" in settings.linux):
            reason = settings.error or "CRLF line endings"
            raise RefusedSettings(f"the shell cannot read {SETTINGS} ({reason})", CORRECT)
        default = self._default()
        if len(default.values("options")) > 1 or not words.reads_whole(self._options(default)):
            stray = "a bare `;` or `#`, an open quote or a second line"
            raise RefusedSettings(f"{stray} cuts the options of {default.path} short", CORRECT)
        if self._uses_kernelopts and not self.files.get(self.environment_path, "").startswith("# GRUB"):
            raise RefusedSettings(f"{self.environment_path} is missing or damaged", CORRECT)

    def next_boot(self) -> Entry:
        chosen, default = self._chosen()
        return Entry(kernel=self.kernel_of(default), args=chosen.args, waits_for=chosen.waits_for)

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
        by_tuned = words.words_of(self._expanded("$tuned_params"))
        return cmdline.extended(wanted, [arg for arg in by_tuned if arg in entry and arg not in wanted])

    def missing_settings(self) -> dict[str, str]:
        if self._is_release_8 or CMDLINE in self.files:
            return {}
        # As written, so that tuned's variable stays a variable.
        options = self._default().value("options").replace("$kernelopts", self._expanded("$kernelopts"))
        return {CMDLINE: self.files.get(VENDOR_CMDLINE, options + "\n")}

    def edited_settings(self, files: Mapping[str, str], edit: Edit) -> dict[str, str]:
        # In this order: grub2-mkconfig overwrites an /etc/kernel/cmdline that is older than the settings.
        edited = {SETTINGS: edited_defaults(files[SETTINGS], edit)} if SETTINGS in files else {}
        edited.update(super().edited_settings(files, edit))
        block = files.get(self.environment_path, "")
        if block and (self._uses_kernelopts or _kernelopts(block)):
            fallback = self._expanded("$kernelopts")
            edited[self.environment_path] = edited_environment(block, edit, fallback)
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
                raise RefusedSettings(
                    f"{arg} would not reach the kernel intact: GRUB or grubby alter $ ` & ' and \\",
                    "Leave that argument out.",
                )
        steps = super().keep(arguments)
        unmet = arguments.unmet(GrubBls(with_writes(self.snapshot, steps)).next_boot().args)
        if unmet:
            raise RefusedSettings(
                f"{self._default().path} takes arguments from a variable, such as tuned's: {unmet[0]}",
                ("Change them where they are set, for example in the tuned profile, and ", AGAIN, "."),
            )
        return steps

    def trial(self, trial: Trial, rendered: str) -> TrialPlan:
        kept = GrubBls(with_writes(self.snapshot, self.keep(trial.arguments)))
        running = self.running_entry(self._default())
        _refuse_nameless_files(running)
        like = next((each for each in self.folder.setup.choices() if each.entry.id == running.id), None)
        if like is None:
            raise RefusedSettings(f"GRUB cannot start the running kernel's entry, {running.path}", CORRECT)
        plan = self.folder.plan_trial(trial, like, kept.next_boot().args, {})
        return plan.model_copy(update={"steps": (*self.shield_from_trial(), *plan.steps)})


def _refuse_nameless_files(entry: LoaderEntry) -> None:
    """For an empty value, `blscfg` writes a path that names the device alone, and so no file."""
    keys = blscfg.keys_of(entry.text)
    for key, values in ("linux", keys.get("linux", [])[:1]), ("initrd", keys.get("initrd", [])):
        if "" in values:
            raise RefusedSettings(f"{entry.path} has an empty `{key}` line, so it may not boot", CORRECT)


def _refers_to_kernelopts(entry: LoaderEntry) -> bool:
    return "kernelopts" in blscfg.VARIABLE.findall(entry.value("options"))


def edited_defaults(text: str, edit: Edit) -> str:
    """Edit GRUB_CMDLINE_LINUX as grubby does, or the _DEFAULT variable where that would override it."""
    quoted = _ASSIGNMENT.sub(_in_double_quotes, text)
    if edit.append and not _spans(quoted, default=False):
        quoted = argument_text.with_line(quoted, 'GRUB_CMDLINE_LINUX=""')
    later = argument_text.args_in(quoted, lambda text: _spans(text, default=True), _IN_SHELL)
    overridden = any(cmdline.values(later, arg) for arg in edit.append)

    def find(text: str) -> list[Span]:
        return _spans(text, default=not overridden) + _spans(text, default=overridden)

    result = argument_text.edited(quoted, find, _IN_SHELL, edit) if find(quoted) else quoted
    return text if result == quoted else result


def _spans(text: str, default: bool) -> list[Span]:
    matches = (match for match in _ASSIGNMENT.finditer(text) if bool(match["default"]) == default)
    return [(match.start("value") + 1, match.end("value") - 1) for match in matches]


def _in_double_quotes(assignment: re.Match[str]) -> str:
    name, value = assignment.group().removesuffix(assignment["value"]), assignment["value"]
    if _DOUBLE_QUOTED.fullmatch(value):
        return name + value
    if re.fullmatch(r"'[^']*'", value):
        return name + '"' + re.sub(r'[$`"\\]', r"\\\g<0>", value[1:-1]) + '"'
    if not re.search(r"""["'\\]""", value):
        return f'{name}"{value}"'
    raise RefusedSettings(
        f"{name.strip()} in {SETTINGS} is put together from several quoted parts",
        ("Write its value as one string in double quotes, and ", AGAIN, "."),
    )


def _kernelopts(block: str) -> str | None:
    return environment.parse(block).get("kernelopts") or None


def edited_environment(block: str, edit: Edit, unset_means: str) -> str:
    """Edit kernelopts in grubenv. The block keeps its size, as GRUB rewrites it in place."""
    body = block.rstrip("#")
    if not _kernelopts(block) and edit.append:
        escaped = unset_means.strip().replace("\\", "\\\\")
        body = argument_text.with_line(re.sub(r"(?m)^kernelopts=\n", "", body), f"kernelopts={escaped}")
    if _KERNELOPTS(body):
        body = argument_text.edited(body, _KERNELOPTS, _IN_ENVIRONMENT, edit)
    room = len(block.encode(errors="surrogateescape")) - len(body.encode(errors="surrogateescape"))
    if room < 0:
        raise RefusedSettings(
            f"the arguments would overflow GRUB's environment block by {-room} bytes",
            "Remove some with `grubby --update-kernel=ALL --remove-args=...`.",
        )
    return body + "#" * room
