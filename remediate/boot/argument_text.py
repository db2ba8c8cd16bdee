"""Edit kernel arguments where they stand in a file. Every other byte stays as it is."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from remediate.boot import grub_menu
from remediate.model import cmdline
from remediate.model.cmdline import BootArguments, Words
from remediate.model.snapshot import JournalEntry

Span = tuple[int, int]
# The stretches of a file that hold arguments. New ones go into the last.
SpanFinder = Callable[[str], list[Span]]


class Syntax(NamedTuple):
    word: re.Pattern[str]
    meaning: Callable[[str], str]
    spelling: Callable[[str], str]


KERNEL = Syntax(
    cmdline.WORD,
    lambda spelling: spelling.replace('"', ""),
    lambda word: cmdline.join([word]),
)
GRUB = Syntax(re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'[^']*'|\\.|\S)+"""), grub_menu.meaning, grub_menu.quote)


class Edit(NamedTuple):
    drop: Words = ()
    append: Words = ()
    restore: Words = ()  # each goes back behind what came before it in `order`
    order: Words = ()

    @classmethod
    def making(cls, arguments: BootArguments) -> "Edit":
        return cls(drop=arguments.add + arguments.remove, append=arguments.add)

    @classmethod
    def undoing(cls, change: JournalEntry, later: Sequence[JournalEntry]) -> "Edit":
        """Whatever a `later` change also set stays as that one has it."""
        overtaken = {word for other in later for word in other.arguments.add + other.arguments.remove}
        ours = [word for word in change.arguments.add + change.arguments.remove if word not in overtaken]
        return cls(
            drop=tuple(word for word in change.arguments.add if word in ours),
            restore=tuple(word for word in change.arguments_before if word in ours),
            order=change.arguments_before,
        )


class _Token(NamedTuple):
    word: str
    start: int
    end: int
    span: Span


def spans_of(pattern: str) -> SpanFinder:
    """Wherever the pattern's group `words` matches."""
    return lambda text: [match.span("words") for match in re.finditer(pattern, text, re.MULTILINE)]


LINES = spans_of(r"^[ \t]*(?P<words>[^#\s][^\r\n]*)")


def words_in(text: str, find: SpanFinder, syntax: Syntax) -> Words:
    return tuple(token.word for token in _tokens(text, find, syntax) if token.word)


def edited(text: str, find: SpanFinder, syntax: Syntax, edit: Edit) -> str:
    def for_kernel() -> list[_Token]:
        tokens = _tokens(text, find, syntax)
        return tokens[: len(cmdline.for_kernel([token.word for token in tokens]))]

    # Appending comes first, so that a line never runs empty and drops out of the spans.
    leaving = sum(token.word in edit.drop for token in for_kernel())
    if edit.append:
        text = _appended(text, find, syntax, " ".join(map(syntax.spelling, edit.append)))
    for _ in range(leaving):
        text = _without(text, next(token for token in for_kernel() if token.word in edit.drop))
    for word in edit.restore:
        tokens = for_kernel()
        if all(token.word != word for token in tokens):
            earlier = edit.order[: edit.order.index(word)]
            text = _restored(text, find, syntax, syntax.spelling(word), tokens, earlier)
    return text


def _tokens(text: str, find: SpanFinder, syntax: Syntax) -> list[_Token]:
    return [
        _Token(syntax.meaning(match.group()), *match.span(), span)
        for span in find(text)
        for match in syntax.word.finditer(text, *span)
    ]


def _without(text: str, token: _Token) -> str:
    head = text[token.span[0] : token.start]
    if head.strip():
        return text[: token.span[0]] + head.rstrip(" \t") + text[token.end :]
    tail = text[token.end : token.span[1]]
    return text[: token.start] + tail.lstrip(" \t") + text[token.span[1] :]


def _appended(text: str, find: SpanFinder, syntax: Syntax, spelled: str) -> str:
    tokens, spans = _tokens(text, find, syntax), find(text)
    separator = next((token for token in tokens if token.word == cmdline.INIT_SEPARATOR), None)
    if separator:
        return f"{text[: separator.start]}{spelled} {text[separator.start :]}"
    if not spans:
        return with_line(text, spelled)
    if tokens and tokens[-1].span == spans[-1]:
        return f"{text[: tokens[-1].end]} {spelled}{text[tokens[-1].end :]}"
    return text[: spans[-1][1]] + spelled + text[spans[-1][1] :]


def _restored(
    text: str, find: SpanFinder, syntax: Syntax, spelled: str, tokens: Sequence[_Token], earlier: Words
) -> str:
    places = {token.word: token.end for token in tokens}
    place = next((places[word] for word in reversed(earlier) if word in places), None)
    if place is not None:
        return f"{text[:place]} {spelled}{text[place:]}"
    first = next((token for token in tokens if token.span == find(text)[-1]), None)
    if first:
        return f"{text[: first.start]}{spelled} {text[first.start :]}"
    return _appended(text, find, syntax, spelled)


def with_line(text: str, line: str) -> str:
    return text + ("\n" if text and not text.endswith("\n") else "") + line + "\n"
