"""What the controller keeps for a node whose root is in RAM: its baseline, and the notes that must last."""

from pathlib import Path
from urllib.parse import quote

from pydantic import ValidationError

from remediate.engine import run_identity
from remediate.model import Notes, Refused, Settings, Snapshot
from remediate.model.journal import JournalOverview
from remediate.report import files

LASTING = {"drain", "failures", "maintenance", "maintained"}
BASELINE, NOTES = ".json", ".notes.json"


def file_of(name: str, kind: str, snapshot: Snapshot, settings: Settings) -> Path | None:
    """Return None for other nodes, and by default for the controller's own machine, which forgets too."""
    if not snapshot.root_in_ram or (snapshot.boot_id == run_identity.boot_id() and not settings.baselines):
        return None
    return (settings.baselines or Path("baselines")) / (quote(name, safe="@") + kind)


def with_kept(name: str, snapshot: Snapshot, settings: Settings) -> Snapshot:
    """Add what is kept to a probe's result. The node's own journal counts once this boot has one."""
    baseline, notes = (file_of(name, kind, snapshot, settings) for kind in (BASELINE, NOTES))
    if (kept := _read(baseline)) is not None:
        snapshot = snapshot.model_copy(update={"baseline": kept.decode("utf-8", "replace")})
    if snapshot.journal == JournalOverview() and (kept := _read(notes)) is not None:
        try:
            journal = JournalOverview.model_validate_json(kept)
        except ValidationError:
            advice = "Put a backup back, or move it away."
            raise Refused("journal-damaged", f"{notes} on the controller is damaged", advice) from None
        return snapshot.model_copy(update={"journal": journal})
    return snapshot


def lasting(journal: JournalOverview) -> Notes:
    return Notes(**{name: getattr(journal, name) for name in LASTING})


def _read(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        evidence = f"its root is in RAM, and the controller could not read {path}: {error.strerror}"
        raise Refused("bad-setting", evidence, "Make it readable, or correct p2p_baselines.") from None


def write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, text)
    except OSError as error:
        evidence = f"its root is in RAM, and the controller could not write {path}: {error.strerror}"
        raise Refused("bad-setting", evidence, "Name another folder in p2p_baselines.") from None
