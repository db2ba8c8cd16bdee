"""Programs that were written against the release keep working."""

import json

import pytest

from remediate.cli import main
from remediate.cli.arguments import parser
from remediate.fixes import declared
from remediate.model.settings import Settings
from remediate.model.snapshot import Snapshot
from remediate.planning.plan import Goal
from remediate.report.model import Report
from tests.harness import Deployed
from tests.release import surface
from tests.release.stored import RELEASE, lost

RELEASED = json.loads((RELEASE / "surface.json").read_text())


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_takes_the_same_arguments(name):
    def named(parameters):
        return [each for each in parameters if not each[1].startswith("VAR_")]

    then, now = RELEASED["names"][name], surface.public_names()[name]
    assert named(now)[: len(named(then))] == named(then)
    assert [each for each in then if each not in now] == []
    assert [each for each in named(now) if each not in then and each[2] == "required"] == []


def test_settings_keep_their_defaults():
    assert lost(RELEASED["settings"], Settings().model_dump(mode="json")) == []


def test_no_flag_is_gone():
    assert set(RELEASED["flags"]) - set(surface.flags(parser())) == set()


def test_no_field_or_value_is_gone():
    now = {field for model in (Settings, Report, Snapshot) for field in surface.fields(model)}
    assert set(RELEASED["fields"]) - now == set()


def test_the_commands_read_the_releases_files(capsys):
    assert main(["plan", str(RELEASE / "snapshot.json"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["iommu"] == "passthrough"
    assert main(["explain", str(RELEASE / "report.json"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["findings"][0]["cause"] == "iommu-translated"


def test_the_releases_deploy_files_and_inventory_still_work(tmp_path):
    steps = [
        ("verify_p2p.py", {}, (1, "fail", "unchanged")),
        ("fix_p2p.py", {}, (0, "pass", "repaired")),
        ("kernel_args.py", {"kernel_args": ["a=1"]}, (0, "pass", "repaired")),
        ("acs.py", {"acs": "direct"}, (0, "pass", "repaired")),
        ("nccl_profile.py", {"nccl_profile": "debug"}, (0, "pass", "repaired")),
        ("pin_driver.py", {}, (0, "pass", "repaired")),
        ("onboard.py", {}, (0, "pass", "unchanged")),
        ("audit.py", {}, (0, "unverified", "unchanged")),
        ("rollback.py", {"rollback_to": "original"}, (0, "fail", "rolled-back")),
    ]
    assert {name for name, *_ in steps} == {path.name for path in (RELEASE / "deploy").glob("*.py")}
    for name, settings, expected in steps:
        deploy, only = RELEASE / "deploy" / name, ("--limit", "@sim/workstation")
        run = Deployed(tmp_path, RELEASE / "lab.py", deploy, *only, verify_command="dma-check", **settings)
        assert (run.status, run.node["result"], run.node["outcome"]) == expected, name


@pytest.mark.parametrize(
    ("given", "fingerprint", "retry_key"),
    [
        (
            {
                "iommu": "passthrough",
                "kernel_args": ["a=1"],
                "acs": "direct",
                "driver": "550",
                "install_torch": True,
            },
            "0d0593cae86f727c",
            "7cb0b3aff68a4d43",
        ),
        (
            {
                "acs_override": "downstream",
                "nccl_profile": "debug",
                "nccl_env": {"NCCL_DEBUG": "WARN"},
                "checks": ["copy"],
            },
            "c593afe493144b93",
            "f71b95b7cbee3ec8",
        ),
    ],
)
def test_every_fix_keeps_the_digest_that_the_release_stored(given, fingerprint, retry_key):
    settings = Settings(**given)
    goal = Goal("repaired", declared.all_of(settings), declared.LADDER)
    assert (goal.fingerprint(settings), goal.retry_key(settings)) == (fingerprint, retry_key)
