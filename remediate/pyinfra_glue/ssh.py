"""Host keys and ssh's settings, as ssh treats them. pyinfra takes any new key, and reads few of ssh's files.

`ssh -G` says which settings hold for a host. The key is judged before any password or command is sent.
"""

import base64
import contextlib
import fnmatch
import functools
import hmac
import os
import pwd
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from paramiko import HostKeys, MissingHostKeyPolicy, PKey, Transport
from pyinfra import logger
from pyinfra.api.exceptions import ConnectError
from pyinfra.connectors.ssh import SSHConnector
from pyinfra.connectors.sshuserclient import SSHClient

from remediate.pyinfra_glue import jump_hosts

CERTIFICATE = "-cert-v01@openssh.com"
# pyinfra's arguments to SSHClient.connect. A jump host gets only the first.
CONFIG, FILE, STRICT = (
    f"_pyinfra_ssh_{name}" for name in ("config_file", "known_hosts_file", "strict_host_key_checking")
)


class DerivedConfig(str):
    """The path of a file that gives pyinfra some options on top of a configuration. ssh takes them apart."""

    base: str | None
    options: list[str]


class KnownKey(NamedTuple):
    marker: str  # none, @cert-authority or @revoked
    kind: str
    key: str


class HostKeyError(ConnectError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"SSH host key error ({problem})")


@functools.cache
def patch_pyinfra() -> None:
    """Hold every connection, a jump host's too, to `HostKeyPolicy`, and close those that lead nowhere."""
    arguments_of = SSHConnector.make_paramiko_kwargs
    open_connection, open_tunnel = SSHClient.connect, SSHClient.gateway

    def make_paramiko_kwargs(connector: SSHConnector) -> dict[str, Any]:
        # pyinfra's default would pass for the user's choice.
        return {**arguments_of(connector), STRICT: connector.host.data.get("ssh_strict_host_key_checking")}

    def connect(client: SSHClient, hostname: str, **options: Any) -> None:
        policy = HostKeyPolicy(_ask_ssh("-G", *_ssh_arguments(options), "--", hostname))

        def transport_for(sock: Any, **settings: Any) -> Transport:
            client.set_missing_host_key_policy(policy)
            transport = Transport(sock, **settings)
            transport.get_security_options().key_types = policy.preferred(transport.preferred_keys)
            return transport

        # With no key on its own file, paramiko asks the policy about each.
        ours = {FILE: os.devnull, STRICT: "yes", "transport_factory": transport_for}
        try:
            open_connection(client, hostname, **{**options, **ours})
        except HostKeyError:
            jump_hosts.close(client.get_transport())
            raise

    def gateway(client: SSHClient, *arguments: Any, **options: Any) -> Any:
        try:
            return open_tunnel(client, *arguments, **options)
        except BaseException:  # each poll of a node that is down would leak the jump host's connection
            jump_hosts.close(client.get_transport())
            raise

    SSHClient.gateway = gateway  # type: ignore[assignment, method-assign]
    SSHConnector.make_paramiko_kwargs = make_paramiko_kwargs  # type: ignore[assignment, method-assign]
    SSHClient.connect = connect  # type: ignore[assignment, method-assign]


def _ssh_arguments(options: dict[str, Any]) -> list[str]:
    """Spell what pyinfra was told about a connection as ssh's options."""
    config = options.get(CONFIG)
    more = config.options if isinstance(config, DerivedConfig) and STRICT in options else []
    if isinstance(config, DerivedConfig):
        config = config.base
    own = Path("~/.ssh/config").expanduser()
    if not config and Path.home() != Path(pwd.getpwuid(os.getuid()).pw_dir) and own.exists():
        config = own  # pyinfra goes by $HOME, and ssh does not
    given = {
        "Port": options.get("port"),
        "User": options.get("username"),
        "StrictHostKeyChecking": options.get(STRICT),
        "UserKnownHostsFile": options.get(FILE) and f'"{options[FILE]}"',
    }
    settings = [*(f"{name}={value}" for name, value in given.items() if value), *more]
    return [*([f"-F{config}"] if config else []), *(f"-o{each}" for each in settings)]


