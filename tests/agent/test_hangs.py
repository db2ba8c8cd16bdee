"""Servers that never answer and processes that are stuck in the kernel, on a scratch tree."""

import json
import os
import re
import threading
from pathlib import Path

import pytest

from remediate.agent import extension_caches, forked
from remediate.agent.disruption import loss_by_reboot
from remediate.agent.live.jobs import Finder
from remediate.agent.probe import activity, blockers, nccl, nvidia, workloads
from remediate.agent.process import Account, Completed
from remediate.agent.system import System
from remediate.agent.verifier import installations

ADA = Account("ada", os.geteuid(), os.getegid(), "/home/ada")
BOB = Account("bob", 61002, 61002, "/home/bob")
NO_CONSENT = {"vms": False, "mig": False, "desktop_of": None}


class Node(System):
    """Paths that match `hung` block a fork for good, and fail the test if the agent itself touches them."""

    def __init__(self, root):
        super().__init__(str(root))
        self.hung, self.agent, self.pids_on_gpu = "$^", os.getpid(), []

    def locate(self, path):
        if re.match(self.hung, path):
            if os.getpid() == self.agent:
                pytest.fail(f"the agent would hang on {path}")
            threading.Event().wait()
        return super().locate(path)

    def accounts(self):
        return [ADA]

    def account(self, who):
        return ADA if who in (ADA.name, ADA.uid) else None

    def environment(self):
        return {}

    def which(self, name, path=None):
        return None

    def run(self, argv, *arguments, **options):
        return Completed(None)

    def nvml(self, timeout, library):
        gpus = [{"address": f"gpu{pid}", "pids": [pid]} for pid in self.pids_on_gpu]
        return {"state": "ok", "gpus": gpus}

    def put(self, path, text="", link=None):
        os.makedirs(os.path.dirname(self.root + path), exist_ok=True)
        if link:
            os.symlink(link, self.root + path)
        else:
            Path(self.root + path).write_text(text)

    def start(self, pid, name, command="", on_gpu=False, **files):
        """Its main thread sleeps as usual: any other thread may be the one that holds the lock."""
        stat = f"{pid} ({name}) S 1" + " 0" * 20
        for file, text in {"comm": name, "cmdline": command, "stat": stat, **files}.items():
            self.put(f"/proc/{pid}/{file}", text)
        if on_gpu:
            self.put(f"/proc/{pid}/fd/3", link="/dev/nvidia-uvm")
            self.pids_on_gpu.append(pid)

    def install_torch(self, prefix):
        self.put(f"{prefix}/bin/python")
        self.put(f"{prefix}/lib/python3.10/site-packages/torch/version.py", "__version__ = '2.4.0'\n")

    def pythons(self):
        return [each.python for each in installations.search(self, ADA, other_homes=True)]

    def loss(self):
        """What the last look before a reboot finds."""
        state = {"nvml": nvidia.read_nvml(self, 1), "unknown": {}, **activity.read(self)}
        return loss_by_reboot(state, NO_CONSENT)


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(installations, "HOME_SECONDS", 2.0)
    return Node(tmp_path)


@pytest.mark.parametrize(
    ("hung", "programs"),
    [
        ("$^", ["llama.cpp", "sglang", "vllm"]),
        ("/home/ada/.local", ["llama.cpp", "vllm"]),
        ("/home", ["vllm"]),
    ],
)
def test_workloads_are_found_wherever_a_home_answers(node, hung, programs):
    node.put("/home/ada/llama.cpp/build/bin/llama-server")
    for store, image in (workloads.PODMAN, "vllm"), ("/home/ada/.local/share/containers/storage", "sglang"):
        node.put(f"{store}/overlay-images/images.json", json.dumps([{"names": [image]}]))
    node.hung = hung
    assert workloads.read(node)["workloads"]["programs"] == programs


def test_a_local_disk_that_is_mounted_below_a_server_is_not_safe(node):
    node.put("/proc/mounts", "/dev/a / ext4 rw\nserver:/ /home nfs rw\n/dev/b /home/ada ext4 rw\n")
    node.hung = "/home"
    assert nccl.read(node)["nccl"]["user_files"] == {}


