"""The report as JUnit XML. It has a failure or an error exactly when the exit status is not 0."""

from collections.abc import Iterable, Mapping
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from remediate.model.report import NodeReport, Report
from remediate.report import details, status
from remediate.util.text import printable


def render(report: Report) -> str:
    """Render a case for each node's verification, and another where the run had a different goal."""
    root, nodes = Element("testsuites", name="remediate"), status.worst_first(report.nodes)
    goal = "plan" if report.dry else report.mode
    if goal != "verify":
        root.append(_suite(goal, [_judged(goal, node, report) for node in nodes], report))
    verify = _judged if goal == "verify" else _incidental
    if goal != "cluster":  # its results say nothing of a node's own GPUs
        root.append(_suite("verification", [verify("verification", node, report) for node in nodes], report))
    stopped = report.stopped if all(node.succeeded for node in nodes) else None  # else their cases tell
    if report.interrupted or stopped or not nodes:
        case = Element("testcase", classname="remediate.run", name="run")
        message = "the run was interrupted" if report.interrupted else stopped or "no nodes"
        SubElement(case, "error", message=printable(message))
        root.append(_suite("run", [case], report))
    _count(root, report)
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _judged(suite: str, node: NodeReport, report: Report) -> Element:
    case, finding = _case(suite, node), status.main_finding(node)
    entries = details.of_node(node, report)
    lines = [f"{entry.label}: {entry.text}" if entry.label else f"  {entry.text}" for entry in entries]
    section = printable("\n".join([*status.marks(node), *lines]), keep_newlines=True)
    if status.takes_jobs(node) if suite == "verification" else node.succeeded:
        SubElement(case, "system-out").text = section
        return case
    is_audited = status.audited(node) not in ("incomplete", "unknown")
    found_wanting = is_audited if suite == "audit" else node.result == "fail"
    kind = "failure" if found_wanting and node.outcome != "unreachable" else "error"
    summary = node.verification.summary if node.verification.result == "fail" else ""
    reason = summary or (finding.evidence if finding else node.verification.summary)
    message = printable(f"{status.verdict(node, report)}: {reason}")
    cause = printable(finding.cause) if finding else node.result
    SubElement(case, kind, message=message, type=cause).text = section
    return case


def _incidental(suite: str, node: NodeReport, report: Report) -> Element:
    """Make the verification's case where passing was not the goal: skipped, unless the node did pass."""
    case = _case(suite, node)
    if node.result != "pass":
        SubElement(case, "skipped", message=printable(f"{node.result}: {node.verification.summary}"))
    return case


def _case(suite: str, node: NodeReport) -> Element:
    # Few viewers show properties, and all show the class.
    kind = ".simulated" if node.simulated else ".stand_in" if status.stand_in(node) else ""
    seconds = f"{node.verification.seconds:.2f}"
    case = Element("testcase", classname=f"remediate.{suite}{kind}", name=printable(node.name), time=seconds)
    properties = {
        "result": node.result,
        "outcome": node.outcome,
        "simulated": str(node.simulated).lower(),
        "stand_in": status.stand_in(node),
        "runner": node.verification.runner,
        "gpus": status.coverage(node.verification),
        "p2p_offered": status.p2p_offered(node.verification),
    }
    _add_properties(case, properties)
    return case


def _suite(name: str, cases: Iterable[Element], report: Report) -> Element:
    suite = Element("testsuite", name=name)
    if report.started:
        suite.set("timestamp", printable(report.started).removesuffix("Z"))  # the schema allows no zone
    _add_properties(suite, {"run": report.run, "deploy": report.deploy})
    suite.extend(cases)
    _count(suite, report)
    return suite


def _add_properties(parent: Element, values: Mapping[str, str | None]) -> None:
    properties = SubElement(parent, "properties")
    for name, value in values.items():
        if value:
            SubElement(properties, "property", name=name, value=printable(value))


def _count(element: Element, report: Report) -> None:
    totals = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for total, tag in totals.items():
        element.set(total, str(sum(1 for _ in element.iter(tag))))
    element.set("time", f"{report.seconds:.1f}")
