"""Run the verifier on a node, for a deploy or for `remediate verify`."""

from collections.abc import Callable

from remediate.agent.protocol import VerifyRequest
from remediate.engine.agent_client import AgentClient
from remediate.engine.view import NodeView
from remediate.model import Settings, Verification
from remediate.planning import verify_policy


def measure(
    client: AgentClient, view: NodeView, settings: Settings, log: Callable[[str], None], extra: VerifyRequest
) -> Verification:
    """Verify the node, or say why it cannot be. The keys of `extra` win over the settings."""
    snapshot = view.recent_snapshot()
    obstacle = verify_policy.obstacle(snapshot, settings)
    if obstacle:
        return verify_policy.not_run(snapshot, settings, obstacle)
    request = verify_policy.request(snapshot, settings)
    for gpu in request["gpus"]:
        if gpu["display"]:
            log(f"warning: {gpu['address']} drives a display, which may freeze if the test hangs")
    result = client.verify({**request, **extra})
    if result.result == "fail":
        view.probe()  # the failure may have left faults in the kernel's log
    return result
