"""When a node may be rebooted. Pure."""

from remediate.boot.chains import chain_of
from remediate.model import Finding, Refused, Settings, Snapshot
from remediate.planning import verify_policy

CONTROLLER = "the controller's own machine"
BY_HAND = "Reboot it yourself, then run the same command again."


def would_lose(snapshot: Snapshot, settings: Settings) -> Finding | None:
    """Name the work that a reboot would destroy, if there is any."""
    if snapshot.running_vms and not settings.reboot_with_vms:
        return Finding.fault(
            "running-vms",
            f"a reboot would stop these VMs: {', '.join(snapshot.running_vms)}",
            "Stop or migrate them, or set p2p_reboot_with_vms=true.",
        )
    instances = sum(gpu.mig_instances or 0 for gpu in snapshot.nvml.gpus)
    if instances and not settings.reboot_with_mig:
        return Finding.fault(
            "mig",
            f"a reboot would delete {instances} MIG instances",
            "Set p2p_reboot_with_mig=true if something creates them at boot.",
        )
    # A job on a GPU that is not under test would die too.
    everywhere = settings.model_copy(update={"gpu_ids": ()})
    return verify_policy.busy(snapshot, settings) or verify_policy.busy(snapshot, everywhere)


def left_to_user(snapshot: Snapshot, settings: Settings, role: str | None) -> Finding | None:
    """Say why we only stage, if so. `role` is what the node is to the run, such as a jump host."""
    if role:
        reason = f"this is {role}, which we never reboot"
    elif snapshot.boot.needs_passphrase:
        reason = f"someone has to unlock {', '.join(snapshot.boot.needs_passphrase)} at boot"
    elif not settings.reboot:
        reason = "p2p_reboot is off"
    elif snapshot.boot_id is None or snapshot.container:
        reason = "we could not tell whether it had rebooted"
    elif _has_foreign_one_shot(snapshot):
        reason = "a reboot would use up someone else's one-shot boot entry"
    else:
        return None
    return Finding.warning("reboot-pending", f"a reboot is needed, and {reason}", BY_HAND)


def _has_foreign_one_shot(snapshot: Snapshot) -> bool:
    try:
        return chain_of(snapshot).foreign_one_shot() is not None
    except Refused:
        return False
