"""The base of every record that passes between the agent, the pure core and the reports."""

from pydantic import BaseModel, ConfigDict, ValidationError


class Record(BaseModel):
    """A frozen model that tolerates fields which a later release added."""

    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)


def first_mistake(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))[:100]}: {first['msg']}"
