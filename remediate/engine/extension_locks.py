"""Remove the stale locks of torch's extension builds."""

from remediate.diagnosis.extension_locks import describe
from remediate.engine.agent_client import AgentClient
from remediate.model import Finding, Snapshot


def remove_stale(client: AgentClient, snapshot: Snapshot) -> list[Finding]:
    """Remove the stale locks. Return cured findings for them, and open ones for the locks that stay."""
    paths = [lock.path for lock in snapshot.extension_locks if lock.removable]
    tried = client.remove_locks(paths) if paths else []
    return describe([*tried, *(lock for lock in snapshot.extension_locks if not lock.removable)])
