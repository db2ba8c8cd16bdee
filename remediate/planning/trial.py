"""The states of a trial boot. docs/architecture.md has their diagram."""

import hashlib
from enum import Enum, auto

from remediate.agent.probe.boot import CAME_UP
from remediate.boot.base import BootChain
from remediate.model import JournalEntry
from remediate.planning.progress import Candidate

MISSES_ALLOWED = 1


class TrialStatus(Enum):
    UNSTAGED = auto()
    ARMED = auto()  # the next boot starts it
    RUNNING = auto()  # this boot is the trial's
    OUTDATED = auto()  # it has lapsed, or the kernels or settings have changed since it was staged
    PASSED_BY = auto()  # the loader started the old entry, and left the one-shot unused
    IGNORED = auto()  # passed by too often
    INTERRUPTED = auto()  # it booted well, and was rebooted while no controller was there to verify it
    WENT_DOWN = auto()  # it booted, and went down while we watched
    DID_NOT_COME_UP = auto()


def trial_status(
    chain: BootChain, staged: JournalEntry | None, candidate: Candidate, watched: bool
) -> TrialStatus:
    """Tell what became of a trial. `watched` says that this run has seen every boot since it was armed."""
    if staged is None or staged.trial is None:
        return TrialStatus.UNSTAGED
    outdated = staged.basis != source_digest(chain)
    if staged.waits_in_boot == chain.snapshot.boot_id:
        return TrialStatus.OUTDATED if outdated or chain.trial_expired() else TrialStatus.ARMED
    if chain.snapshot.trial_id == staged.trial:
        return TrialStatus.RUNNING
    if outdated:
        return TrialStatus.OUTDATED
    # A loader that cannot write never clears the flag, so there a failed trial looks unused.
    if chain.trial_unused(staged.trial) and not (watched and chain.fallback() == "expiring"):
        return TrialStatus.IGNORED if candidate.misses >= MISSES_ALLOWED else TrialStatus.PASSED_BY
    record = chain.snapshot.boot.trial_record
    if candidate.reached or record == CAME_UP:
        return TrialStatus.WENT_DOWN if watched else TrialStatus.INTERRUPTED
    # A guard from before there were records leaves it unknown.
    return TrialStatus.INTERRUPTED if record is None and not watched else TrialStatus.DID_NOT_COME_UP


def source_digest(chain: BootChain) -> str:
    """Hash what a trial is derived from. Journals store the result, so it must not change."""
    sources = (chain.snapshot.boot.kernels, chain.configured(), chain.next_boot().kernel)
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:12]
