"""pyinfra's hosts as the nodes of a run: their settings, their connections, and who must stay up."""

import getpass
import random
from collections.abc import Mapping

import gevent
from gevent.lock import BoundedSemaphore
from pyinfra import logger
from pyinfra.api import Host, State

from remediate.engine.agent_client import Unreachable
from remediate.engine.config import SettingsError, parse_settings
from remediate.engine.run import Run
from remediate.engine.session import Node
from remediate.model.settings import PREFIX, TEXT_SETTINGS, Settings
from remediate.planning.reboot_policy import CONTROLLER
from remediate.pyinfra_glue import jump_hosts
from remediate.pyinfra_glue.transport import PyinfraTransport
from remediate.util.text import listed, printable

NOT_WORTH_RETRYING = ("Authentication", "SSH host key", "Could not resolve", "No such private key")


class Fleet:
    """A run, and the pyinfra host behind each of its sessions."""

    def __init__(self, state: State, typed: Mapping[str, str], dry: bool = False, deploy: str = "") -> None:
        """`typed` is `--data` as the user wrote it. Raises SettingsError before any node is contacted."""
        self.state = state
        self.hosts = sorted(filter(state.is_host_in_limit, state.inventory), key=lambda host: host.name)
        settings = self._settings_of_all(typed)
        connecting = BoundedSemaphore(min((each.max_connecting for each in settings.values()), default=1))
        self.transports = {
            host: PyinfraTransport(host, connecting, self._ask_password) for host in self.hosts
        }
        self.run = Run([self._node(host, settings[host]) for host in self.hosts], deploy, dry)
        self.sessions = dict(zip(self.hosts, self.run.sessions, strict=True))
        self.operations_seen = dict.fromkeys(self.hosts, 0)
        self._sudo_password: str | None = None
        self._is_surveyed = False
        if "_sudo_password" in typed:  # pyinfra would read 0123 as a number
            for transport in self.transports.values():
                transport.password = typed["_sudo_password"]

    def _settings_of_all(self, typed: Mapping[str, str]) -> dict[Host, Settings]:
        texts = {key: text for key, text in typed.items() if key.removeprefix(PREFIX) in TEXT_SETTINGS}
        settings: dict[Host, Settings] = {}
        mistakes: dict[str, list[str]] = {}
        for host in self.hosts:
            try:
                settings[host] = parse_settings({**host.data.dict(), **texts})
            except SettingsError as error:
                for line in str(error).splitlines():
                    mistakes.setdefault(line, []).append(host.name)
        lines = [
            line if len(names) == len(self.hosts) else f"{line} (on {listed(names, 3)})"
            for line, names in mistakes.items()
        ]
        if lines:
            raise SettingsError("\n".join(lines))
        return settings

    def _node(self, host: Host, settings: Settings) -> Node:
        def log(message: str) -> None:
            logger.info("%s%s", host.print_prefix, printable(message))

        simulated = getattr(host.connector, "simulated", False)
        return Node(
            host.name, self.transports[host], settings, log, lambda text: log(f"warning: {text}"), simulated
        )

    def _ask_password(self, name: str) -> str:
        if self._sudo_password is None:
            try:
                self._sudo_password = getpass.getpass(f"sudo password for {name}, and any other that asks: ")
            except EOFError:  # Ctrl-D gives none, as Enter does
                self._sudo_password = ""
        return self._sudo_password

    def connect(self, host: Host) -> None:
        """Connect, throttled and with retries, since a jump host drops connections that come all at once."""
        session, transport = self.sessions[host], self.transports[host]
        for attempt in range(session.settings.connect_retries + 1):
            gevent.sleep(attempt * random.uniform(0.5, 1.5))
            try:
                return transport.connect()
            except Unreachable as error:
                problem = str(error)
            if any(sign in problem for sign in NOT_WORTH_RETRYING):
                break
        return session.stop("unreachable", Unreachable(problem).finding)

    def survey(self) -> None:
        """Note who is unreachable and who must never be rebooted, once pyinfra has connected."""
        if self._is_surveyed:
            return
        self._is_surveyed = True
        connections = {host: own for host, each in self.transports.items() if (own := each.ssh_connection)}
        for host in jump_hosts.among(connections):
            self.sessions[host].never_reboot("a jump host for other nodes")
        for host, session in self.sessions.items():
            if self.transports[host].is_local:
                session.never_reboot(CONTROLLER)
            is_away = host not in self.state.activated_hosts and not self.run.rollout.interrupted
            if is_away and not session.result.incomplete:
                session.stop("unreachable", Unreachable("pyinfra could not connect").finding)
