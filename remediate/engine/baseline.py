"""A node's state when it passed, and how it has drifted since, or differs from its siblings."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import ValidationError

from remediate.agent.journal import FOLDER
from remediate.boot import guard
from remediate.boot.chains import chain_of, next_boot
from remediate.diagnosis.readbacks import unmet
from remediate.engine.session import NodeSession
from remediate.fixes import declared, driver_pin
from remediate.fixes.base import FixContext
from remediate.model import Args, BootArguments, Finding, NewEntry, Notes, Record, Refused, Snapshot, Write
from remediate.planning import plan
from remediate.planning.plan import PlannedChange

PATH = f"{FOLDER}/baseline.json"
RECHECK = "If this is meant, run deploy/onboard.py to verify it and record a new baseline."


class Baseline(Record):
    format: Literal[1] = 1
    run: str
    traits: dict[str, str]
    arguments: Args
    copy_gb_per_s: float | None


def traits(snapshot: Snapshot, gpu_ids: Sequence[str]) -> dict[str, str]:
    """Describe all that bears on P2P, under names that a finding can use."""
    tree, gpus = snapshot.tree, snapshot.gpus(gpu_ids)
    found = {
        "BIOS": snapshot.board.bios_version,
        "kernel": snapshot.kernel,
        "driver": snapshot.driver.loaded,
        "driver options": snapshot.driver.registry_dwords,
        "IOMMU mode": snapshot.iommu_mode(gpu_ids),
        "GPU count": str(len(gpus)),
        "/etc/nccl.conf": " ".join(
            line
            for line in snapshot.nccl.files.get("/etc/nccl.conf", "").splitlines()
            if line and line[0] != "#"
        ),
    }
    for gpu in gpus:
        found[f"GPU at {tree.path(gpu)}"] = gpu.id
        # Speed is left out, because an idle GPU lowers it.
        found[f"link width at {tree.path(gpu)}"] = f"x{gpu.link.width}" if gpu.link else None
        for port in tree.above(gpu):
            if port.acs:
                found[f"ACS redirect at {tree.path(port)}"] = "on" if port.acs.redirects else "off"
    return {name: value or "none" for name, value in found.items()}


def _now(session: NodeSession) -> Baseline:
    return Baseline(
        run=session.run_id,
        traits=traits(session.view.snapshot(), session.settings.gpu_ids),
        arguments=guard.without_guard(session.view.snapshot()),
        copy_gb_per_s=session.view.verification.slowest_copy if session.view.verification else None,
    )


def _stored(snapshot: Snapshot) -> Baseline | None:
    try:
        return None if snapshot.baseline is None else Baseline.model_validate(json.loads(snapshot.baseline))
    except (ValueError, ValidationError):
        raise Refused(
            "baseline-damaged",
            f"{PATH} is damaged, or from a later release",
            "Move it away and run deploy/onboard.py.",
        ) from None


def is_outdated(session: NodeSession) -> bool:
    stored, now = _stored(session.view.snapshot()), _now(session)
    unsettled = session.view.snapshot().journal.progress  # a trial's state is not the node's
    differs = stored is None or (stored.traits, stored.arguments) != (now.traits, now.arguments)
    return differs and not unsettled


def preview(session: NodeSession) -> None:
    if is_outdated(session) or session.result.plan:
        summary = "record the baseline, if the node passes"
        planned = PlannedChange(fix="baseline", summary=summary, declared=True, actions=(f"write {PATH}",))
        session.result.add_to_plan(planned)


def record(session: NodeSession) -> None:
    verification, content = session.view.verification, json.dumps(_now(session).model_dump(), indent=1) + "\n"
    with session.leased():
        session.log("recording the baseline")
        entry = NewEntry(run=session.run_id, fix="baseline", summary="record the baseline")
        session.apply(entry, [Write(path=PATH, content=content, merge="discard")])
        session.record(Notes(), keep=[session.view.snapshot().journal.changes[-1].id])
    session.result.add_changes(session.view.snapshot().journal.changes[-1])
    session.view.update_verification(verification)  # a record of the node is no change to it


def audit(session: NodeSession) -> None:
    """Add a finding for each drift from the settings, the journal and the baseline."""
    snapshot, settings = session.view.snapshot(), session.settings
    session.result.add_findings(*_drift_from_settings(session), *_drift_from_journal(snapshot))
    stored = _stored(snapshot)
    if stored is None:
        missing = Finding.note("no-baseline", "no baseline is recorded", "deploy/onboard.py records one.")
        session.result.add_findings(missing)
        return
    now = traits(snapshot, settings.gpu_ids)
    for name in dict.fromkeys([*stored.traits, *now]):
        was, current = stored.traits.get(name, "none"), now.get(name, "none")
        if was != current:
            session.result.add_findings(_drift(f"{name} was {was} in the baseline, and is {current} now"))
    session.result.add_findings(*_drift_in_boots(snapshot, stored))


def _drift(evidence: str, next_step: str = RECHECK) -> Finding:
    return Finding.fault("drift", evidence, next_step)


def _drift_in_boots(snapshot: Snapshot, stored: Baseline) -> Iterator[Finding]:
    entry = next_boot(snapshot)
    boots = {"as booted": guard.without_guard(snapshot)}
    if entry:
        boots["at the next boot"] = guard.ordinary(entry.args)
        with contextlib.suppress(Refused):
            configured = guard.ordinary(chain_of(snapshot).configured())
            if BootArguments.between(boots["at the next boot"], configured):
                boots["once the boot entries are regenerated"] = configured
    for when, args in boots.items():
        difference = BootArguments.between(stored.arguments, args)
        if difference:
            yield _drift(f"{when}, the kernel's arguments differ from the baseline: {difference.describe()}")
    for part, coming in ("kernel", entry and entry.kernel), ("driver", snapshot.driver.on_disk):
        if coming and coming != stored.traits.get(part):
            recorded = stored.traits.get(part)
            yield _drift(f"at the next boot the {part} is {coming}; the baseline has {recorded}")


def _drift_from_settings(session: NodeSession) -> Iterator[Finding]:
    wanted = session.settings.model_copy(update={"install_torch": False})
    held = any(change.fix == driver_pin.FIX for change in session.view.snapshot().journal.in_state("kept"))
    if held and wanted.driver == "keep":  # onboarding declares the hold, with no setting to show for it
        wanted = wanted.model_copy(update={"driver": "hold"})
    proposals = plan.propose(declared.all_of(wanted), FixContext(session.view.snapshot(), wanted))
    for change in proposals.changes:
        missing = change.arguments.unmet(session.view.snapshot().booted)
        when = "as booted" if missing or not change.arguments else "at the next boot"
        yield _drift(
            f"{when}, a declared setting is not met; it takes this: {change.summary}",
            f"Run deploy/{'pin_driver' if change.fix == driver_pin.FIX else 'fix_p2p'}.py.",
        )
    for refusal in proposals.refusals:
        yield _drift(f"a declared setting is not met, and {refusal.evidence}", refusal.next_step)


def _drift_from_journal(snapshot: Snapshot) -> Iterator[Finding]:
    """Find repairs of ours that someone has taken out again."""
    kept = BootArguments()
    for change in snapshot.journal.in_state("kept"):
        kept = kept.then(change.arguments)
    latest = {change.fix: change for change in snapshot.journal.in_state("kept")}
    for change in latest.values():
        # A change of arguments is judged by them, below.
        for problem in () if change.arguments else (unmet(check, snapshot) for check in change.readbacks):
            if problem:
                yield _drift(f"as booted, an earlier change is undone: {problem}", "Run deploy/fix_p2p.py.")
    entry = next_boot(snapshot)
    for when, args in (
        ("as booted", snapshot.booted),
        ("at the next boot", entry.args if entry else snapshot.booted),
    ):
        if kept.unmet(args):
            yield _drift(
                f"{when}, an earlier change is undone: {', '.join(kept.unmet(args))}",
                "Run deploy/fix_p2p.py.",
            )
