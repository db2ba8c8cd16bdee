"""What the probe read of NCCL's settings."""

from remediate.model.record import Record


class NamedFile(Record):
    """A topology or graph file that a setting points to."""

    exists: bool
    gpus: int = 0


class NcclState(Record):
    files: dict[str, str] = {}  # /etc/nccl.conf and the containers' env file, whole
    private: bool = False  # ordinary users cannot read /etc/nccl.conf
    user_files: dict[str, str] = {}  # each ~/.nccl.conf, with other lines than NCCL's left blank
    exports: dict[str, dict[str, str]] = {}  # by the login script that sets them
    named_files: dict[str, NamedFile] = {}
    shm_bytes: int | None = None  # free in the node's own /dev/shm
