"""Whether work that an earlier run began may go on under this run's settings. Pure."""

from collections.abc import Iterator, Sequence

from remediate.model import Settings
from remediate.planning import goals
from remediate.planning.plan import Goal
from remediate.planning.progress import Progress


def covers(progress: Progress, run_goals: Sequence[Goal], settings: Settings) -> bool:
    """Whether this run would ask for the same, or the repair's own deploy would with today's settings."""
    allowed = list(run_goals)
    if all(goal.operation != progress.operation for goal in run_goals):
        allowed += [
            goal_of(variant) for goal_of in goals.ALL for variant in _with_each_deploys_defaults(settings)
        ]
    return any(goal.fingerprint(settings) == progress.fingerprint for goal in allowed)


def _with_each_deploys_defaults(settings: Settings) -> Iterator[Settings]:
    """Vary what deploys default differently. Neither waits for a reboot, so neither is ever staged."""
    for driver in ("keep", "hold") if settings.driver in ("keep", "hold") else (settings.driver,):
        for install_torch in (False, True):
            yield settings.model_copy(update={"driver": driver, "install_torch": install_torch})
