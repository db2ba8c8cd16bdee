"""The report, and its parts, as a person reads them in a terminal."""

from collections.abc import Collection, Iterator, Sequence

from rich.console import Console

from remediate.model.findings import Finding
from remediate.model.pci import PciDevice
from remediate.model.verification import BROKEN, Verification
from remediate.planning.plan import PlannedChange
from remediate.report import details, grouping, status, table, tree
from remediate.report.details import Entry
from remediate.report.grouping import Story
from remediate.report.hostlist import in_ranges
from remediate.report.layout import STYLES, Sheet, wrapped
from remediate.report.model import NodeReport, Report
from remediate.util.text import counted

# In a large fleet, how many accounts are told of nodes that need attention, and of the others.
MOST_TROUBLED, MOST_UNTROUBLED = 15, 5
MOST_VARIANTS = 12
LONGEST_HEADING = 160
ASCII_BRANCHES = str.maketrans("└├│─", "`||-")


def show(report: Report, console: Console) -> None:
    """Each node's account, failures first, and then the table, which so stays on the screen."""
    sheet = Sheet(console)
    stories = [story for story in grouping.stories(report) if story.entries]
    untold = []
    if grouping.is_large(report) and not report.dry:
        troubled = [story for story in stories if status.needs_attention(story.nodes[0])]
        others = [story for story in stories if not status.needs_attention(story.nodes[0])]
        stories = troubled[:MOST_TROUBLED] + others[:MOST_UNTROUBLED]
        untold = troubled[MOST_TROUBLED:] + others[MOST_UNTROUBLED:]
    for story in stories:
        sheet.line()
        _tell(sheet, story, report)
    if untold:
        sheet.line()
        number = sum(len(story.nodes) for story in untold)
        sheet.paragraph(f"The report's files have the details of {counted(number, 'more node')}.")
    sheet.line()
    sheet.paragraph(status.title(report), "bold")
    if report.nodes:
        table.write(sheet, report)
    sheet.line()
    _summarise(sheet, report)
    sheet.print()


def _summarise(sheet: Sheet, report: Report) -> None:
    sheet.paragraph(status.headline(report), "bold green" if report.succeeded else "bold red")
    lines: list[str] = []
    for part in status.tally(report):  # a count stays on one line with what it counts
        fits = lines and len(f"{lines[-1]}; {part}") <= sheet.width
        lines.append(f"{lines.pop()}; {part}" if fits else part)
    for line in lines:
        sheet.paragraph(line)
    for caveat in status.caveats(report):
        sheet.paragraph(caveat, "yellow")
    if any(change.state == "kept" for node in report.nodes for change in node.changes):
        sheet.paragraph("deploy/rollback.py undoes this run; p2p_rollback_to=ID undoes one change.")
    if report.dry and report.mode == "rollback":
        sheet.paragraph("p2p_rollback_to takes a change's id, its run's (up to the dot), last or original.")


def _tell(sheet: Sheet, story: Story, report: Report) -> None:
    first = story.nodes[0]
    remarks = [counted(len(story.nodes), "node")] * (len(story.nodes) > 1) + status.marks(first)
    heading = f"{_named(story.nodes, report)}: {status.verdict(first, report)}"
    heading += f" ({', '.join(remarks)})" if remarks else ""
    sheet.paragraph(heading, f"bold {STYLES[status.tone(first)]}", hang=4)
    if not story.identical:
        sheet.entries([Entry("as on", f"{first.name}; on the rest, only names and numbers differ")])
    sheet.entries(story.entries)
    if first.result == "fail":
        sheet.entries(_other_failures(story.nodes, report))


def _named(nodes: Sequence[NodeReport], report: Report) -> str:
    if not grouping.is_large(report):
        return ", ".join(node.name for node in nodes)
    names = in_ranges(node.name for node in nodes)
    if report.dry or len(names) <= LONGEST_HEADING or len(nodes) <= 3:
        return names
    return f"{', '.join(node.name for node in nodes[:3])} and {len(nodes) - 3} more"


def _other_failures(nodes: Sequence[NodeReport], report: Report) -> Iterator[Entry]:
    """Folding must not hide which pair failed where."""
    variants = grouping.gather(nodes, lambda node: node.verification.summary)[1:]
    for index, group in enumerate(variants[:MOST_VARIANTS]):
        yield Entry("elsewhere" * (not index), f"- {_named(group, report)}: {group[0].verification.summary}")
    if variants[MOST_VARIANTS:]:
        yield Entry("", f"and {sum(map(len, variants[MOST_VARIANTS:]))} more, in the report's files")


