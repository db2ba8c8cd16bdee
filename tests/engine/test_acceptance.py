"""Accepting a node: its specification, the soak, and a site's further checks. The nodes are simulated."""

import pytest

from remediate.engine.config import SettingsError, parse_settings
from remediate.sim.catalogue import RTX_A6000
from tests.fabrics import SXM, but, hgx, refit
from tests.harness import audit, causes, deploy, finding, fix
from tests.lab import BROKEN, HEALTHY, Site
from tests.slow import slow

COPIES = {"verify_command": None, "checks": "copy"}
FLAKY_LATE = 1  # a seed with which three checks pass after the first failure


def with_card(**changes):
    return HEALTHY.but(slots=((RTX_A6000,), (but(RTX_A6000, **changes),)))


@pytest.mark.parametrize(
    ("machine", "expect", "evidence"),
    [
        (hgx(but(SXM, nvlinks=9)), "nvlinks=12", "nvlinks is 9, 25% below 12, for GPU 3 (0000:43:00.0)"),
        (hgx(last_nic=None), "rdma_ports=4", "rdma_ports is 3, 25% below 4"),
        (with_card(slot_width=4), "link_width=16", "link_width is 4, 75% below 16, for GPU 1 (0000:21:00.0)"),
        (with_card(width=8), "link_width=16", "link_width is 8, 50% below 16, for GPU 1 (0000:21:00.0)"),
        (HEALTHY, "link_generation=5", "link_generation is 4, 20% below 5, for GPU 0 (0000:11:00.0)"),
    ],
)
def test_a_node_below_its_specification_is_not_ready(make_node, tmp_path, machine, expect, evidence):
    node, site = make_node(machine), Site(tmp_path)
    report = deploy(node, "onboard.py", expect=expect, soak=0, **site.commands)
    assert (report.ready, finding(report, "below-spec").evidence) == (False, evidence)
    assert site.drained and not node.boots and not node.disk.read("/var/lib/remediate/baseline.json")
    assert not audit(node, expect=expect).succeeded


@pytest.mark.parametrize(
    ("expect", "way_out"),
    [
        ("link_width=16", {"expect": "link_width=8"}),
        ("link_width=16", {"acknowledged": "below-spec"}),
        ("copy_gb_per_s=20", {"expect": "copy_gb_per_s=5"}),
        ("gpus=4", {"expect": "gpus=2"}),
        ("gpus=4", {"expected_gpus": 2}),
    ],
)
def test_a_run_without_the_specification_returns_no_node_that_is_below_it(
    make_node, tmp_path, expect, way_out
):
    node, site = make_node(with_card(width=8)), Site(tmp_path)
    assert not deploy(node, "verify_p2p.py", expect=expect, **COPIES, **site.commands).ready
    for checks in COPIES, {}, COPIES:
        report = deploy(node, "verify_p2p.py", **checks, **site.commands)
        assert ("below-spec" in causes(report), report.ready, bool(site.drained)) == (True, False, True)
    assert deploy(node, "verify_p2p.py", **way_out, **COPIES, **site.commands).ready and not site.drained
    assert deploy(node, "verify_p2p.py", **site.commands).ready and audit(node).succeeded


def test_a_missing_gpu_that_is_acknowledged_is_not_put_on_record(make_node):
    node, settings = make_node(HEALTHY), {"expect": "gpus=4", "acknowledged": "missing-gpu"}
    assert deploy(node, "verify_p2p.py", **settings).ready and audit(node, **settings).succeeded


def test_a_node_that_was_mended_meets_what_an_earlier_run_asked_for(make_node):
    node = make_node(with_card(width=8))
    deploy(node, "verify_p2p.py", expect="link_width=16")
    refit(node, HEALTHY)
    assert deploy(node, "verify_p2p.py").ready and audit(node).succeeded


def test_speeds_and_links_are_judged_as_they_are_under_load(make_node):
    expect = {"gpus": 2, "link_width": 16, "link_generation": 4, "copy_gb_per_s": 20}
    idle = make_node(with_card(idle_link=(2.5, 8)))
    assert audit(idle, expect=expect).succeeded
    assert deploy(idle, "verify_p2p.py", expect=expect, **COPIES).ready
    slow_link = make_node(with_card(idle_link=(2.5, 16), speed=8.0))
    report = deploy(slow_link, "verify_p2p.py", expect=expect, **COPIES)
    assert [str(each) for each in report.shortfalls] == [
        "link_generation is 3, 25% below 4",
        "copy_gb_per_s is 12.5, 38% below 20",
    ]
    assert not report.ready


def test_a_gpu_has_one_index_whichever_are_tested(make_node):
    node = make_node(HEALTHY, slots=(*HEALTHY.slots, (but(RTX_A6000, width=4),)))
    settings = {"gpu_ids": "21:00.0,31:00.0", "expect": "link_width=16,copy_gb_per_s=20"}
    report = deploy(node, "verify_p2p.py", **settings, **COPIES)
    assert [each.where for each in report.shortfalls] == [
        "GPU 2 (0000:31:00.0)",
        "GPU 1 to GPU 2",
    ]


def test_what_was_not_measured_does_not_meet_the_specification(make_node):
    report = deploy(make_node(HEALTHY), "verify_p2p.py", expect="all_reduce_gb_per_s=10")
    assert not report.ready and "was not measured" in finding(report, "below-spec").evidence


