"""Where a board's firmware keeps a setting: from the files in p2p_boards, then from boards.toml."""

import fnmatch
import functools
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, model_validator

from remediate.diagnosis.knowledge import Entry, Sources, Text, parse
from remediate.model import Settings, Snapshot

Setting = Literal["iommu", "above_4g", "resizable_bar"]
USUAL_NAMES = {"iommu": "the IOMMU", "above_4g": "Above 4G Decoding", "resizable_bar": "Resizable BAR"}


class Family(Entry):
    family: Text
    vendor: Text = "*"
    name: Text = "*"  # of the board or of the whole product
    bios_vendor: Text = "*"
    cpu: Annotated[Literal["amd", "intel", "arm"], BeforeValidator(lambda v: str(v).lower())] | None = None
    iommu: Text | None = None
    above_4g: Text | None = None
    resizable_bar: Text | None = None
    sources: Sources

    @model_validator(mode="after")
    def _says_something(self) -> "Family":
        if not any(getattr(self, setting) for setting in USUAL_NAMES):
            raise ValueError(f"names none of {', '.join(USUAL_NAMES)}")
        return self

    def includes(self, snapshot: Snapshot) -> bool:
        board = snapshot.board
        return (
            self.cpu in (None, snapshot.cpu.vendor)
            and _matches(self.vendor, board.vendor)
            and _matches(self.bios_vendor, board.bios_vendor)
            and (_matches(self.name, board.name) or _matches(self.name, board.product))
        )


class Families(Entry):
    board: tuple[Family, ...]


def own_families(settings: Settings) -> list[Family]:
    """Parse the files of p2p_boards. Raises ValueError, naming a file and its first mistake."""
    files = settings.texts("boards")
    return [family for path, text in files.items() for family in parse(path, text, Families).board]


def how_to_enable(setting: Setting, snapshot: Snapshot, settings: Settings) -> str:
    usual = "VT-d" if setting == "iommu" and snapshot.cpu.vendor == "intel" else USUAL_NAMES[setting]
    for family in (*own_families(settings), *shipped_families()):
        if getattr(family, setting) and family.includes(snapshot):
            place = f"{family.family}: {getattr(family, setting)}; source: {family.sources[0]}"
            return f"Enable {usual} in the firmware's setup ({place})."
    return f"Enable {usual} in the firmware's setup."


def _matches(pattern: str, text: str | None) -> bool:
    return fnmatch.fnmatchcase(" ".join((text or "").lower().split()), pattern.lower())


@functools.cache
def shipped_families() -> tuple[Family, ...]:
    path = Path(__file__).with_suffix(".toml")
    return parse(path, path.read_text("utf-8"), Families).board
