"""Watch the jobs' ranks for some seconds, and leave out the secrets in their variables and code."""

from __future__ import annotations

import base64
import contextlib
import os
import re
import time
import zlib
from typing import Any, Iterator

from .. import forked
from ..errors import AgentError
from ..gpu_operator import nvml_library
from ..probe import activity, host
from ..process import Child, Completed
from ..protocol import SampleRequest
from ..secrecy import MASK, is_secret, masked
from ..system import System
from . import dumps, processes, ras_client, stacks
from .jobs import Finder, Job, Rank
from .stacks import Frame, Place

RATE = 50  # samples a second
SLACK_SECONDS = 4.0  # for py-spy to start and to end
NATIVE_SECONDS = 4.0
SOURCE_SECONDS = 1.0
MOST_PLACES, MOST_JOBS = 8, 8
SOURCE_LIMIT, LONGEST_SOURCE = 4 << 20, 160
KILLED_OR_BLOCKED = r"Out of memory: Kill|oom-kill|blocked for more than"
RECORD = ("record", "--nonblocking", "--idle", "--threads", "--full-filenames", "--format=raw")
_NAMES_A_CHOICE = re.compile(r"_(IFNAME|HCA|LEVEL|DEBUG|SUBSYS|ALGO|PROTO|NET|FAMILY)$")
_STRING_OR_COMMENT = re.compile(r"""("{3}|'{3}|["'])(?:\\.|(?!\1).)*(?:\1|$)|#.*""")


def sample(system: System, request: SampleRequest) -> dict[str, Any]:
    finder, pid = Finder(system), request["pid"]
    jobs = [job for job in [finder.job_of(pid)] if job] if pid else finder.all_jobs()[:MOST_JOBS]
    reply: dict[str, Any] = {"unreadable": bool(finder.unreadable) or bool(pid and not jobs), "jobs": []}
    if not jobs:
        return reply
    with _py_spy(system, request) as py_spy:
        if py_spy is None:
            return {**reply, "needs_py_spy": os.uname().machine}
        watches = {r.process.pid: _Watch(system, r) for job in jobs for r in job.ranks.values()}
        before = [_ask_nccl(system, job) for job in jobs]
        gpus = _watch_all(system, list(watches.values()), py_spy, request["seconds"])
    reply["jobs"] = [_describe(job, watches, gpus) for job in jobs]
    for job, described, (outcome, answers) in zip(jobs, reply["jobs"], before):
        answers += _ask_nccl(system, job)[1] if answers else []
        described.update(ras=outcome, ras_answers=answers, dumps=dumps.of_job(system, job))
    began = min(watch.rank.process.started for watch in watches.values())
    return {**reply, "kernel_log": _kernel_log_since(system, began)}


def _ask_nccl(system: System, job: Job) -> tuple[str, list[str]]:
    try:
        return "answered", [ras_client.ask(system, job)]
    except AgentError as error:
        return str(error), []


@contextlib.contextmanager
def _py_spy(system: System, request: SampleRequest) -> Iterator[str | None]:
    """Yield a path that starts py-spy. One that the controller sent lies in memory, so nothing is written."""
    image = request["py_spy_image"]
    if not image:
        yield request["py_spy"] or system.which("py-spy")
        return
    with open(os.memfd_create("py-spy"), "wb") as written:
        written.write(zlib.decompress(base64.b64decode(image)))
        readable = os.open(f"/proc/self/fd/{written.fileno()}", os.O_RDONLY)  # a file in writing cannot run
    try:
        yield f"/proc/{os.getpid()}/fd/{readable}"
    finally:
        os.close(readable)


class _Watch:
    """Collects what is seen of one rank while it is sampled, and describes that for the reply."""

    def __init__(self, system: System, rank: Rank) -> None:
        self._system, self.rank, self.pid = system, rank, rank.process.pid
        # Where there is no driver to hold open, as under WSL, CUDA's runtime has to do as a sign.
        self.uses_gpu = activity.holds_gpu(system, self.pid) or (
            not system.exists("/dev/nvidia-uvm")
            and bool(processes.with_library(system, [self.pid], "libcudart"))
        )
        self.states: set[str] = set()
        self.wakeups = (0, 0)
        self.places: list[tuple[Place, int]] = []
        self.complaint = ""

    def look(self) -> None:
        process = processes.read(self._system, self.pid)
        self.states.add(process.state if process and process.started == self.rank.process.started else "X")

    def take(self, recording: Completed) -> None:
        self.places = stacks.places_in(recording.stdout).most_common()
        self.complaint = "" if self.places else recording.complaint

    @property
    def stays_in_own_line(self) -> bool:
        return len(self.places) == 1 and self.places[0][0].kind == "own"

    def refine(self, native: str) -> None:
        place, count = self.places[0]
        self.places = [(stacks.refined(place, native, self._source(place.frame), self.uses_gpu), count)]

    def _source(self, frame: Frame) -> str:
        """Read a line of the job's code, as its owner and through its root, which may be a container's."""
        system = self._system
        if frame.file.startswith("<") or processes.UNINTERRUPTIBLE in self.states:
            return ""
        path, owner = processes.path_for(self.pid, frame.file), processes.owner(system, self.pid)

        def read() -> str:
            lines = system.read(path, SOURCE_LIMIT).decode("utf-8", "replace").split("\n")
            return source_line("".join(lines[frame.line - 1 : frame.line])[:1000])

        try:
            return str(forked.run(read, SOURCE_SECONDS, owner))
        except AgentError:
            return ""

    def described(self) -> dict[str, Any]:
        places = [
            {"kind": place.kind, "operation": place.operation, **place.frame._asdict(), "samples": count}
            for place, count in self.places[:MOST_PLACES]
        ]
        for place in places[:1]:
            place["source"] = self._source(self.places[0][0].frame)
        return {
            "pid": self.pid,
            "places": places,
            "wakeups": self.wakeups[0],
            "collective_wakeups": self.wakeups[1],
            "uses_gpu": self.uses_gpu,
            "nccl": _nccl_variables(self.rank.env),
            **self._trouble(),
        }

    def _trouble(self) -> dict[str, str]:
        if self.states & set(processes.DEAD) or any(place.kind == "orphan" for place, _ in self.places):
            return {"trouble": "died"}
        if self.states == {processes.UNINTERRUPTIBLE}:
            function = self._system.value(f"/proc/{self.pid}/wchan") or ""
            return {"trouble": "uninterruptible", "detail": function[:60]}
        if self.states <= set(processes.STOPPED):
            return {"trouble": "stopped"}
        if re.search(r"(?i)permission denied|not permitted|elevated permissions", self.complaint):
            return {"trouble": "denied"}
        # py-spy's own words may quote the command line, so only their kind is passed on.
        return {"trouble": "unreadable", "detail": self.complaint.partition(":")[0]} if self.complaint else {}


