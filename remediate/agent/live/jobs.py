"""Find the jobs on this node, and the process of each rank."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from typing import Iterator, NamedTuple

from ..errors import AgentError
from ..probe import activity
from ..system import System
from . import processes
from .processes import Process

# A launcher inherits the rank that its own launcher gave it, so the first of these that any process has wins.
RANK_VARIABLES = ("LOCAL_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
WORLD_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")
SAME_ON_EVERY_NODE = ("MASTER_PORT", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "PMIX_NAMESPACE")
LOOPBACK = re.compile(r"localhost$|127\.|::1$")
MOST_RANKS = 64


class Rank(NamedTuple):
    process: Process
    env: dict[str, str]


class Job(NamedTuple):
    key: str  # the same on each of its nodes
    ranks: dict[int, Rank]
    world_size: int | None = None
    expected: tuple[int, ...] = ()  # the ranks that were started on this node
    numbered_by_start: bool = False

    @property
    def pids(self) -> list[int]:
        return [rank.process.pid for rank in self.ranks.values()]


class Finder:
    """Groups the node's Python processes into jobs, from one reading of /proc."""

    def __init__(self, system: System) -> None:
        self._system, self._all = system, processes.every(system)
        living = [p for p in self._all.values() if p.state not in processes.DEAD and p.pid != os.getpid()]
        pythons = [p.pid for p in living if processes.is_python(system, p.pid)]
        self._environments = processes.environments(system, pythons)
        self.unreadable = sorted(pythons - self._environments.keys())

    def all_jobs(self) -> list[Job]:
        jobs = self._launched()
        taken = {pid for job in jobs for pid in job.pids}
        others = [pid for pid in self._environments if not taken.intersection(self._lineage(pid))]
        on_gpus = [pid for pid in others if activity.holds_gpu(self._system, pid)]
        # Without a launcher or a GPU, only the library shows a job. Beside a real one, that is a bystander.
        loose = on_gpus if jobs or on_gpus else [pid for pid in others if pid in self._with_torch]
        tops = {self._server_of(pid) for pid in loose}
        outermost = [top for top in sorted(tops) if len(tops.intersection(self._lineage(top))) == 1]
        return jobs + [job for job in map(self._without_launcher, outermost) if taken.isdisjoint(job.pids)]

    def job_of(self, pid: int) -> Job | None:
        """Find the job of a launcher, a rank or a rank's child. None if its processes cannot be read."""
        if pid not in self._all or self._all[pid].state in processes.DEAD:
            raise AgentError(f"there is no process {pid}")
        family = self._family(pid)
        jobs = [job for job in self._launched() if {*self._lineage(pid), *family}.intersection(job.pids)]
        if len(jobs) > 1:
            pids = ", ".join(str(job.pids[0]) for job in jobs)
            raise AgentError(f"process {pid} has started {len(jobs)} jobs; name a rank of one: {pids}")
        pythons = [each for each in family if each in self._environments]
        if jobs or pythons:
            return jobs[0] if jobs else self._without_launcher(self._server_of(pythons[0]))
        if set(self.unreadable).intersection(family) or self._system.readlink(f"/proc/{pid}/exe") is None:
            return None
        raise AgentError(f"process {pid} is no Python program, and has started none")

    @functools.cached_property
    def _with_torch(self) -> set[int]:
        return processes.with_library(self._system, list(self._environments), "libtorch")

    def _lineage(self, pid: int) -> Iterator[int]:
        while pid in self._all:
            yield pid
            pid = self._all[pid].parent

    def _family(self, pid: int) -> list[int]:
        """List a process, and then all that descend from it."""
        return [pid, *(other for other in sorted(self._all) if other != pid and pid in self._lineage(other))]

    def _top_python(self, pid: int) -> int:
        """Climb from a worker to the process that spawned it."""
        while (parent := self._all[pid].parent) in self._environments and parent in self._with_torch:
            pid = parent
        return pid

    def _server_of(self, pid: int) -> int:
        """Climb on from a worker that is alone in its group: what started it may not have loaded torch."""
        top = self._top_python(pid)
        if self._workers(top) == [top] and processes.is_in_group(self._system, top):
            for above in filter(self._environments.__contains__, self._lineage(top)):
                workers = self._workers(above)
                if len(workers) > 1:
                    return above if all(map(self._is_loose, workers)) else top
        return top

    def _is_loose(self, pid: int) -> bool:
        return self._top_python(pid) == pid and "RANK" not in self._environments[pid]

    def _workers(self, top: int) -> list[int]:
        """List the processes that compute, at any depth from `top` down, in the order they started."""
        family = [pid for pid in self._family(top) if pid in self._environments]
        holders = {pid for pid in family if activity.holds_gpu(self._system, pid)}
        # A fork, such as a DataLoader's worker, only inherits its parent's hold on a GPU.
        on_gpus = holders - {p.pid for p in self._all.values() if p.is_fork and p.parent in holders}
        in_groups = {pid for pid in family if processes.is_in_group(self._system, pid)}
        lowest = on_gpus - {above for pid in on_gpus for above in self._lineage(self._all[pid].parent)}
        workers = on_gpus & in_groups or lowest or in_groups or {top}
        return sorted(workers, key=lambda pid: (self._all[pid].started, pid))[:MOST_RANKS]

    def _rank(self, pid: int, top: int) -> Rank:
        """A process that renames itself writes over its variables, so those that it inherited stand in."""
        line = list(self._lineage(pid))
        envs = [self._environments.get(each, {}) for each in line[: line.index(top) + 1]]
        return Rank(self._all[pid], {name: value for env in envs[::-1] for name, value in env.items()})

    def _launched(self) -> list[Job]:
        jobs: list[Job] = []
        pids = list(self._environments)
        for variable in RANK_VARIABLES:
            members: dict[tuple[object, ...], dict[int, Rank]] = {}
            # A rank's DataLoader workers have its variables too, and start later.
            for pid in sorted(pids, key=lambda pid: (self._all[pid].started, pid)):
                env = self._environments[pid]
                if _number(env, variable) is not None:
                    ranks = members.setdefault(self._identity(pid), {})
                    ranks.setdefault(_rank_in(env, variable), Rank(self._all[pid], env))
            jobs += [self._below_servers(self._completed(ranks)) for ranks in members.values()]
            # Neither the ranks' children nor their launchers are ranks of another job.
            taken = {rank.process.pid for ranks in members.values() for rank in ranks.values()}
            above = {pid for each in taken for pid in self._lineage(each)}
            pids = [pid for pid in pids if pid not in above and not taken.intersection(self._lineage(pid))]
        return jobs

    def _identity(self, pid: int) -> tuple[object, ...]:
        env, info = self._environments[pid], self._system.stat(f"/proc/{pid}")
        # Two containers may each meet at their own localhost.
        is_local = LOOPBACK.match(env.get("MASTER_ADDR", "localhost"))
        place = self._system.readlink(f"/proc/{pid}/ns/net") if is_local else env["MASTER_ADDR"]
        return (info and info.st_uid, place, env.get("SLURM_STEP_ID"), *map(env.get, SAME_ON_EVERY_NODE))

    def _completed(self, ranks: dict[int, Rank]) -> Job:
        number, first = min(ranks.items())
        env, parent = first.env, first.process.parent
        world = next(filter(None, (_number(env, name) for name in WORLD_VARIABLES)), None)
        # Under Lightning, the first rank starts the others, and so has none of their variables.
        if env.get("LOCAL_RANK") == "1" and "RANK" not in env and parent in self._environments:
            ranks = {number - 1: Rank(self._all[parent], self._environments[parent]), **ranks}
        key = hashlib.sha256(repr(list(map(env.get, SAME_ON_EVERY_NODE))).encode()).hexdigest()[:12]
        # The variables came with a program's start. If only a fork has them, it has outlived its rank.
        living = [(number, rank) for number, rank in sorted(ranks.items()) if not rank.process.is_fork]
        kept = dict((living or sorted(ranks.items()))[:MOST_RANKS])
        return Job(key, kept, world, _expected(env, number, world))

    def _below_servers(self, job: Job) -> Job:
        """Replace what a launcher started, if that is only a server or a wrapper, by what works below it."""
        below = {number: self._workers(rank.process.pid) for number, rank in job.ranks.items()}
        if len(job.ranks) == 1 and len(next(iter(below.values()))) > 1:
            return self._without_launcher(job.pids[0])
        ranks = {
            number: self._rank(pids[0], job.ranks[number].process.pid)
            for number, pids in below.items()
            if len(pids) == 1 and pids[0] not in job.pids
        }
        return job._replace(ranks={**job.ranks, **ranks})

    def _without_launcher(self, top: int) -> Job:
        """Make a job of a process, or of the ranks below it, which were told their numbers in code."""
        ranks = {number: self._rank(pid, top) for number, pid in enumerate(self._workers(top))}
        return Job(os.urandom(6).hex(), ranks, numbered_by_start=len(ranks) > 1)


def _number(env: dict[str, str], name: str) -> int | None:
    return int(env[name]) if re.fullmatch(r"[0-9]{1,6}", env.get(name, "")) else None


def _rank_in(env: dict[str, str], variable: str) -> int:
    overall = _number(env, "RANK") if variable == "LOCAL_RANK" else None
    return int(env[variable]) if overall is None else overall


def _expected(env: dict[str, str], rank: int, world: int | None) -> tuple[int, ...]:
    local, count = _number(env, "LOCAL_RANK"), _number(env, "LOCAL_WORLD_SIZE")
    if local is not None and count and count <= MOST_RANKS:
        return tuple(range(rank - local, rank - local + count))
    if world and world <= MOST_RANKS and LOOPBACK.match(env.get("MASTER_ADDR", "")):
        return tuple(range(world))
    on_this_node = re.findall(r"[0-9]{1,6}", env.get("SLURM_GTIDS", "")) if "LOCAL_RANK" not in env else []
    return tuple(map(int, on_this_node[:MOST_RANKS]))
