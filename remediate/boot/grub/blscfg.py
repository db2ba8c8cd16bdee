"""The menu entries that Red Hat's `blscfg` command makes of /boot/loader/entries."""

import re
from collections.abc import Mapping, Sequence

from remediate.boot.grub.state import MenuEntry

VARIABLE = re.compile(r"(?<!\\)\$(\w+)")
Keys = dict[str, list[str]]


def keys_of(text: str) -> Keys:
    """Read an entry. GRUB stops at the first line that has no value, even an empty one.

    Two blanks after a key do count as a value, which is empty.
    """
    keys: Keys = {}
    for line in text.replace("\r", "").split("\n"):
        if line.lstrip().startswith("#"):
            continue
        if not re.search(r"\S[ \t].", line):
            break
        key, value = [*line.split(None, 1), ""][:2]
        keys.setdefault(key, []).append(value)
    return keys


def expanded(text: str, variables: Mapping[str, str]) -> str:
    """Replace variables as text. GRUB reads the result as script."""
    return VARIABLE.sub(lambda match: variables.get(match.group(1), ""), text)


def options_of(keys: Keys, variables: Mapping[str, str]) -> str:
    options = expanded(_first(keys, "options"), variables)
    return options or expanded(variables.get("default_kernelopts", ""), variables)


def menu_entries(files: Sequence[tuple[str, str]], variables: Mapping[str, str]) -> tuple[MenuEntry, ...]:
    """Make the menu, newest first, from the files' names without .conf, and their text."""
    newest_first = sorted(files, key=lambda file: _package_key(file[0]), reverse=True)
    entries = ((identity, keys_of(text)) for identity, text in newest_first)
    return tuple(_entry(identity, keys, variables) for identity, keys in entries if "linux" in keys)


def _first(keys: Keys, name: str) -> str:
    return keys.get(name, [""])[0]


def _entry(identity: str, keys: Keys, variables: Mapping[str, str]) -> MenuEntry:
    image, initrds = _first(keys, "linux").strip(), keys.get("initrd", [])
    beside = [*" ".join(initrds).split(), image][0].rpartition("/")[0]
    paths = [f"{beside}/{name}" for name in variables.get("early_initrd", "").split()]
    paths += expanded(" ".join(initrds), variables).split()
    shared_tree = variables.get("devicetree") and f"{image.rpartition('/')[0]}/{variables['devicetree']}"
    tree = expanded(_first(keys, "devicetree"), variables) or shared_tree
    lines = ["savedefault"] if variables.get("save_default") == "true" else []
    lines += ["load_video", "set gfxpayload=keep", "insmod gzio"]
    lines += [f"linux ($root){image} {options_of(keys, variables)}"]
    lines += ["initrd " + " ".join(f"($root){path}" for path in paths)] if paths else []
    lines += [f"devicetree ($root){tree}"] if tree else []
    users = expanded(_first(keys, "grub_users"), variables)
    source = "".join(f"\t{line}\n" for line in lines)
    return MenuEntry(_first(keys, "title") or image, identity, source, restricted=bool(users))


def _package_key(identity: str) -> list[list[tuple[int, int, str]]]:
    """Sort as RPM would a package's name, version and release."""
    return [_rpm_key(part) for part in (*identity.rsplit("-", 2), "", "")[:3]]


def _rpm_key(text: str) -> list[tuple[int, int, str]]:
    ranks = {"~": 0, "": 1}
    segments = (*re.findall(r"[0-9]{1,100}|[A-Za-z+]+|~", text), "")
    return [(3, int(each), "") if each.isdigit() else (ranks.get(each, 2), 0, each) for each in segments]
