"""Each format is read back with a parser that is not ours."""

import json
import re
from html.parser import HTMLParser

import pytest
from junitparser import JUnitXml
from prometheus_client.parser import text_string_to_metric_families

from remediate.model.baseline import Baseline
from remediate.model.journal import JournalEntry
from remediate.model.report import Report
from remediate.report import files, junit, page, prometheus
from remediate.util.text import printable
from tests.harness import ROOT
from tests.report import samples
from tests.report.samples import HOSTILE, but, failing, measured, passing, report_of, unwrapped


def cases(report):
    suites = JUnitXml.fromstring(junit.render(report).encode())
    return {(suite.name, case.name): case for suite in suites for case in suite}


def verdicts(report):
    return {
        key: type(case.result[0]).__name__ if case.result else "passed" for key, case in cases(report).items()
    }


def series(report, name, by="node"):
    families = text_string_to_metric_families(prometheus.render(report).encode().decode())
    found = [sample for family in families for sample in family.samples if sample.name == f"remediate_{name}"]
    return {sample.labels[by]: sample.value for sample in found}


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.pieces, self.source = [], [], page.render(report).encode().decode()
        self.feed(self.source)
        self.text = unwrapped(" ".join(self.pieces))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)

    def all(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


def test_json_reads_back_as_the_same_report():
    report = report_of(*samples.five().nodes, passing("节点-🙂\x7f"))
    text = files.as_json(report)
    assert json.loads(text)["schema"] == 1
    assert text.isascii()
    assert Report.model_validate_json(text) == report


def test_json_keeps_hostile_text_and_suits_a_strict_parser():
    text = files.as_json(samples.hostile())
    assert text.replace("\n", "").isprintable()
    assert Report.model_validate_json(text).nodes[0].name == HOSTILE.replace("\udc80", r"\udc80")


def test_junit_passes_only_what_can_take_jobs():
    waiting = passing("waiting", outcome="reboot-pending", succeeded=False, ready=False)
    report = report_of(*samples.five().nodes, waiting)
    assert {name: verdict for (_, name), verdict in verdicts(report).items()} == {
        "good": "passed",
        "repaired": "passed",
        "bad": "Failure",
        "gone": "Error",
        "bare": "Error",
        "waiting": "Error",
    }
    totals = JUnitXml.fromstring(junit.render(report).encode())
    assert (totals.tests, totals.failures, totals.errors) == (6, 1, 3)
    (failure,) = cases(report)["verification", "bad"].result
    assert "from GPU 0 to GPU 1" in failure.message
    assert (failure.type, "Try iommu=pt." in failure.text) == ("iommu-translated", True)


@pytest.mark.parametrize(
    ("fields", "suite"),
    [({"mode": "audit"}, "audit"), ({"mode": "rollback"}, "rollback"), ({"dry": True}, "plan")],
)
def test_junit_does_not_take_another_success_for_a_verification(fields, suite):
    report = report_of(samples.NodeReport(name="a", succeeded=True), samples.unreachable("b"), **fields)
    assert verdicts(report) == {
        (suite, "a"): "passed",
        (suite, "b"): "Error",
        ("verification", "a"): "Skipped",
        ("verification", "b"): "Skipped",
    }


def test_junit_fails_an_audit_with_a_fault_and_an_interrupted_run():
    faulty = samples.NodeReport(name="a", findings=failing("a").findings)
    assert verdicts(report_of(faulty, mode="audit"))["audit", "a"] == "Failure"
    assert verdicts(report_of(passing("a"), interrupted=True))["run", "run"] == "Error"
    assert verdicts(report_of(passing("a"), stopped="the budget is spent"))["run", "run"] == "Error"


def test_junit_survives_hostile_text():
    (case,) = cases(samples.hostile()).values()
    assert case.name == printable(HOSTILE)


def test_prometheus_never_counts_unverified_as_a_pass():
    report = samples.five()
    assert series(report, "node_pass") == {"good": 1, "repaired": 1, "bad": 0, "gone": 0, "bare": 0}
    audit = report_of(samples.NodeReport(name="a", succeeded=True), mode="audit")
    assert [series(audit, f"node_{name}")["a"] for name in ("pass", "succeeded")] == [0, 1]
    assert series(audit, "node_ready") == {}
    assert series(audit, "node_result", "result") == {"pass": 0, "fail": 0, "unverified": 1}


def test_prometheus_has_only_what_was_measured():
    report = samples.five()
    assert series(report, "node_slowest_copy_bytes_per_second") == {"good": 25e9, "bad": 25e9}
    assert "gone" not in series(report, "node_gpus_present")
    assert series(report, "run_start_time_seconds", "deploy") == {"fix_p2p.py": 1767323045}


def test_prometheus_repeats_no_series():
    twice = but(failing("twice"), findings=failing("twice").findings * 2)
    text = prometheus.render(report_of(*samples.two_hundred().nodes, twice))
    names = [line.rpartition(" ")[0] for line in text.splitlines() if line[0] != "#"]
    assert len(names) == len(set(names))
    assert series(report_of(twice), "node_findings") == {"twice": 2}


def test_prometheus_survives_hostile_text():
    assert series(samples.hostile(), "node_pass") == {printable(HOSTILE, keep_newlines=True): 0}


@pytest.mark.parametrize(
    ("node", "mark"),
    [
        (passing("a", simulated=True), "simulated"),
        (passing("a", verification=measured(stand_in="paper")), "stand_in"),
    ],
)
def test_every_format_marks_what_is_not_real(node, mark):
    report, real = report_of(node), report_of(passing("a"))
    assert cases(report)["verification", "a"].classname.endswith(mark)
    assert series(report, "node_pass", mark) == {"true": 1}
    assert series(real, "node_pass", mark) == {"false": 1}
    assert mark.replace("_", "-") in Page(report).text
    assert mark.replace("_", "-") not in Page(real).text


def test_the_page_has_the_fleet_the_matrices_the_tree_and_the_changes():
    node = but(
        samples.fixed("switch-server"), verification_before=measured(2, [(0, 1)]), verification=measured(2)
    )
    text = Page(report_of(node, failing("bad"))).text
    assert "Cannot take jobs 1 bad Can take jobs 1 switch-server" in text
    assert r"Before: fail from \ to 0 1 GPU 0 corrupt GPU 1 25.0 After: pass from \ to 0 1 GPU 0 25.0" in text
    assert "0000:12:00.0 switch port ACS direct" in text
    assert node.changes[0].id in text


def test_the_page_links_to_every_node_and_to_nothing_else():
    found = Page(samples.two_hundred())
    assert {f"#{name}" for name in found.all("id")} == set(found.all("href"))
    assert len(found.all("id")) == 201
    assert len(found.all("open")) == 5
    assert not found.all("src")
    assert not re.search(r"url\(|@import", found.source)


def test_the_page_of_an_audit_promises_no_jobs():
    assert "take jobs" not in Page(report_of(samples.NodeReport(name="a", succeeded=True), mode="audit")).text
    assert "0 of 0 nodes" in Page(report_of()).text


def test_the_page_survives_hostile_text():
    found = Page(samples.hostile())
    assert "script" not in {tag for tag, _ in found.tags}
    assert "<script>alert(1)</script>" in found.text
    assert "{{7*7}}" in found.text
    assert found.source.replace("\n", "").isprintable()


def test_the_manual_names_every_field_and_metric():
    schema = Report.model_json_schema(mode="serialization")
    fields = {name for part in (schema, *schema["$defs"].values()) for name in part.get("properties", ())}
    fields |= {
        *Baseline.model_fields,
        *JournalEntry.model_fields,
        *(f"remediate_{m}" for m in prometheus.HELP),
    }
    manual = "".join(
        (ROOT / "docs" / page).read_text()
        for page in ("reports.md", "formats.md", "explain.md", "clusters.md")
    )
    assert fields - set(re.findall(r"`(\w+)`", manual)) == set()
