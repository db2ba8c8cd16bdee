"""The words that free text may keep.

words.txt has those that our rules look for, and common words of boot files and kernel logs.
"""

import functools
from pathlib import Path

WORD_LIST = Path(__file__).with_name("words.txt")
# Names of machines, users and VMs that single nobody out, and that boot files need for other things.
IMPERSONAL = frozenset(
    """
    amd intel ro rw on off pt redhat
    alma almalinux arch boot centos cuda debian default efi fedora generic gpu grub home iommu kernel linux
    local localhost nccl nobody none nvidia pci pop proxmox pve quiet rhel rocky root system ubuntu vfio
    """.split()  # noqa: SIM905
)


@functools.cache
def known_words() -> frozenset[str]:
    """Return the words that may stay, in lower case."""
    return IMPERSONAL.union(WORD_LIST.read_text("ascii").split())
