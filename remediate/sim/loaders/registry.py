"""The loaders, by the names that `Machine.loader` takes."""

from remediate.sim.loaders.base import Loader
from remediate.sim.loaders.bls import Bls, BlsKernelopts
from remediate.sim.loaders.grub import DebianGrub
from remediate.sim.loaders.kernelstub import Kernelstub
from remediate.sim.loaders.proxmox import Proxmox, ProxmoxToolGrub, ProxmoxToolSystemdBoot
from remediate.sim.loaders.systemd_boot import SystemdBoot
from remediate.sim.machine import LoaderName

LOADERS: dict[LoaderName, type[Loader]] = {
    "grub": DebianGrub,
    "bls": Bls,
    "bls-kernelopts": BlsKernelopts,
    "systemd-boot": SystemdBoot,
    "kernelstub": Kernelstub,
    "proxmox": Proxmox,
    "proxmox-tool-grub": ProxmoxToolGrub,
    "proxmox-tool-systemd-boot": ProxmoxToolSystemdBoot,
}
