import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from remediate.engine.node_report import node_report
from remediate.engine.steps.repair import Repair
from remediate.engine.steps.rollback import Rollback
from remediate.fixes.declared import LADDER
from remediate.model.advice import from_markup
from remediate.model.findings import Finding
from remediate.model.report import PlannedChange
from remediate.planning.plan import Goal
from remediate.report import grouping, terminal, verification_page
from remediate.report.grouping import in_ranges
from remediate.report.plain_words import TERMS
from remediate.report.printer import Printer
from tests import harness
from tests.report import samples
from tests.report.samples import but, failing, fixed, measured, passing, printed, report_of, shown, unwrapped


def table_of(text):
    (table,) = re.findall(r"(?ms)^node +result.*?\n─+\n(.*?)\n\n", text)
    return table


def expanded(names):
    found = []
    for head, ranges, tail in re.findall(r"([^\s,\[]+|(?=\[))(?:\[([\d,\s-]+)\]([^\s,]*))?", names):
        found += [head] * (bool(head) and not ranges)
        for span in filter(None, re.split(r",\s*", ranges)):
            first, _, last = span.partition("-")
            found += [f"{head}{n:0{len(first)}}{tail}" for n in range(int(first), int(last or first) + 1)]
    return found


def widest(text):
    return max(map(cell_len, text.splitlines()))


def test_each_node_has_a_row_and_failures_come_first():
    rows = [row.split()[0] for row in table_of(shown(samples.five())).splitlines()]
    assert rows == ["bad", "gone", "bare", "repaired", "good", "*"]
    assert "2 of 5 nodes can take jobs." in shown(samples.five())


def test_a_failure_names_the_pair_the_cause_and_the_next_step():
    text = unwrapped(shown(report_of(failing("bad", (2, 3)))))
    assert "GPU 2->3" in text
    assert "likely cause iommu-translated: it blocked DMA next step Try iommu=pt." in text


def test_a_failure_that_nothing_explains_says_so():
    assert "likely cause unknown" in unwrapped(shown(report_of(but(failing("bad"), findings=()))))


def test_an_unverified_node_gets_the_verifiers_next_step():
    assert "no-torch: no torch next step Set p2p_python." in unwrapped(shown(samples.five()))


def test_a_repair_tells_what_was_tried_changed_and_cured():
    node = fixed("switch-server")
    text = unwrapped(shown(report_of(node)))
    assert "tried 1. iommu-passthrough: fail 2. iommu-passthrough + acs-switch: pass" in text
    assert f"id {node.changes[0].id}" in text
    assert "cured iommu-translated" in text
    assert "by the site's command `dma-check`" in text


def test_a_cured_finding_has_no_next_step():
    cured = Finding(cause="acs", evidence="it redirected", next_step="Clear it.", cured=True)
    text = unwrapped(shown(report_of(passing("good", findings=(cured,)))))
    assert "cured acs: it redirected" in text
    assert "Clear it" not in text


def test_a_workaround_shows_its_cost():
    node = but(fixed("workstation-bad-driver"), verification=measured(2, p2p=False, speed=11, gpus_present=4))
    text = unwrapped(shown(report_of(node)))
    assert "2 of 4 GPUs, P2P not offered, by /opt/train/bin/python as ada" in text
    assert "11.0 GB/s (35% of link)" in text
    assert "workaround turn PCIe peer-to-peer off" in text


def test_simulated_nodes_and_stand_ins_are_marked_whatever_their_names():
    paper = passing("b", verification=measured(stand_in="paper GPUs"))
    text = shown(report_of(passing("a", simulated=True), paper, passing("c")))
    assert re.findall(r"(?m)^(\w) \*", table_of(text)) == ["a", "b"]
    assert "a: pass, unchanged (simulated)" in text
    assert "1 of 3 nodes is tested on a stand-in for GPUs: paper GPUs." in text
    assert "simulated" not in shown(report_of(passing("c")))


def test_two_hundred_nodes_fit_a_few_screens_and_are_all_named():
    report = samples.two_hundred()
    text = shown(report)
    assert len(text.splitlines()) < 60
    named = expanded(" ".join(re.findall(r"gpu-(?:\[.*?\]|\d+)", table_of(text).replace("\n", ""))))
    assert sorted(named) == [node.name for node in report.nodes]
    assert table_of(text).split()[:3] == ["2", "nodes", "fail"]


