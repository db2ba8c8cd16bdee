"""The controller's side of the fork server. It waits through gevent, for greenlets and threads alike."""

import atexit
import errno
import importlib.util
import os
import pathlib
import pickle
import socket
import subprocess
import sys
import tempfile

import gevent.socket

from remediate.agent import bundle
from remediate.agent.process import ERROR_TAIL, Completed
from remediate.agent.verifier import tasks
from remediate.sim.gpus.rig import Rig
from remediate.sim.network import are_cut_off

# A modelled hang takes no time, so only a fault of our own could keep a worker silent for this long.
PATIENCE_SECONDS = 600
_NODE_SETTINGS = ("NCCL_", "CUDA_", "LD_PRELOAD")


class _Server:
    def __init__(self) -> None:
        self.control, self._theirs = socket.socketpair()
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the server
        self._process: subprocess.Popen[bytes] | None = None

    def launch(self) -> None:
        env = {name: value for name, value in os.environ.items() if not name.startswith(_NODE_SETTINGS)}
        project = str(pathlib.Path(__file__).parents[3])
        start = f"import sys; sys.path[0] = {project!r}; from remediate.sim.gpus.server import serve; serve()"
        with self._theirs:
            self._theirs.setblocking(True)
            self._process = subprocess.Popen(
                [sys.executable, "-c", start],
                stdin=self._theirs.fileno(),
                stdout=self.errors,
                stderr=self.errors,
                env={**env, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
                start_new_session=True,
            )
        atexit.register(self.stop)

    @property
    def dead(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self.control.close()
        self.errors.close()


_server: _Server | None = None


class Worker:
    """Answers as `remediate.agent.process.Child` does, but on modelled time: it ignores deadlines."""

    def __init__(self, line: socket.socket, server: _Server, unkillable: bool) -> None:
        line.settimeout(PATIENCE_SECONDS)
        self._line, self._server, self._unkillable = line, server, unkillable
        self._stream = line.makefile("rb")

    @property
    def stderr(self) -> str:
        descriptor = self._server.errors.fileno()
        start = max(0, os.fstat(descriptor).st_size - ERROR_TAIL)
        return os.pread(descriptor, ERROR_TAIL, start).decode("utf-8", "replace")

    def await_prompt(self) -> None:
        """It has its job already."""

    def read_line(self, timeout: float) -> str | None:
        try:
            return self._stream.readline().decode()
        except TimeoutError:
            return None
        except ConnectionError:
            return ""

    def finish(self, timeout: float) -> Completed:
        unread = "".join(iter(lambda: self.read_line(timeout) or "", ""))
        self.kill()
        return Completed(0, unread, self.stderr)

    def kill(self) -> bool:
        """Close the worker's line, which ends it and its children."""
        self._stream.close()
        self._line.close()
        return not self._unkillable


def start_worker(stdin: str, env: dict[str, str], rig: Rig, unkillable: bool = False) -> Worker:
    """Stand in for `PYTHON -c BOOTSTRAP` fed with the worker's program."""
    global _server
    job = bundle.argument_of(stdin)
    if tasks.needs_torch(job["checks"]) and importlib.util.find_spec("torch") is None:
        raise FileNotFoundError(errno.ENOENT, "simulated GPUs need torch, which only the full install has")
    if job["meeting"]:
        rig = rig.in_meeting(are_cut_off(job["meeting"]["host"], job["meeting"]["address"]))
    server = _server
    if server is None or server.dead:
        # Published first: launching lets other greenlets run, and their requests can queue meanwhile.
        server = _server = _Server()
        server.launch()
    settings = {name: value for name, value in env.items() if name.startswith(_NODE_SETTINGS)}
    ours, theirs = gevent.socket.socketpair()
    with theirs:
        gevent.socket.wait_write(server.control.fileno())
        socket.send_fds(server.control, [b"w"], [theirs.fileno()])
    ours.sendall(pickle.dumps((job, settings, rig)))
    return Worker(ours, server, unkillable)
