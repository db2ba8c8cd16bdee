"""Failures that were measured on a node, which count until a pass covers them."""

from collections.abc import Iterator, Sequence

from remediate.agent.secrecy import masked
from remediate.agent.verifier.tasks import WITHOUT_TORCH
from remediate.diagnosis import gpu_errors, scope, specification
from remediate.diagnosis.evidence import Evidence
from remediate.model import Finding, Settings, Snapshot, Verification
from remediate.model.advice import AGAIN, REPAIR, VERIFY, VERIFY_CLUSTER, Action, Advice
from remediate.model.findings import acknowledged
from remediate.model.journal import Failure, JournalEntry, Scope

CLUSTER, SITE_CHECK = "cluster", "site_command"
EXTRA = "extra check"  # with its command, as each is a check of its own
UNDONE = "undone"  # in place of a check, for a failure whose cure was undone


def uncovered(snapshot: Snapshot, *results: Verification | None) -> dict[str, Failure]:
    """Return the failures on record that none of these results clears."""
    recorded, drain = dict(snapshot.journal.failures), snapshot.journal.drain
    if drain and drain.for_network:
        recorded.setdefault(CLUSTER, Failure(time="", summary="it failed with other nodes", gpus=()))
    return {
        check: failure
        for check, failure in recorded.items()
        if not any(_covers(result, check, failure, snapshot) for result in results if result)
    }


def _covers(result: Verification, check: str, failure: Failure, snapshot: Snapshot) -> bool:
    if failure.checks == (EXTRA,):
        return any((each.name, each.status) == (failure.site_command, "ok") for each in result.extra_checks)
    if result.soak < failure.soak:
        return False
    checks = failure.checks if check == UNDONE else failure.checks or (check,)
    if result.result == "unverified" or result.cause or result.checks_failed.intersection(checks):
        return False
    if result.result == "fail" and check in (CLUSTER, UNDONE, "driver_copy"):
        return False
    if check == UNDONE and (result.is_between_nodes or snapshot.rollback_owes_reboot):
        return False
    failed = Scope(checks=checks, gpus=failure.gpus, site_command=failure.site_command)
    return not scope.left_out(result, failed, snapshot)


def without_disowned(
    failures: dict[str, Failure], result: Verification | None, settings: Settings
) -> dict[str, Failure]:
    """Strike a site's failure that the user has acknowledged, once the command that replaces it passes."""
    if result is None or result.result != "pass":
        return failures
    return {
        check: failure
        for check, failure in failures.items()
        if not (failure.site_command and _is_acknowledged(check, failure, settings))
        or not (result.site_command or failure.checks == (EXTRA,))
    }


def _is_acknowledged(check: str, failure: Failure, settings: Settings) -> bool:
    (finding,) = findings({check: failure}, settings)
    return acknowledged(finding, settings.acknowledged).severity == "note"


def beside_a_pass(evidence: Evidence, time: str) -> dict[str, Failure]:
    """Return what to put on record of faults that only the checks show, though those pass."""
    result, known = evidence.measured, evidence.settings.acknowledged
    recorded = {
        f"{EXTRA} `{each.name}`": Failure(
            time=time, summary=each.detail, gpus=(), checks=(EXTRA,), site_command=each.name
        )
        for each in result.extra_checks
        if each.status != "ok"
    }
    if not evidence.passed:
        return recorded
    owed = specification.owed(evidence)
    unmet = [*specification.unmet(evidence)] or [
        Finding.fault(specification.CAUSE, f"{key} was not shown to be {owed[key]:g}") for key in owed
    ]
    for found in (*gpu_errors.growing_counts(evidence), *unmet):
        if acknowledged(found, known).severity == "fault":
            recorded[found.cause] = Failure(
                time=time,
                summary=found.evidence,
                gpus=tuple(gpu.address for gpu in result.gpus if gpu.address),
                checks=tuple(sorted(result.checks_run)),
                site_command=masked(result.site_command),
                image=result.image,
                soak=result.soak,
                expect=tuple(owed.items()) if found in unmet else (),
            )
    return recorded


def in_result(result: Verification, time: str) -> dict[str, Failure]:
    """Return what to put on record of a result that fails."""
    if result.result != "fail":
        return {}
    broken = {end for p in result.pairs if p.fails for end in (p.source, p.destination)}
    gpus = tuple(gpu.address for gpu in result.gpus if gpu.address and (gpu.index in broken or not broken))
    checks = [CLUSTER] if result.is_between_nodes else sorted(result.checks_failed)
    failure = Failure(time=time, summary=result.summary, gpus=gpus, image=result.image or None)
    if result.cause == "intermittent":
        failure = failure.model_copy(update={"soak": result.soak})
    command = scope.of_failure(result).site_command
    if command:  # each command is a check of its own
        failure = failure.model_copy(update={"checks": (SITE_CHECK,), "site_command": command})
        checks = [f"{SITE_CHECK} `{command}`"]
    return dict.fromkeys(checks, failure)