def test_folding_keeps_each_failing_pair():
    text = unwrapped(shown(report_of(*samples.two_hundred().nodes, failing("gpu-300", (3, 2)))))
    assert "gpu-300: copy corrupts data from GPU 3 to GPU 2" in text


@pytest.mark.parametrize(("advice", "sections"), [("End pid {}.", 1), ("Run `kill {}`.", 30)])
def test_advice_folds_unless_its_commands_differ(advice, sections):
    findings = [Finding.fault("busy", "in use", from_markup(advice.format(pid))) for pid in range(30)]
    nodes = [but(failing(f"n{pid}"), findings=(finding,)) for pid, finding in enumerate(findings)]
    assert len(grouping.sections(report_of(*nodes))) == sections


def test_a_fleet_of_unlike_failures_is_cut_short_and_says_so():
    names = [a + b for a in "abcdefghij" for b in "klmnopqrst"]
    nodes = [but(failing(name), findings=(Finding(cause="acs", evidence=name.upper()),)) for name in names]
    text = shown(report_of(*nodes))
    assert "details of 85 more nodes" in text
    assert set(names) <= set(re.findall(r"\w+", table_of(text)))


@pytest.mark.parametrize("width", [60, 80, 200])
@pytest.mark.parametrize("name", ["n", "gpu-01.rack-17.hall-b.cluster.example.org", "节点" * 30, "x" * 300])
def test_no_line_is_wider_than_the_terminal(width, name):
    odd = but(failing(name), result="unverified", outcome="reboot-pending")
    for report in samples.five(), samples.two_hundred(), samples.hostile():
        text = shown(but(report, nodes=(*report.nodes, odd)), width)
        assert widest(text) <= width
        assert name in "".join(table_of(text).split())


def test_text_from_a_node_cannot_steer_the_terminal():
    node = samples.hostile().nodes[0]
    for text in (
        shown(samples.hostile()),
        printed(terminal.show_findings, node.findings),
        printed(verification_page.show_measurements, node.verification),
        printed(terminal.show_tree, node.devices, node.gpus),
    ):
        assert text.replace("\n", "").isprintable()
        assert r"\x1b[2J" in text
        assert "[bold red]x[/] :smile:" in unwrapped(text)


def test_a_node_cannot_forge_a_row():
    forged = Finding(cause="x", evidence="oops\ngpu-09  pass  unchanged")
    assert "\ngpu-09" not in shown(report_of(but(failing("bad"), findings=(forged,))))


def test_an_ascii_terminal_gets_escapes():
    stream, node = io.TextIOWrapper(io.BytesIO(), encoding="ascii"), fixed("switch-server")
    terminal.show(report_of(passing("é")), Console(file=stream, width=80))
    terminal.show_tree(node.devices, node.gpus, Console(file=stream, width=80))
    assert rb"\xe9" in stream.buffer.getvalue()
    assert b"`- 0000:" in stream.buffer.getvalue()


def test_a_dry_run_lists_the_changes_in_order_with_their_costs(make_node):
    session = harness.session_for(make_node("switch-server"), virtualization=False)
    Repair(Goal("repaired", (), LADDER)).preview(session)
    node = node_report(session, "verify", dry=True)
    text = unwrapped(shown(report_of(node, dry=True), width=120))
    places = [text.index(f"{number}. {change.summary}") for number, change in enumerate(node.plan, 1)]
    assert len(places) > 2
    assert places == sorted(places)
    for said in ("iommu-translated", "iommu=pt", "(costs isolation, needs a reboot)", *node.plan[0].notes):
        assert said in text
    assert [text.count(TERMS[term]) for term in ("IOMMU", "ACS")] == [1, 1]
    assert "no cost" not in text
    assert "can take jobs" not in text


def planned(content):
    return PlannedChange(
        fix="nccl",
        summary="write a profile",
        declared=True,
        cost="none",
        reboot=False,
        actions=("write /etc/nccl.conf",),
        notes=(),
        files={"/etc/nccl.conf": f"# ours\n{content}\n"},
    )


def test_a_certain_change_after_a_possible_one_is_labelled_again():
    changes = [planned("A=1"), but(planned("B=1"), declared=False), planned("C=1")]
    labels = re.findall(r"(would do|if it fails) +\d", printed(terminal.show_plan, changes))
    assert labels == ["would do", "if it fails", "would do"]