@pytest.mark.parametrize(
    ("hung", "found"),
    [
        ("/home", ["/opt/conda"]),
        ("/home/ada/data", ["/home/ada/.venv", "/opt/conda"]),
        ("/srv", ["/home/ada/.venv", "/opt/conda"]),
    ],
)
def test_torch_is_found_beside_a_hung_mount(node, hung, found):
    for prefix in "/home/ada/.venv", "/opt/conda":
        node.install_torch(prefix)
    node.put("/home/ada/data/file")
    node.hung = hung
    assert node.pythons() == [f"{prefix}/bin/python" for prefix in found]


def test_only_the_timed_child_touches_anothers_home(node):
    node.uid, node.hung = 0, "/home"
    assert installations.in_home(node, BOB) == []


def test_a_stuck_process_is_a_job_and_hides_no_other(node):
    node.start(10, "python", "python\0train.py\0", on_gpu=True)
    node.start(11, "python", "python\0-m\0vllm\0", on_gpu=True)
    node.hung = "/proc/10/cmdline"
    found = activity.read(node)["cuda_processes"]
    assert [(each["pid"], each["program"]) for each in found] == [(10, None), (11, "vllm")]
    assert "python (pid 10" in node.loss().evidence


def test_a_stuck_vm_is_running_but_a_kernel_thread_is_none(node):
    node.start(10, "qemu-system-x86", "qemu\0-name\0guest=windows\0")
    node.start(11, "kvm")
    node.hung = "/proc/10/cmdline"
    assert node.loss() == ("running-vms", "a reboot would stop these VMs: qemu-system-x86 (pid 10)")


def test_work_counts_also_where_no_fork_is_to_be_had(node, monkeypatch):
    def fork():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", fork)
    node.start(10, "qemu-system-x86", "qemu\0")
    assert node.loss().cause == "running-vms"


@pytest.mark.parametrize(("jobs", "expected"), [(0, 0), (20, 2)])
def test_forks_do_not_grow_with_the_processes(node, monkeypatch, jobs, expected):
    for pid in range(10, 110):
        node.start(pid, "python", "python\0", on_gpu=pid < 10 + jobs)
    forks, run = [], forked.run
    monkeypatch.setattr(forked, "run", lambda *arguments: forks.append(1) or run(*arguments))
    node.loss()
    assert len(forks) == expected


def test_more_works_than_one_fork_takes_keep_their_order(node):
    numbers = range(forked.MOST_THREADS + 2)
    assert node.each_in_time(str, numbers, 60) == list(map(str, numbers))


@pytest.mark.parametrize(("file", "unreadable"), [("environ", [10]), ("maps", [])])
def test_a_job_is_found_beside_a_stuck_process(node, file, unreadable):
    for pid in 10, 11:
        node.start(pid, "python", environ="A=1\0", maps="/lib/libtorch.so\n")
    node.hung = f"/proc/10/{file}"
    finder = Finder(node)
    assert ([job.pids for job in finder.all_jobs()], finder.unreadable) == ([[11]], unreadable)


def test_a_package_managers_other_files_are_not_touched(node):
    path = "/var/lib/dpkg/lock"
    node.put(path)
    node.put("/proc/locks", f"1: POSIX  ADVISORY  WRITE 55 fff:fff:{node.stat(path).st_ino} 0 EOF\n")
    node.put("/proc/55/fd/1", link="/home/ada/apt.log")
    node.put("/proc/55/fd/3", link=node.root + path)
    stat = node.stat
    node.stat = lambda path: stat(node.readlink(path) if path.endswith("/fd/1") else path)
    node.hung = "/home"
    assert [lock["path"] for lock in blockers.package_locks(node)] == [path]


def test_a_stuck_process_hides_no_other_processes_extension_cache(node):
    for pid in 7, 8:
        node.start(pid, "python", environ=f"TORCH_EXTENSIONS_DIR=/cache{pid}\0")
        node.put(f"/proc/{pid}/exe", link="/usr/bin/python3")
        node.put(f"/cache{pid}/ops/lock")
    node.put("/proc/mounts", "/dev/a / ext4 rw\n")
    node.hung = "/proc/7/environ"
    locks, _ = extension_caches.find_locks(node, node.mount_table())
    assert [lock.path for lock in locks] == ["/cache8/ops/lock"]
