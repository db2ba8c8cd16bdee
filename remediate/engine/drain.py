"""Keep a node out of service while we work on it, and return it only if that is safe."""

import contextlib
import time
from collections.abc import Hashable, Iterator

from remediate.engine.agent_client import NodeError, Unreachable
from remediate.engine.node_report import node_result
from remediate.engine.rollout import Skipped
from remediate.engine.schedulers import Commands, Scheduler, scheduler_of
from remediate.engine.session import Visit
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


def kind_of(visit: Visit, operation: str) -> Hashable:
    """Nodes of one kind share a canary."""
    snapshot = visit.snapshot
    gpus = sorted(gpu.id for gpu in snapshot.gpus(visit.settings.gpu_ids))
    return (operation, snapshot.board.title, snapshot.cpu.model, *gpus)


def measured(visit: Visit) -> Verification:
    """The current measurement; a new one drains the node, which then counts as down."""
    if visit.verification:
        return visit.verification
    scheduler = scheduler_of(visit.name, visit.node, visit.snapshot, visit.settings)
    if scheduler is None:
        return visit.verify()
    with visit.rollout.slot(visit.name), _drained(visit, scheduler):
        return visit.verify()


@contextlib.contextmanager
def out_of_service(visit: Visit) -> Iterator[None]:
    with _drained(visit, scheduler_of(visit.name, visit.node, visit.snapshot, visit.settings)):
        yield


@contextlib.contextmanager
def _drained(visit: Visit, scheduler: Scheduler | None) -> Iterator[None]:
    if scheduler is None:
        yield
        return
    holder = scheduler.drained_by(visit.out_of_service or bool(visit.snapshot.journal.drain))
    if holder not in (None, "us"):
        visit.note(_drained_by_another(holder))
    reboots = visit.reboots
    try:
        if holder is None:
            visit.say("draining")
            visit.out_of_service = True
            scheduler.drain()
        visit.out_of_service = holder in (None, "us")
        _wait_for_jobs(visit, scheduler)
        yield
    except Unreachable:
        raise
    except Exception:
        with contextlib.suppress(NodeError):
            _settle(visit, scheduler, holder is None, visit.reboots > reboots)
        raise
    else:
        _settle(visit, scheduler, holder is None, visit.reboots > reboots)
    finally:
        # A node that was measured broken is no loss to the cluster. Any other is.
        if visit.out_of_service and visit.touched and node_result(visit) != "fail":
            visit.rollout.stays_down(visit.name)


def remember_drain(visit: Visit) -> None:
    """On the node, so that a later run from any controller knows the drain to be ours."""
    if visit.out_of_service and not visit.snapshot.journal.drain:
        with visit.leased():
            visit.record(
                drain={"run": visit.run_id, "by": "command" if visit.settings.drain_command else "slurm"}
            )


def _wait_for_jobs(visit: Visit, scheduler: Scheduler) -> None:
    deadline = time.monotonic() + visit.settings.drain_timeout
    announced = None
    while True:
        jobs = scheduler.jobs()
        in_use = None if jobs else verify_policy.busy(visit.probe(), visit.settings)
        waiting_for = f"jobs are running: {', '.join(jobs[:5])}" if jobs else in_use and in_use.evidence
        if not waiting_for:
            return
        if waiting_for != announced:
            visit.say(f"waiting, as {waiting_for}")
            announced = waiting_for
        visit.check_interrupt()
        if time.monotonic() >= deadline:
            raise Skipped(
                Finding(
                    cause="busy",
                    evidence=f"after {visit.settings.drain_timeout:.0f} s, {waiting_for}",
                    next_step="Run this again later, or raise p2p_drain_timeout.",
                    severity="warning",
                )
            )
        time.sleep(min(POLL_SECONDS, visit.settings.drain_timeout / 4))


def _settle(visit: Visit, scheduler: Scheduler, was_in_service: bool, rebooted: bool) -> None:
    if not visit.out_of_service:
        return
    if not _fit_for_jobs(visit, was_in_service):
        if isinstance(scheduler, Commands):  # Slurm keeps our reason itself
            remember_drain(visit)
        visit.note(LEFT_DRAINED)
        return
    if rebooted:
        scheduler.wait_until_rejoined()
    holder = scheduler.drained_by(True)
    if holder == "us":
        visit.say("returning it to service")
        scheduler.resume()
    elif holder:
        visit.note(_drained_by_another(holder))
    visit.out_of_service = False
    visit.findings[:] = [finding for finding in visit.findings if finding != LEFT_DRAINED]
    visit.rollout.is_back(visit.name)
    if visit.snapshot.journal.drain:
        with visit.leased():
            visit.record(drain=None)


def _fit_for_jobs(visit: Visit, was_in_service: bool) -> bool:
    result, snapshot = node_result(visit), visit.snapshot
    if not visit.touched and was_in_service:
        return result != "fail"  # it is as we found it
    # What is only staged leaves the running boot as it passed. A trial's boot is still to be judged.
    on_trial = snapshot.journal.progress and (visit.reboots or snapshot.trial_id)
    return result == "pass" and not on_trial


def _drained_by_another(reason: str) -> Finding:
    evidence = f"someone else has drained this node ({reason}), so it stays drained"
    return Finding(cause="drained", evidence=evidence, severity="note")