def _nccl_variables(env: dict[str, str]) -> dict[str, str]:
    """Keep NCCL's variables, with their values where those are small numbers or known kinds of names."""
    shown = {}
    for name, value in sorted(env.items()):
        if re.fullmatch(r"(TORCH_)?NCCL_\w{1,60}|GLOO_SOCKET_IFNAME", name):
            pattern = r"[\w^=,.:-]{0,60}" if _NAMES_A_CHOICE.search(name) else r"-?\d{0,10}"
            shown[name] = value if re.fullmatch(pattern, value) and not is_secret(name, value) else MASK
    return shown


def source_line(text: str) -> str:
    """Return a line of code without its strings and its comment."""
    if any(text.count(quote * 3) % 2 for quote in "\"'"):  # either side of it may be the string
        return ""
    code = _STRING_OR_COMMENT.sub(lambda found: f"{found[1]}...{found[1]}" if found[1] else "", text)
    return masked(code.strip())[:LONGEST_SOURCE]


def _watch_all(system: System, watches: list[_Watch], py_spy: str, seconds: int) -> list[dict[str, Any]]:
    """Sample every rank at once, without pausing any. Return NVML's GPUs as they were meanwhile."""
    options = ["--output=/dev/stdout", f"--rate={RATE}", f"--duration={seconds}"]
    recorders = [_start(system, [py_spy, *RECORD, f"--pid={each.pid}", *options]) for each in watches]
    end = time.monotonic() + seconds
    before = [processes.wakeups(system, watch.pid) for watch in watches]
    gpus = (
        system.nvml(seconds, nvml_library(system))["gpus"] if any(each.uses_gpu for each in watches) else []
    )
    while True:
        for watch in watches:
            watch.look()
        if time.monotonic() >= end:
            break
        time.sleep(0.1)
    for watch, (main, workers), recorder in zip(watches, before, recorders):
        main_now, workers_now = processes.wakeups(system, watch.pid)
        watch.wakeups = (main_now - main, workers_now - workers)
        watch.take(recorder.finish(max(end + SLACK_SECONDS - time.monotonic(), 0.05), grace=0))
    _look_closer(system, [watch for watch in watches if watch.stays_in_own_line], py_spy)
    return list(gpus)


def _look_closer(system: System, watches: list[_Watch], py_spy: str) -> None:
    """Read native stacks. That pauses a process for a moment, so only those that stand still get it."""
    pausable = [each for each in watches if each.uses_gpu and each.states <= {"R", "S"}]
    natives = {each: _start(system, [py_spy, "dump", "--native", f"--pid={each.pid}"]) for each in pausable}
    end = time.monotonic() + NATIVE_SECONDS
    for watch in watches:
        dump = natives[watch].finish(max(end - time.monotonic(), 0.05), grace=0) if watch in natives else None
        # The first thread is the main one, and the heading before it has the command line.
        threads = re.split(r"(?m)^Thread ", dump.stdout)[1:] if dump and dump.ok else []
        watch.refine(next((thread for thread in threads if "MainThread" in thread), "".join(threads[:1])))


def _start(system: System, argv: list[str]) -> Child:
    try:
        return system.spawn(argv, env={"LC_ALL": "C", "RUST_BACKTRACE": "0"})
    except OSError as error:
        raise AgentError(f"py-spy would not start: {error.strerror}") from None


def _describe(job: Job, watches: dict[int, _Watch], gpus: list[dict[str, Any]]) -> dict[str, Any]:
    ranks = [{"rank": number, **watches[rank.process.pid].described()} for number, rank in job.ranks.items()]
    ranks += [{"rank": number, "trouble": "died"} for number in job.expected if number not in job.ranks]
    return {
        "key": job.key,
        "world_size": job.world_size,
        "numbered_by_start": job.numbered_by_start,
        "ranks": ranks,
        "gpus": [
            {"address": gpu["address"], **(gpu.get("use") or {})}
            for gpu in gpus
            if set(job.pids).intersection(gpu.get("pids") or ())
        ],
    }


def _kernel_log_since(system: System, ticks: int) -> list[str]:
    """What the kernel logged before the job began is no evidence about it."""
    since = ticks / os.sysconf("SC_CLK_TCK")
    lines = host.kernel_log(system, {}, also=KILLED_OR_BLOCKED)["kernel_log"]
    stamps = [re.match(r"\[ *(\d+\.\d+)\]", line) for line in lines]
    return [line for line, stamp in zip(lines, stamps) if not stamp or float(stamp[1]) >= since]
