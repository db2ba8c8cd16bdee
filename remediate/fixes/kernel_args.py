"""Further kernel arguments, as the user declares them."""

from dataclasses import dataclass

from remediate.boot.chains import configured_args, next_boot
from remediate.boot.guard import without_guard
from remediate.fixes.base import Change, Fix, FixContext
from remediate.model import Args, BootArguments, cmdline


@dataclass(frozen=True)
class KernelArguments(Fix):
    words: Args  # the name is part of the fingerprint that journals store

    def propose(self, context: FixContext) -> Change | None:
        snapshot = context.snapshot
        entry, configured = next_boot(snapshot), configured_args(snapshot)
        lines = (without_guard(snapshot), entry.args if entry else snapshot.booted, configured)
        keys = [cmdline.key(arg) for arg in self.words]
        # Only what we added gives way to a new value; someone else's word stays, and is overridden.
        earlier = [change for change in snapshot.journal.in_state("kept") if "kernel-args" in change.fix]
        ours = [arg for change in earlier for arg in change.arguments.add]
        outdated = tuple(
            arg
            for arg in dict.fromkeys(ours)
            if arg in configured
            and arg not in self.words
            and cmdline.key(arg) in keys
            and cmdline.key(arg) not in cmdline.LISTS
        )
        if not outdated and all(self._hold_in(line) for line in lines):
            return None
        return Change(
            fix="kernel-args",
            summary="set the declared kernel arguments",
            arguments=BootArguments(add=self.words, remove=outdated),
        )

    def _hold_in(self, line: Args) -> bool:
        last_of_key = {cmdline.key(arg): arg for arg in self.words}.values()
        present = all(arg in cmdline.for_kernel(line) for arg in self.words)
        return present and all(cmdline.in_effect(arg, line) for arg in last_of_key)
