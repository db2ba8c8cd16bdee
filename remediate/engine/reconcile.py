"""Bring a node into the state that a candidate describes, from wherever an interruption left it.

Each step is decided from the node's own state, never from memory, so that any step can be the first.
"""

from typing import Any

from remediate.boot.chains import chain_of
from remediate.engine import drain, trial_boot
from remediate.engine.session import NodeSession
from remediate.fixes.base import Change
from remediate.model.cmdline import BootArguments
from remediate.model.snapshot import JournalEntry
from remediate.planning.plan import merged_arguments
from remediate.planning.progress import Progress

MISSES_ALLOWED = 1


class CandidateFailed(Exception):
    """The candidate cannot be used. Unless `conclusive`, chance may have had a part."""

    def __init__(self, reason: str, conclusive: bool = True) -> None:
        super().__init__(reason)
        self.conclusive = conclusive


class Reconciler:
    def __init__(self, session: NodeSession, progress: Progress) -> None:
        self.session = session
        self.progress = progress
        self.watching = False  # this run has seen every boot since the trial was armed

    def save(self, **changed: Any) -> None:
        self.progress = self.progress.model_copy(update=changed)
        self.session.record(progress=self.progress.model_dump(mode="json"))

    def save_candidate(self, **changed: Any) -> None:
        self.save(candidate=self.progress.candidate.model_copy(update=changed))

    @property
    def arguments(self) -> BootArguments:
        return merged_arguments(self.progress.wanted)

    @property
    def arguments_fix(self) -> str:
        """The journal's name for the candidate's arguments, once they are permanent."""
        return "+".join(change.fix for change in self.progress.wanted if change.arguments)

    @property
    def provisional(self) -> list[JournalEntry]:
        return self.session.snapshot.journal.in_state("provisional")

    @property
    def trial_id(self) -> str | None:
        """The trial that the candidate needs, if it needs one."""
        permanent = any(entry.arguments for entry in self.provisional if entry.fix == self.arguments_fix)
        return self.progress.trial_id(self.arguments) if self.arguments and not permanent else None

    def reconcile(self) -> bool:
        """False if the node waits for the user to reboot it."""
        while True:
            self.session.check_interrupt()
            self._undo_unwanted()
            self._apply_wanted()
            if not self._must_reboot():
                if self.trial_id and not self.progress.candidate.reached:
                    self.save_candidate(reached=True)
                return True
            if self.trial_id:
                self._arm(self.trial_id)
            drain.remember_drain(self.session)
            if not self.session.reboot():
                return False
            self.watching = True

    def _undo_unwanted(self) -> None:
        wanted = {change.fix for change in self.progress.wanted if change.steps or change.options}
        for entry in reversed(self.session.snapshot.journal.in_state("applying", "provisional", "undoing")):
            if entry.trial:
                is_wanted = entry.trial == self.trial_id
            else:
                is_wanted = entry.fix == self.arguments_fix if entry.arguments else entry.fix in wanted
            if entry.state != "provisional" or not is_wanted:
                self._undo(entry)

    def _undo(self, entry: JournalEntry) -> None:
        boot_id = self.session.snapshot.boot_id
        booted_without_trial = (
            entry.needs_boot and entry.waits_in_boot != boot_id and not self._in_own_trial(entry)
        )
        if booted_without_trial and self.progress.stale_boot != boot_id:
            self.save(stale_boot=boot_id)
        if not entry.trial:
            self.session.log(f"undoing: {entry.summary}")
        self.session.undo(entry)

    def _in_own_trial(self, entry: JournalEntry) -> bool:
        return bool(entry.arguments) and self.session.snapshot.trial_id == self.progress.trial_id(
            entry.arguments
        )

    def _apply_wanted(self) -> None:
        for change in self.progress.wanted:
            if change.steps:
                self.apply(change)
        if self.trial_id and chain_of(self.session.snapshot).fallback() == "none":
            trial_boot.make_permanent(
                self.session, self.progress.run, self.arguments_fix, self.progress.wanted, booted=False
            )
            unmet = self.arguments.unmet(chain_of(self.session.snapshot).next_boot().args)
            if unmet:
                raise CandidateFailed(f"the boot entry did not take the change: {unmet[0]}")

    def apply(self, change: Change) -> None:
        if not any(entry.fix == change.fix and not entry.arguments for entry in self.provisional):
            self.session.log(change.summary)
            waits = self.session.snapshot.boot_id if change.steps_need_boot else None
            details: dict[str, Any] = {"needs_boot": change.steps_need_boot, "waits_in_boot": waits}
            details["readbacks"] = [readback.model_dump() for readback in change.readbacks]
            self.session.apply(self.progress.run, change.fix, change.summary, change.steps, **details)

    def _must_reboot(self) -> bool:
        snapshot = self.session.snapshot
        waiting = [entry.waits_in_boot for entry in self.provisional if not entry.trial]
        if snapshot.boot_id in (self.progress.stale_boot, *waiting):
            return True
        if (snapshot.trial_id or "").startswith(self.progress.token):
            return not self.arguments or snapshot.trial_id != self.progress.trial_id(self.arguments)
        return self.trial_id is not None

    def _arm(self, trial_id: str) -> None:
        staged = next((entry for entry in self.provisional if entry.trial == trial_id), None)
        if staged and not self._needs_staging_again(staged, trial_id):
            return
        if staged:
            self.session.undo(staged)
        trial_boot.stage(self.session, self.progress.run, trial_id, self.arguments)

    def _needs_staging_again(self, staged: JournalEntry, trial_id: str) -> bool:
        snapshot, candidate = self.session.snapshot, self.progress.candidate
        chain = chain_of(snapshot)
        outdated = staged.basis != trial_boot.source_digest(chain)
        if staged.waits_in_boot == snapshot.boot_id:
            return outdated or chain.trial_expired()
        if snapshot.trial_id == trial_id or outdated:
            return True
        if chain.trial_unused(trial_id) and not (self.watching and chain.fallback() == "expiring"):
            if candidate.misses >= MISSES_ALLOWED:
                raise CandidateFailed("the boot loader passed the trial by twice, and started the old entry")
            self.save_candidate(misses=candidate.misses + 1)
            return True
        if candidate.reached and not self.watching:
            # It booted well, and was rebooted while no controller was there to verify it.
            self.save_candidate(reached=False)
            return True
        if candidate.reached:  # a crash under test and a power cut look alike
            raise CandidateFailed(
                "the node went down in its trial boot, and fell back to its old arguments", False
            )
        raise CandidateFailed(
            "the trial boot did not come up, and the node fell back to its old arguments", self.watching
        )
