"""A run: some steps on some nodes, from the first probe to the report. Every front end drives one."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

import gevent
from gevent.lock import BoundedSemaphore

from remediate.engine import drain, plans, run_identity
from remediate.engine.config import SettingsError, parse_settings
from remediate.engine.fleet import FleetSettings
from remediate.engine.node_report import node_report
from remediate.engine.rollout import Rollout
from remediate.engine.session import Node, NodeSession
from remediate.engine.steps.base import Step
from remediate.model import Finding, Settings, Skipped
from remediate.model.report import Mode, NodeReport, Report
from remediate.planning import undo_scope
from remediate.planning.judge import Purpose
from remediate.util.text import timestamp

PROBES_AT_ONCE = 64  # bounds the replies that the controller holds
# Of the steps' purposes, the first here is the run's: an audit beside a repair excuses no node from passing.
PURPOSES: tuple[Purpose, ...] = ("rollback", "verify", "cluster", "audit", "explain", "health")
Ask = Callable[[NodeSession, Step], bool]
SHARED = ("p2p_max_down", "p2p_failure_budget", "p2p_report", "p2p_report_formats")
NEEDED_EARLY = ("p2p_max_connecting", "p2p_connect_retries", "p2p_plan", "p2p_baselines")


class Run:
    """Holds the sessions, the rollout and the state of an interruption, and makes the report.

    `execute` does it all. pyinfra has passes and an order of its own, so it calls `declare`, `finding_work`
    and `do` itself. Nodes work side by side in greenlets, whether or not gevent has patched the process.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        deploy: str = "",
        dry: bool = False,
        ask: Ask | None = None,
        run_id: str | None = None,
        rollout: Rollout | None = None,
    ) -> None:
        """`ask` is called before a change that needs consent. Raises SettingsError for a bad p2p_plan."""
        self.deploy, self.dry, self._ask = deploy, dry, ask
        self.id, self._started = run_id or run_identity.new_run_id(), time.time()
        self.fleet = FleetSettings(self.id, deploy, dry, [node.settings for node in nodes])
        self.rollout = rollout or Rollout(self.fleet.limits)
        self.sessions = [NodeSession(node, self.id, self.rollout) for node in nodes]
        for session in self.sessions:
            session.approve(self.fleet.approval_of(session.name, session.settings))
        self.when_idle: Callable[[], None] = lambda: None
        self._steps: dict[type[Step], Step] = {}
        self._last_steps: dict[NodeSession, Step] = {}
        self._waiting: dict[type[Step], list[NodeSession]] = {}  # for each joint step
        self._shared_defaults: list[dict[str, Any]] = []
        self._at_work: list[NodeSession] = []
        self._machines: dict[object, str] = {}
        self._targets: dict[str, str | None] = {}
        self._probing, self._alone = BoundedSemaphore(PROBES_AT_ONCE), BoundedSemaphore()

    # Preparing

    def configure(self, session: NodeSession, defaults: Mapping[str, Any]) -> Settings:
        """Apply a deploy's defaults to a node, and to the fleet those that concern all of it."""
        for key in defaults.keys() & NEEDED_EARLY:
            raise SettingsError(f"{key} is needed before a deploy loads; set it in the inventory or --data")
        session.configure(parse_settings({**defaults, **session.node.settings.given()}))
        shared = {key: value for key, value in defaults.items() if key in SHARED}
        if shared and shared not in self._shared_defaults:
            self._shared_defaults.append(shared)
            given = [each.node.settings.given() for each in self.sessions]
            self.fleet.settle([parse_settings(ours | own) for own in given for ours in self._shared_defaults])
            self.rollout.capacity.limits = self.fleet.limits
        return session.settings

    def probe(self, session: NodeSession) -> bool:
        """Take the first look at a node, unless that is done. Return whether work on it can go on."""
        if session.view.last is None and not session.result.incomplete:
            with self._probing, session.catch_errors():
                session.view.probe()
        return not session.result.incomplete

    def rollback_target(self, name: str) -> str | None:
        """Resolve p2p_rollback_to once, from every journal, since `last` is one run across the fleet."""
        with self._alone:
            if name not in self._targets:
                _side_by_side(functools.partial(self.probe, session) for session in self.sessions)
                snapshots = {each.name: each.view.last for each in self.sessions}
                journals = {name: each.journal if each else None for name, each in snapshots.items()}
                self._targets[name] = undo_scope.resolve(name, journals, self.id)
        return self._targets[name]

    def declare(self, session: NodeSession, step: Step) -> None:
        """Add a step to a node's part. A dry run previews it, and so does one that has a plan to compare."""
        self._steps.setdefault(type(step), step)
        self._last_steps[session] = step
        if step.is_joint:
            self._waiting.setdefault(type(step), []).append(session)
        step.declare(session)
        if self.probe(session):
            with session.catch_errors():
                if not self.dry:
                    plans.check_settings(session)
                if self.dry or session.settings.plan:
                    step.preview(session)
                if self.dry and step.drains:
                    drain.preview(session)
        if step.drains and not self.dry:
            drain.count_earlier(session)
            step.account_for_earlier(session)

    def withdraw(self, session: NodeSession) -> None:
        """Keep a node out of the joint steps that are still to come."""
        for waiting in self._waiting.values():
            waiting[:] = [each for each in waiting if each is not session]

    # Working

    def execute(self, steps_of: Callable[[NodeSession], Sequence[Step]]) -> None:
        """Take the steps in order. No node begins one before all have ended the last."""
        plans = {session: steps_of(session) for session in self.sessions}
        for session, steps in plans.items():
            for step in steps:
                self.declare(session, step)
        for steps_now in () if self.dry else zip(*plans.values(), strict=True):
            turns = zip(plans, steps_now, strict=True)
            _side_by_side(functools.partial(self._take, session, step) for session, step in turns)

    def _take(self, session: NodeSession, step: Step) -> None:
        with self.finding_work(session, step) as has_work:
            if has_work and self._is_agreed(session, step):
                self.do(session, step)

    def _is_agreed(self, session: NodeSession, step: Step) -> bool:
        if self._ask is None or not step.needs_consent:
            return True
        with self._working_on(session):
            step.preview(session)
        if session.result.incomplete:
            return False
        agreed = self._ask(session, step)
        if not agreed:
            step.decline(session)
        return agreed

    def is_likely(self, session: NodeSession, step: Step) -> bool:
        if not session.result.incomplete:
            with self._working_on(session):
                return step.is_likely(session)
        return False

    @contextlib.contextmanager
    def finding_work(self, session: NodeSession, step: Step) -> Iterator[bool]:
        """Yield whether the step has a change to make. Meanwhile the node keeps its place in the rollout."""
        has_work = False
        with contextlib.ExitStack() as in_rollout:
            if step.is_joint:
                self._do_jointly(session, step)
            elif session.view.last and (step.runs_after_stop or not session.result.incomplete):
                with self._working_on(session):
                    session.check_interrupt()
                    plans.check_settings(session)
                    if step.changes_node:
                        plans.check(session)
                    if step.drains:
                        kind, rank = drain.kind_of(session, step.operation), drain.rank_of(session)
                        in_rollout.enter_context(self.rollout.candidate(session.name, kind, rank))
                    has_work = step.find_work(session)
            yield has_work
        if step is self._last_steps.get(session):
            plans.finish(session)

    def do(self, session: NodeSession, step: Step) -> None:
        with self._working_on(session):
            self._check_listed_once(session)
            plans.begin(session)
            step.do(session)

    def _do_jointly(self, session: NodeSession, step: Step) -> None:
        """Take the step for all its nodes, whichever of them comes to it first."""
        with self._working_on(session), self._alone:
            waiting = dict.fromkeys(self._waiting.pop(type(step), ()))
            sessions = [each for each in waiting if not each.result.incomplete]
            if sessions:
                step.do_jointly(sessions)

    def _check_listed_once(self, session: NodeSession) -> None:
        """Skip a second name of one machine. A lease keeps only other runs off it."""
        snapshot = session.snapshot
        first = self._machines.setdefault((snapshot.boot_id or session.name, snapshot.hostname), session.name)
        if first != session.name:
            evidence = f"this is the same machine as {first}"
            raise Skipped("listed-twice", evidence, "Keep one of its names in the inventory.")

    @contextlib.contextmanager
    def _working_on(self, session: NodeSession) -> Iterator[None]:
        self._at_work.append(session)
        try:
            with session.catch_errors():
                yield
        finally:
            self._at_work.remove(session)
            if not self._at_work:
                self.when_idle()

    # Ending

    def interrupt(self) -> bool:
        """Let each node end its step, and begin no other. Return False if the caller should stop at once."""
        winds_down = bool(self._at_work) and not self.rollout.interrupted
        self.rollout.interrupt()
        return winds_down

    @property
    def purpose(self) -> Purpose:
        purposes = {step.purpose for step in self._steps.values()}
        return next((purpose for purpose in PURPOSES if purpose in purposes), "verify")

    @property
    def has_ladder(self) -> bool:
        """Whether it does all that a repair may, so that advice to repair can repeat it."""
        goals = (goal for session in self.sessions for goal in session.goals)
        return any(goal.operation == "repaired" and goal.ladder for goal in goals)

    @property
    def last_run(self) -> str | None:
        """What `last` has been resolved to, if this is its rollback."""
        return self._targets.get(undo_scope.LAST)

    def report(self) -> Report:
        sessions, purpose = self._sessions_to_report(), self.purpose
        fields: dict[str, Any] = {}
        for step in self._steps.values():
            fields |= step.conclude(sessions)
        for session in sessions if self.dry else ():
            _compare_with_plan(session)
        nodes = tuple(node_report(session, purpose, self.dry) for session in sessions)
        return Report(
            run=self.id,
            deploy=self.deploy,
            mode=purpose if purpose in get_args(Mode) else "audit",  # type: ignore[arg-type]
            dry=self.dry,
            interrupted=self.rollout.interrupted,
            started=timestamp(self._started),
            seconds=round(time.time() - self._started, 1),
            stopped=self.rollout.halted or self.rollout.capacity.spent_budget(),
            max_down=self.rollout.capacity.limits.max_down if self.dry else None,
            nodes=tuple(_with_order(sessions, nodes)) if self.dry else nodes,
            **fields,
        )

    def _sessions_to_report(self) -> list[NodeSession]:
        """Leave out the nodes that a deploy kept away from our steps. Mark those that were interrupted."""
        for session in self.sessions if self.rollout.interrupted else ():
            measured = session.view.verification or session.result.with_others
            answer = measured if self.purpose in ("verify", "rollback", "cluster") else session.view.last
            if not session.result.incomplete and (answer is None or session in self._at_work):
                with session.catch_errors():
                    session.check_interrupt()
        return [each for each in self.sessions if each in self._last_steps or each.result.incomplete]


