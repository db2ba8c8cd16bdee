"""A repair under way. It is kept in the node's journal, so any controller can carry it on."""

import hashlib
from collections.abc import Sequence
from functools import reduce

from remediate.fixes.base import Change
from remediate.model import BootArguments, Finding, Record, Verification
from remediate.model.journal import Attempt, RepairNote
from remediate.planning.invariants import Invariants
from remediate.planning.search import Move, Search


class Candidate(Record):
    """The set of rungs that is being tried, on top of the declared changes."""

    fixes: tuple[str, ...] = ()
    reached: bool = False  # a controller has seen its trial boot
    misses: int = 0  # boots that passed its trial by


class Progress(Record):
    run: str
    token: str
    operation: str
    fingerprint: str
    retry_key: str
    first_boot: str | None
    declared: tuple[Change, ...]
    rungs: tuple[Change, ...]
    rule_out_reboot: bool
    proven: tuple[str, ...] | None
    reference: Invariants
    before: Verification
    findings: tuple[Finding, ...]
    refusals: tuple[Finding, ...]
    attempts: tuple[Attempt, ...]
    candidate: Candidate = Candidate()
    giving_up: bool = False
    conclusive: bool = True  # whether trying the same again in this boot would be pointless
    stale_boot: str | None = None  # a boot that has to be left

    @classmethod
    def of(cls, note: RepairNote) -> "Progress":
        return cls.model_validate(note.model_dump())

    def as_note(self) -> RepairNote:
        return RepairNote.model_validate(self.model_dump(mode="json"))

    @property
    def wanted(self) -> list[Change]:
        rungs = [rung for rung in self.rungs if rung.fix in self.candidate.fixes]
        return [] if self.giving_up else [*self.declared, *rungs]

    @property
    def workarounds(self) -> list[Change]:
        return [change for change in self.wanted if change.cost == "bandwidth"]

    @property
    def arguments(self) -> BootArguments:
        return reduce(BootArguments.then, (change.arguments for change in self.wanted), BootArguments())

    @property
    def arguments_fix(self) -> str:
        """The journal's name for the candidate's arguments, once they are permanent."""
        return "+".join(change.fix for change in self.wanted if change.arguments)

    def next_move(self, attempts: Sequence[Attempt]) -> Move:
        if not self.rungs and attempts:  # declared changes alone have one chance
            return Move("keep" if attempts[-1].verdict == "pass" else "give up")
        proven = None if self.proven is None else frozenset(self.proven)
        return Search(self.rungs, attempts, self.rule_out_reboot).next_move(proven)

    def trial_id(self, arguments: BootArguments) -> str:
        # Staged trials carry this id, so the text must not change.
        text = f"BootArguments(add={arguments.add!r}, remove={arguments.remove!r})"
        return f"{self.token}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
