"""Records, and pure functions of them. The names that most of the code needs are gathered here."""

from remediate.model.cmdline import Args, BootArguments
from remediate.model.findings import Cause, Finding, Refused, Severity, Skipped
from remediate.model.journal import Attempt, JournalEntry, NewEntry, Notes
from remediate.model.pci import PciDevice, PciTree
from remediate.model.record import Record
from remediate.model.settings import Settings
from remediate.model.snapshot import Snapshot
from remediate.model.steps import Step, Write
from remediate.model.verification import Verification

# fmt: off
__all__ = [
    "Args", "Attempt", "BootArguments", "Cause", "Finding", "JournalEntry", "NewEntry", "Notes",
    "PciDevice", "PciTree", "Record", "Refused", "Settings", "Severity", "Skipped", "Snapshot", "Step",
    "Verification", "Write",
]
# fmt: on
