"""The check at the moment of a reboot. What the controller saw is seconds old by then."""

from __future__ import annotations

from .disruption import loss_by_reboot
from .errors import RebootRefused
from .journal import Journal
from .probe import activity, boot, nvidia
from .protocol import RebootRequest

AGAIN = "Run the same command again."


def check(journal: Journal, request: RebootRequest) -> None:
    system = journal.system
    if request["drained"] and not journal.body.get("drain"):
        raise RebootRefused("our drain of the node has been lifted", "drain", AGAIN)
    if boot.digest(boot.read_choice(system)) != request["boot_digest"]:
        raise RebootRefused("what the node boots next has changed since we looked", "next-boot", AGAIN)
    nvml = nvidia.read_nvml(system, request["nvml_seconds"])
    # The processes come last, since NVML may take seconds.
    loss = loss_by_reboot({"nvml": nvml, "unknown": {}, **activity.read(system)}, request["consent"])
    if loss:
        raise RebootRefused(loss.evidence, loss.cause, loss.next_step)
