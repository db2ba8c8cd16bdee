"""Which node may be changed now: a canary for each kind of hardware, then growing waves.

A node waits only for nodes that have begun and can go on, so no order or batching of hosts can deadlock.
"""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import gevent
from gevent.event import Event

from remediate.engine.agent_client import NodeError
from remediate.engine.capacity import Capacity, Limits
from remediate.model import Refused, Skipped
from remediate.model.advice import AGAIN
from remediate.planning.canaries import Rank
from remediate.planning.search import Fixes


@dataclass
class Group:
    succeeded: int = 0
    at_work: int = 0
    failed_canary: str | None = None
    proven: dict[Hashable, Fixes] = field(default_factory=dict)  # by symptoms
    queue: list[tuple[Rank, str]] = field(default_factory=list)  # its candidates, the best canary first
    waiting: set[str] = field(default_factory=set)  # for a turn
    committed: set[str] = field(default_factory=set)  # changed beyond undoing, so no other can be the canary


@dataclass
class Turn:
    group: Group
    # A node that was busy, refused or only staged says nothing about its siblings.
    verdict: Literal["succeeded", "failed", "lost", "undecided"] = "undecided"


class Rollout:
    """Admits nodes to their turns, as far as the run's capacity allows."""

    def __init__(self, limits: Limits) -> None:
        self.capacity = Capacity(limits)
        self.halted: str | None = None
        self.interrupted = False
        self.unread: list[str] = []  # the nodes of which no probe has come
        self._candidates: dict[str, Group] = {}
        self._groups: dict[Hashable, Group] = defaultdict(Group)
        self._changed = Event()

    def interrupt(self) -> None:
        self.interrupted = True
        self._halt("the run was interrupted")

    @contextlib.contextmanager
    def candidate(self, name: str, kind: Hashable, rank: Rank = ()) -> Iterator[None]:
        """Let a node that may need a turn keep its slot, since it stays drained while it waits for that."""
        group = self._candidates[name] = self._groups[kind]
        bisect.insort(group.queue, (rank, name))
        with self._active([name]):
            try:
                yield
            finally:
                del self._candidates[name]
                group.queue.remove((rank, name))

    @contextlib.contextmanager
    def slots(self, names: Sequence[str]) -> Iterator[None]:
        """Wait for room under the cap, for nodes that are drained to be measured together."""
        group = self._candidates.get(names[0])

        def is_admitted() -> bool:
            return self.capacity.has_room(names) and self._is_next_down(names[0], group)

        if not self.capacity.down.issuperset(names):
            self._wait_until(is_admitted, names, group)
        with self._active(names):
            self.capacity.down.update(names)
            self._announce()
            yield

    def put_at_risk(self, name: str) -> None:
        """Wait until a drained node may be measured, and so may turn out to stay down."""
        group = self._candidates.get(name)

        def is_admitted() -> bool:
            # A canary that is still waiting for its jobs keeps its place.
            canary = [first for _, first in group.queue[:1] if not group.succeeded] if group else []
            return self.capacity.may_risk([name, *self.capacity.down.intersection(canary)])

        if name not in self.capacity.staying_down:
            self._wait_until(is_admitted, [name], group)
        self.capacity.at_risk.add(name)

    @contextlib.contextmanager
    def turn(self, name: str, kind: Hashable) -> Iterator[Turn]:
        group = self._groups[kind]

        def is_admitted() -> bool:
            # Each success admits one more node, so the waves double: 1, 2, 4, up to the cap.
            in_wave = group.at_work <= group.succeeded
            return in_wave and self._may_begin(name) and self._is_next_up(name, group)

        group.waiting.add(name)
        try:
            self._wait_until(is_admitted, [name], group)
        finally:
            group.waiting.remove(name)
            self._announce()
        turn, canary = Turn(group), group.succeeded == 0
        self.capacity.down.add(name)
        self.capacity.at_risk.add(name)
        group.at_work += 1
        with self._active([name]):
            try:
                yield turn
            except (Skipped, Refused, NodeError):
                raise
            except Exception:  # a bug of ours must not go on to every sibling
                turn.verdict = "failed"
                raise
            finally:
                group.at_work -= 1
                self._count_verdict(name, turn, canary)

    def commit(self, name: str, kind: Hashable) -> None:
        self._groups[kind].committed.add(name)

    def stays_down(self, name: str, is_faulty: bool) -> None:
        """Count a node against the limits until it is back. `is_faulty` says that the reason is its own."""
        self.capacity.down.add(name)
        self.capacity.staying_down[name] = is_faulty

    def is_back(self, name: str, has_passed: bool) -> None:
        self.capacity.staying_down.pop(name, None)
        self.capacity.at_risk.discard(name)
        self.capacity.passed.update([name] if has_passed else [])
        self._announce()

    @contextlib.contextmanager
    def _active(self, names: Sequence[str]) -> Iterator[None]:
        """Once the run is done with a node, its slot is free, unless it stays down."""
        capacity = self.capacity
        capacity.active += names
        try:
            yield
        finally:
            for name in names:
                capacity.active.remove(name)
                if name not in capacity.active:
                    capacity.at_risk.discard(name)
                    capacity.down -= {name} - capacity.staying_down.keys()
            self._announce()

    def _may_begin(self, name: str) -> bool:
        return self.capacity.has_room([name]) and self.capacity.may_risk([name])

    def _is_next_down(self, name: str, group: Group | None) -> bool:
        """A group's nodes are drained in order, so that its canary has room."""
        queue = group.queue if group else ()
        return next((other for _, other in queue if other not in self.capacity.down), name) == name

    def _is_next_up(self, name: str, group: Group) -> bool:
        """The canary is the first in order that needs a change. Later, only those that wait count."""
        queue = group.queue if name in self._candidates else ()
        may_go = (other for _, other in queue if not group.succeeded or other in group.waiting)
        return next((other for other in may_go if other == name or self._may_begin(other)), name) == name

    def _count_verdict(self, name: str, turn: Turn, canary: bool) -> None:
        capacity = self.capacity
        if turn.verdict == "lost":
            self.stays_down(name, is_faulty=False)
        # A change that leaves its node out of service is no example for the others.
        if turn.verdict == "succeeded" and name not in capacity.staying_down:
            turn.group.succeeded += 1
            capacity.passed.add(name)
        elif turn.verdict in ("failed", "lost"):
            capacity.failed.append(name)
            if canary:
                turn.group.failed_canary = name
            if canary and turn.verdict == "lost":
                self._halt(f"the canary {name} did not come back")
            elif len(capacity.failed) >= capacity.limits.failure_budget:
                self._halt(capacity.spent_budget())

    def _wait_until(self, admitted: Callable[[], bool], names: Sequence[str], group: Group | None) -> None:
        if group and not group.succeeded:
            gevent.idle()  # its siblings begin at the same moment, and have yet to join the queue
        while True:
            canary = group.failed_canary if group else None
            if self.halted or canary:
                raise _stopped(self.halted or f"its canary, {canary}, failed")
            committed = group.committed if group and not group.succeeded else set()
            if committed and committed.isdisjoint([*names, *self.capacity.active]):
                raise _stopped(f"its canary, {min(committed)}, has yet to pass")
            if limit := self.capacity.limit_against(names):
                remark = " Those count in every run until they return, unless you raise the limit."
                raise _stopped(limit, remark)
            if admitted():
                return
            self._changed.wait()

    def _halt(self, reason: str | None) -> None:
        self.halted = self.halted or reason
        self._announce()

    def _announce(self) -> None:
        waiting, self._changed = self._changed, Event()
        waiting.set()


def _stopped(reason: str, remark: str = "") -> Skipped:
    evidence = f"the rollout stopped before this node: {reason}"
    return Skipped("rollout-stopped", evidence, "Deal with that, then ", AGAIN, f" to resume.{remark}")