@functools.cache
def _ask_ssh(*arguments: str) -> dict[str, str]:
    try:
        done = subprocess.run(["ssh", "-T", *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        raise HostKeyError("ssh is needed to tell which keys to trust; install OpenSSH's client") from None
    if done.returncode:
        raise HostKeyError(f"ssh cannot read its settings: {os.fsdecode(done.stderr).strip()[-300:]}")
    lines = (line.partition(" ") for line in os.fsdecode(done.stdout).splitlines())
    return {name: value for name, _, value in lines if re.search("host|^port$", name)}


class HostKeyPolicy(MissingHostKeyPolicy):
    """Judges one host's key by the settings that `ssh -G` printed."""

    def __init__(self, settings: dict[str, str]) -> None:
        self.settings, self.host = settings, settings.get("hostkeyalias") or settings["hostname"]
        has_port = settings["port"] != "22" and "hostkeyalias" not in settings
        self.name = f"[{self.host}]:{settings['port']}" if has_port else self.host
        self.known = list(self._keys_of(self.name))

    def preferred(self, supported: Sequence[str]) -> list[str]:
        """Order the kinds of key as ssh does: a host with several must show one that is on file."""
        has_authority = any(each.marker == "@cert-authority" for each in self.known)
        on_file = {each.kind for each in self.known if not each.marker}

        def is_on_file(kind: str) -> bool:
            return has_authority if CERTIFICATE in kind else re.sub("rsa-sha2-.*", "ssh-rsa", kind) in on_file

        allowed = [kind for kind in self.settings["hostkeyalgorithms"].split(",") if kind in supported]
        return sorted(allowed, key=lambda kind: (not is_on_file(kind), CERTIFICATE in kind))

    def missing_host_key(self, client: Any, hostname: str, key: PKey) -> None:
        shown, authority = key.get_base64(), self._authority_of(key)
        is_new = all(each.marker for each in self.known)
        # For a host that is new on its port, ssh takes what is on file under its bare name.
        known = [*self.known, *self._keys_of(self.host)] if is_new else self.known
        marked = {(each.marker, each.key) for each in known}
        if marked & {("@revoked", shown), ("@revoked", authority)} or self._is_revoked(key):
            raise HostKeyError(f"the key of {self.name} is revoked")
        if marked & {("", shown), ("@cert-authority", authority)}:
            return
        if not is_new:
            way_out = f"if that is meant, remove the old one with `ssh-keygen -R '{self.name}'`"
            raise HostKeyError(f"the key of {self.name} has changed; {way_out}")
        takes_new = self.settings["stricthostkeychecking"] in ("accept-new", "false")
        takes_new &= bool(self._files("userknownhostsfile"))  # ssh takes none that it cannot write down
        if not takes_new or "knownhostscommand" in self.settings:  # which may know another key
            raise HostKeyError(
                f"the key of {self.name} is not known; log in once with ssh, or to take new hosts' keys "
                "on trust set ssh_strict_host_key_checking=accept-new"
            )
        self._add(key)

    def _files(self, setting: str) -> list[Path]:
        # ssh prints the paths without quotes, and one may have a space in it.
        names = re.split(r" (?=[/~.])", self.settings.get(setting, "none"))
        return [Path(name).expanduser() for name in names if name != "none"]

    def _keys_of(self, name: str) -> Iterator[KnownKey]:
        """Read the files anew for each connection: after a reboot, a new node is no longer new."""
        for path in (*self._files("userknownhostsfile"), *self._files("globalknownhostsfile")):
            with contextlib.suppress(OSError):
                for words in map(str.split, path.read_text("latin-1").splitlines()):
                    marker = words.pop(0) if words and words[0].startswith("@") else ""
                    if len(words) > 2 and not words[0].startswith("#") and _matches(words[0], name):
                        yield KnownKey(marker, words[1], words[2])

    def _authority_of(self, key: PKey) -> str | None:
        """Return the key that signed the host's certificate, if that is valid for this host, and now."""
        with contextlib.suppress(ValueError, InvalidSignature, UnsupportedAlgorithm):
            certificate = serialization.load_ssh_public_identity(_as_line(key).encode())
            if isinstance(certificate, serialization.SSHCertificate):
                certificate.verify_cert_signature()
                names = certificate.valid_principals
                if (
                    certificate.type == serialization.SSHCertificateType.HOST
                    and certificate.valid_after <= time.time() < certificate.valid_before
                    and (not names or self.host.encode() in names)
                    and not certificate.critical_options
                ):
                    form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
                    return certificate.signature_key().public_bytes(*form).split()[1].decode()
        return None

    def _is_revoked(self, key: PKey) -> bool:
        """Ask RevokedHostKeys, which is a list of keys or a KRL. If it cannot be read, all are revoked."""
        for path in self._files("revokedhostkeys"):
            listed = path.read_bytes() if os.access(path, os.R_OK) else b"SSHKRL"
            if not listed.startswith(b"SSHKRL"):
                return bool({key.get_base64(), self._authority_of(key)} & set(os.fsdecode(listed).split()))
            query = ["ssh-keygen", "-Q", "-f", str(path), "/dev/stdin"]
            return subprocess.run(query, input=_as_line(key).encode(), capture_output=True).returncode != 0
        return False

    def _add(self, key: PKey) -> None:
        name = HostKeys.hash_host(self.name) if self.settings["hashknownhosts"] == "yes" else self.name
        logger.warning("Taking the key of %s on trust", self.name)
        for path in self._files("userknownhostsfile")[:1]:
            try:
                path.parent.mkdir(0o700, exist_ok=True)
                ends_open = path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
                with path.open("a") as file:
                    file.write("\n" * ends_open + f"{name} {key.get_name()} {key.get_base64()}\n")
            except OSError as error:
                logger.warning("It cannot be added to %s: %s", path, error.strerror)


def _as_line(key: PKey) -> str:
    blob = key.public_blob  # its certificate
    kind, data = (blob.key_type, blob.key_blob) if blob else (key.get_name(), key.asbytes())
    return f"{kind} {base64.b64encode(data).decode()}"


def _matches(names: str, name: str) -> bool:
    """Whether the first field of a known_hosts line covers a host. paramiko knows no patterns."""
    if names.startswith("|1|"):
        with contextlib.suppress(ValueError):
            salt, digest = map(base64.b64decode, names[3:].split("|"))
            return hmac.digest(salt, name.encode(), "sha1") == digest
    if not re.search("[*?!]", names):
        return name in names.lower().split(",")
    patterns = names.lower().replace("[", "[[]").split(",")
    matching = [each for each in patterns if fnmatch.fnmatchcase(name, each.removeprefix("!"))]
    return bool(matching) and not any(each.startswith("!") for each in matching)
