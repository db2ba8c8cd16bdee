"""Keep a node out of service while we work on it, and return it only if that is safe."""

import contextlib
import time
from collections.abc import Hashable, Iterator

import gevent

from remediate.engine import measuring, plans
from remediate.engine.agent_client import NodeError, Unreachable
from remediate.engine.kubernetes import Kubernetes
from remediate.engine.rollout import Turn
from remediate.engine.schedulers import Commands, Scheduler, Slurm
from remediate.engine.session import NodeSession
from remediate.model import Finding, Refused, Skipped, Verification
from remediate.model.advice import AGAIN, VERIFY, VERIFY_CLUSTER
from remediate.model.journal import DrainNote, Notes
from remediate.planning import readiness, reboot_policy, verify_policy
from remediate.planning.canaries import Rank, canary_rank, hardware_kind

POLL_SECONDS = 5.0


def scheduler_of(session: NodeSession) -> Scheduler | None:
    snapshot, settings = session.snapshot, session.settings
    if settings.drain == "none":
        return None
    if settings.drain_command:
        return Commands(session.client, settings, session.name, snapshot.hostname or "")
    noted = snapshot.journal.drain and snapshot.journal.drain.by
    if settings.drain == "kubernetes" or (settings.drain, noted) == ("auto", "kubernetes"):
        return Kubernetes(session)
    if settings.drain == "slurm" or "slurm" in snapshot.schedulers or noted == "slurm":
        return Slurm(session.client, snapshot.hostname or session.name, snapshot.root_in_ram)
    return None


def kind_of(session: NodeSession, operation: str) -> Hashable:
    """Return the node's group in the rollout."""
    return operation, hardware_kind(session.snapshot, session.settings)


def rank_of(session: NodeSession) -> Rank:
    """Give the node's place in the rollout. An approved plan has fixed that."""
    if session.approval:
        return (0, session.approval.order)
    return (1, *canary_rank(session.name, session.snapshot, session.settings))


def verify_drained(session: NodeSession) -> Verification:
    """Return the current measurement, or take one while the node is drained and counts as down."""
    if session.view.verification or (scheduler := scheduler_of(session)) is None:
        return measuring.current(session)
    with session.rollout.slots([session.name]), session.leased(), _drained(session, scheduler):
        session.rollout.put_at_risk(session.name)
        return measuring.current(session)


def review(session: NodeSession) -> None:
    """Measure a node that an earlier run left down, since its return would make room for the others."""
    if session.name in session.rollout.capacity.staying_down:
        verify_drained(session)


def preview(session: NodeSession) -> None:
    """Find in a dry run what would keep the real one from draining the node."""
    if session.settings.drain == "kubernetes" and (scheduler := scheduler_of(session)):
        scheduler.jobs()
    undrained = reboot_policy.undrained(session.snapshot, session.settings)
    if undrained and session.result.most_reboots:
        session.result.add_findings(undrained.as_severity("warning"))


def count_earlier(session: NodeSession) -> None:
    """Count a node that an earlier run left down against this run's limits, before any other is taken."""
    snapshot = session.view.last
    if snapshot is None or session.name in session.rollout.capacity.down:
        return
    is_drained = snapshot.journal.drain is not None
    with contextlib.suppress(NodeError, Refused, Skipped):  # unknown is not in service
        scheduler = scheduler_of(session) if is_drained else None
        is_drained = scheduler is not None and scheduler.drained_by(True) == "us"
    if is_drained or _is_halfway(session):
        _count(session, is_drained)


def _count(session: NodeSession, is_drained: bool) -> None:
    """Tell the rollout whether the node is down: drained by us, or halfway through a change."""
    verdict, is_halfway = session.verdict(), _is_halfway(session)
    if is_drained or is_halfway:
        session.rollout.stays_down(session.name, verdict.health == "fault" and not is_halfway)
    else:
        session.rollout.is_back(session.name, verdict.is_fit)


def _is_halfway(session: NodeSession) -> bool:
    return session.view.last is not None and readiness.is_halfway(session.view.last, session.settings)


