import pytest

from remediate.engine import baseline
from remediate.engine.node_report import node_report
from remediate.sim.catalogue import RTX_A6000
from remediate.sim.machine import Job
from tests.harness import causes, contents, fix, session_for
from tests.lab import BROKEN, HEALTHY, Lab, evidence

DROP_IN = "/etc/default/grub.d/zzz-site.cfg"


def audit(node, **settings):
    session = session_for(node, **settings)
    with session.catch_errors():
        baseline.audit(session)
    report = node_report(session, "audit", dry=False)
    assert "internal-error" not in causes(report), report.findings
    return report


def drift(node, **settings):
    report = audit(node, **settings)
    found = "\n".join(finding.evidence for finding in report.findings if finding.cause == "drift")
    assert report.succeeded == (not found)
    return found


@pytest.fixture
def node(make_node):
    node = make_node(BROKEN)
    fix(node, driver="hold")
    session = session_for(node)
    session.ensure_verified()
    baseline.record(session)
    return node


def regenerate(node):
    node.loader.add_kernel(node.machine.kernel)


def test_neither_the_trials_boot_nor_an_ordinary_one_is_drift(node):
    assert drift(node, iommu="passthrough", driver="hold") == ""
    node.reboot()
    assert drift(node, iommu="passthrough", driver="hold") == ""


def test_a_repair_that_is_taken_out_shows_before_the_next_boot_and_after(node):
    for path in node.disk.glob("/etc/default/grub.d/*remediate*"):
        node.disk.remove(path)
    regenerate(node)
    found = drift(node)
    assert ("at the next boot" in found, "iommu=pt" in found, "as booted" in found) == (True, True, False)
    node.reboot()
    assert "IOMMU mode was passthrough in the baseline, and is translated now" in drift(node)
    assert "as booted" in drift(node)


def test_an_edit_that_no_boot_entry_has_yet_is_drift(node):
    node.disk.write(DROP_IN, 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX amd_iommu=off"\n')
    assert "amd_iommu=off" in drift(node)


def test_a_kernel_that_waits_for_the_next_boot(node):
    node.loader.add_kernel("6.8.0-40-generic")
    assert "at the next boot the kernel is 6.8.0-40-generic" in drift(node)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"bios": "P4.00"}, "BIOS was P3.50"),
        (
            {"slots": ((RTX_A6000,), (RTX_A6000.model_copy(update={"width": 8}),))},
            "was x16 in the baseline, and is x8",
        ),
        ({"slots": ((RTX_A6000,),)}, "GPU count was 2"),
    ],
)
def test_hardware_that_changed(node, changes, expected):
    node.alter(**changes)
    node.reboot()
    assert expected in drift(node)


def test_a_hold_that_someone_lifted(node):
    node.drivers.packages.mark(list(node.drivers.packages.installed()), held=False)
    assert "hold" in drift(node)


@pytest.mark.parametrize(
    "settings", [{"kernel_args": "pcie_aspm=off"}, {"driver": "550"}, {"nccl_env": {"NCCL_DEBUG": "WARN"}}]
)
def test_a_declared_setting_that_is_not_met_needs_no_baseline(make_node, settings):
    assert "a declared setting is not met" in drift(make_node(HEALTHY), **settings)


@pytest.mark.parametrize("content", ["", "[]", '{"format": 2}', "\udcff"])
def test_a_damaged_baseline_is_no_clean_audit(node, content):
    node.disk.write(baseline.PATH, content)
    report = audit(node)
    assert (report.succeeded, "baseline-damaged" in causes(report)) == (False, True)


def test_it_is_one_request_and_safe_beside_a_job(node):
    node.alter(jobs=(Job(pid=4242, name="python"),))
    before, requests, actions, exchange = contents(node.disk.root, skip=()), [], [], node.exchange
    node.exchange = lambda *request: requests.append(request) or exchange(*request)
    node.before_action = lambda *action: actions.append(action)
    assert audit(node, driver="hold", drain_command="false", undrain_command="false").succeeded
    assert len(requests) == 1
    assert not [action for action in actions if action[0] != "run" or "dma-check" in action[1]]
    assert contents(node.disk.root, skip=()) == before


def test_the_exit_status(tmp_path):
    machines = {"well": HEALTHY, "drifted": HEALTHY, "away": HEALTHY.but(answers="never")}
    lab = Lab(tmp_path, machines, {"drifted": {"p2p_kernel_args": "a=1"}, "away": {"p2p_connect_retries": 0}})
    runs = {name: lab.run("audit.py", "--limit", f"@sim/{name}") for name in machines}
    assert [run.status for run in runs.values()] == [0, 1, 1]
    assert runs["well"].node["result"] == "unverified"
    assert evidence(runs["drifted"].node, "drift")
