"""Names that distributions really use."""

import pytest

from remediate.agent.packages import choice, holds, naming
from remediate.agent.packages.manager import Unresolvable
from remediate.agent.packages.naming import Package


def packages(version, names):
    return [Package(name, version) for name in names.split()]


def with_dependencies(version, listing):
    rows = (line.strip().partition(":") for line in listing.strip().splitlines())
    return {Package(name, version): needs.strip().replace("(=)", f"(= {version})") for name, _, needs in rows}


UBUNTU_KERNEL = with_dependencies(
    "6.8.0-45.45",
    """
    linux-aws: linux-image-aws (=), linux-headers-aws (=)
    linux-headers-aws: linux-headers-6.8.0-45-aws
    linux-image-aws: linux-image-6.8.0-45-aws, linux-firmware
    linux-modules-extra-aws: linux-modules-extra-6.8.0-45-aws
    linux-firmware
    linux-image-6.8.0-45-aws
    linux-image-unsigned-6.8.0-45-aws
    linux-libc-dev
    linux-modules-extra-6.8.0-45-aws: linux-image-6.8.0-45-aws | linux-image-unsigned-6.8.0-45-aws
    ubuntu-server: linux-aws, linux-firmware (=)
    """,
)
PROXMOX_KERNEL = with_dependencies(
    "6.8.12-4",
    """
    proxmox-default-kernel: proxmox-kernel-6.8
    proxmox-kernel-6.8: pve-firmware, proxmox-kernel-6.8.12-4-pve-signed | proxmox-kernel-6.8.12-4-pve
    proxmox-kernel-6.8.12-4-pve-signed
    proxmox-ve: proxmox-default-kernel
    """,
)
RHEL_KERNEL = with_dependencies("0:5.14.0-427.13.1.el9_4", "kernel \n kernel-core \n kernel-tools")
RHEL_KERNEL[Package("kernel", "0:5.14.0-70.13.1.el9_0")] = ""


@pytest.mark.parametrize(
    ("driver", "kernel", "held"),
    [
        ("linux-modules-nvidia-535-aws nvidia-headless-no-dkms-535", UBUNTU_KERNEL, 4),
        ("linux-modules-nvidia-535-aws nvidia-dkms-535", UBUNTU_KERNEL, 0),
        ("kmod-nvidia-535.183.01-5.14.0-427 nvidia-driver", RHEL_KERNEL, 2),
        ("kmod-nvidia-5.14.0-427.el9.x86_64 akmod-nvidia", RHEL_KERNEL, 0),
        ("nvidia-kernel-dkms", PROXMOX_KERNEL, 1),
    ],
)
def test_the_kernel_is_held_as_far_as_the_module_needs(driver, kernel, held):
    covered = holds.to_hold(packages("535.183.01-1", driver), holds.kernel_updaters(kernel))
    assert [package for package in covered if package in kernel] == list(kernel)[:held]


@pytest.mark.parametrize(
    ("name", "version", "series"),
    [
        ("linux-generic", "5.15.0.91.88", "5.15"),
        ("linux-generic-hwe-22.04", "6.8.0-45.45~22.04.1", "6.8"),
        ("linux-image-amd64", "6.12.43-1~bpo12+1", "6.12"),
        ("kernel-core", "0:6.10.12-200.fc40", "0:6.10"),
        ("kernel-core", "0:5.14.0-427.13.1.el9_4", "0:5.14.0-427"),
        ("kernel-core", "0:5.14.0-511.el9", "0:5.14"),
        ("kernel-uek", "0:5.15.0-205.149.5.1.el9uek", "0:5.15"),
    ],
)
def test_a_module_that_is_built_on_the_node_keeps_the_kernel_to_its_series(name, version, series):
    updaters = [Package(name, version)]
    assert holds.kernel_series(packages("535.183.01-1", "nvidia-dkms-535"), updaters) == {updaters[0]: series}
    assert holds.kernel_series(packages("535.183.01-1", "libnvidia-compute-535"), updaters) == {}


def test_rpm_fusions_cuda_libraries_are_the_drivers_and_debians_toolkit_is_not():
    assert naming.in_family("xorg-x11-drv-nvidia-cuda-libs")
    assert not naming.in_family("nvidia-cuda-toolkit")


@pytest.mark.parametrize(
    ("name", "ordinary"),
    [
        ("nvidia-tesla-535-kernel-dkms", "nvidia-kernel-dkms"),
        ("libnvidia-tesla-535-cuda1", "libcuda1"),
        ("libnvidia-tesla-535-ml1", "libnvidia-ml1"),
        ("libglx-nvidia-tesla-535-0", "libglx-nvidia0"),
        ("firmware-nvidia-tesla-535-gsp", "firmware-nvidia-gsp"),
        ("xorg-x11-drv-nvidia-580xx-cuda-libs", "xorg-x11-drv-nvidia-cuda-libs"),
    ],
)
def test_a_second_series_has_the_same_roles(name, ordinary):
    assert naming.role(name) == naming.role(ordinary)


def test_only_releases_of_the_installed_flavour_are_on_offer():
    offers = packages("580.95.05-1", "nvidia-dkms-580 nvidia-dkms-580-open")
    offers += packages("580.82.07-1", "nvidia-dkms-580-server")
    server, open_module = (
        naming.flavours(packages("535.1-1", f"nvidia-dkms-535-{kind}")) for kind in ("server", "open")
    )
    assert (choice.releases(offers, server), choice.releases(offers, open_module)) == (
        ["580.82.07"],
        ["580.95.05"],
    )


@pytest.mark.parametrize("name", ["nvidia-imex-570", "libnvsdm-570", "nvlink5-570"])
def test_a_part_of_the_fabric_is_never_dropped(name):
    installed = packages("570.86.15-1", f"nvidia-dkms-570 {name}")
    with pytest.raises(Unresolvable, match=name):
        choice.choose(installed, packages("550.90.07-1", "nvidia-dkms-550"), "550.90.07", [])
