"""Run a function in a fork: as another account, and with a deadline that a hung mount cannot defeat."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import select
import signal
import threading
import time
from typing import Any, Callable, Sequence

from .errors import AgentError
from .process import OUTPUT_LIMIT, Account

NO_ANSWER = "no usable answer"  # the fork died, or said too much
MOST_THREADS = 64
# /proc/PID/cmdline, environ and maps wait for a lock that a thread stuck in the kernel may hold.
MEMORY_SECONDS = 2.0
REPLY_SECONDS = 5.0


def run(work: Callable[[], Any], seconds: float, account: Account | None = None) -> Any:
    """Return what `work` returns, which must fit in JSON. Only root can name another account."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            _serve(work, account, writer)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        reply = _receive(reader, time.monotonic() + seconds)
    finally:
        os.close(reader)
        os.kill(pid, signal.SIGKILL)
        _reap(pid)
    if "error" in reply:
        raise AgentError(reply["error"])
    return reply["value"]


def each(
    work: Callable[[Any], Any], items: Sequence[Any], seconds: float, account: Account | None = None
) -> list[Any]:
    """Return `work(item)` for each item, or None where that hung or failed.

    The items share a fork and a deadline, but have a thread each, so one that hangs hides no other.
    """
    results: list[Any] = [None] * len(items)
    for start in range(0, len(items), MOST_THREADS):
        batch = slice(start, start + MOST_THREADS)
        in_threads = functools.partial(_in_threads, work, items[batch], seconds)
        with contextlib.suppress(AgentError, OSError):
            results[batch] = run(in_threads, seconds + REPLY_SECONDS, account)
    return results


def _in_threads(work: Callable[[Any], Any], items: Sequence[Any], seconds: float) -> list[Any]:
    results: list[Any] = [None] * len(items)

    def take(at: int) -> None:
        results[at] = work(items[at])

    threads = [threading.Thread(target=take, args=(at,)) for at in range(len(items))]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return results


def _serve(work: Callable[[], Any], account: Account | None, writer: int) -> None:
    # A fork that is stuck in the kernel must not hold our connection open.
    os.dup2(writer, 3)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    os.closerange(4, 1024)
    try:
        if account:
            os.setgroups(os.getgrouplist(account.name, account.gid))
            os.setgid(account.gid)
            os.setuid(account.uid)
        reply = {"value": work()}
    except (AgentError, OSError) as error:
        reply = {"error": getattr(error, "strerror", None) or str(error)}
    with open(3, "w") as pipe:
        pipe.write(json.dumps(reply) + "\n")


def _receive(reader: int, deadline: float) -> Any:
    data = b""
    while not data.endswith(b"\n"):
        if not select.select([reader], [], [], max(deadline - time.monotonic(), 0))[0]:
            return {"error": "no answer in time"}
        chunk = os.read(reader, 1 << 16)
        data += chunk
        if not chunk or len(data) > OUTPUT_LIMIT:
            return {"error": NO_ANSWER}
    return json.loads(data)


def _reap(pid: int) -> None:
    """Wait for the fork to end, but briefly: one that is stuck on a dead server cannot."""
    for _ in range(100):
        if os.waitpid(pid, os.WNOHANG)[0]:
            return
        time.sleep(0.001)
