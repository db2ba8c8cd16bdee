"""A site's own steps inside the drain, on simulated nodes."""

from unittest import mock

import pytest

from remediate.engine.config import parse_settings
from remediate.engine.run import Run
from remediate.engine.session import Node
from remediate.engine.steps.maintain import Maintain
from remediate.engine.steps.verify import Verify
from tests.harness import QUICK, causes, deploy, finding, fix, run_for, take
from tests.lab import BROKEN, HEALTHY, Site

JOB = {"pid": 4100, "name": "python"}


class Update:
    """A firmware update that notes whom it flashed, and whether they were drained."""

    def __init__(self, site=None, **effects):
        self.site, self.effects, self.flashed = site, effects, []

    def steps(self, node, **options):
        def flash():
            assert self.site is None or node.folder.name in self.site.drained
            self.flashed.append(node.folder.name)
            node.alter(**{"bios": "P4.00", **self.effects})

        return Maintain("bios-4", (flash, "true"), **{"reboots": True, **options}), Verify()

    def on_fleet(self, nodes, dry=False, **settings):
        given = {**QUICK, **(self.site.commands if self.site else {}), **settings}
        parsed = parse_settings({f"p2p_{name}": value for name, value in given.items()})
        run = Run([Node(node.folder.name, node, parsed, simulated=True) for node in nodes], dry=dry)
        run.execute(lambda session: self.steps(session.node.transport))
        return run.report()


@pytest.mark.parametrize("machine", [HEALTHY, HEALTHY.but(repository={"by_operator": True})])
def test_it_drains_reboots_verifies_and_returns_each_node_once(make_node, tmp_path, machine):
    nodes, update = [make_node(machine) for _ in range(4)], Update(Site(tmp_path))
    report = update.on_fleet(nodes, max_down=2)
    assert [(each.outcome, each.ready, each.bios) for each in report.nodes] == [
        ("changed", True, "P4.00")
    ] * 4
    assert (update.site.most_drained <= 2, update.site.drains, update.site.drained) == (True, 4, [])
    assert update.on_fleet(nodes).succeeded
    assert (len(update.flashed), [len(node.boots) for node in nodes]) == (4, [1] * 4)


@pytest.mark.parametrize("harm", [{"bad_card": 1}, {"slots": HEALTHY.slots[:1] * 3}, {"answers": "never"}])
@pytest.mark.parametrize("has_scheduler", [True, False])
def test_an_update_that_harms_the_canary_reaches_no_other_node(make_node, tmp_path, harm, has_scheduler):
    nodes = [make_node(HEALTHY, slots=HEALTHY.slots[:1] * 4) for _ in range(4)]
    update = Update(Site(tmp_path) if has_scheduler else None, **harm)
    for _ in range(2):
        assert not update.on_fleet(nodes, max_down=4).succeeded
        assert update.flashed == ["node-1"]
    assert update.site is None or update.site.drained == ["node-1"]


def test_an_earlier_pass_does_not_vouch_for_steps_that_have_since_killed_a_node(make_node):
    nodes, update = [make_node(HEALTHY) for _ in range(4)], Update(answers="never")
    assert Update().on_fleet(nodes[:1]).succeeded
    update.on_fleet(nodes)
    report = update.on_fleet(nodes)
    assert update.flashed == ["node-2"]
    assert "node-2 cannot be read" in finding(report.nodes[2], "rollout-stopped").evidence
    assert Update().on_fleet(nodes[2:]).succeeded


def test_a_dry_run_foresees_that_a_node_which_cannot_be_read_holds_the_others_back(make_node):
    nodes = [make_node(HEALTHY), make_node(HEALTHY, answers="never")]
    report = Update().on_fleet(nodes, dry=True)
    assert "node-2 cannot be read" in finding(report.nodes[0], "rollout-stopped").evidence


def test_a_step_that_fails_keeps_the_node_out_until_all_have_run(make_node, tmp_path):
    node, site = make_node(HEALTHY), Site(tmp_path)
    report = take(node, Maintain("nic", ("false", "true"), reboots=True), Verify(), **site.commands)
    assert "exit status 1" in finding(report, "maintenance").evidence and not node.boots
    assert not deploy(node, "verify_p2p.py", **site.commands).ready and site.drained
    assert take(node, Maintain("nic", ("true",), reboots=True), Verify(), **site.commands).ready
    assert (site.drained, len(node.boots)) == ([], 1)


