"""The NVIDIA driver: what is loaded, what is on disk, and what NVML says."""

from __future__ import annotations

import re
from typing import Any

from .. import gpu_operator
from ..packages import modules
from ..system import System
from .activity import describe_processes

VERSION = re.compile(r"\b\d{3}\.\d+(?:\.\d+)?\b")
# Without persistence mode, NVML has to start each GPU first, which takes 3 to 4 s.
SECONDS_PER_GPU, MOST_GPUS = 6, 32
SLOW_SECONDS = 5
FABRIC_MANAGER = "nv-fabricmanage"  # as the kernel cuts its name
LIBRARY_FOLDERS = (
    "/usr/lib/*-linux-gnu",
    "/usr/lib/*-linux-gnu/nvidia/current",
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/nvidia/lib64",  # where container platforms mount the host's driver
)


def read(system: System, snapshot: dict[str, Any], nvml_seconds: float) -> dict[str, Any]:
    banner = system.text("/proc/driver/nvidia/version") or ""
    has_hardware = any(device["id"].startswith("10de:") for device in snapshot.get("devices", []))
    nvml = read_nvml(system, nvml_seconds)
    if nvml["state"] != "ok":
        snapshot["unknown"]["nvml"] = nvml["error"]
    driver: dict[str, Any] = {"loaded": _version(banner), "open_modules": "Open Kernel Module" in banner}
    if banner or has_hardware:
        driver.update(_installation(system))
    return {"driver": driver, "nvml": nvml}


def read_nvml(system: System, seconds: float) -> dict[str, Any]:
    began, gpus = system.now(), len(system.listdir("/proc/driver/nvidia/gpus"))
    nvml = system.nvml(seconds + SECONDS_PER_GPU * min(gpus, MOST_GPUS), gpu_operator.nvml_library(system))
    nvml["slow"] = system.now() - began > SLOW_SECONDS
    seen = (
        pid for gpu in nvml["gpus"] for pid in (*(gpu.get("pids") or ()), *dict(gpu.get("graphics") or ()))
    )
    described = describe_processes(system, seen)
    for gpu in nvml["gpus"]:
        drawing = dict(gpu.get("graphics") or ())
        gpu["processes"], gpu["graphics_processes"] = (
            [{**described[pid], "graphics_bytes": drawing.get(pid)} for pid in pids]
            for pids in (gpu.get("pids") or (), drawing)
        )
        gpu["processes_known"] = gpu.get("pids") is not None
    return nvml


def _version(text: str) -> str | None:
    match = VERSION.search(text)
    return match.group() if match else None


def _installation(system: System) -> dict[str, Any]:
    dwords = re.search(r'(?m)^RegistryDwords: "(.*)"', system.text("/proc/driver/nvidia/params") or "")
    operator = gpu_operator.state(system)
    folders = gpu_operator.LIBRARY_FOLDERS if operator else LIBRARY_FOLDERS
    libraries = [path for folder in folders for path in system.glob(folder + "/libnvidia-ml.so.*.*")]
    name, versions = modules.versions_on_disk(system)
    if operator:  # its pod builds the module in each boot, whatever else the node has
        versions = dict.fromkeys(versions)
    installation: dict[str, Any] = {
        "on_disk": next(iter(versions.values())),
        "module_name": name,
        "by_kernel": versions,
        "built_at_boot": system.which("akmods") is not None,
        "libraries": sorted({path.rpartition(".so.")[2] for path in libraries}),
        "registry_dwords": dwords.group(1) if dwords else None,
        "hmm_disabled": system.value("/sys/module/nvidia_uvm/parameters/uvm_disable_hmm") in ("Y", "1"),
        "runfile": system.exists("/usr/bin/nvidia-uninstall"),
        "operator": operator,
    }
    if operator:
        programs = (system.value(path) for path in system.glob("/proc/[0-9]*/comm"))
        if FABRIC_MANAGER in programs:
            installation["fabric_manager"] = {"active": True}
    elif system.which("nv-fabricmanager"):
        installation["fabric_manager"] = {
            "version": _version(system.run(["nv-fabricmanager", "--version"], timeout=10).stdout),
            "active": system.run(["systemctl", "is-active", "nvidia-fabricmanager"], timeout=10).ok,
        }
    return installation
