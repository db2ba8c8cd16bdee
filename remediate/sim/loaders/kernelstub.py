"""Pop!_OS: kernelstub copies the two newest kernels to the ESP, for systemd-boot to start."""

import json

from remediate.agent.process import Completed
from remediate.sim.loaders import systemd_boot
from remediate.sim.loaders.base import ROOT_ARGUMENT, Boot, Loader, Tool
from remediate.sim.loaders.systemd_boot import ESP, Firmware

CONFIGURATION = "/etc/kernelstub/configuration"
FOLDER = "/EFI/Pop_OS-" + ROOT_ARGUMENT.rpartition("=")[2]


class Kernelstub(Loader):
    def install(self) -> None:
        common = {"esp_path": ESP, "setup_loader": True, "manage_mode": True, "config_rev": 3}
        configuration = {
            "default": {"kernel_options": ["quiet", "splash"], **common},
            "user": {"kernel_options": self.machine.arguments.split(), **common},
        }
        self.disk.write(CONFIGURATION, json.dumps(configuration, indent=2))
        self.disk.write(f"{ESP}/loader/loader.conf", "default Pop_OS-current\n")
        self.disk.write(f"{ESP}/EFI/Recovery-79EB/vmlinuz.efi", "5.11.0-7620-generic")
        self.disk.write(
            f"{ESP}/loader/entries/Recovery-79EB.conf",
            "title Pop!_OS recovery\nlinux /EFI/Recovery-79EB/vmlinuz.efi\noptions boot=casper noprompt\n",
        )

    def add_kernel(self, release: str) -> None:
        self.disk.write(f"/boot/vmlinuz-{release}", release)
        self.kernelstub([], "")

    def kernelstub(self, arguments: list[str], stdin: str) -> Completed:
        configuration = json.loads(self.disk.read(CONFIGURATION) or "")
        if isinstance(configuration["user"]["kernel_options"], str):
            configuration["user"]["kernel_options"] = configuration["user"]["kernel_options"].split()
        options = configuration["user"]["kernel_options"]
        if arguments[:1] == ["--add-options"]:
            options += [word for word in arguments[1].split() if word not in options]
        places = ("current", ""), ("oldkern", "-previous")
        for (entry, ending), release in zip(places, self.releases(), strict=False):
            self.disk.write(f"{ESP}{FOLDER}/vmlinuz{ending}.efi", release)
            self.disk.write(
                f"{ESP}/loader/entries/Pop_OS-{entry}.conf",
                f"title Pop!_OS\nlinux {FOLDER}/vmlinuz{ending}.efi\ninitrd {FOLDER}/initrd.img{ending}\n"
                f"options {ROOT_ARGUMENT} ro {' '.join(options)}\n",
            )
        self.disk.write(CONFIGURATION, json.dumps(configuration, indent=2))
        return Completed(0)

    def boot(self) -> Boot:
        return systemd_boot.start(self.disk, ESP, suffix_optional=True)

    def tools(self) -> dict[str, Tool]:
        return {"kernelstub": self.kernelstub, "bootctl": Firmware(self.disk).bootctl}

    def mounts(self) -> dict[str, str]:
        return {"/": "ext4", ESP: "vfat"}
