"""Menus and systems as distributions ship them. The simulated ones are modelled on upstream's generators."""

import pytest

from remediate.boot.chains import next_boot
from remediate.sim.loaders.base import MACHINE_ID, ROOT_ARGUMENT
from tests import firmware
from tests.boot.nodes import NEWER_KERNEL, NODES, lasting, rebooted, replace_in, running_kernel
from tests.harness import causes, declare, finding, fix, roll_back, snapshot_of

SETTINGS, MENU, CUSTOM = "/etc/default/grub", "/boot/grub/grub.cfg", "/boot/grub/custom.cfg"
GERMAN = {"/etc/default/locale": 'LANG="de_DE.UTF-8"\n'}


def with_setting(node, line):
    node.disk.write(SETTINGS, node.disk.read(SETTINGS) + line + "\n")
    node.loader.update_grub()


def foretold_and_booted(node):
    foretold = next_boot(snapshot_of(node)).kernel
    node.reboot()
    return foretold, running_kernel(node)


@pytest.mark.parametrize("release", ["rhel-8", "rhel-8-uefi", "rocky-9"])
def test_red_hats_second_entry_is_the_default_only_once_the_boot_counter_has_run_out(make_node, release):
    node = make_node(NODES[release])
    old = node.machine.kernel
    assert foretold_and_booted(node) == (old, old)
    node.loader.add_kernel(NEWER_KERNEL)
    node.loader.set_environment(boot_counter="1", boot_success="0")
    assert foretold_and_booted(node) == (NEWER_KERNEL, NEWER_KERNEL)
    assert foretold_and_booted(node) == (old, old)


def test_a_red_hat_node_with_one_entry_and_a_password_is_repaired(make_node):
    password = {"/boot/grub2/user.cfg": "GRUB2_PASSWORD=grub.pbkdf2.sha512.10000.AB12.CD34\n"}
    node = make_node(NODES["rocky-9"], files=password)
    node.disk.remove(f"/boot/loader/entries/{MACHINE_ID}-0-rescue.conf")
    assert "AB12" not in snapshot_of(node).model_dump_json()
    assert fix(node).outcome == "repaired"


def test_an_entry_ends_at_its_first_empty_line_as_for_blscfg(make_node):
    node = make_node(NODES["rocky-9"])
    replace_in(node, f"/boot/loader/entries/{MACHINE_ID}-{node.machine.kernel}.conf", "options", "\noptions")
    assert next_boot(snapshot_of(node)).args == ()
    assert (fix(node).outcome, node.boots) == ("refused", [])


@pytest.mark.parametrize("key", ["initrd", "linux"])
def test_a_default_entry_that_loads_a_file_with_no_name_is_refused(make_node, key):
    node = make_node(NODES["rocky-9"])
    path = f"/boot/loader/entries/{MACHINE_ID}-{node.machine.kernel}.conf"
    replace_in(node, path, f"\n{key} ", f"\n{key}  \n{key} ")
    assert next_boot(snapshot_of(node)) is None
    report = fix(node)
    assert (report.outcome, node.boots) == ("refused", [])
    assert key == "linux" or f"{path} has an empty `initrd` line" in report.model_dump_json()


def test_an_empty_initrd_line_in_another_entry_is_no_obstacle(make_node):
    node = make_node(NODES["rocky-9"])
    replace_in(node, f"/boot/loader/entries/{MACHINE_ID}-0-rescue.conf", "\ninitrd ", "\ninitrd  \ninitrd ")
    assert fix(node).outcome == "repaired"


def test_an_entry_with_an_empty_linux_line_has_its_place_in_the_menu(make_node):
    node = make_node(NODES["rocky-9"])
    node.disk.write(f"/boot/loader/entries/{MACHINE_ID}-{NEWER_KERNEL}.conf", "title New\nlinux  \n")
    node.loader.set_environment(saved_entry="1")
    assert next_boot(snapshot_of(node)).kernel == node.machine.kernel


def test_the_entries_in_zfss_history_function_are_none(make_node):
    node = make_node(NODES["grub"], boot_storage="zfs", uefi=True)
    old = node.machine.kernel
    node.loader.add_kernel(NEWER_KERNEL)
    with_setting(node, f'GRUB_DEFAULT="gnulinux-advanced>gnulinux-{old}-advanced"')
    assert foretold_and_booted(node) == (old, old)
    assert fix(node).outcome == "repaired"
    assert f"vmlinuz-{old} " in node.boots[-1]


