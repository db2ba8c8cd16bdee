"""Read a TOML file of knowledge into a model, with errors that name the entry at fault."""

import difflib
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from remediate.util.toml import tomllib

# Text pasted from a manual brings no-break spaces along.
Text = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: " ".join(value.split()) if isinstance(value, str) else value),
]
Sources = Annotated[
    tuple[Text, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]
PLAIN_WORDS = {
    "missing": "is missing",
    "too_short": "is empty",
    "string_too_short": "is empty",
    "tuple_type": "should be a list",
}


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


Tables = TypeVar("Tables", bound=Entry)


def parse(path: Path, text: str, model: type[Tables]) -> Tables:
    """Parse a file's text into a model whose fields are arrays of tables. Raises ValueError."""
    try:
        data = tomllib.loads(text)
        # [board] for [[board]] can mean only one thing.
        return model.model_validate({k: [v] if isinstance(v, dict) else v for k, v in data.items()})
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not TOML: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and says more.
        detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise ValueError(f"{path}: {_explain(detail, model)}") from None


def _explain(detail: Any, model: type[Entry]) -> str:
    table, *inside = detail["loc"]
    place, key = (f"[[{table}]] number {inside[0] + 1}: ", inside[1:2]) if inside else ("", [table])
    if detail["type"] == "extra_forbidden":
        owner = get_args(model.model_fields[table].annotation)[0] if inside else model
        nearest = difflib.get_close_matches(key[0].lower(), list(owner.model_fields), n=1, cutoff=0)[0]
        return f"{place}{key[0]!r} is not a key; did you mean {nearest if inside else f'[[{nearest}]]'}?"
    pydantics_own = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    message = PLAIN_WORDS.get(detail["type"], pydantics_own)
    return place + " ".join([*key, message])
