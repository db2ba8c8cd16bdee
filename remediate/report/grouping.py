"""Gather like nodes and their names, so that 200 of them read like a handful."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from remediate.model.report import NodeReport, Report
from remediate.report import details, status
from remediate.report.details import Entry
from remediate.util.text import natural

LARGEST_UNFOLDED = 20
_FIGURES = re.compile(r"\s*(0x)?[0-9][0-9a-f.]*")


class Section(NamedTuple):
    """Nodes that share their details, with those of the first."""

    nodes: list[NodeReport]
    entries: list[Entry]
    identical: bool


def is_large(report: Report) -> bool:
    return len(report.nodes) > LARGEST_UNFOLDED


def gather(nodes: Iterable[NodeReport], likeness: Callable[[NodeReport], Hashable]) -> list[list[NodeReport]]:
    groups: dict[Hashable, list[NodeReport]] = {}
    for node in nodes:
        groups.setdefault(likeness(node), []).append(node)
    return list(groups.values())


def sections(report: Report) -> list[Section]:
    """Group the nodes, failures first. In a large fleet, pids, times and speeds may differ in a group."""
    entries = {id(node): details.of_node(node, report) for node in report.nodes}
    large = is_large(report)

    def likeness(node: NodeReport) -> Hashable:
        said = (_blurred(entry, node) if large and entry.varies else entry for entry in entries[id(node)])
        return (status.verdict(node, report), node.succeeded, *status.marks(node), *said)

    return [
        Section(group, entries[id(group[0])], all(entries[id(n)] == entries[id(group[0])] for n in group))
        for group in gather(status.worst_first(report.nodes), likeness)
    ]


def _blurred(entry: Entry, node: NodeReport) -> Entry:
    text = entry.text
    if node.name in text:
        text = re.sub(rf"(?<!\w){re.escape(node.name)}(?!\w)", "", text)
    # A command that suits one node may harm another, so only the words around it may differ.
    commands = tuple(part for part in entry.advice if not isinstance(part, str))
    return entry._replace(text=_FIGURES.sub("#", text), advice=commands)


_NUMBER = re.compile(r"([0-9]{1,18})")


def in_ranges(names: Iterable[str]) -> str:
    """Write all the names, with exact ranges that keep their leading zeros."""
    cuts = {name: _cuts(name) for name in sorted(names, key=natural)}
    sizes = Counter(around for each in cuts.values() for around in each)
    series: dict[tuple[str, str], list[str]] = {}
    for each in filter(None, cuts.values()):
        # Of a name's numbers, the one that counts is the one in which it has most relatives.
        around = max(reversed(each), key=sizes.__getitem__)
        series.setdefault(around, []).append(each[around])
    numbered = [
        head + (numbers[0] if len(numbers) == 1 else f"[{_ranges(numbers)}]") + tail
        for (head, tail), numbers in series.items()
    ]
    return ", ".join([*numbered, *(name for name, each in cuts.items() if not each)])


def _cuts(name: str) -> dict[tuple[str, str], str]:
    return {(name[: found.start()], name[found.end() :]): found.group() for found in _NUMBER.finditer(name)}


def _ranges(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
