"""A repair under way. It is kept in the node's journal, so any controller can carry it on."""

import hashlib

from remediate.fixes.base import Change
from remediate.model.cmdline import BootArguments
from remediate.model.findings import Finding
from remediate.model.record import Record
from remediate.model.verification import Verification
from remediate.planning.invariants import Invariants
from remediate.planning.search import Attempt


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

    @property
    def wanted(self) -> list[Change]:
        rungs = [rung for rung in self.rungs if rung.fix in self.candidate.fixes]
        return [] if self.giving_up else [*self.declared, *rungs]

    def trial_id(self, arguments: BootArguments) -> str:
        return f"{self.token}-{hashlib.sha256(repr(arguments).encode()).hexdigest()[:6]}"
