"""Where torch is installed on a node, learned from its version.py so that nothing is imported."""

from __future__ import annotations

import re
from typing import Callable, Iterator, NamedTuple, Sequence

from ..process import Account
from ..system import System

OWN_PREFIX = "/opt/remediate/verifier"
OLDEST_TORCH = (1, 13)
OLDEST_PYTHON_MINOR = 8
HOME_SECONDS = 10.0
ALL_HOMES_SECONDS = 60.0

VERSION_FILE = "lib*/python3*/*-packages/torch/version.py"
SYSTEM_PREFIXES = ("/usr/local", "/usr")
_SHARED_PREFIXES = (
    *("/opt/*", "/opt/*/*", "/opt/*/.venv", "/opt/*/envs/*", "/usr/local/*", "/usr/local/*/envs/*"),
    *("/srv/*", "/srv/*/*venv*", "/srv/*/.venv", "/*venv*", "/venv/*", "/*conda*", "/*conda*/envs/*"),
    *("/workspace/*", "/workspace/.venv"),
)
_HOME_PREFIXES = (
    *(".venv", "*", "*/.venv", "*/*env*", "*/*/.venv", "*/*/venv", "*envs/*", "*/envs/*", ".*envs/*"),
    *(".conda/envs/*", ".pyenv/versions/*", ".local/share/*/envs/*", ".local/share/virtualenvs/*"),
    *(".cache/pypoetry/virtualenvs/*", "*/.pixi/envs/*", ".local"),
)
_HOME_SCRIPT = f"""
cd "$1" || exit
show() {{
  [ -x "$1/bin/python" ] || [ "$1" = "$PWD/.local" ] || return
  for file in "$1"/{VERSION_FILE}; do
    [ -f "$file" ] && grep -HE '^(__version__|cuda)' "$file"
  done
}}
for prefix in {" ".join(_HOME_PREFIXES)}; do show "$PWD/$prefix"; done
[ -f .conda/environments.txt ] && while read -r prefix; do show "$prefix"; done < .conda/environments.txt
"""
_LAYOUT = re.compile(r"(.*)/lib[^/]*/(python3(?:\.(\d+))?)[^/]*/[^/]+-packages/torch/version\.py")


class Installation(NamedTuple):
    python: str
    torch_version: str
    cuda: str | None
    owner: Account | None = None  # whose home it was found through

    @property
    def usable(self) -> bool:
        return flaw(self.torch_version, self.cuda) is None


def flaw(version: str, cuda: str | None) -> str | None:
    """Say why this build of torch cannot run the checks, if so."""
    if release(version) < OLDEST_TORCH:
        return f"torch {version} is older than 1.13"
    return None if cuda else f"torch {version} was built without CUDA"


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def described(python: str, version_file: str, owner: Account | None = None) -> Installation | None:
    version = re.search(r"^__version__\b.*?=\s*['\"](.+?)['\"]", version_file, re.MULTILINE)
    cuda = re.search(r"^cuda\b.*?=\s*['\"](.+?)['\"]", version_file, re.MULTILINE)
    return Installation(python, version[1], cuda[1] if cuda else None, owner) if version else None


def search(system: System, preferred: Account | None, other_homes: bool) -> Iterator[Installation]:
    """Yield each installation, best places first. It is lazy, so most nodes' other homes go unread."""
    if preferred:
        yield from in_home(system, preferred)
    for prefixes in SYSTEM_PREFIXES, _SHARED_PREFIXES:
        found = _in_time(system, lambda prefix: under(system, prefix), prefixes)
        yield from (each for each in found if not each.python.startswith(OWN_PREFIX + "/"))
    deadline = system.now() + ALL_HOMES_SECONDS
    for account in _home_owners(system) if other_homes else ():
        if account != preferred and system.now() < deadline:
            yield from in_home(system, account)
    yield from under(system, OWN_PREFIX)


def under(system: System, prefix: str) -> list[Installation]:
    files = {path: system.text(path) or "" for path in system.glob(f"{prefix}/{VERSION_FILE}")}
    return [each for each in _parse(system, files, None) if system.exists(each.python)]


def _in_time(
    system: System, find: Callable[[str], list[Installation]], places: Sequence[str]
) -> list[Installation]:
    """Search each place, and pass over those that lead to a server which does not answer."""
    return [
        Installation(*row) for rows in system.each_in_time(find, places, HOME_SECONDS) for row in rows or ()
    ]


def in_home(system: System, account: Account) -> list[Installation]:
    if not account.home.strip("/"):
        return []
    if account.uid == system.uid:
        listed = f"{account.home}/.conda/environments.txt"

        def find(place: str) -> list[Installation]:
            prefixes = (system.text(listed) or "").split() if place == listed else [place]
            return [each for prefix in prefixes for each in under(system, prefix)]

        places = [*(f"{account.home}/{prefix}" for prefix in _HOME_PREFIXES), listed]
        return [each._replace(owner=account) for each in _in_time(system, find, places)]
    if system.uid != 0:
        return []
    # As its owner: root may be refused on NFS, and should not follow a user's links.
    listing = system.run(["sh", "-c", _HOME_SCRIPT, "sh", account.home], HOME_SECONDS, account)
    files: dict[str, str] = {}
    for line in listing.stdout.splitlines():
        folder, found, assignment = line.partition("/version.py:")
        if found:
            path = f"{folder}/version.py"
            files[path] = f"{files.get(path, '')}{assignment}\n"
    return list(_parse(system, files, account))


def _home_owners(system: System) -> list[Account]:
    accounts = system.people()
    # Directory services often list nobody, yet answer for a name.
    [names] = system.each_in_time(system.listdir, ["/home"], HOME_SECONDS)
    accounts += filter(None, map(system.account, names or ()))
    return sorted(set(accounts), key=lambda account: account.uid)


def _parse(system: System, files: dict[str, str], owner: Account | None) -> Iterator[Installation]:
    for path, text in files.items():
        layout = _LAYOUT.fullmatch(path)
        if not layout or int(layout[3] or OLDEST_PYTHON_MINOR) < OLDEST_PYTHON_MINOR:
            continue
        prefix, name = layout[1], layout[2]
        python: str | None = f"{prefix}/bin/python"
        if prefix in SYSTEM_PREFIXES or prefix.endswith("/.local"):
            python = next(filter(system.exists, (f"{base}/bin/{name}" for base in SYSTEM_PREFIXES)), None)
        installation = python and described(python, text, owner)
        if installation:
            yield installation
