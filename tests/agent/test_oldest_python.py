"""The agent on a real Python 3.8, sent over standard input as it is to a node."""

import subprocess

import pytest

from remediate.agent import bundle
from remediate.engine.agent_client import AgentClient
from remediate.model.journal import NewEntry
from remediate.model.steps import Write
from tests.harness import ROOT, contents

pytestmark = pytest.mark.system
PYTHON = ROOT / ".venv-py38/bin/python"


class OldPython:
    """A link to an agent whose root is a scratch folder, or this machine for reading."""

    def __init__(self, root=""):
        self.root = str(root)

    def exchange(self, program, timeout):
        head, _, call = bundle.BOOTSTRAP.rpartition('g["start"]')
        main = 's["remediate_agent.main"]'
        rooted = f'{main}={main}.replace("System()","System({self.root!r})");'
        script = f'{head}{rooted}g["start"]{call}'
        done = subprocess.run(
            [PYTHON, "-I", "-S", "-c", script], input=program, capture_output=True, text=True
        )
        return done.stdout, done.stderr


def test_it_is_python_3_8():
    assert subprocess.check_output([PYTHON, "-V"], text=True).startswith("Python 3.8.")


def test_every_module_but_the_torch_workers_imports():
    agent = ROOT / "remediate/agent"
    modules = [".".join(path.relative_to(agent.parent).with_suffix("").parts) for path in agent.rglob("*.py")]
    importable = [name for name in modules if ".worker." not in name]
    script = f"import sys; sys.path.append({str(agent.parent)!r}); import {', '.join(importable)}"
    subprocess.run([PYTHON, "-I", "-S", "-B", "-c", script], check=True)
    compile_all = "import sys; [compile(open(path).read(), path, 'exec') for path in sys.argv[1:]]"
    subprocess.run([PYTHON, "-I", "-c", compile_all, *agent.rglob("*.py")], check=True)


def test_the_probe_reads_a_node(make_node):
    snapshot = AgentClient(OldPython(make_node(loader="grub").disk.root)).probe(5)
    assert [gpu.iommu_mode for gpu in snapshot.gpus()] == ["translated"] * 4
    assert [reason for reason in snapshot.unknown.values() if "Error: " in reason] == []


def test_a_change_is_applied_and_undone(tmp_path):
    (tmp_path / "var/lib").mkdir(parents=True)
    (tmp_path / "file").write_text("a\n")
    before, client = contents(tmp_path), AgentClient(OldPython(tmp_path), "me")
    client.lease()
    step = Write(path="/file", content="a\nours\n", merge="lines")
    client.apply(NewEntry(run="r", fix="test", summary=""), [step], {})
    (tmp_path / "file").write_text("a\nours\ntheirs\n")
    client.undo("r.1", [])
    assert contents(tmp_path) == {**before, "/file": (before["/file"][0], b"a\ntheirs\n")}


def test_a_site_command_verifies(tmp_path):
    results = [AgentClient(OldPython(tmp_path)).verify({"site_command": c}).result for c in ("true", "false")]
    assert results == ["pass", "fail"]
