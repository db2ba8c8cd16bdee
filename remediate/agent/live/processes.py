"""What /proc says of a process, read so that one which is stuck in the kernel cannot stall us."""

from __future__ import annotations

import os
import re
import time
from typing import NamedTuple

from .. import forked
from ..process import Account
from ..system import System

UNINTERRUPTIBLE, STOPPED, DEAD = "D", "Tt", "ZX"
FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
PYTHON_NAMES = r"python|pt_main_thread|pt_elastic|torchrun|vllm|VLLM::|sglang::|ray::"
GLOO_WORKER = "pt_gloo_runloop"  # it wakes only when a collective begins or ends


class Process(NamedTuple):
    pid: int
    parent: int
    state: str
    started: int  # in clock ticks since the boot
    is_fork: bool  # a copy of its parent, which has started no program of its own


def read(system: System, pid: int) -> Process | None:
    fields = (system.text(f"/proc/{pid}/stat") or "").rpartition(") ")[2].split()
    if len(fields) < 20:
        return None
    is_fork = bool(int(fields[6]) & FORKED_WITHOUT_EXEC)
    return Process(pid, int(fields[1]), fields[0], int(fields[19]), is_fork)


def every(system: System) -> dict[int, Process]:
    found = (read(system, int(name)) for name in system.listdir("/proc") if name.isdigit())
    return {process.pid: process for process in found if process}


def is_python(system: System, pid: int) -> bool:
    program = system.readlink(f"/proc/{pid}/exe") or system.value(f"/proc/{pid}/comm") or ""
    return bool(re.match(PYTHON_NAMES, program.rpartition("/")[2]))


def environments(system: System, pids: list[int]) -> dict[int, dict[str, str]]:
    """Return those that can be read. A process's state does not tell: any of its threads may be stuck."""
    texts = system.each_in_time(system.text, [f"/proc/{pid}/environ" for pid in pids], forked.MEMORY_SECONDS)
    return {
        pid: dict(entry.partition("=")[::2] for entry in text.split("\0") if entry)
        for pid, text in zip(pids, texts)
        if text is not None
    }


def with_library(system: System, pids: list[int], library: str) -> set[int]:
    """Return those that are seen to have loaded it."""

    def has_it(pid: int) -> bool:
        return library in (system.text(f"/proc/{pid}/maps") or "")

    return {
        pid for pid, found in zip(pids, system.each_in_time(has_it, pids, forked.MEMORY_SECONDS)) if found
    }


def wakeups(system: System, pid: int) -> tuple[int, int]:
    """Count how often the main thread has gone to sleep, and how often gloo's workers have."""

    def of(thread: str) -> int:
        status = system.text(f"/proc/{pid}/task/{thread}/status") or ""
        return sum(map(int, re.findall(r"(?m)^voluntary_ctxt_switches:\s*(\d+)", status)))

    threads = system.listdir(f"/proc/{pid}/task")
    workers = [each for each in threads if system.value(f"/proc/{pid}/task/{each}/comm") == GLOO_WORKER]
    return of(str(pid)), sum(map(of, workers))


def is_in_group(system: System, pid: int) -> bool:
    """Whether it has the threads of one of torch's process groups. A fork inherits none."""
    names = (system.value(path) or "" for path in system.glob(f"/proc/{pid}/task/*/comm"))
    return any(re.search("gloo|pt_nccl", name) for name in names)


def owner(system: System, pid: int) -> Account | None:
    """Return the account to read its files as, or None if that is ours."""
    info = system.stat(f"/proc/{pid}")
    if info is None or info.st_uid == system.uid:
        return None
    return Account(str(info.st_uid), info.st_uid, info.st_gid, "/")


def path_for(pid: int, path: str) -> str:
    """Reach a path as the process would, whose root may be a container's."""
    return f"/proc/{pid}/{'root' if path.startswith('/') else 'cwd/'}{path}"


def start_time(process: Process) -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + process.started / os.sysconf("SC_CLK_TCK")
