"""Requests to the agent on one node, and its replies, which are never trusted."""

import json
import re
import secrets
from typing import Any, Protocol, TypeVar
from urllib.parse import unquote

from pydantic import BaseModel, ValidationError

from remediate.agent import bundle
from remediate.agent.main import REPLY_MARK
from remediate.model.record import Record
from remediate.model.snapshot import Snapshot

REPLY_LIMIT = 16 << 20
Model = TypeVar("Model", bound=BaseModel)


class NodeError(Exception):
    """A request failed. `cause` names the finding that it becomes."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Unreachable(NodeError):
    def __init__(self, message: str) -> None:
        super().__init__("unreachable", message)


class RebootTimeout(Unreachable):
    """We have waited for it as long as we may."""


class CommandResult(Record):
    status: int | None
    stdout: str
    stderr: str


class Transport(Protocol):
    def exchange(self, program: str, timeout: float) -> tuple[str, str]:
        """Start the agent as root with `program` on its input; return its output and its errors."""

    def reconnect(self) -> None: ...


class AgentClient:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        # Variables for the commands of a change that names them. Unlike a step's own, no journal has them.
        self.secrets: dict[str, str] = {}

    def request(self, action: str, arguments: dict[str, Any], timeout: float = 120) -> Any:
        nonce = secrets.token_hex(8)
        request = {"action": action, "arguments": arguments, "nonce": nonce}
        asked = json.dumps(arguments) if action == "apply" and self.secrets else ""
        environment = {name: value for name, value in self.secrets.items() if name in asked}
        program = bundle.program("main:serve", request, action == "probe", environment)
        output, errors = self.transport.exchange(program, timeout)
        if len(output) > REPLY_LIMIT:
            raise NodeError(
                "bad-reply", f"the node's reply is larger than the limit of {REPLY_LIMIT >> 20} MiB"
            )
        _, mark, rest = output.rpartition(f"{REPLY_MARK}{nonce} ")
        if not mark:
            raise _explain_silence(errors or output)
        try:
            reply = json.loads(rest.partition("\n")[0])
            if "error" in reply:
                raise NodeError(str(reply["kind"])[:40], self._masked(str(reply["error"]))[:4000])
            return reply["value"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise NodeError("bad-reply", f"the node's reply to `{action}` is malformed") from None

    def _masked(self, message: str) -> str:
        pieces = {piece for address in self.secrets.values() for piece in _confidential_parts(address)}
        for piece in sorted(pieces, key=len, reverse=True):
            message = message.replace(piece, "****")
        return message

    def fetch(
        self, model: type[Model], action: str, arguments: dict[str, Any], timeout: float = 120
    ) -> Model:
        try:
            return model.model_validate(self.request(action, arguments, timeout))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:100]
            raise NodeError(
                "bad-reply", f"the node's reply to `{action}` is malformed at {where}: {first['msg']}"
            ) from None

    def probe(self, nvml_seconds: float) -> Snapshot:
        return self.fetch(Snapshot, "probe", {"nvml_seconds": nvml_seconds}, 120 + nvml_seconds)


def _confidential_parts(address: str) -> set[str]:
    """What may be a credential in a URL: its login, its query, and a token in its path."""
    login, _, rest = address.partition("://")[2].rpartition("@")
    path, _, query = rest.partition("/")[2].partition("?")
    parts = {*login.split(":", 1), query, *re.findall(r"[^/]{16,}", path)}
    return (parts | set(map(unquote, parts))) - {""}


def _explain_silence(said: str) -> NodeError:
    tail = " ".join(said.strip().splitlines()[-3:])[-400:]
    for cause in ("no-python", "no-root"):
        if f"remediate-{cause}: " in said:
            return NodeError(cause, said.rpartition(f"remediate-{cause}: ")[2].strip()[:400])
    if "sudo:" in said or "sudoers" in said:
        return NodeError("no-root", tail)
    return NodeError("bad-reply", f"the agent gave no reply{': ' + tail if tail else ''}")
