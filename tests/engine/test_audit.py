import pytest

from remediate.model.baseline import PATH as BASELINE
from remediate.model.report import Report
from remediate.report import prometheus
from remediate.sim import kernel
from remediate.sim.catalogue import RTX_A6000
from remediate.sim.machine import Job
from tests.harness import (
    audit,
    causes,
    contents,
    declare,
    finding,
    fix,
    record_baseline,
    roll_back,
)
from tests.lab import BROKEN, HEALTHY, Lab, evidence

DROP_IN = "/etc/default/grub.d/zzz-site.cfg"


def drift(node, **settings):
    report = audit(node, **settings)
    found = "\n".join(finding.evidence for finding in report.findings if finding.cause == "drift")
    assert report.succeeded == (not found)
    return found


@pytest.fixture
def node(make_node):
    node = make_node(BROKEN)
    fix(node, driver="hold")
    return record_baseline(node)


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
    node.disk.write(BASELINE, content)
    report = audit(node)
    assert (report.succeeded, "baseline-damaged" in causes(report)) == (False, True)


def test_it_is_one_request_and_safe_beside_a_job(node):
    node.alter(jobs=(Job(pid=4242, name="python"),))
    before, requests, actions, exchange = contents(node.disk.root, skip=()), [], [], node.exchange
    node.exchange = lambda *request: requests.append(request) or exchange(*request)
    node.before_action = lambda *action: actions.append(action)
    assert audit(
        node,
        driver="hold",
        **dict.fromkeys(("drain_command", "undrain_command", "drained_command"), "exit 9"),
    ).succeeded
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"kernel_args": ["pcie_aspm=off"]}, {"acs": "direct"}, {"nccl_profile": "debug"}, {"driver": "550"}],
    ids=str,
)
def test_our_own_verified_change_is_no_drift_nor_is_undoing_it(node, change):
    assert declare(node, **change).outcome == "repaired"
    assert drift(node) == ""
    node.reboot()
    assert drift(node) == ""
    roll_back(node)
    assert drift(node) == ""


def test_a_driver_swap_of_ours_does_not_hide_someones_driver_options(node):
    node.disk.write("/etc/modprobe.d/site.conf", 'options nvidia NVreg_RegistryDwords="RMSomething=1"\n')
    node.reboot()
    assert "driver options" in drift(node)
    assert declare(node, driver="550").outcome == "repaired"
    assert "driver options" in drift(node)


def test_our_own_change_hides_nobody_elses(node):
    node.alter(bios="P3.80")
    node.disk.write(DROP_IN, 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX nosmt"\n')
    regenerate(node)
    node.reboot()
    declare(node, kernel_args=["pcie_aspm=off"])
    found = drift(node)
    assert "BIOS was P3.50" in found and "add nosmt" in found and "pcie_aspm" not in found


@pytest.mark.parametrize(
    ("line", "severity"),
    [
        ("NVRM: Xid (PCI:0000:11:00): 48, pid=4101, An uncorrectable double bit error", "fault"),
        ("NVRM: Xid (PCI:0000:11:00): 74, pid=4101, NVLink: fatal error detected on link 2", "fault"),
        ("NVRM: Xid (PCI:0000:11:00 GPU-I:05): 95, pid=7194, Uncontained: LTC TAG", "fault"),
        ("NVRM: Xid (PCI:0000:21:00): 119, pid=2210, Timeout waiting for RPC from GSP", "fault"),
        ("nvidia-nvswitch3: SXid (PCI:0000:c7:00.0): 20034, Fatal, Link 30 LTSSM Fault Up", "fault"),
        ("NVRM: Xid (PCI:0000:11:00): 92, High single-bit ECC error rate", "warning"),
        ("NVRM: Xid (PCI:0000:11:00): 31, pid=5120, MMU Fault", None),
        ("nvidia-nvswitch3: SXid (PCI:0000:c7:00.0): 12028, Non-fatal, Link 32", None),
    ],
)
def test_an_error_that_the_driver_logged_is_found(make_node, line, severity):
    node = make_node(HEALTHY)
    kernel.log(node.disk, [f"[ 8812.004] {line}"])
    report = audit(node)
    assert [each.severity for each in report.findings if each.cause == "hardware"] == [severity][
        : bool(severity)
    ]
    assert report.succeeded == (severity != "fault")


def test_an_acknowledged_finding_is_a_note_and_others_of_its_cause_are_not(make_node):
    node = make_node(HEALTHY)
    kernel.log(node.disk, ["NVRM: Xid (PCI:0000:11:00): 94, Contained"])
    report = audit(node, acknowledged="hardware:0000:11:00")
    assert report.succeeded and finding(report, "hardware").severity == "note"
    kernel.log(node.disk, ["NVRM: Xid (PCI:0000:21:00): 48, DBE"])
    assert not audit(node, acknowledged="hardware:0000:11:00").succeeded


def test_acknowledging_passes_no_node(make_node):
    report = declare(make_node(BROKEN), acknowledged="iommu-translated")
    assert (report.result, finding(report, "iommu-translated").severity) == ("fail", "fault")


def test_an_audit_does_not_say_that_a_node_is_not_ready(node):
    report = audit(node)
    assert report.ready is None
    assert "remediate_node_ready" not in prometheus.render(Report(mode="audit", nodes=[report]))
