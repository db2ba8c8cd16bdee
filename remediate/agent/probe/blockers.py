"""What must finish before a shutdown: logind's inhibitors, and package managers at work. None is unknown."""

from __future__ import annotations

import os
import re
from typing import Any

from ..system import System

LIST_INHIBITORS = (
    "org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager ListInhibitors"
)
# What, who, why, mode, uid and pid. RHEL 8's systemd is older than busctl's JSON.
INHIBITOR = re.compile(r' "((?:[^"\\]|\\.)*)"' * 4 + r" (\d+) (\d+)")
LOGIND_SECONDS = 10
# These files are always there. Only the kernel knows whether one is locked.
LOCKS = (
    "/var/lib/dpkg/lock-frontend",
    "/var/lib/dpkg/lock",
    "/var/lib/apt/lists/lock",
    "/var/cache/apt/archives/lock",
    "/run/unattended-upgrades.lock",
    "/var/lib/rpm/.rpm.lock",
    "/usr/lib/sysimage/rpm/.rpm.lock",
    "/run/dnf/rpmtransaction.lock",
)
PID_FILES = ("/var/lib/dnf/rpmdb_lock.pid", "/run/zypp.pid")
PACMANS_LOCK = "/var/lib/pacman/db.lck"
WRITE_LOCK = re.compile(r"(?m)^\d+: \w+ +\w+ +WRITE (-?\d+) (\w+):(\w+):(\d+) ")
PATIENCE_SECONDS = 90  # within the time that a request may take


def inhibitors(system: System) -> list[dict[str, Any]] | None:
    """Ask logind who blocks shutdown. Those that only delay it, logind waits for by itself."""
    done = system.run(["busctl", "call", *LIST_INHIBITORS.split()], LOGIND_SECONDS)
    rows = INHIBITOR.findall(done.stdout)
    if not done.ok or done.stdout.split()[:2] != ["a(ssssuu)", str(len(rows))]:
        return None
    return [
        {"who": who, "why": why, "pid": int(pid), "user": getattr(system.account(int(uid)), "name", None)}
        for what, who, why, mode, uid, pid in rows
        if "shutdown" in what.split(":") and mode.startswith("block")
    ]


def package_locks(system: System) -> list[dict[str, Any]] | None:
    """List the locks that are held. Nothing is locked to find out, which could fail a package manager."""
    files = {path: info for path, info in zip(LOCKS, map(system.stat, LOCKS)) if info}
    table = system.text("/proc/locks") if files else ""
    if table is None:
        return None
    held = [
        (path, pid)
        for pid, major, minor, inode in WRITE_LOCK.findall(table)
        for path, info in files.items()
        if int(inode) == info.st_ino
        # On btrfs and overlays, `stat` gives another device than this table does.
        and (os.makedev(int(major, 16), int(minor, 16)) == info.st_dev or _has_open(system, pid, path, info))
    ]
    owners = ((path, system.value(path) or "") for path in PID_FILES)
    held += [(path, pid) for path, pid in owners if pid.isdigit() and system.exists(f"/proc/{pid}")]
    held += [(PACMANS_LOCK, "-1")] if system.exists(PACMANS_LOCK) else []
    return [{"path": path, "holder": system.value(f"/proc/{pid}/comm")} for path, pid in held]


def _has_open(system: System, pid: str, path: str, file: os.stat_result) -> bool:
    links = (f"/proc/{pid}/fd/{name}" for name in system.listdir(f"/proc/{pid}/fd"))
    # By name first: its other files, such as a log in a home, may be on a server that hangs.
    ending = "/" + os.path.basename(path)
    opened = (system.stat(link) for link in links if (system.readlink(link) or "").endswith(ending))
    return any(each and os.path.samestat(each, file) for each in opened)


def wait_for_package_managers(system: System) -> None:
    """Give them a while, since unattended upgrades start soon after each boot."""
    deadline = system.now() + PATIENCE_SECONDS
    while package_locks(system) and system.now() < deadline:
        system.sleep(2)
