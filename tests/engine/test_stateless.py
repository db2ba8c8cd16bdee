"""Simulated nodes whose root is in RAM."""

import re

import pytest

from remediate.agent.probe import host
from remediate.agent.system import System
from remediate.cli import main
from tests.harness import audit, contents, deploy, finding, fix
from tests.lab import HEALTHY, Lab, Site

IN_RAM = HEALTHY.but(root_in_ram=True)


@pytest.fixture(autouse=True)
def controller_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("mounts", "cmdline", "expected"),
    [
        ("rootfs / rootfs rw", "", True),
        ("wwroot / tmpfs rw", "", True),
        ("rootfs / rootfs rw\n/dev/sda1 / ext4 rw\ntmpfs /run tmpfs rw", "", False),
        ("o / overlay rw,upperdir=/run/overlayfs,workdir=/run/w\ntmpfs /run tmpfs rw", "", True),
        ("o / overlay rw,upperdir=/data/upper\n/dev/sda2 /data xfs rw", "", False),
        ("/cow / overlay rw,upperdir=/cow/upper", "boot=casper", True),
        ("composefs / overlay ro,lowerdir+=/run/ostree/lower\ntmpfs /run tmpfs rw", "", False),
    ],
)
def test_a_root_in_ram_is_recognised(tmp_path, mounts, cmdline, expected):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/mounts").write_text(mounts)
    (tmp_path / "proc/cmdline").write_text(cmdline)
    assert host.read(System(str(tmp_path)), {})["root_in_ram"] is expected


def test_the_arguments_that_are_printed_mend_it_and_nothing_is_changed(make_node):
    node = make_node("stateless")
    before = contents(node.disk.root)
    report = fix(node)
    (advice,) = [each.next_step for each in report.findings if each.cause == "root-in-ram"]
    assert (report.outcome, node.boots, contents(node.disk.root)) == ("refused", [], before)
    node.alter(arguments=re.search("add `(.*?)`", advice)[1])
    node.reboot()
    assert fix(node).ready


def test_the_file_that_is_printed_was_measured_and_mends_it(make_node):
    node, nccl = make_node(IN_RAM, cumem_fault=True), {"verify_command": None, "checks": "all_reduce"}
    advice = finding(fix(node, **nccl), "root-in-ram").next_step
    lines = re.findall("`(.*?)`", re.search("give /etc/nccl.conf the lines ([^;]*)", advice)[1])
    assert "NCCL_P2P_DISABLE=1" not in lines and node.disk.read("/etc/nccl.conf") is None
    node.alter(files={"/etc/nccl.conf": "\n".join(lines) + "\n"})
    node.reboot()
    assert fix(node, **nccl).ready


@pytest.mark.parametrize(
    "declared", [{"kernel_args": "pcie_aspm=off"}, {"driver": "550"}, {"nccl_profile": "no-p2p"}]
)
def test_nothing_that_is_declared_is_written(make_node, declared):
    node = make_node(IN_RAM)
    before = contents(node.disk.root)
    assert "In its image" in finding(fix(node, **declared), "root-in-ram").next_step
    assert (node.boots, contents(node.disk.root)) == ([], before)


def test_its_baseline_is_kept_on_the_controller(tmp_path):
    lab = Lab(tmp_path, {"diskless": IN_RAM})
    before = contents(lab["diskless"].disk.root)
    assert lab.run("onboard.py", soak=0).status == 0
    assert contents(lab["diskless"].disk.root) == before
    file = tmp_path / "baselines/@sim%2Fdiskless.json"
    lab["diskless"].reboot()
    assert lab.run("audit.py").status == 0
    lab["diskless"].alter(slots=IN_RAM.slots[:1])
    lab["diskless"].reboot()
    assert "missing-gpu" in lab.run("audit.py").output
    file.write_bytes(b"\xff")
    assert "baseline-damaged" in lab.run("audit.py").output


def test_its_owner_is_told_the_cause_apart_from_why_we_stop(tmp_path, capsys):
    main(["fix", "-y", "--simulate", "stateless", "--data", "p2p_checks=driver_copy"])
    assert "Most likely the IOMMU" in " ".join(capsys.readouterr().out.split())


def test_the_health_timer_is_refused_in_a_few_words(make_node):
    assert len(finding(deploy(make_node(IN_RAM), "health.py"), "root-in-ram").next_step) < 200


def test_a_folder_that_cannot_be_written_is_named(make_node, tmp_path):
    (tmp_path / "file").write_text("")
    node = make_node(IN_RAM)
    report = deploy(node, "onboard.py", soak=0, baselines=tmp_path / "file")
    assert not report.succeeded and "p2p_baselines" in finding(report, "bad-setting").next_step
    assert audit(node, baselines=tmp_path / "file").succeeded


def test_a_reboot_loses_neither_our_drain_nor_the_failure(make_node, tmp_path):
    node, site = make_node("stateless"), Site(tmp_path)
    assert not fix(node, **site.commands).ready
    node.reboot()
    assert not deploy(node, "verify_p2p.py", **site.commands, verify_command="true").ready
    node.alter(arguments="iommu=pt")
    node.reboot()
    assert site.drained and fix(node, **site.commands).ready and not site.drained
    node.reboot()
    assert audit(node).health == "sound"
    (tmp_path / "baselines/node-1.notes.json").write_text("{")
    assert "node-1.notes.json" in finding(audit(node), "journal-damaged").evidence


@pytest.mark.parametrize("name", ["node-1.json", "node-1.notes.json"])
def test_a_kept_file_that_cannot_be_read_is_named(make_node, tmp_path, name):
    (tmp_path / "kept" / name).mkdir(parents=True)
    report = audit(make_node(IN_RAM), baselines=tmp_path / "kept")
    assert not report.succeeded and name in finding(report, "bad-setting").evidence


def test_kept_notes_with_a_damaged_byte_are_refused(make_node, tmp_path):
    (tmp_path / "node-1.notes.json").write_bytes(b'{"maintained": ["bios\xff4"]}')
    assert "is damaged" in finding(audit(make_node(IN_RAM), baselines=tmp_path), "journal-damaged").evidence