def _side_by_side(tasks: Iterable[Callable[[], object]]) -> None:
    """Run tasks in greenlets. One alone needs none, and so gets Ctrl-C as any program does."""
    first, *others = list(tasks) or [lambda: None]
    if others:
        gevent.joinall([gevent.spawn(task) for task in (first, *others)], raise_error=True)
    else:
        first()


def _compare_with_plan(session: NodeSession) -> None:
    """A dry run only warns, so that it can serve as the new plan."""
    has_plan = session.settings.plan and not session.result.incomplete
    if has_plan and session.view.last and (found := plans.objection(session)):
        advice = "Have this plan approved instead."
        session.result.add_findings(Finding.warning(found.cause, found.evidence, advice))
    session.approve(None)


def _with_order(sessions: Sequence[NodeSession], reports: Sequence[NodeReport]) -> Iterator[NodeReport]:
    """Number the nodes that might be changed as the rollout would take them, and mark each group's canary."""
    names = {report.name for report in reports if report.plan and report.succeeded}
    planned = sorted((session for session in sessions if session.name in names), key=drain.rank_of)
    first_of_kind = {drain.kind_of(session, ""): session.name for session in reversed(planned)}
    canaries = set(first_of_kind.values())
    planned.sort(key=lambda session: session.name not in canaries)
    order = {session.name: number for number, session in enumerate(planned, 1)}
    for report in reports:
        yield report.model_copy(update={"order": order.get(report.name), "canary": report.name in canaries})
