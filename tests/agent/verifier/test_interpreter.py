"""Finding torch on a scratch tree, and choosing whom to run it as."""

import os
import tempfile
from pathlib import Path

import pytest

from remediate.agent.process import Account
from remediate.agent.system import System
from remediate.agent.verifier import installations
from remediate.agent.verifier.interpreter import choose, find_interpreter
from tests.agent.verifier.rigs import verify

ROOT = Account("root", 0, 0, "/root")
ALICE = Account("alice", 61001, 61001, "/home/alice")
BOB = Account("bob", 61002, 61002, "/home/bob")
NOBODY = Account("nobody", 65534, 65534, "/nonexistent")

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="gives files to other users")


class AgentClient(System):
    """We are its root. With `owners`, files under those paths seem to be those users'."""

    def __init__(self, root):
        super().__init__(str(root))
        self.uid, self.env, self.owners, self.homes_read = 0, {}, {}, []

    def accounts(self):
        return [ROOT, ALICE, BOB, NOBODY]

    def account(self, who):
        return next((each for each in self.accounts() if who in (each.name, each.uid)), None)

    def environment(self):
        return self.env

    def stat(self, path, follow=True):
        info = super().stat(path, follow)
        uid = next((who.uid for top, who in self.owners.items() if f"{path}/".startswith(f"{top}/")), 0)
        return info and os.stat_result((*info[:4], uid, 100, *info[6:]))

    def run(self, argv, timeout=30, account=None, env=None, stdin=""):
        self.homes_read.append(account.name)
        done = System().run([*argv[:-1], self.locate(argv[-1])], timeout)
        return done._replace(stdout=done.stdout.replace(self.root, ""))

    def put(self, path, text="", mode=0o755):
        file = Path(self.locate(path))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)

    def install(
        self, prefix, version="2.4.0", cuda="12.4", library="python3.10/site-packages", name="python"
    ):
        self.put(f"{prefix}/bin/{name}")
        text = f"__version__ = {version!r}\ndebug = False\ncuda: Optional[str] = {cuda!r}\n"
        self.put(f"{prefix}/lib/{library}/torch/version.py", text)

    def chosen(self, python=None, user=None):
        found = find_interpreter(self, {"python": python, "user": user})
        return found and (found["argv"][0], found["user"])


@pytest.fixture
def node(tmp_path):
    umask = os.umask(0o022)
    node = AgentClient(tmp_path)
    node.owners = {ALICE.home: ALICE, BOB.home: BOB}
    yield node
    os.umask(umask)


def test_no_torch_is_unverified_with_a_next_step(node):
    node.put("/usr/bin/python3")
    result = verify(node, {})
    assert (node.chosen(), result.result, result.cause) == (None, "unverified", "no-torch")
    assert "p2p_python" in result.next_step


def test_the_systems_own_torch_is_found_without_reading_homes(node):
    node.install("/usr", library="python3/dist-packages", name="python3")
    node.install("/home/bob/venv")
    expected = {"argv": ["/usr/bin/python3"], "user": "nobody", "torch_version": "2.4.0", "cuda": "12.4"}
    assert (find_interpreter(node, {}), node.homes_read) == (expected, [])


@pytest.mark.parametrize("prefix", ["/opt/conda", "/opt/conda/envs/train", "/opt/app/.venv", "/srv/ml/venv"])
def test_shared_environments_are_found(node, prefix):
    node.install(prefix)
    assert node.chosen() == (f"{prefix}/bin/python", "nobody")


@pytest.mark.parametrize("prefix", [".venv", "my work/.venv", "miniconda3/envs/train", ".conda/envs/a"])
def test_a_home_is_read_and_run_as_its_owner(node, prefix):
    node.install(f"/home/bob/{prefix}")
    assert node.chosen() == (f"/home/bob/{prefix}/bin/python", "bob")
    assert node.homes_read == ["alice", "bob"]


def test_a_users_own_packages_go_with_the_systems_python(node):
    node.put("/usr/bin/python3.10")
    node.install("/home/bob/.local", name="other")
    assert node.chosen() == ("/usr/bin/python3.10", "bob")


def test_the_order_is_login_then_shared_then_other_homes_then_our_own(node):
    node.env["SUDO_USER"] = "bob"
    for prefix in "/opt/remediate/verifier", "/home/alice/venv", "/opt/venv", "/home/bob/venv":
        node.install(prefix)
        assert node.chosen()[0] == f"{prefix}/bin/python"


