"""This machine as a node: the agent answers in our own process, with the user's own rights."""

from remediate.agent import bundle
from remediate.agent.main import reply_to
from remediate.agent.system import System
from remediate.engine.agent_client import AgentClient


class InProcess:
    def exchange(self, program: str, timeout: float) -> tuple[str, str]:
        """The agent's own steps all have deadlines, so `timeout` needs no enforcing."""
        return reply_to(System(), bundle.argument_of(program)), ""

    def reconnect(self) -> None:
        """There is no connection to lose."""


def this_machine() -> AgentClient:
    return AgentClient(InProcess())
