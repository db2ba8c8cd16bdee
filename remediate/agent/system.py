"""The agent's only I/O. The simulator subclasses it; a scratch root serves tests."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import fnmatch
import importlib.util
import os
import pwd
import shutil
import stat
import sys
import tempfile
import time
from typing import Any, Callable, Iterator, Sequence

from . import forked, mounts
from .errors import AgentError, Locked
from .process import FIRST_ORDINARY_UID, Account, Child, Completed

SAFE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
READ_LIMIT = 16 << 20
CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/run/systemd/container", "/.singularity.d")
LINK_LIMIT = 40
LOCK_ATTEMPTS = 100
NOT_FOUND = 127
SIOCGIFADDR = 0x8915
JOURNALLING = ("xfs", "ext3", "ext4")


class System:
    """Reads, writes and runs on a node. Paths are the node's own; `root` is where they lie here."""

    def __init__(self, root: str = "") -> None:
        self.root = root.rstrip("/")
        self.uid = os.geteuid()

    def locate(self, path: str) -> str:
        return self.root + path

    def may_reboot(self) -> bool:
        """False with a root, which moves only files: commands still run on the machine that holds it."""
        return not self.root

    # Reading

    def read(self, path: str, limit: int = READ_LIMIT) -> bytes:
        # Non-blocking, so that a FIFO in a file's place cannot stall us.
        descriptor = os.open(self.locate(path), os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = b""
            while len(data) < limit:
                chunk = os.read(descriptor, min(limit - len(data), 1 << 17))
                if not chunk:
                    break
                data += chunk
            return data
        finally:
            os.close(descriptor)

    def text(self, path: str) -> str | None:
        """A file's text, or None when it cannot be read. Undecodable bytes survive a round trip."""
        try:
            return self.read(path).decode("utf-8", "surrogateescape")
        except OSError:
            return None

    def value(self, path: str) -> str | None:
        """Read a file that holds one value, as those in sysfs do."""
        text = self.text(path)
        return None if text is None else text.strip()

    def boot_id(self) -> str | None:
        return self.value("/proc/sys/kernel/random/boot_id")

    def in_container(self) -> bool:
        return any(map(self.exists, CONTAINER_MARKS)) or self.exists("/run/secrets/kubernetes.io")

    def listdir(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(self.locate(path)))
        except OSError:
            return []

    def glob(self, pattern: str) -> list[str]:
        found = [""]
        for part in pattern.strip("/").split("/"):
            if not any(sign in part for sign in "*?["):
                found = [f"{folder}/{part}" for folder in found]
                continue
            found = [
                f"{folder}/{name}"
                for folder in found
                for name in fnmatch.filter(self.listdir(folder or "/"), part)
                if part.startswith(".") or not name.startswith(".")
            ]
        return [path for path in found if self.exists(path)]

    def stat(self, path: str, follow: bool = True) -> os.stat_result | None:
        try:
            return os.stat(self.locate(path), follow_symlinks=follow)
        except OSError:
            return None

    def exists(self, path: str) -> bool:
        return self.stat(path) is not None

    def readlink(self, path: str) -> str | None:
        try:
            return os.readlink(self.locate(path))
        except OSError:
            return None

    def resolve(self, path: str, may_enter: Callable[[str], bool]) -> str | None:
        """Follow a path's links, asking before each step. Return None if one is denied, or they loop."""
        resolved, pending, links = "", path.split("/"), 0
        while pending:
            part = pending.pop(0)
            if part == "..":
                resolved = resolved.rpartition("/")[0]
            elif part not in ("", "."):
                if links > LINK_LIMIT or not may_enter(f"{resolved}/{part}"):
                    return None
                target = self.readlink(f"{resolved}/{part}")
                if target is None:
                    resolved = f"{resolved}/{part}"
                else:
                    resolved = "" if target.startswith("/") else resolved
                    pending, links = target.split("/") + pending, links + 1
        return resolved

    def mount_table(self) -> dict[str, mounts.Mount]:
        return mounts.parse(self.text("/proc/mounts") or "")

    def free_bytes(self, path: str) -> int | None:
        try:
            space = os.statvfs(self.locate(path))
        except OSError:
            return None
        return space.f_bavail * space.f_frsize

    def which(self, name: str, path: str | None = None) -> str | None:
        return shutil.which(name, path=path or SAFE_PATH)

    def has_venv(self) -> bool:
        """Debian ships the part of Python that puts pip in an environment as a package of its own."""
        return importlib.util.find_spec("ensurepip") is not None

    def accounts(self) -> list[Account]:
        return [Account(e.pw_name, e.pw_uid, e.pw_gid, e.pw_dir) for e in pwd.getpwall()]

    def people(self) -> list[Account]:
        """List root and the ordinary users, without the system's own accounts."""
        return [each for each in self.accounts() if each.uid == 0 or each.uid >= FIRST_ORDINARY_UID]

    def account(self, who: str | int) -> Account | None:
        """Look an account up by name or uid. Directory services answer this even where they list nobody."""
        try:
            entry = pwd.getpwuid(who) if isinstance(who, int) else pwd.getpwnam(who)
        except KeyError:
            return None
        return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir)

    def environment(self) -> dict[str, str]:
        return dict(os.environ)

    def ssh_connection(self) -> str:
        """Return SSH_CONNECTION, which the controller passes as an argument because sudo drops it."""
        return sys.argv[1] if sys.argv[:1] == ["-c"] and len(sys.argv) > 1 and not self.root else ""

    def ipv4_addresses(self) -> dict[str, str]:
        """Return the first address of each interface that has one."""
        import socket  # only here, as every request pays for this module's imports

        found = {}
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
            for _, name in socket.if_nameindex():
                with contextlib.suppress(OSError):
                    reply = fcntl.ioctl(any_socket, SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
                    found[name] = socket.inet_ntoa(reply[20:24])
        return found

    def interpreter(self) -> str:
        return sys.executable

    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    # Writing

    def trusted_path(self, path: str) -> str:
        """Resolve `path`, refusing any folder or link on the way that an ordinary user controls."""

        def check(step: str) -> bool:
            info = self.stat(step, follow=False)
            if info is None or not (stat.S_ISLNK(info.st_mode) or stat.S_ISDIR(info.st_mode)):
                return True
            open_to_all = stat.S_ISDIR(info.st_mode) and info.st_mode & stat.S_IWOTH
            if info.st_uid not in (0, self.uid) or (open_to_all and not info.st_mode & stat.S_ISVTX):
                raise AgentError(f"will not write {path}: an ordinary user controls {step}")
            return True

        resolved = self.resolve(path, check)
        if resolved is None:
            raise AgentError(f"will not write {path}: its links form a loop")
        return resolved

    def write(self, path: str, data: bytes, mode: int = 0o644, owner: list[int] | None = None) -> None:
        """Replace a file whole or not at all, and make that survive a power cut."""
        path = self.trusted_path(path)
        target = self.locate(path)
        draft = self.draft_of(target)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
                file.flush()
                with contextlib.suppress(PermissionError):  # FAT has neither owners nor modes
                    os.fchmod(file.fileno(), mode)
                    if owner:
                        os.fchown(file.fileno(), *owner)
                _copy_attributes(target, draft)
                self.flush(file.fileno())
            self._checkpoint_for_loader(path)
            with self._replacing(path):
                os.rename(draft, target)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    @contextlib.contextmanager
    def _replacing(self, path: str) -> Iterator[None]:
        """Make the change of a folder's entry last, also for a boot loader."""
        with contextlib.ExitStack() as held:
            # While it is open, the old file keeps its blocks, to which a loader may still be led.
            with contextlib.suppress(OSError):
                held.callback(os.close, os.open(self.locate(path), os.O_RDONLY | os.O_NONBLOCK))
            yield
            self._flush_folder(os.path.dirname(self.locate(path)))
            self._checkpoint_for_loader(path)

    def _checkpoint_for_loader(self, path: str) -> None:
        # Under a root, the filesystem that would freeze is that of the machine which holds it.
        if self.root or not path.startswith("/boot/"):
            return
        mount = mounts.holding(self.mount_table(), path)
        if mount.filesystem in JOURNALLING and not mount.read_only:
            from .checkpoint import checkpoint

            checkpoint(mount.folder, mount.filesystem)

    @staticmethod
    def draft_of(path: str) -> str:
        """Name a file's draft: hidden and with an odd ending, so that no boot tool picks a leftover up."""
        folder, name = os.path.split(path)
        return os.path.join(folder, f".{name}.remediate-draft")

    def remove(self, path: str) -> None:
        """Remove a file, or a folder with all in it."""
        path = self.trusted_path(path)
        target = self.locate(path)
        if os.path.lexists(target):
            with self._replacing(path):
                (shutil.rmtree if os.path.isdir(target) else os.unlink)(target)

    def make_folder(self, path: str, mode: int = 0o755) -> None:
        os.makedirs(self.locate(self.trusted_path(path)), mode, exist_ok=True)

    def copy_folder(self, source: str, path: str) -> None:
        """Copy a folder of the controller's, whose machine this is, to a new one that only we can enter."""
        target = self.locate(self.trusted_path(path))
        self.remove(path)
        os.mkdir(target, 0o700)
        for folder, _, names in os.walk(source):
            inside = os.path.join(target, os.path.relpath(folder, source))
            os.makedirs(inside, 0o700, exist_ok=True)
            for name in names:
                original, copy = os.path.join(folder, name), os.path.join(inside, name)
                info = os.stat(original)
                shutil.copyfile(original, copy)
                os.chmod(copy, info.st_mode & 0o700)
                os.utime(copy, ns=(info.st_atime_ns, info.st_mtime_ns))  # Python's bytecode goes by it

    def flush(self, descriptor: int) -> None:
        os.fsync(descriptor)

    def sync(self) -> None:
        os.sync()
        self._checkpoint_for_loader("/boot/")  # for what other programs wrote, such as an initramfs

    def _flush_folder(self, folder: str) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            self.flush(descriptor)
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def exclusively(self, folder: str) -> Iterator[None]:
        """Keep other agents out of `folder`. The kernel lets go when this process dies."""
        # Whoever can open a file can lock it, so this one is for root alone.
        descriptor = os.open(self.locate(f"{folder}/lock"), os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            for _ in range(LOCK_ATTEMPTS):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.1)
            else:
                raise Locked("a command from an earlier run is still at work on this node")
            yield
        finally:
            os.close(descriptor)

    # Processes

    def each_in_time(
        self, work: Callable[[Any], Any], items: Sequence[Any], seconds: float, account: Account | None = None
    ) -> list[Any]:
        """Return `work(item)` for each item, or None where that hung, as a read on a dead server does."""
        return forked.each(work, items, seconds, account)

    def spawn(
        self,
        argv: list[str],
        account: Account | None = None,
        env: dict[str, str] | None = None,
        stdin: str = "",
        cwd: str = "/",
    ) -> Child:
        """Start a program with `env` added. Another account gets nothing of our own environment."""
        if account is None or account.uid == self.uid:
            account, inherited = None, self.environment()
        else:
            inherited = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
        return Child(argv, {**inherited, "PATH": SAFE_PATH, **(env or {})}, stdin, account, cwd)

    def run(
        self,
        argv: list[str],
        timeout: float = 30,
        account: Account | None = None,
        env: dict[str, str] | None = None,
        stdin: str = "",
    ) -> Completed:
        try:
            child = self.spawn(argv, account, {"LC_ALL": "C", **(env or {})}, stdin)
        except OSError as error:
            return Completed(NOT_FOUND, "", f"{argv[0]}: {error.strerror}")
        return child.finish(timeout)

    def run_with_overlay(
        self, argv: list[str], folder: str, files: dict[str, str], timeout: float, env: dict[str, str]
    ) -> Completed:
        """Run a program that sees `files` added to `folder`, while no other process does."""
        with tempfile.TemporaryDirectory(prefix="remediate-", dir="/run") as scratch:
            view = os.path.join(scratch, "view")
            shutil.copytree(self.locate(folder), view, symlinks=True)
            for path, content in files.items():
                target = os.path.join(view, os.path.relpath(path, folder))
                os.makedirs(os.path.dirname(target), exist_ok=True)
                with open(target, "x", encoding="utf-8", errors="surrogateescape") as file:
                    file.write(content)
            script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
            private = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script, "sh"]
            return self.run([*private, view, self.locate(folder), *argv], timeout, env=env)

    def nvml(self, timeout: float, library: str | None) -> dict[str, Any]:
        """Read NVML, through the `library` at that path, or else the system's."""
        from . import nvml

        return nvml.read_with_deadline(timeout, library or nvml.LIBRARY)


def _copy_attributes(source: str, destination: str) -> None:
    """Carry over the SELinux label and access list of the file being replaced."""
    try:
        for name in os.listxattr(source):
            os.setxattr(destination, name, os.getxattr(source, name))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTSUP, errno.EPERM, errno.EACCES):
            raise
