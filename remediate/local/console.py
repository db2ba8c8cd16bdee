"""What the commands say to their user, and ask."""

import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

import rich.console

from remediate.report.advice import Commands
from remediate.report.plain_words import Glossary
from remediate.report.printer import Printer
from remediate.report.situation import Message
from remediate.util.text import printable

WIDEST = 80
LABEL_WIDTH = len("Meanwhile  ")
ERASE_LINE = "\r\033[K"


class Console:
    """Prints labelled messages, with their advice spelled and each term explained once."""

    def __init__(self, stream: TextIO, commands: Commands) -> None:
        self._printer = Printer(rich.console.Console(file=stream, markup=False, emoji=False), WIDEST)
        self.commands, self._glossary = commands, Glossary()
        self._warned: set[str] = set()

    def say(self, messages: Iterable[Message]) -> None:
        self._show_progress("")
        for label, text in messages:
            # Advice may quote a user's own text, such as a board's note.
            said = self._glossary.explained(text) if isinstance(text, str) else self.commands.spell(text)
            self._printer.labelled((label.ljust(LABEL_WIDTH), ""), said)
        self._printer.flush()

    def log(self, message: str) -> None:
        """Show one of the engine's steps until the next."""
        self._show_progress(f"... {printable(message)}")

    def warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self.say([("Warning", f"{warning}.")])

    @property
    def can_ask(self) -> bool:
        return sys.stdin is not None and sys.stdin.isatty()

    def agrees(self, question: str = "Go ahead?") -> bool:
        if not self.can_ask:
            raise ValueError("there is no terminal to ask on, so nothing was changed; add -y to go ahead")
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def accepts(self, risks: Sequence[str], has_agreed: bool) -> bool:
        """Warn of a test's risks, and ask. With nobody to ask, the command itself is the consent."""
        for risk in risks:
            self.warn(risk)
        if not risks or has_agreed or not self.can_ask or self.agrees("Save your work first. Test now?"):
            return True
        self.say([("Stopped", "Nothing was tested or changed.")])
        return False

    def _show_progress(self, text: str) -> None:
        if sys.stderr.isatty():
            print(ERASE_LINE + text[: self._printer.width - 1], end="", file=sys.stderr, flush=True)