@pytest.mark.parametrize("arguments", ["quiet", "quiet panic=-1"])
@pytest.mark.parametrize("needs_initramfs", [True, False])
def test_a_cloud_images_trial_takes_the_branch_that_booted(make_node, needs_initramfs, arguments):
    node = make_node(NODES["grub"], cloud_image=True, needs_initramfs=needs_initramfs, arguments=arguments)
    booted, boots = node.booted, len(node.boots)
    report = fix(node)
    assert (report.outcome, len(node.boots) - boots) == ("repaired", 1)
    assert node.booted.count("panic=-1") == booted.count("panic=-1")
    assert "next-boot" not in causes(report)
    assert "iommu=pt" in rebooted(node)


@pytest.mark.parametrize("pinned", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("needs_initramfs", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_cloud_image_with_a_newer_kernel_waiting_is_repaired(make_node, needs_initramfs, pinned):
    node = make_node(NODES["grub"], cloud_image=True, needs_initramfs=needs_initramfs)
    node.loader.add_kernel(NEWER_KERNEL)
    if pinned:
        with_setting(node, 'GRUB_DEFAULT="1>2"')
    report = fix(node)
    assert (report.outcome, report.reboots, running_kernel(node)) == ("repaired", 1, node.machine.kernel)


def test_variables_in_the_raw_sectors_of_a_btrfs_count(make_node):
    node = make_node(NODES["grub"], boot_storage="btrfs", uefi=True)
    old = node.machine.kernel
    node.loader.add_kernel(NEWER_KERNEL)
    with_setting(node, "GRUB_DEFAULT=saved")
    node.loader.set_raw_environment(saved_entry="1>2", next_entry="0")
    assert "foreign-one-shot" in causes(fix(node))
    node.loader.set_raw_environment(saved_entry="1>2", next_entry="")
    assert foretold_and_booted(node) == (old, old)
    assert fix(node).outcome == "repaired"
    assert ("iommu=pt" in rebooted(node), running_kernel(node)) == (True, old)


def test_raw_sectors_with_other_data_stay_on_the_node_and_unreadable_ones_are_refused(make_node):
    node = make_node(NODES["rocky-9"], files={"/dev/sda": "private " * 40_000})
    node.loader.set_environment(env_block="512+1")
    assert "private private" not in snapshot_of(node).model_dump_json()
    assert next_boot(snapshot_of(node)).kernel == node.machine.kernel
    node.disk.remove("/dev/sda")
    assert "env_block cannot be read" in finding(fix(node), "boot-settings").evidence


@pytest.mark.slow
@pytest.mark.parametrize(
    ("default", "files"),
    [
        ("1> 2", {}),
        ("0x1>02", {}),
        ("Advanced options for Ubuntu>Ubuntu, with Linux {old}", {}),
        ("Erweiterte Optionen für Ubuntu>Ubuntu, mit Linux {old}", GERMAN),
    ],
)
def test_a_pinned_kernel_stays_pinned(make_node, default, files):
    node = make_node(NODES["grub"], files=files)
    old = node.machine.kernel
    node.loader.add_kernel(NEWER_KERNEL)
    with_setting(node, f'GRUB_DEFAULT="{default.format(old=old)}"')
    assert foretold_and_booted(node) == (old, old)
    assert fix(node).outcome == "repaired"
    assert foretold_and_booted(node) == (old, old)
    with_setting(node, 'GRUB_CMDLINE_LINUX="since=1"')  # so that the rollback has to generate a menu too
    assert roll_back(node).outcome == "rolled-back"
    assert running_kernel(node) == old


def test_a_menu_keeps_its_language_where_the_system_has_another(make_node):
    node = make_node(NODES["grub"], files=GERMAN)
    node.disk.write("/etc/default/locale", "LANG=en_US.UTF-8\n")
    assert fix(node).outcome == "repaired"
    assert "Erweiterte Optionen" in node.disk.read(MENU)


def test_a_title_that_a_new_menu_would_lack_is_refused(make_node):
    node = make_node(NODES["grub"])
    with_setting(node, 'GRUB_DEFAULT="More>0"')
    replace_in(node, MENU, "Advanced options for Ubuntu", "More")
    files = lasting(node)
    assert "'More'" in finding(fix(node), "boot-settings").evidence
    assert (node.boots, lasting(node)) == ([], files)


def test_a_default_just_beyond_the_menus_end_never_comes_to_mean_the_trial(make_node):
    node = make_node(NODES["grub"], panics_with=("bad=1",))
    with_setting(node, "GRUB_DEFAULT=2")
    assert declare(node, kernel_args=["bad=1"]).outcome == "rolled-back"
    assert ["bad=1" in boot for boot in node.boots] == [True, False]


def test_a_default_that_custom_cfg_sets_counts(make_node):
    windows = "menuentry Windows --id windows {\n chainloader +1\n}\nset default=windows\n"
    node = make_node(NODES["grub"])
    node.disk.write(CUSTOM, windows)
    assert "'Windows', is not Linux" in finding(fix(node), "boot-settings").evidence


def test_a_menu_that_sets_its_default_after_custom_cfg_has_no_trial(make_node):
    node = make_node(NODES["grub"])
    node.disk.write(MENU, node.disk.read(MENU) + "set default=0\n")
    assert "no-fallback" in causes(fix(node))


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("if cmostest 85:3; then set default=1; fi", "its default entry depends on the machine"),
        ("smbios --type 1 --get-byte 24 --set default", "its default entry depends on the machine"),
        ("source (tftp)/menu.cfg", "it runs menu.cfg, which we cannot read"),
        ("load_env -f (hd1,1)/other.env", "loads variables from a place that we cannot read"),
        ("while true; do echo; done", "it does not come to an end"),
        ("function again { again; }\nagain", "it does not come to an end"),
        ("if true; then", "custom.cfg has a syntax error"),
        ("if true; then " * 5000, "custom.cfg has a syntax error"),
    ],
)
def test_what_only_grub_can_know_is_refused(make_node, script, reason):
    node = make_node(NODES["grub"])
    node.disk.write(CUSTOM, script + "\n")
    files = lasting(node)
    assert reason in finding(fix(node), "boot-settings").evidence
    assert (node.boots, lasting(node)) == ([], files)


