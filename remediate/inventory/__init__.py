"""Use an existing Ansible inventory with pyinfra. In an inventory file of pyinfra's:

from remediate.inventory import from_ansible

globals().update(from_ansible("hosts.ini"))
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pyinfra.api.exceptions import InventoryError

from remediate.inventory import listing, lost_hosts, variables

__all__ = ["InventoryError", "from_ansible"]


def from_ansible(
    *sources: str | os.PathLike[str], limit: str | None = None, ignore: Collection[str] = ()
) -> dict[str, list[tuple[str, dict[str, Any]]]]:
    """Every group, `all` included, as a list of `(host, data)`. Raises InventoryError.

    `sources` are what `ansible -i` takes: INI or YAML files, or folders of them. `limit` is an Ansible
    host pattern. `ignore` names variables to leave out, such as a vaulted password.
    """
    groups, found = listing.read([Path(source).expanduser() for source in sources], limit)
    left_out = {ignore} if isinstance(ignore, str) else set(ignore)
    hosts: dict[str, tuple[str, dict[str, Any]]] = {}
    for name, given in found.items():
        own = {key: value for key, value in given.items() if key not in left_out}
        lost_hosts.check_variables(name, own)
        hosts[name] = variables.translate(name, own)
    local = [name for name, (target, _) in hosts.items() if target == variables.LOCAL]
    if len(local) > 1:
        raise InventoryError(
            f"{local[0]} and {local[1]} both have ansible_connection=local, so they are one machine; "
            "leave one out with limit="
        )
    return {group: [hosts[name] for name in members] for group, members in groups.items() if members}
