"""Spell advice as commands that work when pasted, for each way in which the user may have started us."""

import re
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from remediate.agent.secrecy import MASK, is_secret, masked, secrets_in
from remediate.model.advice import (
    DEPLOYS,
    STATUS,
    Action,
    Advice,
    AnyAdvised,
    Command,
    Parts,
    flattened,
    in_words,
)
from remediate.util.programs import full_path, program
from remediate.util.templates import shipped

TARGET, IMAGE = "p2p_rollback_to", "p2p_image"
NEED_NO_PLAN = ("verify", "verify-cluster", "roll-back")  # these measure, or undo what they name
SUBCOMMANDS = {
    "repair": ["fix"],
    "pin-driver": ["fix"],
    "record-baseline": ["fix", "--baseline"],
    "verify": ["verify"],
    "roll-back": ["undo"],
    "remove-locks": ["locks", "--remove"],
}


class Commands(ABC):
    """Turns actions into the commands of one front end."""

    def spell(self, advice: Parts) -> Advice:
        """Return the advice as text and commands. The text is never touched."""
        adapted = (self._adapt(each) if isinstance(each, Command) else each for each in flattened(advice))
        return in_words(tuple(adapted), self._clause)

    def spell_all(self, records: Iterable[AnyAdvised]) -> list[AnyAdvised]:
        return [each.with_advice(self.spell(each.advice)) for each in records]

    def _clause(self, action: Action) -> Parts:
        is_repeat = action.kind == "again" and not action.settings
        return "run ", Command(line=self.command(action)), " again" if is_repeat else ""

    def _adapt(self, command: Command) -> Parts:
        return command

    @abstractmethod
    def command(self, action: Action) -> str:
        """Return the command line that takes an action."""


@dataclass(frozen=True)
class LocalCommands(Commands):
    """The `remediate` command, on the machine that the advice is about."""

    words: Sequence[str]  # the subcommand that is running, and its operands
    data: Sequence[str] = ()
    has_sudo: bool = True  # Proxmox, for one, has not
    program: str = "remediate"
    # For a machine that is not the one whose shell gets the commands:
    selection: Sequence[str] = ()  # the options that name it
    reboot: Sequence[str] = ()  # the subcommand that reboots it
    elsewhere: str = ""  # the remark after any other command

    @classmethod
    def in_this_shell(cls, words: Sequence[str], data: Sequence[str] = ()) -> "LocalCommands":
        return cls(tuple(words), _passed_on(data), shutil.which("sudo") is not None, program("remediate"))

    def command(self, action: Action) -> str:
        if action.kind == "reboot":
            return self._own(self.reboot) if self.reboot else "sudo reboot" if self.has_sudo else "reboot"
        if action.kind == "verify-cluster":
            return f"{program('pyinfra')} INVENTORY {_deploy_file(DEPLOYS[action.kind], ())}"
        words = list(SUBCOMMANDS.get(action.kind, self.words))
        data = [*_without(self.data, *_not_passed_on(action)), *action.settings]
        if action.kind == "pin-driver":
            data.insert(0, "p2p_driver=hold")
        if action.kind == "remove-locks":
            data = list(self.data)
        if action.kind == "roll-back":
            words += [each.partition("=")[2] for each in action.settings if _key(each) == TARGET]
            data = _without(data, TARGET)
        images = [each.partition("=")[2] for each in data if _key(each) == IMAGE]
        if images and words[0] in ("fix", "verify"):
            words, data = [*words, "--image", images[-1]], _without(data, IMAGE)
        return self._own([*words, *_data_options(data)])

    def _own(self, words: Sequence[str]) -> str:
        return f"{self.program} {_joined([*words, *self.selection])}"

    def _adapt(self, command: Command) -> Parts:
        def in_this_shell(stage: str) -> str:
            name, space, rest = stage.partition(" ")
            if name == "sudo" and not self.has_sudo:
                return in_this_shell(rest)
            if stage.startswith("sudo remediate "):  # sudo has a PATH of its own
                return f"sudo {full_path('remediate')} {rest.partition(' ')[2]}"
            return f"{self.program}{space}{rest}" if name == "remediate" else stage

        if command == STATUS:
            return Command(line=self._own(["status"]))
        return Command(line=" | ".join(map(in_this_shell, command.line.split(" | ")))), self.elsewhere


