"""How the agent is reached on a pyinfra host."""

import contextlib
import logging
import shlex
import socket
from collections.abc import Callable

import gevent
from gevent.lock import BoundedSemaphore
from paramiko import Channel, SSHException, Transport
from pyinfra.api import Host, StringCommand
from pyinfra.api.exceptions import PyinfraError
from pyinfra.connectors.local import LocalConnector
from pyinfra.connectors.ssh import SSHConnector
from pyinfra.connectors.util import clear_askpass_cache

from remediate.engine.agent_client import REPLY_LIMIT, Unreachable
from remediate.engine.elevation import AGENT_SCRIPT, agent_input, needs_password, run_locally
from remediate.pyinfra_glue import jump_hosts, ssh

KEEPALIVE_SECONDS = 15
# A peer may be silent for this many of pyinfra's CONNECT_TIMEOUT, which is 10 s unless config.py sets it.
PATIENCE = 6
NETWORK_ERRORS = (OSError, EOFError, SSHException)
# With no handler, Python prints paramiko's traceback for each poll of a booting node. We report the error.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class PyinfraTransport:
    """Starts the agent over a host's SSH connection, on this machine, or through any other connector."""

    def __init__(
        self,
        host: Host,
        connecting: BoundedSemaphore | None = None,
        ask_password: Callable[[str], str] | None = None,
    ) -> None:
        self.host, self._ask_password = host, ask_password
        self.connecting = connecting or contextlib.nullcontext()
        self.password = host.data.get("_sudo_password") or host.state.config.SUDO_PASSWORD or ""
        self.silence_limit = PATIENCE * (host.state.config.CONNECT_TIMEOUT or 10)
        self._dropped = False

    @property
    def is_local(self) -> bool:
        return isinstance(self.host.connector, LocalConnector)

    @property
    def ssh_connection(self) -> Transport | None:
        client = self.host.connector.client if isinstance(self.host.connector, SSHConnector) else None
        return client.get_transport() if client else None

    def exchange(self, program: str, timeout: float) -> tuple[str, str]:
        output, errors = self._exchange(program, timeout)
        if self._ask_password and needs_password(output + errors):
            self.password, self._ask_password = self._ask_password(self.host.name), None
            return self._exchange(program, timeout)
        return output, errors

    def _exchange(self, program: str, timeout: float) -> tuple[str, str]:
        stdin = agent_input(self.password, program)
        try:
            with gevent.Timeout(timeout, Unreachable(f"no answer within {timeout:.0f} s")):
                if isinstance(self.host.connector, SSHConnector):
                    return self._over_ssh(stdin.encode())
                if self.is_local:
                    return run_locally(stdin)
                _, output = self.host.run_shell_command(StringCommand(AGENT_SCRIPT), _stdin=stdin)
                return output.stdout, output.stderr
        except (Unreachable, *NETWORK_ERRORS) as error:
            self.drop()
            if isinstance(error, Unreachable):
                raise
            raise Unreachable(f"the connection was lost: {str(error) or type(error).__name__}") from None

    def _over_ssh(self, stdin: bytes) -> tuple[str, str]:
        """Exchange on a channel of our own, because pyinfra reads replies of any size into memory."""
        channel = self._open_channel()
        transport = channel.get_transport()
        helpers = [gevent.spawn(self._watch, transport)]
        try:
            channel.set_combine_stderr(True)
            channel.exec_command(f"sh -c {shlex.quote(AGENT_SCRIPT)}")
            helpers.append(gevent.spawn(_feed, channel, stdin))
            output = _read_bounded(channel)
            if len(output) <= REPLY_LIMIT and channel.recv_exit_status() == -1 and not transport.is_active():
                raise EOFError("it closed before the reply")
        except NETWORK_ERRORS:
            if helpers[0].value:
                raise Unreachable(f"it has been silent for {self.silence_limit:.0f} s") from None
            raise
        finally:
            gevent.killall(helpers)
        with contextlib.suppress(*NETWORK_ERRORS):
            channel.close()
        return output, ""

    def _open_channel(self) -> Channel:
        """Open a channel, on a new connection if the old one died while its node waited."""
        if self._dropped:
            raise Unreachable("the connection is closed")
        try:
            return self._open_session()
        except NETWORK_ERRORS:
            self.reconnect()
            return self._open_session()

    def _open_session(self) -> Channel:
        if self.ssh_connection is None:
            raise EOFError
        self.ssh_connection.set_keepalive(KEEPALIVE_SECONDS)
        return self.ssh_connection.open_session(timeout=self.silence_limit)

    def _watch(self, transport: Transport) -> bool:
        """Cut off a peer that stops answering. paramiko's own keepalives expect no answer."""
        with contextlib.suppress(*NETWORK_ERRORS):
            while transport.is_active():
                gevent.sleep(self.silence_limit / 4)
                with gevent.Timeout(self.silence_limit, False):
                    transport.global_request("keepalive@openssh.com")
                    continue
                gevent.spawn(jump_hosts.close, transport)
                return True
        return False

    def connect(self) -> None:
        """Connect for the first time, through pyinfra, which then counts the host as connected."""
        self._connect(lambda: self.host.connect(show_errors=False, raise_exceptions=True))

    def reconnect(self) -> None:
        self.drop()
        self._connect(self.host.connector.connect)

    def _connect(self, attempt: Callable[[], None]) -> None:
        ssh.patch_pyinfra()
        deadline = gevent.Timeout(self.silence_limit, TimeoutError("no answer when connecting"))
        try:
            with self.connecting, deadline:
                attempt()
        except (PyinfraError, ValueError, *NETWORK_ERRORS) as error:
            self.drop()
            raise Unreachable(str(error)) from None
        self._dropped = False
        for hop in jump_hosts.route(self.ssh_connection):
            # paramiko wakes ten times a second for each connection, which swamps a large fleet's controller.
            if isinstance(hop.sock, socket.socket):
                hop.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if isinstance(hop.sock, socket.socket | Channel):
                hop.sock.settimeout(KEEPALIVE_SECONDS / 3)

    def drop(self) -> None:
        """Close the connection and its hops without a word to the peer, which may be frozen."""
        self._dropped = True
        clear_askpass_cache(self.host)
        jump_hosts.close(self.ssh_connection)
        self.host.connector.disconnect()


def _feed(channel: Channel, data: bytes) -> None:
    with contextlib.suppress(*NETWORK_ERRORS):  # it stopped reading; its output says why
        channel.sendall(data)
        channel.shutdown_write()


def _read_bounded(channel: Channel) -> str:
    output = bytearray()
    while len(output) <= REPLY_LIMIT and (chunk := channel.recv(1 << 16)):
        output += chunk
    return output.decode("latin-1")  # a reply is ASCII, and the limit counts bytes
