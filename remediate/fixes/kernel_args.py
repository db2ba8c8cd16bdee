"""Further kernel arguments, as the user declares them."""

from dataclasses import dataclass

from remediate.boot.chains import configured_words, next_boot
from remediate.boot.guard import without_guard
from remediate.fixes.base import Case, Change, Fix
from remediate.model import cmdline
from remediate.model.cmdline import BootArguments, Words


@dataclass(frozen=True)
class KernelArguments(Fix):
    words: Words

    def propose(self, case: Case) -> Change | None:
        snapshot = case.snapshot
        entry, configured = next_boot(snapshot), configured_words(snapshot)
        lines = (without_guard(snapshot), entry.words if entry else snapshot.booted, configured)
        keys = [cmdline.key(word) for word in self.words]
        # Only what we added gives way to a new value; someone else's word stays, and is overridden.
        ours = [
            word
            for change in snapshot.journal.in_state("kept")
            if "kernel-args" in change.fix
            for word in change.arguments.add
        ]
        outdated = tuple(
            word
            for word in dict.fromkeys(ours)
            if word in configured
            and word not in self.words
            and cmdline.key(word) in keys
            and cmdline.key(word) not in cmdline.LISTS
        )
        if not outdated and all(self._hold_in(line) for line in lines):
            return None
        return Change(
            fix="kernel-args",
            summary="set the declared kernel arguments",
            arguments=BootArguments(add=self.words, remove=outdated),
        )

    def _hold_in(self, line: Words) -> bool:
        last_of_key = {cmdline.key(word): word for word in self.words}.values()
        present = all(word in cmdline.for_kernel(line) for word in self.words)
        return present and all(cmdline.in_effect(word, line) for word in last_of_key)
