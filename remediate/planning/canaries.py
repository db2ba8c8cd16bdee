"""Which nodes share a canary, and which of them makes the best one. Pure."""

from remediate.diagnosis import drivers, gpu_errors, hardware, links
from remediate.diagnosis.evidence import Evidence
from remediate.model import Settings, Snapshot
from remediate.planning import verify_policy
from remediate.util.text import natural

Rank = tuple[object, ...]  # the lowest goes first
SIGNS_OF_DAMAGE = (hardware.missing, gpu_errors.reported, links.lost_nvlinks, drivers.wedged)


def hardware_kind(snapshot: Snapshot, settings: Settings) -> tuple[str | None, ...]:
    """Return a key that is the same for the nodes which share a canary."""
    if snapshot.journal.maintenance:
        return snapshot.journal.maintenance.kind
    gpus = sorted(gpu.id for gpu in snapshot.gpus(settings.gpu_ids))
    return (snapshot.board.title, snapshot.cpu.model, *gpus)


def canary_rank(name: str, snapshot: Snapshot, settings: Settings) -> Rank:
    """Sort key: healthy, idle nodes first, but for one that has yet to pass after a site's steps."""
    evidence = Evidence(snapshot, settings, None)
    is_damaged = any(found.severity != "note" for rule in SIGNS_OF_DAMAGE for found in rule(evidence))
    is_busy = verify_policy.busy(snapshot, settings) is not None
    return (snapshot.journal.maintenance is None, is_damaged, is_busy, natural(name))