def is_fit(session: NodeSession) -> bool:
    """Whether the node can take jobs. It is drained and measured if need be."""
    verify_drained(session)
    return session.verdict().is_fit


@contextlib.contextmanager
def taking_turn(session: NodeSession, operation: str, disturbs_jobs: bool = True) -> Iterator[Turn]:
    """Wait for the node's turn in the rollout, and keep it leased, and drained if need be."""
    with session.rollout.turn(session.name, kind_of(session, operation)) as turn:
        try:
            with session.leased(), _drained(session, scheduler_of(session) if disturbs_jobs else None):
                plans.check(session)  # its turn may have been long in coming
                yield turn
        except NodeError as error:
            if session.result.modified:
                turn.verdict = "lost" if isinstance(error, Unreachable) else "failed"
            raise
        finally:
            was_down = session.name in session.rollout.capacity.staying_down
            _count(session, session.result.drained or (was_down and bool(_note(session))))


def _note(session: NodeSession) -> DrainNote | None:
    return session.view.last.journal.drain if session.view.last else None


@contextlib.contextmanager
def held(session: NodeSession, scheduler: Scheduler | None, wait_for_jobs: bool) -> Iterator[None]:
    """Keep the node leased and drained, for a caller that has made room under the cap."""
    with session.leased(), _drained(session, scheduler, wait_for_jobs, for_pair_test=True):
        yield


def follows_network(session: NodeSession) -> bool:
    """Whether its result with other nodes calls for draining it, or a drain for their sake may end."""
    result, note = session.result, _note(session)
    may_return = note is not None and (note.for_pair_test or (note.for_network and result.passes_with_others))
    return result.fails_with_others or may_return


@contextlib.contextmanager
def _drained(
    session: NodeSession, scheduler: Scheduler | None, wait_for_jobs: bool = True, for_pair_test: bool = False
) -> Iterator[None]:
    if scheduler is None:
        yield
        return
    note = session.journal.drain
    holder = scheduler.drained_by(note is not None)
    # Waiting and pair tests change nothing, so a node whose controller was lost in them is as it was found.
    was_in_service = holder is None or (holder == "us" and note is not None and note.for_pair_test)
    for_pair_test &= was_in_service
    if holder == "us" and not was_in_service and not session.result.drained:
        session.view.require_repeat_pass()  # an earlier run did not find it fit
    if holder not in (None, "us"):
        session.result.add_findings(_drained_by_another(holder))
    reboots = session.result.reboots
    try:
        if holder is None or (holder == "us" and not note):
            # By this record a later run, from any controller, knows the drain to be ours.
            purposes = {"for_network": note is not None and note.for_network, "for_pair_test": was_in_service}
            intent = DrainNote(run=session.run_id, by=scheduler.kind, certain=False, **purposes)
            session.record(Notes(drain=intent))
        if holder is None or (holder == "us" and note and not note.certain):
            session.log("draining")
            session.result.set_drained(True)
            scheduler.drain()
        session.result.set_drained(holder in (None, "us"))
        if session.result.drained:
            _update_note(session, certain=True)
        if wait_for_jobs:
            _wait_for_jobs(session, scheduler)
        if session.result.drained:
            _update_note(session, for_pair_test=for_pair_test)
        yield
    except Unreachable:
        raise
    except Exception:
        with contextlib.suppress(NodeError):
            _settle(session, scheduler, was_in_service, session.result.reboots > reboots)
        raise
    else:
        _settle(session, scheduler, was_in_service, session.result.reboots > reboots)
    finally:
        _count(session, session.result.drained)


def lapse(session: NodeSession) -> Finding | None:
    """Say so if the node has been put back in service, or been given a job, since we drained it."""
    scheduler = scheduler_of(session)
    if scheduler is None or (scheduler.drained_by(True) and not scheduler.jobs()):
        return None
    evidence = "a reboot is needed, but someone has returned the node to service or given it a job"
    return Finding.warning("drain", evidence, AGAIN, ", which drains it anew.")


def _update_note(session: NodeSession, **fields: bool) -> None:
    stored = session.journal.drain
    if stored and (note := stored.model_copy(update=fields)) != stored:
        session.record(Notes(drain=note))


