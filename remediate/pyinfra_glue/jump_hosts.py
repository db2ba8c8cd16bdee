"""The jump hosts on the way to a node, and which nodes of the inventory are among them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from paramiko import Channel, ProxyCommand, SSHException, Transport
from pyinfra.api import Host


def route(transport: Transport | None) -> Iterator[Transport]:
    """Yield the connection, then each that carries it."""
    while transport is not None:
        yield transport
        carrier: Any = transport.sock
        transport = carrier.get_transport() if isinstance(carrier, Channel) else None


def close(transport: Transport | None) -> None:
    """Close each hop from our end outwards, so that nothing is sent to a peer that may be frozen."""
    for hop in reversed(list(route(transport))):
        with contextlib.suppress(OSError, EOFError, SSHException):
            hop.close()


def among(connections: Mapping[Host, Transport]) -> set[Host]:
    """Find the hosts that others pass through. A host key or an address gives one away under any name."""
    hops = {host: _marks_of_hops(host, transport) for host, transport in connections.items()}
    in_use = set().union(*hops.values())
    # Nodes that are made from one image share its host key, even with the jump host in front of them.
    own = {host: _marks(transport) | _names(host) for host, transport in connections.items()}
    return {host for host in connections if own[host] & (in_use - hops[host])}


def _marks_of_hops(host: Host, transport: Transport) -> set[object]:
    hops = list(route(transport))
    marks = set().union(*map(_marks, hops[1:]))
    carrier: Any = hops[-1].sock
    if isinstance(carrier, ProxyCommand):
        marks |= {word.rpartition("@")[2] for word in carrier.cmd} - _names(host)
    return marks


def _marks(transport: Transport) -> set[object]:
    marks: set[object] = set()
    carrier: Any = transport.sock
    with contextlib.suppress(OSError, SSHException):  # it has closed since
        marks.add(transport.get_remote_server_key().asbytes())
        if not isinstance(carrier, Channel | ProxyCommand):
            marks.add(carrier.getpeername())
    return marks


def _names(host: Host) -> set[object]:
    return {host.name, host.data.get("ssh_hostname") or host.name}
