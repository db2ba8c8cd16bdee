"""Refuse files that are beyond Ansible, which expands every alias in memory and reads only UTF-8."""

import codecs
import contextlib
from pathlib import Path

from pyinfra.api.exceptions import InventoryError

from remediate.util.text import printable
from remediate.util.user_files import PastLimit, Unreadable, encoding_of, few, read_bytes

LARGEST, MOST_FILES = 8 << 20, 50_000
MOST_VALUES, MOST_LEVELS = 1_000_000, 64
YAML_SUFFIXES = (".yml", ".yaml", ".json")


def check(source: Path) -> None:
    """Raise InventoryError for a doubt in a file, or in a folder's files. Ansible judges the rest."""
    try:
        source.stat()
        _check_sizes(source)
        if not source.is_dir():
            _check_form(source, source.read_bytes())
    except Unreadable as error:
        raise InventoryError(printable(str(error))) from None
    except OSError as error:
        raise InventoryError(f"the Ansible inventory {source} cannot be read: {error.strerror}") from None


def _check_form(source: Path, data: bytes) -> None:
    if source.suffix not in YAML_SUFFIXES and source.suffix.lower() in YAML_SUFFIXES:
        raise InventoryError(f"Ansible reads {source} only if its name ends in {source.suffix.lower()}")
    if (encoding := encoding_of(data)).startswith(("utf-16", "utf-32")):
        raise InventoryError(f"{source} is in {encoding.upper()}; save it as UTF-8 with no byte-order mark")
    # Ansible's INI parser would make the mark part of the first line, and take that for a host.
    if data.startswith(codecs.BOM_UTF8) and source.suffix not in YAML_SUFFIXES:
        raise InventoryError(f"{source} starts with a byte-order mark; save it as UTF-8 without one")


def _check_sizes(source: Path) -> None:
    """Check a source's files, and the variables beside it. Raises Unreadable."""
    beside = [source.parent / name for name in ("group_vars", "host_vars")]
    paths = [] if source.is_dir() else [source]
    for folder in beside if paths else [source]:
        found = few(folder.rglob("[!.]*"), folder, MOST_FILES)
        paths += [path for path in found if path.is_file() and "/." not in f"/{path.relative_to(folder)}"]
    for path in paths:
        _check_yaml(path, read_bytes(path, LARGEST))


def _check_yaml(path: Path, data: bytes) -> None:
    """Count from the parser's events, as building the tree of deep YAML overflows the stack."""
    import yaml  # it comes with Ansible

    total = 0
    anchored: dict[str | None, int] = {}
    begun: list[tuple[str | None, int]] = []
    with contextlib.suppress(yaml.YAMLError):
        for event in yaml.parse(data.replace(b"\t", b" "), getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            total += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if isinstance(event, yaml.CollectionStartEvent):
                begun.append((event.anchor, total))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = begun.pop()
                anchored[anchor] = total - before
            if len(begun) > MOST_LEVELS:
                raise PastLimit(f"{path} is nested deeper than the limit of {MOST_LEVELS} levels")
            if total > MOST_VALUES:
                limit = f"the limit of {MOST_VALUES:,}"
                raise PastLimit(f"{path} has, with its aliases, more values than {limit}")
