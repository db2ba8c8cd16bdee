"""NCCL's settings, wherever a job would find them."""

from __future__ import annotations

import contextlib
import re
import stat
from typing import Any

from .. import forked
from ..errors import AgentError
from ..mounts import Mounts, holding
from ..system import System

CONF = "/etc/nccl.conf"
FILES = (CONF, "/etc/remediate/nccl.env")
# pam_env reads the first, which needs no `export`.
ENVIRONMENT, SCRIPTS = "/etc/environment", ("/etc/profile", "/etc/profile.d/*.sh", "/etc/bash.bashrc")
USER_CONF, USER_SCRIPTS = ".nccl.conf", (".profile", ".bash_profile", ".bashrc", ".zshrc")
ASSIGNMENT = re.compile(r"""^[ \t]*(export[ \t]+)?(NCCL_\w+)=("[^"\n]*"|'[^'\n]*'|[^\s;]*)""", re.M)
NAMED_FILE = re.compile(r"NCCL_(?:GRAPH|TOPO)_FILE=(/[^\s\0]+)")
MOST_HOMES, HOME_SECONDS, SIZE_LIMIT = 200, 2.0, 1 << 18


def read(system: System) -> dict[str, Any]:
    files = {path: text for path in FILES if (text := system.text(path)) is not None}
    mounts, info = system.mount_table(), system.stat(CONF)
    scripts = [path for pattern in (ENVIRONMENT, *SCRIPTS) for path in system.glob(pattern)]
    texts = {path: _text(system, path) for path in scripts}
    texts.update(_in_homes(system, mounts))
    user_files = {path: text for path, text in texts.items() if path.endswith(USER_CONF) and text.strip()}
    exports = {path: exported(path, text) for path, text in texts.items() if not path.endswith(USER_CONF)}
    settings = [files.get(CONF, ""), *user_files.values()]
    settings += [f"{name}={value}" for found in exports.values() for name, value in found.items()]
    named = [path for path in NAMED_FILE.findall("\n".join(settings)) if _on_local_disk(system, mounts, path)]
    return {
        "nccl": {
            "files": files,
            "private": info is not None and not info.st_mode & stat.S_IROTH,
            "user_files": user_files,
            "exports": {path: found for path, found in exports.items() if found},
            "named_files": {path: _named_file(system, path) for path in named},
            "shm_bytes": system.free_bytes("/dev/shm"),
        }
    }


def _in_homes(system: System, mounts: Mounts) -> dict[str, str]:
    """Read users' NCCL settings. Of homes on a server, which can hang, only the login's is read."""
    login = system.account(system.environment().get("SUDO_USER") or system.uid)
    others = [] if system.uid else system.people()
    texts, elsewhere = {}, []
    for account in {*others[:MOST_HOMES], *filter(None, [login])}:
        if account != login and not _on_local_disk(system, mounts, account.home):
            continue
        for path in (f"{account.home.rstrip('/')}/{name}" for name in (USER_CONF, *USER_SCRIPTS)):
            if _on_local_disk(system, mounts, path):
                texts[path] = _text(system, path)
            elif account == login:
                elsewhere.append(path)
    if login and elsewhere:
        with contextlib.suppress(AgentError):
            owner = None if login.uid == system.uid else login
            texts.update(forked.run(lambda: {p: _text(system, p) for p in elsewhere}, HOME_SECONDS, owner))
    return dict(sorted(texts.items()))


def _on_local_disk(system: System, mounts: Mounts, path: str) -> bool:
    """Whether each step of a path is on a local disk, and is no link that could lead to a server."""
    parts = path.strip("/").split("/")
    steps = ("/" + "/".join(parts[:end]) for end in range(1, len(parts) + 1))
    return all(holding(mounts, step).is_local and not system.readlink(step) for step in steps)


def _text(system: System, path: str) -> str:
    """Read a file, with all but NCCL's lines left blank so that the line numbers stay."""
    lines = _start_of(system, path).split("\n")
    return "\n".join(line if "NCCL_" in line.upper() else "" for line in lines).rstrip("\n")


def _start_of(system: System, path: str) -> str:
    try:
        return system.read(path, SIZE_LIMIT).decode("utf-8", "replace")
    except OSError:
        return ""


def exported(path: str, text: str) -> dict[str, str]:
    """Read the exported NCCL variables whose values need no shell to work out."""
    return {
        name: value.strip("\"'")
        for export, name, value in ASSIGNMENT.findall(text)
        if (export or path == ENVIRONMENT) and not re.search("[$`]", value)
    }


def _named_file(system: System, path: str) -> dict[str, Any]:
    gpus = set(re.findall(r"""<gpu\s[^>]*\bdev=["'](\w+)""", _start_of(system, path)))
    return {"exists": system.exists(path), "gpus": len(gpus)}
