"""Runs GRUB script: enough of it for a generated menu and a custom.cfg."""

import re
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from remediate.sim.disk import Disk
from remediate.sim.loaders.base import ESP_UUID, Boot, Restart, Stranded

Command = list[str]
_TOKEN = re.compile(r"""#[^\n]*|[\n;]|(?:[^\s;"'\\]|\\.|"(?:[^"\\]|\\.)*"|'[^']*')+|["']""", re.DOTALL)
_PIECE = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*"|\$\{?\w+\}?""", re.DOTALL)
_VARIABLE = re.compile(r"(?<!\\)\$(?:\{(\w+)\}|(\w+))")
CLOSERS = {"if": "fi", "for": "done", "menuentry": "}", "submenu": "}", "function": "}"}
IGNORED = ("insmod", "echo", "export", "initrd", "load_video", "gfxmode", "terminal_output", "true")


class ScriptError(Exception):
    pass


@dataclass
class Block:
    head: Command
    body: "list[Command | Block]"


def parse(script: str) -> list[Command | Block]:
    return list(_statements(_commands(script), None))


def _commands(script: str) -> Iterator[Command]:
    command: Command = []
    for token in _TOKEN.findall(script + "\n"):
        if token in ("'", '"'):
            raise ScriptError("unclosed quote")
        if token in ("\n", ";", "{") or (not command and token in ("then", "do")):
            yield from [command] if command else []
            command = []
        elif not token.startswith("#"):
            command.append(token)


def _statements(commands: Iterator[Command], closer: str | None) -> Iterator[Command | Block]:
    for command in commands:
        if command[0] == closer:
            return
        if command[0] in CLOSERS.values():
            raise ScriptError(f"unexpected {command[0]}")
        yield (
            Block(command, list(_statements(commands, CLOSERS[command[0]])))
            if command[0] in CLOSERS
            else command
        )
    if closer:
        raise ScriptError(f"missing {closer}")


