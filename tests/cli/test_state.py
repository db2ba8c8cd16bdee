"""What `fix`, `verify` and `status` say of the machine as it is, and of what would make it faster."""

import dataclasses
import re

import pytest

from remediate.engine.steps import verify as steps
from remediate.local.run import LocalRun
from remediate.model import Settings
from remediate.report import way_round
from remediate.sim.catalogue import CONNECTX, DESKTOP, RTX_3090, RTX_A6000
from remediate.sim.lab import SimulatedMachine
from remediate.sim.machine import Job
from tests.fabrics import but
from tests.harm.machines import FAULTS
from tests.harness import fix
from tests.lab import BROKEN, HEALTHY

pytestmark = pytest.mark.usefixtures("plain_shell")
COPY = ("--data", "p2p_checks=driver_copy")
QUICK = ("--data", "p2p_verify_command=dma-check")
BRIDGED = but(RTX_A6000, nvlink=0)
SCREEN = HEALTHY.but(slots=((but(RTX_A6000, display=True),), (RTX_A6000,)))


@pytest.mark.parametrize("command", ["fix", "verify", "status"])
@pytest.mark.parametrize(
    ("machine", "way", "speed"),
    [
        (DESKTOP, "through main memory", 11.0),
        (HEALTHY, "directly over PCIe", 25.0),
        (HEALTHY.but(slots=((BRIDGED,),) * 2), "over NVLink", 50.0),
    ],
    ids=["memory", "pcie", "nvlink"],
)
def test_each_command_leads_with_the_way_that_copies_take(remediate, make_node, command, machine, way, speed):
    first = remediate(command, *COPY, on=make_node(machine)).said.partition(". ")[0]
    assert way in first
    assert (f"at {speed} GB/s" in first) == (command != "status")


def test_pairs_that_differ_are_counted(remediate, make_node):
    node = make_node(DESKTOP, slots=((but(RTX_3090, nvlink=0),),) * 2 + ((RTX_3090,),))
    assert remediate("verify", *COPY, "--json", on=node).json["ways"] == {
        "nvlink": {"pairs": 2, "gb_per_s": 50.0, "best_gb_per_s": 50.0},
        "memory": {"pairs": 4, "gb_per_s": 11.0, "best_gb_per_s": 11.0},
    }


def test_cards_without_p2p_are_told_why_and_what_would_change_it_best_first(remediate, make_node):
    node = make_node(DESKTOP, slots=((RTX_3090,), (but(RTX_3090, slot_width=4),)), open_modules=False)
    said = remediate("fix", *COPY, on=node).said
    assert "NVIDIA's driver offers these cards no peer-to-peer" in said
    assert re.search(r"1\. .*x4 slot.* 2\. BAR1 is 256 MiB.* 3\. .*NVLink.* 4\. A community patch", said)
    assert "need the open modules in place of the proprietary ones, and Resizable BAR, and iommu=pt" in said


def test_the_step_towards_a_community_driver_is_advised_once(remediate, make_node, follow, paste):
    node = make_node("rtx-5090")
    (command,) = remediate("fix", *COPY, on=node).advised("Faster")
    login = follow(paste(command, node), node)
    assert ("iommu=pt" in node.booted, login.advised("Faster")) == (True, [])
    assert "This machine has what it needs" in login.said


def test_verify_shows_each_card_and_each_pairs_two_speeds(remediate, make_node):
    node = make_node(HEALTHY, slots=((RTX_A6000,), (but(RTX_A6000, slot_width=8, bar1_mib=256),)))
    said = remediate("verify", *COPY, on=node).said
    assert (
        "0 RTX A6000 0000:11:00.0 x16 PCIe 4 x16 32 GiB 1 RTX A6000 0000:21:00.0 x8 PCIe 4 x8 256 MiB" in said
    )
    assert "GPU 0 - 12.5/5.5 GPU 1 12.5/5.5 -" in said


def test_slow_pairs_have_their_numbers_and_the_slowest_is_named(remediate, make_node):
    cards = RTX_A6000, but(RTX_A6000, width=2), but(RTX_A6000, width=1)
    said = remediate("verify", *COPY, on=make_node(HEALTHY, slots=tuple((card,) for card in cards))).said
    assert "GPU 0 - 3.1/1.4! 1.6/0.7!" in said
    assert re.search(r"the slowest, \S+2: 1\.56? GB/s|the slowest, \S+2: 1\.6 GB/s", said)
    assert all(
        f"({address}) has" in said or f"({address}) " in said.partition("degraded-link")[2]
        for address in ("0000:21:00.0", "0000:31:00.0")
    )


def test_a_card_in_an_x1_slot_is_the_first_step(remediate, make_node):
    node = make_node(
        HEALTHY, slots=((but(RTX_A6000, slot_width=4),), (RTX_A6000,), (but(RTX_A6000, slot_width=1),))
    )
    said = remediate("fix", *COPY, on=node).said
    assert ("at 1.6 to 6.2 GB/s" in said, "1. GPU 2 (0000:31:00.0) is in an x1 slot" in said) == (True, True)


def test_the_verdict_on_eight_failing_gpus_comes_last(remediate, make_node):
    lines = remediate("verify", *COPY, on=make_node(BROKEN, slots=((RTX_A6000,),) * 8)).out.splitlines()
    assert len(lines) > 24
    assert ("Verification: fail" in lines[-12:], "  next step " in "".join(lines[-4:])) == (True, True)


