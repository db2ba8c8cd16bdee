"""A workaround is measured again once the driver, kernel or BIOS has changed, and dropped if it can be."""

import pytest

from remediate.diagnosis import workarounds
from remediate.engine.capacity import Limits
from remediate.engine.rollout import Rollout
from remediate.sim.machine import Job
from tests.harness import causes, contents, declare, finding, fix, roll_back, snapshot_of
from tests.lab import BROKEN, HEALTHY

NCCL_CHECKS = {"verify_command": None, "checks": ["copy", "broadcast"], "stall_timeout": 1}


def p2p_is_off(node):
    return any("ForceP2P=0" in arg for arg in node.booted)


def after(node, **changes):
    node.alter(**changes)
    node.reboot()
    return node


@pytest.fixture
def worked_around(make_node):
    node = make_node(HEALTHY, peer_fault="zeros")
    assert (fix(node).outcome, p2p_is_off(node)) == ("workaround", True)
    return node


def test_an_unchanged_node_is_reminded_and_left_alone(worked_around):
    report = fix(after(worked_around))
    assert (report.outcome, report.reboots, finding(report, "workaround").severity) == (
        "unchanged",
        0,
        "note",
    )


@pytest.mark.parametrize("part", ["driver", "kernel", "bios"])
def test_one_that_is_no_longer_needed_is_dropped(worked_around, part):
    node = worked_around
    if part == "driver":
        declare(node, driver="550")
    elif part == "kernel":
        node.loader.add_kernel("6.8.0-40-generic")
    report = fix(after(node, peer_fault=None, **({"bios": "P4.10"} if part == "bios" else {})))
    assert (report.result, report.succeeded, report.reboots) == ("pass", True, 1)
    assert (causes(report, cured=True), p2p_is_off(after(node))) == (["workaround"], False)
    assert workarounds.in_effect(snapshot_of(node)) == []
    assert fix(node).outcome == "unchanged"


@pytest.mark.parametrize("flaky", [False, True])
def test_one_that_is_still_needed_stays_and_is_not_tried_again(worked_around, flaky):
    node, rollout = after(worked_around, bios="P4.10"), Rollout(Limits(max_down=1, failure_budget=1))
    if flaky:  # without the workaround, its first check passes
        node.alter(peer_fault=None)
        checks = []

        def fails_from_the_second(kind, subject):
            if subject == "dma-check" and not p2p_is_off(node):
                checks.append(node.alter(peer_fault="zeros" if checks else None))

        node.before_action = fails_from_the_second
    files = contents(node.disk.root)
    report = fix(node, rollout)
    assert (report.result, report.outcome, report.succeeded, rollout.capacity.failed) == (
        "pass",
        "workaround",
        True,
        [],
    )
    assert ("still needed" in finding(report, "workaround").evidence, p2p_is_off(node)) == (True, True)
    assert (contents(node.disk.root), fix(after(node)).reboots) == (files, 0)


@pytest.mark.parametrize(
    ("settings", "state"),
    [({"reboot": False}, {}), ({}, {"running_vms": ("windows",)})],
    ids=["no reboot", "VMs"],
)
def test_where_we_may_not_reboot_it_is_only_offered(worked_around, settings, state):
    node = after(worked_around, bios="P4.10", peer_fault=None)
    node.alter(**state)
    files = contents(node.disk.root)
    report = fix(node, **settings)
    assert (report.succeeded, report.outcome, contents(node.disk.root)) == (True, "unchanged", files)
    assert "the BIOS went from P3.50 to P4.10" in finding(report, "workaround").evidence
    assert "p2p_retest_workarounds=true" in finding(report, "workaround").next_step


def test_the_offer_can_be_taken_up_with_ones_own_reboot(worked_around):
    node = after(worked_around, bios="P4.10", peer_fault=None)
    assert fix(node, reboot=False, retest_workarounds=True).outcome == "reboot-pending"
    assert fix(after(node), reboot=False).succeeded
    assert not p2p_is_off(after(node))


def test_it_can_be_declined_for_good_and_a_job_defers_it(worked_around):
    node = after(worked_around, bios="P4.10", peer_fault=None)
    assert fix(node, retest_workarounds=False).reboots == 0
    node.alter(jobs=(Job(pid=7, name="train.py"),))
    assert (fix(node, retest_workarounds=True).outcome, p2p_is_off(node)) == ("skipped", True)


def test_arguments_that_were_kept_with_it_stay_and_all_can_be_undone(make_node):
    node = make_node(BROKEN, peer_fault="zeros", arguments="quiet nvidia.NVreg_RegistryDwords=Theirs=1")
    files, booted = contents(node.disk.root), node.booted
    fix(node, kernel_args=["pci=noaer"])
    fix(after(node, bios="P4.10", peer_fault=None, translation_fault=None), kernel_args=["pci=noaer"])
    assert set(after(node).booted) == {*booted, "pci=noaer"}
    roll_back(node)
    assert p2p_is_off(node)
    roll_back(node, "original")
    assert (node.booted, contents(node.disk.root)) == (booted, files)


@pytest.mark.slow
def test_an_nccl_profile_ends_without_a_reboot_but_only_on_nccls_word(make_node):
    node = make_node("nccl-hang")
    files = contents(node.disk.root)
    assert fix(node, **NCCL_CHECKS).outcome == "workaround"
    after(node, bios="P4.10")
    assert fix(node, reboot=False).outcome == "unchanged"  # the site's check tests no NCCL
    assert "still needed" in finding(fix(node, reboot=False, **NCCL_CHECKS), "workaround").evidence
    report = fix(after(node, bios="P4.20", nccl_p2p_fault=None), reboot=False, **NCCL_CHECKS)
    assert (report.succeeded, report.reboots, node.disk.read("/etc/nccl.conf")) == (True, 0, None)
    roll_back(node, "original")
    assert contents(node.disk.root) == files


def test_a_declared_profile_stays(make_node):
    node = make_node(HEALTHY)
    declare(node, nccl_profile="no-p2p")
    assert fix(after(node, bios="P4.10"), **NCCL_CHECKS).outcome == "unchanged"
