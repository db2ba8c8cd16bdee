"""Text from nodes is data: it must not steer a terminal, or make a file ill-formed."""

import re

# Controls, the marks that reorder text, and what UTF-8 or XML cannot hold.
_CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str, keep_newlines: bool = False) -> str:
    shown = _CONTROLS.sub(lambda match: match.group().encode("unicode_escape").decode(), text).replace(
        "\t", " "
    )
    return shown if keep_newlines else shown.replace("\n", "\\n")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
