"""The processes that touch the GPUs, and every deadline that they work under."""

from __future__ import annotations

import itertools
import math
import os
import time
from typing import Any, Callable

from .channel import Channel
from .devices import Devices
from .gpu_process import Member
from .nccl_log import NcclLog

POLL_SECONDS = 0.25
# NCCL can be silent for long while it sets a communicator up, before any data moves.
CONNECTING_STALLS = 6
# Once a node has hung its result is known, so other pairs get little time and less patience.
AFTER_HANG_SECONDS = 6.0
LATER_STALL_SECONDS = 2.0
AFTER_CRASH_SECONDS = 60.0
CRASH_LIMIT = 12
# Closing healthy CUDA contexts takes seconds on a large node.
EXIT_SECONDS = 30.0
LAST_EXIT_SECONDS = 3.0


class Stopped(Exception):
    """A call got no proper reply. `how` is hang, crash, error, or late when time for more checks ran out."""

    def __init__(self, how: str, text: str, under_way: bool = False) -> None:
        super().__init__(text)
        self.how, self.text, self.under_way = how, text, under_way


class Crew:
    def __init__(
        self, devices: Devices, channel: Channel, stall_seconds: float, startup_seconds: float
    ) -> None:
        self._devices, self._channel = devices, channel
        self._stall_seconds, self._startup_seconds = stall_seconds, startup_seconds
        self._members: dict[int | None, Member] = {}
        self._serials = itertools.count()
        self._cutoff = math.inf
        self._crashes = 0
        self._wedged = False

    @property
    def spent(self) -> bool:
        """Whether to start nothing more."""
        return self._wedged or self._crashes >= CRASH_LIMIT or self._devices.now() >= self._cutoff

    def new_path(self, name: str) -> str:
        return os.path.join(self._channel.scratch, f"{name}-{next(self._serials)}")

    def hire(self, posts: list[int | None]) -> list[Member]:
        """A process for each post: a GPU's rank, or None for the one that uses all GPUs. Never both kinds."""
        self.dismiss([member for post, member in self._members.items() if (post is None) != (None in posts)])
        if self._wedged:
            raise Stopped("late", "an earlier process still holds the GPUs")
        for post in posts:
            if post not in self._members:
                log = NcclLog(self.new_path("nccl"))
                self._members[post] = Member(self._devices, log, self._channel.descriptor)
        return [self._members[post] for post in posts]

    def dismiss(self, members: list[Member] | None = None) -> None:
        leaving = list(self._members.values()) if members is None else members
        self._members = {post: member for post, member in self._members.items() if member not in leaving}
        for member in leaving:
            member.kill()
        if not self._await_end(leaving):
            self._wedged = True
            self._channel.send("wedged")
        for member in leaving:
            member.connection.close()

    def note_failure(self, status: str) -> None:
        """Bound what is still to come."""
        if status == "hang":
            allowance = max(AFTER_HANG_SECONDS, self._stall_seconds * 0.6)
            if self._cutoff > self._devices.now() + allowance:
                later = max(LATER_STALL_SECONDS, self._stall_seconds / 5)
                self._stall_seconds = min(self._stall_seconds, later)
        else:
            allowance = AFTER_CRASH_SECONDS
            self._crashes += 1
        self._cutoff = min(self._cutoff, self._devices.now() + allowance)

    def ask(
        self,
        calls: dict[Member, dict[str, Any]],
        function: Callable[..., dict[str, Any]],
        starting: bool = False,
        nccl: bool = False,
    ) -> list[dict[str, Any]]:
        """Have each member call `function` with its arguments, and wait for them all."""
        for member, arguments in calls.items():
            member.send(function, arguments)
        replies: dict[Member, dict[str, Any]] = {}
        began = progressed = self._devices.now()
        while len(replies) < len(calls):
            waiting = {member.connection: member for member in calls if member not in replies}
            ready = [waiting[each] for each in self._devices.wait(list(waiting), POLL_SECONDS)]
            arrived = {member: member.receive() for member in ready}
            now = self._devices.now()
            logged = [member.log.catch_up() for member in calls] if nccl else []
            if any(logged) and now - began < self._startup_seconds:
                progressed = now
            connecting = nccl and not all(member.log.connected for member in calls)
            replies.update(self._accept(arrived, list(calls), connecting))
            if ready:
                continue
            self._channel.send("waiting")
            limit = self._stall_seconds * (CONNECTING_STALLS if connecting else 1)
            limit = self._startup_seconds if starting else limit
            if now - progressed >= limit and not (connecting and self._cutoff < math.inf):
                raise Stopped("hang", f"no progress for {limit:g} s" + " while NCCL started" * connecting)
            if now >= self._cutoff:
                raise Stopped("late", "left out after an earlier failure")
        return [replies[member] for member in calls]

    def _accept(
        self, arrived: dict[Member, dict[str, Any] | None], members: list[Member], connecting: bool
    ) -> dict[Member, dict[str, Any]]:
        replies = {member: reply for member, reply in arrived.items() if reply is not None}
        dead = [member for member in arrived if member not in replies]
        errors = [reply for reply in replies.values() if "error" in reply]
        if not dead and not errors:
            return replies
        warnings = list(dict.fromkeys(line for member in members for line in member.log.warnings))[-3:]
        if dead:
            self._await_end(dead)
            raise Stopped("crash", "; ".join([dead[0].ending, *warnings]))
        under_way = errors[0]["from_runtime"] and not connecting
        raise Stopped("error", "; ".join([errors[0]["error"], *warnings]), under_way)

    def _await_end(self, members: list[Member]) -> bool:
        spoke = self._devices.now()
        deadline = max(min(spoke + EXIT_SECONDS, self._cutoff + LAST_EXIT_SECONDS), spoke + LAST_EXIT_SECONDS)
        while not all(member.ended() for member in members):
            now = self._devices.now()
            if now >= deadline:
                return False
            if now - spoke >= POLL_SECONDS:
                self._channel.send("waiting")
                spoke = now
            time.sleep(0.002)
        return True
