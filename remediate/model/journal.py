"""A node's journal as the controller sees it: its changes, and notes on work that is not finished."""

from typing import Any, Literal

from pydantic import ConfigDict

from remediate.agent.protocol import ChangeState
from remediate.model.advice import Advice
from remediate.model.cmdline import Args, BootArguments
from remediate.model.record import Record
from remediate.model.steps import Readback

DrainKind = Literal["slurm", "kubernetes", "command"]


class Scope(Record):
    """What a pass has to cover."""

    checks: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()  # their addresses
    site_command: str = ""  # masked, where that is among the checks and is known


class NewEntry(Record):
    """What the controller says of a change when it has it applied."""

    run: str
    fix: str
    summary: str
    by: str = ""  # USER@CONTROLLER
    plan: str | None = None  # the dry run that was approved for it
    trial: str | None = None  # the id of the trial boot that these files arm
    arguments: BootArguments = BootArguments()
    arguments_before: Args = ()
    readbacks: tuple[Readback, ...] = ()
    needs_boot: bool = False
    waits_in_boot: str | None = None  # the boot in which it was made, if it acts only from the next
    lasts_until_boot: bool = False  # it acts at once, but an undo only from the next boot
    # What an undo costs. None is unknown.
    cured: str | None = None  # the failure, if there was one
    cured_scope: Scope = Scope()
    iommu_was_on: bool | None = None
    basis: str = ""  # for a trial: its source digest, under the name that journals store


class JournalEntry(NewEntry):
    id: str
    time: str
    state: ChangeState
    was_kept: bool = False
    paths: tuple[str, ...] = ()
    only_files: bool = False

    @property
    def fixes(self) -> list[str]:
        """Kernel arguments that were kept together are one change."""
        return self.fix.split("+")


class Attempt(Record):
    fixes: tuple[str, ...]
    # broken: it could not be applied or booted, or it made the node worse.
    verdict: Literal["pass", "fail", "unverified", "broken", "intermittent"]
    fresh_boot: bool = False
    only_nccl_fails: bool = False
    only_nic_fails: bool = False
    detail: str = ""

    @property
    def name(self) -> str:
        return " + ".join(self.fixes) or "a plain reboot"

    @property
    def is_a_trial(self) -> bool:
        """The first measurement of an untouched node is not an attempt at anything."""
        return bool(self.fixes) or self.fresh_boot or self.verdict == "broken"


class RepairNote(Record):
    """A repair under way. Only resuming it needs the other fields, which Progress describes."""

    model_config = ConfigDict(extra="allow")

    run: str
    token: str = ""  # its trials' ids begin with this
    giving_up: bool = False
    settings: dict[str, Any] | None = None  # that began it. None is unknown


class ExhaustedNote(Record):
    """What a repair tried in vain. The next boot outdates it."""

    boot_id: str | None
    key: str  # the fingerprint of the goal and of how it was measured
    attempts: tuple[Attempt, ...]


class RepairRecord(Record):
    """What a repair has tried. Its trials leave no change in the journal."""

    run: str
    token: str
    time: str  # of its last attempt
    by: str
    plan: str | None = None
    attempts: tuple[Attempt, ...]


class DrainNote(Record):
    """The node's drain is ours. This is written before the drain, and removed after its end."""

    run: str
    by: DrainKind
    certain: bool = True  # false while the node is being drained or returned
    for_network: bool = False  # it failed with other nodes, which no check of its own can clear
    for_itself: bool = False  # beside that, it owes a pass of its own
    for_pair_test: bool = False  # it was in service, and has since only waited for jobs or met other nodes


class RollbackNote(Record):
    """A rollback needs the node to leave this boot."""

    boot_id: str | None


class MaintenanceNote(Record):
    """A site's own steps have begun, and the node has not passed since."""

    name: str
    boot_id: str | None  # in which they began
    needs_reboot: bool
    # As the node was before. Had it lost a GPU, it would otherwise be no canary for its siblings.
    invariants: dict[str, Any]
    kind: tuple[str | None, ...]
    has_run: bool = False  # every step has


