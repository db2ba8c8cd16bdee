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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyinfra import logger
from pyinfra.api.exceptions import InventoryError

from remediate.util.text import printable

TIMEOUT_SECONDS = 300
YAML_SUFFIXES = (".yml", ".yaml", ".json")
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
from ansible.constants import config
from ansible.plugins.loader import connection_loader
connection_loader.get("ssh", class_only=True)
options = dict(
    ansible_user="remote_user", ansible_port="port", ansible_private_key_file="private_key_file",
    ansible_ssh_args="ssh_args", ansible_ssh_common_args="ssh_common_args",
    ansible_ssh_extra_args="ssh_extra_args",
)
values = {{
    name: config.get_config_value(option, plugin_type="connection", plugin_name="ssh")
    for name, option in options.items()
}}
print("{MARKER}" + json.dumps(values))
"""
# By default Ansible warns of a source that it cannot read, and goes on without its hosts.
ENVIRONMENT = {
    "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "1",
    "ANSIBLE_INVENTORY_UNPARSED_FAILED": "1",
    "ANSIBLE_INVENTORY_EXPORT": "0",
    "ANSIBLE_ASK_VAULT_PASS": "0",
    "ANSIBLE_VERBOSITY": "0",
    "ANSIBLE_DEBUG": "0",
    "ANSIBLE_NOCOLOR": "1",
    "ANSIBLE_FORCE_COLOR": "0",
    "PYTHONUTF8": "1",
}
# What Ansible says, and what we say in its place. The first that matches wins.
SYMPTOMS = (
    ("no vault secrets found", "a file is encrypted with ansible-vault; set ANSIBLE_VAULT_PASSWORD_FILE"),
    ("Decryption failed", "the vault password does not open one of its files"),
    ("vault password file", "the vault password file cannot be used"),
    ("no hosts to target", "no host matches the limit"),
    ("Permission denied", "permission to read a file is denied"),
    ("undefined group|not valid for undefined", "a section names a group that is not defined"),
    ("Expected key=value", "a variable is not written as key=value; quote a value that has spaces"),
    ("No closing quotation", "a quote is not closed"),
    ("Invalid section entry|unknown type", "a section is not [group], [group:vars] or [group:children]"),
    ("host range", "a range of hosts is not of the form [01:20]"),
    ("recursive dependency loop", "its groups contain each other"),
    ("requires a dictionary|invalid structure", "hosts, vars and children must be mappings, not lists"),
    ("YAML parsing failed|Syntax Error while loading YAML", "it is not valid YAML"),
)


@dataclass(frozen=True)
class Listing:
    title: str
    groups: dict[str, dict[str, list[str]]]
    variables: dict[str, dict[str, Any]]  # by host, merged as Ansible merges them
    defaults: dict[str, Any]

    def members(self, group: str) -> list[str]:
        own = self.groups.get(group, {})
        inherited = (host for child in own.get("children", ()) for host in self.members(child))
        return list(dict.fromkeys([*own.get("hosts", ()), *inherited]))


def read(sources: Sequence[Path], limit: str | None) -> Listing:
    spec = importlib.util.find_spec("ansible")
    if spec is None or spec.origin is None:  # without an origin, it is a mere folder of that name
        raise InventoryError("an Ansible inventory needs ansible-core: pip install ansible-core")
    if not sources:
        raise InventoryError("from_ansible needs the path of an inventory")
    for source in sources:
        _check(source)
    title = ", ".join(map(str, sources))
    options = [f"--inventory={source.absolute()}" for source in sources]
    options += [f"--limit={limit}"] if limit else []
    try:
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, *options],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**os.environ, **ENVIRONMENT, **_locale()},
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InventoryError(f"Ansible did not finish reading {title} in {TIMEOUT_SECONDS} s") from None
    complaints = " ".join(done.stderr.decode(errors="replace").split())
    listed, marker, defaults = done.stdout.decode(errors="replace").rpartition(MARKER)
    if done.returncode or not marker:
        raise InventoryError(f"Ansible cannot read {title}: {_explain(complaints, sources)}")
    for key, group in re.findall(r"Skipping unexpected key \((\w+)\) in group \(([\w.-]+)\)", complaints):
        logger.warning("%s: Ansible skips %r in group %s, which may leave hosts out", title, key, group)
    groups = json.loads(listed[listed.index("{") :])
    variables = groups.pop("_meta")["hostvars"]
    return Listing(title, groups, variables, {k: v for k, v in json.loads(defaults).items() if v})


def _locale() -> dict[str, str]:
    """Choose a locale that Ansible accepts: UTF-8, and installed."""
    return {"LC_ALL": "C.UTF-8"} if sys.platform == "linux" else {}


def _check(source: Path) -> None:
    try:
        if source.is_dir():
            return
        with source.open("rb") as file:
            start = file.read(3)
    except OSError as error:
        raise InventoryError(f"the Ansible inventory {source} cannot be read: {error.strerror}") from None
    if source.suffix not in YAML_SUFFIXES and source.suffix.lower() in YAML_SUFFIXES:
        raise InventoryError(f"Ansible reads {source} only if its name ends in {source.suffix.lower()}")
    # Ansible's INI parser would make the mark part of the first line, and take that for a host.
    if source.suffix not in YAML_SUFFIXES and start.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise InventoryError(f"{source} starts with a byte-order mark; save it as UTF-8 without one")


def _explain(complaints: str, sources: Sequence[Path]) -> str:
    # Every parser has had a go, so the YAML parser also complains of an INI file, and the reverse.
    symptoms = list(SYMPTOMS)
    if all(source.suffix in YAML_SUFFIXES for source in sources):
        symptoms.sort(key=lambda symptom: "YAML" not in symptom[0])
    reason = next((ours for theirs, ours in symptoms if re.search(theirs, complaints)), None)
    place = re.search(r"(?:Origin: |appears to be in ')(/[^\s:']+)(?::|': line )(\d+)", complaints)
    where = f" ({printable(place[1])}, line {place[2]})" if place and "YAML" in (reason or "") else ""
    command = " ".join(f"-i {source}" for source in sources)
    return (
        f"{reason or 'it is not a valid inventory'}{where}. "
        f"`ansible-inventory {command} --graph` gives Ansible's own message, which may quote a secret."
    )
