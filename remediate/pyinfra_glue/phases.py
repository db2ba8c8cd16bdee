"""Run one of our operations for the current host, inside pyinfra's two passes."""

import contextlib
from collections.abc import Callable, Iterator

from pyinfra.api import FunctionCommand, Host, State
from pyinfra.context import ctx_host, ctx_state

from remediate.engine import drain
from remediate.engine.session import Visit
from remediate.pyinfra_glue.fleet import Fleet, Mode
from remediate.pyinfra_glue.patches import fleet_of

Question = Callable[[Visit], bool]


def here() -> tuple[Fleet, Host]:
    host = ctx_host.get()
    return fleet_of(ctx_state.get()), host


def declare(preview: Callable[[Visit], object], mode: Mode = "verify") -> None:
    """While the deploy file loads, which is the only pass that every dry run has."""
    fleet, host = here()
    fleet.modes.add(mode)
    visit = fleet.arrive(host)
    if fleet.dry and not visit.ended:
        with visit.contained():
            preview(visit)


def perform(
    operation: str, likely: Question, has_work: Question, work: Callable[[Visit], object]
) -> Iterator[FunctionCommand]:
    """An operation's body. It yields only where there is work, so that a healthy node shows "No changes"."""
    fleet, host = here()
    visit = fleet.arrive(host)
    if visit.ended:
        return

    def run(state: State, host: Host) -> None:
        with fleet.working_on(visit):
            fleet.prepare_to_change(visit)
            work(visit)

    needed = False
    with contextlib.ExitStack() as in_rollout:
        with fleet.working_on(visit):
            if fleet.state.is_executing:
                notice_other_operations(fleet, host)
                kind = drain.kind_of(visit, operation)
                in_rollout.enter_context(visit.rollout.candidate(visit.name, kind))
            needed = has_work(visit) if fleet.state.is_executing else likely(visit)
        if needed:
            yield FunctionCommand(run, (), {})


def notice_other_operations(fleet: Fleet, host: Host) -> None:
    """Someone else's operation may have changed the node since we last looked."""
    done = fleet.state.get_results_for_host(host).ops
    if done != fleet.operations_seen[host] and not fleet.visits[host].ended:
        fleet.visits[host].forget()
    fleet.operations_seen[host] = done + 1
