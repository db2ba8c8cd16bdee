"""Text files that users write, however their editor, shell or mail client saved them."""

import codecs
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Unreadable(ValueError):
    pass


def read_text(path: Path) -> str:
    try:
        text = decoded(path.read_bytes())
    except OSError as error:
        raise Unreadable(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text:
        raise Unreadable(f"{path} is not text; save it as UTF-8")
    return text


def decoded(data: bytes) -> str:
    """Decode text in whichever encoding it was saved, with plain newlines."""
    return _characters(data).replace("\r\n", "\n").replace("\r", "\n")


def _characters(data: bytes) -> str:
    for mark, encoding in MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    for half, encoding in (data[1:200:2], "utf-16-le"), (data[0:200:2], "utf-16-be"):
        if half.count(0) * 2 > len(half):
            return data.decode(encoding, "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
