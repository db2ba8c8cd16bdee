"""dnf 5's two formats. No test runs the program itself."""

import pytest

from remediate.agent.packages.dnf import read_table
from remediate.agent.packages.installed import DNF5_LOCKS
from remediate.agent.packages.naming import Package
from remediate.model.findings import Refused
from remediate.model.package_state import LockFile
from remediate.packages.versionlock import Locks, tomllib

OLD, NEW = (Package("nvidia-driver", f"3:{release}-1.fc41", "x86_64") for release in ("565.77", "570.86.15"))
THEIRS = """version = "1.0"

[[packages]]
name = "editor"
comment = "until the plugins catch up"

[[packages.conditions]]
key = "evr"
comparator = "="
value = "9.1-1.fc41"
"""


def locks(text):
    return Locks(LockFile(path=DNF5_LOCKS, text=text, plugin="on"))


def pinned(text):
    return {entry["name"]: entry["conditions"][0]["value"] for entry in tomllib.loads(text)["packages"]}


@pytest.mark.parametrize("text", ["", 'version = "1.0"\npackages = []\n', THEIRS, THEIRS.rstrip()])
def test_a_lock_is_added_once_and_follows_a_swap(text):
    others = pinned(text) if "editor" in text else {}
    held = locks(text).holding([OLD]).content
    assert pinned(held) == {**others, OLD.name: OLD.version}
    assert (locks(held).hold(OLD), locks(held).hold(NEW)) == (True, False)
    assert locks(held).holding([OLD]).content == held

    swapped = locks(held).holding([NEW], released=[OLD]).content
    assert pinned(swapped) == {**others, NEW.name: NEW.version}
    assert swapped.startswith(THEIRS if others else 'version = "1.0"')


def test_a_lock_file_that_cannot_be_read_is_refused():
    with pytest.raises(Refused, match=f"cannot read {DNF5_LOCKS}"):
        locks("[[packages]]\nname = editor\n")


def test_a_transaction_is_read_from_its_table():
    table = """Package                    Arch   Version            Repository     Size
Removing dependent packages:
 exporter                  noarch 1.2-1.fc41         local      10.0 KiB
Downgrading:
 nvidia-driver             x86_64 3:565.77-1.fc41    cuda      200.0 MiB
   replacing nvidia-driver x86_64 3:570.86.15-1.fc41 cuda      210.0 MiB
"""
    assert read_table(table) == ([OLD], [Package("exporter", "0:1.2-1.fc41", "noarch"), NEW])
