"""Who is using the node: virtual machines, GPU jobs, logins."""

from __future__ import annotations

import re
import signal
import struct
from typing import Any, Iterable

from .. import forked
from ..disruption import is_job
from ..system import System
from . import blockers, workloads

VM_PROGRAMS = re.compile(
    r"qemu-system|qemu-kvm|kvm$|cloud-hyperviso|firecracker|VBoxHeadless|VirtualBoxVM|vmware-vmx"
)
# The daemon on a node through which each scheduler starts jobs.
SCHEDULERS = {
    "slurmd": "slurm",
    **dict.fromkeys(("kubelet", "k3s", "k3s-server", "k3s-agent", "rke2", "kubelite"), "kubernetes"),
    "pbs_mom": "pbs",
    "sbatchd": "lsf",
    "sge_execd": "grid-engine",
    "condor_startd": "htcondor",
    "nomad": "nomad",
}
LOGIND = {"systemd-logind", "elogind", "elogind-daemon"}
DEVICES_OF_PODS = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
UVM_DEVICE = re.compile(r".*/dev/nvidia-uvm( \(deleted\))?")
UTMP_RECORD, USER_PROCESS = 384, 7


def read(system: System) -> dict[str, Any]:
    programs = _processes(system)
    names = {name for _, name in programs}
    return {
        "running_vms": _running_vms(system, programs),
        "cuda_processes": _cuda_processes(system, programs),
        "mig_instances": len(system.glob("/proc/driver/nvidia/capabilities/gpu*/mig/gi*")),
        "gpu_pods": _gpu_pods(system, programs),
        "schedulers": sorted({SCHEDULERS[name] for name in names if name in SCHEDULERS}),
        "inhibitors": blockers.inhibitors(system) if names & LOGIND else [],
        "package_locks": blockers.package_locks(system),
    }


def describe_processes(system: System, pids: Iterable[int]) -> dict[int, dict[str, Any]]:
    return {pid: _describe(system, pid, command) for pid, command in _commands(system, pids).items()}


def _commands(system: System, pids: Iterable[int]) -> dict[int, str | None]:
    """Read command lines. That of a process which has ended, or is stuck in the kernel, is None."""
    paths = {pid: f"/proc/{pid}/cmdline" for pid in pids}
    return dict(zip(paths, system.each_in_time(system.text, list(paths.values()), forked.MEMORY_SECONDS)))


def _describe(system: System, pid: int, command: str | None) -> dict[str, Any]:
    info = system.stat(f"/proc/{pid}")
    account = system.account(info.st_uid) if info else None
    pending = re.findall(r"(?m)^(?:Sig|Shd)Pnd:\s*([0-9a-f]+)$", system.text(f"/proc/{pid}/status") or "")
    return {
        "pid": pid,
        "name": system.value(f"/proc/{pid}/comm"),
        "user": account.name if account else None,
        "killed": any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in pending),
        "program": workloads.program_of(command or ""),
        "server": workloads.server_of(system, pid),
    }


def _running_vms(system: System, programs: Iterable[tuple[str, str]]) -> list[str]:
    names = []
    candidates = {int(pid): program for pid, program in programs if VM_PROGRAMS.match(program)}
    for pid, command in _commands(system, candidates).items():
        # A kernel thread's is empty. One that cannot be read may be a VM's.
        if command != "" and system.exists(f"/proc/{pid}"):
            name = re.search(r"\0-name\0(?:guest=)?([^,\0]+)", command or "")
            names.append(name.group(1) if name else f"{candidates[pid]} (pid {pid})")
    return names


def _gpu_pods(system: System, programs: Iterable[tuple[str, str]]) -> list[str]:
    """Name the running pods that own GPUs. The kubelet's record outlasts a pod, but its processes do not."""
    entries = workloads.stored(system, DEVICES_OF_PODS, "Data", "PodDeviceEntries") or ()
    owners = {entry["PodUID"] for entry in entries if entry["ResourceName"].startswith("nvidia.com/")}
    cgroups = "".join(system.text(f"/proc/{pid}/cgroup") or "" for pid, _ in programs if owners)
    running = (uid for uid in sorted(owners) if f"pod{uid}" in cgroups.replace("_", "-"))
    logs = {
        name.rpartition("_")[2]: "/".join(name.split("_")[:2]) for name in system.listdir("/var/log/pods")
    }
    return [logs.get(uid, uid) for uid in running]


def in_use(system: System) -> bool:
    """Whether work is known to go on. To wait on a doubt would leave a node that is cut off so for good."""
    state = read(system)
    has_work = state["running_vms"] or state["gpu_pods"] or state["inhibitors"] or state["package_locks"]
    return bool(has_work) or has_job(system) or _has_login(system)


def _processes(system: System) -> list[tuple[str, str]]:
    return [
        (pid, system.value(f"/proc/{pid}/comm") or "") for pid in system.listdir("/proc") if pid.isdigit()
    ]


def has_job(system: System) -> bool:
    return any(map(is_job, _cuda_processes(system, _processes(system))))


def _cuda_processes(system: System, programs: Iterable[tuple[str, str]]) -> list[dict[str, Any]]:
    holders = (int(pid) for pid, _ in programs if holds_gpu(system, int(pid)))
    return list(describe_processes(system, holders).values())


def holds_gpu(system: System, pid: int) -> bool:
    """Each CUDA process holds the UVM device open, so NVML need not work."""
    files = (system.readlink(f"/proc/{pid}/fd/{name}") for name in system.listdir(f"/proc/{pid}/fd"))
    return any(UVM_DEVICE.fullmatch(file or "") for file in files)


def _has_login(system: System) -> bool:
    sessions = (system.text(path) or "" for path in system.glob("/run/systemd/sessions/*") if "." not in path)
    if any("\nCLASS=user" in session and "SERVICE=cron" not in session for session in sessions):
        return True
    try:
        utmp = system.read("/run/utmp")
    except OSError:
        return False
    records = (struct.unpack_from("<hxxi", utmp, start) for start in range(0, len(utmp) - 8, UTMP_RECORD))
    return any(kind == USER_PROCESS and system.exists(f"/proc/{pid}") for kind, pid in records)