class Grub:
    def __init__(self, disk: Disk, prefix: str, can_write: Callable[[str], bool], now: float) -> None:
        self.disk, self.can_write, self.now = disk, can_write, now
        self.variables = {"prefix": prefix, "config_directory": prefix, "menuentry_id_option": "--id"}
        self.menu: list[Block] = []
        self.functions: dict[str, Block] = {}
        self.extra_commands: dict[str, Callable[[], str]] = {}  # each gives the script that it amounts to
        self.loaded: Boot | None = None
        self.started = False

    def boot(self, config: str) -> Boot:
        self._source(config)
        entry = self._choose(self.variables.get("default", "0").split(">"))
        self.variables["chosen"] = self._identity(entry)[-1]
        self._run(entry.body)
        if not self.loaded:
            raise Stranded("GRUB could not load a kernel, and waits at its menu")
        return self.loaded

    def _identity(self, entry: Block) -> list[str]:
        words = self._expand(entry.head)
        return [words[1], *(words[words.index("--id") + 1 :][:1] if "--id" in words else [])]

    def _choose(self, path: list[str]) -> Block:
        if not self.menu:
            raise Stranded("GRUB has no menu, and waits at its prompt")
        named = (e for index, e in enumerate(self.menu) if path[0] in (str(index), *self._identity(e)))
        entry = next(named, self.menu[0])
        if entry.head[0] == "menuentry":
            return entry
        self.menu = []
        self._run(entry.body)
        return self._choose(path[1:] or ["0"])

    def _source(self, path: str) -> None:
        self._script(path, self.disk.read(path) or "")

    def _script(self, origin: str, script: str) -> None:
        try:
            self._run(parse(script))
        except ScriptError as error:
            raise Stranded(f"{origin}: {error}") from None

    def _run(self, statements: list[Command | Block]) -> None:
        for statement in statements:
            if self.started:
                return
            if not isinstance(statement, Block):
                self._execute(self._expand(statement))
            elif statement.head[0] == "if":
                self._branch(statement)
            elif statement.head[0] == "for":
                for value in self._expand(statement.head[3:]):
                    self.variables[statement.head[1]] = value
                    self._run(statement.body)
            elif statement.head[0] == "function":
                self.functions[statement.head[1]] = statement
            else:
                self.menu.append(statement)

    def _branch(self, block: Block) -> None:
        taken, chosen = self._execute(self._expand(block.head[1:])), []
        for statement in block.body:
            if not isinstance(statement, Block) and statement[0] in ("elif", "else"):
                if taken:
                    break
                taken = statement[0] == "else" or self._execute(self._expand(statement[1:]))
            elif taken:
                chosen.append(statement)
        self._run(chosen)

    def _expand(self, command: Command) -> Command:
        def values(text: str) -> str:
            return _VARIABLE.sub(lambda match: self.variables.get(match.group(1) or match.group(2), ""), text)

        def piece(match: re.Match[str]) -> str:
            text = match.group()
            if text[0] == '"':
                return shlex.quote(re.sub(r'\\([$"\\])', r"\1", values(text[1:-1])))
            return " ".join(map(shlex.quote, values(text).split())) if text[0] == "$" else text

        return shlex.split(" ".join(_PIECE.sub(piece, word) for word in command))

    def _execute(self, command: Command) -> bool:
        name, *arguments = command or ["true"]
        if name == "[":
            return self._test(arguments[:-1])
        if name == "set" or "=" in name:
            variable, _, value = command[-1].partition("=")
            self.variables[variable] = value
        elif name in ("load_env", "save_env"):
            return self._environment(name, arguments)
        elif name == "source":
            self._source(arguments[0])
        elif name == "search" and arguments[-1] == ESP_UUID:
            self.variables[next(a for a in arguments if a.startswith("--set="))[6:]] = "esp"
        elif command == ["insmod", "datehook"]:
            fields = ("YEAR", "MONTH", "DAY", "HOUR", "MINUTE")
            self.variables.update(zip(fields, map(str, time.gmtime(self.now)), strict=False))
        elif name == "linux":
            self._load_kernel(arguments[0], arguments[1:])
        elif name == "boot":
            self.started = self.loaded is not None
        elif name == "reboot":
            raise Restart
        elif name in self.functions:
            self._run(self.functions[name].body)
        elif name in self.extra_commands:
            self._script(name, self.extra_commands[name]())
        return name in IGNORED

    def _load_kernel(self, image: str, words: list[str]) -> None:
        release = image.rpartition("vmlinuz-")[2]
        if self.disk.read(f"/boot/vmlinuz-{release}") is not None:
            quoted = (f'"{word}"' if " " in word else word for word in words)
            self.loaded = Boot(release, " ".join([f"BOOT_IMAGE={image}", *quoted]))

    def _test(self, words: list[str]) -> bool:
        for joiner, combine in ("-o", any), ("-a", all):
            if joiner in words:
                at = words.index(joiner)
                return combine((self._test(words[:at]), self._test(words[at + 1 :])))
        if len(words) == 3:
            return (words[0] == words[2]) == (words[1] == "=")
        if len(words) == 2:
            content = self.disk.read(_path(words[1]))
            tests = {"-z": not words[1], "-n": bool(words[1]), "-f": content is not None, "-s": bool(content)}
            return tests[words[0]]
        return bool(words and words[0])

    def _environment(self, action: str, arguments: list[str]) -> bool:
        named = arguments[:1] == ["-f"]
        path = _path(arguments[1]) if named else self.variables["prefix"] + "/grubenv"
        names, block = arguments[2 * named :], self.disk.read(path) or ""
        if len(block) != 1024 or not block.startswith("# GRUB Environment Block\n"):
            return False
        stored = read_env_block(block)
        if action == "load_env":
            self.variables.update({name: stored[name] for name in stored if name in names or not names})
        elif self.can_write(path):
            saved = {name: self.variables.get(name, "") for name in names}
            self.disk.write(path, env_block({**stored, **saved}))
        return action == "load_env" or self.can_write(path)


def read_env_block(block: str) -> dict[str, str]:
    return {name: re.sub(r"\\(.)", r"\1", value) for name, value in re.findall(r"(?m)^(\w+)=(.*)$", block)}


def env_block(variables: dict[str, str]) -> str:
    lines = "".join(f"{name}={value}\n" for name, value in variables.items()).replace("\\", "\\\\")
    return f"# GRUB Environment Block\n{lines}".ljust(1024, "#")


def _path(name: str) -> str:
    return name.replace("(esp)", "/boot/efi")
