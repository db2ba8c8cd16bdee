"""A deploy's advice does what it says, even when it is pasted late or under a plan."""

import pytest

from tests.engine.test_approval import approved
from tests.harm.front_ends import advised
from tests.harness import declare, fix
from tests.lab import BROKEN, HEALTHY, INCURABLE, Lab, Site, named

A = "a-000"
JOB = [{"pid": 44, "name": "train"}]


def paste(lab, run, deploy):
    """Run the first command for that deploy which a run has advised."""
    action = next(each for each in advised(run.output) if each.name == deploy)
    limits = [word for name in action.names for word in ("--limit", f"@sim/{name}")]
    return lab.run(deploy, *limits, *["--dry"] * action.dry, **action.settings)


@pytest.mark.parametrize(
    "begun", [{"driver": "570"}, {"kernel_args": ["a=1", "b"], "nccl_env": {"NCCL_DEBUG": "WARN"}}]
)
def test_advice_to_finish_a_repair_has_the_settings_that_began_it(tmp_path, begun):
    lab = Lab(tmp_path, named("a", 1, HEALTHY))
    lab.run(reboot=False, **begun)
    lab[A].reboot()
    finished = paste(lab, lab.run("verify_p2p.py"), "fix_p2p.py")
    assert (finished.status, finished.nodes[A]["outcome"], lab.reboots) == (0, "repaired", [])


@pytest.mark.parametrize("settings", [{}, {"driver": "570"}, {"gpu_ids": "10de:ffff"}])
def test_a_swap_is_neither_withdrawn_nor_judged_under_a_job(make_node, settings):
    declare(node := make_node(HEALTHY), driver="570", reboot=False)
    node.reboot()
    node.alter(jobs=JOB)
    assert fix(node, reboot=False, **settings).outcome == "skipped"
    assert node.faults.cuda_starts


def test_advice_to_undo_a_run_spares_a_later_one(tmp_path):
    lab = Lab(tmp_path, named("a", 1, BROKEN))
    first = lab.run("nccl_profile.py", verify_command="exit 0", nccl_profile="no-p2p")
    lab.run()
    assert paste(lab, first, "rollback.py").nodes[A]["outcome"] == "rolled-back"
    assert "iommu=pt" in lab[A].booted


def test_advice_to_finish_a_rollback_spares_a_later_run(tmp_path):
    lab = Lab(tmp_path, named("a", 1, HEALTHY))
    lab.run(kernel_args="a=1")
    waiting = lab.run("rollback.py", reboot=False)
    lab[A].reboot()
    lab.run(kernel_args="b=2")
    paste(lab, waiting, "rollback.py")
    lab[A].reboot()
    assert "b=2" in lab[A].booted


def test_a_rollback_that_is_repeated_for_one_node_goes_no_further_back(tmp_path):
    lab = Lab(tmp_path, named("a", 2, BROKEN))
    lab.run()
    lab.run("kernel_args.py", "--limit", f"@sim/{A}", kernel_args="a=1")
    lab.run("rollback.py")
    lab.run("rollback.py", "--limit", "@sim/a-001")
    assert ["iommu=pt" in lab[name].booted for name in lab.machines] == [True, True]


@pytest.mark.parametrize("deploy", ["fix_p2p.py", "kernel_args.py"])
def test_no_advice_leads_round_a_plan(tmp_path, deploy):
    lab = Lab(tmp_path, named("a", 1, BROKEN))
    approved(lab, deploy, kernel_args="a=1")
    commands = advised(lab.run(deploy, plan="plan.json", kernel_args="mitigations=off").output)
    changing = [each for each in commands if "verify" not in each.name]
    assert changing and all(each.dry or each.settings.get("plan") == "plan.json" for each in changing)


def test_a_node_that_has_changed_since_its_plan_is_not_drained(tmp_path):
    lab, site = Lab(tmp_path, named("a", 1, BROKEN)), Site(tmp_path)
    approved(lab, "fix_p2p.py", **site.commands)
    lab[A].alter(bios="2000")
    lab[A].reboot()
    assert (lab.run(plan="plan.json", **site.commands).nodes[A]["outcome"], site.drains) == ("refused", 0)


def test_one_site_command_does_not_clear_the_failure_of_another(tmp_path):
    lab, site = Lab(tmp_path, named("a", 1, INCURABLE)), Site(tmp_path)
    for command in ("dma-check", "false", "true"):
        run = lab.run("verify_p2p.py", verify_command=command, **site.commands)
        assert (run.status, site.drained) == (1, [A])
    assert {"dma-check", "false"} <= {each.settings.get("verify_command") for each in advised(run.output)}


def test_a_broken_site_command_is_replaced_as_advised(tmp_path):
    lab = Lab(tmp_path, named("a", 1, HEALTHY))
    lab.run("verify_p2p.py", verify_command="false")
    assert paste(lab, lab.run("verify_p2p.py"), "verify_p2p.py").status == 0
    assert lab.run("verify_p2p.py").status == 0


def test_another_site_command_drops_no_workaround(make_node):
    node = make_node("workstation-bad-driver")
    assert fix(node).outcome == "workaround"
    fix(node, verify_command="true", retest_workarounds=True)
    node.reboot()
    assert not node.faults.copies_fail


def test_advice_to_try_passthrough_lifts_the_setting_that_forbids_it(tmp_path):
    lab = Lab(tmp_path, named("a", 1, BROKEN))
    assert paste(lab, lab.run("verify_p2p.py", iommu="keep"), "fix_p2p.py").status == 0
    assert "iommu=pt" in lab[A].booted


@pytest.mark.parametrize(
    ("machine", "way"), [({"sev_snp": True}, "SEV-SNP"), ({"root_in_ram": True}, "image")]
)
def test_no_repair_is_advised_that_would_refuse_passthrough(make_node, tmp_path, machine, way):
    report = fix(make_node(BROKEN, **machine), baselines=tmp_path / "kept")
    steps = [each.next_step for each in report.findings if each.cause == "iommu-translated"]
    assert steps and all(way in step and "which tries iommu=pt" not in step for step in steps)
