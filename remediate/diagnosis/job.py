"""Findings about what a job runs with: its NCCL, its limits, and its own code."""

from collections.abc import Iterator, Sequence

from remediate.diagnosis.evidence import Evidence
from remediate.diagnosis.knowledge import known_bad
from remediate.model import Finding
from remediate.model.advice import from_markup

# Above Docker's default of 64 MiB, and Linux's of 8 MiB.
ENOUGH_SHM, ENOUGH_MEMLOCK = 256 << 20, 128 << 20
ENOUGH_FILES = 4096  # NCCL holds some for each peer, channel and buffer


def old_nccl(evidence: Evidence) -> Iterator[Finding]:
    result = evidence.measured
    names = {card.compute_capability[0]: card.name for card in evidence.cards if card.compute_capability}
    for entry in known_bad(evidence.settings).old_nccl:
        if result.nccl_version and entry.compute_capability in names and entry.covers(result.nccl_version):
            yield Finding.graded(
                "fault" if evidence.nccl_crashes else evidence.suspicion,
                "nccl-too-old",
                f"NCCL {result.nccl_version} is too old for {names[entry.compute_capability]}: "
                f"{entry.effect} ({entry.sources[0]})",
                f"Upgrade torch, or the NCCL that it loads, for {result.runner or 'the job'}.",
            )


def shm(evidence: Evidence) -> Iterator[Finding]:
    measured, blamed = evidence.measured.shm_bytes, evidence.measured.cause == "shm"
    free = evidence.snapshot.nccl.shm_bytes if measured is None else measured
    if free is not None and free < ENOUGH_SHM and (blamed or len(evidence.gpus) > 1):
        where = "" if measured is None else " where the checks ran"
        yield Finding.graded(
            "fault" if blamed else "warning",
            "shm",
            f"/dev/shm has {_size(free)} free{where}, and NCCL falls back on it from P2P",
            "Give /dev/shm at least 1 GB where the job runs (docker: --shm-size=1g), or empty it.",
        )


def memlock(evidence: Evidence) -> Iterator[Finding]:
    limit, blamed = evidence.measured.memlock_bytes, evidence.measured.cause == "memlock"
    if limit is not None and (blamed or (evidence.snapshot.rdma_nics() and limit < ENOUGH_MEMLOCK)):
        yield Finding.graded(
            "fault" if blamed else evidence.suspicion,
            "memlock",
            f"the checks could lock only {_size(limit)} of memory, and NCCL pins more for RDMA",
            "Set memlock to unlimited where jobs start: in /etc/security/limits.conf, "
            "with LimitMEMLOCK=infinity for slurmd, or with docker's --ulimit memlock=-1.",
        )


def open_files(evidence: Evidence) -> Iterator[Finding]:
    limit = evidence.measured.open_files
    if limit and 0 < limit < ENOUGH_FILES:
        yield Finding.graded(
            "fault" if evidence.measured.cause == "open-files" else "warning",
            "open-files",
            f"the checks could open only {limit} files, and a job's communicators may need more",
            "Raise that where jobs start: in /etc/security/limits.conf, "
            "or with docker's --ulimit nofile=65536.",
        )


def infiniband_devices(evidence: Evidence) -> Iterator[Finding]:
    snapshot = evidence.snapshot
    if evidence.measured.has_infiniband is False and snapshot.rdma and snapshot.active_rdma_nics():
        yield Finding.warning(
            "no-infiniband-devices",
            "the node has RDMA cards, but the checks saw no /dev/infiniband, "
            "so NCCL would use sockets between nodes",
            "Start containers with --device /dev/infiniband. "
            "If the host lacks it too, load the module ib_uverbs.",
        )


def cuda_compat(evidence: Evidence) -> Iterator[Finding]:
    """An image may bring a newer libcuda, which works only on data-centre GPUs and over an older driver."""
    cause, library = evidence.measured.cause, evidence.measured.libcuda or ""
    loaded = evidence.snapshot.driver.loaded
    is_foreign = "compat" in library and not library.endswith(f".so.{loaded}")
    if is_foreign and cause and cause in ("driver-mismatch", "cuda-init"):
        yield Finding.fault(
            cause,
            f"the checks loaded {library}, from cuda-compat, which hides the library of driver {loaded}",
            "Take that folder out of the image's LD_LIBRARY_PATH and /etc/ld.so.conf.d, or use an image "
            "for a CUDA release that this driver supports. The machine needs no change.",
        )


def not_the_node(evidence: Evidence, found: Sequence[Finding]) -> list[Finding]:
    """Clear the node, if DDP passed and there is nothing else to follow up."""
    result = evidence.measured
    has_leads = evidence.snapshot.journal.changes or any(finding.severity != "note" for finding in found)
    if has_leads or not (evidence.passed and "ddp" in result.checks_run):
        return []
    passed = f"DDP training passed on {result.gpus_tested} GPUs"
    if preloaded := result.environment.get("LD_PRELOAD"):
        passed += f", with {preloaded} preloaded"
    step = from_markup(
        "If a job still hangs, run `remediate explain --live` while it does. Look for ranks with unequal "
        "numbers of batches, code that only one rank runs, or a library preloaded into the job. "
        "A job on several nodes also needs the network, which this did not test."
    )
    return [Finding.note("not-the-node", passed, step)]


def _size(count: int) -> str:
    return f"{count >> 20} MiB" if count >= 1 << 20 else f"{count >> 10} KiB"
