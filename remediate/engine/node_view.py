"""What a run knows of one node, and when it must look again."""

import time
from collections.abc import Callable

from remediate.diagnosis import scope
from remediate.model import Snapshot, Verification
from remediate.model.journal import JournalOverview

RECENT_SECONDS = 10


class NodeView:
    """The last snapshot and verification of a node, and how far a measurement of it can be trusted."""

    def __init__(self, read_node: Callable[[], Snapshot]) -> None:
        self.last: Snapshot | None = None  # it may be stale
        self.verification: Verification | None = None  # only while it is current
        self.drivers_on_offer: tuple[str, ...] | None = None  # asked for once, and only where needed
        self.needs_repeat_pass = False
        self.confirmed: Verification | None = None  # the verification, if it has been repeated
        self.wedged_boots: set[str | None] = set()
        self.awaited: set[tuple[str, str | None]] = set()  # what we have waited for, and in which boot
        self._read_node = read_node
        self._probed_at: float | None = None

    def probe(self) -> Snapshot:
        previous, self.last = self.last, self._with_offers(self._read_node())
        self._probed_at = time.monotonic()
        if previous and scope.of_node(previous) != scope.of_node(self.last):
            self.verification = None
        return self.last

    def snapshot(self) -> Snapshot:
        """Return the last snapshot, or probe if the node may have changed since."""
        return self.last if self.last and self._probed_at else self.probe()

    def recent_snapshot(self) -> Snapshot:
        """Return a snapshot that would show a job which has just started."""
        is_recent = self._probed_at and time.monotonic() - self._probed_at < RECENT_SECONDS
        return self.snapshot() if is_recent else self.probe()

    def invalidate(self, keep_verification: bool = False) -> None:
        self._probed_at = None
        if not keep_verification:
            self.verification = None

    def update_journal(self, journal: JournalOverview) -> None:
        if self.last:
            self.last = self.last.model_copy(update={"journal": journal})

    def update_offers(self, releases: tuple[str, ...]) -> None:
        self.drivers_on_offer = releases
        self.last = self._with_offers(self.snapshot())

    def _with_offers(self, snapshot: Snapshot) -> Snapshot:
        if self.drivers_on_offer is None:
            return snapshot
        packages = snapshot.packages.model_copy(update={"on_offer": self.drivers_on_offer})
        return snapshot.model_copy(update={"packages": packages})

    def update_verification(self, verification: Verification | None, confirmed: bool = False) -> None:
        self.verification = verification
        self.confirmed = verification if confirmed else self.confirmed

    def require_repeat_pass(self) -> None:
        """Accept a pass from now on only if it repeats."""
        self.needs_repeat_pass = True
