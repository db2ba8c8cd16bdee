"""Gather like nodes, so that 200 of them read like a handful."""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from remediate.report import details, status
from remediate.report.details import Entry
from remediate.report.model import NodeReport, Report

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
    return entry._replace(text=_FIGURES.sub("#", text))