def reopened(snapshot: Snapshot, undone: Sequence[JournalEntry], time: str) -> dict[str, Failure]:
    """Return the record as it is once these changes are undone: what they cured counts again."""
    cures = [entry for entry in undone if entry.cured and entry.state == "kept"]
    if not cures:
        return snapshot.journal.failures
    every_gpu = [gpu.address for gpu in snapshot.host_gpus()]
    again = Failure(
        time=time,
        summary=str(cures[0].cured),
        gpus=tuple(sorted({gpu for entry in cures for gpu in entry.cured_scope.gpus or every_gpu})),
        checks=tuple(sorted({check for entry in cures for check in entry.cured_scope.checks})),
        site_command=max(entry.cured_scope.site_command for entry in cures),
    )
    return snapshot.journal.failures | {UNDONE: again}


def of_extra_checks(evidence: Evidence) -> Iterator[Finding]:
    for check in evidence.measured.extra_checks:
        if check.status != "ok":
            how = "failed" if check.fails else "could not run"
            advice = "Run it on the node to see all its output. Once that passes, ", AGAIN, "."
            yield Finding.fault("extra-check", f"`{check.name}` {how} ({check.detail})", advice)


def findings(
    failures: dict[str, Failure], settings: Settings, likely_image: str | None = None
) -> Iterator[Finding]:
    """Make one finding of the checks that failed together."""
    for failure in dict.fromkeys(failures.values()):
        checks = [check for check in failures if failures[check] == failure]
        when = f" on {failure.time[:10]}" if failure.time else ""
        evidence = f"{', '.join(checks)} failed{when}, and no pass has covered that since: {failure.summary}"
        if checks == [UNDONE]:
            evidence = f"a cure was undone{when}, and what it cured has not passed since: {failure.summary}"
        needs_torch = not set(failure.checks or checks) <= {*WITHOUT_TORCH, SITE_CHECK}
        image = None if settings.python or not needs_torch else failure.image or likely_image
        repair = REPAIR.setting(image=image) if image and not settings.image else REPAIR
        repair = repair.setting(soak=failure.soak) if settings.soak < failure.soak else repair
        yield Finding.fault("failed-before", evidence, _how_to_cover(checks, failure, settings, repair))


def _how_to_cover(recorded_as: Sequence[str], failure: Failure, settings: Settings, repair: Action) -> Advice:
    checks = failure.checks or recorded_as
    if CLUSTER in checks:
        return "Once it is mended, ", VERIFY_CLUSTER, ", with two sound nodes beside it."
    on_every_gpu = repair.without("gpu_ids") if settings.gpu_ids else repair
    if UNDONE in checks:
        return on_every_gpu, ", which tests it again."
    if EXTRA in checks:
        disown = VERIFY.setting(acknowledged=",".join([*settings.acknowledged, f"failed-before:{EXTRA}"]))
        again = VERIFY.setting(extra_checks=failure.site_command)
        return "Once it is mended, ", again, ". If that command was itself at fault, ", disown, " once."
    if failure.site_command:
        is_same = masked(settings.verify_command or "") == failure.site_command
        again = on_every_gpu if is_same else on_every_gpu.setting(verify_command=failure.site_command)
        if is_same or not settings.verify_command:
            return again, ", which tests it again."
        name = UNDONE if UNDONE in recorded_as else SITE_CHECK
        disown = VERIFY.setting(acknowledged=",".join([*settings.acknowledged, f"failed-before:{name}"]))
        return again, ", which tests it again. If that command was itself at fault, ", disown, " once."
    if SITE_CHECK in checks:
        return "With the p2p_verify_command that failed, ", on_every_gpu, ", which tests it again."
    narrowing = [name for name in ("verify_command", "checks", "gpu_ids") if getattr(settings, name)]
    repair = repair.without(*narrowing)
    needs = "" if set(checks) <= set(WITHOUT_TORCH) else " That takes torch."
    if "gpu_nic" in checks:
        repair = repair.setting(gpu_nic="true")
        needs += " If its cards need not reach each other, name failed-before:gpu_nic in p2p_acknowledged."
    return repair, f", which tests it again.{needs}"
