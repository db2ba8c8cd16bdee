"""What a node must show once a change has taken effect. remediate/diagnosis/readbacks.py judges them."""

from typing import Annotated, Literal

from pydantic import Field

from remediate.model.record import Record


class InPassthrough(Record):
    kind: Literal["passthrough"] = "passthrough"
    gpu_ids: tuple[str, ...]


class RedirectCleared(Record):
    kind: Literal["redirect-cleared"] = "redirect-cleared"
    ports: dict[str, tuple[str, ...]]  # each port's path, with the ids of the devices below it


class GroupsSplit(Record):
    kind: Literal["groups-split"] = "groups-split"
    groups_before: int


class DriverOption(Record):
    kind: Literal["driver-option"] = "driver-option"
    registry_dword: str


class DriverVersion(Record):
    kind: Literal["driver-version"] = "driver-version"
    version: str


Readback = Annotated[
    InPassthrough | RedirectCleared | GroupsSplit | DriverOption | DriverVersion, Field(discriminator="kind")
]
