"""Who other than root could change what an interpreter runs."""

from __future__ import annotations

import os
import posixpath
import re
import stat
from typing import Iterable, Iterator

from ..system import System

ANYONE = -1  # a group or the world may write, so no single owner can be named
_SHARED_PREFIXES = ("", "/usr", "/usr/local")


def modifier(system: System, paths: Iterable[str], python: str | None) -> int | None:
    """The uid of a user who can modify one of `paths` or what `python` loads, ANYONE, or None."""
    shared = False
    for info in _everything(system, paths, python):
        if info.st_uid not in (0, system.uid):
            return info.st_uid
        shared = shared or _open_to_others(info)
    return ANYONE if shared else None


def _open_to_others(info: os.stat_result) -> bool:
    if not stat.S_ISDIR(info.st_mode) and not stat.S_ISREG(info.st_mode):
        return False
    return bool(info.st_mode & stat.S_IWOTH or (info.st_mode & stat.S_IWGRP and info.st_gid != 0))


def _everything(system: System, paths: Iterable[str], python: str | None) -> Iterator[os.stat_result]:
    for path in [python, *paths] if python else paths:
        yield from _on_the_way(system, path)
    walked: set[tuple[int, int]] = set()
    for library in _libraries(system, python) if python else ():
        yield from _on_the_way(system, library)
        yield from _inside(system, library, walked)


def _on_the_way(system: System, path: str) -> list[os.stat_result]:
    """Every folder and link that leads to `path`, then the thing itself."""
    steps = [info for _, info in _resolve(system, path)]
    # In a sticky folder such as /tmp, nobody can replace another's entry.
    leading = [info for info in steps[:-1] if not (info.st_mode & stat.S_ISVTX and info.st_uid == 0)]
    return leading + steps[-1:]


def _resolve(system: System, path: str) -> list[tuple[str, os.stat_result]]:
    steps = []

    def visit(step: str) -> bool:
        info = system.stat(step, follow=False)
        if info:
            steps.append((step, info))
        return info is not None

    system.resolve(path, visit)
    return steps


def _inside(system: System, folder: str, walked: set[tuple[int, int]]) -> Iterator[os.stat_result]:
    info = system.stat(folder)
    if info is None or not stat.S_ISDIR(info.st_mode) or (info.st_dev, info.st_ino) in walked:
        return
    walked.add((info.st_dev, info.st_ino))
    for name in system.listdir(folder):
        path = f"{folder}/{name}"
        entry = system.stat(path, follow=False)
        if entry is None:
            continue
        yield from _on_the_way(system, path) if stat.S_ISLNK(entry.st_mode) else (entry,)
        if not stat.S_ISREG(entry.st_mode):
            yield from _inside(system, path, walked)


def _libraries(system: System, python: str) -> Iterator[str]:
    """The files and folders that decide what `python` imports."""
    binaries = [python] + [path for path, _ in _resolve(system, python) if re.search(r"/bin/[^/]+$", path)]
    prefixes = [posixpath.dirname(posixpath.dirname(binary)).rstrip("/") for binary in binaries]
    for settings in system.glob(f"{prefixes[0]}/pyvenv.cfg"):
        yield settings
        homes = re.findall(r"^home\s*=\s*(/.*?)\s*$", system.text(settings) or "", re.MULTILINE)
        prefixes += [posixpath.dirname(home).rstrip("/") for home in homes]
    if prefixes[0] in _SHARED_PREFIXES or _sees_system_packages(system, prefixes[0]):
        prefixes += ["/usr", "/usr/local"]
    for prefix in dict.fromkeys(prefixes):
        yield from system.glob(f"{prefix}/lib*/python3*")
        if prefix not in _SHARED_PREFIXES:
            yield from system.glob(f"{prefix}/lib")  # conda's shared libraries
        for path_file in system.glob(f"{prefix}/lib*/python3*/*-packages/*.pth"):
            lines = (system.text(path_file) or "").splitlines()
            yield from (line for line in lines if line.startswith("/") and system.exists(line))


def _sees_system_packages(system: System, prefix: str) -> bool:
    settings = system.text(f"{prefix}/pyvenv.cfg") or ""
    return bool(re.search(r"(?mi)^include-system-site-packages\s*=\s*true", settings))
