"""The base of every record that passes between the agent, the pure core and the reports."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Frozen, and tolerant of fields that a later release added."""

    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)
