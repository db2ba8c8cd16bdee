"""Ask Ansible what an inventory holds.

It runs in a process of its own: pyinfra has let gevent patch this one, and Ansible's messages quote
the lines that it cannot read, passwords included. They are never passed on.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyinfra import logger
from pyinfra.api.exceptions import InventoryError

from remediate.inventory import limits, lost_hosts
from remediate.util.text import printable
from remediate.util.toml import tables_of

TIMEOUT_SECONDS = 300
MARKER = "remediate-defaults:"
# `ansible-inventory --list`, then what ansible.cfg and the environment say about SSH.
PROGRAM = f"""
import json, sys
sys.path = [folder for folder in sys.path if folder]
from ansible.cli.inventory import main
try:
    main(["ansible-inventory", "--list", *sys.argv[1:]])
except SystemExit as end:
    if end.code:
        raise
from ansible.constants import INVENTORY_IGNORE_EXTS, config
from ansible.plugins.loader import connection_loader
connection_loader.get("ssh", class_only=True)
options = dict(
    ansible_user="remote_user", ansible_port="port", ansible_private_key_file="private_key_file",
    ansible_ssh_args="ssh_args", ansible_ssh_common_args="ssh_common_args",
    ansible_ssh_extra_args="ssh_extra_args", ansible_host_key_checking="host_key_checking",
)
values = {{
    name: config.get_config_value(option, plugin_type="connection", plugin_name="ssh")
    for name, option in options.items()
}}
print("{MARKER}" + json.dumps([values, list(INVENTORY_IGNORE_EXTS)]))
"""
_FACTS = tables_of(__file__)
# Ansible accepts only a locale that is UTF-8, and installed.
ENVIRONMENT = _FACTS["environment"] | ({"LC_ALL": "C.UTF-8"} if sys.platform == "linux" else {})
SKIPPED = r"Skipping (unexpected )?key|not a valid group definition|duplicate mapping key '(hosts|children)'"


def read(sources: Sequence[Path], limit: str | None) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Return each group's hosts, and each host's variables, merged as Ansible merges them."""
    spec = importlib.util.find_spec("ansible")
    if spec is None or spec.origin is None:  # without an origin, it is a mere folder of that name
        raise InventoryError("an Ansible inventory needs ansible-core: pip install ansible-core")
    if not sources:
        raise InventoryError("from_ansible needs the path of an inventory")
    for source in sources:
        limits.check(source)
        lost_hosts.check(source)
    title = ", ".join(map(str, sources))
    options = [f"--inventory={source.absolute()}" for source in sources]
    options += [f"--limit={limit}"] if limit else []
    try:
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, *options],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**os.environ, **ENVIRONMENT},
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InventoryError(f"Ansible did not finish reading {title} in {TIMEOUT_SECONDS} s") from None
    complaints = " ".join(done.stderr.decode(errors="replace").split())
    listed, marker, configured = done.stdout.decode(errors="replace").rpartition(MARKER)
    if done.returncode or not marker:
        raise InventoryError(f"Ansible cannot read {title}: {_explain(complaints, sources)}")
    if re.search(SKIPPED, complaints):  # in a file that is encrypted, and so was not checked
        raise InventoryError(f"Ansible skips a part of {title}: {_explain(complaints, sources)}")
    defaults, ignored = json.loads(configured)
    suffixes = {".ini", ".txt", ".cfg"}.intersection(ignored)  # these look like inventories
    for path in (each for source in sources for each in source.rglob("*")):
        if path.suffix in suffixes and path.name != "ansible.cfg":
            logger.warning("Ansible reads no hosts from %s, because of its suffix", printable(str(path)))
    groups = json.loads(listed[listed.index("{") :])
    variables = groups.pop("_meta")["hostvars"]

    def members(group: str) -> list[str]:
        own = groups.get(group, {})
        inherited = (host for child in own.get("children", ()) for host in members(child))
        return list(dict.fromkeys([*own.get("hosts", ()), *inherited]))

    hosts = {name: defaults | variables.get(name, {}) for name in members("all")}
    if not hosts:
        raise InventoryError(f"{title} has no hosts" + (f" that match {limit!r}" if limit else ""))
    return {group: members(group) for group in groups}, hosts


def _explain(complaints: str, sources: Sequence[Path]) -> str:
    symptoms = [(theirs.replace("{skipped}", SKIPPED), ours) for theirs, ours in _FACTS["symptoms"].items()]
    # Every parser has had a go, so the YAML parser also complains of an INI file, and the reverse.
    if all(source.suffix in limits.YAML_SUFFIXES for source in sources):
        symptoms.sort(key=lambda symptom: "YAML" not in symptom[0])
    reason = next((ours for theirs, ours in symptoms if re.search(theirs, complaints)), None)
    place = re.search(r"(?:Origin: |appears to be in ')(/[^\s:']+)(?::|': line )(\d+)", complaints)
    where = f" ({printable(place[1])}, line {place[2]})" if place and "YAML" in (reason or "") else ""
    command = " ".join(f"-i {source}" for source in sources)
    return (
        f"{reason or 'it is not a valid inventory'}{where}. "
        f"`ansible-inventory {command} --graph` gives Ansible's own message, which may quote a secret."
    )