def test_a_staged_repair_first_says_how_to_finish(make_node):
    text = unwrapped(shown(report_of(harness.fix(make_node(), reboot=False))))
    assert re.findall(r"(?:next step|advice) (\w+ \S+)", text) == ["Set p2p_reboot=true"]
    assert "likely cause iommu-translated" in text


def test_a_large_dry_run_never_folds_plans_that_differ():
    nodes = [passing(f"n{number}", plan=(planned(f"NCCL_X={number}"),)) for number in range(30)]
    assert len(set(re.findall(r"\| NCCL_X=\d+", shown(report_of(*nodes, dry=True))))) == 30


def test_a_dry_rollback_lists_the_history(make_node):
    node = make_node()
    (change,) = harness.fix(node).changes
    session = harness.session_for(node)
    Rollback("original").preview(session)
    text = unwrapped(shown(report_of(node_report(session, "rollback", dry=True), dry=True, mode="rollback")))
    assert f"history {change.id} (kept)" in text
    assert f"would do 1. undo {change.id}" in text


def test_an_audit_shows_drift_and_names_one_remedy_once():
    drift = tuple(Finding(cause="drift", evidence=f"the {x} changed", next_step="Onboard it.") for x in "ab")
    node = samples.NodeReport(name="moved", findings=drift)
    text = shown(report_of(but(node, name="still", findings=(), succeeded=True), node, mode="audit"))
    assert "drift the a changed drift the b changed next step Onboard it." in unwrapped(text)
    assert [row.split()[3] for row in table_of(text).splitlines()] == ["drift", "clean"]
    assert "No fault or drift on 1 of 2 nodes." in text


def test_an_empty_or_interrupted_run_is_told():
    assert "0 of 0 nodes" in shown(report_of())
    assert "interrupted" in shown(report_of(passing("a"), interrupted=True))


def test_the_matrix_has_sources_as_rows_and_wraps_for_many_gpus():
    text = printed(verification_page.show_measurements, measured(3, broken=[(0, 2)]))
    assert "GPU 0 - 25.0 corrupt GPU 1 25.0 - 25.0" in unwrapped(text)
    text = printed(verification_page.show_measurements, measured(16, broken=[(0, 15)], stand_in="paper"))
    assert widest(text) <= 80
    assert len(re.findall(r"  25\.0", text)) == 16 * 15 - 1
    assert "stand-in" in text


def test_the_tree_marks_acs():
    node = fixed("switch-server")
    text = printed(terminal.show_tree, node.devices, node.gpus)
    assert "0000:10:01.0 root port [ACS redirect]" in text
    assert "├─ 0000:12:00.0 switch port [ACS direct]" in text
    unread = [but(device, acs=None, acs_known=False) for device in node.devices]
    assert "root port [ACS unknown]" in printed(terminal.show_tree, unread, node.gpus)


def test_a_tree_with_a_loop_ends():
    top, *rest = fixed("switch-server").devices
    looped = [but(top, parent=rest[0].address), *rest]
    assert printed(terminal.show_tree, looped, fixed("switch-server").gpus).count(top.address) == 1


def test_empty_parts_say_so():
    assert printed(terminal.show_findings, []) == "No findings.\n"
    assert printed(terminal.show_plan, []) == "No changes to try.\n"
    assert "| NCCL_X=1" in printed(terminal.show_plan, [planned("NCCL_X=1")])


def test_ranges_pick_the_number_that_varies():
    assert in_ranges(["n10.dc1", "n9.dc1", "n8.dc1", "n12.dc1", "head"]) == "n[8-10,12].dc1, head"


@settings(deadline=None, database=None)
@given(st.sets(st.from_regex(r"[ab][0-9]{0,3}(-r[01])?", fullmatch=True), max_size=30))
def test_ranges_lose_and_invent_no_name(names):
    assert sorted(expanded(in_ranges(names))) == sorted(names)


@settings(deadline=None, database=None)
@given(st.text("ab ,;\n节", max_size=200), st.integers(12, 30), st.integers(0, 6))
def test_wrapping_loses_nothing_and_fits(text, width, hang):
    first, *rest = Printer(Console()).wrap(text, width, hang, keep_newlines=True)
    assert "".join("".join([first, *rest]).split()) == "".join(text.split())
    assert cell_len(first) <= width
    assert all(cell_len(line[hang:]) <= width - hang for line in rest)
