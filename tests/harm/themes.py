"""What the state machine draws from. Harm takes several things at once, so most themes draw from few."""

import random
from typing import NamedTuple

from remediate.sim.catalogue import CONNECTX, RTX_A6000
from tests.harm.deploys import DEPLOYS

FLAKY = 0.8


def never_lucky_thrice(seed):
    """Three passes in a row are believed, so a machine that fakes them would prove nothing."""
    passes = "".join("01"[random.Random(f"{seed} {check}").random() >= FLAKY] for check in range(400))
    return "111" not in passes


BEHIND_A_SWITCH = {"slots": ((RTX_A6000, RTX_A6000, CONNECTX),)}
WITH_A_SPARE_CARD = {"slots": ((RTX_A6000,), (RTX_A6000,), (CONNECTX,))}
FAULTS = {
    "none": {"translation_fault": None},
    "translation": {},
    "translation, and a kernel that panics": {"panics_with": ("iommu=pt",)},
    "redirect": {**BEHIND_A_SWITCH, "redirect_fault": "switch"},
    "peer copies": {"translation_fault": None, "peer_fault": "zeros"},
    "bad card": {"bad_card": 1},
    "flaky": {
        "translation_fault": None,
        "flaky": FLAKY,
        "seed": next(filter(never_lucky_thrice, range(999))),
    },
    "IOMMU off": {**WITH_A_SPARE_CARD, "arguments": "quiet amd_iommu=off"},
}
CHAINS = ["grub", "rocky-9", "systemd-boot"]
EVENTS = [
    "reboot",
    "reboot_twice",
    "start_job",
    "start_vm",
    "end_work",
    "assign_device",
    "break_nvml",
    "hang_nvml",
    "wedge",
    "inhibit",
    "prefer_windows",
    "edit_arguments",
    "upgrade_kernel",
    "upgrade_driver",
    "pass_time",
]
SETTINGS = [
    {"reboot": False},
    {"virtualization": False},
    {"virtualization": True},
    {"workarounds": False},
    {"iommu": "passthrough"},
    {"iommu": "keep"},
    {"acs": "switches"},
    {"acs": "direct"},
    {"acs": "keep"},
    {"kernel_args": ["ours=1"]},
    {"nccl_profile": "debug"},
    {"rollback_to": "original"},
    {"retry": True},
]
ALL_FAULTS = list(FAULTS)


class Theme(NamedTuple):
    faults: list = ALL_FAULTS
    events: list = EVENTS
    deploys: list = DEPLOYS
    settings: list = SETTINGS
    first_deploy: tuple | None = None


REPAIRS = ["fix_p2p", "fix_p2p", "onboard", "verify_p2p"]
THEMES = {
    "anything": Theme(),
    "anything, on a repaired node": Theme(first_deploy=("fix_p2p", {"virtualization": False})),
    "anything, on a staged node": Theme(first_deploy=("fix_p2p", {"virtualization": False, "reboot": False})),
    "work in the way": Theme(
        faults=["translation", "redirect"],
        events=["start_job", "start_job", "start_vm", "break_nvml", "hang_nvml", "inhibit", "prefer_windows"],
        deploys=["fix_p2p", "fix_p2p", "rollback"],
        settings=[{"retry": True}, {"rollback_to": "original"}],
        first_deploy=("fix_p2p", {"reboot": False}),
    ),
    "the user's own reboots": Theme(
        events=["reboot", "reboot_twice", "upgrade_kernel", "edit_arguments"],
        deploys=[*REPAIRS, "rollback"],
        settings=[{"reboot": False}, {"virtualization": False, "reboot": False}],
        first_deploy=("fix_p2p", {"reboot": False}),
    ),
    "thin evidence": Theme(
        faults=["flaky"],
        events=["reboot", "wedge", "pass_time"],
        deploys=REPAIRS,
        settings=[{"virtualization": False}, {"retry": True}],
    ),
    "changing minds": Theme(faults=["redirect"], first_deploy=("acs", {"acs": "switches", "reboot": False})),
    "VMs": Theme(
        faults=["IOMMU off", "redirect"],
        events=["assign_device", "reboot"],
        deploys=["rollback", "rollback", "fix_p2p", "acs"],
        first_deploy=("kernel_args", {"iommu": "passthrough"}),
    ),
}