@pytest.mark.slow
def test_status_leads_with_now_after_a_workaround_was_dropped(remediate, make_node):
    node = make_node(HEALTHY, peer_fault="zeros")
    fix(node, verify_command=None, checks="driver_copy")
    slow = remediate("status", on=node)
    assert re.match(
        r"Now .* through main memory, at 11.0 GB/s. .* Workaround .* Next For full speed", slow.said
    )
    node.alter(bios="P4.10", peer_fault=None)
    node.reboot()
    fix(node, verify_command=None, checks="driver_copy")
    labels = re.findall(r"(?m)^\w+", (fast := remediate("status", on=node)).out)
    assert (labels[:3], "Workaround" in labels) == (["Now", "Changed", "Dropped"], False)
    assert "directly over PCIe, at 25.0 GB/s" in fast.said


def test_status_gives_the_way_back_to_full_speed(remediate, make_node, follow, paste):
    node = make_node("workstation-bad-driver")
    fix(node)
    (command,) = remediate("status", *QUICK, on=node).advised()
    follow(paste(command, node), node)
    assert (node.faults.driver[:3], remediate("status", *QUICK, on=node).advised()) == ("550", [])


def test_status_names_an_open_fault(remediate, make_node):
    ran = remediate(
        "status", on=make_node(HEALTHY, slots=((RTX_A6000,), (but(RTX_A6000, trouble="fell-off"),)))
    )
    assert re.search(r"Fault .*0000:21:00.* Next ", ran.said)


@pytest.mark.parametrize("fault", ["bad card", "redirect", "peer copies"])
@pytest.mark.parametrize("typed", ["y\nn\n", "y\ny\n"], ids=["without ACS", "with ACS"])
@pytest.mark.slow
def test_no_repair_takes_more_reboots_than_were_agreed_to(remediate, make_node, answer, follow, fault, typed):
    node = make_node(BROKEN, **FAULTS[fault])
    answer(typed)
    ran = remediate("fix", *QUICK, on=node)
    follow(ran, node)
    promised = re.findall(r"at worst (\d+)", ran.said)
    assert 1 < len(node.boots) <= int(promised[typed.endswith("y\n") and -1])


@pytest.mark.parametrize("command", ["fix", "verify"])
@pytest.mark.parametrize(("typed", "option", "checks"), [("n\n", [], 0), ("y\n", [], 1), ("n\n", ["-y"], 1)])
def test_it_asks_before_a_screen_may_freeze(remediate, make_node, answer, command, typed, option, checks):
    node = make_node(SCREEN)
    answer(typed)
    ran = remediate(command, *COPY, *option, on=node)
    assert (node.checks, ran.status, (ran.out + ran.err).count("which may freeze")) == (checks, 1 - checks, 1)


@pytest.mark.parametrize("command", ["fix", "verify"])
def test_a_machine_with_no_gpu_is_told_so(remediate, make_node, command):
    ran = remediate(command, on=make_node(HEALTHY, slots=((CONNECTX,),), driver=None, has_torch=False))
    assert (ran.status, "has no NVIDIA GPU" in ran.said, "torch" in ran.said.rpartition("has no")[2]) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize("command", ["fix", "verify"])
@pytest.mark.parametrize(
    ("image", "stop", "option"),
    [
        ("vllm/vllm-openai:v1", "sudo docker stop chat", " --image vllm/vllm-openai:v1"),
        (None, "sudo systemctl stop chat.service", ""),
    ],
)
def test_a_job_is_named_with_its_container_or_unit(remediate, make_node, command, image, stop, option):
    server = Job(pid=4242, name="chat", image=image)
    ran = remediate(command, on=make_node(HEALTHY, servers=(server,), jobs=(server,)))
    assert re.findall(r"`([^`]+)`", ran.said) == [stop, f"remediate {command}{option}"]


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        (
            {"files": {"/usr/bin/vllm": ""}},
            "",
            "Start vLLM with `export NCCL_P2P_DISABLE=1` (just tested), and give it `--disable",
        ),
        (
            {"images": ["sglang:1"]},
            "--image sglang:1",
            "Start SGLang with `-e NCCL_P2P_DISABLE=1` for the container",
        ),
        (
            {"files": {"/usr/bin/llama-server": ""}},
            "",
            "llama.cpp works with `unset GGML_CUDA_P2P` and `-sm layer`",
        ),
        ({"files": {"/usr/bin/llama-server": ""}, "bad_card": 1}, "", "Keep each job on one GPU"),
    ],
    ids=["vllm", "sglang", "llama.cpp", "llama.cpp and a bad card"],
)
def test_the_way_round_fits_the_program(remediate, make_node, answer, changes, options, words):
    answer("n\n")
    ran = remediate(
        "fix", "--data", "p2p_checks=copy,all_reduce", *options.split(), on=make_node(BROKEN, **changes)
    )
    assert (f"Meanwhile {words}" in ran.said, ran.said.count("Meanwhile")) == (True, 1)


@pytest.mark.parametrize("image", ["torch.sif", "./sandbox", "/opt/torch.sif"])
def test_an_image_file_gets_no_options_of_dockers(make_node, simulating, image):
    """To Apptainer, `-e` means to leave the variables out."""
    machine = SimulatedMachine(simulating(make_node(BROKEN)))
    local = LocalRun(machine, machine.as_user(), Settings(checks=("copy", "all_reduce")))
    local.take([steps.Verify(drains=False), steps.TestStopgap()])
    now = local.situation()
    node = now.node.model_copy(update={"verification": now.node.verification.but(image=image)})
    ((_, said),) = way_round.meanwhile(dataclasses.replace(now, node=node))
    assert "with `export NCCL_P2P_DISABLE=1` (just tested)" in said