@pytest.mark.parametrize("unfit", [{"cuda": None}, {"version": "1.12.1"}])
def test_a_usable_build_beats_a_nearer_one(node, unfit):
    node.install("/opt/near", **unfit)
    assert node.chosen()[0] == "/opt/near/bin/python"
    node.install("/opt/remediate/verifier")
    assert node.chosen()[0] == "/opt/remediate/verifier/bin/python"


def test_a_named_user_gets_no_other_users_interpreter(node):
    node.install("/home/bob/venv")
    assert node.chosen(user="alice") is None
    node.install("/opt/venv")
    assert node.chosen(user="alice") == ("/opt/venv/bin/python", "alice")


def test_an_unknown_user_is_named(node):
    result = verify(node, {"user": "carol"})
    assert (result.result, result.summary) == ("unverified", "this node has no user named carol")


@pytest.mark.parametrize(
    "part",
    [
        "",
        "/bin/python",
        "/pyvenv.cfg",
        "/lib/python3.10/site-packages",
        "/lib/python3.10/site-packages/a/b.py",
    ],
)
def test_what_a_user_can_modify_never_runs_as_root(node, part):
    node.install("/opt/venv")
    node.put("/opt/venv/pyvenv.cfg")
    node.put("/opt/venv/lib/python3.10/site-packages/a/b.py")
    node.owners[f"/opt/venv{part}"] = ALICE
    assert node.chosen("/opt/venv/bin/python", "root") == ("/opt/venv/bin/python", "alice")


def test_the_callers_own_interpreter_keeps_its_rights_unless_a_user_is_named(node):
    node.install("/home/alice/venv")
    python = "/home/alice/venv/bin/python"
    assert choose(node, python, None, trusted=True).account == ROOT
    assert choose(node, python, "bob", trusted=True).account == BOB


def test_a_relative_pythonpath_counts(node):
    node.install("/opt/venv")
    node.put("/home/alice/source/torch.py")
    node.env["PYTHONPATH"] = "source"
    assert choose(node, "/opt/venv/bin/python", None, cwd=ALICE.home).account == ALICE


def test_a_link_into_a_home_counts(node):
    node.put("/home/alice/python/bin/python3")
    node.put("/opt/venv/bin/pip")
    os.symlink("../../../home/alice/python/bin/python3", node.locate("/opt/venv/bin/python"))
    assert node.chosen("/opt/venv/bin/python")[1] == "alice"


def test_an_editable_install_from_a_home_counts(node):
    node.install("/opt/venv")
    node.put("/home/bob/source/module.py")
    node.put("/opt/venv/lib/python3.10/site-packages/editable.pth", "/home/bob/source\n")
    assert node.chosen()[1] == "bob"


@pytest.mark.parametrize(("mode", "user"), [(0o777, "nobody"), (0o775, "nobody"), (0o1777, "root")])
def test_a_folder_open_to_many_runs_as_nobody(node, mode, user):
    node.install("/opt/venv")
    os.chmod(node.locate("/opt"), mode)
    assert node.chosen(user="root")[1] == user


def test_root_runs_only_what_no_other_account_could(node):
    node.install("/opt/venv")
    assert not choose(node, None, None).guarded
    os.chmod(node.locate("/opt"), 0o700)
    chosen = choose(node, None, None)
    assert (chosen.account, chosen.guarded) == (ROOT, True)


def test_torch_in_roots_own_packages_needs_root(node):
    node.put("/usr/bin/python3.10")
    node.install("/root/.local", name="other")
    os.chmod(node.locate("/root"), 0o700)
    assert node.chosen() == ("/usr/bin/python3.10", "root")