def _wait_for_jobs(session: NodeSession, scheduler: Scheduler) -> None:
    deadline = time.monotonic() + session.settings.drain_timeout
    announced = None
    while True:
        jobs = scheduler.jobs()
        in_use = None if jobs else verify_policy.busy(session.view.probe(), session.settings)
        waiting_for = f"jobs are running: {', '.join(jobs[:5])}" if jobs else in_use and in_use.evidence
        if announced and not scheduler.drained_by(True):
            raise Skipped(
                "drain", "someone has returned it to service as we waited", AGAIN, " to drain it anew."
            )
        if not waiting_for:
            return
        if waiting_for != announced:
            session.log(f"waiting, as {waiting_for}")
            announced = waiting_for
        session.check_interrupt()
        if time.monotonic() >= deadline:
            evidence = f"after {session.settings.drain_timeout:.0f} s, {waiting_for}"
            raise Skipped("busy", evidence, AGAIN, " later, or raise p2p_drain_timeout.")
        gevent.sleep(min(POLL_SECONDS, session.settings.drain_timeout / 4))
        session.client.renew()


def _settle(session: NodeSession, scheduler: Scheduler, was_in_service: bool, rebooted: bool) -> None:
    if not session.result.drained:
        return
    measuring.record_failures(session)  # before anything else can go wrong, as a later pass must cover them
    is_fit = _fit_for_jobs(session, was_in_service)
    if not is_fit:
        _leave_drained(session, was_in_service)
    elif rebooted or not was_in_service:
        scheduler.wait_until_rejoined(rebooted)
    holder = scheduler.drained_by(True)
    if holder and not is_fit:
        if holder == "us" and (obstacle := session.verdict().obstacle):
            scheduler.give_reason(obstacle)
        return
    if not is_fit:
        evidence = "someone has returned it to service, though it is not shown to take jobs"
        session.result.add_findings(Finding.warning("drain", evidence, AGAIN, " to drain it anew."))
    if holder == "us":
        _update_note(session, certain=False)
        session.log("returning it to service")
        scheduler.resume()
    elif holder:
        session.result.add_findings(_drained_by_another(holder))
    session.result.set_drained(False)
    session.result.remove_findings("left-drained")
    session.record(Notes(drain=None))


def _leave_drained(session: NodeSession, was_in_service: bool) -> None:
    """Note which passes the node still owes: one with other nodes, one of its own, or both."""
    note, result = session.journal.drain, session.result
    _update_note(session, for_pair_test=False)
    if not note or not (note.for_network or result.fails_with_others):
        result.add_findings(_left_drained(for_network=False))
        return
    for_itself = note.for_itself if note.for_network else not was_in_service
    if session.view.verification:
        for_itself = session.verdict().result != "pass"
    _update_note(session, for_network=not result.passes_with_others, for_itself=for_itself)
    result.remove_findings("left-drained")
    result.add_findings(_left_drained(for_network=not result.passes_with_others))


def _fit_for_jobs(session: NodeSession, was_in_service: bool) -> bool:
    snapshot, note, verdict = session.snapshot, session.journal.drain, session.verdict()
    if verdict.health == "fault":
        return False
    if note and note.for_network:
        is_sound = verdict.is_fit if session.view.verification else not note.for_itself
        return is_sound and session.result.passes_with_others
    if not session.result.modified and was_in_service:
        return True  # it is as we found it
    # What is only staged leaves the running boot as it passed. A trial's boot is still to be judged.
    on_trial = snapshot.journal.progress and (session.result.reboots or snapshot.in_trial_of_repair)
    return verdict.is_fit and not on_trial


def _left_drained(for_network: bool) -> Finding:
    until = "with other nodes" if for_network else "with no open fault"
    evidence = f"we drained this node, and it stays drained until it passes {until}"
    with_others = VERIFY_CLUSTER, ", with two sound nodes beside it."
    advice = with_others if for_network else (VERIFY, " to return it to service.")
    return Finding.warning("left-drained", evidence, "Once it is mended, ", advice)


def _drained_by_another(reason: str) -> Finding:
    return Finding.note("drained", f"someone else has drained this node ({reason}), so it stays drained")
