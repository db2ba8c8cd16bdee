"""A node's state as a baseline has it, and what our later changes set of that."""

from collections.abc import Sequence

from remediate.agent.secrecy import masked_by_form
from remediate.boot import guard
from remediate.engine.session import NodeSession
from remediate.fixes import driver_pin, modules
from remediate.model import JournalEntry, cmdline, traits
from remediate.model.baseline import Baseline


def current(session: NodeSession) -> Baseline:
    snapshot, ids, verification = session.snapshot, session.settings.gpu_ids, session.view.verification
    # A count that cannot be read now, as under MIG or without NVML, stays as it was recorded.
    stored = Baseline.of(snapshot)
    counts = {traits.named(traits.NVLINKS, snapshot.tree, gpu) for gpu in snapshot.gpus(ids)}
    fabric = (stored.fabric or {}) if stored else {}
    recorded = {name: value for name, value in fabric.items() if name in counts}
    found = Baseline(
        run=session.run_id,
        traits=traits.of_gpus(snapshot, ids),
        fabric=recorded | traits.of_fabric(snapshot, ids),
        arguments=guard.without_guard(snapshot),
        copy_gb_per_s=verification.slowest_copy if verification else None,
        gpudirect_passed=bool(verification and verification.gpudirect_passed),
    )
    return without_secrets(found)


def without_secrets(found: Baseline) -> Baseline:
    """Any user may read a baseline, since `remediate health` needs no root."""
    shown = {name: masked_by_form(value) for name, value in found.traits.items()}
    return found.model_copy(update={"traits": shown, "arguments": masked_arguments(found.arguments)})


def masked_arguments(args: Sequence[str]) -> cmdline.Args:
    return cmdline.split(masked_by_form(cmdline.join(args)))


def with_traits_set_by(session: NodeSession, entries: Sequence[JournalEntry]) -> dict[str, dict[str, str]]:
    """Return the journal's note on what our changes set, with `entries` added if the node passes."""
    snapshot, verification = session.snapshot, session.view.verification
    noted = dict(snapshot.journal.verified_traits)
    if snapshot.baseline and verification and verification.result == "pass":
        now = current(session)
        for entry in entries:
            found = {**now.traits, **(now.fabric or {})}.items()
            settable = _settable_by(entry)
            noted[entry.id] = {name: value for name, value in found if traits.kind_of(name) in settable}
    return noted


def _settable_by(entry: JournalEntry) -> tuple[str, ...]:
    """Name the kinds of trait that a change may have set. Any other is still drift."""
    edited = " ".join((*entry.arguments.add, *entry.arguments.remove))
    may_have_set = {
        "IOMMU mode": "iommu" in edited,
        "ACS redirect": "iommu" in edited or "pci=" in edited,
        "driver options": "NVreg_" in edited,
        traits.NCCL_CONF: traits.NCCL_CONF in entry.paths,
        "driver": entry.fix == driver_pin.FIX and entry.needs_boot,
        traits.GPUDIRECT: entry.fix == modules.PEERMEM or (entry.fix == driver_pin.FIX and entry.needs_boot),
    }
    return tuple(name for name, is_so in may_have_set.items() if is_so)
