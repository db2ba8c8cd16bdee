"""Advice is data, which each front end spells."""

import ast
import re

import pytest

from remediate.model.advice import (
    AGAIN,
    PIN_DRIVER,
    REBOOT,
    RECORD_BASELINE,
    REPAIR,
    ROLL_BACK,
    Command,
    render,
)
from remediate.report.advice import Deploys, LocalCommands
from tests.harness import ROOT

ADVISERS = ("agent", "boot", "diagnosis", "engine", "fixes", "packages", "planning")


def spelled(commands, *advice):
    return render(commands.spell(advice))


@pytest.mark.parametrize(
    ("running", "advice", "expected"),
    [
        ("fix", (PIN_DRIVER.setting(driver=550), "."), "Run `remediate fix --data p2p_driver=550 {}`."),
        ("health", (PIN_DRIVER, "."), "Run `remediate fix --data p2p_driver=hold {}`."),
        ("health", (RECORD_BASELINE, "."), "Run `remediate fix --baseline {}`."),
        ("fix", ("Mend it, then ", AGAIN, "."), "Mend it, then run `remediate fix {}` again."),
        ("fix", (ROLL_BACK, " to undo it."), "Run `remediate undo {}` to undo it."),
        ("fix", (ROLL_BACK.setting(rollback_to="acs"), "."), "Run `remediate undo acs {}`."),
        (
            "verify",
            (REPAIR.setting(acs="direct"), ", or ", AGAIN.setting(drain="none"), "."),
            "Run `remediate fix {0} --data p2p_acs=direct`, "
            "or run `remediate verify {0} --data p2p_drain=none`.",
        ),
    ],
)
def test_advice_becomes_a_command_with_this_runs_settings(running, advice, expected):
    commands = LocalCommands([running], ["p2p_user=a b"])
    assert spelled(commands, advice) == expected.format("--data 'p2p_user=a b'")


def test_commands_are_spelled_as_this_shell_needs_them():
    commands = LocalCommands(["fix"], has_sudo=False, program="/opt/remediate")
    advice = REBOOT, ", then ", Command(line="sudo dmesg | remediate explain")
    assert spelled(commands, advice) == "Run `reboot`, then `dmesg | /opt/remediate explain`"


def test_a_deploy_keeps_what_reaches_the_nodes_and_shows_no_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    data = [
        "ssh_user=ops",
        "ssh_password=hunter2",
        "api_token=hunter2",
    ]
    deploys = Deploys("hosts.py", ["deploy/audit.py"], ["--ssh-port", "2222"], ["--limit", "rack1"], data)
    again, for_one = (
        spelled(deploys.about(["gpu 1"]), each) for each in (AGAIN, REPAIR.setting(acs="direct"))
    )
    assert again.endswith("hosts.py deploy/audit.py --ssh-port 2222 --limit rack1 --data ssh_user=ops` again")
    assert (
        "deploy/fix_p2p.py --ssh-port 2222 --limit 'gpu 1' --data ssh_user=ops --data p2p_acs=direct`"
        in for_one
    )


def sentences_for_users():
    for path in (path for unit in ADVISERS for path in (ROOT / "remediate" / unit).rglob("*.py")):
        tree = ast.parse(path.read_text())
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
                yield node.value


def test_no_advice_points_to_a_file_of_the_manual():
    assert [text for text in sentences_for_users() if "docs/" in text] == []


def test_no_text_stands_in_for_an_action():
    in_words = r"\b([Ss]et p2p_\w+=|[Rr]un (deploy/|this again|the same))"
    assert [text for text in sentences_for_users() if re.search(in_words, text)] == []


def test_text_is_left_as_it_is():
    text = "Run this again: `sudo x`, `remediate fix`, deploy/audit.py, or set p2p_acs=direct."
    local = LocalCommands(["fix"], has_sudo=False, program="/opt/remediate")
    assert spelled(local, text) == spelled(Deploys("hosts.py", ["audit.py"]), text) == text


def test_a_plan_is_passed_on_only_to_the_deploy_that_it_is_for():
    deploys = Deploys("hosts.py", ["deploy/fix_p2p.py"], data=["p2p_plan=plan.json"])
    assert "p2p_plan" in spelled(deploys, AGAIN.setting(reboot="true"))
    assert "p2p_plan" not in spelled(deploys, ROLL_BACK)
    assert spelled(deploys, REPAIR.setting(acs="direct")).endswith("fix_p2p.py --data p2p_acs=direct --dry`")


def test_another_deploy_is_not_told_to_overwrite_this_ones_report():
    deploys = Deploys("hosts.py", ["deploy/audit.py"], data=["p2p_report=audit.json", "p2p_reboot=true"])
    assert spelled(deploys, REPAIR).endswith("fix_p2p.py --data p2p_reboot=true`")
    assert "p2p_report=audit.json" in spelled(deploys, AGAIN)


def test_only_a_rollback_is_told_what_to_roll_back_to():
    deploys = Deploys("hosts.py", ["deploy/rollback.py"], data=["p2p_rollback_to=original"])
    assert "p2p_rollback_to" not in spelled(deploys, REPAIR)
    assert "p2p_rollback_to=original" in spelled(deploys, AGAIN)