@dataclass(frozen=True)
class Deploys(Commands):
    """pyinfra, with an inventory."""

    inventory: str
    operations: Sequence[str]
    options: Sequence[str] = ()  # those that say how to connect
    selection: Sequence[str] = ()  # --limit and --exclude, as they were given
    data: Sequence[str] = ()
    repairs: bool = False  # the deploy that is running does all that fix_p2p.py does
    last_run: str | None = None  # what a rollback took `last` to mean, which a repeat keeps to
    hosts: Sequence[str] = ()  # whom the advice is about, if that is not all who were selected

    def about(self, hosts: Sequence[str]) -> "Deploys":
        return replace(self, hosts=hosts)

    def command(self, action: Action) -> str:
        if action.kind == "reboot":
            return "sudo reboot"
        repeats = action.kind == "again" or (action.kind == "repair" and self.repairs)
        operations = self.operations if repeats else [_deploy_file(DEPLOYS[action.kind], self.operations)]
        # What suits one node may harm another. The same command again is safe for all.
        is_repeat = action.kind == "again" and not action.settings
        limits = [word for host in self.hosts for word in ("--limit", host)]
        selection = limits if limits and not is_repeat else self.selection
        if action.kind == "verify-cluster":  # a node needs partners
            selection = self.selection if self.hosts else ()
        is_same = [Path(each).name for each in operations] == [Path(each).name for each in self.operations]
        words = [self.inventory, *operations, *self.options, *selection, *self._settings(action, is_same)]
        return f"{program('pyinfra')} {_joined(words)}"

    def _settings(self, action: Action, is_same_deploy: bool) -> list[str]:
        """Spell the action's settings. A change that the plan in force does not approve is only planned."""
        own = _without(self.data, *_not_passed_on(action))
        has_plan = "p2p_plan" in map(_key, own)
        if action.kind == "again" and self.last_run and not has_plan:
            own.append(f"{TARGET}={self.last_run}")
        adds_settings = bool(set(_without(action.settings, "p2p_reboot")) - set(own))
        keeps_plan = is_same_deploy and not adds_settings
        own = own if keeps_plan else _without(own, "p2p_plan")
        own = own if is_same_deploy else _without(own, "p2p_report")  # which it would overwrite
        needs_new_plan = has_plan and not keeps_plan and (is_same_deploy or action.kind not in NEED_NO_PLAN)
        return _data_options([*_passed_on(own), *action.settings]) + ["--dry"] * needs_new_plan


def _passed_on(data: Iterable[str]) -> tuple[str, ...]:
    """Keep our settings and pyinfra's, masked. Passwords go: without one, a login asks or fails."""
    ours = (each for each in data if re.match(r"p2p_|sim_|ssh_(?!\w*kwargs)", each))
    return tuple(masked(each) for each in ours if not is_secret(_key(each), each))


def _joined(words: Iterable[str]) -> str:
    """Quote words for a shell. A setting with a secret comes from a variable, without which nothing runs."""

    def spelled(word: str) -> str:
        key = _key(word)
        if key.isidentifier() and (MASK in word or any(secrets_in(word))):
            return f'"{key}=${{{key.upper()}:?set it as before}}"'
        return shlex.quote(word)

    return " ".join(map(spelled, words))


def _not_passed_on(action: Action) -> tuple[str, ...]:
    """A loss of hardware is accepted by one run, and its repeats. Only a rollback has a target."""
    if action.kind == "again":
        return action.unset
    return (*action.unset, "p2p_accept_less_hardware", *([] if action.kind == "roll-back" else [TARGET]))


def _deploy_file(name: str, running: Sequence[str]) -> str:
    """Find a deploy's file. The user's own copy comes first, as they may have edited it."""
    places = [*(Path(each).with_name(name) for each in running if each.endswith(".py")), Path("deploy", name)]
    return str(next((path for path in places if path.is_file()), shipped("deploy") / name))


def _key(setting: str) -> str:
    return setting.partition("=")[0]


def _without(settings: Sequence[str], *keys: str) -> list[str]:
    return [setting for setting in settings if _key(setting) not in keys]


def _data_options(settings: Sequence[str]) -> list[str]:
    """Spell settings as options, each once. A later one wins."""
    by_key = {_key(setting): setting for setting in settings}
    return [word for setting in by_key.values() for word in ("--data", setting)]
