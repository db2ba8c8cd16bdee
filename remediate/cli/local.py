"""This machine as a node: the agent answers in our own process, with the user's own rights."""

from remediate.agent import bundle
from remediate.agent.main import reply_to
from remediate.agent.system import System
from remediate.engine.agent_client import AgentClient


class InProcess:
    def exchange(self, program: str, timeout: float) -> tuple[str, str]:
        """Answer in this process. The agent's own steps have deadlines, so `timeout` is not needed."""
        return reply_to(System(), bundle.argument_of(program)), ""

    def reconnect(self) -> None:
        """Do nothing, as there is no connection to lose."""


def this_machine() -> AgentClient:
    return AgentClient(InProcess())
