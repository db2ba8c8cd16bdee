"""Stage kernel arguments for one boot, and make them permanent once that boot has verified."""

import hashlib
from collections.abc import Sequence

from remediate.boot import guard
from remediate.boot.base import BootChain, Trial
from remediate.boot.chains import chain_of, editable_chain
from remediate.engine.agent_client import CommandResult
from remediate.engine.session import NodeSession
from remediate.fixes.base import Change
from remediate.model import cmdline
from remediate.model.cmdline import BootArguments
from remediate.model.findings import Refused
from remediate.planning.plan import merged_arguments, usable_chain

RENDER_SECONDS = 600
A_DAY = 24 * 3600
KERNEL_LIMIT = 2047


def source_digest(chain: BootChain) -> str:
    """Changes when a staged trial no longer shows what an ordinary boot would bring."""
    derived_from = (chain.snapshot.boot.kernels, chain.configured(), chain.next_boot().kernel)
    return hashlib.sha256(repr(derived_from).encode()).hexdigest()[:12]


def stage(session: NodeSession, run: str, trial_id: str, arguments: BootArguments) -> None:
    snapshot, settings = session.snapshot, session.settings
    chain = usable_chain(snapshot, settings)
    session.log(f"staging a trial boot: {arguments.describe()}")
    trial = Trial(
        id=trial_id,
        arguments=arguments,
        guard_args=guard.guard_args(trial_id),
        valid_seconds=A_DAY if session.reboot_left_to_user() else int(settings.reboot_timeout / 2),
    )
    plan = chain.trial(trial, _render(session, chain, arguments))
    if (
        len(cmdline.join(plan.args + trial.guard_args)) > KERNEL_LIMIT - 80
    ):  # the loader adds the image's name
        raise Refused(
            "boot-settings", "the kernel would cut a command line this long short", "Remove some arguments."
        )
    session.apply(
        run,
        "trial",
        f"trial boot: {arguments.describe()}",
        (*guard.guard_files(snapshot, trial_id, settings.guard_timeout, plan.disarm), *plan.steps),
        trial=trial_id,
        waits_in_boot=snapshot.boot_id,
        basis=source_digest(chain),
    )


def _render(session: NodeSession, chain: BootChain, arguments: BootArguments) -> str:
    rendering = chain.rendering(arguments)
    if rendering is None:
        return ""
    done = session.client.fetch(
        CommandResult, "render", {**rendering.model_dump(), "timeout": RENDER_SECONDS}, RENDER_SECONDS + 60
    )
    if done.status != 0:
        raise Refused(
            "boot-settings",
            f"{rendering.argv[0]} fails: {done.stderr.strip()[-400:] or 'it timed out'}",
            f"Make `sudo {rendering.argv[0]}` succeed, then run this again.",
        )
    return done.stdout


def make_permanent(session: NodeSession, run: str, fix: str, changes: Sequence[Change], booted: bool) -> None:
    """`booted` is false where there is no trial, and the next boot is the first with the arguments."""
    chain, arguments = editable_chain(session.snapshot), merged_arguments(changes)
    session.log(f"{'keeping' if booted else 'setting, with no fallback'}: {arguments.describe()}")
    session.apply(
        run,
        fix,
        f"kernel arguments: {arguments.describe()}",
        chain.keep(arguments),
        arguments=arguments.model_dump(),
        arguments_before=chain.configured(),
        readbacks=[
            readback.model_dump() for change in changes if change.arguments for readback in change.readbacks
        ],
        needs_boot=True,
        waits_in_boot=None if booted else session.snapshot.boot_id,
    )


def difference_from_trial(session: NodeSession) -> str | None:
    """What is tried is what is kept."""
    tried, kept = (
        guard.without_guard(session.snapshot),
        guard.ordinary(chain_of(session.snapshot).next_boot().args),
    )
    if tried == kept:
        return None
    return f"the default entry ({cmdline.join(kept)}) differs from what was tried ({cmdline.join(tried)})"
