"""Keep a node out of service while we work on it, and return it only if that is safe."""

import contextlib
import time
from collections.abc import Hashable, Iterator

from remediate.engine.agent_client import NodeError, Unreachable
from remediate.engine.node_report import node_result
from remediate.engine.rollout import Skipped
from remediate.engine.schedulers import Commands, Scheduler, scheduler_of
from remediate.engine.session import NodeSession
from remediate.model.findings import Finding
from remediate.model.verification import Verification
from remediate.planning import verify_policy

POLL_SECONDS = 5.0
LEFT_DRAINED = Finding(
    cause="left-drained",
    evidence="we drained this node, and it stays drained until it passes",
    next_step="Any deploy that verifies it returns it to service.",
    severity="warning",
)


def kind_of(session: NodeSession, operation: str) -> Hashable:
    """Nodes of one kind share a canary."""
    snapshot = session.snapshot
    gpus = sorted(gpu.id for gpu in snapshot.gpus(session.settings.gpu_ids))
    return (operation, snapshot.board.title, snapshot.cpu.model, *gpus)


def measured(session: NodeSession) -> Verification:
    """The current measurement; a new one drains the node, which then counts as down."""
    if session.verification:
        return session.verification
    scheduler = scheduler_of(session.name, session.client, session.snapshot, session.settings)
    if scheduler is None:
        return session.verify()
    with session.rollout.slot(session.name), _drained(session, scheduler):
        return session.verify()


@contextlib.contextmanager
def out_of_service(session: NodeSession) -> Iterator[None]:
    with _drained(session, scheduler_of(session.name, session.client, session.snapshot, session.settings)):
        yield


@contextlib.contextmanager
def _drained(session: NodeSession, scheduler: Scheduler | None) -> Iterator[None]:
    if scheduler is None:
        yield
        return
    holder = scheduler.drained_by(session.out_of_service or bool(session.snapshot.journal.drain))
    if holder not in (None, "us"):
        session.add_finding(_drained_by_another(holder))
    reboots = session.reboots
    try:
        if holder is None:
            session.log("draining")
            session.out_of_service = True
            scheduler.drain()
        session.out_of_service = holder in (None, "us")
        _wait_for_jobs(session, scheduler)
        yield
    except Unreachable:
        raise
    except Exception:
        with contextlib.suppress(NodeError):
            _settle(session, scheduler, holder is None, session.reboots > reboots)
        raise
    else:
        _settle(session, scheduler, holder is None, session.reboots > reboots)
    finally:
        # A node that was measured broken is no loss to the cluster. Any other is.
        if session.out_of_service and session.modified and node_result(session) != "fail":
            session.rollout.stays_down(session.name)


def remember_drain(session: NodeSession) -> None:
    """On the node, so that a later run from any controller knows the drain to be ours."""
    if session.out_of_service and not session.snapshot.journal.drain:
        with session.leased():
            session.record(
                drain={"run": session.run_id, "by": "command" if session.settings.drain_command else "slurm"}
            )


def _wait_for_jobs(session: NodeSession, scheduler: Scheduler) -> None:
    deadline = time.monotonic() + session.settings.drain_timeout
    announced = None
    while True:
        jobs = scheduler.jobs()
        in_use = None if jobs else verify_policy.busy(session.probe(), session.settings)
        waiting_for = f"jobs are running: {', '.join(jobs[:5])}" if jobs else in_use and in_use.evidence
        if not waiting_for:
            return
        if waiting_for != announced:
            session.log(f"waiting, as {waiting_for}")
            announced = waiting_for
        session.check_interrupt()
        if time.monotonic() >= deadline:
            raise Skipped(
                Finding(
                    cause="busy",
                    evidence=f"after {session.settings.drain_timeout:.0f} s, {waiting_for}",
                    next_step="Run this again later, or raise p2p_drain_timeout.",
                    severity="warning",
                )
            )
        time.sleep(min(POLL_SECONDS, session.settings.drain_timeout / 4))


def _settle(session: NodeSession, scheduler: Scheduler, was_in_service: bool, rebooted: bool) -> None:
    if not session.out_of_service:
        return
    if not _fit_for_jobs(session, was_in_service):
        if isinstance(scheduler, Commands):  # Slurm keeps our reason itself
            remember_drain(session)
        session.add_finding(LEFT_DRAINED)
        return
    if rebooted:
        scheduler.wait_until_rejoined()
    holder = scheduler.drained_by(True)
    if holder == "us":
        session.log("returning it to service")
        scheduler.resume()
    elif holder:
        session.add_finding(_drained_by_another(holder))
    session.out_of_service = False
    session.findings[:] = [finding for finding in session.findings if finding != LEFT_DRAINED]
    session.rollout.is_back(session.name)
    if session.snapshot.journal.drain:
        with session.leased():
            session.record(drain=None)


def _fit_for_jobs(session: NodeSession, was_in_service: bool) -> bool:
    result, snapshot = node_result(session), session.snapshot
    if not session.modified and was_in_service:
        return result != "fail"  # it is as we found it
    # What is only staged leaves the running boot as it passed. A trial's boot is still to be judged.
    on_trial = snapshot.journal.progress and (session.reboots or snapshot.trial_id)
    return result == "pass" and not on_trial


def _drained_by_another(reason: str) -> Finding:
    evidence = f"someone else has drained this node ({reason}), so it stays drained"
    return Finding(cause="drained", evidence=evidence, severity="note")