def test_without_leave_to_reboot_the_nodes_that_wait_count_as_down(make_node):
    nodes, update = [make_node(HEALTHY) for _ in range(4)], Update()
    report = update.on_fleet(nodes, reboot=False)
    assert sorted(each.outcome for each in report.nodes) == ["reboot-pending", *["skipped"] * 3]
    nodes[0].reboot()
    assert update.on_fleet(nodes).succeeded
    assert (len(update.flashed), [len(node.boots) for node in nodes]) == (4, [1] * 4)


@pytest.mark.parametrize(
    ("busy", "cause"),
    [
        ({"jobs": (JOB,)}, "busy"),
        ({"running_vms": ("a",)}, "running-vms"),
        ({"daemons": ("kubelet",)}, "no-drain"),
    ],
)
def test_no_step_is_taken_under_someones_work(make_node, busy, cause):
    node, update = make_node(HEALTHY, **busy), Update()
    assert cause in causes(take(node, *update.steps(node)))
    assert (update.flashed, node.boots) == ([], [])


def test_nor_in_a_dry_run_beside_a_repair_or_where_it_is_not_needed(make_node):
    node, update = make_node(BROKEN), Update()
    assert take(node, *update.steps(node), dry=True).most_reboots == 1
    take(node, *update.steps(node, unless="true"))
    fix(node, reboot=False)
    assert "repair-unfinished" in causes(take(node, *update.steps(node)))
    assert (update.flashed, node.boots) == ([], [])


def test_a_node_whose_root_is_in_ram_comes_back_and_is_returned(make_node, tmp_path):
    node, update = make_node(HEALTHY, root_in_ram=True), Update(Site(tmp_path))
    settings = {**update.site.commands, "baselines": tmp_path / "kept"}
    report = take(node, *update.steps(node), **settings)
    assert (report.ready, report.reboots, update.site.drained) == (True, 1, [])
    node.reboot()
    assert take(node, *update.steps(node), **settings).ready and len(update.flashed) == 1


def test_another_maintenance_does_not_end_one_that_failed(make_node):
    node, other = make_node(HEALTHY), (Maintain("motd", ("true",)), Verify())
    take(node, Maintain("nic", ("false",)))
    assert not take(node, *other).ready
    assert take(node, *other, acknowledged="maintenance").ready and fix(node).ready


def test_a_guard_that_cannot_run_lets_no_step_be_taken(make_node):
    node, update = make_node(HEALTHY), Update()
    assert take(node, *update.steps(node, unless="tru")).outcome == "refused" and not update.flashed


def test_no_other_node_is_flashed_while_the_canary_has_yet_to_pass(make_node):
    nodes, update = [make_node(HEALTHY) for _ in range(4)], Update()
    for _ in range(2):
        update.on_fleet(nodes, reboot=False, max_down="100%")
        assert update.flashed == ["node-1"]


def test_no_step_is_taken_on_a_node_that_was_returned_as_we_waited(make_node, tmp_path):
    node, update = make_node(HEALTHY, jobs=(JOB,)), Update(Site(tmp_path))

    def return_it():
        (update.site.folder / "node-1").unlink()
        node.alter(jobs=())

    with mock.patch("gevent.sleep", lambda _: return_it()):
        report = take(node, *update.steps(node), **update.site.commands)
    assert (report.outcome, update.flashed) == ("skipped", [])


def test_a_failing_node_that_was_returned_under_the_checks_is_not_called_drained(make_node, tmp_path):
    node, site = make_node(HEALTHY, bad_card=1), Site(tmp_path)
    node.before_action = lambda _, what: what == "dma-check" and (site.folder / "node-1").unlink(True)
    report = deploy(node, "verify_p2p.py", **site.commands)
    assert "left-drained" not in causes(report) and "returned it" in finding(report, "drain").evidence


def test_a_plan_is_no_consent_to_other_code_under_the_same_name(make_node, tmp_path):
    node, taken = make_node(HEALTHY), []

    def flash():
        taken.append("approved")

    approved = Maintain("nic", (flash,))
    dry = run_for(node, dry=True)
    dry.execute(lambda _: [approved])
    (plan := tmp_path / "plan.json").write_text(dry.report().model_dump_json())

    def flash():
        taken.append("edited")

    assert take(node, Maintain("nic", (flash,)), plan=plan).outcome == "refused" and not taken
    take(node, approved, plan=plan)
    assert taken == ["approved"]
