"""Locks that torch leaves in its extension cache while it builds, and for ever if the build is killed."""

from typing import Literal

from remediate.model.record import Record


class ExtensionLock(Record):
    path: str
    owner: str = ""
    # spent: as torch 2.14 leaves it after a build. unread: `path` is a home that did not answer.
    state: Literal["stale", "spent", "live", "fresh", "undecided", "unread"] = "undecided"
    reason: str = ""
    age_seconds: int = 0
    removed: bool = False
    obstacle: str | None = None  # why removing it failed

    @property
    def removable(self) -> bool:
        return self.state in ("stale", "spent")