@pytest.mark.parametrize(
    ("script", "awaited"), [("set timeout=-1", "a key"), ("superusers=root", "a password")]
)
def test_a_grub_that_waits_at_the_console_is_left_for_the_user_to_reboot(make_node, script, awaited):
    node = make_node(NODES["grub"])
    node.disk.write(CUSTOM, script + "\n")
    assert f"would wait for {awaited}" in finding(fix(node), "reboot-pending").evidence
    assert node.boots == []


@pytest.mark.parametrize(("release", "leftover"), [("rocky-9", "rhel-8-uefi"), ("rhel-8-uefi", "rocky-9")])
def test_the_folder_that_a_former_system_left_on_the_esp_is_passed_over(make_node, release, leftover):
    former = make_node(NODES[leftover])
    menu = former.disk.read(f"{former.loader.vendor_folder}/grub.cfg")
    node = make_node(NODES[release], files={"/boot/efi/EFI/centos/grub.cfg": menu})
    report = fix(node)
    assert (report.outcome, report.reboots) == ("repaired", 1)
    assert node.disk.glob("/boot/efi/EFI/centos/*") == ["/boot/efi/EFI/centos/grub.cfg"]


def test_the_folder_that_the_firmware_started_wins_over_the_distributions_name(make_node):
    node = make_node(NODES["rhel-8-uefi"], distribution=("linux", "rhel", "8.10"))
    firmware.set_boot_order(node.disk, [firmware.LINUX])
    replace_in(node, "/etc/os-release", "ID=linux", "ID=rocky")
    node.disk.write("/boot/efi/EFI/rocky/grub.cfg", "configfile $prefix/grub.cfg\n")
    assert fix(node).outcome == "repaired"


def test_nothing_is_measured_while_systemd_is_still_starting(make_node):
    node = make_node(NODES["grub"], starting_seconds=90)
    node.seconds_passed += 90
    starting = []
    node.before_action = lambda kind, subject: (
        starting.append(node.is_starting) if subject == "dma-check" else None
    )
    assert fix(node).outcome == "repaired"
    assert set(starting) == {False}


def test_mkinitcpio_gives_no_fallback_from_a_missing_root_and_we_say_so(make_node, capsys):
    node = make_node(NODES["systemd-boot"], files={"/usr/bin/mkinitcpio": ""})
    refused = declare(node, kernel_args=[ROOT_ARGUMENT + "0"])
    assert (refused.outcome, node.stranded) == ("refused", None)
    assert "mkinitcpio" in finding(fix(node), "no-fallback").evidence
    capsys.readouterr()
    assert fix(node, reboot=False).outcome == "reboot-pending"
    assert "ignores panic=" in capsys.readouterr().out
    assert fix(node, allow_no_fallback=True).outcome == "repaired"
