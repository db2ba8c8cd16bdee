"""Where a board's firmware keeps a setting: from the files in p2p_boards, then from boards.toml."""

import fnmatch
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, model_validator

from remediate.diagnosis.knowledge import Entry, Sources, Text, load
from remediate.model.snapshot import Snapshot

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


def check_files(paths: Sequence[Path]) -> None:
    """Raises ValueError, naming the file and its first mistake."""
    try:
        list(_own(paths))
    except ValueError as error:
        raise ValueError(f"p2p_boards: {error}") from None


def how_to_enable(setting: Setting, snapshot: Snapshot, own: Sequence[Path] = ()) -> str:
    usual = "VT-d" if setting == "iommu" and snapshot.cpu.vendor == "intel" else USUAL_NAMES[setting]
    for family in (*_own(own), *_shipped()):
        if getattr(family, setting) and family.includes(snapshot):
            place = f"{family.family}: {getattr(family, setting)}; source: {family.sources[0]}"
            return f"Enable {usual} in the firmware's setup ({place})."
    return f"Enable {usual} in the firmware's setup."


def _matches(pattern: str, text: str | None) -> bool:
    return fnmatch.fnmatchcase(" ".join((text or "").lower().split()), pattern.lower())


def _own(paths: Sequence[Path]) -> Iterator[Family]:
    for path in map(Path.expanduser, paths):
        files = sorted(path.glob("[!.]*.[tT][oO][mM][lL]")) if path.is_dir() else [path]
        if not files:
            raise ValueError(f"{path} holds no .toml file")
        for file in files:
            yield from load(file, Families).board


@functools.cache
def _shipped() -> tuple[Family, ...]:
    return load(Path(__file__).with_suffix(".toml"), Families).board
