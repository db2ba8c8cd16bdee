"""A run whose only node is the machine that its user sits at."""

import signal
from collections.abc import Callable, Sequence
from typing import Any

from remediate.engine import reboot
from remediate.engine.agent_client import NodeError, Transport
from remediate.engine.node_report import node_report
from remediate.engine.run import Run
from remediate.engine.session import Node
from remediate.engine.steps.base import Step
from remediate.local import shell
from remediate.local.machine import Machine
from remediate.model import Finding, Settings
from remediate.model.servers import Server
from remediate.planning import verify_policy
from remediate.planning.reboot_policy import CONTROLLER
from remediate.report.situation import Situation


class LocalRun(Run):
    """The engine only stages a reboot here, since it could not wait for the machine that it runs on."""

    def __init__(
        self,
        machine: Machine,
        transport: Transport,
        settings: Settings,
        log: Callable[[str], None] = lambda message: None,
        warn: Callable[[str], None] = lambda message: None,
        **options: Any,
    ) -> None:
        node = Node(machine.name, transport, settings, log, warn, machine.simulated, attended=True)
        super().__init__([node], **options)
        (self.session,) = self.sessions
        self.session.never_reboot(CONTROLLER)

    def test_as_job_of_this_shell(self, python: shell.Python) -> None:
        """Have the checks run with this shell's variables, on the GPUs that those select."""
        session = self.session
        snapshot, settings = session.snapshot, session.settings
        present = max(len(snapshot.gpus()), len(snapshot.gpus(settings.gpu_ids)))
        visible = () if settings.gpu_ids or settings.verify_command else shell.visible_gpus(snapshot)
        if visible:  # p2p_expected_gpus still counts them all
            expected = None if settings.expected_gpus == present else settings.expected_gpus
            session.configure(settings.model_copy(update={"gpu_ids": visible, "expected_gpus": expected}))
        session.run_checks_as({**shell.request_for(settings, python), "gpus_present": present})

    def risks_of_testing(self) -> list[str]:
        snapshot, settings = self.session.view.last, self.session.settings
        if not snapshot or self.dry or verify_policy.obstacle(snapshot, settings):
            return []
        return verify_policy.risks(verify_policy.request(snapshot, settings))

    def take(self, steps: Sequence[Step]) -> None:
        """Take the steps. The first Ctrl-C lets the current one end, and a second stops at once."""

        def on_signal(*_: object) -> None:
            if not self.interrupt():
                raise KeyboardInterrupt
            self.session.log("stopping after this step")

        usual = signal.signal(signal.SIGINT, on_signal)
        try:
            self.execute(lambda _: steps)
        finally:
            signal.signal(signal.SIGINT, usual)

    def situation(self) -> Situation:
        """Gather all that the user may be told."""
        session, result = self.session, self.session.result
        awaits_reboot = result.outcome == "reboot-pending" and not self.rollout.interrupted
        obstacle = session.verdict(self.purpose, self.dry).obstacle
        is_busy = obstacle is not None and obstacle.cause == "busy"
        return Situation(
            node=node_report(session, self.purpose, self.dry),
            obstacle=obstacle,
            snapshot=session.view.last,
            settings=session.settings,
            plan=result.plan,
            incomplete=result.incomplete,
            declined=result.declined,
            way_round=result.way_round,
            most_reboots=result.most_reboots or 0,
            first_gpu=shell.first_gpu() if session.job else "0",
            awaits_reboot=awaits_reboot,
            risk_of_reboot=reboot.risk_to_own_machine(session) if awaits_reboot else None,
            servers=self.servers() if awaits_reboot or is_busy else (),
        )

    def servers(self) -> Sequence[Server]:
        """List what takes the GPUs in every boot, as far as that can be read."""
        snapshot = self.session.view.last
        jobs = verify_policy.jobs(snapshot, self.session.settings) if snapshot else []
        try:
            return self.session.client.find_servers([job.pid for job in jobs])
        except NodeError:
            return ()

    def reboot(self) -> Finding | None:
        """Reboot as the command's last act. Return what prevented that, if anything."""
        return reboot.reboot_own_machine(self.session)