def test_nobody_gets_only_the_gpus_part_of_roots_environment(node):
    node.install("/opt/venv")
    node.env = {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64", "NCCL_DEBUG": "WARN", "TOKEN": "secret"}
    assert list(choose(node, None, None).env) == ["LD_LIBRARY_PATH", "NCCL_DEBUG"]


def test_gpus_that_belong_to_a_group_are_reached_through_it(node):
    node.install("/opt/venv")
    node.put("/dev/nvidiactl", mode=0o660)
    assert choose(node, None, None).account == NOBODY._replace(gid=100)


def test_root_creates_the_device_files_where_nothing_else_can(node):
    node.install("/opt/venv")
    node.put("/proc/driver/nvidia/version")
    node.which = lambda name: None
    assert node.chosen()[1] == "root"
    node.which = lambda name: f"/usr/bin/{name}"
    assert node.chosen()[1] == "nobody"


@pytest.mark.parametrize(
    ("launcher", "login", "user"),
    [
        ("apptainer exec /opt/torch.sif", "alice", "alice"),
        ("apptainer exec /home/bob/torch.sif", "alice", "bob"),
        ("apptainer exec -B /opt:/a,/home/bob:/b /opt/torch.sif", None, "bob"),
        ("enroot start -m /home/bob:/b torch", None, "bob"),
        ("enroot start torch", "alice", "alice"),
        ("podman run -i torch", "alice", "alice"),
    ],
)
def test_a_rootless_engine_runs_as_the_user(node, launcher, login, user):
    engine, *words = launcher.split()
    for path in f"/usr/bin/{engine}", "/opt/torch.sif", "/home/bob/torch.sif":
        node.put(path)
    node.env = {"SUDO_USER": login} if login else {}
    assert node.chosen([f"/usr/bin/{engine}", *words, "python"])[1] == user


@pytest.mark.parametrize(("launcher", "user"), [("enroot start", None), ("docker run", "root")])
def test_a_container_that_stays_roots_loads_only_roots_code(node, launcher, user):
    engine, verb = launcher.split()
    node.put(f"/usr/bin/{engine}")
    chosen = choose(node, [f"/usr/bin/{engine}", verb, "torch", "python"], user)
    assert (chosen.user, chosen.guarded) == ("root", True)


# As Docker reads its options: the last --user counts, and without one the container is root's.
MOCK_DOCKER = """
import argparse, sys
parser = argparse.ArgumentParser()
parser.add_argument("-u", "--user", default="0")
parser.add_argument("-i", action="store_true")
for option in "-v", "--mount":
    parser.add_argument(option)
parser.add_argument("image_and_command", nargs=argparse.REMAINDER)
verb = next(n for n, word in enumerate(sys.argv) if word in ("run", "exec"))
print(parser.parse_args(sys.argv[verb + 1 :]).user)
"""


@pytest.mark.parametrize(
    ("words", "login", "client", "inside"),
    [
        ("run -i torch", None, ROOT, NOBODY),
        ("exec -i torch", "alice", ROOT, ALICE),
        ("run -v /home/bob:/work torch", "alice", ROOT, BOB),
        ("run --mount type=bind,src=/home/bob,dst=/work torch", None, ROOT, BOB),
        ("run -iu 0:0 torch", "alice", ROOT, ALICE),
        ("run --user=root torch", "alice", ROOT, ALICE),
        ("--config /home/bob run torch", None, BOB, BOB),
        ("compose run torch", "bob", BOB, BOB),
    ],
)
def test_under_docker_the_checks_run_as_an_ordinary_user(
    node, capsys, monkeypatch, words, login, client, inside
):
    node.put("/usr/bin/docker")
    node.put("/home/bob/torch.py")
    node.env = {"SUDO_USER": login} if login else {}
    chosen = choose(node, ["/usr/bin/docker", *words.split(), "python"], None)
    monkeypatch.setattr("sys.argv", chosen.command("pass"))
    exec(MOCK_DOCKER, {"__name__": "docker"})
    assert (chosen.account, chosen.user) == (client, inside.name)
    assert capsys.readouterr().out == f"{inside.uid}:{inside.gid}\n"


@needs_root
def test_a_real_users_interpreter_is_found_and_run_without_root():
    with tempfile.TemporaryDirectory() as home:
        node = AgentClient(home)
        node.install("/venv")
        node.put("/venv/bin/python", "#!/bin/sh\necho uid $(id -u) secret ${SECRET:-unset} >&2; exit 1")
        for path in Path(home), *Path(home).rglob("*"):
            os.chown(path, ALICE.uid, ALICE.gid)
        system = System()
        system.environment = lambda: {"SECRET": "of root's"}
        found = installations.in_home(system, ALICE._replace(home=home))
        result = verify(system, {"python": found[0].python, "user": "root"})
    assert f"uid {ALICE.uid} secret unset" in result.summary
    assert "not root" in result.warnings[0]
