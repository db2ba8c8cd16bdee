"""Run one of our operations for the current host, inside pyinfra's two passes."""

import contextlib
from collections.abc import Callable, Iterator

from pyinfra.api import FunctionCommand, Host, State
from pyinfra.context import ctx_host, ctx_state

from remediate.engine import drain
from remediate.engine.session import NodeSession
from remediate.pyinfra_glue.fleet import Fleet, Mode
from remediate.pyinfra_glue.patches import fleet_of

Action = Callable[[NodeSession], object]


def current_fleet_and_host() -> tuple[Fleet, Host]:
    host = ctx_host.get()
    return fleet_of(ctx_state.get()), host


def declare(preview: Action, mode: Mode = "verify") -> None:
    """Probe the host while the deploy file loads, and in a dry run, which has no later pass, preview."""
    fleet, host = current_fleet_and_host()
    fleet.modes.add(mode)
    session = fleet.ensure_probed(host)
    if fleet.dry and not session.result.incomplete:
        with session.catch_errors():
            preview(session)


def perform(operation: str, likely: Action, find_work: Action, work: Action) -> Iterator[FunctionCommand]:
    """Yield `work` if `find_work` finds any, so that a healthy node shows "No changes".

    pyinfra's first pass only lists changes, so there `likely` answers instead, without measuring.
    """
    fleet, host = current_fleet_and_host()
    session = fleet.ensure_probed(host)
    if session.result.incomplete:
        return

    def run(state: State, host: Host) -> None:
        with fleet.working_on(session):
            fleet.check_listed_once(session)
            work(session)

    needed = False
    with contextlib.ExitStack() as in_rollout:
        with fleet.working_on(session):
            if fleet.state.is_executing:
                notice_other_operations(fleet, host)
                kind = drain.kind_of(session, operation)
                in_rollout.enter_context(session.rollout.candidate(session.name, kind))
            needed = bool(find_work(session) if fleet.state.is_executing else likely(session))
        if needed:
            yield FunctionCommand(run, (), {})


def notice_other_operations(fleet: Fleet, host: Host) -> None:
    """Invalidate our view of a node on which someone else's operation has run since we last looked."""
    done = fleet.state.get_results_for_host(host).ops
    if done != fleet.operations_seen[host] and not fleet.sessions[host].result.incomplete:
        fleet.sessions[host].view.invalidate()
    fleet.operations_seen[host] = done + 1
