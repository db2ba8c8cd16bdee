"""Child processes that can never block the agent: every read and every wait has a deadline."""

from __future__ import annotations

import contextlib
import os
import resource
import select
import signal
import subprocess
import time
from typing import Any, NamedTuple

from .secrecy import masked

OUTPUT_LIMIT = 16 << 20
ERROR_TAIL = 16 << 10
KILL_GRACE_SECONDS = 3.0
FIRST_ORDINARY_UID = 1000
NOBODY = 65534


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str


class Completed(NamedTuple):
    status: int | None  # None: it ran past its deadline
    stdout: str = ""
    stderr: str = ""

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def complaint(self) -> str:
        ending = "timed out" if self.status is None else f"exit status {self.status}"
        said = masked((self.stderr.strip() or self.stdout.strip())[-ERROR_TAIL:])[-600:]
        return f"{ending}: {said}" if said else ending


class Child:
    """A process in a session of its own, with its standard input fed in the background of each read."""

    def __init__(
        self,
        argv: list[str],
        env: dict[str, str],
        stdin: str = "",
        account: Account | None = None,
        cwd: str = "/",
    ) -> None:
        groups = os.getgrouplist(account.name, account.gid) if account else []

        def enter() -> None:
            if account and account.uid == NOBODY:  # it stands in for root, whom no such limit binds
                with contextlib.suppress(OSError, ValueError):
                    resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
            if account:
                os.setgroups(groups)
                os.setgid(account.gid)
                os.setuid(account.uid)
            # After the drop: root may not be able to enter a home on NFS.
            try:
                os.chdir(cwd)
            except OSError:
                os.chdir("/")

        pipe = subprocess.PIPE
        started: Any = subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True, preexec_fn=enter
        )
        self._process = started
        self._input = self._process.stdin.fileno()
        self._output = self._process.stdout.fileno()
        self._readers = [self._output, self._process.stderr.fileno()]
        os.set_blocking(self._input, False)
        self._unsent = memoryview(stdin.encode("utf-8", "surrogateescape"))
        self._stdout = bytearray()
        self._stderr = b""
        self._awaits_prompt = False
        if not self._unsent:
            self._process.stdin.close()

    @property
    def stderr(self) -> str:
        """The end of what it has written to standard error."""
        return self._stderr.decode("utf-8", "replace")

    def await_prompt(self) -> None:
        """Hold its input back until it has written to standard output."""
        self._awaits_prompt = True

    def read_line(self, timeout: float) -> str | None:
        """The next line of output, "" at its end, or None when none came in time."""
        deadline = time.monotonic() + timeout
        while b"\n" not in self._stdout and self._output in self._readers:
            if not self._pump(deadline):
                return None
        end = self._stdout.find(b"\n") + 1 or len(self._stdout)
        line = self._stdout[:end].decode("utf-8", "replace")
        del self._stdout[:end]
        return line

    def finish(self, timeout: float, grace: float = KILL_GRACE_SECONDS) -> Completed:
        """Wait for the end and return the unread output. A child that outlasts `timeout` is killed."""
        deadline = time.monotonic() + timeout
        while self._process.poll() is None and time.monotonic() < deadline:
            if self._readers:
                self._pump(min(deadline, time.monotonic() + 0.1))
            else:
                time.sleep(0.001)
        status = self._process.poll()
        # A daemon that the child started may hold the pipes open, so take only what is there.
        while self._readers and time.monotonic() < deadline and self._pump(time.monotonic() + 0.02):
            pass
        if status is None:
            self.kill(grace)
        self._close()
        return Completed(status, self._stdout.decode("utf-8", "surrogateescape"), self.stderr)

    def kill(self, grace: float = KILL_GRACE_SECONDS) -> bool:
        """Kill its whole session. False when it would not die: it is stuck inside the kernel."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._close()
        try:
            self._process.wait(grace)
        except subprocess.TimeoutExpired:
            return False
        return True

    def _close(self) -> None:
        self._readers = []
        self._unsent = memoryview(b"")
        for pipe in self._process.stdin, self._process.stdout, self._process.stderr:
            pipe.close()

    def _pump(self, deadline: float) -> bool:
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            return False
        writers = [self._input] if self._unsent and not self._awaits_prompt else []
        readable, writable, _ = select.select(self._readers, writers, [], remaining)
        if writable:
            self._feed()
        for descriptor in readable:
            chunk = os.read(descriptor, 1 << 16)
            if not chunk:
                self._readers.remove(descriptor)
            elif descriptor != self._output:
                self._stderr = (self._stderr + chunk)[-ERROR_TAIL:]
            else:
                self._awaits_prompt = False
                self._stdout += chunk
                del self._stdout[:-OUTPUT_LIMIT]
        return bool(readable or writable)

    def _feed(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._input, self._unsent[: 1 << 16]) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        if not self._unsent:
            self._process.stdin.close()