class NeededWith(Record):
    """What a node had when it last failed without a workaround."""

    driver: str | None
    kernel: str | None
    bios: str | None
    iommu: str | None = None
    redirecting_ports: int = 0
    failed_checks: tuple[str, ...] = ()
    site_command: str = ""
    gpus: tuple[str, ...] = ()  # the addresses of those that were tested
    suspects: dict[str, str] = {}  # further things that can break peer-to-peer, by their names
    acs_was_allowed: bool = False


class LastRun(Record):
    """The latest run that wrote to the node, even if nothing of it is left."""

    run: str
    plan: str | None = None


class BootBasis(Record):
    """What decides how a node boots, in parts, so that our own changes can be set aside."""

    kernels: tuple[str, ...]  # those installed, and then the next boot's
    arguments: Args
    files: dict[str, str]  # a digest of each of the administrator's
    changes: dict[str, ChangeState]  # ours, by their ids


class PlanUse(Record):
    """How far an approved plan has been used on a node."""

    basis: BootBasis | None = None  # as the plan began. None once it is finished
    rebooted: tuple[str | None, ...] = ()  # the boots that we have asked to leave


class Failure(Record):
    """A check that has failed, and not passed since."""

    time: str
    summary: str
    gpus: tuple[str, ...]  # the addresses of those that it failed on
    checks: tuple[str, ...] = ()  # where the name that it is recorded under is not a check's
    site_command: str = ""
    image: str | None = None  # that the checks ran in
    soak: float = 0.0  # that it took to show, and so takes to clear
    expect: tuple[tuple[str, float], ...] = ()  # what it fell short of in p2p_expect, and is still held to


class Measured(Record):
    """How fast a node was as a repair ended, and what would end its workaround."""

    time: str
    last_change: str  # the id of the journal's newest then
    gb_per_s: dict[str, float]  # the slowest copy's, by its way
    way_back: Advice = ()


class Notes(Record):
    """What the journal holds beside its changes."""

    failures: dict[str, Failure] = {}  # by the check's name
    progress: RepairNote | None = None
    exhausted: ExhaustedNote | None = None
    drain: DrainNote | None = None
    rollback: RollbackNote | None = None
    maintenance: MaintenanceNote | None = None
    maintained: tuple[str, ...] = ()  # the names of those that the node has passed after
    needed_with: dict[str, NeededWith] = {}  # by the workaround's fix
    last_run: LastRun | None = None
    measured: Measured | None = None
    plans: dict[str, PlanUse] = {}  # by the dry run's id
    repairs: tuple[RepairRecord, ...] = ()  # the latest, oldest first
    verified_traits: dict[str, dict[str, str]] = {}  # by a change's id: what it set, as the node then passed


class JournalOverview(Notes):
    damage: str | None = None
    changes: tuple[JournalEntry, ...] = ()
    finisher: tuple[JournalEntry, ...] = ()  # what finishes the repair after a reboot; no part of the repair
    finisher_is_in_place: bool = False  # its files are

    @property
    def finisher_is_armed(self) -> bool:
        """Whether the next boot starts a finisher that was set up whole."""
        return self.finisher_is_in_place and {entry.state for entry in self.finisher} == {"provisional"}

    @property
    def unsettled(self) -> list[JournalEntry]:
        """The changes that are neither kept nor undone."""
        return self.in_state("applying", "provisional", "undoing")

    def scaffolding_of_others(self, run: str) -> list[JournalEntry]:
        """List what other runs have put up to go on after a reboot, newest first."""
        return [entry for entry in reversed(self.finisher) if entry.run != run]

    def is_scaffolding(self, entry: JournalEntry) -> bool:
        return entry in self.finisher

    def in_state(self, *states: ChangeState) -> list[JournalEntry]:
        return [change for change in self.changes if change.state in states]
