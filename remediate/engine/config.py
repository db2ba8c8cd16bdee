"""Read the `p2p_` settings from a host's data, and check the files that they name."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from remediate.diagnosis import boards
from remediate.model.settings import PREFIX, Settings
from remediate.nccl import profiles


class SettingsError(ValueError):
    pass


def parse_settings(data: Mapping[str, Any]) -> Settings:
    """Read the `p2p_` keys of a host's data. Raises SettingsError with a line for each mistake."""
    ours = {key: value for key, value in data.items() if re.match(r"(?i)p2p[_-]", key)}
    known = [PREFIX + name for name in Settings.model_fields]
    mistakes = []
    for key in ours.keys() - set(known):
        nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)[0]
        mistakes.append(f"{key!r} is not a setting; did you mean {nearest}?")
    try:
        settings = Settings(**{key[len(PREFIX) :]: ours[key] for key in known if ours.get(key) is not None})
    except ValidationError as error:
        mistakes += _explain(error, ours)
    if mistakes:
        raise SettingsError("\n".join(sorted(mistakes)))
    try:
        _check_named_files(settings)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    return settings


def _check_named_files(settings: Settings) -> None:
    if settings.nccl_env or settings.nccl_templates or settings.nccl_profile not in ("auto", "keep"):
        profiles.check_settings(settings)
    boards.check_files(settings.boards)


def _explain(error: ValidationError, data: Mapping[str, Any]) -> list[str]:
    by_setting: dict[str, str] = {}
    for detail in error.errors():
        message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if not detail["loc"]:
            by_setting[""] = message
            continue
        key = f"{PREFIX}{detail['loc'][0]}"
        message = {
            "p2p_virtualization": "should be auto, true or false",
            "p2p_python": "should be an interpreter's path, or a launcher as a list of words",
        }.get(key, "should not be blank" if detail["type"] == "string_pattern_mismatch" else message)
        by_setting.setdefault(key, f"{key}={data[key]!r:.80}: {message}")
    return list(by_setting.values())
