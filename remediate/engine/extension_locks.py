"""Remove the stale locks of torch's extension builds."""

from remediate.diagnosis.extension_locks import describe
from remediate.engine.agent_client import AgentClient
from remediate.model.extension_locks import ExtensionLock
from remediate.model.findings import Finding
from remediate.model.record import Record
from remediate.model.snapshot import Snapshot


class _Removal(Record):
    extension_locks: tuple[ExtensionLock, ...]


def remove_stale(client: AgentClient, snapshot: Snapshot) -> list[Finding]:
    """Cured findings for the locks that were removed, and others for those that were left."""
    paths = [lock.path for lock in snapshot.extension_locks if lock.removable]
    tried = client.fetch(_Removal, "remove_locks", {"paths": paths}).extension_locks if paths else ()
    return describe([*tried, *(lock for lock in snapshot.extension_locks if not lock.removable)])
