"""Refuse the slips over which Ansible leaves hosts out and goes on. No message holds a variable's value."""

import contextlib
import math
import re
import shlex
import string
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pyinfra.api.exceptions import InventoryError

from remediate.util.text import printable

MOST_HOSTS = 50_000
_RANGE = re.compile(r"\[(\d{0,99}|[a-zA-Z]):(\d{1,99}|[a-zA-Z])(?::(\d{1,99}))?\]")
_NUMBER_RANGE = re.compile(r"\[(\d{1,9}):(\d{1,9})(?::\d+)?\]")
# What Ansible passes over in a folder.
NO_INVENTORY = re.compile(r"^\.|^(host_vars|group_vars|vars_plugins)$|(~|\.(bak|orig|swp|md|rst|txt|cfg))$")
SECTIONS = ("hosts", "vars", "children")
ADDRESS = re.compile(r"ansible_(?:ssh_)?(host|port)")


class Doubt(Exception):
    """Its arguments are a line's number, and what is wrong there."""


class Entry(NamedTuple):
    line: int
    host: str
    values: Mapping[str, Any]


def hosts_in(pattern: str) -> int:
    """Count the hosts that a name with ranges stands for."""
    return math.prod(
        max(0, (_place(last) - _place(first)) // (int(step or 1) or 1) + 1)
        for first, last, step in _RANGE.findall(pattern)
    )


def _place(bound: str) -> int:
    return string.ascii_letters.index(bound) if bound.isalpha() else int(bound or 0)


def check(source: Path) -> None:
    with contextlib.suppress(OSError):
        if source.is_dir():
            for path in sorted(each for each in source.iterdir() if not NO_INVENTORY.search(each.name)):
                check(path)
            return
        try:
            _check_entries(_entries(source.read_text("utf-8-sig", "replace")))
        except Doubt as doubt:
            raise InventoryError(printable(f"{source}, line {doubt.args[0]}: {doubt.args[1]}")) from None


def check_variables(host: str, values: Mapping[str, Any]) -> None:
    """Raise InventoryError for a host that was written where Ansible takes it for a variable."""
    for name, value in values.items():
        has_address = isinstance(value, dict) and any(ADDRESS.fullmatch(key) for key in value)
        is_named_so = not name.isidentifier() or re.sub(r"\d+", "0", name) == re.sub(r"\d+", "0", host)
        is_like_host = is_named_so and (value is None or isinstance(value, dict))
        is_section = name in SECTIONS and isinstance(value, dict)
        if " " in name or has_address or is_like_host or is_section:
            raise InventoryError(
                f"{name.partition(' ')[0]!r} is a variable of Ansible host {host!r}, but looks like a host "
                "or a list of them; check its indentation and its section, or name it in ignore="
            )


def _entries(text: str) -> Iterator[Entry]:
    import yaml  # it comes with Ansible

    if text.startswith("#!"):
        return
    top = None
    with contextlib.suppress(yaml.YAMLError, RecursionError):
        # JSON may be indented with tabs, which YAML forbids.
        spaced = text.expandtabs() if text.startswith("{") else text
        top = yaml.compose(spaced, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    # A line of INI with ": " in a value is YAML too.
    if not isinstance(top, yaml.MappingNode) or any("=" in str(key.value) for key, _ in top.value):
        yield from _in_ini(text)
    elif "plugin" not in _items(top):
        yield from _in_groups(top, set())


def _in_ini(text: str) -> Iterator[Entry]:
    lists_hosts = True
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if section := re.fullmatch(r"\[[^:\]\s]+(:\w+)?\]\s*(#.*)?", line):
            lists_hosts = section[1] in (None, ":hosts")
        elif lists_hosts and line and line[0] not in "#;":
            with contextlib.suppress(ValueError):
                host, *words = shlex.split(line, comments=True)
                yield Entry(number, host, dict(word.split("=", 1) for word in words))


def _items(node: Any) -> dict[str, tuple[int, Any]]:
    """Return a YAML mapping's own values, each with its key's line."""
    items: dict[str, tuple[int, Any]] = {}
    for key, value in node.value if node.id == "mapping" else ():
        name, line = str(key.value), key.start_mark.line + 1
        if name in items:
            raise Doubt(line, f"{name!r} is also on line {items[name][0]}, which Ansible drops; join them")
        if name != "<<":
            items[name] = line, value
    return items


def _in_groups(groups: Any, seen: set[int]) -> Iterator[Entry]:
    for name, (line, group) in _items(groups).items():
        if id(group) in seen:  # through an alias
            continue
        seen.add(id(group))
        if group.id != "mapping" and (not group.tag.endswith(":null") or re.search(r"[.\[]", name)):
            raise Doubt(line, f"{name!r} stands where a group does; hosts go under a group's `hosts:`")
        for key, (at, section) in _items(group).items():
            if key not in SECTIONS:
                raise Doubt(at, f"Ansible skips {key!r} in group {name}; it takes hosts, vars and children")
            if key == "children":
                yield from _in_groups(section, seen)
            if key == "hosts" and section.id == "scalar":
                yield Entry(at, section.value, {})
            listed = _items(section)  # which also refuses a variable that is given twice
            for host, (at, values) in listed.items() if key == "hosts" else ():
                yield Entry(at, host, {each: node.value for each, (_, node) in _items(values).items()})


def _check_entries(entries: Iterator[Entry]) -> None:
    addresses: dict[tuple[str, str], tuple[int, str]] = {}
    named: set[str] = set()
    count = 0
    for line, host, values in entries:
        count += 0 if host in named else hosts_in(host)
        named.add(host)
        if count > MOST_HOSTS:
            raise Doubt(line, f"with {host:.80} there are more hosts than the limit of {MOST_HOSTS:,}")
        if any(int(first) > int(last) for first, last in _NUMBER_RANGE.findall(host)):
            raise Doubt(line, f"the range in {host} runs backwards, and so has no hosts")
        given = {found[1]: str(value) for key, value in values.items() if (found := ADDRESS.fullmatch(key))}
        if with_port := re.fullmatch(r"([^:]+):(\d+)", host):
            host, given = with_port[1], {"port": with_port[2], **given}
        for part, value in given.items():
            first, earlier = addresses.setdefault((host, part), (line, value))
            if earlier != value:
                raise Doubt(line, f"{host} has another address on line {first}; give each machine a name")
