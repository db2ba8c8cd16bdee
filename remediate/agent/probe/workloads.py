"""What a node's GPUs are used with: programs, container images, and what a running job belongs to.

It reads the engines' own files, and starts no client of theirs.
"""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any, Iterator

from ..system import System

DOCKER, PODMAN = "/var/lib/docker", "/var/lib/containers/storage"
HOME_SECONDS = 2.0
# By a command line or an image's name. The first match wins.
PROGRAMS = {
    "llama.cpp": r"llama[-.](server|cli|bench|cpp)",
    "vllm": r"vllm",
    "sglang": r"sglang",
    "torchrun": r"torch",
}
HAS_TORCH = re.compile(r"vllm|sglang|pytorch|nemo|tensorrt-llm|text-generation|lmdeploy|unsloth|axolotl")
_CONTAINER = re.compile(r"(docker|libpod)[-/]([0-9a-f]{64})")
_SERVICE = re.compile(r"/([^/\n]+\.service)(/libpod-payload-\w+)?$", re.MULTILINE)
# These only started the job, and stopping one would end much else.
_STARTS_JOBS = re.compile(
    r"ssh|cron|atd|slurm|pbs|sge|lsf|condor|nomad|.*getty|user@|docker|containerd|kubelet|k3s|rke2"
    r"|gdm|sddm|lightdm|jupyter|rc-local|app-|gnome-terminal|tmux"
)


def read(system: System) -> dict[str, Any]:
    built, pulled = _in_home(system)
    images = sorted(
        {name for name in (*_images(system), *pulled) if HAS_TORCH.search(name) or program_of(name)}
    )
    installed = [*images, *built, *filter(None, map(system.which, ("llama-server", "llama-cli", "vllm")))]
    programs = sorted({program for program in map(program_of, installed) if program})
    return {"workloads": {"programs": programs, "images": list(filter(HAS_TORCH.search, images))}}


def program_of(text: str) -> str | None:
    return next((name for name, sign in PROGRAMS.items() if re.search(sign, text, re.IGNORECASE)), None)


def stored(system: System, path: str, *keys: str) -> Any:
    """Return a value in a file of JSON, or None."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        value = json.loads(system.text(path) or "")
        for key in keys:
            value = value[key]
        return value
    return None


def _images(system: System) -> Iterator[str]:
    for path in system.glob(f"{DOCKER}/image/*/repositories.json"):
        tags = (tag for each in (stored(system, path, "Repositories") or {}).values() for tag in each)
        yield from (tag for tag in tags if "@" not in tag)
    for path in system.glob(f"{DOCKER}/containers/*/config.v2.json"):  # containerd's store has no such list
        yield stored(system, path, "Config", "Image") or ""
    yield from _podmans_images(system, PODMAN)


def _podmans_images(system: System, store: str) -> list[str]:
    lists = (stored(system, path) or () for path in system.glob(f"{store}/*-images/images.json"))
    return [name for images in lists for image in images for name in image.get("names", ())]


def _in_home(system: System) -> tuple[list[str], list[str]]:
    """List the login's own builds and images. Its home may be on a server that hangs, or refuses root."""
    login = system.account(system.environment().get("SUDO_USER") or system.uid)
    if not login:
        return [], []
    searches = (
        lambda: system.glob(f"{login.home}/llama.cpp/build/bin/llama-*"),
        lambda: _podmans_images(system, f"{login.home}/.local/share/containers/storage"),
    )
    owner = login if login.uid and not system.uid else None
    built, pulled = system.each_in_time(lambda search: search(), searches, HOME_SECONDS, owner)
    return built or [], pulled or []


def server_of(system: System, pid: int) -> dict[str, Any] | None:
    """Name the container or service that a process is the work of."""
    cgroup = system.text(f"/proc/{pid}/cgroup") or ""
    container, service = _CONTAINER.search(cgroup), _SERVICE.search(cgroup)
    is_users = "/user.slice/" in cgroup
    if service and not _STARTS_JOBS.match(service[1]):
        return {"kind": "service", "name": service[1], "is_users": is_users}
    if not container or "kubepods" in cgroup:
        return None
    config = stored(system, f"{DOCKER}/containers/{container[2]}/config.v2.json") or {}
    return {
        "kind": "container",
        "name": config.get("Name", "").lstrip("/") or container[2][:12],
        "engine": "docker" if container[1] == "docker" else "podman",
        "image": config.get("Config", {}).get("Image"),
        "is_users": is_users,
    }
