"""Where torch builds extensions on a node, and the lock files there. No mount can hang this."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import stat
import time
from typing import Iterator, NamedTuple

from . import forked
from .errors import AgentError
from .mounts import Mounts, holding, unescaped
from .process import Account
from .system import System

HOME_SECONDS, ALL_HOMES_SECONDS = 2.0, 5.0
# Beyond this many homes on servers, only those of people who have a process here are read.
MOST_IDLE_REMOTE_HOMES = 16
MOST_ENTRIES = 5000
# py311_cu124/NAME/lock, and one more level as StyleGAN builds it.
DEPTH = 3
CACHE_NAME = "torch_extensions"
PROFILES = (".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv")
VARIABLES = ("HOME", "XDG_CACHE_HOME", "TORCH_EXTENSIONS_DIR")
_ASSIGNMENT = re.compile(r"^[ \t]*(?:export[ \t]+)?(XDG_CACHE_HOME|TORCH_EXTENSIONS_DIR)=([^\s;]+)", re.M)
_BUILD_FILE = re.compile(r"lock|\.ninja_\w+|.*\.(cpp|cu|h|o|d|so)")


class LockFile(NamedTuple):
    path: str  # with no link in it
    uid: int
    gid: int
    inode: int
    modified: float
    executable: bool  # FileBaton creates it with the default mode; filelock does not
    built: bool  # a library lies beside it
    in_place: bool  # in its owner's cache, or really inside the home that it was found through


def exported(system: System) -> list[str]:
    """The folders that this node serves over NFS."""
    lines = (system.text("/var/lib/nfs/etab") or "").splitlines()
    return [unescaped(line.split()[0]) for line in lines if line.startswith("/")]


def inside(path: str, folder: str) -> bool:
    return path.startswith(folder.rstrip("/") + "/")


def processes(system: System) -> list[str]:
    return [f"/proc/{pid}" for pid in system.listdir("/proc") if pid.isdigit()]


def find_locks(system: System, mounts: Mounts) -> tuple[list[LockFile], dict[Account, str]]:
    """Return every lock file, and why some accounts' caches could not be read."""
    active = _environments(system)
    everywhere = _assignments(system.text("/etc/environment") or "")
    locks: list[LockFile] = []
    remote = []
    for account in _accounts(system, mounts, active):
        search = _Search(system, mounts, account, [*everywhere, *active.get(account.uid, ())])
        locks += search.locks(local_only=True)
        if search.met_a_server:
            remote.append(search)
    idle = [search for search in remote if search.account.uid not in active]
    remote = [search for search in remote if search.account.uid in active]
    if len(idle) <= MOST_IDLE_REMOTE_HOMES:
        remote += [search for search in idle if holding(mounts, search.account.home).filesystem != "autofs"]
    unread = {}
    deadline = time.monotonic() + ALL_HOMES_SECONDS
    for search in remote:
        account, seconds = search.account, min(HOME_SECONDS, deadline - time.monotonic())
        try:
            if seconds <= 0:
                raise AgentError("other homes took too long")
            work = functools.partial(search.locks, local_only=False)
            rows = forked.run(work, seconds, None if account.uid == system.uid else account)
            locks += (LockFile(*row) for row in rows)
        except AgentError as error:
            unread[account] = str(error)
    by_path = {lock.path: lock for lock in sorted(locks, key=lambda lock: lock.in_place)}
    return sorted(by_path.values()), unread


