"""One process's NCCL log: the only place where NCCL names its transport, and the reason for an error."""

from __future__ import annotations

import re

_TRANSPORT = re.compile(r" via ((?:P2P|SHM|NET|COLLNET)/(?:direct pointer|[A-Za-z_]+))")
_WARNING = re.compile(r"(\S+ NCCL WARN .*)")


class NcclLog:
    def __init__(self, path: str) -> None:
        self.path = path
        self._offset = 0
        self._text = ""

    @property
    def settings(self) -> dict[str, str]:
        """The variables that make NCCL log here. They win over nccl.conf, whose other lines still apply."""
        return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": self.path}

    def catch_up(self) -> bool:
        """Read what is new. True if there was any."""
        try:
            with open(self.path, "rb") as file:
                file.seek(self._offset)
                new = file.read()
        except OSError:
            return False
        self._offset += len(new)
        self._text += new.decode("utf-8", "replace")
        return bool(new)

    def forget(self) -> None:
        """Drop the last communicator's lines."""
        self.catch_up()
        self._text = ""

    @property
    def started(self) -> bool:
        """Until then NCCL loads its kernels, silently and for up to minutes, and has moved no data."""
        return "Init START" in self._text or self.connected

    @property
    def connected(self) -> bool:
        return "Init COMPLETE" in self._text or bool(self.transports)

    @property
    def transports(self) -> set[str]:
        return set(_TRANSPORT.findall(self._text))

    @property
    def warnings(self) -> list[str]:
        return _WARNING.findall(self._text)
