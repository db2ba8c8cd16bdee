"""The nodes that are out of service through us, counted against a run's limits. Pure."""

from collections.abc import Collection
from typing import NamedTuple

from remediate.util.text import listed


class Limits(NamedTuple):
    max_down: int
    failure_budget: int
    # Unless someone chose the cap, faulty nodes leave room for one more. Else one would stop a small fleet.
    cap_is_strict: bool = True


class Capacity:
    """Says whether more nodes may be taken out of service, or be put where they may have to stay out."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.down: set[str] = set()
        self.failed: list[str] = []  # their change has
        self.passed: set[str] = set()
        self.at_risk: set[str] = set()  # they are being measured or changed
        self.staying_down: dict[str, bool] = {}  # each with whether that is for a fault of its own
        self.active: list[str] = []  # the run is not done with these, so they may yet return

    @property
    def left(self) -> set[str]:
        return self.staying_down.keys() - self.active

    def has_room(self, names: Collection[str]) -> bool:
        """Nodes that are measured together may exceed a lower cap, but then go alone."""
        cap = max(self.limits.max_down, len(names))
        if self.down.issuperset(names) or len(self.down.union(names)) <= cap:
            return True
        excused = {name for name in self.left if self.staying_down[name] and not self.limits.cap_is_strict}
        return self._is_idle(names) and len((self.down - excused).union(names)) <= cap

    def may_risk(self, names: Collection[str]) -> bool:
        """Until nodes pass, no more are at stake than may fail. So a broken check cannot take the fleet."""
        at_stake = {*self.at_risk, *self.staying_down, *self.failed}
        most = self.limits.failure_budget + len(self.passed)
        return at_stake.issuperset(names) or len(at_stake.union(names)) <= most

    def spent_budget(self, but_for: Collection[str] = ()) -> str | None:
        spent, budget = self.left.union(self.failed).difference(but_for), self.limits.failure_budget
        said = f"the failure budget of {budget} is spent ({listed(sorted(spent), 5)})"
        return said if len(spent) >= budget else None

    def limit_against(self, names: Collection[str]) -> str | None:
        """Name the limit that keeps these in service for good. One that is down already costs nothing."""
        if self.staying_down.keys() >= set(names):
            return None
        if self._is_idle(names) and not self.has_room(names):
            return f"as many nodes are down as p2p_max_down allows ({listed(sorted(self.left), 5)})"
        return self.spent_budget(but_for=names)

    def _is_idle(self, but_for: Collection[str]) -> bool:
        return self.down <= self.left.union(but_for)
