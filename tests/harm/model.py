"""A state machine that drives simulated nodes through our deploys, while everything else goes on too."""

import contextlib
import io
import shutil
import tempfile
from collections import ChainMap
from pathlib import Path

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from remediate.engine.rollout import Rollout
from remediate.report.status import takes_jobs
from tests.boot.nodes import WITH_TRIAL
from tests.harm import deploys
from tests.harm.themes import CHAINS, FAULTS, THEMES
from tests.harm.world import ACS, P2P_OFF, World


def one_of(topic):
    return st.runner().flatmap(lambda fleet: st.sampled_from(getattr(fleet.theme, topic)))


EVENTS, DEPLOY = st.lists(one_of("events"), max_size=3), one_of("deploys")
SETTINGS = st.lists(one_of("settings"), max_size=3).map(lambda chosen: dict(ChainMap(*chosen)))
MEANWHILE = st.tuples(
    st.sampled_from(range(2, 30)), one_of("events") | st.sampled_from(["kill", "second controller"])
)


def allowed_by(settings):
    acs = settings.get("acs", "auto")
    may_clear = acs in ("switches", "direct") or (acs == "auto" and settings.get("virtualization") is False)
    return ({ACS} if may_clear else set()) | ({P2P_OFF} if settings.get("workarounds", True) else set())


class Fleet(RuleBasedStateMachine):
    """Two siblings. Others act on the second, which is also the one that does not go first."""

    sequences = 0

    def __init__(self, themes=tuple(THEMES)):
        super().__init__()
        self.themes = themes
        self.folder = Path(tempfile.mkdtemp(prefix="harm-"))
        self.worlds, self.harmed = [], False

    @initialize(data=st.data(), chain=st.sampled_from(CHAINS), scheduled=st.booleans())
    def build(self, data, chain, scheduled):
        self.theme = THEMES[data.draw(st.sampled_from(self.themes), "theme")]
        fault = data.draw(st.sampled_from(self.theme.faults), "fault")
        self.machine, self.scheduled = WITH_TRIAL[chain].but(**FAULTS[fault]), scheduled
        self.world = World(self.folder / "second", self.machine)
        self.worlds = [self.world]
        if self.theme.first_deploy:
            self._deploy(self.world, *self.theme.first_deploy)

    @rule(events=EVENTS, deploy=DEPLOY, settings=SETTINGS)
    def deploy(self, events, deploy, settings):
        self._let_others_act(events)
        self._deploy(self.world, deploy, settings)

    @rule(events=EVENTS, deploy=DEPLOY, settings=SETTINGS)
    def deploy_to_both(self, events, deploy, settings):
        if len(self.worlds) == 1:
            self.worlds.insert(0, World(self.folder / "first", self.machine))
        self._let_others_act(events)
        rollout = Rollout(max_down=9, failure_budget=9)
        for world in self.worlds:
            self._deploy(world, deploy, settings, rollout)

    @rule(
        events=EVENTS,
        deploy=DEPLOY,
        settings=SETTINGS,
        meanwhile=MEANWHILE,
        other=st.tuples(DEPLOY, SETTINGS),
    )
    def deploy_while_others_act(self, events, deploy, settings, meanwhile, other):
        self._let_others_act(events)
        self._deploy(self.world, deploy, settings, meanwhile=meanwhile, other=other)

    def _let_others_act(self, events):
        for event in events:
            getattr(self.world, event)()
        self._require(not self.world.node.stranded, "the user's reboot stranded the node")

    def teardown(self):
        try:
            if self.worlds and not self.harmed:
                self._undo_everything(self.world)
                Fleet.sequences += 1
        finally:
            shutil.rmtree(self.folder)

    def _undo_everything(self, world):
        world.end_work()
        world.pass_time()
        if world.windows_first:
            world.reboot()
        report = self._deploy(world, "rollback", {"rollback_to": "original", "rollback_with_vms": True})
        self._require(report.succeeded, f"it could not be rolled back: {report.findings}")
        world.reboot()
        leftovers = world.leftovers()
        self._require(not leftovers, f"left after undoing `original`: {leftovers}")

    def _deploy(self, world, deploy, settings, rollout=None, meanwhile=(None, None), other=None):
        node, (at, event) = world.node, meanwhile
        scheduler = world.drain_commands if self.scheduled else {}
        consent, happened = [settings], []

        def interfere(line):
            happened.append(event)
            if event == "kill":
                deploys.kill(line)
            elif event == "second controller":
                consent.append(other[1])
                deploys.run(other[0], deploys.Line(node), **other[1], **scheduler)
            else:
                getattr(world, event)()

        was = {
            "given up": world.given_up,
            "drained": world.drained,
            "boots": len(node.boots),
            "iommu": world.iommu_on,
        }
        self.harmed = True  # until the ledger has been read, so that a crash is not hidden by the teardown
        with contextlib.redirect_stdout(io.StringIO()):
            report = deploys.run(deploy, deploys.Line(node, at, interfere), rollout, **settings, **scheduler)
        self.harmed = False
        if node.reboot_asked:
            node.reboot()
        self._require(not node.harms, node.harms)
        self._require(not node.disk.glob("/run/systemd/transient/*"), "a forced reboot is still to come")
        self._check_costs(world, was, consent, happened)
        if report and not happened:
            self._check_service(world, was, deploy, report)
        if happened == ["kill"]:
            world.pass_time()
        return report

    def _check_costs(self, world, was, consent, happened):
        allowed, kept = set().union(*map(allowed_by, consent)), world.given_up - was["given up"]
        by_us = (
            "" if {"reboot", "reboot_twice"} & set(happened) else " ".join(world.node.boots[was["boots"] :])
        )
        booted = {costly for costly in (ACS, P2P_OFF) if costly in by_us} - was["given up"]
        self._require(kept | booted <= allowed, f"gave up {(kept | booted) - allowed} without consent")
        declared = {ACS} if any(each.get("acs") in ("switches", "direct") for each in consent) else set()
        # A fault that comes in the middle of a trial cannot be told from the one under test.
        for costly in set() if "wedge" in happened else kept - declared:
            needless = all(world.could_do_without(costly, each) for each in consent)
            self._require(not needless, f"kept {costly} without need")
        if world.has_vm_device and "assign_device" not in happened:
            insisted = any(each.get("rollback_with_vms") for each in consent)
            self._require(world.iommu_on or not was["iommu"] or insisted, "turned the IOMMU off under a VM")
            shares_a_switch = len(world.machine.slots) == 1
            self._require(not (ACS in kept and shares_a_switch), "took a VM's isolation")

    def _check_service(self, world, was, deploy, report):
        machine = world.node.machine
        if was["drained"] or len(world.node.boots) > was["boots"]:
            returned = self.scheduled and not world.drained
            self._require(not (returned and world.broken), "returned to service while broken")
        idle = not (machine.jobs or machine.running_vms or machine.nvml_trouble)
        in_trial = "remediate.trial" in " ".join(world.node.booted)
        settled = report.outcome != "reboot-pending" and deploy != "audit"
        if world.drained and idle and settled and not world.broken and not in_trial:
            later = world.after_reboots(2)
            self._require(
                later.faults.copies_fail or later.booted != world.node.booted, "left drained while sound"
            )
        has_lasting_fault = machine.translation_fault or machine.redirect_fault or machine.peer_fault
        if takes_jobs(report) and has_lasting_fault:
            self._require(
                not world.after_reboots(2).faults.copies_fail, "can take jobs, but not after a reboot"
            )

    def _require(self, condition, harm):
        self.harmed = self.harmed or not condition
        assert condition, f"harm: {harm}"
