"""Errors that the agent reports to the controller by kind."""

from .causes import Cause


class AgentError(Exception):
    """A request could not be carried out. The message names the cause."""

    kind: Cause = "failed"


class Conflict(AgentError):
    """Someone else changed a file in a way that we cannot keep."""

    kind = "conflict"


class JournalDamaged(AgentError):
    kind = "journal-damaged"


class Locked(AgentError):
    kind = "locked"
