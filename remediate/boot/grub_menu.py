"""Read GRUB script: its words, its menu, and its environment block."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from remediate.model import Args

LINUX = re.compile(r"^\s*linux(?:efi|16)?\s")
_WORD = re.compile(r"""(?:[^\s"'\\;]|\\.|"(?:[^"\\]|\\.)*"|'[^']*')+""", re.DOTALL)
_PIECE = re.compile(r"""\\(.)|"((?:[^"\\]|\\.)*)"|'([^']*)'|(\$\{?\w+\}?)""", re.DOTALL)
ENV_BLOCK_SIZE = 1024


def spellings(line: str) -> list[str]:
    """A command's words as they are written, up to any comment or `;`."""
    words, position = [], 0
    for match in _WORD.finditer(line):
        if line[position : match.start()].strip() or match.group().startswith("#"):
            break
        words.append(match.group())
        position = match.end()
    return words


def reads_whole(line: str) -> bool:
    """Whether a word added to this line would still be part of the command."""
    return spellings(line + " end")[-1:] == ["end"] and "\n" not in line


def meaning(spelling: str) -> str:
    """Unquote a word as GRUB does. Its variables, such as $vt_handoff, count as empty."""

    def unquote(piece: re.Match[str]) -> str:
        escaped, double, single, _ = piece.groups()
        return escaped or single or re.sub(r'\\([$"\\])', r"\1", double or "")

    return _PIECE.sub(unquote, spelling)


def words_of(line: str) -> Args:
    return tuple(filter(None, map(meaning, spellings(line))))


def quote(word: str) -> str:
    return word if re.fullmatch(r"[\w@%+=:,./-]+", word) else "'" + word.replace("'", "'\\''") + "'"


@dataclass
class MenuItem:
    title: str = ""
    id: str | None = None
    body: list[str] = field(default_factory=list)
    children: "list[MenuItem] | None" = None  # a submenu has these

    @property
    def _linux(self) -> Args:
        # Ubuntu's cloud images have a line without an initramfs and one with; either has the arguments.
        return next((words_of(line) for line in self.body if LINUX.match(line)), ())

    @property
    def image(self) -> str | None:
        return self._linux[1] if len(self._linux) > 1 else None

    @property
    def kernel(self) -> str | None:
        match = re.search(r"vmlinu[zx]-(.+?)(\.efi\.signed)?$", self.image or "")
        return match.group(1) if match else None

    @property
    def args(self) -> Args:
        return self._linux[2:]

    def entries(self) -> "Iterator[MenuItem]":
        for child in self.children or ():
            yield from child.entries() if child.children is not None else (child,)


def parse_menu(script: str) -> MenuItem:
    """Parse a generated grub.cfg, in which every brace opens or closes its line."""
    open_items = [MenuItem(children=[])]
    for line in script.splitlines():
        current = open_items[-1]
        command = line.split(None, 1)[0] if line.strip() else ""
        if (
            command in ("menuentry", "submenu")
            and line.rstrip().endswith("{")
            and current.children is not None
        ):
            identity = re.search(r"""(?:\$menuentry_id_option|--id)[ =]+["']?([^\s"']+)""", line)
            item = MenuItem(words_of(line)[1], identity and identity.group(1))
            item.children = [] if command == "submenu" else None
            current.children.append(item)
            open_items.append(item)
        elif command == "}" and len(open_items) > 1:
            open_items.pop()
        else:
            current.body.append(line)
    return open_items[0]


def default_entry(script: str, environment: dict[str, str]) -> MenuItem | None:
    menu = parse_menu(script)
    settings = re.findall(r"""(?m)^\s*set default=["']?(.*?)["']?\s*$""", "\n".join(menu.body))
    choice = next(
        (value for value in reversed(settings) if "next_entry" not in value and "prev_entry" not in value),
        "0",
    )
    item: MenuItem | None = menu
    for part in (environment.get("saved_entry", "0") if "saved_entry" in choice else choice).split(">"):
        siblings = enumerate(item.children or ()) if item else ()
        item = next((child for index, child in siblings if part in (str(index), child.id, child.title)), None)
    if item is None or item.children is not None:  # GRUB then takes the first entry
        return next((item or menu).entries(), None)
    return item


def parse_environment(block: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^([^#=\n]+)=(.*)$", block))


def environment_block(variables: dict[str, str]) -> str:
    lines = "".join(f"{name}={value}\n" for name, value in variables.items())
    return f"# GRUB Environment Block\n{lines}".ljust(ENV_BLOCK_SIZE, "#")