def show_findings(findings: Sequence[Finding], console: Console) -> None:
    _show_entries("Findings, likeliest first:", details.of_findings(findings), "No findings.", console)


def show_plan(planned_changes: Sequence[PlannedChange], console: Console) -> None:
    heading = "Changes, in order:"
    if not all(change.declared for change in planned_changes):
        heading = (
            "Changes, in order. While verification fails the next is tried; what does not help is undone:"
        )
    _show_entries(heading, details.of_plan(planned_changes), "No changes to try.", console)


def _show_entries(heading: str, entries: Sequence[Entry], otherwise: str, console: Console) -> None:
    sheet = Sheet(console)
    sheet.paragraph(heading if entries else otherwise, "bold")
    sheet.entries(entries)
    sheet.print()


def show_verification(verification: Verification, console: Console) -> None:
    sheet = Sheet(console)
    style = STYLES[status.RESULT_TONES[verification.result]]
    sheet.paragraph(f"Verification: {verification.result}", f"bold {style}")
    sheet.entries(details.of_verification(verification))
    stand_in = verification.stand_in and f"{verification.stand_in}, in place of GPUs"
    ending = (("stand-in", stand_in), ("cause", verification.cause), ("next step", verification.next_step))
    sheet.entries(Entry(label, text) for label, text in ending if text)
    if any(check.status != "untested" for check in verification.checks):
        sheet.line()
        sheet.entries(_checks(verification))
    if any(pair.status != "untested" for pair in verification.pairs):
        sheet.line()
        _matrix(sheet, verification)
    sheet.print()


def _checks(verification: Verification) -> Iterator[Entry]:
    for index, check in enumerate(verification.checks):
        speed = f", {check.gb_per_s:.1f} GB/s" if check.gb_per_s else ""
        way = f", via {', '.join(check.transports)}" if check.transports else ""
        why = f" ({check.detail})" if check.detail else ""
        yield Entry("checks" * (not index), f"- {check.name}: {check.status}{speed}{way}{why}")


def _matrix(sheet: Sheet, verification: Verification) -> None:
    pairs = {(pair.source, pair.destination): pair for pair in verification.pairs}
    indexes = sorted({index for pair in pairs for index in pair})

    def cell(source: int, destination: int) -> tuple[str, str]:
        pair = pairs.get((source, destination))
        if pair is None:
            return "-", "dim"
        if pair.status != "ok":
            return pair.status, STYLES["bad" if pair.status in BROKEN else "warn"]
        return (f"{pair.gb_per_s:.1f}" if pair.gb_per_s else "ok") + "*" * (pair.p2p is False), "green"

    width = max(5, *(len(cell(*pair)[0]) for pair in pairs))
    corner = "  from \\ to"
    across = max(1, (sheet.width - len(corner)) // (width + 2))
    for start in range(0, len(indexes), across):
        shown = indexes[start : start + across]
        widths = [len(corner)] + [width] * len(shown)
        sheet.columns([(corner, "bold"), *((str(index), "bold") for index in shown)], widths)
        for source in indexes:
            sheet.columns([(f"  GPU {source}", "bold"), *(cell(source, to) for to in shown)], widths)
    legend = ["A number is a correct copy's GB/s."] * any(pair.gb_per_s for pair in pairs.values())
    legend += ["* P2P is not offered."] * any(pair.p2p is False for pair in pairs.values())
    if legend:
        sheet.paragraph(" ".join(legend), "dim", indent=2)
    for gpu in verification.gpus:
        sheet.paragraph(f"GPU {gpu.index}: {gpu.address or ''} {gpu.name}".rstrip(), "dim", indent=2)


def show_tree(devices: Sequence[PciDevice], gpu_addresses: Collection[str], console: Console) -> None:
    sheet, rows = Sheet(console), tree.rows(devices, gpu_addresses)
    sheet.paragraph("PCIe tree:" if rows else "No PCI devices were found.", "bold")
    for row in rows:
        branches = row.branches.translate(ASCII_BRANCHES) if console.options.ascii_only else row.branches
        branches = f"  {branches}"[-(sheet.width // 2) :]
        remarks = f" ({', '.join(row.remarks)})" if row.remarks else ""
        text = sheet.safe(f"{row.address} {row.what}{remarks}" + f" [ACS {row.acs}]" * bool(row.acs))
        style = "bold" if row.is_gpu else "yellow" if row.acs == "redirect" else ""
        for line in wrapped(text, sheet.width - len(branches), 2):
            sheet.line((branches, "dim"), (line, style))
            branches = " " * (len(branches) + 2)
    if any(row.acs for row in rows):
        sheet.paragraph(tree.LEGEND, "dim", indent=2)
    sheet.print()