def test_the_specification_counts_gpus(make_node):
    assert deploy(make_node(HEALTHY), "verify_p2p.py", expect="gpus=4").result == "fail"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"p2p_expect": {"nvlink": 18}}, "'nvlink' is none of gpus, nvlinks"),
        ({"p2p_expect": "8 GPUs"}, "gpus=8,nvlinks=18"),
        ({"p2p_expect": {"copy_gb_per_s": -1}}, "greater than 0"),
        ({"p2p_expect": "gpus=8", "p2p_expected_gpus": 4}, "differ"),
        ({"p2p_extra_checks": "['a','b']"}, "plain double quotes"),
        ({"p2p_expect": "gpus=2,gpus=3"}, "twice"),
        ({"p2p_soak": True}, "should be a number"),
    ],
)
def test_a_mistake_in_these_settings_is_named(data, words):
    with pytest.raises(SettingsError, match=words):
        parse_settings(data)


@pytest.mark.parametrize(("count", "most"), [(10, 0), slow(100, 2)])
def test_onboarding_turns_flaky_nodes_away(make_node, count, most):
    nodes = [make_node(HEALTHY, flaky=0.3, seed=seed) for seed in range(count)]
    assert sum(bool(deploy(node, "onboard.py").ready) for node in nodes) <= most
    assert sum(len(node.boots) for node in nodes) <= count // 10  # three failures in a row look like a fault


@pytest.mark.parametrize("count", [1, slow(100)])
def test_onboarding_soaks_sound_nodes_once_and_accepts_them(make_node, count):
    for seed in range(count):
        node = make_node(HEALTHY, seed=seed, speed_noise=0.1)
        report = deploy(node, "onboard.py")
        assert (report.ready, report.verification.rounds, node.checks) == (True, 15, 15)


def test_a_soak_lasts_as_long_as_it_is_asked_to(make_node):
    node = make_node(HEALTHY)
    assert deploy(node, "verify_p2p.py", soak=200).ready
    assert 200 <= node.seconds_passed <= 210


def test_an_extra_check_runs_in_the_same_drain(make_node, tmp_path):
    site = Site(tmp_path)
    report = deploy(make_node(HEALTHY), "verify_p2p.py", extra_checks=["true", "dma-check"], **site.commands)
    assert [(each.name, each.status) for each in report.verification.extra_checks] == [
        ("true", "ok"),
        ("dma-check", "ok"),
    ]
    assert (report.ready, site.drains, site.drained) == (True, 1, [])


def test_a_failing_extra_check_fails_the_node_and_undoes_no_repair(make_node, tmp_path):
    node, site = make_node(BROKEN), Site(tmp_path)
    report = fix(node, extra_checks="false", **site.commands)
    assert (report.result, report.outcome, len(node.boots)) == ("fail", "repaired", 1)
    assert site.drained and "failed-before" not in causes(report)

    without_it = deploy(node, "verify_p2p.py", extra_checks="true", **site.commands)
    assert "`false`" in finding(without_it, "failed-before").evidence and site.drained
    assert deploy(node, "verify_p2p.py", acknowledged="failed-before:extra check", **site.commands).ready
    assert deploy(node, "verify_p2p.py", **site.commands).ready and not site.drained


def test_an_extra_check_that_passes_again_returns_the_node(make_node):
    node = make_node(HEALTHY, bad_card=0)
    assert deploy(node, "verify_p2p.py", verify_command="true", extra_checks="dma-check").result == "fail"
    node.alter(bad_card=None)
    assert deploy(node, "verify_p2p.py", verify_command="true", extra_checks="dma-check").ready


def test_an_extra_check_that_cannot_run_is_no_pass(make_node):
    report = deploy(node := make_node(HEALTHY), "verify_p2p.py", extra_checks="dcgmi diag -r 1")
    assert not report.ready and "could not run" in finding(report, "extra-check").evidence
    assert not audit(node).succeeded and not deploy(node, "verify_p2p.py").ready
    assert deploy(node, "verify_p2p.py", acknowledged="failed-before:extra check").ready


def test_a_link_that_was_not_seen_at_work_does_not_meet_the_specification(make_node):
    report = deploy(make_node(with_card(speed=8.0)), "verify_p2p.py", expect="link_generation=4")
    assert not report.ready and "was not measured" in finding(report, "below-spec").evidence


@pytest.mark.parametrize(
    "machine",
    [with_card(errors_per_check={"aer_dev_correctable": 20}), HEALTHY.but(flaky=0.2, seed=FLAKY_LATE)],
)
def test_what_a_soak_found_takes_a_soak_to_clear(make_node, tmp_path, machine):
    node, site = make_node(machine), Site(tmp_path)
    assert deploy(node, "onboard.py", **site.commands).verification.rounds > 3
    assert audit(node).health == "fault"
    assert not deploy(node, "verify_p2p.py", **site.commands).ready
    assert not deploy(node, "verify_p2p.py", **site.commands, soak=0).ready and site.drained
    node.alter(slots=HEALTHY.slots, flaky=0)
    assert deploy(node, "verify_p2p.py", **site.commands).verification.rounds == 15
    assert not site.drained and audit(node).health == "sound"


def test_a_speed_below_the_specification_stays_on_record_until_the_same_checks_pass(make_node):
    node = make_node(with_card(width=8))
    assert not deploy(node, "verify_p2p.py", expect="copy_gb_per_s=20", **COPIES).ready
    assert "38% below 20" in finding(audit(node), "failed-before").evidence
    assert not deploy(node, "verify_p2p.py").ready
    assert deploy(node, "verify_p2p.py", expect="copy_gb_per_s=12", **COPIES).ready