class _Search:
    """One account's caches. Those on servers, which may refuse root or never answer, take a second pass."""

    def __init__(
        self, system: System, mounts: Mounts, account: Account, variables: list[tuple[str, str]]
    ) -> None:
        self.system, self.mounts, self.account, self.variables = system, mounts, account, variables
        self.met_a_server = False
        self._local_only = True
        self._entries_left = 0

    def locks(self, local_only: bool) -> list[LockFile]:
        self._local_only = local_only
        home = self._resolved(self.account.home)
        variables = [("HOME", self.account.home), *self.variables]
        for profile in PROFILES if home else ():
            variables += _assignments(self._text(f"{home}/{profile}"))
        found: list[LockFile] = []
        for cache in dict.fromkeys(self._cache(*variable) for variable in variables):
            real = self._resolved(cache)
            self._entries_left = MOST_ENTRIES
            # A variable can name any folder, and other programs call their files `lock` too.
            named = os.path.basename(real or "") == CACHE_NAME
            for path, info, names in self._walk(real, DEPTH) if real else ():
                if named or "build.ninja" in names or all(map(_BUILD_FILE.fullmatch, names)):
                    at_home = bool(home) and home != "/" and inside(path, home or "")
                    found.append(
                        LockFile(
                            *(path, info.st_uid, info.st_gid, info.st_ino, info.st_mtime),
                            executable=bool(info.st_mode & stat.S_IXUSR),
                            built=any(name.endswith(".so") for name in names),
                            in_place=at_home or info.st_uid == self.account.uid,
                        )
                    )
        return found

    def _cache(self, name: str, value: str) -> str:
        value = re.sub(r"^~(?=/|$)|\$HOME\b|\$\{HOME\}", lambda _: self.account.home, value)
        value = re.sub(r"\$USER\b|\$\{USER\}", lambda _: self.account.name, value)
        return value + {"HOME": f"/.cache/{CACHE_NAME}", "XDG_CACHE_HOME": f"/{CACHE_NAME}"}.get(name, "")

    def _text(self, path: str) -> str:
        real = self._resolved(path)
        info = self.system.stat(real) if real else None
        if real and info and stat.S_ISREG(info.st_mode):
            with contextlib.suppress(OSError):
                return self.system.read(real, 1 << 16).decode("utf-8", "surrogateescape")
        return ""

    def _stat(self, path: str) -> os.stat_result | None:
        if self._local_only and not holding(self.mounts, path).is_local:
            self.met_a_server = True
            return None
        return self.system.stat(path, follow=False)

    def _resolved(self, path: str) -> str | None:
        """Resolve a path one step at a time, so that no link leads onto a server unnoticed."""
        if not path.startswith("/") or "\0" in path:
            return None
        resolved = self.system.resolve(path, lambda step: self._stat(step) is not None)
        return "/" if resolved == "" else resolved

    def _walk(self, folder: str, depth: int) -> Iterator[tuple[str, os.stat_result, list[str]]]:
        """Find the locks in a cache. Links are not followed, as torch makes none."""
        names = self.system.listdir(folder)
        for name in names:
            if name != "lock" and (depth == 0 or _BUILD_FILE.fullmatch(name)):
                continue
            self._entries_left -= 1
            if self._entries_left < 0:
                return
            path = os.path.join(folder, name)
            info = self._stat(path)
            if info and name == "lock" and stat.S_ISREG(info.st_mode):
                yield path, info, names
            elif info and depth and stat.S_ISDIR(info.st_mode):
                yield from self._walk(path, depth - 1)


def _accounts(system: System, mounts: Mounts, active: dict[int, list[tuple[str, str]]]) -> list[Account]:
    if system.uid != 0:
        return [system.account(system.uid) or Account(str(system.uid), system.uid, system.uid, "/")]
    # Directory services often list nobody, yet answer for a name or a number.
    is_local = holding(mounts, "/home").is_local and not system.readlink("/home")
    names = system.listdir("/home") if is_local else []
    asked = [system.account(name) for name in names] + [system.account(uid) for uid in active]
    return sorted({*system.people(), *filter(None, asked)})


def _environments(system: System) -> dict[int, list[tuple[str, str]]]:
    """For each uid that has a process here, the variables that move its Python processes' caches."""
    own = system.environment()
    found = {system.uid: [(name, own[name]) for name in VARIABLES if name in own]}
    pythons = []
    for process in processes(system):
        info = system.stat(process)
        if info:
            found.setdefault(info.st_uid, [])
            if os.path.basename(system.readlink(f"{process}/exe") or "").startswith("python"):
                pythons.append((info.st_uid, process))

    def read(process: str) -> list[tuple[str, str]]:
        pattern = rf"(?:^|\0)({'|'.join(VARIABLES)})=([^\0]+)"
        return re.findall(pattern, system.text(f"{process}/environ") or "")

    # Reading an environment blocks while its process is wedged inside a driver.
    said = system.each_in_time(read, [process for _, process in pythons], forked.MEMORY_SECONDS)
    for (uid, _), pairs in zip(pythons, said):
        found[uid] += [(name, value) for name, value in pairs or () if (name, value) not in found[uid]]
    return found


def _assignments(script: str) -> list[tuple[str, str]]:
    return [(name, re.sub("[\"']", "", value)) for name, value in _ASSIGNMENT.findall(script)]
