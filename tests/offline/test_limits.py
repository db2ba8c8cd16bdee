"""benchmarks/input_limits.py times these refusals."""

import pytest

from remediate.cli import main
from remediate.inventory import InventoryError, from_ansible, lost_hosts
from tests.past_limits import CASES, aliases

LARGE = {"gzip", "bzip2", "zip", "tar-files", "zip-files", "files", "dump", "lspci", "report", "json-values"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name in LARGE else []) for name in CASES]
)
def test_input_past_a_limit_is_refused_by_name(tmp_path, capsys, name):
    words, make, refusal = CASES[name]
    path = tmp_path / "input"
    make(path)
    if words == "inventory":
        with pytest.raises(InventoryError) as raised:
            from_ansible(path)
        said = str(raised.value)
    else:
        assert main([word.format(path) for word in words.split()]) == 2
        said = capsys.readouterr().err
    assert refusal in said and ("p2p_boards" if "p2p_boards" in words else str(path)) in said
    if path.is_file():
        path.unlink()


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("g1", 1), ("g[01:20]", 20), ("g[1:9:2]", 5), ("r[a:c]n[:3]", 12), ("[2001:db8::1]:22", 1)],
)
def test_the_hosts_of_ranges_are_counted(pattern, count):
    assert lost_hosts.hosts_in(pattern) == count


def test_the_variables_beside_an_inventory_are_limited_too(tmp_path):
    (tmp_path / "hosts.ini").write_text("g1.invalid\n")
    (tmp_path / "group_vars").mkdir()
    (tmp_path / "group_vars/all.yml").write_bytes(aliases())
    with pytest.raises(InventoryError, match=r"all\.yml has, with its aliases, more values"):
        from_ansible(tmp_path / "hosts.ini")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("gpu:\n  hosts:\n    g1.invalid:\n  hosts:\n    g3.invalid:\n", "line 4: 'hosts' is also on line 2"),
        (
            "gpu:\n  vars:\n    p2p_reboot: no\n    p2p_reboot: yes\n",
            "line 4: 'p2p_reboot' is also on line 3",
        ),
    ],
)
def test_a_key_that_an_inventory_gives_twice_is_refused(tmp_path, text, complaint):
    (tmp_path / "hosts.yml").write_text(text)
    with pytest.raises(InventoryError, match=complaint):
        from_ansible(tmp_path / "hosts.yml")
