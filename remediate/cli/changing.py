"""What `fix` and `undo` share: a run as root that asks first, and may end in a reboot."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence

from remediate.cli.data import machine_of
from remediate.engine.steps.base import Step
from remediate.local import shell
from remediate.local.console import Console
from remediate.local.run import LocalRun
from remediate.model import Settings
from remediate.report import files, messages
from remediate.report.situation import Message, Situation


class ChangingCommand:
    """A command's machine, console and run. `ask` is called before each change."""

    def __init__(
        self,
        arguments: Namespace,
        settings: Settings,
        ask: Callable[[Step], bool],
        why_root: str,
        operands: Sequence[str] = (),
    ) -> None:
        self.arguments, self.machine = arguments, machine_of(arguments)
        self.commands = self.machine.commands([arguments.command, *operands], arguments.data)
        self._stream = sys.stderr if arguments.json else sys.stdout
        self.console = Console(self._stream, self.commands)
        self.run = LocalRun(
            self.machine,
            self.machine.as_root(why_root),
            shell.with_users_torch(settings, self.machine.python_for(settings)),
            self.console.log,
            self.console.warn,
            deploy=f"remediate {arguments.command}",
            dry=arguments.dry,
            ask=lambda session, step: ask(step),
        )

    def agrees_to(self, proposal: Iterable[Message]) -> bool:
        """Show a proposal, and ask. An empty one needs no consent."""
        said = list(proposal)
        self.console.say(said)
        return not said or self.arguments.yes or self.console.agrees()

    def conclude(self, tell: Callable[[Situation], Iterable[Message]]) -> int:
        """Say how it ended, and only then reboot if that was asked for, since it ends this process."""
        report, now = self.run.report(), self.run.situation()
        self.console.say([*tell(now), *messages.caveats(now.node)])
        if self.arguments.json:
            print(files.as_json(report), end="", flush=True)
        if now.will_reboot:
            refusal = self.run.reboot()
            self.console.say(messages.obstacle(now, refusal) if refusal else ())
            print("" if refusal else self.machine.next_login(), end="", file=self._stream)
        return report.exit_status
