"""Findings about the locks of torch's extension builds."""

from collections.abc import Iterable, Iterator

from remediate.diagnosis.evidence import Evidence
from remediate.model.extension_locks import ExtensionLock
from remediate.model.findings import Cause, Finding

STALE: Cause = "stale-extension-lock"
REMOVE = "`remediate locks --remove`, or a deploy with p2p_remove_stale_locks=true"


def left_behind(evidence: Evidence) -> Iterator[Finding]:
    yield from describe(evidence.snapshot.extension_locks)


def describe(locks: Iterable[ExtensionLock]) -> list[Finding]:
    """Make a finding of each lock. None is a fault, so none fails an audit or explains a failed copy."""
    return sorted(map(_finding, locks), key=lambda finding: finding.severity != "warning")


def _finding(lock: ExtensionLock) -> Finding:
    seen = f"{lock.path} ({lock.owner}'s, {_duration(lock.age_seconds)} old)"
    if lock.removed:
        return Finding(
            cause=STALE,
            evidence=f"removed {seen}: {lock.reason}",
            next_step="Start the job again; one that was waiting finds the build unfinished and fails.",
            severity="warning",
            cured=True,
        )
    if lock.obstacle:
        return Finding(
            cause=STALE,
            evidence=f"{seen} was not removed: {lock.obstacle}",
            next_step="Look again with `remediate locks`; if it is still stale, delete that one file.",
            severity="warning",
        )
    if lock.state == "stale":
        return Finding(
            cause=STALE,
            evidence=f"a killed build left {seen}: {lock.reason}; torch before 2.14 waits on it for ever",
            next_step=f"Run {REMOVE}, then start the job again. No reboot is needed.",
            severity="warning",
        )
    if lock.state == "spent":
        return Finding(
            cause=STALE,
            evidence=f"{seen} looks like what torch 2.14 keeps after a build; it blocks only older torch",
            next_step=f"Nothing, unless a job waits there; then run {REMOVE}.",
            severity="note",
        )
    if lock.state == "undecided":
        return Finding(
            cause=STALE,
            evidence=f"{seen} may be stale, but is left: {lock.reason}",
            next_step="If a job waits there and no build runs wherever this cache is used, delete that file.",
            severity="warning",
        )
    if lock.state == "unread":
        return Finding(
            cause="not-read",
            evidence=f"{lock.owner}'s extension caches could not be read: {lock.reason}",
            next_step=f"Check the mounts that hold {lock.path} and its cache.",
            severity="note",
        )
    return Finding(
        cause="extension-build",
        evidence=f"{seen} {'is in use' if lock.state == 'live' else 'is too new to judge'}: {lock.reason}",
        next_step="Let the build finish, then look again with `remediate locks`.",
        severity="note",
    )


def _duration(seconds: int) -> str:
    for unit, size in ("days", 86400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * size:
            return f"{seconds // size} {unit}"
    return f"{seconds} s"
